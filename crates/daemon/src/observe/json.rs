//! JSON logs with the keys of stock's, so that a pipeline that reads those reads these.

use std::{
    fmt::{self, Write as _},
    io::Write as _,
    time::{SystemTime, UNIX_EPOCH},
};

use serde_json::{Map, Value};
use tracing::{
    Event, Level, Subscriber,
    field::{Field, Visit},
    span,
};
use tracing_subscriber::{Layer, fmt::MakeWriter, layer::Context, registry::LookupSpan};

use super::is_unprintable;

/// Writes each event as one flat object, with the fields of its spans.
pub(super) struct JsonLines<W>(pub W);

#[derive(Default)]
struct Fields(Map<String, Value>);

impl<S, W> Layer<S> for JsonLines<W>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    W: for<'a> MakeWriter<'a> + 'static,
{
    fn on_new_span(&self, attributes: &span::Attributes<'_>, id: &span::Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let (mut entry, source) = (Fields::default(), event.metadata());
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            entry.0.extend(span.extensions().get::<Fields>().into_iter().flat_map(|fields| fields.0.clone()));
        }
        event.record(&mut entry);

        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        entry.set("ts", now.as_micros() as f64 / 1000.0);
        entry.set("level", source.level().as_str().to_ascii_lowercase());
        entry.set("logger", source.target());
        if let Some((file, line)) = source.file().zip(source.line()) {
            entry.set("caller", format!("{file}:{line}"));
        }
        // As in stock, an error is an entry with no verbosity.
        match *source.level() {
            Level::ERROR => {}
            Level::WARN | Level::INFO => entry.set("v", 0),
            Level::DEBUG => entry.set("v", 4),
            Level::TRACE => entry.set("v", 6),
        }
        // There is nowhere to report that the log cannot be written.
        let _ = self.0.make_writer().write_all(entry.line().as_bytes());
    }
}

impl Fields {
    fn set(&mut self, name: &str, value: impl Into<Value>) {
        let name = match name {
            "message" => "msg",
            "error" => "err",
            _ => name,
        };
        self.0.insert(name.into(), value.into());
    }

    /// JSON allows some unprintable characters in a string. They are escaped too.
    fn line(self) -> String {
        let mut line = String::new();
        for c in Value::Object(self.0).to_string().chars() {
            // Writing to a `String` cannot fail.
            let _ = if is_unprintable(c) { write!(line, "\\u{:04x}", u32::from(c)) } else { line.write_char(c) };
        }
        line + "\n"
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set(field.name(), format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field.name(), value);
    }
}
