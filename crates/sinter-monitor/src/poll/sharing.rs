//! An epoll instance that another domain, or a process outside the pod, holds too.
//!
//! Its entries go to an instance of the kernel's, which all holders change and wait on. That is itself the one entry here.
//! An entry stays behind if the kernel cannot be given its file, as with a signalfd or another instance.
//!
//! Most such holders are children that close the instance at their exec. So two domains also share a *tether*, a socket on
//! which each says if it changes the entries or shares them further. Once all tethers have hung up without a word, the
//! entries come back.

use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLONESHOT, O_RDWR};
use sinter_control::standin::Request;
use sinter_machine::HostFd;
use sinter_machine::sys::event::{self, poll_now};
use sinter_machine::sys::{file, packet};

use super::epoll::key;
use super::set::Key;
use super::{Epoll, EpollEvent};
use crate::abi::errno::{EBUSY, EEXIST, EINVAL, ENOENT, EOPNOTSUPP, EPERM};
use crate::abi::{Events, Fd, Result};
use crate::file::{Description, OpenFile};
use crate::fs::HostFile;
use crate::identity::Caller;
use crate::net::{self, Origin, Socket};
use crate::wait::{Mutex, MutexGuard};

/// The number under which the kernel's instance is an entry.
pub(super) const KERNELS: Fd = Fd(-1);

/// Who changes an instance.
pub type Holder<'a> = (&'a Caller, &'a dyn Origin);

/// An entry: its number, the address of its file's description, and what it asks for.
pub type Listed = (i32, usize, EpollEvent);

pub(super) struct Sharing {
    kernels: OpenFile,
    /// What this domain has put there.
    entries: BTreeMap<Key, (Weak<Description>, EpollEvent)>,
    tethers: Vec<HostFd>,
    /// Whether the other ends of all tethers have had a word.
    has_spoken: bool,
    /// Whether `entries` may be out of date for good.
    is_lasting: bool,
}

/// A descriptor for the file that lasts as long as the file does. `None` if the kernel cannot be given one.
fn kernel_file((caller, origin): Holder, open: &OpenFile) -> Option<Result<HostFd>> {
    match net::host_descriptor(caller, origin, open) {
        Err(EOPNOTSUPP | EBUSY) => None,
        // A pipe that is open both ways is opened anew each time.
        Ok(_) if Socket::of(open).is_err() && open.file.host_fd().is_none() => None,
        outcome => Some(outcome),
    }
}

impl Sharing {
    fn descriptor(&self) -> Result<&HostFd> {
        self.kernels.file.host_fd().ok_or(EINVAL)
    }

    fn speak(&mut self) {
        if !core::mem::replace(&mut self.has_spoken, true) {
            // A holder that has gone needs no word.
            self.tethers.iter().for_each(|tether| _ = packet::send(tether, &[0], &[], false));
        }
    }

    /// Whether no one else holds the kernel's instance, and its entries are known.
    fn is_alone(&mut self) -> bool {
        let has_hung_up = |tether: &mut HostFd| poll_now(tether, Events::HUP.bits()) != 0;
        for tether in self.tethers.extract_if(.., has_hung_up) {
            self.is_lasting |= !matches!(packet::receive(&tether, &mut [0], false), Ok((0, _)));
        }
        // Only the kernel knows which have had their one shot.
        let is_known =
            |(file, request): &(Weak<_>, EpollEvent)| request.bits & EPOLLONESHOT == 0 || file.strong_count() == 0;
        self.tethers.is_empty() && !self.is_lasting && self.entries.values().all(is_known)
    }

    /// `None` if the kernel cannot be given the file. It knows an entry by its number too, which only a stand-in is free to pick.
    fn control(
        &mut self,
        holder: Holder,
        operation: u32,
        fd: Fd,
        open: &OpenFile,
        request: EpollEvent,
    ) -> Option<Result<()>> {
        let ((caller, origin), EpollEvent { bits, data }) = (holder, request);
        let outcome = kernel_file(holder, open)?.and_then(|target| {
            let message = Request::Watch { operation, number: fd.0, bits, data };
            origin.standin().call(&caller.thread, message, &[self.descriptor()?, &target])
        });
        match outcome {
            Ok(_) if operation == EPOLL_CTL_DEL => drop(self.entries.remove(&key(fd, open))),
            Ok(_) => self.note(fd, open, request),
            // Its host descriptor is only its memory, as with an io_uring.
            Err(EPERM) => return None,
            Err(_) => {}
        }
        Some(outcome.map(drop))
    }

    fn note(&mut self, fd: Fd, open: &OpenFile, request: EpollEvent) {
        if self.entries.len().is_power_of_two() {
            self.entries.retain(|_, (file, _)| file.strong_count() != 0);
        }
        self.entries.insert(key(fd, open), (Arc::downgrade(open), request));
    }
}

impl Epoll {
    /// One that stands for an instance of the kernel's. Without a `tether`, it does so for good.
    pub fn joined(kernels: OpenFile, tether: Option<HostFd>) -> Result<Self> {
        let epoll = Self::default();
        let sharing = epoll.begin_sharing(kernels)?;
        *epoll.sharing() =
            Some(Sharing { is_lasting: tether.is_none(), tethers: tether.into_iter().collect(), ..sharing });
        Ok(epoll)
    }

    fn sharing(&self) -> MutexGuard<'_, Option<Sharing>> {
        self.sharing.get_or_init(Mutex::default).lock()
    }

    fn begin_sharing(&self, kernels: OpenFile) -> Result<Sharing> {
        self.add(KERNELS, &kernels, EpollEvent { bits: Events::IN.bits(), data: 0 })?;
        self.is_shared.store(true, SeqCst);
        Ok(Sharing { kernels, entries: BTreeMap::new(), tethers: Vec::new(), has_spoken: false, is_lasting: false })
    }

    /// Whether it has an instance of the kernel's.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.is_shared.load(SeqCst)
    }

    /// Notes an entry that another domain has put in the kernel's instance.
    pub fn note_shared(&self, fd: Fd, open: &OpenFile, request: EpollEvent) {
        self.sharing().iter_mut().for_each(|sharing| sharing.note(fd, open, request));
    }

    /// The kernel's instance, for somebody who takes no tether.
    pub fn share_for_good(&self, holder: Holder) -> Result<HostFd> {
        self.share(holder, |sharing| {
            sharing.speak();
            sharing.is_lasting = true;
            file::duplicate(sharing.descriptor()?)
        })
    }

    /// The kernel's instance, a tether, and the entries that are known to be there.
    pub fn share_with_domain(&self, holder: Holder) -> Result<([HostFd; 2], Vec<Listed>)> {
        self.share(holder, |sharing| {
            let ((ours, theirs), has_others) = (packet::pair()?, sharing.is_lasting || !sharing.tethers.is_empty());
            sharing.tethers.push(ours);
            sharing.has_spoken = false;
            if has_others {
                sharing.speak();
            }
            let entries = sharing.entries.iter().map(|(&(address, fd), &(_, request))| (fd, address, request));
            Ok(([file::duplicate(sharing.descriptor()?)?, theirs], entries.collect()))
        })
    }

    fn share<T>(&self, holder: Holder, then: impl FnOnce(&mut Sharing) -> Result<T>) -> Result<T> {
        let mut slot = self.sharing();
        self.come_back_if_alone(&mut slot)?;
        let fresh = || self.begin_sharing(Description::open(HostFile::new(event::Epoll::new()?.into()), O_RDWR));
        let sharing = slot.take().map_or_else(fresh, Ok)?;
        let sharing = slot.insert(sharing);
        self.send_entries(sharing, holder).and_then(|()| then(sharing))
    }

    /// Moves to the kernel every entry that can go there.
    fn send_entries(&self, sharing: &mut Sharing, holder: Holder) -> Result<()> {
        for (fd, open) in self.files() {
            if kernel_file(holder, &open).transpose()?.is_none() {
                continue;
            }
            let Ok(request) = self.delete(fd, &open) else { continue };
            match sharing.control(holder, EPOLL_CTL_ADD, fd, &open, request) {
                Some(Ok(()) | Err(EEXIST)) => {}
                outcome => self.add(fd, &open, request).and(outcome.unwrap_or(Ok(())))?,
            }
        }
        Ok(())
    }

    fn come_back_if_alone(&self, slot: &mut Option<Sharing>) -> Result<()> {
        let Some(Sharing { entries, kernels, .. }) = slot.take_if(|sharing| sharing.is_alone()) else { return Ok(()) };
        let mut living =
            entries.into_iter().filter_map(|((_, fd), (file, request))| Some((fd, file.upgrade()?, request)));
        let added = living.try_for_each(|(fd, open, request)| self.add(Fd(fd), &open, request));
        drop(kernels);
        self.is_shared.store(false, SeqCst);
        added
    }

    /// `epoll_ctl` on an instance that is shared, or has come to be since the call had the outcome `earlier` here.
    #[cold]
    pub(super) fn control_shared(
        &self,
        holder: Holder,
        (operation, fd, open, request): (u32, Fd, &OpenFile, EpollEvent),
        earlier: Option<Result<()>>,
    ) -> Result<()> {
        let mut slot = self.sharing();
        self.come_back_if_alone(&mut slot)?;
        let here = || self.control_here(operation, fd, open, request);
        let Some(sharing) = slot.as_mut() else { return earlier.filter(|it| *it != Err(ENOENT)).unwrap_or_else(here) };
        sharing.speak();
        match earlier {
            Some(Ok(())) => self.send_entries(sharing, holder),
            _ if self.has(fd, open) => here(),
            _ => sharing.control(holder, operation, fd, open, request).unwrap_or_else(here),
        }
    }
}
