//! What the monitor knows of the pod's network namespace. A setting is read when Linux would use it, with no lock held.

use alloc::string::String;
use alloc::vec::Vec;
use core::ops::RangeInclusive;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use sinter_control::options::{Channels, Local};
use sinter_machine::Once;

use crate::fs;
use crate::sched::Scheduler;

static POD: Once<(Local, &'static Scheduler, Channels)> = Once::new();

/// Says which connections skip the kernel, and where threads run that must last as long as the pod.
/// Call it before any guest runs.
pub fn configure(reach: Local, channels: Channels, home: &'static Scheduler) {
    POD.get_or_init(|| (if channels == Channels::Always { Local::Off } else { reach }, home, channels));
}

static HANDS_OVER: AtomicBool = AtomicBool::new(false);

/// Has a file that is passed beyond this monitor become the kernel's, since the receiver may be another domain.
pub fn hand_over_passed_files() {
    HANDS_OVER.store(true, Relaxed);
}

pub fn hands_over() -> bool {
    HANDS_OVER.load(Relaxed)
}

pub fn reach() -> Local {
    POD.get().map(|pod| pod.0).unwrap_or_default()
}

pub fn may_skip_kernel() -> bool {
    reach() != Local::Off
}

pub fn channels() -> Channels {
    POD.get().map_or(Channels::Off, |pod| pod.2)
}

/// Whether every connection that can takes a channel at once, those inside the pod included.
#[inline]
pub fn always_takes_channels() -> bool {
    channels() == Channels::Always
}

pub fn home() -> Option<&'static Scheduler> {
    POD.get().map(|pod| pod.1)
}

/// The text of a file of `/proc`. It is empty if the file cannot be read, and Linux's default is then assumed.
fn setting(path: &str) -> String {
    String::from_utf8(fs::read_proc(path).unwrap_or_default()).unwrap_or_default()
}

/// How many connections a listener holds that asks for `backlog`.
pub fn backlog_limit(backlog: i32) -> usize {
    (backlog as u32 as usize).min(setting("sys/net/core/somaxconn").trim().parse().unwrap_or(4096)) + 1
}

/// How many datagrams may wait in a Unix socket before its senders do.
pub fn most_datagrams() -> usize {
    setting("sys/net/unix/max_dgram_qlen").trim().parse().unwrap_or(10)
}

/// The ports that the kernel gives to sockets that do not choose one.
pub struct PortRange {
    whole: RangeInclusive<u16>,
    reserved: Vec<RangeInclusive<u16>>,
}

impl PortRange {
    pub fn read() -> Self {
        Self::parse(&setting("sys/net/ipv4/ip_local_port_range"), &setting("sys/net/ipv4/ip_local_reserved_ports"))
    }

    /// From texts such as `32768 60999` and `40000,50000-50009`.
    fn parse(whole: &str, reserved: &str) -> Self {
        let range = |text: &str| {
            let (first, last) = text.trim().split_once(['-', '\t', ' ']).unwrap_or((text, text));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
        };
        Self { whole: range(whole).unwrap_or(32768..=60999), reserved: reserved.split(',').filter_map(range).collect() }
    }

    pub fn contains(&self, port: u16) -> bool {
        self.whole.contains(&port) && !self.reserved.iter().any(|reserved| reserved.contains(&port))
    }

    /// The port at this place, counting round and round, unless it is reserved.
    pub fn nth(&self, index: usize) -> Option<u16> {
        self.whole.clone().nth(index.checked_rem(self.whole.len())?).filter(|&port| self.contains(port))
    }

    pub fn count(&self) -> usize {
        let (first, last) = (*self.whole.start(), *self.whole.end());
        let reserved = self.reserved.iter().map(|range| (first.max(*range.start())..=last.min(*range.end())).len());
        self.whole.len().saturating_sub(reserved.sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reserved_ports_leave_the_range() {
        let range = PortRange::parse("1000\t1099\n", "80,990-1009,1050,1090-2000\n");
        assert_eq!(range.count(), 79);
        assert_eq!((0..=u16::MAX).filter(|&port| range.contains(port)).count(), 79);
        assert_eq!([110, 150].map(|index| range.nth(index)), [Some(1010), None]);
        assert!(range.contains(1010) && !range.contains(1050));
    }

    #[test]
    fn settings_that_cannot_be_read_are_the_defaults() {
        assert_eq!(PortRange::parse("", "\n").count(), 28232);
    }
}
