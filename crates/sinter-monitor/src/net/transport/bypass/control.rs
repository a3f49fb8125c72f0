//! The thread that follows the link's state, and asks the kernel about routes and neighbours.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::string::ToString;
use alloc::sync::Arc;
use core::mem;
use core::net::IpAddr;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use sinter_machine::{HostFd, Lock};
use sinter_nic::{Error, Event, Link};
use sinter_tcp::{Interface, NextHop, Path, Prefix, Route};

use super::{Bypass, queue};
use crate::abi::{Events, NS_PER_SECOND, Result};
use crate::host::{Watched, notice};
use crate::sched::{self, Scheduler, Thread};
use crate::wait::Until;

/// How many paths are followed through changes of the kernel's tables. The rest are asked for again in time.
const MAX_FOLLOWED: usize = 4096;
/// How long a connection on a narrowed port may stay steered after its end.
const SWEEP_NS: u64 = NS_PER_SECOND;

/// The paths that the stacks have been told about, each with its next hop if it has a route.
type Followed = BTreeMap<Path, Option<IpAddr>>;

pub struct Control {
    watched: Watched,
    /// Paths that a stack has asked about.
    wanted: Lock<BTreeSet<Path>>,
    /// Whether a sweep is to come.
    wants_sweep: AtomicBool,
}

impl Control {
    pub fn new(wake_fd: HostFd) -> Self {
        Self { watched: Watched::new(wake_fd), wanted: Lock::default(), wants_sweep: AtomicBool::new(false) }
    }

    /// Has the narrowed ports [swept](Bypass::sweep) before long.
    pub fn ask_for_sweep(&self) {
        if !self.wants_sweep.swap(true, SeqCst) {
            self.watched.queue().wake(Events::IN);
        }
    }

    pub fn resolve(&self, path: Path) {
        self.wanted.lock().insert(path);
        self.watched.queue().wake(Events::IN);
    }
}

/// The link as a stack is to see it.
pub fn describe(link: &Link, gateway: Option<IpAddr>) -> Interface {
    let properties = link.properties();
    let everything = |router: IpAddr| Prefix { address: super::wildcard(router.is_ipv4()), length: 0 };
    let routes = gateway.into_iter().map(|router| Route { destination: everything(router), gateway }).collect();
    let addresses = link.addresses().iter().map(|own| Prefix { address: own.address, length: own.prefix }).collect();
    Interface { mac: properties.mac, mtu: properties.mtu.try_into().unwrap_or(u16::MAX), addresses, routes }
}

impl Bypass {
    pub(super) fn start_control(&'static self) -> Result<()> {
        let (thread, Some(scheduler)) = (Thread::new(), Scheduler::current()) else { return Ok(()) };
        self.control.watched.arm(Events::IN)?;
        thread.prepare()?.start(scheduler, move || self.follow_link(&thread));
        Ok(())
    }

    fn follow_link(&self, thread: &Arc<Thread>) {
        let (Control { watched, wanted, wants_sweep }, mut followed) = (&self.control, Followed::new());
        let mut sweep_at = None;
        self.join_groups();
        loop {
            let has_news = || !wanted.lock().is_empty() || watched.readiness(Events::IN).contains(Events::IN);
            let has_work = || (has_news() || sweep_at.is_none() && wants_sweep.load(SeqCst)).then_some(());
            // Nothing but its deadline interrupts this wait.
            let _ = watched.queue().wait(thread, Events::IN, sweep_at.map_or(Until::Done, Until::Deadline), has_work);
            // Without the pod's rights the kernel refuses, and the error says so.
            let _ = crate::identity::assume_pod();
            if let Err(error) = self.service(&mut followed) {
                notice(error.to_string());
            }
            if sweep_at.take_if(|at| *at <= sched::now()).is_some() {
                wants_sweep.store(false, SeqCst);
                wants_sweep.fetch_or(self.sweep(), SeqCst);
            }
            sweep_at = sweep_at.or_else(|| wants_sweep.load(SeqCst).then(|| sched::now() + SWEEP_NS));
        }
    }

    fn join_groups(&self) {
        if self.link.lock().properties().up {
            self.queues[0].with(|state| state.stack.join_groups(queue::now()));
        }
    }

    fn service(&self, followed: &mut Followed) -> core::result::Result<(), Error> {
        let mut due = mem::take(&mut *self.control.wanted.lock());
        if followed.len() + due.len() > MAX_FOLLOWED {
            followed.clear();
        }
        let events = self.link.lock().service()?;
        for event in events {
            match event {
                Event::Down(reason) if self.has_kernel => notice(format!("the link is down: {reason}")),
                Event::Unfit(reason) => self.withdraw(reason),
                Event::Refused(reason) => notice(format!("a memif peer was turned away: {reason}")),
                Event::Down(_) | Event::Neighbour(_, None) => {}
                Event::Neighbour(address, Some(_)) => {
                    due.extend(followed.iter().filter(|(_, hop)| **hop == Some(address)).map(|(path, _)| path));
                }
                Event::Up | Event::Changed => {
                    let interface = describe(&self.link.lock(), self.gateway);
                    self.queues.iter().for_each(|it| it.with(|state| state.stack.set_interface(interface.clone())));
                    due.extend(followed.keys());
                    self.changes.wake_all();
                    self.join_groups();
                }
            }
        }
        due.into_iter().try_for_each(|path| self.look_up(path).map(|hop| _ = followed.insert(path, hop)))
    }

    /// Tells the stacks what the kernel knows of a path, and returns its next hop. If the kernel lacks that one's
    /// hardware address, it finds out and says so.
    fn look_up(&self, path: Path) -> core::result::Result<Option<IpAddr>, Error> {
        let mut link = self.link.lock();
        let route = link.route(Some(path.source), path.destination)?;
        let mac = route.map(|route| link.neighbour(route.next_hop)).transpose()?.flatten();
        drop(link);
        let hop = NextHop { mac, mtu: route.and_then(|route| route.mtu.try_into().ok()).unwrap_or(u16::MAX) };
        self.queues.iter().for_each(|queue| queue.with(|state| state.stack.set_route(queue::now(), path, hop)));
        Ok(route.map(|route| route.next_hop))
    }
}
