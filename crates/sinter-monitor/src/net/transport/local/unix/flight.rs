//! Descriptors in flight, and the collector for Unix sockets that only keep each other alive.

use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::mem;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{CAP_SYS_ADMIN, CAP_SYS_RESOURCE, RLIMIT_NOFILE};
use sinter_machine::Lock;

use super::endpoint::Endpoint;
use crate::abi::Result;
use crate::abi::errno::ETOOMANYREFS;
use crate::file::{Description, OpenFile};
use crate::identity::Caller;
use crate::net::unix::endpoint_of;

/// Above this many descriptors in flight, every send of more looks for garbage first.
const COLLECT_ABOVE: usize = 16_000;

/// How many sockets in flight are looked at for each close, on average. With more, some closes skip the collection.
const SOCKETS_PER_REQUEST: usize = 16;

struct Traveller {
    file: Weak<Description>,
    endpoint: Arc<Endpoint>,
    /// How many messages hold it.
    count: usize,
}

struct Flight {
    /// The Unix sockets in flight, by [`key`].
    sockets: BTreeMap<usize, Traveller>,
    /// Descriptors of all kinds.
    total: usize,
    /// Collections that have been asked for since one was made.
    requests: usize,
}

/// While this is held, no descriptor leaves a message for a guest's hands.
static FLIGHT: Lock<Flight> = Lock::new(Flight { sockets: BTreeMap::new(), total: 0, requests: 0 });
/// Whether `FLIGHT` has any sockets. Written under it.
static HAS_SOCKETS: AtomicBool = AtomicBool::new(false);

fn key(file: &OpenFile) -> usize {
    Arc::as_ptr(file).addr()
}

/// The files of one message. It must be dropped with no lock held.
#[derive(Default)]
pub struct Rights(Vec<OpenFile>);

impl Rights {
    pub fn new(caller: &Caller, files: Vec<OpenFile>) -> Result<Self> {
        let is_exempt = caller.credentials.has(CAP_SYS_RESOURCE) || caller.credentials.has(CAP_SYS_ADMIN);
        let limit = if is_exempt { usize::MAX } else { caller.limits.soft(RLIMIT_NOFILE) as usize };
        if FLIGHT.lock().total > limit.min(COLLECT_ABOVE) {
            collect();
        }
        let mut flight = FLIGHT.lock();
        if flight.total > limit {
            drop(flight);
            return Err(ETOOMANYREFS.because("more descriptors are in flight than RLIMIT_NOFILE allows"));
        }
        flight.total += files.len();
        for (file, endpoint) in files.iter().filter_map(|file| Some((file, endpoint_of(file)?))) {
            let fresh = || Traveller { file: Arc::downgrade(file), endpoint: endpoint.clone(), count: 0 };
            flight.sockets.entry(key(file)).or_insert_with(fresh).count += 1;
            HAS_SOCKETS.store(true, Relaxed);
        }
        Ok(Self(files))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(key)
    }

    /// More references to the files, for a peek. They may be used only after [`await_collector`].
    pub fn copy(&self) -> Vec<OpenFile> {
        self.0.clone()
    }

    /// Takes the files out of flight.
    pub fn land(&mut self) -> Vec<OpenFile> {
        if self.is_empty() {
            return Vec::new();
        }
        let mut flight = FLIGHT.lock();
        flight.total -= self.0.len();
        for key in self.keys() {
            let left = flight.sockets.get_mut(&key).map(|traveller| {
                traveller.count -= 1;
                traveller.count
            });
            if left == Some(0) {
                flight.sockets.remove(&key);
            }
        }
        HAS_SOCKETS.store(!flight.sockets.is_empty(), Relaxed);
        mem::take(&mut self.0)
    }
}

impl Drop for Rights {
    #[inline]
    fn drop(&mut self) {
        if !self.is_empty() {
            close_all(self.land());
        }
    }
}

/// Returns once a collection that may have missed a [copy](Rights::copy) is over.
pub fn await_collector() {
    drop(FLIGHT.lock());
}

/// The sockets that wait to be closed, while somebody is closing them.
static DOOMED: Lock<Option<Vec<OpenFile>>> = Lock::new(None);

/// Closes files. A socket's close drops its messages, and they more sockets, so those go through a list and not the
/// stack.
fn close_all(mut files: Vec<OpenFile>) {
    files.retain(|file| endpoint_of(file).is_some());
    let mut doomed = DOOMED.lock();
    if let Some(doomed) = &mut *doomed {
        return doomed.append(&mut files);
    }
    *doomed = Some(files);
    while let Some(file) = doomed.as_mut().and_then(Vec::pop) {
        drop(doomed);
        drop(file);
        doomed = DOOMED.lock();
    }
    *doomed = None;
}

/// Empties the inboxes of the sockets that no guest can ever reach again. As on Linux, it runs when any Unix socket
/// is closed.
pub fn collect() {
    if !HAS_SOCKETS.load(Relaxed) || DOOMED.lock().is_some() {
        return;
    }
    let mut flight = FLIGHT.lock();
    flight.requests += 1;
    if flight.requests * SOCKETS_PER_REQUEST < flight.sockets.len() {
        return;
    }
    flight.requests = 0;
    let garbage = find_garbage(&flight);
    drop(flight);
    // Nothing is closed until all are emptied, so that no close starts another collection of the same sockets.
    let files = garbage.iter().flat_map(|endpoint| endpoint.take_rights()).flat_map(|mut rights| rights.land());
    close_all(files.collect());
}

fn find_garbage(flight: &Flight) -> Vec<Arc<Endpoint>> {
    /// A socket that only messages refer to.
    struct Suspect {
        holds: Vec<usize>,
        /// How many of the messages that hold it are not in a suspect's inbox.
        outside: usize,
    }
    let mut suspects: BTreeMap<usize, Suspect> = (flight.sockets.iter())
        .filter(|(_, traveller)| traveller.file.strong_count() == traveller.count)
        .map(|(&key, traveller)| (key, Suspect { holds: traveller.endpoint.held(), outside: traveller.count }))
        .collect();
    for key in suspects.values().flat_map(|suspect| suspect.holds.clone()).collect::<Vec<_>>() {
        suspects.entry(key).and_modify(|suspect| suspect.outside = suspect.outside.saturating_sub(1));
    }
    let mut reachable: Vec<usize> = suspects.iter().filter(|(_, it)| it.outside != 0).map(|(&key, _)| key).collect();
    while let Some(key) = reachable.pop() {
        reachable.extend(suspects.remove(&key).into_iter().flat_map(|suspect| suspect.holds));
    }
    suspects.keys().filter_map(|key| Some(flight.sockets.get(key)?.endpoint.clone())).collect()
}
