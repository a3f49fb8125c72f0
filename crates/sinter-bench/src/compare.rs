//! Compares two result files.
//!
//! What is compared is each pair's ratio to Linux, which cancels most of what the machine did meanwhile. A change
//! counts if Welch's t-test on the logarithms finds it at the 95% level, and it is large enough to matter.

use std::io::{self, Write};

use anyhow::{Result, ensure};

use crate::benchmark::Better;
use crate::results::{Figure, Results};
use crate::table;

/// The logarithm of the smallest change that counts: about 2%.
const SMALLEST: f64 = 0.02;

#[derive(Debug, PartialEq)]
enum Verdict {
    Better,
    Worse,
    Noise,
    TooFewPairs,
}

/// Prints the comparison. Returns false if anything got worse, or has begun to fail.
pub fn report(old: &Results, new: &Results) -> Result<bool> {
    let (mut rows, mut all_well) = (Vec::new(), true);
    let mut notes = String::new();
    for before in &old.figures {
        let name = before.name();
        let Some(after) = new.figures.iter().find(|after| after.name() == name && after.unit == before.unit) else {
            let fails = new.failed.iter().any(|failed| failed.benchmark == name);
            all_well &= !fails;
            notes +=
                &format!("\n{name} ({}) {}", before.unit, if fails { "now fails" } else { "was not measured again" });
            continue;
        };
        let Some((change, verdict)) = judge(&scores(before), &scores(after)) else { continue };
        all_well &= verdict != Verdict::Worse;
        let verdict = match verdict {
            Verdict::Better => "better",
            Verdict::Worse => "WORSE",
            Verdict::Noise => "within noise",
            Verdict::TooFewPairs => "too few pairs",
        };
        let (was, is) = (table::median(&before.sinter), table::median(&after.sinter));
        rows.push([name, before.unit.clone(), was, is, format!("{:+.1}%", change.exp_m1() * 100.0), verdict.into()]);
    }
    ensure!(!rows.is_empty() || !all_well, "the two files have no figure in common");
    if old.machine() != new.machine() {
        notes += &format!("\nThe machines differ: {}; then {}", old.machine(), new.machine());
    }
    let header = ["benchmark", "unit", "old", "new", "gain against Linux", "verdict"];
    writeln!(io::stdout(), "{}{notes}", table::render(header, 2, rows.into_iter()))?;
    Ok(all_well)
}

/// One logarithm for each pair; more is better.
fn scores(figure: &Figure) -> Vec<f64> {
    let values = match figure.better {
        _ if !figure.linux.is_empty() => figure.ratios(),
        Better::Higher => figure.sinter.clone(),
        Better::Lower => figure.sinter.iter().map(|sample| sample.recip()).collect(),
        Better::Neither => Vec::new(),
    };
    values.into_iter().map(f64::ln).filter(|score| score.is_finite()).collect()
}

fn judge(old: &[f64], new: &[f64]) -> Option<(f64, Verdict)> {
    let change = mean(new)? - mean(old)?;
    if old.len() < 2 || new.len() < 2 {
        return Some((change, Verdict::TooFewPairs));
    }
    let (a, b) = (variance_of_mean(old)?, variance_of_mean(new)?);
    let freedom = (a + b).powi(2) / (a * a / (old.len() - 1) as f64 + b * b / (new.len() - 1) as f64);
    let margin = (critical_t(freedom) * (a + b).sqrt()).max(SMALLEST);
    let verdict = match change {
        _ if change > margin => Verdict::Better,
        _ if change < -margin => Verdict::Worse,
        _ => Verdict::Noise,
    };
    Some((change, verdict))
}

fn mean(samples: &[f64]) -> Option<f64> {
    (!samples.is_empty()).then(|| samples.iter().sum::<f64>() / samples.len() as f64)
}

fn variance_of_mean(samples: &[f64]) -> Option<f64> {
    let (mean, count) = (mean(samples)?, samples.len() as f64);
    Some(samples.iter().map(|sample| (sample - mean).powi(2)).sum::<f64>() / (count - 1.0) / count)
}

/// Student's two-sided 95% value, with the degrees of freedom rounded down.
fn critical_t(freedom: f64) -> f64 {
    const TABLE: [f64; 10] = [12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23];
    TABLE[(freedom as usize).clamp(1, TABLE.len()) - 1]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(old: &[f64], new: &[f64]) -> Verdict {
        let logarithms = |ratios: &[f64]| ratios.iter().map(|ratio| ratio.ln()).collect::<Vec<_>>();
        judge(&logarithms(old), &logarithms(new)).unwrap().1
    }

    #[test]
    fn the_same_change_counts_only_when_the_runs_are_steady() {
        assert_eq!(verdict(&[3.0, 3.02, 2.98], &[3.3, 3.32, 3.28]), Verdict::Better);
        assert_eq!(verdict(&[3.3, 3.32, 3.28], &[3.0, 3.02, 2.98]), Verdict::Worse);
        assert_eq!(verdict(&[3.0, 3.5, 2.5], &[3.3, 3.8, 2.8]), Verdict::Noise);
    }

    #[test]
    fn tiny_changes_and_single_pairs_prove_nothing() {
        assert_eq!(verdict(&[3.0, 3.0], &[3.01, 3.01]), Verdict::Noise);
        assert_eq!(verdict(&[3.0], &[1.0, 1.0]), Verdict::TooFewPairs);
    }
}
