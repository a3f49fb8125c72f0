//! The few commands of bpf(2) that steering needs.

use crate::sys::{self, address_of};
use core::marker::PhantomData;
use rustix::fd::{AsRawFd, FromRawFd, OwnedFd};
use rustix::io::{Errno, Result};
use zerocopy::{Immutable, IntoBytes};

pub const MAP_CREATE: usize = 0;
pub const MAP_UPDATE_ELEM: usize = 2;
pub const MAP_DELETE_ELEM: usize = 3;
pub const PROG_LOAD: usize = 5;
pub const LINK_CREATE: usize = 28;
const ATTACH_XDP: u32 = 37;
const ATTACH_TCX_INGRESS: u32 = 46;
const NO_PREALLOC: u32 = 1;

/// Runs a command.
///
/// # Safety
/// The addresses in `attributes` must be valid for what the command does with them.
unsafe fn command<T: IntoBytes + Immutable>(command: usize, attributes: &T) -> Result<usize> {
    // SAFETY: `attributes` is readable for the length given, and the caller answers for addresses in it.
    unsafe { sys::syscall(linux_raw_sys::general::__NR_bpf, [command, address_of(attributes), size_of::<T>(), 0, 0]) }
}

/// Runs a command that makes an object.
///
/// # Safety
/// As for [`command`], and the command must return a new descriptor.
unsafe fn create<T: IntoBytes + Immutable>(kind: usize, attributes: &T) -> Result<OwnedFd> {
    // SAFETY: the caller answers for the addresses, and for the result being a descriptor that nobody owns.
    unsafe { command(kind, attributes).map(|fd| OwnedFd::from_raw_fd(fd as i32)) }
}

/// A map from `K` to 32-bit values.
pub struct Map<K> {
    fd: OwnedFd,
    key: PhantomData<K>,
}

impl<K: IntoBytes + Immutable> Map<K> {
    /// A hash table that allocates its entries as they come.
    pub fn hash(entries: u32) -> Result<Self> {
        const TYPE_HASH: u32 = 1;
        Self::new(TYPE_HASH, entries, NO_PREALLOC)
    }

    /// A trie that finds the longest prefix. A key starts with the length of its prefix, in 32 bits.
    pub fn prefixes(entries: u32) -> Result<Self> {
        const TYPE_LPM_TRIE: u32 = 11;
        Self::new(TYPE_LPM_TRIE, entries, NO_PREALLOC)
    }

    /// An array of AF_XDP sockets.
    pub fn sockets(entries: u32) -> Result<Self> {
        const TYPE_XSKMAP: u32 = 17;
        Self::new(TYPE_XSKMAP, entries, 0)
    }

    fn new(kind: u32, entries: u32, flags: u32) -> Result<Self> {
        // SAFETY: the attributes hold no address, and the command returns a descriptor.
        let fd = unsafe { create(MAP_CREATE, &[kind, size_of::<K>() as u32, 4, entries, flags]) }?;
        Ok(Self { fd, key: PhantomData })
    }

    pub fn number(&self) -> i32 {
        self.fd.as_raw_fd()
    }

    pub fn insert(&self, key: &K, value: u32) -> Result<()> {
        // SAFETY: the kernel reads a key and a value of the sizes that the map was made with.
        unsafe { command(MAP_UPDATE_ELEM, &[self.number() as usize, address_of(key), address_of(&value)]) }.map(drop)
    }

    pub fn remove(&self, key: &K) -> Result<()> {
        // SAFETY: the kernel reads a key of the size that the map was made with.
        unsafe { command(MAP_DELETE_ELEM, &[self.number() as usize, address_of(key)]) }.map(drop)
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Load {
    kind: u32,
    count: u32,
    instructions: usize,
    licence: usize,
    log_and_version: [u32; 5],
    flags: u32,
    name: [u8; 16],
    offload_index: u32,
    attach_type: u32,
}

/// Loads an XDP program that copes with frames in several buffers.
pub fn load_xdp(instructions: &[impl IntoBytes + Immutable]) -> Result<OwnedFd> {
    const TYPE_XDP: u32 = 6;
    const HAS_FRAGS: u32 = 1 << 5;
    match load(instructions, TYPE_XDP, ATTACH_XDP, HAS_FRAGS) {
        // Before Linux 5.18 the flag is unknown, and no driver gives a program such frames.
        Err(Errno::INVAL) => load(instructions, TYPE_XDP, ATTACH_XDP, 0),
        other => other,
    }
}

/// Loads a program for [`Hook::TrafficControl`].
pub fn load_classifier(instructions: &[impl IntoBytes + Immutable]) -> Result<OwnedFd> {
    const TYPE_SCHED_CLS: u32 = 3;
    load(instructions, TYPE_SCHED_CLS, 0, 0)
}

fn load(instructions: &[impl IntoBytes + Immutable], kind: u32, attach_type: u32, flags: u32) -> Result<OwnedFd> {
    let attributes = Load {
        kind,
        count: (size_of_val(instructions) / 8) as u32,
        instructions: address_of(instructions),
        licence: address_of(c"MIT OR Apache-2.0"),
        log_and_version: [0; 5],
        flags,
        name: *b"sinter\0\0\0\0\0\0\0\0\0\0",
        offload_index: 0,
        attach_type,
    };
    // SAFETY: the kernel reads `count` instructions and a terminated string, and the command returns a descriptor.
    unsafe { create(PROG_LOAD, &attributes) }
}

/// Where a program runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Hook {
    Driver,
    Generic,
    /// tcx, from Linux 6.6. Unlike the two of XDP it takes several programs.
    TrafficControl,
}

/// Attaches a program to an interface for as long as the returned descriptor is open.
pub fn attach(program: &OwnedFd, index: u32, hook: Hook) -> Result<OwnedFd> {
    const XDP_SKB_MODE: u32 = 2;
    const XDP_DRV_MODE: u32 = 4;
    let (kind, flags) = match hook {
        Hook::Driver => (ATTACH_XDP, XDP_DRV_MODE),
        Hook::Generic => (ATTACH_XDP, XDP_SKB_MODE),
        Hook::TrafficControl => (ATTACH_TCX_INGRESS, 0),
    };
    // SAFETY: the attributes hold no address, and the command returns a descriptor.
    unsafe { create(LINK_CREATE, &[program.as_raw_fd() as u32, index, kind, flags]) }
}
