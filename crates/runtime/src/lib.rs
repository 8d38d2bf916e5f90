//! Sharded watches, caches, queues and writes for Kubernetes controllers.
