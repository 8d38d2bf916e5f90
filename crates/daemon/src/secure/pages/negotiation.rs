//! Which form of `/flagz` or `/statusz` an `Accept` header asks for.

pub(super) const GROUP: &str = "config.k8s.io";
pub(super) const DEPRECATED: &str = "v1alpha1";
const VERSIONS: [&str; 2] = ["v1beta1", DEPRECATED];

#[derive(Debug, PartialEq)]
pub(super) enum Form {
    Text,
    Structured { encoding: Encoding, version: &'static str },
}

#[derive(Debug, PartialEq)]
pub(super) enum Encoding {
    Json,
    Yaml,
}

/// One of the header's alternatives, such as `application/json;g=config.k8s.io;v=v1beta1;as=Flagz`.
struct MediaRange<'a> {
    media_type: &'a str,
    parameters: Vec<(&'a str, &'a str)>,
}

/// The best liked form that a page of this `kind` has. Of two that are liked as well, the more exact wins.
pub(super) fn choose(accept: &str, kind: &str) -> Option<Form> {
    if accept.trim().is_empty() {
        return Some(Form::Text);
    }
    let mut ranges = Vec::from_iter(accept.split(',').map(MediaRange::parse));
    ranges.sort_by(|a, b| b.quality().total_cmp(&a.quality()).then(a.wildcards().cmp(&b.wildcards())));
    ranges.iter().find_map(|range| range.form(kind))
}

impl<'a> MediaRange<'a> {
    fn parse(text: &'a str) -> Self {
        let (media_type, parameters) = text.split_once(';').unwrap_or((text, ""));
        let parameters = parameters.split(';').filter_map(|parameter| parameter.split_once('='));
        Self { media_type: media_type.trim(), parameters: parameters.map(|(k, v)| (k.trim(), v.trim())).collect() }
    }

    fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.iter().find(|(key, _)| *key == name).map(|(_, value)| *value)
    }

    fn quality(&self) -> f32 {
        self.parameter("q").map_or(1.0, |quality| quality.parse().unwrap_or(0.0))
    }

    fn wildcards(&self) -> usize {
        self.media_type.matches('*').count()
    }

    /// An object is for a caller that names its group, version and kind, and text for one that names none.
    fn form(&self, kind: &str) -> Option<Form> {
        match ["g", "v", "as"].map(|name| self.parameter(name)) {
            [None, None, None] => matches!(self.media_type, "text/plain" | "text/*" | "*/*").then_some(Form::Text),
            [Some(GROUP), Some(version), Some(wanted)] if wanted == kind => {
                let encoding = match self.media_type {
                    "application/json" | "application/*" | "*/*" => Encoding::Json,
                    "application/yaml" => Encoding::Yaml,
                    _ => return None,
                };
                Some(Form::Structured { encoding, version: VERSIONS.into_iter().find(|known| *known == version)? })
            }
            _ => None,
        }
    }
}

#[test]
fn the_best_liked_form_that_exists_is_chosen() {
    let json = || Some(Form::Structured { encoding: Encoding::Json, version: "v1beta1" });
    for (accept, form) in [
        ("", Some(Form::Text)),
        ("text/html, */*;q=0.8", Some(Form::Text)),
        ("application/json, text/plain", Some(Form::Text)),
        ("application/json; as=Flagz; v=v1beta1; g=config.k8s.io", json()),
        ("*/*, application/json;g=config.k8s.io;v=v1beta1;as=Flagz", json()),
        ("application/json;g=config.k8s.io;v=v1beta1;as=Flagz;q=0.5, text/plain", Some(Form::Text)),
        ("application/json", None),
        ("application/json;g=config.k8s.io;v=v1;as=Flagz", None),
        ("application/json;g=config.k8s.io;v=v1beta1;as=Statusz", None),
        ("text/plain;g=config.k8s.io;v=v1beta1;as=Flagz", None),
        (";;=,;q=NaN,", None),
    ] {
        assert_eq!(choose(accept, "Flagz"), form, "{accept}");
    }
}
