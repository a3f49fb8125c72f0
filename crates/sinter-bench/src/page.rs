//! Fills in the figures of a Markdown page.
//!
//! What stands between a line `<!-- figures: NAME... -->` and the line `<!-- end -->` is replaced with a table of those
//! benchmarks. With `<!-- machine -->` as the first line, it is replaced with a sentence on the machine.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::catalog;
use crate::results::{Figure, Results};
use crate::table::median;

const END: &str = "<!-- end -->";

/// Rewrites a page.
pub fn fill(results: &Results, path: &Path) -> Result<()> {
    let rewrite = || Ok(fs::write(path, filled(results, &fs::read_to_string(path)?)?)?);
    rewrite().map_err(|error: anyhow::Error| error.context(format!("cannot fill in {}", path.display())))
}

fn filled(results: &Results, page: &str) -> Result<String> {
    let (mut text, mut lines) = (String::new(), page.lines());
    while let Some(line) = lines.next() {
        text += &format!("{line}\n");
        let comment = line.trim().strip_prefix("<!--").and_then(|rest| rest.strip_suffix("-->")).map(str::trim);
        let body = match comment.map(|comment| (comment, comment.strip_prefix("figures:"))) {
            Some((_, Some(names))) => table(results, names)?,
            Some(("machine", _)) => format!("{}. Each run lasts {} s.\n", results.machine(), results.seconds),
            _ => continue,
        };
        let next_comment = lines.by_ref().map(str::trim).find(|line| line.starts_with("<!--"));
        ensure!(next_comment == Some(END), "no `{END}` follows `{line}`");
        text += &format!("{body}{END}\n");
    }
    Ok(text)
}

/// `names` are groups, benchmarks or points, as on the command line.
fn table(results: &Results, names: &str) -> Result<String> {
    let catalog = catalog::all();
    let mut text = "| Benchmark | What | Measure | Times Linux |\n| --- | --- | --- | --- |\n".to_owned();
    for name in names.split_whitespace() {
        let is_named = |it: &&Figure| it.name() == name || Path::new(&it.benchmark).starts_with(name);
        let figures: Vec<_> = results.figures.iter().filter(is_named).collect();
        ensure!(!figures.is_empty(), "the results have no figure for `{name}`");
        for row in figures.chunk_by(|one, other| one.name() == other.name()) {
            let first = row[0];
            let benchmark = catalog.iter().find(|it| it.name == first.benchmark);
            let about = benchmark.with_context(|| format!("no benchmark is called `{}`", first.benchmark))?.about;
            let point = first.point.as_ref().map(|it| format!("; {}: {}", it.label, it.value)).unwrap_or_default();
            let cells = |cell: fn(&Figure) -> String| row.iter().map(|it| cell(it)).collect::<Vec<_>>().join("; ");
            text += &format!(
                "| `{}` | {about}{point} | {} | {} |\n",
                first.name(),
                cells(|it| it.unit.clone()),
                cells(value)
            );
        }
    }
    Ok(text)
}

/// The ratio with its spread, or else the figures themselves.
fn value(figure: &Figure) -> String {
    let digits = |ratio: f64| format!("{ratio:.*}", [9.995, 99.95].into_iter().filter(|&limit| ratio < limit).count());
    match figure.ratio {
        Some(ratio) if figure.linux.len() == 1 => digits(ratio.median),
        Some(ratio) => format!("{} ({}–{})", digits(ratio.median), digits(ratio.low), digits(ratio.high)),
        None if figure.linux.is_empty() => format!("*{}*", median(&figure.sinter)),
        None => format!("*{}*, and on Linux *{}*", median(&figure.sinter), median(&figure.linux)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::benchmark::Better;
    use crate::results::Spread;

    fn results() -> Results {
        let (linux, sinter, ratio) = (vec![1.0, 1.0], vec![2.0, 30.0], Spread::of(&[2.0, 30.0]));
        let (benchmark, unit) = ("micro/null".into(), "ops/s".into());
        let figure = Figure { benchmark, point: None, unit, better: Better::Higher, linux, sinter, ratio };
        Results { figures: vec![figure], ..Results::default() }
    }

    #[test]
    fn only_the_tables_change() {
        let page = filled(&results(), "Before\n<!-- figures: micro -->\nold\n<!-- end -->\nAfter\n").unwrap();
        let row = "| `micro/null` | A syscall that does nothing | ops/s | 16.0 (2.00–30.0) |";
        assert!(page.starts_with("Before\n") && page.ends_with(&format!("{row}\n<!-- end -->\nAfter\n")), "{page}");
        assert_eq!(filled(&results(), &page).unwrap(), page);
    }

    #[test]
    fn the_manual_has_the_published_results() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        let results = Results::load(&root.join("docs/performance/results.json")).unwrap();
        for name in ["README.md", "docs/performance.md"] {
            let page = fs::read_to_string(root.join(name)).unwrap();
            assert!(filled(&results, &page).unwrap() == page, "{name} needs `sinter-bench page`");
        }
    }

    #[test]
    fn a_page_that_would_lose_text_is_refused() {
        for (page, cause) in [
            ("<!-- figures: micro -->\nProse\n<!-- machine -->\n<!-- end -->\n", "no `<!-- end -->` follows"),
            ("<!-- figures: apps -->\n<!-- end -->\n", "no figure for `apps`"),
        ] {
            assert!(filled(&results(), page).unwrap_err().to_string().contains(cause), "{page}");
        }
    }
}
