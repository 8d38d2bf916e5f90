//! The plots of one phase, as SVG.

use anyhow::Result;
use plotters::prelude::*;

use super::figures::MEBIBYTE;
use super::summary::{PhaseSummary, Summary};
use super::{Report, SHOAL, STOCK};
use crate::measure::Sample;

const SIZE: (u32, u32) = (460, 260);
const FONT: (&str, u32) = ("sans-serif", 15);
/// More would not show at this size.
const MOST_POINTS: usize = 400;

/// The figures whose ratios are plotted.
const HEADLINES: [(&str, &str); 8] = [
    ("wall", "Wall time"),
    ("cpu", "CPU"),
    ("server-cpu", "Server CPU"),
    ("memory", "Memory"),
    ("largest-memory", "Largest process"),
    ("received", "Bytes received"),
    ("writes", "Writes"),
    ("conflicts", "Conflicts"),
];

type Series = (&'static str, &'static str, fn(&Sample) -> f64);

const SERIES: [Series; 3] = [
    ("pods", "Ready pods", |sample| sample.ready_pods as f64),
    ("cpu", "The manager's CPU, s", |sample| sample.cpu_seconds),
    ("memory", "The manager's memory, MiB", |sample| sample.memory_bytes as f64 / MEBIBYTE),
];

pub struct Plot {
    pub name: &'static str,
    pub svg: String,
}

/// Lines show the first run of each manager.
pub fn of(report: &Report, summary: &Summary, phase: &PhaseSummary) -> Result<Vec<Plot>> {
    let ratio = |(key, label)| Some((label, phase.figures.iter().find(|row| row.key == key)?.ratio?));
    let ratios: Vec<_> = HEADLINES.into_iter().rev().filter_map(ratio).collect();
    let mut plots = Vec::new();
    if !ratios.is_empty() {
        plots.push(Plot { name: "ratios", svg: bars(&format!("{}: {SHOAL} / {STOCK}", phase.name), &ratios)? });
    }
    for (name, title, value) in SERIES {
        let line = |manager: &String| {
            let timeline = &report.measurements(manager, &phase.name).next()?.timeline;
            let samples = timeline.iter().step_by(timeline.len().div_ceil(MOST_POINTS).max(1));
            let points: Vec<_> = samples.map(|sample| (sample.seconds, value(sample))).collect();
            (points.len() > 1 && points.iter().any(|(_, y)| *y > 0.0)).then(|| (manager.clone(), points))
        };
        let series: Vec<_> = summary.managers.iter().filter_map(line).collect();
        if !series.is_empty() {
            plots.push(Plot { name, svg: lines(title, &series)? });
        }
    }
    Ok(plots)
}

/// Colours that those who cannot tell red from green can tell apart.
fn colour(manager: &str) -> RGBColor {
    match manager {
        SHOAL => RGBColor(0, 114, 178),
        STOCK => RGBColor(213, 94, 0),
        _ => RGBColor(120, 120, 120),
    }
}

fn bars(title: &str, ratios: &[(&str, f64)]) -> Result<String> {
    let (mut svg, longest) = (String::new(), ratios.iter().map(|(_, ratio)| *ratio).fold(1.0, f64::max));
    {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        area.fill(&WHITE)?;
        let mut builder = ChartBuilder::on(&area);
        builder.caption(title, FONT).margin(10).x_label_area_size(24).y_label_area_size(100);
        let mut chart = builder.build_cartesian_2d(0.0..longest * 1.15, -0.5..ratios.len() as f64 - 0.5)?;
        let label = |at: &f64| ratios.get(*at as usize).filter(|_| at.fract() == 0.0).map_or("", |it| it.0).to_owned();
        let mut mesh = chart.configure_mesh();
        mesh.disable_mesh().x_labels(6).y_labels(ratios.len()).y_label_formatter(&label).label_style(FONT).draw()?;
        let rows = || ratios.iter().enumerate().map(|(at, (_, ratio))| (at as f64, *ratio));
        let fill = colour(SHOAL).filled();
        chart.draw_series(rows().map(|(y, ratio)| Rectangle::new([(0.0, y - 0.35), (ratio, y + 0.35)], fill)))?;
        chart.draw_series(LineSeries::new([(1.0, -0.5), (1.0, ratios.len() as f64)], colour(STOCK)))?;
        let figure = |(y, ratio)| EmptyElement::at((ratio, y)) + Text::new(format!("{ratio:.2}"), (5, -5), FONT);
        chart.draw_series(rows().map(figure))?;
        area.present()?;
    }
    Ok(svg)
}

fn lines(title: &str, series: &[(String, Vec<(f64, f64)>)]) -> Result<String> {
    let points = series.iter().flat_map(|(_, points)| points);
    let (width, height) = points.fold((1.0, 0.0), |(width, height), &(x, y)| (x.max(width), y.max(height)));
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        area.fill(&WHITE)?;
        let mut builder = ChartBuilder::on(&area);
        builder.caption(title, FONT).margin(10).x_label_area_size(38).y_label_area_size(48);
        let mut chart = builder.build_cartesian_2d(0.0..width, 0.0..height * 1.3)?;
        // Rounded, as a tick such as 0.30000000000000004 would be printed whole.
        let tick = |value: &f64| ((value * 100.0).round() / 100.0).to_string();
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.08)).x_labels(6).y_labels(6).x_desc("Seconds");
        mesh.x_label_formatter(&tick).y_label_formatter(&tick).label_style(FONT).draw()?;
        for (manager, points) in series {
            let stroke = colour(manager).stroke_width(2);
            let drawn = chart.draw_series(LineSeries::new(points.iter().copied(), stroke))?;
            drawn.label(manager).legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], stroke));
        }
        chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).label_font(FONT).draw()?;
        area.present()?;
    }
    Ok(svg)
}
