//! Runs a command where it can disturb nothing and leave nothing behind.
//!
//! The command gets its own pid, network, mount, IPC and host-name namespaces, with only loopback, a private `/tmp`,
//! `/run` and `/dev/shm`, and the empty folder [`WORK`] to start in. A caller who is not root gets a user namespace
//! too, and keeps their ids. When the command ends or its time is up, all that it started is killed.

mod enter;
mod machine;
mod outcome;

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

pub use machine::{allowed_cpus, find_program, has_protection_keys, is_root, pin, search_path};
pub use outcome::{End, Outcome};

/// Where a command starts, as it sees it.
pub const WORK: &str = "/tmp/work";

/// A private folder, and the limits under which commands run in it. Each run gets new namespaces.
pub struct Sandbox {
    scratch: tempfile::TempDir,
    timeout: Duration,
    patience: Option<Duration>,
    cpus: Vec<usize>,
    visible: Vec<PathBuf>,
}

impl Sandbox {
    /// Makes a sandbox with all allowed CPUs and a timeout of one minute.
    pub fn new() -> io::Result<Self> {
        let scratch = tempfile::Builder::new().prefix("sinter-sandbox-").tempdir()?;
        for (folder, mode) in [("tmp", 0o1777), ("tmp/work", 0o755), ("tmp/runtime", 0o700)] {
            let path = scratch.path().join(folder);
            fs::create_dir(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(mode))?;
        }
        let visible = vec![std::env::current_exe()?];
        Ok(Self { scratch, timeout: Duration::from_secs(60), patience: None, cpus: allowed_cpus()?, visible })
    }

    /// Sets how long each command may take.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Also counts a command as timed out if it prints nothing during one whole period of this length.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = Some(patience);
        self
    }

    /// Sets the CPUs on which commands may run.
    pub fn cpus(mut self, cpus: &[usize]) -> Self {
        self.cpus = cpus.to_vec();
        self
    }

    /// Keeps `path` in sight even if it lies under the machine's `/tmp`.
    pub fn show(mut self, path: &Path) -> Self {
        self.visible.push(path.to_owned());
        self
    }

    /// The folder that commands see as [`WORK`], for putting files there and reading results.
    pub fn folder(&self) -> PathBuf {
        self.scratch.path().join("tmp/work")
    }

    /// A command with a small fixed environment, so that the caller's proxies and locale change nothing.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", search_path()).env("HOME", WORK).env("LANG", "C.UTF-8");
        command.env("XDG_RUNTIME_DIR", "/tmp/runtime");
        command
    }

    /// Runs `command` to its end, with no input.
    pub fn run(&self, mut command: Command) -> io::Result<Outcome> {
        let (stdout, stderr) = (self.scratch.path().join("stdout"), self.scratch.path().join("stderr"));
        command.stdin(Stdio::null()).stdout(append_to_new(&stdout)?).stderr(append_to_new(&stderr)?);
        let (mut reader, writer) = io::pipe()?;
        let private_tmp = self.scratch.path().join("tmp");
        let plan = enter::Plan::new(&private_tmp, &self.visible, &self.cpus, self.timeout, writer.as_raw_fd())?;
        // SAFETY: the closure runs between fork and exec, so it must not allocate or lock. `enter` only makes
        // syscalls, on data prepared above.
        unsafe { command.pre_exec(move || plan.enter()) };
        let mut keeper = command.spawn().map_err(|error| {
            let program = command.get_program().display();
            io::Error::new(error.kind(), format!("cannot start {program} in new namespaces: {error}"))
        })?;
        drop(writer);
        if let Some(patience) = self.patience {
            let mut printed = 0;
            while !readable_within(&reader, patience)? {
                let now = fs::metadata(&stdout)?.len() + fs::metadata(&stderr)?.len();
                if std::mem::replace(&mut printed, now) == now {
                    keeper.kill()?;
                }
            }
        }
        let mut report = Vec::new();
        reader.read_to_end(&mut report)?;
        keeper.wait()?;
        Ok(Outcome::new(&report, &fs::read(stdout)?, &fs::read(stderr)?))
    }
}

fn readable_within(pipe: &io::PipeReader, time: Duration) -> io::Result<bool> {
    let mut watch = libc::pollfd { fd: pipe.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one live entry.
    Ok(enter::check(unsafe { libc::poll(&mut watch, 1, time.as_millis().try_into().unwrap_or(i32::MAX)) })? > 0)
}

/// Appending keeps the output of processes that write at once from overlapping.
fn append_to_new(path: &Path) -> io::Result<File> {
    File::create(path)?;
    File::options().append(true).open(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, timeout: Duration) -> Outcome {
        let sandbox = Sandbox::new().unwrap().timeout(timeout);
        let mut command = sandbox.command("bash");
        command.args(["-c", script]);
        sandbox.run(command).unwrap()
    }

    #[test]
    fn starts_alone_in_an_empty_folder() {
        let outcome = shell("echo $$ $PWD; ls -A; grep -c : /proc/net/dev; sleep 99 & exit 3", Duration::from_secs(60));
        assert_eq!((outcome.end, outcome.stdout.as_str()), (End::Exit(3), "2 /tmp/work\n1\n"));
        assert_eq!(outcome.tcp_segments, 0);
    }

    #[test]
    fn tells_signals_from_timeouts() {
        assert_eq!(shell("kill -TERM $$", Duration::from_secs(60)).end, End::Signal(libc::SIGTERM));
        assert_eq!(shell("sleep 99", Duration::from_millis(100)).end, End::TimedOut);
    }

    #[test]
    fn silence_ends_a_command() {
        let sandbox = Sandbox::new().unwrap().patience(Duration::from_millis(100));
        let mut command = sandbox.command("sleep");
        command.arg("30");
        assert_eq!(sandbox.run(command).unwrap().end, End::TimedOut);
    }

    #[test]
    fn counts_the_kernels_segments() {
        assert_eq!(shell(": </dev/tcp/127.0.0.1/1", Duration::from_secs(60)).tcp_segments, 0);
        let connect = r"perl -MIO::Socket::INET -e '$server = new IO::Socket::INET(Listen => 1, LocalPort => 7000);
            new IO::Socket::INET(q(127.0.0.1:7000)) or die'";
        let outcome = shell(connect, Duration::from_secs(60));
        assert!(outcome.success() && outcome.tcp_segments >= 3, "{outcome}");
    }
}
