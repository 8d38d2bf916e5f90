//! Reads Prometheus' text format.

/// One scrape of a `/metrics` page.
#[derive(Clone, Debug)]
pub struct Metrics {
    text: String,
}

impl Metrics {
    /// Wraps the text of a page.
    pub fn new(text: String) -> Self {
        Self { text }
    }

    /// The page as it was served.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The sum of the samples called `name` that have all of `labels`, or none if there is no such sample.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let value = |line: &str| {
            let (series, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
            let own = if series.is_empty() { "" } else { series.strip_prefix('{')? };
            let own = format!(",{own}");
            // A quote inside a value is escaped, so a match cannot begin inside one.
            let has = |(key, value): &(&str, &str)| own.contains(&format!(",{key}=\"{}\"", escape(value)));
            labels.iter().all(has).then(|| value.parse::<f64>().ok())?
        };
        self.text.lines().filter_map(value).reduce(|sum, value| sum + value)
    }
}

fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_are_chosen_by_whole_name_and_whole_labels() {
        let page = "# TYPE a gauge\na{kind=\"Pod\",x=\"1 2\"} 2\na{subkind=\"Pod\"} 3\na_total 7\nb 1.5\n";
        let metrics = Metrics::new(page.into());
        assert_eq!(metrics.sum("a", &[]), Some(5.0));
        assert_eq!(metrics.sum("a", &[("kind", "Pod"), ("x", "1 2")]), Some(2.0));
        assert_eq!(metrics.sum("a", &[("kind", "Po")]), None);
        assert_eq!(metrics.sum("b", &[]), Some(1.5));
    }
}
