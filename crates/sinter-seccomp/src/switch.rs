//! A binary search on one word of `seccomp_data`, in classic BPF.
//!
//! It takes one instruction for each edge of a run of values, and one for a value that differs from those on both sides.
//! Linux compiles the filters whenever a pod starts, so their length counts.

use alloc::vec::Vec;
use core::ops::RangeInclusive;

use linux_raw_sys::errno::EPERM;
use linux_raw_sys::ptrace::{
    BPF_ABS, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO,
    sock_filter,
};

pub const DENY: sock_filter = instruction(BPF_RET, SECCOMP_RET_ERRNO | EPERM, 0, 0);
const ALLOW: sock_filter = instruction(BPF_RET, SECCOMP_RET_ALLOW, 0, 0);

/// A search ends at one of the instructions after it: these two verdicts, and then a jump to each inner switch.
const DENIED: usize = 0;
const ALLOWED: usize = 1;
const FIRST_INNER: usize = 2;

/// The most single values that are compared one after another.
const MOST_EXCEPTIONS: usize = 8;

/// A jump skips `if_true` or `if_false` instructions.
const fn instruction(code: u32, operand: u32, if_true: u8, if_false: u8) -> sock_filter {
    sock_filter { code: code as u16, jt: if_true, jf: if_false, k: operand }
}

pub const fn load(offset: u32) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0)
}

pub const fn equal(value: u32, if_true: u8, if_false: u8) -> sock_filter {
    instruction(BPF_JMP | BPF_JEQ, value, if_true, if_false)
}

#[derive(PartialEq)]
pub struct Switch {
    offset: u32,
    /// Ascending: from this value on, the search has that end. Values before the first are denied.
    edges: Vec<(u32, usize)>,
    /// The first value that is not decided yet.
    next: u64,
    inner: Vec<Self>,
}

impl Switch {
    /// One that allows nothing yet.
    pub fn on(offset: u32) -> Self {
        Self { offset, edges: Vec::new(), next: 0, inner: Vec::new() }
    }

    /// Allows `values`, or leaves them to `inner`. Ranges must come in the order of their starts, and where two overlap
    /// the earlier one holds.
    pub fn allow(&mut self, values: RangeInclusive<u32>, inner: Option<Self>) {
        let (first, last) = (self.next.max(u64::from(*values.start())), *values.end());
        if first > u64::from(last) {
            return;
        }
        let end = inner.map_or(ALLOWED, |inner| {
            let known = self.inner.iter().position(|other| *other == inner);
            self.inner.extend(known.is_none().then_some(inner));
            FIRST_INNER + known.unwrap_or(self.inner.len() - 1)
        });
        self.edges.pop_if(|&mut (start, _)| u64::from(start) == first);
        if self.edges.last().is_none_or(|&(_, before)| before != end) {
            self.edges.push((first as u32, end));
        }
        self.edges.extend(last.checked_add(1).map(|after| (after, DENIED)));
        self.next = u64::from(last) + 1;
    }

    fn runs(&self) -> Vec<Run> {
        let (mut runs, mut edges) = (Vec::new(), self.edges.iter().copied().peekable());
        let mut run = Run { start: 0, end: DENIED, exceptions: Vec::new() };
        while let Some((start, end)) = edges.next() {
            let has_room = run.exceptions.len() < MOST_EXCEPTIONS;
            if edges.next_if(|&next| has_room && next == (start.wrapping_add(1), run.end)).is_some() {
                run.exceptions.push((start, end));
            } else {
                runs.push(core::mem::replace(&mut run, Run { start, end, exceptions: Vec::new() }));
            }
        }
        runs.push(run);
        runs
    }

    /// Appends its code, which returns on every path. `None` if a jump is too long.
    pub fn emit(&self, program: &mut Vec<sock_filter>) -> Option<()> {
        program.push(load(self.offset));
        let runs = self.runs();
        let ends = program.len() + length(&runs);
        search(&runs, ends, program)?;
        program.extend([DENY, ALLOW]);
        program.extend(self.inner.iter().map(|_| instruction(BPF_JMP | BPF_JA, 0, 0, 0)));
        for (jump, inner) in (ends + FIRST_INNER..).zip(&self.inner) {
            program[jump].k = (program.len() - jump - 1) as u32;
            inner.emit(program)?;
        }
        Some(())
    }
}

/// Values from `start` until the next run's, for which the search has one end, but for some single ones.
struct Run {
    start: u32,
    end: usize,
    exceptions: Vec<(u32, usize)>,
}

/// How many instructions [`search`] emits.
fn length(runs: &[Run]) -> usize {
    runs.iter().map(|run| 1 + run.exceptions.len()).sum::<usize>() - 1
}

/// Appends the code that tells `runs` apart. `ends` is the index of the first end.
fn search(runs: &[Run], ends: usize, program: &mut Vec<sock_filter>) -> Option<()> {
    let to_end = |end: usize, from: usize| u8::try_from(ends + end - from - 1).ok();
    if let [run] = runs {
        for (left, &(value, end)) in (0..run.exceptions.len()).rev().zip(&run.exceptions) {
            let otherwise = if left == 0 { to_end(run.end, program.len())? } else { 0 };
            program.push(equal(value, to_end(end, program.len())?, otherwise));
        }
        return Some(());
    }
    let (below, above) = runs.split_at(runs.len() / 2);
    let to_half = |half: &[Run], skipped: usize| match length(half) {
        0 => to_end(half[0].end, program.len()),
        _ => skipped.try_into().ok(),
    };
    let branch = instruction(BPF_JMP | BPF_JGE, above[0].start, to_half(above, length(below))?, to_half(below, 0)?);
    program.push(branch);
    search(below, ends, program)?;
    search(above, ends, program)
}
