//! Fixtures for this area's unit tests.

use jiff::Timestamp;
use shoal_runtime::{
    Condition, Meta, Truth,
    kinds::{Node, Taint},
};

pub fn second(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub fn node(name: &str, ready: Truth) -> Node {
    Node {
        meta: Meta { name: name.into(), uid: name.into(), ..Meta::default() },
        conditions: vec![Condition { name: "Ready".into(), status: ready, ..Condition::default() }],
        ..Node::default()
    }
}

pub fn taint(key: &str, effect: &str, added: Option<i64>) -> Taint {
    Taint { key: key.into(), effect: effect.into(), time_added: added.map(second), ..Taint::default() }
}
