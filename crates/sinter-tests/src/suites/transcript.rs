//! Reads each suite's output.

use std::collections::{BTreeMap, BTreeSet};

use sinter_tests::{End, Outcome};

use crate::suite::Suite;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Passed,
    Failed,
    Skipped,
    Unfinished,
}

impl Verdict {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Passed => "passes",
            Self::Failed => "fails",
            Self::Skipped => "is skipped",
            Self::Unfinished => "does not finish",
        }
    }
}

/// What one process said of its tests.
#[derive(Default)]
pub struct Transcript {
    pub verdicts: BTreeMap<String, Verdict>,
    /// The tests that were running when the output ended.
    pub running: BTreeSet<String>,
    /// Whether the suite came to its own end.
    pub complete: bool,
}

impl Transcript {
    pub fn read(suite: Suite, outcome: &Outcome) -> Self {
        let mut transcript = match suite {
            Suite::CPython => Self::of_python(&outcome.stdout),
            Suite::Go => Self::of_go(&outcome.stdout),
            Suite::StressNg => Self::of_stressor(outcome.end),
        };
        // From 125 up, the status is Sinter's own.
        transcript.complete &= matches!(outcome.end, End::Exit(..125));
        transcript
    }

    /// A test starts with `method (module.Class.method)`, and its verdict ends that line or a later one.
    fn of_python(output: &str) -> Self {
        let mut transcript = Self::default();
        for line in output.lines() {
            if let Some((method, rest)) = line.split_once(" (")
                && let Some((name, _)) = rest.split_once(')')
                && name.strip_suffix(method).is_some_and(|class| class.ends_with('.'))
            {
                transcript.settle(Verdict::Failed);
                transcript.running.insert(name.to_owned());
            }
            match line.rsplit(" ... ").next().unwrap_or(line) {
                "ok" | "expected failure" => transcript.settle(Verdict::Passed),
                "FAIL" | "ERROR" | "unexpected success" => transcript.settle(Verdict::Failed),
                end if end.starts_with("skipped ") && !line.starts_with(' ') => transcript.settle(Verdict::Skipped),
                end => transcript.complete |= end.starts_with("Total duration:"),
            }
        }
        transcript
    }

    fn settle(&mut self, verdict: Verdict) {
        self.verdicts.extend(self.running.pop_first().map(|test| (test, verdict)));
    }

    fn of_go(output: &str) -> Self {
        let mut transcript = Self::default();
        for line in output.lines() {
            let (verdict, test) = match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["===", "RUN" | "CONT", test] => {
                    transcript.running.insert(test.to_owned());
                    continue;
                }
                ["===", "PAUSE", test] => (None, test),
                ["---", "PASS:", test, _] => (Some(Verdict::Passed), test),
                ["---", "FAIL:", test, _] => (Some(Verdict::Failed), test),
                ["---", "SKIP:", test, _] => (Some(Verdict::Skipped), test),
                _ => {
                    transcript.complete |= line == "PASS" || line == "FAIL";
                    continue;
                }
            };
            transcript.running.remove(test);
            transcript.verdicts.extend(verdict.map(|verdict| (test.to_owned(), verdict)));
        }
        transcript
    }

    /// A stressor is one test.
    fn of_stressor(end: End) -> Self {
        const NO_RESOURCE: i32 = 3;
        const NOT_IMPLEMENTED: i32 = 4;
        let verdict = match end {
            End::Exit(0) => Verdict::Passed,
            End::Exit(NO_RESOURCE | NOT_IMPLEMENTED) => Verdict::Skipped,
            _ => Verdict::Failed,
        };
        Self { verdicts: [("verify".into(), verdict)].into(), running: ["verify".into()].into(), complete: true }
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Failed, Passed, Skipped};
    use super::*;

    #[test]
    fn python_verdicts_may_come_on_later_lines() {
        let transcript = Transcript::of_python(
            "a (m.C.a) ... ok\nb (m.C.b)\nIts docstring ... noise\nok\nc (m.C.c) ... skipped 'why'\n\
             d (m.C.d) ... \n  d (m.C.d) (i=1) ... FAIL\ne (m.C.e) ... ",
        );
        assert_eq!(transcript.verdicts.into_values().collect::<Vec<_>>(), [Passed, Passed, Skipped, Failed]);
        assert_eq!((transcript.running, transcript.complete), (["m.C.e".into()].into(), false));
    }

    #[test]
    fn paused_go_tests_are_not_blamed() {
        let transcript = Transcript::of_go(
            "=== RUN   A\n=== PAUSE A\n=== RUN   B\n=== RUN   B/x\n--- FAIL: B (0.1s)\n    --- PASS: B/x (0.0s)\n=== RUN   C\n",
        );
        assert_eq!(transcript.verdicts, [("B".into(), Failed), ("B/x".into(), Passed)].into());
        assert_eq!((transcript.running, transcript.complete), (["C".into()].into(), false));
    }
}
