//! A caller of the secure port, as RBAC knows it.

use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct User {
    pub name: String,
    pub uid: Option<String>,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

impl User {
    pub fn anonymous() -> Self {
        Self { name: "system:anonymous".into(), groups: vec!["system:unauthenticated".into()], ..Self::default() }
    }

    pub fn authenticated(mut self) -> Self {
        const GROUP: &str = "system:authenticated";
        let anonymous = Self::anonymous();
        if self.name != anonymous.name && !self.groups.iter().any(|it| it == GROUP || anonymous.groups.contains(it)) {
            self.groups.push(GROUP.into());
        }
        self
    }
}
