//! Urgent data on a Unix stream. Unlike TCP's, a byte that `MSG_OOB` has read leaves the stream, and leaves a gap at
//! which a later read stops.

use linux_raw_sys::net::MSG_OOB;

use super::Inbox;
use crate::abi::{Result, Sink, Source};
use crate::net::Incoming;

impl Inbox {
    /// Whether it has an urgent byte or a gap.
    #[inline]
    pub fn has_marks(&self) -> bool {
        self.urgent.mark().is_some() || !self.gaps.is_empty()
    }

    /// `SIOCATMARK`.
    pub fn is_at_mark(&self) -> bool {
        self.urgent.mark().map_or(self.gaps.front() == Some(&self.consumed), |mark| mark == 0)
    }

    /// A read with `MSG_OOB`. Linux counts the byte even if there was no room for it.
    pub fn take_urgent(&mut self, flags: u32, sink: &mut Sink, extra: Option<&mut Incoming>) -> Result<usize> {
        self.urgent.read(&self.bytes, flags, sink, None)?;
        if let Some(extra) = extra {
            extra.flags |= MSG_OOB;
        }
        if let Some(mark) = self.urgent.mark().filter(|_| !self.urgent.is_pending()) {
            self.cut_out(mark)?;
            let place = self.consumed + mark as u64;
            if self.gaps.back() != Some(&place) {
                self.gaps.push_back(place);
            }
        }
        Ok(1)
    }

    /// Removes the urgent byte, which is `mark` bytes in.
    fn cut_out(&mut self, mark: usize) -> Result<()> {
        let mut rest = sinter_machine::heap::filled(0, self.bytes.len() - mark - 1)?;
        sinter_machine::heap::check_room(rest.len())?;
        self.bytes.peek(mark + 1, &mut Sink::Monitor(&mut rest), usize::MAX)?;
        self.bytes.truncate(mark);
        self.urgent.forget();
        let place = self.consumed + mark as u64;
        self.records.retain_mut(|record| {
            if record.start > place {
                record.start -= 1;
            } else if record.start + record.length as u64 > place {
                record.length -= 1;
            }
            record.length != 0 || !record.label.rights.is_empty()
        });
        self.bytes.push(&mut Source::Monitor(&rest), rest.len()).map(drop)
    }

    /// Deals with the marks at which a plain read starts, `offset` bytes in. Returns how many bytes it passes over,
    /// and the most that it takes. As on Linux, gaps stop it only if no urgent byte follows them.
    #[cold]
    pub(super) fn pass_marks(&mut self, offset: usize, is_peek: bool) -> Result<(usize, usize)> {
        if !is_peek {
            self.gaps.pop_front_if(|place| *place == self.consumed);
            match self.urgent.is_at_mark() {
                true if self.urgent.is_inline => self.urgent.forget(),
                true => self.cut_out(0)?,
                false => {}
            }
        }
        let from = self.consumed + offset as u64;
        let gap = self.gaps.get(self.gaps.partition_point(|&place| place <= from));
        let gap = gap.filter(|_| self.urgent.mark().is_none());
        Ok(gap.map_or_else(|| self.urgent.window(offset), |place| (0, (place - from) as usize)))
    }

    /// Forgets the gaps that a read has crossed. One that had room left has crossed those before the urgent byte.
    #[cold]
    pub(super) fn leave_marks(&mut self, has_room: bool) {
        let end = self.consumed + u64::from(has_room && self.urgent.is_at_mark());
        while self.gaps.pop_front_if(|place| *place < end).is_some() {}
    }
}
