//! Two threads or programs that take turns. Each function returns round trips a second.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;
use std::{io, ptr, thread};

use anyhow::{Result, ensure};

use super::{check, peer, rate};

/// Whose turn it is: 0 or 1.
static TURN: AtomicU32 = AtomicU32::new(0);
/// In place of a turn, tells the peer to end.
const OVER: u32 = 2;

/// `take_turn(side)` waits for that side's turn and passes it on.
fn between_threads(time: Duration, take_turn: fn(u32)) -> Result<f64> {
    thread::spawn(move || {
        loop {
            take_turn(1);
        }
    });
    rate(time, 100, || {
        take_turn(0);
        Ok(())
    })
}

pub fn futex(time: Duration) -> Result<f64> {
    fn call(operation: libc::c_int, value: u32) {
        let no_timeout = ptr::null::<libc::timespec>();
        // SAFETY: the word is a static, and a null timeout is allowed.
        unsafe {
            libc::syscall(libc::SYS_futex, TURN.as_ptr(), operation | libc::FUTEX_PRIVATE_FLAG, value, no_timeout)
        };
    }
    between_threads(time, |side| {
        while TURN.load(Acquire) != side {
            call(libc::FUTEX_WAIT, 1 - side);
        }
        TURN.store(1 - side, Release);
        call(libc::FUTEX_WAKE, 1);
    })
}

/// Uses the C library's condition variable, which is what most programs wait on.
pub fn condvar(time: Duration) -> Result<f64> {
    static mut LOCK: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;
    static mut CHANGED: libc::pthread_cond_t = libc::PTHREAD_COND_INITIALIZER;
    // SAFETY: both statics are initialised and touched only by these calls, and the wait holds the lock.
    between_threads(time, |side| unsafe {
        libc::pthread_mutex_lock(&raw mut LOCK);
        while TURN.load(Relaxed) != side {
            libc::pthread_cond_wait(&raw mut CHANGED, &raw mut LOCK);
        }
        TURN.store(1 - side, Relaxed);
        libc::pthread_mutex_unlock(&raw mut LOCK);
        libc::pthread_cond_signal(&raw mut CHANGED);
    })
}

pub fn switch(time: Duration) -> Result<f64> {
    // SAFETY: the name ends in NUL, and the new descriptor has no other owner.
    let memory = unsafe { File::from_raw_fd(check(libc::memfd_create(c"turn".as_ptr(), libc::MFD_CLOEXEC))?) };
    memory.set_len(size_of::<u32>() as u64)?;
    let turn = map_turn(memory.as_raw_fd())?;
    let mut peer = peer("switch-peer")?.stdin(memory).spawn()?;
    let rate = rate(time, 100, || {
        turn.store(1, Release);
        yield_during(turn, 1);
        Ok(())
    });
    turn.store(OVER, Release);
    ensure!(peer.wait()?.success(), "the peer failed");
    rate
}

pub fn switch_peer() -> Result<()> {
    let turn = map_turn(libc::STDIN_FILENO)?;
    while turn.compare_exchange(1, 0, Release, Relaxed) != Err(OVER) {
        yield_during(turn, 0);
    }
    Ok(())
}

fn yield_during(turn: &AtomicU32, side: u32) {
    while turn.load(Acquire) == side {
        thread::yield_now();
    }
}

fn map_turn(file: RawFd) -> io::Result<&'static AtomicU32> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the kernel picks a free address, so nothing is replaced.
    let page = unsafe { libc::mmap(ptr::null_mut(), size_of::<u32>(), access, libc::MAP_SHARED, file, 0) };
    if page == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the page is aligned, is never unmapped, and both programs touch the word only atomically.
    Ok(unsafe { AtomicU32::from_ptr(page.cast()) })
}
