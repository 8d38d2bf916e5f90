//! Takes slot labels off the network objects that have come to bear one, where it would do harm once stock is back.
//!
//! `kubectl expose pod` copies the pod's label into a Service's selector, which stock's pods would not match. And stock
//! rewrites every Endpoints object and slice whose labels are not its Service's, while real changes wait behind that.

use std::sync::Arc;

use serde_json::{Value, json};
use shoal_runtime::{
    Cache, Change, Context, Controller, EventType, Memory, ObjectKey, Patch, Priority, Registration, Resource, Result,
    Scope, TextMap,
    kinds::{endpoint_slice::EndpointSlice, endpoints::Endpoints, service::Service},
};

/// A kind that must bear no slot label.
pub(super) trait Unlabelled: Resource {
    /// The name of its queue.
    const QUEUE: &'static str;
    const PRIORITY: Priority;

    /// The merge patch that takes the labels out, if there are any.
    fn removal(&self) -> Option<Value>;

    /// Tells the object's user, if it has one, of the change.
    fn announce(&self, _cx: &Context) {}
}

impl Unlabelled for Service {
    const QUEUE: &'static str = "service-slot-label";
    const PRIORITY: Priority = Priority::Normal;

    fn removal(&self) -> Option<Value> {
        // Without its only requirement, the selector would be none, and the endpoints the user's to manage.
        let selector = self.spec.selector.as_ref().filter(|selector| !selector.pods.is_empty());
        let selected = selector.and_then(|selector| nulls(&selector.slot_labels));
        let labels = nulls(&self.meta.slot_labels);
        (selected.is_some() || labels.is_some()).then(|| {
            let [selected, labels] = [selected, labels].map(|nulls| nulls.unwrap_or(json!({})));
            json!({"metadata": {"labels": labels}, "spec": {"selector": selected}})
        })
    }

    fn announce(&self, cx: &Context) {
        let message = "Removed a slot label that was copied from a pod, as the pods that replace it may not have it";
        cx.event(Self::KIND, &self.meta, EventType::Normal, "SlotLabelRemoved", message);
    }
}

impl Unlabelled for Endpoints {
    const QUEUE: &'static str = "endpoints-slot-label";
    const PRIORITY: Priority = Priority::Idle;

    fn removal(&self) -> Option<Value> {
        let labels = nulls(&self.meta.slot_labels).filter(|_| self.is_managed())?;
        Some(json!({"metadata": {"labels": labels}}))
    }
}

impl Unlabelled for EndpointSlice {
    const QUEUE: &'static str = "endpointslice-slot-label";
    const PRIORITY: Priority = Priority::Idle;

    fn removal(&self) -> Option<Value> {
        let labels = nulls(&self.meta.slot_labels).filter(|_| self.is_managed())?;
        Some(json!({"metadata": {"labels": labels}}))
    }
}

fn nulls(labels: &TextMap) -> Option<Value> {
    (!labels.is_empty()).then(|| labels.iter().map(|(key, _)| (key.to_string(), Value::Null)).collect())
}

struct Remover<K> {
    objects: Cache<K>,
    /// The objects that have had their labels removed. A label that somebody puts back is left alone, or the two would
    /// fight for ever.
    removed: Arc<Memory<()>>,
}

pub(super) fn register<K: Unlabelled>() -> Registration {
    Registration::named(K::QUEUE, |setup| {
        setup.require(&["patch"], K::KIND);
        let removed = Arc::<Memory<()>>::default();
        let objects = setup.watch_with(&removed, |removed, change: Change<&K>, keys| match change.after() {
            Some(object) => keys.add_all(object.removal().map(|_| object.meta().key())),
            None => removed.forget(&change.latest().meta().key()),
        });
        Remover { objects, removed }
    })
}

impl<K: Unlabelled> Controller for Remover<K> {
    const NAME: &'static str = "shoal";
    /// The accounts of stock's controllers may not patch these kinds.
    const ACCOUNT: Option<&'static str> = None;
    const SCOPE: Scope = Scope::Home;
    /// Thousands may be due at once, and none is urgent.
    const CONCURRENCY: usize = 1;

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        if let Some(object) = self.objects.get(key)
            && let Some(removal) = object.removal()
            && self.removed.recall(object.meta()).is_none()
        {
            cx.api::<K>().with_priority(K::PRIORITY).patch(object.meta(), Patch::Merge(removal)).await?;
            self.removed.keep(cx, object.meta(), ());
            object.announce(cx);
        }
        Ok(())
    }
}

#[test]
fn a_selector_loses_its_slot_labels_unless_it_has_no_other() {
    let removal = |selector: Value| {
        let service = json!({"metadata": {}, "spec": {"selector": selector}});
        serde_json::from_value::<Service>(service).unwrap().removal().map(|patch| patch["spec"]["selector"].clone())
    };
    assert_eq!(removal(json!({"app": "web", "shoal.dev/slot": "7"})), Some(json!({"shoal.dev/slot": null})));
    assert_eq!([removal(json!({"app": "web"})), removal(json!({"shoal.dev/slot": "7"}))], [None, None]);
}
