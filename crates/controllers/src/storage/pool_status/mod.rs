//! Answers each ResourcePoolStatusRequest once, and deletes it later.
//!
//! Requests are rare, and an answer needs all of a driver's slices and every claim. So those are read live.

mod pool;

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use shoal_runtime::{
    Cache, Context, Controller, Deletion, Error, ObjectKey, Patch, Query, Registration, Resource, Result, Role, Scope,
    Truth,
    kinds::{
        StandardCondition,
        allocated_claim::AllocatedClaim,
        described_slice::DescribedSlice,
        devices::DeviceTaintRule,
        pool_status_request::{PoolQuery, PoolReport, PoolStatus, PoolStatusRequest},
    },
};

use self::pool::{Accounting, Pool};
use crate::{
    Settings,
    settings::{Features, Gate},
};

/// How long stock keeps an answer.
const ANSWERED_LIFE: SignedDuration = SignedDuration::from_hours(1);

/// How long stock keeps a request that it could not answer.
const UNANSWERED_LIFE: SignedDuration = SignedDuration::from_hours(24);

/// The API's default for `spec.limit`.
const DEFAULT_LIMIT: usize = 100;

pub(crate) fn register(settings: &Settings) -> Registration {
    let features = settings.features;
    Registration::new(move |setup| {
        setup.require(&["list"], DescribedSlice::KIND);
        setup.require(&["list"], AllocatedClaim::KIND);
        let rules = (features.since(37) && features.has(Gate::DRADeviceTaintRules)).then(|| setup.cache());
        PoolStatusRequests { requests: setup.watch_primary(), rules, features }
    })
}

struct PoolStatusRequests {
    requests: Cache<PoolStatusRequest>,
    /// Only where their taints count.
    rules: Option<Cache<DeviceTaintRule>>,
    features: Features,
}

impl Controller for PoolStatusRequests {
    const NAME: &'static str = "resourcepoolstatusrequest";
    const ACCOUNT: Option<&'static str> = Some("resourcepoolstatusrequest-controller");
    const SCOPE: Scope = Scope::Role(Role::Housekeeping);
    /// As in stock. It also keeps a burst of requests from listing every claim many times at once.
    const CONCURRENCY: usize = 1;
    /// Nothing says when a pool has become complete, and somebody may be waiting.
    const LONGEST_RETRY: Duration = Duration::from_secs(60);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(request) = self.requests.get(key).filter(|it| !it.meta.is_terminating()) else { return Ok(()) };
        let api = cx.api::<PoolStatusRequest>();
        match expiry(&request) {
            Some(expiry) if expiry <= cx.now() => {
                return api.delete(&request.meta, Deletion { only_if_unchanged: true, ..Deletion::default() }).await;
            }
            Some(expiry) => cx.wake_at(expiry),
            None => {}
        }
        if request.status.is_none() {
            let report = self.report(&request.spec, cx).await?;
            api.patch_status(&request.meta, Patch::Merge(json!({"status": report}))).await?;
        }
        Ok(())
    }
}

impl PoolStatusRequests {
    async fn report(&self, query: &PoolQuery, cx: &Context) -> Result<PoolReport> {
        let of_driver = Query { fields: Some(format!("spec.driver={}", query.driver)), ..Query::default() };
        let is_asked = |slice: &DescribedSlice| query.pool_name.as_ref().is_none_or(|it| *it == slice.spec.pool.name);
        let slices = cx.api::<DescribedSlice>().list_where(&of_driver, is_asked).await?;
        let mut pools = Pool::gather(&query.driver, &slices);
        let pool_count = pools.len();
        pools.truncate(query.limit.unwrap_or(DEFAULT_LIMIT));
        // An answer is final, so it waits for a driver that is still publishing.
        if let Some(pool) = pools.iter().find(|pool| !pool.is_complete()) {
            return Err(Error::failed(format_args!("pool {pool} lacks some of its ResourceSlices")));
        }

        let uses_driver = |claim: &AllocatedClaim| claim.shares().iter().any(|share| share.driver == query.driver);
        let claims = cx.api::<AllocatedClaim>().list_where(&Query::default(), uses_driver).await?;
        Pool::allocate(&mut pools, claims.iter().flat_map(AllocatedClaim::shares));
        let rules: Vec<_> = self.rules.iter().flat_map(Cache::all).collect();
        let accounting = if self.features.since(37) {
            Accounting::ByDevice { rules: &rules, partition_attribute: query.default_partition_type_attribute.as_ref() }
        } else {
            Accounting::ByAllocation
        };
        let pools: Vec<_> = pools.iter().map(|pool| pool.status(accounting)).collect();
        Ok(PoolReport { pool_count, conditions: vec![completion(&pools, cx.now())], pools })
    }
}

fn completion(pools: &[PoolStatus], now: Timestamp) -> StandardCondition {
    let message = match pools.iter().filter(|pool| pool.validation_error.is_some()).count() {
        0 => format!("Calculated status for {} pools", pools.len()),
        flawed => format!("Calculated status for {} pools ({flawed} incomplete)", pools.len()),
    };
    StandardCondition {
        name: "Complete".into(),
        status: Truth::True,
        last_transition_time: Some(now),
        reason: "CalculationComplete".into(),
        message,
        ..StandardCondition::default()
    }
}

fn expiry(request: &PoolStatusRequest) -> Option<Timestamp> {
    let created = request.meta.creation_timestamp;
    let Some(status) = &request.status else { return created?.checked_add(UNANSWERED_LIFE).ok() };
    let outcome = status.conditions.iter().find(|it| matches!(it.name.as_str(), "Complete" | "Failed"));
    outcome.map_or(created, |outcome| outcome.last_transition_time)?.checked_add(ANSWERED_LIFE).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use super::*;

    #[test]
    fn an_answer_lasts_an_hour_and_a_request_without_one_a_day() {
        let expiry = |status: Value| {
            let request =
                json!({"metadata": {"creationTimestamp": "2027-01-01T00:00:00Z"}, "spec": {}, "status": status});
            expiry(&from_value(request).unwrap()).unwrap().to_string()
        };
        let failed = json!({"conditions": [{"type": "Failed", "lastTransitionTime": "2027-01-01T05:00:00Z"}]});
        assert_eq!(expiry(Value::Null), "2027-01-02T00:00:00Z");
        assert_eq!(expiry(json!({})), "2027-01-01T01:00:00Z");
        assert_eq!(expiry(failed), "2027-01-01T06:00:00Z");
    }
}
