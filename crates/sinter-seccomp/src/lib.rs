//! An allow-list of syscalls in, a seccomp filter out. What is not listed fails with `EPERM`.
//!
//! A call that is allowed whatever its arguments is decided by its number alone. Linux notes those numbers when it takes
//! the filter, and does not run it for them (`seccomp_cache_prepare`).
//!
//! Only the low 32 bits of an argument are compared, so list only arguments of which the kernel ignores the rest.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod inherited;
mod switch;
#[cfg(test)]
mod tests;

use alloc::vec::Vec;
use core::mem::offset_of;
use core::ops::RangeInclusive;

use linux_raw_sys::general as nr;
use linux_raw_sys::ptrace::{AUDIT_ARCH_X86_64, seccomp_data, sock_filter};

use self::switch::{DENY, Switch, equal, load};

const NUMBER: u32 = offset_of!(seccomp_data, nr) as u32;
const ARCHITECTURE: u32 = offset_of!(seccomp_data, arch) as u32;
const ADDRESS: u32 = offset_of!(seccomp_data, instruction_pointer) as u32;
const ARGUMENTS: u32 = offset_of!(seccomp_data, args) as u32;

/// For a call that does many things: which argument says what it is to do. Such a call is listed by its operations.
pub const fn selector(call: u32) -> Option<u32> {
    match call {
        nr::__NR_arch_prctl | nr::__NR_bpf | nr::__NR_clone | nr::__NR_prctl => Some(0),
        nr::__NR_fcntl | nr::__NR_ioctl | nr::__NR_io_uring_register | nr::__NR_setns => Some(1),
        nr::__NR_getsockopt | nr::__NR_setsockopt => Some(1),
        _ => None,
    }
}

/// A call that is allowed, or some of its operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct Entry {
    call: u32,
    first: u32,
    last: u32,
}

impl Entry {
    /// A call with any arguments. It must have no [`selector`].
    pub const fn call(call: u32) -> Self {
        assert!(selector(call).is_none(), "this call must be listed by its operations");
        Self { call, first: 0, last: u32::MAX }
    }

    /// One value of a call's [`selector`].
    pub const fn operation(call: u32, value: u32) -> Self {
        Self::operations(call, value, value)
    }

    /// The values from `first` to `last` of a call's [`selector`].
    pub const fn operations(call: u32, first: u32, last: u32) -> Self {
        assert!(selector(call).is_some() && first <= last, "the call has no such operations");
        Self { call, first, last }
    }

    /// The syscall's number.
    pub const fn number(self) -> u32 {
        self.call
    }

    /// The values of its [`selector`], or all values.
    pub const fn values(self) -> RangeInclusive<u32> {
        self.first..=self.last
    }
}

/// A further condition on an operation that is listed by itself.
#[derive(Clone, Copy, Debug)]
pub struct Condition {
    /// The operation.
    pub on: Entry,
    /// Which argument is compared.
    pub argument: u32,
    /// What that may be, ascending.
    pub values: &'static [RangeInclusive<u32>],
}

/// What a filter allows.
#[derive(Debug, Default)]
pub struct AllowList<'a> {
    /// In any order, and with repeats.
    pub entries: Vec<Entry>,
    /// At most one for each operation.
    pub conditions: &'a [Condition],
    /// The address after one `syscall` instruction, and the only call that it may make. With this, Linux runs the filter
    /// for every call.
    pub pinned_site: Option<(u64, u32)>,
}

impl AllowList<'_> {
    /// The filter, or `None` if the list has more gaps than classic BPF can jump over.
    pub fn compile(mut self) -> Option<Vec<sock_filter>> {
        let mut program = alloc::vec![load(ARCHITECTURE), equal(AUDIT_ARCH_X86_64, 1, 0), DENY];
        if let Some((address, call)) = self.pinned_site {
            program.extend([load(ADDRESS), equal(address as u32, 0, 5)]);
            program.extend([load(ADDRESS + 4), equal((address >> 32) as u32, 0, 3)]);
            program.extend([load(NUMBER), equal(call, 1, 0), DENY]);
        }
        self.entries.sort_unstable();
        self.entries.dedup();
        let mut calls = Switch::on(NUMBER);
        for entries in self.entries.chunk_by(|one, other| one.call == other.call) {
            let call = entries[0].call;
            calls.allow(call..=call, selector(call).map(|argument| self.operations(argument, entries)));
        }
        calls.emit(&mut program).map(|()| program)
    }

    fn operations(&self, argument: u32, entries: &[Entry]) -> Switch {
        let mut operations = Switch::on(ARGUMENTS + 8 * argument);
        for entry in entries {
            let condition = self.conditions.iter().find(|condition| condition.on == *entry);
            operations.allow(entry.first..=entry.last, condition.map(Condition::switch));
        }
        operations
    }
}

impl Condition {
    fn switch(&self) -> Switch {
        let mut switch = Switch::on(ARGUMENTS + 8 * self.argument);
        self.values.iter().for_each(|values| switch.allow(values.clone(), None));
        switch
    }
}
