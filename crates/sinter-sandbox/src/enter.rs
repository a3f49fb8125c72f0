//! The steps between fork and exec. Nothing that runs there allocates or locks.
//!
//! The forked child (the keeper) makes the namespaces and forks their init, which forks the command. Init reaps
//! orphans, reports the command's status and exits, and the kernel then kills the rest. The keeper dies at the
//! timeout or with its caller, and takes init along.

use std::ffi::{CStr, CString, c_int, c_ulong};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, mem, ptr};

const BIND: c_ulong = libc::MS_BIND | libc::MS_REC;

/// All that the steps need, prepared before the fork.
pub(crate) struct Plan {
    /// The user and group maps, for a caller who is not root.
    id_maps: Option<(String, String)>,
    /// Sources and targets, in order.
    binds: Vec<(CString, CString)>,
    work: CString,
    cpus: Vec<usize>,
    timeout: Duration,
    report: RawFd,
}

impl Plan {
    pub(crate) fn new(
        tmp: &Path,
        visible: &[PathBuf],
        cpus: &[usize],
        timeout: Duration,
        report: RawFd,
    ) -> io::Result<Self> {
        let c_path = |path: &Path| CString::new(path.as_os_str().as_bytes());
        let mut binds = Vec::new();
        for name in visible.iter().filter_map(|path| path.strip_prefix("/tmp").ok()?.iter().next()) {
            let (source, target) = (Path::new("/tmp").join(name), tmp.join(name));
            if name == "work" || name == "runtime" {
                return Err(io::Error::other(format!("a sandbox hides {}; run from elsewhere", source.display())));
            } else if source.is_dir() {
                fs::create_dir_all(&target)?;
            } else {
                fs::write(&target, "")?;
            }
            binds.push((c_path(&source)?, c_path(&target)?));
        }
        binds.push((c_path(tmp)?, c"/tmp".to_owned()));
        // SAFETY: geteuid and getegid have no preconditions.
        let (user, group) = unsafe { (libc::geteuid(), libc::getegid()) };
        let id_maps = (user != 0).then(|| (format!("{user} {user} 1"), format!("{group} {group} 1")));
        Ok(Self { id_maps, binds, work: CString::new(crate::WORK)?, cpus: cpus.to_vec(), timeout, report })
    }

    /// Returns only in the process that is to become the command, or with an error.
    pub(crate) fn enter(&self) -> io::Result<()> {
        self.unshare()?;
        die_with_parent()?;
        if fork()? != 0 {
            self.keep();
        }
        die_with_parent()?;
        self.furnish()?;
        let command = fork()?;
        if command != 0 {
            self.reap(command);
        }
        let mut core = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointers are to live values of the types that the calls expect, and any signal number is
        // allowed (those that cannot be reset are refused, which is harmless).
        unsafe {
            (1..=libc::SIGRTMAX()).for_each(|signal| _ = libc::signal(signal, libc::SIG_DFL));
            check(libc::getrlimit(libc::RLIMIT_CORE, &mut core))?;
            check(libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, ..core }))?;
            check(libc::chdir(self.work.as_ptr()))?;
            libc::umask(0o022);
        }
        crate::pin(&self.cpus)
    }

    fn unshare(&self) -> io::Result<()> {
        let always =
            libc::CLONE_NEWPID | libc::CLONE_NEWNET | libc::CLONE_NEWNS | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;
        let user = if self.id_maps.is_some() { libc::CLONE_NEWUSER } else { 0 };
        // SAFETY: unshare takes no pointer, and this process has one thread.
        check(unsafe { libc::unshare(always | user) })?;
        if let Some((users, groups)) = &self.id_maps {
            write_file(c"/proc/self/setgroups", "deny")?;
            write_file(c"/proc/self/uid_map", users)?;
            write_file(c"/proc/self/gid_map", groups)?;
        }
        Ok(())
    }

    fn furnish(&self) -> io::Result<()> {
        mount(c"none", c"/", libc::MS_PRIVATE | libc::MS_REC)?;
        mount(c"proc", c"/proc", libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC)?;
        self.binds.iter().try_for_each(|(source, target)| mount(source, target, BIND))?;
        mount(c"tmpfs", c"/run", 0)?;
        mount(c"tmpfs", c"/dev/shm", 0)?;
        // SAFETY: all zeros is a valid `ifreq`, which SIOCSIFFLAGS only reads; the other calls take no pointer.
        unsafe {
            check(libc::setsid())?;
            let mut request: libc::ifreq = mem::zeroed();
            request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
            request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
            let socket = check(libc::socket(libc::AF_INET, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0))?;
            check(libc::ioctl(socket, libc::SIOCSIFFLAGS, &request)).map(drop)
        }
    }

    /// The keeper's life: wait for init, until SIGALRM ends it.
    fn keep(&self) -> ! {
        let it_value =
            libc::timeval { tv_sec: self.timeout.as_secs() as _, tv_usec: self.timeout.subsec_micros() as _ };
        let timer = libc::itimerval { it_interval: libc::timeval { tv_sec: 0, tv_usec: 0 }, it_value };
        // SAFETY: `timer` is live and null is allowed for the results. No owner of a closed descriptor runs again,
        // because this never returns.
        unsafe {
            libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0);
            libc::signal(libc::SIGALRM, libc::SIG_DFL);
            libc::setitimer(libc::ITIMER_REAL, &timer, ptr::null_mut());
            libc::wait(ptr::null_mut());
            libc::_exit(0)
        }
    }

    /// Init's life: reap until the command ends, then report its status and the kernel's network counters.
    fn reap(&self, command: libc::pid_t) -> ! {
        let mut status: c_int = 0;
        let mut counters = [0u8; 4096];
        // SAFETY: each pointer is to a live buffer, passed with at most its length. No owner of a closed descriptor
        // runs again, because this never returns.
        unsafe {
            libc::dup2(self.report, 0);
            libc::syscall(libc::SYS_close_range, 1, u32::MAX, 0);
            while libc::waitpid(-1, &mut status, libc::__WALL) != command {}
            let snmp = libc::open(c"/proc/net/snmp".as_ptr(), libc::O_RDONLY);
            let length = libc::read(snmp, counters.as_mut_ptr().cast(), counters.len()).max(0);
            libc::write(0, (&raw const status).cast(), size_of::<c_int>());
            libc::write(0, counters.as_ptr().cast(), length as usize);
            libc::_exit(0)
        }
    }
}

/// Turns a libc result into an `io::Result`.
pub(crate) fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn fork() -> io::Result<libc::pid_t> {
    // SAFETY: the caller has one thread, and both copies go on to make only syscalls until exec or exit.
    check(unsafe { libc::fork() })
}

fn die_with_parent() -> io::Result<()> {
    // SAFETY: this option takes a number and no pointer.
    check(unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) }).map(drop)
}

/// Mounts `source`, which also names the type of a new file system.
fn mount(source: &CStr, target: &CStr, flags: c_ulong) -> io::Result<()> {
    // SAFETY: the strings end in NUL, and the data may be null.
    check(unsafe { libc::mount(source.as_ptr(), target.as_ptr(), source.as_ptr(), flags, ptr::null()) }).map(drop)
}

fn write_file(path: &CStr, text: &str) -> io::Result<()> {
    // SAFETY: the path ends in NUL, and the text is passed with its length.
    unsafe {
        let file = check(libc::open(path.as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC))?;
        check(libc::write(file, text.as_ptr().cast(), text.len()) as c_int).map(drop)
    }
}
