//! The suites, their parts, and how each is started.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use sinter_tests::{Sandbox, find_program};

/// Debian's, because the test suite that Debian packages belongs to it.
const PYTHON: &str = "/usr/bin/python3";
/// A network namespace does not confine vsock, and not every kernel has UDP-Lite.
const PYTHON_EXCLUDED: [&str; 2] = ["*VSOCK*", "*UDPLITE*"];
/// The first dials addresses outside the machine, and the second changes the machine's cgroups.
const GO_EXCLUDED: [&str; 2] = ["TestDialParallel", "TestUseCgroupFD"];

#[derive(Clone, Copy, PartialEq)]
pub enum Suite {
    CPython,
    Go,
    StressNg,
}

/// What one process of a suite runs: a module, a package or a stressor.
pub struct Part {
    pub suite: Suite,
    pub name: &'static str,
    pub quick: bool,
}

impl Suite {
    pub const ALL: [Self; 3] = [Self::CPython, Self::Go, Self::StressNg];

    pub fn name(self) -> &'static str {
        match self {
            Self::CPython => "cpython",
            Self::Go => "go",
            Self::StressNg => "stress-ng",
        }
    }

    /// The slow parts come first, so that they do not finish alone.
    pub fn parts(self) -> Vec<Part> {
        let (slow, quick) = match self {
            Self::CPython => (
                "test_asyncio test_socket test_subprocess test_signal test_threading test_ssl test_selectors \
                 test_httpservers test_poll test_select",
                "test_os test_posix test_epoll test_mmap test_fcntl test_fork1 test_wait4",
            ),
            Self::Go => ("net/http net os os/exec os/signal time", "syscall sync"),
            Self::StressNg => (
                "",
                "sock sockpair sockfd udp epoll poll futex pipe eventfd timerfd signal sigq sigfd sigsuspend fork \
                 vfork wait pthread mutex mmap mprotect mremap yield nanosleep sendfile splice dup fcntl sem",
            ),
        };
        let parts =
            |names: &'static str, quick| names.split_whitespace().map(move |name| Part { suite: self, name, quick });
        parts(slow, false).chain(parts(quick, true)).collect()
    }

    pub fn needs(self) -> &'static str {
        match self {
            Self::CPython => "Debian's python3 with its test suite",
            Self::Go => "Go 1.20 or later",
            Self::StressNg => "stress-ng",
        }
    }

    /// The installed version, or nothing if the suite cannot run here.
    pub fn version(self) -> Option<String> {
        match self {
            Self::CPython => ask(PYTHON, &["-c", "import sys, test.test_epoll; print(sys.version)"]).ok(),
            Self::Go => {
                ask("go", &["help", "testflag"]).ok()?.contains("-skip").then(|| ask("go", &["version"]).ok())?
            }
            Self::StressNg => ask("stress-ng", &["--version"]).ok(),
        }
    }
}

/// Runs a tool outside any Go module, and returns what it printed.
fn ask(program: &str, arguments: &[&str]) -> Result<String> {
    let path = find_program(program).with_context(|| format!("{program} is not installed"))?;
    let output = Command::new(path).args(arguments).current_dir("/").env("GOCACHE", go_cache()?).output()?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Shared with the conformance case for Go.
fn go_cache() -> Result<PathBuf> {
    Ok(sinter_tests::target_folder()?.join("guests/go"))
}

impl Part {
    /// A file of this part's under the target folder.
    pub fn file(&self, ending: &str) -> Result<PathBuf> {
        let folder = sinter_tests::target_folder()?.join("suites");
        fs::create_dir_all(&folder)?;
        Ok(folder.join(format!("{}.{ending}", self.to_string().replace('/', "-"))))
    }

    /// The command that runs the tests that match `pattern`, less those in `done`.
    pub fn command(
        &self,
        sandbox: &Sandbox,
        launcher: &[String],
        pattern: Option<&str>,
        done: &BTreeSet<String>,
    ) -> Result<Command> {
        let mut command = sandbox.command("env");
        let done = done.iter().map(String::as_str);
        match self.suite {
            Suite::CPython => {
                fs::write(
                    sandbox.folder().join("ignored"),
                    done.chain(PYTHON_EXCLUDED).collect::<Vec<_>>().join("\n"),
                )?;
                command.args(launcher).args([PYTHON, "-u", "-m", "test", "-v", "--ignorefile", "ignored", self.name]);
                command.args(pattern.map(|pattern| format!("--match={pattern}")));
            }
            Suite::Go => {
                let program = self.file("test")?;
                ask("go", &["test", "-c", "-vet=off", "-o", &program.to_string_lossy(), self.name])?;
                let sources = Path::new(&ask("go", &["env", "GOROOT"])?).join("src").join(self.name);
                command.env("GOCACHE", go_cache()?).env("GOPROXY", "off").arg("--chdir").arg(sources);
                let skipped = done.chain(GO_EXCLUDED).collect::<Vec<_>>().join("|");
                command.args(launcher).arg(program).args([
                    "-test.short",
                    "-test.v",
                    &format!("-test.skip=^({skipped})$"),
                ]);
                command.args(pattern.map(|pattern| format!("-test.run={pattern}")));
            }
            Suite::StressNg => {
                command.args(launcher).args([
                    "stress-ng",
                    "--verify",
                    "--timeout",
                    "1",
                    &format!("--{}", self.name),
                    "1",
                ]);
            }
        }
        Ok(command)
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.suite.name(), self.name)
    }
}
