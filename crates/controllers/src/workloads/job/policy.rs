//! A Job's pod failure policy and success policy.

use shoal_runtime::kinds::{ExitCodes, FailureAction, FailureRule, Job, Pod};

use super::indexes::Indexes;

/// What to do about a pod's failure.
pub(super) fn action(job: &Job, pod: &Pod) -> FailureAction {
    matched_action(job, pod).unwrap_or(FailureAction::Count)
}

/// The same, if a rule says so.
pub(super) fn matched_action(job: &Job, pod: &Pod) -> Option<FailureAction> {
    first_match(job, pod).map(|(_, action, _)| action)
}

/// The message for the Job's conditions, if this pod's failure ends the Job.
pub(super) fn fatal_failure(job: &Job, pod: &Pod) -> Option<String> {
    let (position, _, cause) = first_match(job, pod).filter(|(_, action, _)| *action == FailureAction::FailJob)?;
    let (pod, rule) = (pod.meta.key(), format!("matching FailJob rule at index {position}"));
    Some(match cause {
        Cause::Exit(container, code) => {
            format!("Container {container} for pod {pod} failed with exit code {code} {rule}")
        }
        Cause::Condition(name) => format!("Pod {pod} has condition {name} {rule}"),
    })
}

/// The position of the first rule of the success policy that the `completed` indexes meet.
pub(super) fn success_rule_met(job: &Job, completed: &Indexes) -> Option<usize> {
    let count = job.index_count()?;
    job.spec.success_policy.as_ref()?.numbered().find_map(|(position, rule)| {
        let (have, need) = match rule.succeeded_indexes.as_deref().map(|text| Indexes::parse(text, count)) {
            Some(required) => (completed.overlap(&required), rule.succeeded_count.unwrap_or(required.len())),
            None => (completed.len(), rule.succeeded_count?),
        };
        (have >= need.max(1)).then_some(position)
    })
}

/// What a rule matched.
enum Cause<'a> {
    Exit(&'a str, i32),
    Condition(&'a str),
}

fn first_match<'a>(job: &Job, pod: &'a Pod) -> Option<(usize, FailureAction, Cause<'a>)> {
    (job.spec.pod_failure_policy.as_ref()?.numbered())
        .filter(|(_, rule)| rule.action != FailureAction::Unknown)
        .find_map(|(position, rule)| Some((position, rule.action, cause(rule, pod)?)))
}

fn cause<'a>(rule: &FailureRule, pod: &'a Pod) -> Option<Cause<'a>> {
    let Some(ExitCodes { container_name, operator, values }) = &rule.on_exit_codes else {
        let mut patterns = rule.on_pod_conditions.iter().flatten();
        let condition =
            patterns.find_map(|pattern| pod.condition(&pattern.name).filter(|it| it.status == pattern.status));
        return condition.map(|condition| Cause::Condition(&condition.name));
    };
    let matches = |code: &i32| match operator.as_str() {
        "In" => values.contains(code),
        "NotIn" => !values.contains(code),
        _ => false,
    };
    (pod.containers.iter().chain(&pod.init_containers))
        .filter(|container| container_name.as_ref().is_none_or(|name| *name == container.name))
        .find_map(|container| {
            let code = container.exit.map(|exit| exit.code).filter(|code| *code != 0 && matches(code))?;
            Some(Cause::Exit(&container.name, code))
        })
}
