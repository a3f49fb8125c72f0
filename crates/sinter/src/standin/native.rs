//! Executing a program on plain Linux, in the place of the guest: see [`sinter_control::native`].
//!
//! A child stand-in comes here too, so nothing may allocate, panic or touch thread-local storage.

use std::ffi::CStr;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{AtFlags, CWD, Mode, Stat, fstat, statat};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, setrlimit};
use sinter_control::native::{LEADING_DESCRIPTORS, Launch, Role, SignalSets};
use sinter_control::standin::{self, Setting};

use super::{attach, rights, settings, stacks};
use crate::sys::{packet, raw, signals};

/// Whether any stand-in that shares this memory has executed a program. Only then is a child's wait status news.
pub static HAS_RUN: AtomicBool = AtomicBool::new(false);

/// A program that is ready to replace this process.
#[derive(Debug)]
pub struct Native {
    launch: Launch<'static>,
    sets: SignalSets,
    /// The descriptors that have come, under the numbers that they have now.
    held: &'static mut [RawFd],
    /// Room for the addresses of the arguments and of the environment's strings.
    pointers: &'static mut [usize],
}

fn strings(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|&byte| byte == 0).filter(|string| string.ends_with(&[0]))
}

fn is_same(one: Result<Stat>, other: Result<Stat>) -> bool {
    one.and_then(|one| other.map(|other| (one.st_dev, one.st_ino) == (other.st_dev, other.st_ino))) == Ok(true)
}

impl Native {
    /// Reads the launch in `file`, and the descriptors that follow it on `socket`.
    pub(super) fn receive(socket: BorrowedFd<'_>, file: OwnedFd, sets: SignalSets) -> Result<Self> {
        let length = usize::try_from(fstat(&file)?.st_size).ok().filter(|&it| it < 1 << 26).ok_or(Errno::TOOBIG)?;
        // Every string and every descriptor takes a byte of the file at least.
        let (pointers, held, bytes) = stacks::scratch(length + LEADING_DESCRIPTORS, length)?;
        let count = rustix::io::pread(&file, &mut *bytes, 0)?;
        let launch: Launch = standin::decode(bytes.get(..count).ok_or(Errno::IO)?).map_err(|_| Errno::INVAL)?;
        let held =
            held.get_mut(..LEADING_DESCRIPTORS + launch.numbers.len() / size_of::<RawFd>()).ok_or(Errno::INVAL)?;
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let mut places = held.iter_mut();
        while let left @ 1.. = places.len() {
            packet::receive(socket, &mut [0], |it| {
                places.next().into_iter().zip([it]).for_each(|(to, it)| *to = it.into_raw_fd())
            })?;
            if places.len() == left {
                return Err(Errno::MFILE);
            }
        }
        Ok(Self { launch, sets, held, pointers })
    }

    /// The path by which the guest named it.
    pub fn path(&self) -> &'static CStr {
        CStr::from_bytes_until_nul(self.launch.path).unwrap_or_default()
    }

    /// Whether it rebuilds the guest. The monitor has then seen to it that the pod has no other process.
    pub(super) fn resumes(&self) -> bool {
        self.launch.resumes
    }

    /// Closes its descriptors in a process that will not execute it.
    pub(super) fn abandon(self) {
        // SAFETY: each is open, and nothing else owns it.
        self.held.iter().for_each(|&number| unsafe { rustix::io::close(number) });
    }

    /// Replaces this process with it. A failure is told on the program's standard error.
    pub fn execute(mut self) -> ! {
        HAS_RUN.store(true, SeqCst);
        let (step, errno) = match self.place_descriptors().and_then(|()| self.take_settings()) {
            Ok(()) => ("", self.replace_process()),
            Err(errno) => (" with the guest's descriptors, limits and rights", errno),
        };
        self.complain("execute", step, errno);
        raw::exit(if errno == Errno::NOENT { 127 } else { 126 })
    }

    fn complain(&self, verb: &str, step: &str, errno: Errno) {
        let (mut line, path) = (std::io::Cursor::new([0; 512]), self.path().to_bytes().escape_ascii());
        let kind = std::io::Error::from(errno).kind();
        let _ = writeln!(
            line,
            "sinter: cannot {verb} {path} on plain Linux{step}: {kind} (errno {})",
            errno.raw_os_error()
        );
        let _ =
            rustix::io::write(rustix::stdio::stderr(), line.get_ref().get(..line.position() as usize).unwrap_or(&[]));
    }

    fn leading(&self, index: usize) -> BorrowedFd<'static> {
        // SAFETY: these stay open until the exec. A place that is missing gives a number that is refused.
        unsafe { BorrowedFd::borrow_raw(self.held.get(index).copied().unwrap_or(RawFd::MAX)) }
    }

    /// Leaves the program exactly its own descriptors. This process's others may be gone afterwards.
    fn place_descriptors(&mut self) -> Result<()> {
        let numbers = self.launch.numbers.as_chunks().0.iter().map(|bytes| RawFd::from_ne_bytes(*bytes));
        let above = numbers.clone().max().map_or(0, |highest| highest.saturating_add(1));
        // SAFETY: the calls take no pointer. Whatever they close or replace is not used again.
        let call = |number, [one, two, three]: [RawFd; 3]| unsafe {
            raw::syscall(number, [one, two, three, 0].map(|word| word as usize))
        };
        for held in self.held.iter_mut().filter(|held| **held < above) {
            let moved = call(libc::SYS_fcntl, [*held, libc::F_DUPFD_CLOEXEC, above])?;
            call(libc::SYS_close, [std::mem::replace(held, moved as RawFd), 0, 0])?;
        }
        call(libc::SYS_close_range, [0, -1, libc::CLOSE_RANGE_CLOEXEC as RawFd])?;
        let mut own = self.held.iter().skip(LEADING_DESCRIPTORS).zip(numbers);
        own.try_for_each(|(&held, number)| call(libc::SYS_dup3, [held, number, 0]).map(drop))
    }

    fn take_settings(&self) -> Result<()> {
        let (launch, root, cwd) = (&self.launch, self.leading(0), self.leading(1));
        rights::with_all(None, || {
            if !is_same(fstat(root), rustix::fs::stat(c"/")) {
                rustix::process::fchdir(root).and_then(|()| rustix::process::chroot(c"."))?;
            }
            // A directory that may not be searched can be kept, but not entered.
            if !is_same(fstat(cwd), statat(CWD, c"", AtFlags::EMPTY_PATH)) {
                rustix::process::fchdir(cwd)?;
            }
            let mut limits = (0..).zip(launch.limits);
            limits.try_for_each(|(resource, (soft, hard))| {
                settings::apply(0, Setting::Limit { resource, soft, hard }).map(drop)
            })
        })?;
        rights::take_exactly(launch)?;
        rustix::process::umask(Mode::from_bits_retain(launch.umask));
        if launch.role != Role::Plain {
            rustix::process::set_child_subreaper(None)?;
            let watched = attach::watch_own_calls(launch.role);
            watched.unwrap_or_else(|errno| self.complain("let", " attach to guests", errno));
        }
        rustix::process::set_child_subreaper(launch.is_subreaper.then_some(Pid::INIT))?;
        // A change of ids has cleared this one.
        rustix::process::set_parent_process_death_signal(Signal::from_named_raw(launch.parent_death_signal))?;
        if !launch.scatters {
            // SAFETY: the call takes no pointer.
            unsafe { raw::syscall(libc::SYS_personality, [libc::ADDR_NO_RANDOMIZE as usize, 0, 0, 0]) }?;
        }
        (0..).zip(launch.alarms).filter(|(_, alarm)| alarm[1] != 0).try_for_each(|(which, alarm)| {
            let times = alarm.map(|ns| ns.div_ceil(1000)).map(|us| [us / 1_000_000, us % 1_000_000]);
            // SAFETY: the kernel reads one `itimerval`, which is the four words of `times`.
            unsafe { raw::syscall(libc::SYS_setitimer, [which, times.as_ptr() as usize, 0, 0]) }.map(drop)
        })
    }

    fn take_signals(&self) {
        // These two were the stand-in's own affairs.
        [libc::SIGCHLD, libc::SIGIO].into_iter().for_each(signals::discard);
        for signal in 1..=64 {
            if self.sets.ignored & signals::bit(signal) == 0 {
                signals::reset(signal)
            } else {
                signals::ignore(signal)
            }
            if self.sets.pending & signals::bit(signal) != 0 {
                signals::raise(signal);
            }
        }
        signals::mask(libc::SIG_SETMASK, self.sets.blocked);
    }

    /// Returns only a failure.
    fn replace_process(&mut self) -> Errno {
        let (program, path, Launch { arguments, environment, .. }) = (self.leading(2), self.path(), self.launch);
        let list = |bytes| strings(bytes).map(|string| string.as_ptr() as usize).chain([0]);
        self.pointers.iter_mut().zip(list(arguments).chain(list(environment))).for_each(|(to, from)| *to = from);
        let (argv, env) = (self.pointers.as_ptr(), self.pointers.as_ptr().wrapping_add(list(arguments).count()));
        // The path gives the program its name, but may lead elsewhere from here, as one in `/proc/self` does.
        let by_path = is_same(fstat(program), rustix::fs::stat(path));
        self.take_signals();
        let (directory, path) = if by_path { (CWD, path) } else { (program.as_fd(), c"") };
        // SAFETY: both arrays end with a null, since there is room for a pointer for each byte and more, and their strings
        // with a NUL.
        unsafe { raw::execute_at(directory, path, argv.cast(), env.cast()) }
    }
}
