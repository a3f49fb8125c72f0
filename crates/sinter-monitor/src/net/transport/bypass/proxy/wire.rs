//! What joins a frontend and its backend: a shared file with a ring each way, a doorbell for each, and a socket for
//! descriptors. Wake-ups work as those of a channel do.
//!
//! A record is the lengths of its payload and of its message, four bytes each, and then those two. The wire's lock is taken
//! last.

use alloc::boxed::Box;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use serde::Serialize;
use serde::de::DeserializeOwned;
use sinter_channel::Side;
use sinter_channel::doorbell::{Change, Mailbox, Ring};
use sinter_machine::shared::{SharedFile, View};
use sinter_machine::sys::io::At;
use sinter_machine::sys::{event, file, packet};
use sinter_machine::{HostFd, Lock};
use zerocopy::IntoBytes;

use super::ring::{self, FILE_BYTES, Reader, Writer};
use crate::abi::errno::{EAGAIN, EMFILE, EPROTO};
use crate::abi::{Events, Result, Source};
use crate::host::reactor::{Listener, Watch};
use crate::sched::{Scheduler, device, mailbox};

/// Any datagram fits.
pub const MOST_PAYLOAD_BYTES: usize = 64 << 10;
const MOST_MESSAGE_BYTES: usize = 256;
const HEADER_BYTES: usize = 8;
/// The most that a record takes beside its payload.
pub const OVERHEAD_BYTES: usize = HEADER_BYTES + MOST_MESSAGE_BYTES;

const BACKEND: Side = Side::Answerer;
const NO_SPACE: usize = usize::MAX;
/// So many polls that find nothing cost about as much as a ring of the doorbell.
const IDLE_POLLS: u32 = 128;

/// Runs on any stack when the peer has written or made room, and must not wait.
pub type Attend = Box<dyn Fn() + Send + Sync>;

pub struct Wire {
    this: Weak<Self>,
    side: Side,
    attend: Attend,
    watch: Arc<Watch>,
    /// By the side that hears each.
    doorbells: [Arc<HostFd>; 2],
    socket: Arc<HostFd>,
    /// The domain's CPU, if it has only one.
    only_cpu: Option<u32>,
    /// The scheduler that last asked to watch it.
    space: AtomicUsize,
    has_many_spaces: AtomicBool,
    /// Whether it has asked for the doorbell at every post, so that its space need not poll it. Written under `state`.
    is_parked: AtomicBool,
    state: Lock<State>,
}

struct State {
    file: SharedFile,
    reader: Reader,
    writer: Writer,
    idle_polls: u32,
}

/// The bytes of a message that has been received. They can be read until the next is.
pub struct Payload {
    position: u64,
    pub length: usize,
}

/// The place for the bytes of a message that is being sent.
pub struct Room<'a> {
    view: &'a View<'a>,
    side: Side,
    position: u64,
    left: usize,
}

impl Room<'_> {
    /// Has `copy` fill the runs of the next `length` bytes. It is given their offsets in the file and in the whole.
    #[inline]
    fn fill(&mut self, length: usize, mut copy: impl FnMut(usize, usize, usize) -> Result<()>) -> Result<()> {
        self.left = self.left.checked_sub(length).ok_or(EPROTO)?;
        let [(at, first), (start, second)] = ring::runs(self.side, self.position, length);
        self.position += length as u64;
        copy(at, 0, first).and_then(|()| if second == 0 { Ok(()) } else { copy(start, first, second) })
    }

    #[inline]
    pub fn put(&mut self, bytes: &[u8]) -> Result<()> {
        let view = self.view;
        self.fill(bytes.len(), |at, from, length| view.write(at, &bytes[from..from + length]))
    }

    /// Fills it from `source`, which has enough, and does not move on.
    #[inline]
    pub fn copy(&mut self, source: &Source) -> Result<()> {
        let view = self.view;
        match source {
            Source::Monitor(bytes) => self.put(&bytes[..self.left]),
            Source::Guest(spans) => spans.iter().try_for_each(|span| {
                let length = span.length.min(self.left);
                self.fill(length, |at, from, length| view.write_from_guest(at, span.address + from, length))
            }),
        }
    }

    /// Reads a file into it, and returns how many bytes came. An error counts only if none did.
    pub fn read(&mut self, file: &HostFd, offset: u64, flags: u32) -> Result<usize> {
        let read = |(at, length), done: usize| {
            self.view.write_from_file(at, length, file, At { offset: Some(offset + done as u64), flags })
        };
        let [first, second] = ring::runs(self.side, self.position, self.left);
        let mut count = read(first, 0)?;
        if count == first.1 && second.1 != 0 {
            count += read(second, count).unwrap_or(0);
        }
        self.fill(count, |_, _, _| Ok(())).map(|()| count)
    }
}

#[inline]
fn read(view: &View, writer: Side, position: u64, room: &mut [u8]) -> Result<()> {
    let [(at, first), (start, second)] = ring::runs(writer, position, room.len());
    view.read(at, &mut room[..first])?;
    if second == 0 { Ok(()) } else { view.read(start, &mut room[first..]) }
}

impl Wire {
    /// A backend's, and the descriptors for its frontend.
    pub fn create(attend: Attend) -> Result<(Arc<Self>, Vec<HostFd>)> {
        let (memory, (ours, theirs)) = (SharedFile::create(FILE_BYTES)?, packet::pair()?);
        let doorbells = [event::shared_doorbell()?, event::shared_doorbell()?];
        let copies = [&**memory.descriptor(), &doorbells[0], &doorbells[1]].into_iter().map(file::duplicate);
        let descriptors = copies.chain([Ok(theirs)]).collect::<Result<_>>()?;
        Ok((Self::new(BACKEND, memory, doorbells, ours, attend)?, descriptors))
    }

    /// A frontend's.
    pub fn adopt(descriptors: Vec<HostFd>, attend: Attend) -> Result<Arc<Self>> {
        let [memory, first, second, socket] = descriptors.try_into().map_err(|_| EMFILE)?;
        Self::new(BACKEND.other(), SharedFile::adopt(memory, FILE_BYTES)?, [first, second], socket, attend)
    }

    fn new(side: Side, mut file: SharedFile, bells: [HostFd; 2], socket: HostFd, attend: Attend) -> Result<Arc<Self>> {
        let (doorbells, only_cpu, view) = (bells.map(Arc::new), mailbox::only_cpu(), file.view()?);
        only_cpu.inspect(|&cpu| Mailbox(side).set_only_cpu(view.page(), cpu));
        Ok(Arc::new_cyclic(|this: &Weak<Self>| Self {
            this: this.clone(),
            side,
            attend,
            watch: Watch::new(doorbells[side as usize].clone(), this.clone()),
            doorbells,
            socket: Arc::new(socket),
            only_cpu,
            space: AtomicUsize::new(NO_SPACE),
            has_many_spaces: AtomicBool::new(false),
            is_parked: AtomicBool::new(false),
            state: Lock::new(State {
                file,
                reader: Reader::new(side.other()),
                writer: Writer::new(side),
                idle_polls: 0,
            }),
        }))
    }

    /// Those whose last close the peer can make sleep.
    pub fn descriptors(&self) -> [Arc<HostFd>; 4] {
        let [first, second] = self.doorbells.clone();
        [self.state.lock().file.descriptor().clone(), first, second, self.socket.clone()]
    }

    /// Has the caller's space poll the wire and hear its doorbell.
    #[inline]
    pub fn watch(&self) -> Result<()> {
        if let Some(scheduler) = Scheduler::current().filter(|it| it.id() != self.space.load(Relaxed)) {
            scheduler.add_mailbox(self.this.clone());
            if ![NO_SPACE, scheduler.id()].contains(&self.space.swap(scheduler.id(), SeqCst)) {
                self.has_many_spaces.store(true, SeqCst);
            }
        }
        self.watch.arm(Events::OUT)
    }

    /// Whether so many bytes can be sent. If not, the peer will post when it has made room.
    #[inline]
    pub fn has_room(&self, bytes: usize) -> Result<bool> {
        let State { file, writer, .. } = &mut *self.state.lock();
        writer.has_room(file.view()?.page(), bytes)
    }

    /// Sends the message that `make` returns, with what it has put into a room of `length` bytes. `EAGAIN` as for
    /// [`Wire::has_room`]. The peer looks only after a [post](Wire::post).
    #[inline]
    pub fn send<M: Serialize>(&self, length: usize, make: impl FnOnce(&mut Room) -> Result<M>) -> Result<()> {
        let State { file, writer, .. } = &mut *self.state.lock();
        let view = file.view()?;
        if !writer.has_room(view.page(), length + OVERHEAD_BYTES)? {
            return Err(EAGAIN);
        }
        let at = |position, left| Room { view: &view, side: self.side, position, left };
        let (mut room, mut message) = (at(writer.tail + HEADER_BYTES as u64, length), [0; MOST_MESSAGE_BYTES]);
        let message = postcard::to_slice(&make(&mut room)?, &mut message).map_err(|_| EPROTO)?;
        let length = length - room.left;
        at(room.position, message.len()).put(message)?;
        at(writer.tail, HEADER_BYTES).put([length as u32, message.len() as u32].as_bytes())?;
        writer.advance(view.page(), HEADER_BYTES + length + message.len());
        Ok(())
    }

    /// The next message, if there is one. `EPROTO` if the ring makes no sense.
    #[inline]
    pub fn receive<M: DeserializeOwned>(&self) -> Result<Option<(M, Payload)>> {
        let (mut state, peer) = (self.state.lock(), self.side.other());
        let State { file, reader, .. } = &mut *state;
        let view = file.view()?;
        let has_made_room = reader.release(view.page());
        let mut received = None;
        if reader.waiting(view.page())? != 0 {
            let (start, mut lengths, mut message) = (reader.head, [0_u32; 2], [0; MOST_MESSAGE_BYTES]);
            read(&view, peer, start, lengths.as_mut_bytes())?;
            let payload = Payload { position: start + HEADER_BYTES as u64, length: lengths[0] as usize };
            let message = message.get_mut(..lengths[1] as usize).filter(|_| payload.length <= MOST_PAYLOAD_BYTES);
            let message = message.ok_or(EPROTO)?;
            reader.advance(HEADER_BYTES + payload.length + message.len())?;
            read(&view, peer, payload.position + payload.length as u64, message)?;
            received = Some((postcard::from_bytes(message).map_err(|_| EPROTO)?, payload));
        }
        drop(state);
        if has_made_room {
            self.post();
        }
        Ok(received)
    }

    /// Takes as much of a payload as fits in `room`, and returns how much.
    #[inline]
    pub fn take(&self, payload: &mut Payload, room: &mut [u8]) -> Result<usize> {
        let count = room.len().min(payload.length);
        read(&self.state.lock().file.view()?, self.side.other(), payload.position, &mut room[..count])?;
        *payload = Payload { position: payload.position + count as u64, length: payload.length - count };
        Ok(count)
    }

    /// Has the peer look at the wire. Call it with no lock held, since the host may run the peer at once.
    #[inline]
    pub fn post(&self) {
        let (mut state, mailbox) = (self.state.lock(), Mailbox(self.side.other()));
        let Ok(view) = state.file.view() else { return };
        let ring = mailbox.post(view.page(), 0, Change { is_readable: true, ..Change::default() });
        let shares_cpu = self.only_cpu.is_some_and(|cpu| mailbox.has_only_cpu(view.page(), cpu));
        drop(state);
        if shares_cpu {
            mailbox::note_post();
        }
        let doorbell = &self.doorbells[self.side.other() as usize];
        match ring {
            Ring::Never => {}
            Ring::Soon if shares_cpu => mailbox::ring_later(doorbell.clone()),
            _ => event::ring_shared(doorbell),
        }
    }

    /// Sends a descriptor ahead of its message.
    pub fn send_descriptor(&self, descriptor: &HostFd) -> Result<()> {
        packet::send(&self.socket, &[0], &[descriptor], false)
    }

    /// Takes the descriptor that came ahead of a message. It may be any file at all, and a close of it may sleep.
    pub fn receive_descriptor(&self) -> Result<HostFd> {
        let (_, mut descriptors) = packet::receive(&self.socket, &mut [0], false)?;
        descriptors.pop().ok_or_else(|| EMFILE.because("the monitor has no descriptor to spare"))
    }

    fn collect(&self, state: &mut State) -> bool {
        state.file.view().map_or(true, |view| Mailbox(self.side).collect(view.page(), |_, _| ()))
    }
}

impl mailbox::Mailbox for Wire {
    /// Only a backend's is parked, which one space uses.
    fn poll(&self, may_park: bool) -> bool {
        let (mut state, mailbox) = (self.state.lock(), Mailbox(self.side));
        if self.is_parked.load(Relaxed) {
            self.is_parked.store(false, SeqCst);
            let _ = state.file.view().map(|view| mailbox.resume_polling(view.page()));
        }
        let is_posted = self.collect(&mut state);
        state.idle_polls = if is_posted || !may_park || self.side != BACKEND { 0 } else { state.idle_polls + 1 };
        let parks = state.idle_polls >= IDLE_POLLS && {
            state.idle_polls = 0;
            self.is_parked.store(true, SeqCst);
            state.file.view().is_ok_and(|view| mailbox.stop_polling(view.page()))
        };
        drop(state);
        if is_posted {
            (self.attend)();
        }
        !parks
    }

    fn prepare_sleep(&self) -> bool {
        self.state.lock().file.view().map_or(true, |view| Mailbox(self.side).prepare_sleep(view.page()))
    }
}

impl Listener for Wire {
    fn notify(&self, _: Events) {
        if self.is_parked.load(SeqCst) {
            Scheduler::current().inspect(|scheduler| scheduler.add_mailbox(self.this.clone()));
        }
        // The ring has used up the request of every worker that sleeps, and they do not wake to make another.
        if self.has_many_spaces.load(SeqCst) || !device::is_only_polled() {
            mailbox::Mailbox::prepare_sleep(self);
        }
        let is_posted = self.collect(&mut self.state.lock());
        if is_posted {
            (self.attend)();
        }
    }
}
