//! Plays steps in one namespace, and waits for it to settle after each.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use shoal_testbed::fixtures::{self, Json};
use shoal_testbed::{NodeSpec, Objects, eventually};
use tokio::time::{Instant, sleep, sleep_until};

use crate::portrait::Aliases;
use crate::view::{holds, is_running, text};
use crate::workloads::ORIGIN_LABEL;
use crate::{Action, Deed, Portrait, Rig, Step, View, unrest};

/// How long a namespace must go unchanged to count as settled. Both managers put writes off by up to a second. It also
/// gives the objects of different steps different creation times, which controllers sort by and which hold no fractions.
const STILLNESS: Duration = Duration::from_millis(1500);
/// Nothing more is coming after this much stillness. A Job replaces a failed pod after 10 s, and stock's pod
/// garbage collector runs every 20 s.
const STALL: Duration = Duration::from_secs(25);
/// Ends the wait for a namespace that never stops changing.
const RESTLESSNESS: Duration = Duration::from_secs(120);
/// Looking costs next to nothing, as it asks nothing of the API server.
const POLL: Duration = Duration::from_millis(50);

/// A namespace of a [`Rig`].
pub struct Space<'a> {
    rig: &'a Rig,
    objects: Objects,
}

impl<'a> Space<'a> {
    /// Creates the namespace, and waits for the manager to furnish it.
    pub async fn create(rig: &'a Rig, namespace: &str) -> Result<Self> {
        let space = Self { rig, objects: rig.cluster().objects(namespace) };
        space.perform(&Action::Create(fixtures::namespace(namespace))).await?;
        eventually("the namespace is furnished", || async { unrest::check(&space.view()) }).await?;
        Ok(space)
    }

    /// The namespace's name.
    pub fn name(&self) -> &str {
        self.objects.namespace()
    }

    /// What it holds now.
    pub fn view(&self) -> View {
        self.rig.mirror.view(self.name())
    }

    /// How many objects of a kind it has ever held.
    pub fn made(&self, kind: &str) -> usize {
        self.rig.mirror.made(self.name(), kind)
    }

    /// Plays `steps`, and returns how each left the namespace.
    pub async fn play(&self, steps: &[Step]) -> Result<Vec<Portrait>> {
        let mut portraits = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            portraits.push(self.take(step).await.with_context(|| self.story(&steps[..=index]))?);
        }
        Ok(portraits)
    }

    /// Plays one step, and returns how it left the namespace.
    pub async fn take(&self, step: &Step) -> Result<Portrait> {
        self.act(step).await?;
        settle(self, step, || self.at_rest(step).map(|()| self.portrait())).await
    }

    /// Plays `steps`, each of which must leave the namespace as it did when `portraits` were made.
    pub async fn replay(&self, steps: &[Step], portraits: &[Portrait]) -> Result<()> {
        for (index, (step, expected)) in steps.iter().zip(portraits).enumerate() {
            let outcome = async {
                self.act(step).await?;
                settle(self, step, || self.is_like(expected, step)).await
            };
            outcome.await.with_context(|| self.story(&steps[..=index]))?;
        }
        Ok(())
    }

    fn story(&self, steps: &[Step]) -> String {
        let steps: Vec<_> = steps.iter().zip(1..).map(|(step, number)| format!("  step {number}:{step}\n")).collect();
        format!("in namespace {}, after\n{}", self.name(), steps.concat())
    }

    fn portrait(&self) -> Portrait {
        Portrait::of(&self.view(), self.name())
    }

    fn at_rest(&self, step: &Step) -> Result<()> {
        let view = self.view();
        unrest::check(&view).context("it does not settle")?;
        ensure!((step.outcome)(&view), "the step does not have its outcome");
        Ok(())
    }

    fn is_like(&self, expected: &Portrait, step: &Step) -> Result<()> {
        let diff = expected.diff(&self.portrait());
        self.at_rest(step).map_err(|unrest| anyhow!("{unrest:#}\n{diff}"))?;
        ensure!(diff.is_empty(), "it settles differently:\n{diff}");
        Ok(())
    }

    async fn act(&self, step: &Step) -> Result<()> {
        for action in &step.actions {
            self.perform(action).await.with_context(|| format!("cannot {action}"))?;
        }
        Ok(())
    }

    /// Returns once the view shows the action, so that nothing is judged by what was there before.
    async fn perform(&self, action: &Action) -> Result<()> {
        let (objects, nodes, own_name) = (&self.objects, self.rig.nodes(), self.name());
        let before = self.view();
        let (kind, name) = match action {
            Action::Create(object) => {
                objects.create(object.clone()).await?;
                (text(&object["kind"]), object.name())
            }
            Action::CreateDependent(object, kind, name) => {
                let owners = [fixtures::owner_reference(&objects.get(kind, name).await?)];
                objects.create(object.clone().with(json!({"metadata": {"ownerReferences": owners}}))).await?;
                (text(&object["kind"]), object.name())
            }
            Action::Patch(kind, name, patch) => {
                objects.patch(kind, name, patch.clone()).await.map(|_| (*kind, *name))?
            }
            Action::PatchStatus(kind, name, patch) => {
                objects.patch_status(kind, name, patch.clone()).await.map(|_| (*kind, *name))?
            }
            Action::Delete(kind, name, cascade) => {
                objects.delete_cascading(kind, name, *cascade).await.map(|()| (*kind, *name))?
            }
            Action::Pod { origin, nth, deed } => {
                let Some(pod) = self.pick(&before, origin, *nth) else { return Ok(()) };
                self.touch(pod, origin, *deed).await.map(|()| ("Pod", pod.name()))?
            }
            Action::DeleteNamespace => objects.delete("Namespace", own_name).await.map(|()| ("Namespace", own_name))?,
            Action::AddNode => nodes.add(NodeSpec::new(own_name)).await.map(|()| ("Node", own_name))?,
            Action::NodeCondition(condition, holds) => {
                nodes.set_condition(own_name, condition, *holds).await.map(|()| ("Node", own_name))?
            }
        };
        let stored = objects.get_opt(kind, name).await?;
        eventually(&format!("the watch shows {kind} {name}"), || async {
            ensure!(match &stored {
                Some(stored) => self.rig.mirror.has_passed(kind, stored),
                None => self.view().by_uid(before.get(kind, name).uid()).is_none(),
            });
            Ok(())
        })
        .await
    }

    /// Pods with the same likeness are interchangeable, so this picks the same in every run.
    fn pick<'v>(&self, view: &'v View, origin: &str, nth: usize) -> Option<&'v Value> {
        let aliases = Aliases::of(view, self.name());
        let is_candidate = |pod: &&Value| is_running(pod) && pod["metadata"]["labels"][ORIGIN_LABEL] == origin;
        let mut pods: Vec<_> = view.all("Pod").filter(is_candidate).collect();
        pods.sort_by_cached_key(|pod| aliases.likeness(pod));
        pods.get(nth.checked_rem(pods.len())?).copied()
    }

    async fn touch(&self, pod: &Value, origin: &str, deed: Deed) -> Result<()> {
        let (nodes, namespace, name) = (self.rig.nodes(), self.name(), pod.name());
        match deed {
            Deed::Fail => nodes.fail_pod(namespace, name, 1).await,
            Deed::Succeed => nodes.succeed_pod(namespace, name).await,
            Deed::FlipReadiness => nodes.set_ready(namespace, name, !holds(pod, "Ready")).await,
            Deed::Delete => self.objects.delete("Pod", name).await,
            Deed::Relabel => {
                let app = if pod["metadata"]["labels"]["app"] == origin { "astray" } else { origin };
                self.objects.patch("Pod", name, json!({"metadata": {"labels": {"app": app}}})).await.map(drop)
            }
        }
    }
}

/// Waits until `space` is still and `verdict` accepts it. Fails with its complaint if it stays still regardless.
async fn settle<T>(space: &Space<'_>, step: &Step, verdict: impl Fn() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let last_change = || space.rig.mirror.last_change(space.name()).map_or(start, |changed| changed.max(start));
    loop {
        let changed = last_change();
        sleep_until(changed + STILLNESS).await;
        ensure!(start.elapsed() < RESTLESSNESS, "it is still changing after {RESTLESSNESS:?}");
        if last_change() != changed {
            continue;
        }
        let complaint = match verdict() {
            Ok(value) => return Ok(value),
            Err(complaint) => complaint,
        };
        while last_change() == changed {
            if changed.elapsed() > STALL + step.timer {
                return Err(complaint);
            }
            sleep(POLL).await;
        }
    }
}
