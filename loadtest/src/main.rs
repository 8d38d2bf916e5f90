//! Load tests that set shoal beside kube-controller-manager.

fn main() {}
