//! Logs, as text or as JSON. In both, an entry is one line, whatever the cluster puts in a name or a message.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    fmt,
    io::{self, IsTerminal},
    sync::atomic::{AtomicBool, Ordering},
};

use clap::{Args, ValueEnum};
use shoal_controllers::settings::go;
use tracing::Subscriber;
use tracing_subscriber::{
    EnvFilter, Layer,
    field::RecordFields,
    fmt::{
        FormatFields, MakeWriter,
        format::{DefaultFields, Writer},
    },
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use super::{is_unprintable, json::JsonLines};

static JSON: AtomicBool = AtomicBool::new(false);

#[derive(Args)]
pub struct LogFlags {
    /// How much to log: 4 adds debugging, and 6 adds tracing
    #[arg(long = "v", short = 'v', value_name = "LEVEL", default_value = "0", value_parser = go::integer::<i32>)]
    verbosity: i32,
    /// How to write logs
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = Format::Text)]
    logging_format: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl LogFlags {
    /// Sends the process's logs, and its panics, to standard error.
    pub fn start(&self) {
        // Only our own crates say more: a library that traces its requests would print their tokens.
        let from_flag = match self.verbosity {
            ..4 => "",
            4..6 => "shoal=debug",
            6.. => "shoal=trace",
        };
        let from_variable = std::env::var("SHOAL_LOG").ok().filter(|filter| !filter.is_empty());
        let filter = format!("{from_flag},{}", from_variable.as_deref().unwrap_or("info"));
        subscriber(self.logging_format, &filter, io::stderr, io::stderr().is_terminal()).init();
        JSON.store(self.logging_format == Format::Json && tracing::enabled!(tracing::Level::ERROR), Ordering::Relaxed);

        // A panic in a reconcile is survived, and its message may quote an object.
        if tracing::enabled!(tracing::Level::ERROR) {
            std::panic::set_hook(Box::new(|panic| {
                let backtrace = Some(Backtrace::capture()).filter(|it| it.status() == BacktraceStatus::Captured);
                tracing::error!(backtrace = backtrace.map(tracing::field::display), "{panic}");
            }));
        }
    }
}

/// Whether all that goes to standard error should be a JSON log entry.
pub fn logs_are_json() -> bool {
    JSON.load(Ordering::Relaxed)
}

fn subscriber<W>(format: Format, filter: &str, writer: W, colour: bool) -> impl Subscriber + Send + Sync + use<W>
where
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    let lines = match format {
        Format::Text => {
            tracing_subscriber::fmt::layer().with_writer(writer).with_ansi(colour).fmt_fields(EscapedFields).boxed()
        }
        Format::Json => JsonLines(writer).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(EnvFilter::builder().parse_lossy(filter))
}

/// The usual text of fields, which by itself escapes nothing in a displayed value.
struct EscapedFields;

impl<'w> FormatFields<'w> for EscapedFields {
    fn format_fields<R: RecordFields>(&self, writer: Writer<'w>, fields: R) -> fmt::Result {
        DefaultFields::new().format_fields(Writer::new(&mut Escaping(writer)), fields)
    }
}

struct Escaping<W>(W);

impl<W: fmt::Write> fmt::Write for Escaping<W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if !text.contains(is_unprintable) {
            return self.0.write_str(text);
        }
        text.chars().try_for_each(|c| match is_unprintable(c) {
            true => write!(self.0, "{}", c.escape_default()),
            false => self.0.write_char(c),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Seek},
        sync::Arc,
    };

    use serde_json::{Value, json};

    use super::*;

    const UNRULY: &str = "a\nERROR forged\r\u{1b}[2J\u{9b}\u{202e}\"é";

    fn logged(format: Format) -> String {
        let file = Arc::new(tempfile::tempfile().unwrap());
        tracing::subscriber::with_default(subscriber(format, "info", file.clone(), false), || {
            let span = tracing::info_span!("reconcile", key = %UNRULY, shard = 7);
            tracing::warn!(parent: &span, error = %UNRULY, shard = 8, level = "mine", done = false, "about {UNRULY}");
            tracing::debug!("left out");
        });
        let (mut file, mut text) = (&*file, String::new());
        file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
        let line = text.strip_suffix('\n').unwrap();
        assert!(!line.contains(is_unprintable), "{line:?}");
        line.into()
    }

    #[test]
    fn text_from_the_cluster_is_spelled_out() {
        let (line, spelled) = (logged(Format::Text), r#"a\nERROR forged\r\u{1b}[2J\u{9b}\u{202e}"é"#);
        assert!(line.contains(&format!("key={spelled} ")) && line.contains(&format!("error={spelled} ")), "{line}");
    }

    #[test]
    fn json_has_stocks_keys_and_loses_nothing() {
        let mut entry: serde_json::Map<String, Value> = serde_json::from_str(&logged(Format::Json)).unwrap();
        assert!(entry.remove("ts").unwrap().as_f64().unwrap() > 1e12, "it is in milliseconds");
        assert!(entry.remove("caller").unwrap().as_str().unwrap().contains("logs.rs:"));
        let expected = json!({
            "level": "warn", "v": 0, "logger": module_path!(), "msg": format!("about {UNRULY}"),
            "err": UNRULY, "key": UNRULY, "shard": 8, "done": false,
        });
        assert_eq!(Value::Object(entry), expected);
    }
}
