//! Draws results as SVG: one overview of the ratios, and one file for each sweep.

use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::results::{Figure, Results, Spread};
use crate::table::number;

const FONT: &str = "sans-serif";
const LINUX: RGBColor = RGBColor(0x70, 0x70, 0x70);
const SINTER: RGBColor = RGBColor(0xd5, 0x5e, 0x00);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Two lines over one pair of axes.
struct Panel<'a> {
    x_label: &'a str,
    y_label: &'a str,
    /// Linux's points, then Sinter's.
    lines: [Vec<(f64, f64)>; 2],
}

/// Writes `ratios.svg`, and `GROUP-NAME.svg` for each benchmark that was measured at several points.
pub fn draw_all(results: &Results, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    draw_ratios(results, &folder.join("ratios.svg"))?;
    for figures in results.figures.chunk_by(|a, b| a.benchmark == b.benchmark) {
        let panels = panels(figures);
        if !panels.is_empty() {
            let path = folder.join(figures[0].benchmark.replace('/', "-") + ".svg");
            let root = SVGBackend::new(&path, (460 * panels.len() as u32, 360)).into_drawing_area();
            root.fill(&WHITE)?;
            let areas = root.titled(&figures[0].benchmark, (FONT, 20))?.split_evenly((1, panels.len()));
            panels.iter().zip(areas).try_for_each(|(panel, area)| draw_panel(panel, results.second_side(), &area))?;
            root.present()?;
        }
    }
    Ok(())
}

/// Each metric against the swept value, and latency against throughput where a benchmark has both.
fn panels(figures: &[Figure]) -> Vec<Panel<'_>> {
    let metrics: Vec<&str> =
        figures.iter().take_while(|it| it.name() == figures[0].name()).map(|it| &*it.unit).collect();
    let Some(point) = figures[0].point.as_ref().filter(|_| figures.len() > metrics.len()) else { return Vec::new() };
    let line = |unit: &str, side: fn(&Figure) -> &[f64]| -> Vec<(f64, f64)> {
        let at = |figure: &Figure| Some((f64::from(figure.point.as_ref()?.value), Spread::of(side(figure))?.median));
        figures.iter().filter(|figure| figure.unit == unit).filter_map(at).collect()
    };
    let lines = |unit| [line(unit, |figure| &figure.linux), line(unit, |figure| &figure.sinter)];
    let mut panels: Vec<Panel> =
        metrics.iter().map(|unit| Panel { x_label: &point.label, y_label: unit, lines: lines(unit) }).collect();
    if let [throughput, latency] = &panels[..]
        && latency.y_label.ends_with("µs")
    {
        let curve =
            |side: usize| throughput.lines[side].iter().zip(&latency.lines[side]).map(|(x, y)| (x.1, y.1)).collect();
        panels.push(Panel { x_label: throughput.y_label, y_label: latency.y_label, lines: [curve(0), curve(1)] });
    }
    panels
}

fn from_zero(values: impl Iterator<Item = f64>) -> Range<f64> {
    0.0..values.fold(1.0, f64::max) * 1.05
}

fn draw_panel(panel: &Panel, second_side: &str, area: &Area) -> Result<()> {
    let points = || panel.lines.iter().flatten();
    let mut chart = (ChartBuilder::on(area).margin(12).x_label_area_size(40).y_label_area_size(70))
        .build_cartesian_2d(from_zero(points().map(|point| point.0)), from_zero(points().map(|point| point.1)))?;
    let label = |value: &f64| number(*value).trim_end_matches(".0").to_owned();
    (chart.configure_mesh().max_light_lines(0).x_labels(6).y_labels(6).label_style((FONT, 14)))
        .x_label_formatter(&label)
        .y_label_formatter(&label)
        .x_desc(panel.x_label)
        .y_desc(panel.y_label)
        .draw()?;
    for (line, (name, colour)) in panel.lines.iter().zip([("Linux", LINUX), (second_side, SINTER)]) {
        let series = LineSeries::new(line.iter().copied(), colour.filled().stroke_width(2)).point_size(3);
        let key = move |(x, y)| PathElement::new([(x, y), (x + 16, y)], colour.stroke_width(2));
        chart.draw_series(series)?.label(name).legend(key);
    }
    Ok(chart.configure_series_labels().position(SeriesLabelPosition::LowerMiddle).label_font((FONT, 14)).draw()?)
}

/// One bar for each figure, from Linux's level on a logarithmic scale, with a line across it for the spread.
fn draw_ratios(results: &Results, path: &Path) -> Result<()> {
    let bar = |figure: &Figure| Some((format!("{}, {}", figure.name(), figure.unit), figure.ratio?));
    let bars: Vec<(String, Spread)> = results.figures.iter().rev().filter_map(bar).collect();
    let low = bars.iter().map(|(_, ratio)| ratio.low).fold(1.0, f64::min).log2().floor();
    let high = bars.iter().map(|(_, ratio)| ratio.high).fold(1.0, f64::max).log2().ceil() + 0.5;
    let root = SVGBackend::new(path, (900, 110 + 20 * bars.len() as u32)).into_drawing_area();
    root.fill(&WHITE)?;
    let mut chart = (ChartBuilder::on(&root).caption(results.machine(), (FONT, 16)).margin(10).margin_left(280))
        .x_label_area_size(40)
        .build_cartesian_2d(low..high, 0.0..bars.len().max(1) as f64)?;
    (chart.configure_mesh().disable_y_mesh().max_light_lines(0).label_style((FONT, 14)))
        .x_labels((high - low) as usize + 1)
        .x_label_formatter(&|power| format!("{}x", (power.exp2() * 100.0).round() / 100.0))
        .x_desc(format!("{}: times better than Linux", results.second_side()))
        .draw()?;
    for (row, (name, ratio)) in bars.iter().enumerate() {
        let (y, area) = (row as f64 + 0.5, chart.plotting_area());
        area.draw(&Rectangle::new([(0.0, y - 0.35), (ratio.median.log2(), y + 0.35)], SINTER.filled()))?;
        area.draw(&PathElement::new([(ratio.low.log2(), y), (ratio.high.log2(), y)], BLACK))?;
        let (right, top) = chart.backend_coord(&(ratio.high.log2().max(0.0), y + 0.25));
        root.draw(&Text::new(name.as_str(), (10, top), (FONT, 14)))?;
        root.draw(&Text::new(format!("{:.2}", ratio.median), (right + 6, top), (FONT, 14)))?;
    }
    Ok(root.present()?)
}
