//! The output that is kept for `sinter logs`.

use std::collections::{BTreeMap, VecDeque};

/// The most that is kept of one program.
const KEPT_BYTES: usize = 1 << 20;
/// What a piece costs beside its bytes.
const PIECE_BYTES: usize = 64;
/// The name under which Sinter's own messages are kept. No program has it.
pub const OWN: &str = "";

/// The latest lines of each program, in pieces that are numbered from 1 in the order in which they came.
#[derive(Default)]
pub struct History {
    programs: BTreeMap<String, Kept>,
    newest: u64,
}

#[derive(Default)]
struct Kept {
    pieces: VecDeque<(u64, Box<[u8]>)>,
    bytes: usize,
    /// The number of the last piece that was dropped.
    dropped: u64,
}

/// Whole lines of one program.
pub struct Piece<'a> {
    pub number: u64,
    pub program: &'a str,
    pub lines: &'a [u8],
    /// The number of the program's last piece that was dropped.
    pub dropped: u64,
}

impl History {
    /// Keeps whole lines.
    pub fn push(&mut self, program: &str, lines: &[u8]) {
        let kept = self.programs.entry(program.to_owned()).or_default();
        self.newest += 1;
        kept.pieces.push_back((self.newest, lines.into()));
        kept.bytes += lines.len() + PIECE_BYTES;
        while kept.bytes > KEPT_BYTES
            && kept.pieces.len() > 1
            && let Some((number, lines)) = kept.pieces.pop_front()
        {
            (kept.bytes, kept.dropped) = (kept.bytes - lines.len() - PIECE_BYTES, number);
        }
    }

    pub fn forget(&mut self, program: &str) {
        self.programs.remove(program);
    }

    pub fn newest(&self) -> u64 {
        self.newest
    }

    /// The first piece after number `after` from one of the `wanted` programs, or from any if none is named.
    pub fn next(&self, after: u64, wanted: &[String]) -> Option<Piece<'_>> {
        let programs = self.programs.iter().filter(|(name, _)| wanted.is_empty() || wanted.contains(name));
        let firsts = programs.filter_map(|(program, kept)| {
            let (number, lines) = kept.pieces.get(kept.pieces.partition_point(|(number, _)| *number <= after))?;
            Some(Piece { number: *number, program, lines, dropped: kept.dropped })
        });
        firsts.min_by_key(|piece| piece.number)
    }

    /// At most `count` of a program's last lines after piece number `after`.
    pub fn last_lines(&self, program: &str, after: u64, count: usize) -> Vec<&[u8]> {
        let pieces = self.programs.get(program).into_iter().flat_map(|kept| &kept.pieces);
        let lines = pieces.filter(|(number, _)| *number > after).flat_map(|(_, piece)| lines_of(piece));
        let mut last: Vec<_> = lines.rev().take(count).collect();
        last.reverse();
        last
    }
}

/// Each with its line end.
pub fn lines_of(bytes: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    bytes.split_inclusive(|byte| *byte == b'\n')
}
