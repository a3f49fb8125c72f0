//! Signals that are read: signalfd(2).
//!
//! The file belongs to no process: it gives whoever reads or polls it that task's own signals. So a child can use its
//! parent's. All that its holders share is the mask, which a signalfd of the kernel's keeps once they are in several domains.
//!
//! Lock order: a process's queue of arrivals, the file's queue.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::{O_NONBLOCK, SI_KERNEL, SI_SIGIO, SI_TIMER};
use sinter_machine::sys::{event, file};
use sinter_machine::{HostFd, Lock, Once};
use zerocopy::IntoBytes;

use crate::abi::errno::{EAGAIN, EINVAL};
use crate::abi::{Events, Result, Sink, Stat};
use crate::file::{File, Io, anonymous};
use crate::signal::{ProcessSignals, SigInfo, SigSet, Signal, ThreadSignals};
use crate::wait::{Observer, Until, WaitQueue};
use crate::{fs, sched};

const RECORD_BYTES: usize = 128;

/// Passes the arrivals of every process that has the file on to the file's own queue.
#[derive(Default)]
struct Relay(WaitQueue);

impl Observer for Relay {
    fn notify(&self, events: Events) -> bool {
        self.0.wake(events);
        false
    }
}

/// A signalfd.
#[derive(Default)]
pub struct SignalFd {
    mask: AtomicU64,
    kernels: Once<Arc<HostFd>>,
    relay: Arc<Relay>,
    /// The processes that have used it, by address.
    users: Lock<BTreeMap<usize, Weak<ProcessSignals>>>,
}

/// A `struct signalfd_siginfo`, filled as `signalfd_copyinfo` does.
fn record(info: &SigInfo) -> [u32; RECORD_BYTES / 4] {
    let (signal, mut record) = (info.signal(), [0; RECORD_BYTES / 4]);
    let [first, second, user_time, system_time] = info.fields.map(|field| [field as u32, (field >> 32) as u32]);
    let mut put = |offset: usize, words: &[u32]| record[offset / 4..][..words.len()].copy_from_slice(words);
    put(0, &[signal.number() as u32, info.errno as u32, info.code as u32]);
    let is_kernels = (1..SI_KERNEL as i32).contains(&info.code);
    if info.code == SI_TIMER {
        put(24, &[first[0], 0, first[1]]);
    } else if is_kernels && signal == Signal::SIGCHLD {
        put(12, &first);
        put(40, &second[..1]);
        put(56, [user_time, system_time].as_flattened());
    } else if is_kernels && SigSet::SYNCHRONOUS.contains(signal) {
        put(72, &first);
    } else if is_kernels || info.code == SI_SIGIO {
        put(20, &[second[0], 0, first[0]]);
    } else {
        put(12, &first);
    }
    if info.code < 0 && info.code != SI_SIGIO {
        put(44, &[second[0], second[0], second[1]]);
    }
    record
}

impl SignalFd {
    /// One that gives the signals in `mask`.
    pub fn new(mask: SigSet) -> Self {
        let file = Self::default();
        file.mask.store((mask & !SigSet::UNBLOCKABLE).0, SeqCst);
        file
    }

    /// One that stands for a signalfd of the kernel's, whose mask was last known to be `mask`.
    pub(super) fn joined(kernels: Arc<HostFd>, mask: SigSet) -> Self {
        let file = Self::new(mask);
        file.kernels.get_or_init(|| kernels);
        file
    }

    /// The kernel's signalfd, for another holder.
    pub(super) fn share(&self, flags: u32) -> Result<HostFd> {
        if self.kernels.get().is_none() {
            let made = event::open_signal_file(self.mask().0, flags & O_NONBLOCK)?;
            self.kernels.get_or_init(|| Arc::new(made));
        }
        file::duplicate(self.kernels.get().ok_or(EINVAL)?)
    }

    /// Sets which signals it gives.
    pub fn set_mask(&self, mask: SigSet) -> Result<()> {
        self.mask.store((mask & !SigSet::UNBLOCKABLE).0, SeqCst);
        self.kernels.get().into_iter().try_for_each(|kernels| event::set_signal_mask(kernels, mask.0))?;
        self.have_watchers_look();
        Ok(())
    }

    /// Has epoll look at it, since it hears of a process's signals only once a task of that has.
    pub(super) fn have_watchers_look(&self) {
        self.relay.0.wake(Events::READABLE);
    }

    /// Which signals it gives. A domain without `/proc` knows only of its own changes.
    pub(super) fn mask(&self) -> SigSet {
        let shown = self.kernels.get().and_then(|kernels| fs::descriptor_field(kernels, "sigmask:").ok());
        shown.and_then(|digits| u64::from_str_radix(&digits, 16).ok()).inspect(|&mask| self.mask.store(mask, SeqCst));
        SigSet(self.mask.load(SeqCst))
    }

    /// Makes a process's signals wake the file's queue.
    fn follow(&self, process: &Arc<ProcessSignals>) {
        let address = Arc::as_ptr(process).addr();
        if self.users.lock().contains_key(&address) {
            return;
        }
        process.arrivals.observe(self.relay.clone(), Events::READABLE, false);
        let mut users = self.users.lock();
        // Each newcomer looks at two others, so those that have ended never come to outnumber the rest for long.
        let next = users.range(address..).chain(users.range(..address)).take(2);
        let ended: Vec<_> = next.filter(|(_, user)| user.strong_count() == 0).map(|(address, _)| *address).collect();
        ended.iter().for_each(|address| _ = users.remove(address));
        users.insert(address, Arc::downgrade(process));
    }
}

impl File for SignalFd {
    fn read(&self, io: Io, sink: &mut Sink) -> Result<usize> {
        let (room, signals) = (sink.remaining() / RECORD_BYTES, &io.caller.signals);
        if room == 0 {
            return Err(EINVAL.because("a signalfd is read 128 bytes at a time"));
        }
        let take = || signals.take(self.mask());
        let first = match take() {
            Some(info) => info,
            None if io.nonblocking => return Err(EAGAIN),
            None => {
                self.follow(&signals.process);
                self.relay.0.wait(&io.caller.thread, Events::IN, Until::Signal, take)?
            }
        };
        let first_bytes = sink.put(record(&first).as_bytes())?;
        let more = core::iter::from_fn(take).take(room - 1).map_while(|info| sink.put(record(&info).as_bytes()).ok());
        Ok(first_bytes + more.sum::<usize>())
    }

    fn seek(&self, _offset: i64, _whence: u32) -> Result<u64> {
        Ok(0)
    }

    fn readiness(&self, _wanted: Events) -> Events {
        let own = sched::with_current(|thread| ThreadSignals::of(thread?));
        let Some(own) = own else { return Events::empty() };
        self.follow(&own.process);
        let pending = own.pending();
        if pending.is_empty() || (pending & self.mask()).is_empty() { Events::empty() } else { Events::IN }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.relay.0)
    }

    fn stat(&self) -> Result<Stat> {
        Ok(anonymous::stat())
    }

    fn details(&self) -> String {
        format!("sigmask:\t{:016x}\n", self.mask().0)
    }

    fn link_text(&self) -> Vec<u8> {
        anonymous::link_text("signalfd")
    }
}

impl Drop for SignalFd {
    fn drop(&mut self) {
        self.users.get_mut().values().filter_map(Weak::upgrade).for_each(|user| user.arrivals.forget(&*self.relay));
    }
}
