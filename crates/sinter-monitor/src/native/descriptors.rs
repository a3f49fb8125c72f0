//! The steps that finish a process's descriptors, which come through the exec as the kernel's.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::{
    __NR_epoll_ctl, __NR_fcntl, EPOLL_CTL_ADD, F_SETFD, F_SETFL, F_SETOWN_EX, F_SETSIG, FD_CLOEXEC,
};
use sinter_machine::HostFd;

use super::restorer::Restorer;
use crate::abi::errno::{EBUSY, EOPNOTSUPP};
use crate::abi::{Fd, Result};
use crate::file::{OpenFile, Ownership};
use crate::fs::{self, Synthetic};
use crate::net;
use crate::poll::{Epoll, EpollEvent};
use crate::process::{Task, domain};

/// A descriptor's number and file, and whether exec closes it.
pub(super) type Slot = (usize, OpenFile, bool);

/// The kernel's file for `open`.
fn on_host(task: &Task, open: &OpenFile) -> Result<HostFd> {
    if let Some(host) = domain::export_event_file(task, open) {
        host
    } else if let Some((path, position)) = open.downcast::<Synthetic>().map(Synthetic::place) {
        let host = domain::open_in_proc(&path, open.flags(), position)?;
        host.ok_or_else(|| EOPNOTSUPP.because("the process has a file open in /proc that Linux does not have"))
    } else {
        net::descriptor_for_linux(&task.caller, task, open)
    }
}

/// Gives the restorer the descriptors, and returns what [`rebuild`] needs.
pub(super) fn describe(task: &Task, restorer: &mut Restorer) -> Result<Vec<Slot>> {
    if !fs::locks::export(&task.files)?.is_empty() {
        return Err(EBUSY.because("the process holds record locks"));
    }
    let own = task.files.list();
    restorer.give(own.iter().map(|(fd, open)| Ok((fd.0, on_host(task, open)?))).collect::<Result<_>>()?)?;
    own.into_iter()
        .map(|(Fd(number), open)| Ok((number as usize, open, task.files.closes_on_exec(Fd(number))?)))
        .collect()
}

/// Adds the steps. Among them are the epoll entries that could not go to the kernel before.
pub(super) fn rebuild(slots: Vec<Slot>, restorer: &mut Restorer) {
    let mut first = BTreeMap::new();
    for (number, open, closes) in &slots {
        first.entry(Arc::as_ptr(open).addr()).or_insert(*number);
        if *closes {
            restorer.call(__NR_fcntl, &[*number, F_SETFD as usize, FD_CLOEXEC as usize]);
        }
    }
    let files: BTreeMap<_, _> = slots.iter().map(|(number, open, _)| (*number, Arc::as_ptr(open).addr())).collect();
    for (number, open, _) in slots.iter().filter(|(number, open, _)| first[&Arc::as_ptr(open).addr()] == *number) {
        if let Some(Ownership { target: (kind, id), signal, .. }) = open.notifier.get().map(|it| it.ownership()) {
            let owner = restorer.hold(&[kind, id as u32]);
            restorer.renumber(owner + size_of::<u32>(), id);
            // The owner may have ended.
            restorer.attempt(__NR_fcntl, &[*number, F_SETOWN_EX as usize, owner]);
            restorer.call(__NR_fcntl, &[*number, F_SETSIG as usize, signal.map_or(0, |it| it.number() as usize)]);
            restorer.call(__NR_fcntl, &[*number, F_SETFL as usize, open.flags() as usize]);
        }
        for (fd, file, EpollEvent { bits, data }) in open.downcast::<Epoll>().map(Epoll::requests).unwrap_or_default() {
            // An entry outlasts its number while the file has another.
            let own = Some(fd as usize).filter(|fd| files.get(fd) == Some(&file)).or(first.get(&file).copied());
            let event = restorer.hold(&[bits, data as u32, (data >> 32) as u32]);
            own.inspect(|&own| restorer.attempt(__NR_epoll_ctl, &[*number, EPOLL_CTL_ADD as usize, own, event]));
        }
    }
}
