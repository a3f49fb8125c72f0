//! The two ends of a transfer: where a write's bytes come from, and where a read's go.
//!
//! Each is a cursor over guest memory, or over the monitor's own for `sendfile`, `splice` and the like. A copy that
//! faults moves the cursor by nothing.

use alloc::vec::Vec;

use sinter_machine::{guest, window};

use super::errno::EINVAL;
use super::{Address, Result, Span};

/// The most that one call transfers (Linux's `MAX_RW_COUNT`).
pub const MAX_TRANSFER_BYTES: usize = 0x7fff_f000;
const MAX_SPANS: usize = 1024;
const INLINE_SPANS: usize = 8;

/// Reads and checks an array of `iovec`, as Linux's `import_iovec` does, and lends it to `use_them`.
#[inline]
pub fn read_spans<T>(array: Address, count: usize, use_them: impl FnOnce(&mut [Span]) -> Result<T>) -> Result<T> {
    let (mut few, mut many) = ([Span::default(); INLINE_SPANS], Vec::new());
    let spans = match count {
        ..=INLINE_SPANS => &mut few[..count],
        _ if count > MAX_SPANS => return Err(EINVAL.because("more than 1024 buffers")),
        _ => {
            many.resize(count, Span::default());
            &mut many[..]
        }
    };
    let mut room = MAX_TRANSFER_BYTES;
    for (index, span) in spans.iter_mut().enumerate() {
        let [address, length]: [usize; 2] = array.plus(16 * index).read()?;
        if length > isize::MAX as usize {
            return Err(EINVAL.because("a buffer's length is negative"));
        }
        *span = Span { address, length: length.min(room) };
        window::check(address, span.length)?;
        room -= span.length;
    }
    use_them(spans)
}

/// Calls `copy` with the address, the offset in the transfer and the length of each piece of the first `length` bytes.
#[inline(always)]
fn each_piece(spans: &[Span], length: usize, mut copy: impl FnMut(usize, usize, usize) -> Result<()>) -> Result<()> {
    if let [only] = spans {
        return copy(only.address, 0, length);
    }
    let mut done = 0;
    for span in spans {
        let piece = span.length.min(length - done);
        copy(span.address, done, piece)?;
        done += piece;
        if done == length {
            break;
        }
    }
    Ok(())
}

#[inline(always)]
fn advance(spans: &mut &mut [Span], mut bytes: usize) {
    while let Some(first) = spans.first_mut() {
        if bytes < first.length {
            *first = Span { address: first.address.wrapping_add(bytes), length: first.length - bytes };
            return;
        }
        bytes -= first.length;
        spans.split_off_first_mut();
    }
}

#[inline(always)]
fn total(spans: &[Span]) -> usize {
    match spans {
        [only] => only.length,
        _ => spans.iter().map(|span| span.length).sum(),
    }
}

/// Bytes to be written.
pub enum Source<'a> {
    /// In the running guest.
    Guest(&'a mut [Span]),
    /// In the monitor.
    Monitor(&'a [u8]),
}

impl Source<'_> {
    /// How many bytes are left.
    #[inline(always)]
    pub fn remaining(&self) -> usize {
        match self {
            Self::Guest(spans) => total(spans),
            Self::Monitor(bytes) => bytes.len(),
        }
    }

    /// Passes over bytes that were taken some other way.
    #[inline(always)]
    pub fn skip(&mut self, count: usize) {
        match self {
            Self::Guest(spans) => advance(spans, count),
            Self::Monitor(bytes) => *bytes = &bytes[count.min(bytes.len())..],
        }
    }

    /// Leaves out all but the next `length` bytes.
    pub fn truncate(&mut self, mut length: usize) {
        match self {
            Self::Guest(spans) => spans.iter_mut().for_each(|span| {
                span.length = span.length.min(length);
                length -= span.length;
            }),
            Self::Monitor(bytes) => *bytes = &bytes[..length.min(bytes.len())],
        }
    }

    /// Takes as many bytes as fit in `into`, and returns how many.
    #[inline]
    pub fn take(&mut self, into: &mut [u8]) -> Result<usize> {
        let count = into.len().min(self.remaining());
        match self {
            Self::Guest(spans) => {
                each_piece(spans, count, |from, at, size| guest::read(from, &mut into[at..at + size]))?
            }
            Self::Monitor(bytes) => into[..count].copy_from_slice(&bytes[..count]),
        }
        self.skip(count);
        Ok(count)
    }

    /// Appends all that is left to a vector, or nothing, and does not move on.
    #[inline]
    pub fn copy_to(&self, to: &mut Vec<u8>) -> Result<()> {
        let before = to.len();
        match self {
            Self::Guest(spans) => each_piece(spans, total(spans), |from, _, size| guest::append(from, size, to))
                .inspect_err(|_| to.truncate(before)),
            Self::Monitor(bytes) => {
                to.extend_from_slice(bytes);
                Ok(())
            }
        }
    }

    /// Takes up to `limit` bytes onto the end of a vector, and returns how many.
    #[inline(always)]
    pub fn append_to(&mut self, to: &mut Vec<u8>, limit: usize) -> Result<usize> {
        let (count, before) = (limit.min(self.remaining()), to.len());
        match self {
            Self::Guest(spans) => {
                each_piece(spans, count, |from, _, size| guest::append(from, size, to))
                    .inspect_err(|_| to.truncate(before))?;
            }
            Self::Monitor(bytes) => {
                sinter_machine::heap::reserve(to, count)?;
                to.extend_from_slice(&bytes[..count]);
            }
        }
        self.skip(count);
        Ok(count)
    }
}

/// Room for bytes that are read.
pub enum Sink<'a> {
    /// In the running guest.
    Guest(&'a mut [Span]),
    /// In the monitor.
    Monitor(&'a mut [u8]),
}

impl Sink<'_> {
    /// How much room is left.
    #[inline(always)]
    pub fn remaining(&self) -> usize {
        match self {
            Self::Guest(spans) => total(spans),
            Self::Monitor(room) => room.len(),
        }
    }

    /// Passes over room that was filled some other way.
    #[inline(always)]
    pub fn skip(&mut self, count: usize) {
        match self {
            Self::Guest(spans) => advance(spans, count),
            Self::Monitor(room) => _ = room.split_off_mut(..count.min(room.len())),
        }
    }

    /// Puts in as many of `bytes` as fit, and returns how many.
    #[inline(always)]
    pub fn put(&mut self, bytes: &[u8]) -> Result<usize> {
        let count = bytes.len().min(self.remaining());
        match self {
            Self::Guest(spans) => each_piece(spans, count, |to, at, size| guest::write(to, &bytes[at..at + size]))?,
            Self::Monitor(room) => room[..count].copy_from_slice(&bytes[..count]),
        }
        self.skip(count);
        Ok(count)
    }
}
