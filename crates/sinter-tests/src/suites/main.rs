//! Runs test suites that were written for Linux, first there and then under Sinter, and compares them test by test.

mod known;
mod run;
mod suite;
mod transcript;

use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, thread};

use anyhow::{Result, ensure};
use clap::Parser;

use known::KnownFailures;
use suite::{Part, Suite};
use transcript::Verdict;

/// The share of what passes on Linux that must pass inside, known failures or not.
const REQUIRED_PERCENT: usize = 99;

/// Runs CPython's, Go's and stress-ng's tests on Linux and under Sinter, and compares them test by test.
#[derive(Parser)]
struct Options {
    /// Suites or parts, such as go, cpython/test_epoll or stress-ng/futex [default: all]
    names: Vec<String>,
    /// Only the parts that CI has time for
    #[arg(long)]
    quick: bool,
    /// Only these tests of each part: a glob for CPython, a regular expression for Go
    #[arg(long = "match", value_name = "PATTERN")]
    pattern: Option<String>,
    /// Parts to run at once
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
    /// Seconds without output after which a test counts as hung
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..))]
    patience: u64,
    /// Run on Linux again, even if its results are cached
    #[arg(long)]
    fresh: bool,
    /// Run Linux on both sides, to find tests that are unsteady there
    #[arg(long)]
    control: bool,
    /// An option for Sinter, as in --option=--workers=1; may be repeated
    #[arg(long, allow_hyphen_values = true)]
    option: Vec<String>,
}

#[derive(Clone, Copy, Default)]
struct Score {
    on_linux: usize,
    inside: usize,
    /// Failures that are not listed, hangs and crashes.
    problems: usize,
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of the {} tests that pass on Linux pass inside", self.inside, self.on_linux)
    }
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let parts = select(&options)?;
    let known = KnownFailures::load()?;
    let launcher = if options.control { vec!["env".into()] } else { sinter_tests::launcher(&options.option)? };
    let next = AtomicUsize::new(0);
    let work = || {
        let mine = std::iter::from_fn(|| parts.get(next.fetch_add(1, Ordering::Relaxed)));
        let score = |part: &Part| {
            judge(part, &launcher, &options, &known).unwrap_or_else(|error| {
                println!("{part}: {error:#}");
                Score { problems: 1, ..Score::default() }
            })
        };
        mine.map(|part| (part.suite, score(part))).collect::<Vec<_>>()
    };
    let scores: Vec<(Suite, Score)> = thread::scope(|scope| {
        let workers: Vec<_> = (0..options.jobs).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a worker returns its errors")).collect()
    });
    Ok(if summarise(&scores, &options) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn select(options: &Options) -> Result<Vec<Part>> {
    let mut parts: Vec<Part> = Suite::ALL.into_iter().flat_map(Suite::parts).collect();
    let named = |part: &Part, name: &String| Path::new(&part.to_string()).starts_with(name);
    for name in &options.names {
        let all = || parts.iter().map(Part::to_string).collect::<Vec<_>>().join(" ");
        ensure!(parts.iter().any(|part| named(part, name)), "no part is called `{name}`; there are: {}", all());
    }
    parts.retain(|part| options.names.is_empty() || options.names.iter().any(|name| named(part, name)));
    parts.retain(|part| part.quick || !options.quick);
    Ok(parts)
}

/// Runs a part on both sides, and prints what differs.
fn judge(part: &Part, launcher: &[String], options: &Options, known: &KnownFailures) -> Result<Score> {
    let Some(version) = part.suite.version() else {
        println!("{part}: skipped, needs {}", part.suite.needs());
        return Ok(Score::default());
    };
    let passes = run::linux_passes(part, &version, options)?;
    let inside = run::to_the_end(part, Some(launcher), options)?;
    let (mut score, mut notes) = (Score { on_linux: passes.len(), ..Score::default() }, String::new());
    for test in &passes {
        let (name, verdict) = (format!("{part}/{test}"), inside.verdicts.get(test));
        match (verdict, known.lists(&name)) {
            (Some(Verdict::Passed), listed) => {
                score.inside += 1;
                notes.extend(listed.then(|| format!("\n  {name} passes, and is listed as a known failure")));
            }
            (_, true) => {}
            (_, false) => {
                score.problems += 1;
                notes += &format!("\n  {name} {}", verdict.map_or("did not run", |verdict| verdict.describe()));
            }
        }
    }
    score.problems += inside.accidents.len();
    notes.extend(inside.accidents.iter().map(|accident| format!("\n  {accident}")));
    if score.problems > 0 {
        notes += &format!("\n  the output is in {}", inside.log.display());
    }
    println!("{part}: {score}{notes}");
    Ok(score)
}

/// Prints each suite's total, and returns whether all is well.
fn summarise(scores: &[(Suite, Score)], options: &Options) -> bool {
    let mut all_well = true;
    for suite in Suite::ALL {
        let own: Vec<Score> = scores.iter().filter(|(of, _)| *of == suite).map(|(_, score)| *score).collect();
        let sum = |field: fn(&Score) -> usize| own.iter().map(field).sum();
        let total =
            Score { on_linux: sum(|it| it.on_linux), inside: sum(|it| it.inside), problems: sum(|it| it.problems) };
        let whole = own.len() == suite.parts().len() && options.pattern.is_none();
        let too_few = whole && total.inside * 100 < total.on_linux * REQUIRED_PERCENT;
        if !own.is_empty() {
            let shortfall = if too_few { format!(", which is under {REQUIRED_PERCENT}%") } else { String::new() };
            println!("{}: {total}{shortfall}; {} problems", suite.name(), total.problems);
        }
        all_well &= total.problems == 0 && !too_few;
    }
    all_well
}
