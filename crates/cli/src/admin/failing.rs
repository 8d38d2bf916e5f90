//! What the admin commands say of a kind that workers cannot list or watch.

use shoal_api::v1::FailingKind;

/// The kind, the cause, and the controllers that wait.
pub fn describe(FailingKind { resource, cause, waiting, workers, .. }: &FailingKind) -> String {
    let effect = match waiting.as_slice() {
        [] => "no controller waits for it".to_owned(),
        [one] => format!("the {one} controller waits for it"),
        all => format!("the {} controllers wait for it", all.join(", ")),
    };
    format!("{resource} cannot be read on {}, and {effect}: {cause}", workers.join(", "))
}

pub fn cure(kind: &FailingKind) -> &'static str {
    match kind.obstacle.as_str() {
        "refused" => "give the workers the right to list and watch it, and see that no proxy refuses them",
        _ => "search the API server's log for it: an object that cannot be decrypted or converted stops its whole kind",
    }
}
