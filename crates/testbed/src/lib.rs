//! A real etcd and kube-apiserver on loopback, with simulated nodes and a fault proxy.
