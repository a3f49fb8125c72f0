//! Finds out what the seccomp filter that Sinter was started under forbids: see [`sinter_seccomp::inherited`].

use linux_raw_sys::general::*;
use rustix::io::Errno;
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{DumpableBehavior, Pid, WaitOptions, set_dumpable_behavior, waitpid};
use sinter_control::options::{Isolation, Options};
use sinter_seccomp::inherited::{self, OPTIONAL};

use crate::sys::raw;
use crate::text::say;
use crate::{Context, Error, Result};

/// Calls without which no pod runs, and which a server may well do without.
const NEEDED: &[(u32, &str)] = &[
    (__NR_memfd_create, "memfd_create"),
    (__NR_execveat, "execveat"),
    (__NR_close_range, "close_range"),
    (__NR_signalfd4, "signalfd4"),
    (__NR_socketpair, "socketpair"),
    (__NR_epoll_create1, "epoll_create1"),
    (__NR_eventfd2, "eventfd2"),
    (__NR_timer_create, "timer_create"),
    (__NR_sigaltstack, "sigaltstack"),
    (__NR_tgkill, "tgkill"),
];

/// Records what is forbidden, and fails if Sinter needs that. This must come while there is one thread.
pub fn survey() -> Result<()> {
    let mut forbidden = if may_make_code() { 0 } else { inherited::NEW_CODE };
    // SAFETY: the call takes no pointer.
    if unsafe { raw::syscall(libc::SYS_prctl, [libc::PR_GET_SECCOMP as usize, 0, 0, 0]) }.unwrap_or(0) != 0 {
        let calls: Vec<_> = OPTIONAL.iter().copied().chain(NEEDED.iter().map(|(number, _)| *number)).collect();
        let fates = try_all(&calls).context("cannot try the seccomp filter that Sinter was started under")?;
        let (optional, needed) = fates.split_at(OPTIONAL.len());
        let missing = NEEDED.iter().zip(needed).filter(|(_, fate)| **fate != ALLOWED).map(|((_, name), _)| *name);
        if let calls @ [_, ..] = &missing.collect::<Vec<_>>()[..] {
            return Err(refusal("Sinter", &calls.join(" ")));
        }
        // The others may as well be made and fail.
        let is_avoided = |call, fate| fate == KILLED || (fate == REFUSED && call == __NR_openat2);
        forbidden |=
            (0..optional.len()).map(|bit| u32::from(is_avoided(OPTIONAL[bit], optional[bit])) << bit).sum::<u32>();
    }
    inherited::forbid(forbidden);
    Ok(())
}

/// Fails if the options ask for something that is forbidden, and warns of what will be slow.
pub fn check(options: &Options) -> Result<()> {
    const NO_CODE: &str = "memory may not become executable here";
    const FIX: &str = "in a systemd unit, set `MemoryDenyWriteExecute=no`";
    let needs_keys = options.isolation_required && matches!(options.isolation, Isolation::Keys | Isolation::Strict);
    if needs_keys && inherited::forbids(__NR_pkey_alloc) {
        return Err(refusal("this level of isolation", "pkey_alloc pkey_free pkey_mprotect"));
    }
    if inherited::forbids_new_code() {
        if options.isolation == Isolation::Strict {
            return Err(Error::new(format!("{NO_CODE}, and strict isolation needs that; {FIX}")));
        }
        say(format_args!("{NO_CODE}, so no syscall can be patched and each is slow; {FIX}"));
    }
    Ok(())
}

fn may_make_code() -> bool {
    // SAFETY: the page is new, is used for nothing, and is unmapped again.
    unsafe {
        let Ok(page) = mmap_anonymous(std::ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE) else {
            return true;
        };
        let changed = mprotect(page, 1, MprotectFlags::READ | MprotectFlags::EXEC);
        let _ = munmap(page, 1);
        !matches!(changed, Err(Errno::PERM | Errno::ACCESS))
    }
}

fn refusal(subject: &str, calls: &str) -> Error {
    Error::new(format!(
        "a seccomp filter forbids calls that {subject} needs; in a systemd unit, add `SystemCallFilter={calls}`"
    ))
}

const ALLOWED: u8 = 0;
const REFUSED: u8 = 1;
const KILLED: u8 = 2;

/// The fate of each call. A child makes them in turn, and where one kills it, the next child goes on after that.
fn try_all(calls: &[u32]) -> std::io::Result<Vec<u8>> {
    let mut fates = Vec::new();
    while fates.len() < calls.len() {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        // SAFETY: there is no other thread.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            // It is to leave no core.
            let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
            for call in &calls[fates.len()..] {
                // SAFETY: each of these calls refuses -1 as a pointer, a descriptor or flags, or takes it for "unchanged".
                let outcome = unsafe { raw::syscall((*call).into(), [usize::MAX; 4]) };
                let is_refused = matches!(outcome, Err(Errno::PERM | Errno::NOSYS));
                let _ = rustix::io::write(&writer, &[if is_refused { REFUSED } else { ALLOWED }]);
            }
            raw::exit(0);
        }
        let child = Pid::from_raw(pid.max(0)).ok_or_else(std::io::Error::last_os_error)?;
        drop(writer);
        std::io::Read::read_to_end(&mut std::fs::File::from(reader), &mut fates)?;
        // If SIGCHLD is ignored, it has been reaped.
        let _ = waitpid(Some(child), WaitOptions::empty());
        fates.push(KILLED);
    }
    fates.truncate(calls.len());
    Ok(fates)
}
