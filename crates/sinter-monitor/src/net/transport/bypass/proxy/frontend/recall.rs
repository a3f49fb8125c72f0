//! Giving connections to the kernel: one that is passed on, or all when the backend recalls them.

use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::net::{IPPROTO_TCP, SOCK_STREAM};
use sinter_machine::Lock;
use sinter_machine::sys::socket;

use super::Frontend;
use super::connection::Connection;
use crate::abi::errno::{EINVAL, EOPNOTSUPP, EPROTO};
use crate::abi::{Events, Result};
use crate::identity;
use crate::net::bypass::proxy::message::Operation;
use crate::net::transport::stream::{self, Stream, Successor};
use crate::net::{Base, Kind};
use crate::sched::{self, Scheduler, Thread};
use crate::wait::{Mutex, Until, WaitQueue};

/// The connections that have to go to the kernel.
#[derive(Default)]
pub(super) struct Recalls {
    due: Lock<Vec<Arc<Connection>>>,
    news: WaitQueue,
    /// Held while a connection leaves.
    leaving: Mutex<()>,
}

impl Frontend {
    /// Starts the thread that gives recalled connections to the kernel. One that cannot go is reset.
    pub(super) fn serve_recalls(&'static self) -> Result<()> {
        let (thread, scheduler) = (Thread::new(), Scheduler::current().ok_or(EINVAL)?);
        let Recalls { due, news, .. } = &self.recalls;
        thread.prepare()?.start(scheduler, move || {
            while let Ok(connection) = news.wait(&thread, Events::IN, Until::Done, || due.lock().pop()) {
                let domain = connection.state.lock().domain;
                let kind = Kind { domain, style: SOCK_STREAM, protocol: IPPROTO_TCP as u32 };
                // One that has no socket yet is due again when it gets one.
                if domain != 0 && connection.leave_link(kind).is_err() {
                    connection.give_up();
                }
            }
        });
        Ok(())
    }
}

impl Connection {
    /// Has the thread give it to the kernel.
    pub(super) fn recall(&self) {
        self.frontend.recalls.due.lock().extend(self.this.upgrade());
        self.frontend.recalls.news.wake(Events::IN);
    }

    /// Has a kernel socket of `kind` carry on for it.
    pub(super) fn leave(&self, kind: Kind) -> Result<Successor> {
        if !self.frontend.has_kernel {
            return Err(EOPNOTSUPP.because("no kernel can take over a connection on memif"));
        }
        let _leaving = self.frontend.recalls.leaving.lock();
        if let Some(successor) = self.successor() {
            return Ok(successor);
        }
        let sample =
            sched::host_call(|| identity::assume_pod().and_then(|()| socket::open(kind.domain, SOCK_STREAM, 0)))?;
        let socket = self.call(Operation::Leave, Some(&sample))?.descriptor.ok_or(EPROTO)?;
        let successor = Base::successor(socket, kind, self.waiters.clone(), self.role);
        Base::share_successor(&successor)?;
        stream::note_handover();
        self.successor.get_or_init(|| successor.clone());
        self.close(false);
        self.waiters.wake_all();
        Ok(successor)
    }

    /// Waits until the thread for recalls is done with it, and gives what a call then fails with.
    pub(super) fn await_successor(&self) -> Result<()> {
        let is_done = || self.state.lock().handle.is_none().then_some(());
        self.waiters.wait(&super::running_thread().ok_or(EINVAL)?, Events::IN, Until::Done, is_done)?;
        Err(self.gone())
    }
}
