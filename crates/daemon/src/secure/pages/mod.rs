//! The pages on which a process describes itself: `/configz`, `/flagz` and `/statusz`, in stock's formats.
//!
//! They show the command line, so only the secure port has them.

mod configz;
mod flag_values;
mod negotiation;

use std::collections::BTreeMap;

use http::{HeaderValue, Response, StatusCode, header, request::Parts};
use jiff::Timestamp;
use serde_json::{Value, json};
use shoal_sharding::KubeVersion;

pub use self::flag_values::FlagValues;
use self::negotiation::{Encoding, Form, GROUP};
use crate::observe::Release;

/// Tools pick these pages by the component that they are about.
const COMPONENT: &str = "kube-controller-manager";

const PATHS: [&str; 6] = ["/configz", "/flagz", "/healthz", "/livez", "/metrics", "/readyz"];

/// Stock varies its separators, to the same end.
const CAUTION: &str =
    "Warning: This text is for people to read, and its layout may change. Programs should ask for JSON.";

const JSON: &str = "application/json";

pub struct Pages {
    flags: FlagValues,
    release: Release,
    started: Timestamp,
}

/// A page that has both forms.
struct Page {
    kind: &'static str,
    title: &'static str,
    lines: String,
    fields: Value,
}

impl Pages {
    pub fn new(flags: FlagValues, release: Release) -> Self {
        Self { flags, release, started: Timestamp::now() }
    }

    /// Shows the port that is in use, whose default depends on the command.
    pub(super) fn on_port(mut self, port: u16) -> Self {
        self.flags.set("secure-port", port.into());
        self
    }

    /// The reply, if the request is for one of these pages.
    pub(super) fn answer(&self, request: &Parts) -> Option<Response<String>> {
        let accept = request.headers.get(header::ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();
        match request.uri.path() {
            "/configz" => Some(reply(JSON, configz::page(&self.flags, self.release.version()).to_string())),
            "/flagz" => Some(self.flagz().render(accept)),
            "/statusz" => Some(self.statusz(Timestamp::now()).render(accept)),
            _ => None,
        }
    }

    fn flagz(&self) -> Page {
        let flags = BTreeMap::from_iter(self.flags.texts());
        Page {
            kind: "Flagz",
            title: if self.release.version() < KubeVersion::v1(35) { "flags" } else { "flagz" },
            lines: flags.iter().map(|(name, value)| format!("{name}={value}\n")).collect(),
            fields: json!({"flags": flags}),
        }
    }

    fn statusz(&self, now: Timestamp) -> Page {
        let (up, binary) = (now.duration_since(self.started).as_secs().max(0), self.release.full_version());
        let emulated = self.release.features().map(|features| features.version().to_string());
        let facts = [
            ("Started", Some(self.started.strftime("%a %b %e %H:%M:%S UTC %Y").to_string())),
            ("Up", Some(format!("{} hr {:02} min {:02} sec", up / 3600, up / 60 % 60, up % 60))),
            ("Go version", Some(String::new())),
            ("Binary version", Some(binary.clone())),
            ("Emulation version", emulated.clone()),
            ("Paths", Some(PATHS.join(" "))),
        ];
        let lines = facts.into_iter().filter_map(|(name, value)| Some(format!("{name}: {}\n", value?))).collect();
        let mut fields = json!({
            "startTime": format!("{:.0}", self.started),
            "uptimeSeconds": up,
            "goVersion": "",
            "binaryVersion": binary,
            "paths": PATHS,
        });
        if let Some(emulated) = emulated {
            fields["emulationVersion"] = emulated.into();
        }
        Page { kind: "Statusz", title: "statusz", lines, fields }
    }
}

impl Page {
    fn render(self, accept: &str) -> Response<String> {
        let Self { kind, title, lines, fields: mut object } = self;
        let (encoding, version) = match negotiation::choose(accept, kind) {
            Some(Form::Structured { encoding, version }) => (encoding, version),
            Some(Form::Text) => {
                return reply("text/plain; charset=utf-8", format!("\n{COMPONENT} {title}\n{CAUTION}\n\n{lines}"));
            }
            None => return not_acceptable(kind),
        };
        object["kind"] = kind.into();
        object["apiVersion"] = format!("{GROUP}/{version}").into();
        object["metadata"] = json!({"name": COMPONENT});
        let mut response = match encoding {
            Encoding::Json => reply(JSON, format!("{object}\n")),
            // JSON is YAML too.
            Encoding::Yaml => {
                reply("application/yaml", serde_saphyr::to_string(&object).unwrap_or_else(|_| object.to_string()))
            }
        };
        if version == negotiation::DEPRECATED {
            let warning = HeaderValue::from_static(r#"299 - "v1alpha1 is deprecated; ask for v1beta1""#);
            response.headers_mut().insert(header::WARNING, warning);
        }
        response
    }
}

fn not_acceptable(kind: &str) -> Response<String> {
    let status = json!({
        "kind": "Status",
        "apiVersion": "v1",
        "metadata": {},
        "status": "Failure",
        "message": format!("accept text/plain, or application/json;g={GROUP};v=v1beta1;as={kind}, or the same in YAML"),
        "reason": "NotAcceptable",
        "code": 406,
    });
    let mut response = reply(JSON, format!("{status}\n"));
    *response.status_mut() = StatusCode::NOT_ACCEPTABLE;
    response
}

fn reply(content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statusz(accept: &str) -> Response<String> {
        let started = "2027-01-04T09:00:00.5Z".parse().unwrap();
        let pages = Pages { started, ..Pages::new(FlagValues::default(), Release::default()) };
        pages.statusz("2027-01-05T10:02:04Z".parse().unwrap()).render(accept)
    }

    #[test]
    fn the_text_has_gos_times() {
        let text = statusz("*/*").into_body();
        assert!(text.contains("\n\nStarted: Mon Jan  4 09:00:00 UTC 2027\nUp: 25 hr 02 min 03 sec\n"), "{text}");
    }

    #[test]
    fn json_and_yaml_hold_one_object() {
        let [json, yaml] =
            ["json", "yaml"].map(|it| statusz(&format!("application/{it};g={GROUP};v=v1beta1;as=Statusz")));
        let object: Value = serde_json::from_str(json.body()).unwrap();
        assert_eq!(serde_saphyr::from_str::<Value>(yaml.body()).unwrap(), object);
        assert_eq!([&object["apiVersion"], &object["startTime"]], ["config.k8s.io/v1beta1", "2027-01-04T09:00:00Z"]);
        assert!(object["uptimeSeconds"] == 90123 && !json.headers().contains_key(header::WARNING));
    }

    #[test]
    fn an_old_version_is_warned_of_and_plain_json_is_refused() {
        let old = statusz("application/json;g=config.k8s.io;v=v1alpha1;as=Statusz");
        assert!(old.status() == 200 && old.headers().contains_key(header::WARNING));
        assert_eq!(statusz("application/json").status(), 406);
    }
}
