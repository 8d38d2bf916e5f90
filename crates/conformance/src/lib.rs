//! Black-box tests that run against shoal or kube-controller-manager.
