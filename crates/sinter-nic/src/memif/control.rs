//! The life of a memif link: peers come and go, and the queue is told.

use super::endpoint::{self, Listener};
use super::handshake::Stage;
use super::message::{Channel, Reason};
use super::session::Session;
use super::view::{Mailbox, View};
use super::{MTU, MemifOptions, Receiver, Role, Transmitter};
use crate::area::Area;
use crate::error::{Error, Step};
use crate::queue::{self, Kind, Queue};
use crate::sys;
use crate::types::{Event, Mode, Properties};
use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;
use rustix::event::epoll::{self, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::Errno;
use rustix::net::SocketAddrUnix;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

/// How long a client without a server waits before it dials again.
const REDIAL: Timespec = sys::milliseconds(250);

/// The most messages that one call answers.
const MESSAGE_BATCH: usize = 32;

/// Where connections come from.
enum Source {
    Listener(Listener),
    Redial { timer: OwnedFd, address: SocketAddrUnix },
}

/// The control side of a memif link.
pub struct Control {
    pub options: MemifOptions,
    /// An epoll set with the source and the connection.
    wake: OwnedFd,
    source: Source,
    connection: Option<(Channel, Stage)>,
    session: Option<Arc<Session>>,
    mailboxes: [Arc<Mailbox>; 2],
    doorbells: Arc<OwnedFd>,
}

impl Control {
    pub fn open(options: MemifOptions, mut area: Area) -> Result<(Self, Queue), Error> {
        let explain = |errno| endpoint::error(&options.path, endpoint::explain(errno));
        let address = endpoint::address(&options.path).map_err(explain)?;
        let source = match options.role {
            Role::Server => Source::Listener(Listener::open(&address).map_err(explain)?),
            Role::Client => {
                let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
                let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags).step("create a timer")?;
                Source::Redial { timer, address }
            }
        };
        let new_set = || epoll::create(epoll::CreateFlags::CLOEXEC).step("create an epoll set");
        let (wake, doorbells) = (new_set()?, Arc::new(new_set()?));
        let (Source::Listener(Listener { socket: fd, .. }) | Source::Redial { timer: fd, .. }) = &source;
        sys::watch(&wake, fd, EventFlags::empty()).step("watch the memif socket")?;

        let reading = View::new(&mut area).step("map a page for the link")?;
        let writing = View::new(&mut area).step("map a page for the link")?;
        let mailboxes = [reading.mailbox.clone(), writing.mailbox.clone()];
        let queue = Queue {
            receiver: queue::Receiver(Kind::Memif(Receiver::new(reading, doorbells.clone()))),
            transmitter: queue::Transmitter(Kind::Memif(Transmitter(writing))),
        };
        let mut control = Self { options, wake, source, connection: None, session: None, mailboxes, doorbells };
        control.await_server().map_err(|problem| endpoint::error(&control.options.path, problem))?;
        Ok((control, queue))
    }

    /// Makes a client's first connection. The server gets two seconds to appear, and five for each answer.
    fn await_server(&mut self) -> Result<(), Reason> {
        let Source::Redial { address, .. } = &self.source else { return Ok(()) };
        let mut tries = 0..100;
        let socket = loop {
            match endpoint::dial(address) {
                Err(Errno::NOENT | Errno::CONNREFUSED | Errno::AGAIN) if tries.next().is_some() => {
                    sys::pause(sys::milliseconds(20));
                }
                other => break other.map_err(endpoint::explain)?,
            }
        };
        self.begin(Channel(socket), Stage::Dialled)?;
        while self.session.is_none() {
            let patience = Timespec { tv_sec: 5, tv_nsec: 0 };
            if rustix::event::poll(&mut [PollFd::new(&self.wake, PollFlags::IN)], Some(&patience)) == Ok(0) {
                return Err("the server does not answer; check that it is a memif server and is running".into());
            }
            self.converse(&mut Vec::new())?;
        }
        Ok(())
    }

    pub fn properties(&self) -> Properties {
        Properties {
            mode: Mode::Memif,
            index: 0,
            mac: self.options.mac(),
            mtu: MTU,
            up: self.session.is_some(),
            has_kernel: false,
            segmentation: false,
            unfinished_checksums: false,
        }
    }

    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }

    pub fn service(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        if let Err(reason) = self.converse(&mut events) {
            events.push(if self.withdraw() { Event::Down(reason) } else { Event::Refused(reason) });
            self.set_timer();
        }
        if let Err(reason) = self.find_peer() {
            events.push(Event::Refused(reason));
        }
        events
    }

    /// Accepts or dials. A newcomer displaces a client that has not finished its handshake.
    fn find_peer(&mut self) -> Result<(), Reason> {
        match &self.source {
            Source::Listener(listener) => {
                let Some(channel) = listener.accept().map(Channel) else { return Ok(()) };
                if self.session.is_some() {
                    let reason = "the link is busy with another client; give each client a socket of its own";
                    channel.hang_up(reason);
                    return Err(reason.into());
                }
                let stage = Stage::greet(&channel)?;
                self.begin(channel, stage)
            }
            Source::Redial { timer, address } => {
                if rustix::io::read(timer, &mut [0; 8]).is_err() || self.connection.is_some() {
                    return Ok(());
                }
                let result = endpoint::dial(address).map_or(Ok(()), |fd| self.begin(Channel(fd), Stage::Dialled));
                if self.connection.is_none() {
                    self.set_timer();
                }
                result
            }
        }
    }

    fn set_timer(&self) {
        if let Source::Redial { timer, .. } = &self.source {
            let once = Itimerspec { it_interval: sys::milliseconds(0), it_value: REDIAL };
            // This fails only for a bad descriptor or time.
            _ = time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &once);
        }
    }

    fn begin(&mut self, channel: Channel, stage: Stage) -> Result<(), Reason> {
        sys::watch(&self.wake, &channel.0, EventFlags::empty()).map_err(|errno| format!("cannot watch it: {errno}"))?;
        self.connection = Some((channel, stage));
        Ok(())
    }

    /// Answers the peer's messages. After an error there is no connection.
    fn converse(&mut self, events: &mut Vec<Event>) -> Result<(), Reason> {
        let Some((channel, stage)) = self.connection.take() else { return Ok(()) };
        match self.answer(&channel, stage, events) {
            Ok(stage) => {
                self.connection = Some((channel, stage));
                Ok(())
            }
            Err(reason) => {
                channel.hang_up(&reason);
                Err(reason)
            }
        }
    }

    fn answer(&mut self, channel: &Channel, mut stage: Stage, events: &mut Vec<Event>) -> Result<Stage, Reason> {
        for _ in 0..MESSAGE_BATCH {
            let Some(message) = channel.receive()? else { break };
            let session;
            (stage, session) = stage.advance(channel, message)?;
            if let Some(session) = session {
                self.install(Arc::new(session))
                    .map_err(|errno| format!("cannot watch the ring's interrupt: {errno}"))?;
                events.push(Event::Up);
            }
        }
        Ok(stage)
    }

    /// Gives a session to the queue, and wakes its receiver to look at it.
    fn install(&mut self, session: Arc<Session>) -> Result<(), Errno> {
        self.mailboxes.iter().for_each(|mailbox| mailbox.post(Some(session.clone())));
        let doorbell = &self.session.insert(session).inward.doorbell;
        sys::watch(&*self.doorbells, doorbell, EventFlags::ET)?;
        rustix::io::write(doorbell, &1_u64.to_ne_bytes()).map(drop)
    }

    /// Takes the session from the queue, and says whether there was one.
    fn withdraw(&mut self) -> bool {
        let Some(session) = self.session.take() else { return false };
        // The peer may hold the doorbell open, so closing it would not end the watch. It may never have begun.
        _ = epoll::delete(&*self.doorbells, &session.inward.doorbell);
        self.mailboxes.iter().for_each(|mailbox| mailbox.post(None));
        true
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.withdraw();
        if let Some((channel, _)) = self.connection.take() {
            channel.hang_up("the link was closed");
        }
    }
}
