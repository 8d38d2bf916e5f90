//! Deletes the requests that nobody needs any more.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use shoal_runtime::Registration;

use super::{ACCOUNT, APPROVED, Csr, DENIED, FAILED};
use crate::identity::{
    expiry_cleaner::{self, Expiring},
    pki::expiry_of,
};

/// Stock's time for the sender to collect the outcome.
const AFTER_OUTCOME: SignedDuration = SignedDuration::from_hours(1);
/// Stock's time for somebody to decide, and again for a signer to issue.
const PENDING: SignedDuration = SignedDuration::from_hours(24);

pub(crate) fn register() -> Registration {
    expiry_cleaner::register::<Csr>()
}

impl Expiring for Csr {
    const CLEANER: &'static str = "certificatesigningrequest-cleaner";
    const ACCOUNT: &'static str = ACCOUNT;

    fn expiry(&self) -> Option<Timestamp> {
        let status = &self.status;
        if status.conditions.is_empty() {
            return self.metadata.creation_timestamp?.checked_add(PENDING).ok();
        }
        let after = |name, wait: SignedDuration| status.condition(name)?.last_update_time?.checked_add(wait).ok();
        let mut limits = vec![after(DENIED, AFTER_OUTCOME), after(FAILED, AFTER_OUTCOME)];
        if status.is(APPROVED) && status.is_issued() {
            let certificate = BASE64_STANDARD.decode(&status.certificate).unwrap_or_default();
            limits.extend([after(APPROVED, AFTER_OUTCOME), expiry_of(&certificate)]);
        } else {
            // Stock's `isApprovedUnissuedPastDeadline`, from 1.35.
            limits.push(after(APPROVED, PENDING));
        }
        limits.into_iter().flatten().min()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::identity::pki::sample;

    #[test]
    fn each_outcome_has_its_time() {
        let certificate = sample("p256.crt");
        let end = expiry_of(&certificate).unwrap();
        let expiry = |conditions: &[&str], issued: bool, decided: Timestamp| {
            let conditions: Vec<_> =
                conditions.iter().map(|name| json!({"type": name, "lastUpdateTime": decided})).collect();
            let certificate = if issued { BASE64_STANDARD.encode(&certificate) } else { String::new() };
            let status = json!({"conditions": conditions, "certificate": certificate});
            let csr = json!({"metadata": {"creationTimestamp": Timestamp::UNIX_EPOCH}, "status": status});
            serde_json::from_value::<Csr>(csr).unwrap().expiry()
        };
        let then = end - PENDING;
        assert_eq!(expiry(&[], false, then), Some(Timestamp::UNIX_EPOCH + PENDING));
        assert_eq!(expiry(&[APPROVED], false, then), Some(then + PENDING));
        assert_eq!(expiry(&[APPROVED], true, then), Some(then + AFTER_OUTCOME));
        assert_eq!(expiry(&[APPROVED], true, end), Some(end));
        assert_eq!(expiry(&[DENIED], false, then), Some(then + AFTER_OUTCOME));
        assert_eq!(expiry(&[APPROVED, FAILED], false, then), Some(then + AFTER_OUTCOME));
    }
}
