//! kube-burner's configuration, as its releases 1 and 2 spell it, with their defaults.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};
use serde_json::Value;
use serde_saphyr::Spanned;

use super::template::Variables;

/// client-go's, which apply to a job that sets none.
const DEFAULT_QPS: f64 = 5.0;
const DEFAULT_BURST: u32 = 10;

/// Longer times are refused, so that no sum of them can overflow.
const LONGEST_TIME: Duration = Duration::from_secs(365 * 24 * 3600);

type Labels = BTreeMap<String, String>;

pub fn selector(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

/// A setting that kube-burner has and we lack.
pub struct Lack {
    pub key: &'static str,
    pub line: u64,
    pub changes_the_load: bool,
}

/// Declares a mapping: the settings that we have, with their defaults; those that we do without; and those that we refuse.
macro_rules! section {
    ($name:ident { $($field:ident: $type:ty = $default:expr,)* } ignored [$($ignored:ident)*] refused [$($refused:ident)*]) => {
        pub struct $name {
            $(pub $field: $type,)*
            $($ignored: Option<Spanned<Value>>,)*
            $($refused: Option<Spanned<Value>>,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* $($ignored: None,)* $($refused: None,)* }
            }
        }

        /// A key with no value, as a template often leaves one, has its default.
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                #[derive(Deserialize)]
                #[serde(deny_unknown_fields, rename_all = "camelCase")]
                struct Given {
                    $($field: Option<$type>,)*
                    $($ignored: Option<Spanned<Value>>,)*
                    $($refused: Option<Spanned<Value>>,)*
                }
                let (Given { $($field,)* $($ignored,)* $($refused,)* }, default) = (Given::deserialize(deserializer)?, Self::default());
                Ok(Self { $($field: $field.unwrap_or(default.$field),)* $($ignored,)* $($refused,)* })
            }
        }

        impl $name {
            pub fn lacks(&self) -> impl Iterator<Item = Lack> {
                let settings = [$((stringify!($ignored), &self.$ignored, false),)* $((stringify!($refused), &self.$refused, true),)*];
                settings.into_iter().filter_map(|(key, setting, changes_the_load)| {
                    let line = setting.as_ref().filter(|it| is_on(&it.value))?.referenced.line();
                    Some(Lack { key, line, changes_the_load })
                })
            }
        }
    };
}

impl Lack {
    /// As the file spells it.
    pub fn name(&self) -> String {
        let capitalized = |word: &str| word[..1].to_uppercase() + &word[1..];
        self.key
            .split('_')
            .enumerate()
            .map(|(at, word)| if at == 0 { word.into() } else { capitalized(word) })
            .collect()
    }
}

fn is_on(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::String(text) => !["", "default", "false"].contains(&text.as_str()),
        Value::Array(items) => !items.is_empty(),
        _ => true,
    }
}

section!(Document {
    global: Option<Spanned<Global>> = None,
    jobs: Vec<Spanned<Job>> = Vec::new(),
} ignored [metrics_endpoints indexers] refused []);

section!(Global {
    gc: bool = false,
    deletion_strategy: DeletionStrategy = DeletionStrategy::Default,
    wait_when_finished: bool = false,
    timeout: Option<Time> = None,
    request_timeout: Option<Time> = None,
    function_templates: Vec<String> = Vec::new(),
    measurements: Vec<Spanned<Measurement>> = Vec::new(),
} ignored [gc_metrics gc_timeout cluster_health indexer_config write_to_file metrics_directory create_tarball]
  refused [hooks]);

section!(Job {
    name: String = String::new(),
    job_type: JobType = JobType::Create,
    job_iterations: u32 = 1,
    objects: Vec<Spanned<Object>> = Vec::new(),
    qps: f64 = 0.0,
    burst: u32 = 0,
    namespace: String = String::new(),
    namespaced_iterations: bool = true,
    iterations_per_namespace: u32 = 1,
    namespace_labels: Labels = Labels::new(),
    namespace_annotations: Labels = Labels::new(),
    job_iteration_delay: Time = Time::seconds(0),
    job_pause: Time = Time::seconds(0),
    object_delay: Time = Time::seconds(0),
    execution_mode: Option<ExecutionMode> = None,
    max_wait_timeout: Time = Time::seconds(4 * 3600),
    pod_wait: bool = false,
    object_wait: bool = false,
    wait_when_finished: bool = true,
    wait_for_deletion: bool = true,
    verify_objects: bool = true,
    error_on_verify: bool = true,
    default_missing_keys_with_zero: bool = false,
    cleanup: bool = true,
    gc: bool = false,
    measurements: Vec<Spanned<Measurement>> = Vec::new(),
    churn_config: Option<Churn> = None,
    churn: bool = false,
    churn_cycles: u32 = 100,
    churn_percent: u32 = 10,
    churn_duration: Time = Time::seconds(3600),
    churn_delay: Time = Time::seconds(300),
    churn_deletion_strategy: DeletionStrategy = DeletionStrategy::Default,
} ignored [pre_load_images pre_load_period pre_load_node_labels skip_indexing metrics_aggregate metrics_closing]
  refused [before_cleanup hooks watchers incremental_load wait_for]);

section!(Object {
    object_template: Option<Spanned<String>> = None,
    replicas: u32 = 1,
    input_vars: Option<Variables> = None,
    run_once: bool = false,
    churn: bool = true,
    api_version: String = "v1".to_owned(),
    kind: String = String::new(),
    label_selector: Labels = Labels::new(),
    patch_type: Option<PatchType> = None,
    wait: bool = true,
    wait_options: WaitOptions = WaitOptions::default(),
} ignored [namespaced] refused [kube_virt_op repeat_every_n_iterations]);

impl Job {
    pub fn qps(&self) -> f64 {
        if self.qps == 0.0 { DEFAULT_QPS } else { self.qps }
    }

    pub fn burst(&self) -> u32 {
        if self.burst == 0 { DEFAULT_BURST } else { self.burst }
    }

    /// In either release's spelling.
    pub fn churn(&self) -> Option<Churn> {
        let (cycles, percent, duration, delay) =
            (self.churn_cycles, self.churn_percent, self.churn_duration, self.churn_delay);
        let older = self.churn.then_some(Churn { cycles, percent, duration, delay, mode: ChurnMode::Namespaces });
        self.churn_config.or(older).filter(|churn| churn.cycles > 0 || !churn.duration.0.is_zero())
    }

    pub fn namespace_of(&self, iteration: u32) -> String {
        match self.namespaced_iterations {
            true => format!("{}-{}", self.namespace, iteration / self.iterations_per_namespace.max(1)),
            false => self.namespace.clone(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobType {
    Create,
    Patch,
    Read,
    Delete,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ExecutionMode {
    Parallel,
    Sequential,
}

#[derive(Clone, Copy, PartialEq, Deserialize, serde::Serialize)]
pub enum PatchType {
    #[serde(rename = "application/json-patch+json")]
    Json,
    #[serde(rename = "application/merge-patch+json")]
    Merge,
    #[serde(rename = "application/strategic-merge-patch+json")]
    Strategic,
    #[serde(rename = "application/apply-patch+yaml")]
    Apply,
}

/// It ends after `cycles` or `duration`, whichever is set and comes first.
#[derive(Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Churn {
    pub cycles: u32,
    pub percent: u32,
    pub duration: Time,
    pub delay: Time,
    pub mode: ChurnMode,
}

impl Default for Churn {
    fn default() -> Self {
        Self { cycles: 0, percent: 0, duration: Time::seconds(0), delay: Time::seconds(0), mode: ChurnMode::Namespaces }
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChurnMode {
    Namespaces,
    Objects,
}

/// How a namespace is deleted.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeletionStrategy {
    /// With all that is in it.
    #[serde(alias = "", alias = "false")]
    Default,
    /// After the job's objects in it, which go one by one.
    Gvr,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct WaitOptions {
    pub api_version: Option<String>,
    pub kind: Option<String>,
    pub label_selector: Labels,
    pub for_condition: Option<String>,
    pub custom_status_paths: Vec<StatusPath>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StatusPath {
    pub key: String,
    pub value: String,
}

/// Each kind of measurement has keys of its own.
#[derive(Deserialize)]
pub struct Measurement {
    pub name: String,
    #[serde(default)]
    pub thresholds: Vec<Limit>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Limit {
    pub condition_type: String,
    pub metric: String,
    pub threshold: Time,
}

/// A length of time in Go's spelling, such as `1m30s`.
#[derive(Clone, Copy)]
pub struct Time(pub Duration);

impl Time {
    const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let time = text.parse::<kube::core::Duration>().ok().filter(|time| !time.is_negative()).map(Duration::from);
        let time = time.filter(|time| *time <= LONGEST_TIME).map(Self);
        time.ok_or_else(|| de::Error::custom(format!("{text:?} is no length of time, such as 90s or 1h30m")))
    }
}
