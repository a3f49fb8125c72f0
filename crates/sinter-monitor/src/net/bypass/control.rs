//! The thread that follows the link's state, and asks the kernel about neighbours.

use alloc::collections::BTreeSet;
use alloc::string::ToString;
use alloc::sync::Arc;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::mem;
use core::net::IpAddr;

use sinter_machine::{HostFd, Lock};
use sinter_nic::{Error, Event, Link};
use sinter_tcp::{Interface, Prefix, Route};

use super::{Bypass, queue};
use crate::abi::{Events, Result};
use crate::host::{Watched, notice};
use crate::sched::{Crew, Thread};
use crate::wait::Until;

/// How many destinations are followed through changes of the kernel's tables. The rest are asked for again in time.
const MAX_FOLLOWED: usize = 4096;

pub struct Control {
    watched: Watched,
    /// Destinations that a stack has asked about.
    wanted: Lock<BTreeSet<IpAddr>>,
}

impl Control {
    pub fn new(wake_fd: HostFd) -> Self {
        Self { watched: Watched::new(wake_fd), wanted: Lock::default() }
    }

    pub fn resolve(&self, destination: IpAddr) {
        self.wanted.lock().insert(destination);
        self.watched.queue().wake(Events::IN);
    }
}

/// The link as a stack is to see it.
///
/// Beside a kernel every destination counts as a neighbour, whose hardware address is that of the kernel's next hop.
pub fn describe(link: &Link, gateway: Option<IpAddr>) -> Interface {
    let properties = link.properties();
    let everything = |ipv4| Prefix { address: super::wildcard(ipv4), length: 0 };
    let routes = match gateway {
        _ if properties.has_kernel => {
            [true, false].map(|v4| Route { destination: everything(v4), gateway: None }).into()
        }
        Some(router) => vec![Route { destination: everything(router.is_ipv4()), gateway }],
        None => Vec::new(),
    };
    let addresses = link.addresses().iter().map(|own| Prefix { address: own.address, length: own.prefix }).collect();
    Interface { mac: properties.mac, mtu: properties.mtu.try_into().unwrap_or(u16::MAX), addresses, routes }
}

impl Bypass {
    pub(super) fn start_control(&'static self) -> Result<()> {
        let (thread, Some(crew)) = (Thread::new(), Crew::current()) else { return Ok(()) };
        self.control.watched.arm(Events::IN)?;
        thread.prepare()?.start(crew, move || self.follow_link(&thread));
        Ok(())
    }

    fn follow_link(&self, thread: &Arc<Thread>) {
        let (Control { watched, wanted }, mut followed) = (&self.control, BTreeSet::new());
        loop {
            let has_work = || !wanted.lock().is_empty() || watched.readiness(Events::IN).contains(Events::IN);
            // Nothing interrupts this wait.
            let _ = watched.queue().wait(thread, Events::IN, Until::Done, || has_work().then_some(()));
            // Without the pod's rights the kernel refuses, and the error says so.
            let _ = crate::identity::assume_pod();
            if let Err(error) = self.service(&mut followed) {
                notice(error.to_string());
            }
        }
    }

    fn service(&self, followed: &mut BTreeSet<IpAddr>) -> core::result::Result<(), Error> {
        let mut due = mem::take(&mut *self.control.wanted.lock());
        if followed.len() + due.len() > MAX_FOLLOWED {
            followed.clear();
        }
        followed.extend(&due);
        let events = self.link.lock().service()?;
        for event in events {
            match event {
                Event::Down(reason) if self.has_kernel => notice(format!("the link is down: {reason}")),
                Event::Refused(reason) => notice(format!("a memif peer was turned away: {reason}")),
                Event::Down(_) | Event::Neighbour(_, None) => {}
                Event::Neighbour(_, Some(_)) => due.clone_from(followed),
                Event::Up | Event::Changed => {
                    let interface = describe(&self.link.lock(), self.gateway);
                    self.queues.iter().for_each(|it| it.with(|state| state.stack.set_interface(interface.clone())));
                    due.clone_from(followed);
                }
            }
        }
        due.into_iter().try_for_each(|destination| self.look_up(destination))
    }

    /// Tells the stacks where frames for `destination` go, if the kernel knows. If not, it finds out and says so.
    fn look_up(&self, destination: IpAddr) -> core::result::Result<(), Error> {
        let mut link = self.link.lock();
        let Some(route) = link.route(destination)? else { return Ok(()) };
        let Some(mac) = link.neighbour(route.next_hop)? else { return Ok(()) };
        drop(link);
        self.queues.iter().for_each(|it| it.with(|state| state.stack.set_neighbour(queue::now(), destination, mac)));
        Ok(())
    }
}
