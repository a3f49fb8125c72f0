//! Tables for people.

use comfy_table::{CellAlignment, Table, presets};

use crate::benchmark::Benchmark;
use crate::results::{Results, Spread};

/// A table without lines, whose columns from `first_number` on are aligned to the right.
pub fn render<const N: usize>(
    header: [&str; N],
    first_number: usize,
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index < first_number { CellAlignment::Left } else { CellAlignment::Right });
    }
    table.trim_fmt()
}

/// The benchmarks and what each measures.
pub fn catalog(benchmarks: &[Benchmark]) -> String {
    let row = |benchmark: &Benchmark| {
        let varies = benchmark.sweep.as_ref().map_or("", |sweep| sweep.label);
        [benchmark.name, benchmark.about, varies].map(String::from)
    };
    render(["benchmark", "what it measures", "@"], 3, benchmarks.iter().map(row))
}

/// Both figures, their ratio and its spread, and then the benchmarks that gave none.
pub fn results(results: &Results) -> String {
    let rows = results.figures.iter().map(|figure| {
        let ratio = figure.ratio.map_or_else(String::new, |ratio| format!("{:.2}x", ratio.median));
        let spread = figure.ratio.filter(|_| figure.linux.len() > 1);
        let spread = spread.map_or_else(String::new, |ratio| format!("{:.2} to {:.2}", ratio.low, ratio.high));
        [figure.name(), figure.unit.clone(), median(&figure.linux), median(&figure.sinter), ratio, spread]
    });
    let second = results.second_side();
    let table = render(["benchmark", "unit", "Linux", second, "times better", "spread"], 2, rows);
    let mut text = format!("{}\n\n{table}", results.machine());
    for (what, list) in [("skipped", &results.skipped), ("failed", &results.failed)] {
        text.extend(list.iter().map(|missing| format!("\n{} {what}: {}", missing.benchmark, missing.reason)));
    }
    text
}

/// The median of some samples, for reading.
pub fn median(samples: &[f64]) -> String {
    Spread::of(samples).map_or_else(String::new, |spread| number(spread.median))
}

/// A number with thousands set apart, and a decimal only if it is small.
pub fn number(value: f64) -> String {
    if value < 99.95 { format!("{value:.1}") } else { indicatif::HumanCount(value.round() as u64).to_string() }
}
