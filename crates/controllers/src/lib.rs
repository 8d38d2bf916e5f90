//! The built-in Kubernetes controllers.
