//! Runs each case on Linux, then under Sinter on one core and on all, and demands the same behaviour.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use libtest_mimic::{Completion, Trial};

use crate::case::{self, Case, Program};
use crate::{End, Outcome, allowed_cpus, binary, command, guest, is_root, launcher, sandbox};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// The status by which a case says, on Linux, that this machine cannot run it.
const SKIPPED: End = End::Exit(77);

/// One trial for each case under `guests/`.
pub fn trials() -> Result<Vec<Trial>> {
    let all = case::discover()?;
    let sample = case::sample(all.clone(), include_str!("../sample.txt"))?;
    let trial = |case: Case| {
        Trial::ignorable_test(case.name.clone(), move || Ok(judge(&case).map_err(|error| format!("{error:#}"))?))
    };
    Ok(if is_sample() { sample } else { all }.into_iter().map(trial).collect())
}

/// Whether only a sample of the cases runs, and only once under Sinter, since the machine is an emulated one.
fn is_sample() -> bool {
    env::var_os("SINTER_TEST_SAMPLE").is_some()
}

/// A case that skips prints its reason last.
fn skipped(outcome: &Outcome) -> Completion {
    Completion::ignored_with(outcome.stdout.lines().last().unwrap_or_default())
}

fn judge(case: &Case) -> Result<Completion> {
    if let Some(lacking) = case.traits.lacking() {
        // The emulated machine will run it, and would take long to compile it.
        if let (true, Program::Compiled { guest: name, .. }) = (case.traits.keys, &case.program) {
            guest(name)?;
        }
        return Ok(Completion::ignored_with(format!("needs {lacking}")));
    }
    let all = allowed_cpus()?;
    let linux = if case.traits.sinter_only { None } else { Some(run(case, None, &all)?) };
    if let Some(linux) = &linux {
        if linux.end == SKIPPED {
            return Ok(skipped(linux));
        }
        let ended_well = linux.success() || (case.traits.any_status && linux.end != End::TimedOut);
        ensure!(ended_well, "the case is wrong, for it fails on Linux: {linux}");
    }
    if env::var_os("SINTER_TEST_LINUX_ONLY").is_some() {
        linux.inspect(|linux| eprintln!("{}: {linux}", case.name));
        return Ok(Completion::ignored_with("not run under Sinter"));
    }
    let extra = env::var("SINTER_TEST_OPTIONS").unwrap_or_default();
    let mut options: Vec<String> = extra.split_whitespace().map(String::from).collect();
    options.retain(|option| !case.traits.options.iter().any(|own| own.split('=').next() == option.split('=').next()));
    options.extend_from_slice(&case.traits.options);
    let launcher = launcher(&options)?;
    static TURN: AtomicUsize = AtomicUsize::new(0);
    let one = [all[TURN.fetch_add(1, Ordering::Relaxed) % all.len()]];
    for (cores, cpus) in [("one core", &one[..]), ("all cores", &all[..])].into_iter().skip(is_sample().into()) {
        let sinter = run(case, Some(&launcher), cpus)?;
        if linux.is_none() && sinter.end == SKIPPED {
            return Ok(skipped(&sinter));
        }
        compare(case, linux.as_ref(), &sinter).with_context(|| format!("under Sinter on {cores}"))?;
    }
    Ok(Completion::Completed)
}

fn run(case: &Case, launcher: Option<&[String]>, cpus: &[usize]) -> Result<Outcome> {
    let used = |name: &String| if name.contains('/') { guest(name) } else { binary(name) };
    let mut programs: Vec<PathBuf> = case.traits.uses.iter().map(used).collect::<Result<_>>()?;
    programs.extend(launcher.map(|words| PathBuf::from(&words[0])));
    let on_linux = ["env".to_owned()];
    let prefix = launcher.unwrap_or(&on_linux);
    let mut words: Vec<PathBuf> =
        if case.traits.outside { Vec::new() } else { prefix.iter().map(PathBuf::from).collect() };
    match &case.program {
        Program::Compiled { guest: name, case } => words.extend([guest(name)?, case.into()]),
        Program::Script(path) => words.extend([interpreter(&fs::read_to_string(path)?)?, path.clone()]),
    }
    let slowness = env::var("SINTER_TEST_SLOWNESS").map_or(Ok(1), |it| it.parse()).context("SINTER_TEST_SLOWNESS")?;
    let sandbox = sandbox()?.cpus(cpus).timeout(case.traits.timeout.unwrap_or(DEFAULT_TIMEOUT) * slowness);
    let mut command = command(&sandbox, &words[0], &programs)?;
    command.args(&words[1..]);
    if case.traits.outside {
        command.env("RUN", prefix.join(" "));
    }
    Ok(sandbox.run(command)?)
}

fn interpreter(script: &str) -> Result<PathBuf> {
    let line = script.lines().next().and_then(|line| line.strip_prefix("#!"));
    Ok(line.context("a script must start with #! and the path of its shell")?.trim().into())
}

fn compare(case: &Case, linux: Option<&Outcome>, sinter: &Outcome) -> Result<()> {
    if let Some(linux) = linux {
        let (want, got) = (transcript(linux, case.traits.notices), transcript(sinter, case.traits.notices));
        let difference = similar::TextDiff::from_lines(&want, &got);
        ensure!(want == got, "\n{}", difference.unified_diff().header("Linux", "Sinter"));
    } else {
        ensure!(sinter.success(), "{sinter}");
    }
    // The kernel makes every connection that goes on to a channel.
    let uses_channels = env::var("SINTER_TEST_OPTIONS").is_ok_and(|options| options.contains("--channels=always"));
    // The kernel makes the connections between domains.
    let is_split = case.traits.drops_root && is_root();
    ensure!(
        !case.traits.bypass || uses_channels || is_split || sinter.tcp_segments == 0,
        "the kernel saw {} TCP segments",
        sinter.tcp_segments
    );
    Ok(())
}

/// All of an outcome that must not differ, as lines.
fn transcript(outcome: &Outcome, allow_notices: bool) -> String {
    let errors = outcome.stderr.lines().filter(|line| !(allow_notices && line.starts_with("sinter:")));
    let errors: String = errors.map(|line| format!("stderr: {line}\n")).collect();
    format!("{}{errors}{}\n", outcome.stdout, outcome.end)
}
