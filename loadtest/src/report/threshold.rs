//! Limits on figures, which set the exit code.

use std::fmt;

use super::figures;
use super::summary::Summary;

#[derive(Clone, Debug)]
pub struct Threshold {
    pub phase: String,
    pub figure: String,
    pub limit: f64,
    /// Whether the limit is on shoal's ratio to stock.
    pub is_relative: bool,
    /// Whether a phase with no such figure passes, as one that makes no pod does in kube-burner.
    pub is_optional: bool,
}

/// What was missed.
#[derive(Debug)]
pub struct Unmet(pub Vec<String>);

impl fmt::Display for Unmet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "thresholds were missed:\n  {}", self.0.join("\n  "))
    }
}

impl Threshold {
    pub fn absolute(text: &str) -> Result<Self, String> {
        let parts = text.split_once(':').and_then(|(phase, rest)| Some((phase, rest.split_once('=')?)));
        let (phase, (figure, limit)) = parts.ok_or("write it as PHASE:FIGURE=LIMIT")?;
        figures::rank(figure)
            .ok_or_else(|| format!("there is no figure {figure:?}; choose from {}", figures::keys()))?;
        let limit = limit.parse().ok().filter(|limit| *limit >= 0.0).ok_or("the limit must be a number, at least 0")?;
        Ok(Self { phase: phase.to_owned(), figure: figure.to_owned(), limit, is_relative: false, is_optional: false })
    }

    pub fn relative(text: &str) -> Result<Self, String> {
        Ok(Self { is_relative: true, ..Self::absolute(text)? })
    }

    /// Says how it was missed, if it was. Of several managers, shoal is the one that is judged.
    pub(super) fn miss(&self, summary: &Summary) -> Option<String> {
        let Self { phase, figure, limit, .. } = self;
        let rows = summary.phases.iter().filter(|it| it.name == *phase).flat_map(|it| &it.figures);
        let value = rows.into_iter().find(|row| row.key == *figure).and_then(|row| {
            let own = row.managers.get(summary.managers.last()?)?.median;
            let over_nothing = (row.managers.len() > 1).then_some(if own == 0.0 { 0.0 } else { f64::INFINITY });
            if self.is_relative { row.ratio.or(over_nothing) } else { Some(own) }
        });
        let what = if self.is_relative { " of stock's" } else { "" };
        match value {
            Some(value) if value <= *limit => None,
            Some(value) => Some(format!("{phase}:{figure} is {value:.3}{what}, and may be at most {limit}")),
            None => (!self.is_optional).then(|| format!("{phase}:{figure}{what} was not measured")),
        }
    }
}

#[test]
fn a_figure_that_is_too_high_or_missing_is_a_miss() {
    let summary = Summary::of(&super::tests::report("create", &[("shoal", &[2.0]), ("stock", &[8.0])]));
    let miss = |threshold: Result<Threshold, _>| threshold.unwrap().miss(&summary);
    assert_eq!(miss(Threshold::absolute("create:cpu=2")), None);
    assert_eq!(miss(Threshold::relative("create:cpu=0.25")), None);
    assert_eq!(
        miss(Threshold::relative("create:cpu=0.2")).unwrap(),
        "create:cpu is 0.250 of stock's, and may be at most 0.2"
    );
    assert_eq!(miss(Threshold::absolute("roll:cpu=9")).unwrap(), "roll:cpu was not measured");
    assert!(["create:cpus=1", "create:cpu=NaN", "cpu=1"].iter().all(|text| Threshold::absolute(text).is_err()));
}
