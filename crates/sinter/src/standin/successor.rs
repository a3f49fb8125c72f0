//! `sinter run` when its own program goes on to plain Linux. It is the pod's supervisor too, which an exec would end.

use std::os::fd::AsFd;

use super::{Native, rights, wait_readable};
use crate::sys::{children, signals};
use crate::text::{printable, say};
use crate::{Context, Pod, Result, Signals};

/// Runs the program as a child, passes signals on to it, and returns its wait status.
pub fn run_as_child(program: Native, signals: &Signals, pod: &mut Pod) -> Result<i32> {
    let ceiling = rights::ceiling();
    // SAFETY: there is no other thread.
    let child = match unsafe { libc::fork() } {
        -1 => return Err(std::io::Error::last_os_error()).context("cannot start a program on plain Linux"),
        0 if rights::lower_to(ceiling).is_ok() => program.execute(),
        0 => crate::sys::raw::exit(126),
        child => child,
    };
    let name = printable(program.path().to_bytes());
    say(format_args!("{name} runs on plain Linux as pid {child}, since its own has to look after the rest of the pod"));
    program.abandon();
    loop {
        let watched: Vec<_> = [signals.as_fd()].into_iter().chain(pod.descriptors()).collect();
        let ready = wait_readable(&watched, None)?;
        pod.attend(&ready[1..])?;
        // What the kernel sends, as for Ctrl-C, reaches the child by itself.
        if let Some(info) = signals.take().filter(|info| info.code <= 0) {
            let _ = signals::kill(child, info.signal);
        }
        while let Some((pid, status, _)) = children::changed() {
            match (pid == child, children::has_ended(status)) {
                (true, true) => return Ok(status),
                (false, true) => pod.child_ended(pid, status),
                (true, false) if libc::WIFSTOPPED(status) => signals::raise(libc::SIGSTOP),
                _ => {}
            }
        }
    }
}
