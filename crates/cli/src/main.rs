//! A sharded kube-controller-manager.

fn main() {}
