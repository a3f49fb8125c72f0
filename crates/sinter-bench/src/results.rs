//! Results as they are stored, and the statistics drawn from them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::benchmark::{Better, point_name};

/// Raised when a field goes or changes its meaning.
pub const FORMAT: u64 = 1;

/// One run of `sinter-bench`.
#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    pub format: u64,
    pub cpu: String,
    pub cores: usize,
    pub kernel: String,
    /// Sinter's version and options, or nothing if both sides were Linux.
    pub sinter: Option<String>,
    pub seconds: u32,
    pub figures: Vec<Figure>,
    pub skipped: Vec<Missing>,
    pub failed: Vec<Missing>,
}

/// A benchmark that gave no figure.
#[derive(Serialize, Deserialize)]
pub struct Missing {
    pub benchmark: String,
    pub reason: String,
}

/// One metric of one benchmark, at one point of its sweep.
#[derive(Serialize, Deserialize)]
pub struct Figure {
    pub benchmark: String,
    pub point: Option<Point>,
    pub unit: String,
    pub better: Better,
    /// One sample for each pair; none if the benchmark is Sinter's alone.
    pub linux: Vec<f64>,
    pub sinter: Vec<f64>,
    /// How many times better Sinter did, over the pairs.
    pub ratio: Option<Spread>,
}

/// A point of a sweep.
#[derive(Clone, Serialize, Deserialize)]
pub struct Point {
    pub label: String,
    pub value: u32,
}

/// The middle and the ends of some samples.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Spread {
    /// Nothing if there are no samples.
    pub fn of(samples: &[f64]) -> Option<Self> {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let (&low, &high) = (sorted.first()?, sorted.last()?);
        Some(Self { median: sorted[sorted.len() / 2].midpoint(sorted[(sorted.len() - 1) / 2]), low, high })
    }
}

impl Figure {
    /// The benchmark's name with its point.
    pub fn name(&self) -> String {
        point_name(&self.benchmark, self.point.as_ref().map(|point| point.value))
    }

    /// For each pair, how many times better Sinter did.
    pub fn ratios(&self) -> Vec<f64> {
        let ratio = |(linux, sinter): (&f64, &f64)| match self.better {
            Better::Higher => Some(sinter / linux),
            Better::Lower => Some(linux / sinter),
            Better::Neither => None,
        };
        self.linux.iter().zip(&self.sinter).filter_map(ratio).filter(|ratio| ratio.is_normal()).collect()
    }
}

impl Results {
    /// Reads a result file.
    pub fn load(path: &Path) -> Result<Self> {
        let read = || {
            let value: serde_json::Value = serde_json::from_slice(&fs::read(path)?)?;
            let format = value["format"].as_u64().context("it is not a result file of sinter-bench")?;
            ensure!(format == FORMAT, "it has format {format}, and this program reads format {FORMAT}");
            Ok(serde_json::from_value(value)?)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Replaces `results.json` in `folder`, in one step.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let (unfinished, text) = (folder.join("results.json.new"), serde_json::to_string_pretty(self)? + "\n");
        fs::create_dir_all(folder)
            .and_then(|()| fs::write(&unfinished, text))
            .and_then(|()| fs::rename(&unfinished, folder.join("results.json")))
            .with_context(|| format!("cannot write to {}", folder.display()))
    }

    /// What ran on the side that is compared with Linux.
    pub fn second_side(&self) -> &'static str {
        if self.sinter.is_some() { "Sinter" } else { "Linux again" }
    }

    /// The machine, in one line.
    pub fn machine(&self) -> String {
        format!("{}, {} cores, Linux {}", self.cpu, self.cores, self.kernel)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spreads() {
        assert_eq!(Spread::of(&[]), None);
        assert_eq!(Spread::of(&[9.0, 1.0, 2.0]), Some(Spread { median: 2.0, low: 1.0, high: 9.0 }));
        assert_eq!(Spread::of(&[4.0, 1.0, 2.0, 9.0]).unwrap().median, 3.0);
    }

    #[test]
    fn ratios_above_one_favour_sinter() {
        let figure = |better| Figure {
            benchmark: "a".into(),
            point: None,
            unit: "b".into(),
            better,
            linux: vec![2.0, 0.0],
            sinter: vec![8.0, 1.0],
            ratio: None,
        };
        assert_eq!(figure(Better::Higher).ratios(), [4.0]);
        assert_eq!(figure(Better::Lower).ratios(), [0.25]);
        assert!(figure(Better::Neither).ratios().is_empty());
    }
}
