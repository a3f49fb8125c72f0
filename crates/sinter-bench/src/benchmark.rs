//! What a benchmark is.

use serde::{Deserialize, Serialize};
use sinter_sandbox::{find_program, is_root};

/// Which way a figure improves.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Better {
    Higher,
    Lower,
    /// The figure describes the run, and has no ratio.
    Neither,
}

/// One of the numbers that a benchmark prints.
#[derive(Clone, Copy)]
pub struct Metric {
    pub unit: &'static str,
    pub better: Better,
}

/// A figure of which more is better.
pub const fn higher(unit: &'static str) -> Metric {
    Metric { unit, better: Better::Higher }
}

/// A figure of which less is better.
pub const fn lower(unit: &'static str) -> Metric {
    Metric { unit, better: Better::Lower }
}

/// The values that a script's `$X` takes.
pub struct Sweep {
    pub label: &'static str,
    pub full: &'static [u32],
    pub short: &'static [u32],
}

/// A bash script that uses the functions of `kit/kit.bash` and prints one number for each metric.
#[derive(Default)]
pub struct Benchmark {
    pub name: &'static str,
    pub about: &'static str,
    pub script: &'static str,
    pub metrics: Vec<Metric>,
    pub sweep: Option<Sweep>,
    pub all_cores: bool,
    pub sinter_only: bool,
    pub slow: bool,
    needs: &'static str,
}

impl Benchmark {
    /// A benchmark on one core that prints operations a second.
    pub fn new(name: &'static str, about: &'static str, script: &'static str) -> Self {
        Self { name, about, script, metrics: vec![higher("ops/s")], ..Self::default() }
    }

    /// Says what the script prints, in order.
    pub fn prints(self, metrics: &[Metric]) -> Self {
        Self { metrics: metrics.to_vec(), ..self }
    }

    /// Names what it needs, with spaces between: programs, `root`, `linux-6.9`, `two-cores`, and `more-cores` than `$X`.
    pub fn needs(self, needs: &'static str) -> Self {
        Self { needs, ..self }
    }

    /// Repeats it for each value of `$X`; `short` is for `--short`.
    pub fn sweep(self, label: &'static str, full: &'static [u32], short: &'static [u32]) -> Self {
        Self { sweep: Some(Sweep { label, full, short }), ..self }
    }

    /// Gives the pod every allowed core.
    pub fn all_cores(self) -> Self {
        Self { all_cores: true, ..self }
    }

    /// Says that Linux has nothing to compare with.
    pub fn sinter_only(self) -> Self {
        Self { sinter_only: true, ..self }
    }

    /// Says that it takes long to set up, so that `--short` runs one pair.
    pub fn slow(self) -> Self {
        Self { slow: true, ..self }
    }

    /// The first of its needs that this machine does not meet.
    pub fn lacking(&self, cores: usize, x: Option<u32>) -> Option<&'static str> {
        self.needs.split_whitespace().find(|&need| match need {
            "root" => !is_root(),
            "linux-6.9" => linux_version() < vec![6, 9],
            "two-cores" => cores < 2,
            "more-cores" => x.is_some_and(|x| cores <= x as usize),
            program => find_program(program).is_none(),
        })
    }
}

/// The kernel's major and minor version.
fn linux_version() -> Vec<u32> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    release.split(['.', '-']).take(2).flat_map(str::parse).collect()
}

/// A benchmark's name with its value of `$X`, as in `apps/proxy@50`.
pub fn point_name(name: &str, x: Option<u32>) -> String {
    x.map_or_else(|| name.to_owned(), |x| format!("{name}@{x}"))
}
