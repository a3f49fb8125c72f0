//! A channel's file with its two rings, and the copies in and out of them.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use sinter_channel::Side;
use sinter_channel::doorbell::Change;
use sinter_channel::ring::{Corrupt, Reader, Writer};
use sinter_machine::HostFd;
use sinter_machine::shared::{SharedFile, View};
use sinter_machine::sys::io::{self, At};
use sinter_machine::sys::socket::{self, Name};

use super::HostSocket;
use super::budget::Pages;
use super::link::{DueRing, Link, Membership};
use crate::abi::errno::EFAULT;
use crate::abi::{Result, Sink, Source, Span};
use crate::net::name;

/// So much of a ring is read through the mapping. The rest takes a host call, since a load from a page that the peer has
/// not written would make one, at the expense of this pod's cgroup.
const MAPPED_READ_BYTES: usize = 64 << 10;

/// One side's hold on a channel.
pub(super) struct Channel {
    file: SharedFile,
    writer: Writer,
    reader: Reader,
    membership: Membership,
    /// What the peer has yet to be told.
    untold: Change,
    pub pages: Arc<Pages>,
    /// What a read of a Unix socket gives as the sender, if the peer has a name.
    pub sender: Option<Name>,
    /// Whether this side has sealed both rings.
    pub is_ended: bool,
    /// How many sweeps it has seen.
    pub age: u8,
}

/// A channel whose memory is at hand.
pub(super) struct Rings<'a> {
    pub view: View<'a>,
    pub writer: &'a mut Writer,
    pub reader: &'a mut Reader,
    pub untold: &'a mut Change,
    pub pages: &'a Arc<Pages>,
}

impl Channel {
    pub fn new(file: SharedFile, side: Side, membership: Membership, host: &HostSocket) -> Self {
        let is_named = |peer: &Name| name::to_unix(peer).is_some_and(|name| !name.is_empty());
        let sender = socket::peer_name(host.descriptor()).ok().filter(is_named);
        let (writer, reader, untold) = (Writer::new(side), Reader::new(side), Change::default());
        let pages = Pages::new(file.descriptor().clone(), side, writer.memory());
        Self { file, writer, reader, membership, untold, pages, sender, is_ended: false, age: 0 }
    }

    /// Memory that cannot be mapped is as lost as memory that is scribbled on.
    #[inline]
    pub fn rings(&mut self) -> core::result::Result<Rings<'_>, Corrupt> {
        let view = self.file.view().map_err(|_| Corrupt)?;
        Ok(Rings {
            view,
            writer: &mut self.writer,
            reader: &mut self.reader,
            untold: &mut self.untold,
            pages: &self.pages,
        })
    }

    #[inline]
    pub fn link(&self) -> &Arc<Link> {
        self.membership.link()
    }

    pub fn has_started(&self) -> bool {
        self.writer.is_started()
    }

    /// Tells the peer what has changed.
    #[inline]
    pub fn post(&mut self) -> Option<DueRing> {
        Some(core::mem::take(&mut self.untold))
            .filter(|it| *it != Change::default())
            .and_then(|it| self.membership.post(it))
    }

    pub fn unmap(&mut self) {
        self.file.unmap();
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if let Some(due) = self.post() {
            due.ring();
        }
        let is_empty = self.rings().is_ok_and(|rings| rings.writer.unread(rings.view.page()) == Ok(0));
        self.pages.clone().leave(self.reader.memory(), is_empty);
    }
}

/// Calls `copy` with the offset in the file, the address and the length of each piece of a transfer.
#[inline(always)]
fn each_piece(spans: &[Span], mut part: Range<usize>, copy: impl Fn(usize, usize, usize) -> Result<()>) -> Result<()> {
    for span in spans {
        let length = span.length.min(part.len());
        copy(part.start, span.address, length)?;
        part.start += length;
        if part.is_empty() {
            break;
        }
    }
    Ok(())
}

impl Rings<'_> {
    /// Fills a part of the file from `source`, which has enough, and does not move on.
    #[inline]
    pub fn copy_in(&self, part: Range<usize>, source: &Source) -> Result<()> {
        match source {
            Source::Guest(spans) => {
                each_piece(spans, part, |at, from, size| self.view.write_from_guest(at, from, size))
            }
            Source::Monitor(bytes) => self.view.write(part.start, &bytes[..part.len()]),
        }
    }

    /// Copies a part of the file to `sink`, which has the room, and does not move on.
    #[inline]
    pub fn copy_out(&self, part: Range<usize>, sink: &mut Sink) -> Result<()> {
        if part.end > self.reader.memory().start + MAPPED_READ_BYTES {
            return read_file(self.pages.file(), part, sink);
        }
        match sink {
            Sink::Guest(spans) => each_piece(spans, part, |at, to, size| self.view.read_to_guest(at, to, size)),
            Sink::Monitor(room) => self.view.read(part.start, &mut room[..part.len()]),
        }
    }
}

fn read_file(file: &HostFd, part: Range<usize>, sink: &mut Sink) -> Result<()> {
    let at = |offset| At { offset: Some(offset as u64), flags: 0 };
    let whole = |length, count| if count == length { Ok(()) } else { Err(EFAULT) };
    match sink {
        Sink::Guest(spans) => each_piece(spans, part, |offset, address, length| {
            whole(length, io::read_to_guest(file, &[Span { address, length }], at(offset))?)
        }),
        Sink::Monitor(room) => whole(part.len(), io::read(file, &mut room[..part.len()], at(part.start))?),
    }
}

/// A copy of a part of the file.
pub(super) fn snapshot(view: &View, part: Range<usize>) -> Vec<u8> {
    let mut bytes = alloc::vec![0; part.len()];
    view.read(part.start, &mut bytes).map_or_else(|_| Vec::new(), |()| bytes)
}
