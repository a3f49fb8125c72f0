//! Runs one part on one side.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use sinter_tests::{is_root, sandbox};

use crate::Options;
use crate::suite::{Part, Suite};
use crate::transcript::{Transcript, Verdict};

const MOST_RESTARTS: usize = 10;
const LONGEST_RUN: Duration = Duration::from_secs(1800);

/// What became of a part's tests.
pub struct Report {
    pub verdicts: BTreeMap<String, Verdict>,
    /// Hangs and crashes.
    pub accidents: Vec<String>,
    pub log: PathBuf,
}

/// The tests that pass on Linux, from the cache if nothing that bears on them has changed.
pub fn linux_passes(part: &Part, version: &str, options: &Options) -> Result<Vec<String>> {
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let key = format!("{:?}\n", (version, kernel, is_root(), &options.pattern));
    let cache = part.file(if options.pattern.is_some() { "matched-passes" } else { "passes" })?;
    if let Some(passes) = fs::read_to_string(&cache).unwrap_or_default().strip_prefix(&key).filter(|_| !options.fresh) {
        return Ok(passes.lines().map(String::from).collect());
    }
    let report = to_the_end(part, None, options)?;
    ensure!(!report.verdicts.is_empty(), "no test ran on Linux; the output is in {}", report.log.display());
    let passes: Vec<String> = report.verdicts.into_iter().filter(|it| it.1 == Verdict::Passed).map(|it| it.0).collect();
    if report.accidents.is_empty() {
        fs::write(cache, key + &passes.join("\n"))?;
    }
    report.accidents.iter().for_each(|accident| println!("{part}: on Linux, {accident}"));
    Ok(passes)
}

/// Runs a part, and after a hang or a crash starts it again with the tests that are left.
pub fn to_the_end(part: &Part, launcher: Option<&[String]>, options: &Options) -> Result<Report> {
    let log = part.file(if launcher.is_some() { "sinter.log" } else { "linux.log" })?;
    let mut report = Report { verdicts: BTreeMap::new(), accidents: Vec::new(), log };
    let (mut done, mut output) = (BTreeSet::new(), String::new());
    for _ in 0..=MOST_RESTARTS {
        let sandbox = sandbox()?.timeout(LONGEST_RUN).patience(Duration::from_secs(options.patience));
        let outcome =
            sandbox.run(part.command(&sandbox, launcher.unwrap_or(&[]), options.pattern.as_deref(), &done)?)?;
        output.extend([&*outcome.stdout, &outcome.stderr]);
        fs::write(&report.log, &output)?;
        let transcript = Transcript::read(part.suite, &outcome);
        report.verdicts.extend(transcript.verdicts);
        if transcript.complete {
            break;
        }
        let running: Vec<String> = transcript.running.into_iter().collect();
        let during = if running.is_empty() { "no test".into() } else { running.join(", ") };
        report.accidents.push(format!("{} during {during}", outcome.end));
        if running.is_empty() || part.suite == Suite::StressNg {
            break;
        }
        report.verdicts.extend(running.into_iter().map(|test| (test, Verdict::Unfinished)));
        // Go's subtests can be left out only with their parent.
        done.extend(report.verdicts.keys().filter_map(|test| test.split('/').next()).map(String::from));
    }
    Ok(report)
}
