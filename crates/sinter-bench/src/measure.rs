//! Runs benchmarks in pairs, each run in a sandbox of its own.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use indicatif::{ProgressBar, ProgressStyle};
use sinter_sandbox::{Sandbox, allowed_cpus, find_program};

use crate::benchmark::{Benchmark, point_name};
use crate::catalog;
use crate::results::{FORMAT, Figure, Missing, Point, Results, Spread};

/// The files that every run finds in its folder.
const KIT: &[(&str, &str)] = &[
    ("kit.bash", include_str!("kit/kit.bash")),
    ("servers.bash", include_str!("kit/servers.bash")),
    ("remote.bash", include_str!("kit/remote.bash")),
    ("containers.bash", include_str!("kit/containers.bash")),
    ("stacks.bash", include_str!("kit/stacks.bash")),
    ("load.lua", include_str!("kit/load.lua")),
    ("sockmap.c", include_str!("kit/sockmap.c")),
    ("pastebin.js", include_str!("kit/pastebin.js")),
    ("sinter_calls.h", include_str!("../../../include/sinter_calls.h")),
    ("example.h", include_str!("../../../examples/calls/example.h")),
    ("getpid.c", include_str!("../../../examples/calls/getpid.c")),
    ("open_close.c", include_str!("../../../examples/calls/open_close.c")),
    ("magic.c", include_str!("../../../examples/calls/magic.c")),
    ("disk_usage.c", include_str!("../../../examples/calls/disk_usage.c")),
];

/// What to measure, and how.
#[derive(clap::Args)]
pub struct Options {
    /// Benchmarks or groups, such as micro, apps/redis or apps/redis@20 [default: all]
    names: Vec<String>,
    /// Fewer pairs, shorter runs and fewer points
    #[arg(long)]
    short: bool,
    /// Pairs of runs for each figure [default: 5, or 3 with --short]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pairs: Option<u32>,
    /// Length of each run [default: 3, or 1 with --short]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=3600))]
    seconds: Option<u32>,
    /// The sinter to measure [default: the one beside this program, or on PATH]
    #[arg(long, value_name = "PATH")]
    sinter: Option<PathBuf>,
    /// An option for Sinter, as in --option=--idle=poll; may be repeated
    #[arg(long, allow_hyphen_values = true)]
    option: Vec<String>,
    /// Run Linux on both sides, to see how noisy this machine is
    #[arg(long, conflicts_with_all = ["sinter", "option"])]
    control: bool,
}

/// A benchmark at one point.
struct Job<'a> {
    benchmark: &'a Benchmark,
    x: Option<u32>,
    pairs: u32,
}

struct Rig<'a> {
    options: &'a Options,
    sinter: Option<PathBuf>,
    cpus: Vec<usize>,
    seconds: u32,
    progress: ProgressBar,
}

/// Runs the chosen benchmarks. `save` sees the results as they grow, so that an interrupted run loses little.
pub fn all(options: &Options, save: impl Fn(&Results) -> Result<()>) -> Result<Results> {
    let catalog = catalog::all();
    let jobs = options.select(&catalog)?;
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} pairs, {elapsed}  {msg}")?;
    let rig = Rig {
        options,
        sinter: if options.control { None } else { Some(options.find_sinter()?) },
        cpus: allowed_cpus()?,
        seconds: options.seconds.unwrap_or(if options.short { 1 } else { 3 }),
        progress: ProgressBar::new(jobs.iter().map(|job| u64::from(job.pairs)).sum()).with_style(style),
    };
    let mut results = rig.describe()?;
    save(&results)?;
    for job in &jobs {
        let (benchmark, end) = (point_name(job.benchmark.name, job.x), rig.progress.position() + u64::from(job.pairs));
        rig.progress.set_message(benchmark.clone());
        let no_sinter = (job.benchmark.sinter_only && options.control).then_some("Sinter");
        if let Some(need) = job.benchmark.lacking(rig.cpus.len(), job.x).or(no_sinter) {
            results.skipped.push(Missing { benchmark, reason: format!("needs {need}") });
        } else {
            match rig.measure(job) {
                Ok(figures) => results.figures.extend(figures),
                Err(error) => results.failed.push(Missing { benchmark, reason: format!("{error:#}") }),
            }
        }
        rig.progress.set_position(end);
        save(&results)?;
    }
    rig.progress.finish_and_clear();
    Ok(results)
}

impl Options {
    fn select<'a>(&self, catalog: &'a [Benchmark]) -> Result<Vec<Job<'a>>> {
        if self.names.is_empty() {
            return Ok(catalog.iter().flat_map(|benchmark| self.jobs(benchmark, None)).collect());
        }
        let mut jobs = Vec::new();
        for word in &self.names {
            let (name, x) = match word.split_once('@') {
                Some((name, x)) => (name, Some(x.parse().with_context(|| format!("`{word}` needs a number after @"))?)),
                None => (word.trim_end_matches('/'), None),
            };
            let before = jobs.len();
            for benchmark in catalog.iter().filter(|benchmark| Path::new(benchmark.name).starts_with(name)) {
                ensure!(x.is_none() || benchmark.sweep.is_some(), "{} takes no value after @", benchmark.name);
                jobs.extend(self.jobs(benchmark, x));
            }
            ensure!(jobs.len() > before, "no benchmark is called `{name}`; `sinter-bench list` shows them");
        }
        Ok(jobs)
    }

    fn jobs<'a>(&self, benchmark: &'a Benchmark, chosen: Option<u32>) -> Vec<Job<'a>> {
        let pairs = self.pairs.unwrap_or(match (self.short, benchmark.slow) {
            (true, true) => 1,
            (true, false) => 3,
            (false, _) => 5,
        });
        let job = |x| Job { benchmark, x, pairs };
        match (&benchmark.sweep, chosen) {
            (Some(sweep), None) => {
                if self.short { sweep.short } else { sweep.full }.iter().map(|&x| job(Some(x))).collect()
            }
            _ => vec![job(chosen)],
        }
    }

    fn find_sinter(&self) -> Result<PathBuf> {
        let beside = Some(env::current_exe()?.with_file_name("sinter")).filter(|path| path.is_file());
        let path = self.sinter.clone().or(beside).or_else(|| find_program("sinter"));
        let path = path.context("found no sinter beside this program or on PATH; name one with --sinter")?;
        fs::canonicalize(&path).with_context(|| format!("cannot use {}", path.display()))
    }
}

impl Rig<'_> {
    /// Results with the machine and the settings, and no figure yet.
    fn describe(&self) -> Result<Results> {
        if cfg!(debug_assertions) {
            eprintln!("sinter-bench: this is a debug build, whose figures say little; build with --release");
        }
        let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
        let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let version = |sinter: &PathBuf| -> Result<String> {
            let output = Command::new(sinter).arg("--version").output();
            let output = output.with_context(|| format!("cannot run {}", sinter.display()))?;
            let version = String::from_utf8_lossy(&output.stdout);
            Ok(format!("{} {}", version.trim(), self.options.option.join(" ")).trim().to_owned())
        };
        Ok(Results {
            format: FORMAT,
            cpu: model.map_or("unknown CPU", |(_, name)| name).to_owned(),
            cores: self.cpus.len(),
            kernel: fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().to_owned(),
            sinter: self.sinter.as_ref().map(version).transpose()?,
            seconds: self.seconds,
            ..Results::default()
        })
    }

    fn measure(&self, job: &Job) -> Result<Vec<Figure>> {
        let benchmark = job.benchmark;
        let point =
            benchmark.sweep.as_ref().zip(job.x).map(|(sweep, value)| Point { label: sweep.label.into(), value });
        let mut figures: Vec<Figure> = (benchmark.metrics.iter())
            .map(|metric| Figure {
                benchmark: benchmark.name.into(),
                point: point.clone(),
                unit: metric.unit.into(),
                better: metric.better,
                linux: Vec::new(),
                sinter: Vec::new(),
                ratio: None,
            })
            .collect();
        for pair in 0..job.pairs {
            // The sides take turns to go first, so that a drifting machine favours neither.
            for on_linux in [pair % 2 == 0, pair % 2 == 1] {
                if !on_linux {
                    let samples = self.sample(job, self.sinter.as_deref()).context("under Sinter")?;
                    figures.iter_mut().zip(samples).for_each(|(figure, sample)| figure.sinter.push(sample));
                } else if !benchmark.sinter_only {
                    let samples = self.sample(job, None).context("on Linux")?;
                    figures.iter_mut().zip(samples).for_each(|(figure, sample)| figure.linux.push(sample));
                }
            }
            self.progress.inc(1);
        }
        figures.iter_mut().for_each(|figure| figure.ratio = Spread::of(&figure.ratios()));
        Ok(figures)
    }

    /// Runs a benchmark once, and returns one number for each metric.
    fn sample(&self, job: &Job, sinter: Option<&Path>) -> Result<Vec<f64>> {
        let set_up = if job.benchmark.slow { 300 } else { 30 };
        let timeout = Duration::from_secs(set_up + 10 * u64::from(self.seconds));
        let sandbox = self.sinter.as_deref().into_iter().fold(Sandbox::new()?, Sandbox::show).timeout(timeout);
        for (name, text) in KIT {
            fs::write(sandbox.folder().join(name), text)?;
        }
        let list = |cpus: &[usize]| cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let (first, rest) = self.cpus.split_at(1);
        let mut bash = sandbox.command("bash");
        bash.args(["-c", &format!(". ./kit.bash; {}", job.benchmark.script)])
            .env("BENCH", env::current_exe()?)
            .env("SINTER", sinter.unwrap_or(Path::new("")))
            .env("CLIENT_SINTER", self.sinter.as_deref().unwrap_or(Path::new("")))
            .env("OPTIONS", self.options.option.join(" "))
            .env("NEAR", list(if job.benchmark.all_cores { &self.cpus } else { first }))
            .env("FAR", list(rest))
            .env("DURATION", self.seconds.to_string())
            .envs(job.x.map(|x| ("X", x.to_string())));
        let outcome = sandbox.run(bash)?;
        ensure!(outcome.success(), "{outcome}");
        let number = |word: &str| word.parse().ok().filter(|number: &f64| number.is_finite());
        let numbers: Option<Vec<f64>> = outcome.stdout.split_whitespace().map(number).collect();
        let wanted = job.benchmark.metrics.len();
        numbers.filter(|numbers| numbers.len() == wanted).with_context(|| format!("wanted {wanted} numbers: {outcome}"))
    }
}
