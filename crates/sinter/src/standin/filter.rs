//! The allow-list around a stand-in that will never execute a program. Its children inherit it.

use std::sync::OnceLock;

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{TIOCGPGRP, TIOCGSID, TIOCNOTTY, TIOCSCTTY, TIOCSPGRP, TIOCSWINSZ};
use linux_raw_sys::net::SOL_SOCKET;
use linux_raw_sys::prctl::{
    PR_CAPBSET_DROP, PR_CAPBSET_READ, PR_GET_SECUREBITS, PR_SET_DUMPABLE, PR_SET_KEEPCAPS, PR_SET_NAME,
    PR_SET_NO_NEW_PRIVS, PR_SET_PDEATHSIG, PR_SET_SECUREBITS,
};
use linux_raw_sys::ptrace::{SECCOMP_FILTER_FLAG_SPEC_ALLOW, SECCOMP_SET_MODE_FILTER, sock_filter, sock_fprog};
use rustix::io::{Errno, Result};
use sinter_control::CALL_PROGRAMS_OPTION;
use sinter_seccomp::{AllowList, Entry};

use crate::sys::raw;

const CALLS: &[&[u32]] = &[
    // Its socket, its signals and its children.
    &[__NR_ppoll, __NR_recvmsg, __NR_sendmsg, __NR_read, __NR_close, __NR_close_range, __NR_wait4, __NR_exit_group],
    &[__NR_rt_sigaction, __NR_rt_sigprocmask, __NR_rt_sigpending, __NR_rt_sigtimedwait, __NR_restart_syscall],
    // Requests: signals, sessions, terminals, Unix sockets and shared epoll instances.
    &[__NR_kill, __NR_tkill, __NR_tgkill, __NR_rt_sigqueueinfo, __NR_getpid, __NR_setsid, __NR_setpgid, __NR_open],
    &[__NR_write, __NR_socketpair, __NR_listen, __NR_connect, __NR_sendto, __NR_epoll_ctl, __NR_dup, __NR_dup3],
    // The guest's rights and settings.
    &[__NR_getuid, __NR_geteuid, __NR_getgid, __NR_getegid, __NR_getgroups, __NR_capget],
    &[__NR_setresuid, __NR_setresgid, __NR_setgroups, __NR_capset],
    &[__NR_prlimit64, __NR_sched_setscheduler, __NR_sched_setaffinity, __NR_setpriority],
    // Stacks, and the C library's heap, clock and `abort`.
    &[__NR_mmap, __NR_munmap, __NR_mremap, __NR_brk, __NR_clock_gettime, __NR_gettid],
    // What `sinter run` does besides: its control socket, the pod's end and its cause, and `--stats`.
    &[__NR_accept4, __NR_unlink, __NR_shutdown, __NR_waitid, __NR_openat, __NR_statx, __NR_lseek, __NR_ftruncate],
];

const OPERATIONS: &[(u32, &[u32])] = &[
    (__NR_clone, &[CLONE_VM | CLONE_CHILD_CLEARTID | SIGCHLD]),
    (__NR_prctl, &[PR_SET_NAME, PR_SET_PDEATHSIG, PR_SET_KEEPCAPS, PR_SET_DUMPABLE]),
    (__NR_prctl, &[PR_CAPBSET_READ, PR_CAPBSET_DROP, PR_GET_SECUREBITS, PR_SET_SECUREBITS, PR_SET_NO_NEW_PRIVS]),
    (__NR_ioctl, &[TIOCSCTTY, TIOCNOTTY, TIOCGPGRP, TIOCSPGRP, TIOCGSID, TIOCSWINSZ]),
    (__NR_fcntl, &[F_GETFD, F_SETFL, F_SETOWN, F_SETSIG]),
    (__NR_getsockopt, &[SOL_SOCKET]),
];

pub fn entries() -> Vec<Entry> {
    let operations = OPERATIONS.iter().flat_map(|&(call, all)| all.iter().map(move |&it| Entry::operation(call, it)));
    CALLS.concat().into_iter().map(Entry::call).chain(operations).collect()
}

/// Whether this process is itself a guest. A monitor knows no version 0 of call programs, and Linux not even the option.
pub fn is_guest() -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { raw::syscall(libc::SYS_prctl, [CALL_PROGRAMS_OPTION as usize, 0, 0, 0]) == Err(Errno::PROTO) }
}

static PROGRAM: OnceLock<Option<Vec<sock_filter>>> = OnceLock::new();

/// Compiles the list, which a child stand-in could not do.
pub fn compile() {
    PROGRAM.get_or_init(|| AllowList { entries: entries(), ..AllowList::default() }.compile());
}

/// Limits this process for good to what a stand-in does. Other calls fail with `EPERM`.
pub fn install() -> Result<()> {
    // A guest can add no filter, and is within its monitor's.
    if is_guest() {
        return Ok(());
    }
    let program = PROGRAM.get().and_then(Option::as_ref).ok_or(Errno::TOOBIG)?;
    let description = sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    rustix::thread::set_no_new_privs(true)?;
    if sinter_seccomp::inherited::forbids(__NR_seccomp) {
        let arguments =
            [libc::PR_SET_SECCOMP as usize, libc::SECCOMP_MODE_FILTER as usize, &raw const description as usize, 0];
        // SAFETY: the kernel only reads the description and the program.
        return unsafe { raw::syscall(libc::SYS_prctl, arguments) }.map(drop);
    }
    let (mode, flags) = (SECCOMP_SET_MODE_FILTER as usize, SECCOMP_FILTER_FLAG_SPEC_ALLOW as usize);
    // SAFETY: the kernel only reads the description and the program.
    unsafe { raw::syscall(libc::SYS_seccomp, [mode, flags, &raw const description as usize, 0]) }.map(drop)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_list_is_as_small_as_the_manual_says() {
        let calls: BTreeSet<_> = entries().into_iter().map(Entry::number).collect();
        assert!(calls.len() <= 68, "docs/host-interface.md needs the new size: {}", calls.len());
        assert_eq!(OPERATIONS.iter().map(|(_, all)| all.len()).collect::<Vec<_>>(), [1, 4, 5, 6, 4, 1]);
    }
}
