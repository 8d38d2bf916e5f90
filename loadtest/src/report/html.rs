//! One page that needs no other file, and runs no script.

use std::fmt::Write;

use anyhow::Result;

use super::summary::Summary;
use super::{Report, plots};

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1f24; background: #fff; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d0d7de }
svg { max-width: 100%; height: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .6rem; text-align: right }
tr > :first-child { text-align: left; white-space: pre-wrap }
tbody tr:nth-child(odd) { background: #f6f8fa }
nav a { margin-right: 1rem }
.alert { background: #fff1e5; border-left: 4px solid #d55e00; padding: .5rem 1rem; white-space: pre-wrap }
</style>
"#;

pub fn page(report: &Report, summary: &Summary, unmet: &[String]) -> Result<String> {
    let (mut page, title) = (HEAD.to_owned(), escape(&report.title));
    writeln!(page, "<title>{title}</title>\n<h1>{title}</h1>")?;
    let runs =
        |manager: &String| format!("{} of {manager}", report.runs.iter().filter(|it| it.manager == *manager).count());
    let runs = escape(&summary.managers.iter().map(runs).collect::<Vec<_>>().join(", "));
    let legend = "A figure is the median of its runs, with their range. Lines show each manager's first run.";
    writeln!(page, "<p>{}. Runs: {runs}. {legend}</p>", report.setting())?;
    let cut_short = report.cut_short.iter().map(|cause| format!("Cut short: {cause}"));
    for alert in cut_short.chain(unmet.iter().map(|miss| format!("Missed: {miss}"))) {
        writeln!(page, "<p class=\"alert\">{}</p>", escape(&alert))?;
    }
    let link = |(at, name)| format!("<a href=\"#phase-{at}\">{name}</a> ");
    let links: String = summary.phases.iter().map(|phase| escape(&phase.name)).enumerate().map(link).collect();
    writeln!(page, "<nav>{links}</nav>")?;

    for (at, phase) in summary.phases.iter().enumerate() {
        writeln!(page, "<h2 id=\"phase-{at}\">{}</h2>", escape(&phase.name))?;
        page.extend(plots::of(report, summary, phase)?.into_iter().map(|plot| plot.svg));
        writeln!(page, "<table>\n<thead>{}</thead>\n<tbody>", row("th", summary.header(phase)))?;
        page.extend(phase.figures.iter().map(|figure| row("td", summary.cells(figure)) + "\n"));
        writeln!(page, "</tbody>\n</table>")?;
    }
    Ok(page + "</html>\n")
}

fn row(tag: &str, cells: Vec<String>) -> String {
    format!("<tr>{}</tr>", cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell))).collect::<String>())
}

/// For text between tags. None goes into an attribute.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[test]
fn names_stay_text() {
    let name = "<script>alert(1)</script>";
    let mut report = super::tests::report(name, &[("stock", &[8.0]), ("shoal", &[2.0]), (name, &[1.0])]);
    report.cut_short = Some(name.to_owned());
    let page = page(&report, &Summary::of(&report), &[name.to_owned()]).unwrap();
    assert!(!page.contains("<script") && page.contains("&lt;script&gt;"));
    assert_eq!(page.matches("<svg").count(), 4);
}
