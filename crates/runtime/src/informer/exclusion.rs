//! Which namespaces a list or a watch asks the server to leave out.
//!
//! The field selector `metadata.namespace!=a,metadata.namespace!=b` filters most namespaced kinds, and needs no write.
//! It only saves work: a namespace that it does not name yet reaches the worker, and is dropped on arrival.

use std::{cmp::Reverse, time::Duration};

use shoal_seams::HashMap;
use tokio::time::Instant;

use crate::{ApiError, Text};

const REQUIREMENT: &str = "metadata.namespace!=";

/// What each requirement adds to a URL beside its namespace, once `!`, `=` and the comma are escaped.
const OVERHEAD: usize = REQUIREMENT.len() + 7;

/// A URL has at most 65,534 bytes. This leaves room for the label filter, and names about 1,500 namespaces. With many
/// more, to test an object against each would cost the server as much as to send it.
const LONGEST: usize = 60_000;

/// No proxy hangs up on a selector this short. The lowest common limit on a URL is twice that.
const HARMLESS: usize = 4096;

/// After a refusal, selectors stay short for this long. The cause may have been another, or the proxy may be gone.
const SHORTENED_FOR: Duration = Duration::from_secs(30 * 60);

/// Reopening a watch costs about as much as receiving this many bytes, and its selector.
const COST_OF_REOPENING: usize = 4096;

/// Namespaces often come in bursts, which one reopening should cover.
const BETWEEN_REOPENINGS: Duration = Duration::from_secs(5);

/// A full selector can only trade a namespace for a busier one, which gains little.
const BETWEEN_REOPENINGS_WHEN_FULL: Duration = Duration::from_secs(60);

/// A namespace that is named sends nothing, so only time can tell that it has gone quiet, or has gone.
const HALF_LIFE: Duration = Duration::from_secs(10 * 60);

/// What one kind's requests have learned of the namespaces that they have no use for.
#[derive(Default)]
pub(super) struct Exclusion {
    /// How many bytes each has lately sent for nothing.
    waste: HashMap<Text, usize>,
    halved_at: Option<Instant>,
    waste_since_opening: usize,
    reopened_at: Option<Instant>,
    /// The length to which selectors are cut since a refusal, and until when.
    shortened: Option<(usize, Instant)>,
}

/// The namespaces that one request leaves out.
#[derive(Debug, Default)]
pub(super) struct Excluded {
    namespaces: Vec<Text>,
    /// What they add to the URL.
    length: usize,
    /// Whether there were more than fit.
    is_full: bool,
}

impl Exclusion {
    /// Notes that an object of `namespace` has arrived only to be dropped.
    pub(super) fn wasted(&mut self, namespace: &Text, bytes: usize) {
        let waste = self.waste.entry(namespace.clone()).or_default();
        *waste = waste.saturating_add(bytes);
        self.waste_since_opening = self.waste_since_opening.saturating_add(bytes);
    }

    /// Whether anything has lately arrived for nothing. Most kinds never change, and their watches need no selector.
    pub(super) fn has_waste(&self) -> bool {
        !self.waste.is_empty()
    }

    /// Chooses among the `unwanted` namespaces for the next request: the busiest first, and then the others that exist.
    /// `existing` is `None` for a worker that does not watch Namespaces.
    pub(super) fn choose(
        &mut self,
        existing: Option<Vec<Text>>,
        unwanted: impl Fn(&str) -> bool,
        now: Instant,
    ) -> Excluded {
        if now >= *self.halved_at.get_or_insert(now) + HALF_LIFE {
            self.halved_at = Some(now);
            self.waste.values_mut().for_each(|bytes| *bytes /= 2);
        }
        self.waste.retain(|namespace, bytes| *bytes > 0 && unwanted(namespace));
        self.waste_since_opening = 0;
        self.shortened.take_if(|(_, until)| now >= *until);

        let mut namespaces = existing.unwrap_or_else(|| self.waste.keys().cloned().collect());
        namespaces.retain(|namespace| unwanted(namespace));
        namespaces.sort_by_cached_key(|namespace| (Reverse(self.waste.get(namespace).copied()), namespace.clone()));

        let limit = self.shortened.map_or(LONGEST, |(limit, _)| limit);
        let mut excluded = Excluded::default();
        for namespace in namespaces {
            let length = excluded.length + OVERHEAD + namespace.len();
            if length > limit {
                excluded.is_full = true;
                break;
            }
            excluded.length = length;
            excluded.namespaces.push(namespace);
        }
        excluded
    }

    /// Decides whether a watch that leaves out `excluded` is reopened now, so as to leave out more.
    pub(super) fn reopens(&mut self, excluded: &Excluded, now: Instant) -> bool {
        let pause = if excluded.is_full { BETWEEN_REOPENINGS_WHEN_FULL } else { BETWEEN_REOPENINGS };
        let reopens = self.waste_since_opening >= COST_OF_REOPENING + excluded.length
            && self.reopened_at.is_none_or(|last| now >= last + pause);
        if reopens {
            self.reopened_at = Some(now);
        }
        reopens
    }

    /// Shortens the next selectors, if `excluded` may be why a request has failed. A proxy may refuse a long URL, or
    /// hang up on it, and an aggregated API may not know the field.
    ///
    /// Says whether to resend the request at once. That is so when the server says that it cannot select this kind by
    /// namespace, as of PodCertificateRequests: the next selectors then name none, until it may have been upgraded.
    pub(super) fn failed(&mut self, excluded: &Excluded, error: &ApiError, now: Instant) -> bool {
        let may_be_the_cause = match error {
            ApiError::NoReply(_) => excluded.length > HARMLESS,
            _ => !excluded.is_empty() && matches!(error.code(), Some(400 | 413 | 414 | 431)),
        };
        if !may_be_the_cause {
            return false;
        }
        let lacks_field = error.status().is_some_and(|it| it.code == 400 && it.message.contains("metadata.namespace"));
        let limit = if lacks_field { 0 } else { excluded.length / 2 };
        self.shortened = Some((limit, now + SHORTENED_FOR));
        lacks_field
    }
}

impl Excluded {
    pub(super) fn is_empty(&self) -> bool {
        self.namespaces.is_empty()
    }

    /// The field selector `fields`, with a requirement for each namespace.
    pub(super) fn added_to(&self, fields: Option<&str>) -> Option<String> {
        let requirements = self.namespaces.iter().map(|namespace| format!("{REQUIREMENT}{namespace}"));
        let all: Vec<_> = fields.map(str::to_owned).into_iter().chain(requirements).collect();
        (!all.is_empty()).then(|| all.join(","))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Status, testing::seeded};

    fn names<const N: usize>(names: [&str; N]) -> Option<Vec<Text>> {
        Some(names.map(Text::from).into())
    }

    fn many() -> Option<Vec<Text>> {
        Some((0..5000).map(|number| format!("namespace-{number:04}").into()).collect())
    }

    fn refusal(code: u16) -> ApiError {
        ApiError::Refused(Status { code, ..Status::default() })
    }

    #[test]
    fn the_busiest_come_first_and_wanted_or_deleted_ones_never() {
        let mut exclusion = Exclusion::default();
        for (namespace, bytes) in [("b", 1), ("c", 9), ("ours", 50), ("deleted", 70)] {
            exclusion.wasted(&namespace.into(), bytes);
        }
        let excluded = exclusion.choose(names(["a", "b", "c", "ours"]), |it| it != "ours", Instant::now());
        assert_eq!(
            excluded.added_to(Some("type=x")).unwrap(),
            "type=x,metadata.namespace!=c,metadata.namespace!=b,metadata.namespace!=a"
        );
    }

    #[test]
    fn with_no_watch_of_namespaces_it_names_what_has_arrived_until_that_fades() {
        let (mut exclusion, start) = (Exclusion::default(), Instant::now());
        exclusion.wasted(&"shop".into(), 4);
        let named = [0, 1, 2, 3].map(|halvings| exclusion.choose(None, |_| true, start + HALF_LIFE * halvings));
        assert_eq!(named.map(|it| it.namespaces.len()), [1, 1, 1, 0]);
        assert!(!exclusion.has_waste());
    }

    #[test]
    fn a_watch_is_reopened_only_when_that_pays_and_seldom() {
        for (existing, pause) in [(names(["a"]), 5), (many(), 60)] {
            let (mut exclusion, start) = (Exclusion::default(), Instant::now());
            let excluded = exclusion.choose(existing, |_| true, start);
            exclusion.wasted(&"b".into(), 1000);
            assert!(!exclusion.reopens(&excluded, start));
            exclusion.wasted(&"b".into(), 100_000);
            let reopened =
                [0, pause - 1, pause].map(|it| exclusion.reopens(&excluded, start + Duration::from_secs(it)));
            assert_eq!(reopened, [true, false, true]);
        }
    }

    #[test]
    fn refusals_shorten_the_selector_to_nothing_for_a_while() {
        let (mut exclusion, now) = (Exclusion::default(), Instant::now());
        let mut excluded = exclusion.choose(many(), |_| true, now);
        let longest = excluded.length;
        exclusion.failed(&excluded, &refusal(503), now);
        assert_eq!(exclusion.choose(many(), |_| true, now).length, longest);
        for _ in 0..11 {
            exclusion.failed(&excluded, &refusal(414), now);
            excluded = exclusion.choose(many(), |_| true, now);
        }
        assert_eq!(excluded.added_to(None), None);
        assert_eq!(exclusion.choose(many(), |_| true, now + SHORTENED_FOR).length, longest);
    }

    #[test]
    fn a_request_is_resent_once_if_the_server_lacks_the_field() {
        let (mut exclusion, now) = (Exclusion::default(), Instant::now());
        let message = "field label not supported: metadata.namespace".into();
        let unsupported = ApiError::Refused(Status { code: 400, message, ..Status::default() });
        let excluded = exclusion.choose(many(), |_| true, now);
        assert!(!exclusion.failed(&excluded, &refusal(400), now) && exclusion.failed(&excluded, &unsupported, now));
        let excluded = exclusion.choose(many(), |_| true, now);
        assert!(excluded.is_empty() && !exclusion.failed(&excluded, &unsupported, now));
    }

    #[test]
    fn lost_replies_shorten_only_a_long_selector() {
        let (mut exclusion, now) = (Exclusion::default(), Instant::now());
        for _ in 0..20 {
            let excluded = exclusion.choose(many(), |_| true, now);
            exclusion.failed(&excluded, &ApiError::NoReply("reset".to_owned()), now);
        }
        assert!((HARMLESS / 2..=HARMLESS).contains(&exclusion.choose(many(), |_| true, now).length));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 16, ..seeded() })]

        #[test]
        fn a_selector_fits_its_url(existing in proptest::collection::vec("[a-z0-9-]{1,63}", 0..2500)) {
            let existing = existing.into_iter().map(Text::from).collect();
            let excluded = Exclusion::default().choose(Some(existing), |_| true, Instant::now());
            let selector = excluded.added_to(None).unwrap_or_default();
            let escaped: String = form_urlencoded::byte_serialize(selector.as_bytes()).collect();
            prop_assert!(escaped.len() <= excluded.length && excluded.length <= LONGEST);
        }
    }
}
