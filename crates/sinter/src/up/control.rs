//! The supervisor's own socket, and its clients.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::PollFd;

use super::history::{History, OWN, lines_of};
use crate::Error;
use crate::peer::{self, Peer};
use crate::registry::Listener;
use crate::registry::protocol::{self, Reply, Request};
use crate::text::printable_line;

/// More wait in the backlog.
const MOST_CLIENTS: usize = 256;
/// Output is queued for a client until so much is unsent.
const BATCH_BYTES: usize = 64 * 1024;
/// How long the end of a pod waits for clients to take their last replies.
const LAST_WAIT: Duration = Duration::from_secs(1);

/// Tells clients apart.
pub type ClientId = u64;

#[derive(Default)]
pub struct Control {
    pub listener: Option<Listener>,
    clients: Vec<Client>,
    last_id: ClientId,
}

struct Client {
    id: ClientId,
    peer: Peer,
    reading: Option<Reading>,
}

/// A client's place in the history.
struct Reading {
    programs: Vec<String>,
    /// The number of the last piece that it has been sent.
    cursor: u64,
    /// The newest piece when it asked, until it has been told that it has all of those.
    backlog_end: Option<u64>,
    /// The same for each program.
    seen: BTreeMap<String, u64>,
    follows: bool,
}

impl Control {
    pub fn admit(&mut self, socket: OwnedFd) {
        self.last_id += 1;
        self.clients.push(Client { id: self.last_id, peer: Peer::new(socket), reading: None });
    }

    /// What to wait for before the next [`Self::attend`].
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let listener = self.listener.as_ref().filter(|_| self.clients.len() < MOST_CLIENTS);
        self.clients.iter().map(|client| client.peer.interest()).chain(listener.map(|it| peer::readable(it.as_fd())))
    }

    /// Moves bytes, given which of [`Self::interests`] have an event, and returns the requests that have come.
    pub fn attend(&mut self, ready: &[bool]) -> Vec<(ClientId, Request)> {
        let (mut requests, has_caller) = (Vec::new(), ready.get(self.clients.len()) == Some(&true));
        for (client, _) in self.clients.iter_mut().zip(ready).filter(|(_, is_ready)| **is_ready) {
            client.peer.exchange();
            while let Some(end) = client.peer.received.iter().position(|byte| *byte == b'\n') {
                let request = serde_json::from_slice(client.peer.received.drain(..=end).as_slice());
                match request {
                    Ok(request) => requests.push((client.id, request)),
                    Err(_) => client.send(&Error::new("the pod's version of Sinter cannot do that; restart it").into()),
                }
            }
        }
        self.clients.retain(|client| !client.peer.is_lost);
        if let Some(socket) = self.listener.as_ref().filter(|_| has_caller).and_then(Listener::accept) {
            self.admit(socket);
        }
        requests
    }

    /// A client that has gone misses nothing.
    pub fn reply(&mut self, id: ClientId, reply: &Reply) {
        self.clients.iter_mut().filter(|client| client.id == id).for_each(|client| client.send(reply));
    }

    /// Has [`Self::feed`] send a client the output of these programs.
    pub fn subscribe(&mut self, id: ClientId, programs: Vec<String>, follows: bool, history: &History) {
        if let Some(client) = self.clients.iter_mut().find(|client| client.id == id) {
            let newest = history.newest();
            client.reading =
                Some(Reading { programs, cursor: 0, backlog_end: Some(newest), seen: BTreeMap::new(), follows });
        }
    }

    /// Queues more output for the clients that have room for it.
    pub fn feed(&mut self, history: &History) {
        for client in &mut self.clients {
            while client.peer.unsent.len() < BATCH_BYTES
                && let Some(reply) = client.reading.as_mut().and_then(|reading| reading.next(history))
            {
                client.send(&reply);
            }
        }
    }

    /// Sends what is left, and hangs up.
    pub fn close(&mut self, history: &History) {
        let deadline = Instant::now() + LAST_WAIT;
        loop {
            self.feed(history);
            self.clients.retain(|client| !client.peer.unsent.is_empty() && Instant::now() < deadline);
            if self.clients.is_empty() {
                return;
            }
            let ready = peer::wait(self.interests().collect(), Some(deadline));
            self.attend(&ready.unwrap_or_default());
        }
    }
}

impl Client {
    fn send(&mut self, reply: &Reply) {
        self.peer.unsent.extend(protocol::encode(reply));
    }
}

impl Reading {
    fn next(&mut self, history: &History) -> Option<Reply> {
        let piece = history.next(self.cursor, &self.programs);
        if self.backlog_end.take_if(|end| piece.as_ref().is_none_or(|piece| piece.number > *end)).is_some() {
            return Some(Reply::Done { notes: Vec::new() });
        }
        let piece = piece.filter(|_| self.follows || self.backlog_end.is_some())?;
        let is_after_gap = piece.dropped > self.seen.insert(piece.program.to_owned(), piece.number).unwrap_or(0);
        self.cursor = piece.number;
        let program = (piece.program != OWN).then(|| piece.program.to_owned());
        Some(Reply::Output { program, lines: lines_of(piece.lines).map(printable_line).collect(), is_after_gap })
    }
}
