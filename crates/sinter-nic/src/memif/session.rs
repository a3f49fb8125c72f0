//! The memory of one connection: its regions and rings, checked before anything is mapped.

use super::message::{AddRing, Reason};
use crate::area::{Area, PAGE_BYTES};
use alloc::format;
use alloc::vec::Vec;
use rustix::fd::OwnedFd;
use rustix::fs::{self, MemfdFlags, OFlags, SealFlags};
use rustix::io::{Errno, pread, pwrite};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAX_REGIONS: u16 = 16;
pub const MAX_LOG2_SLOTS: u8 = 14;

/// The room for all regions of a connection. Each direction has a window of this size.
pub const WINDOW_BYTES: usize = Area::BYTES / 2 - PAGE_BYTES;

/// The length of the buffers that we make as a client. Two rings of 1,024 then take 3 MiB.
const BUFFER_BYTES: usize = 1536;
const OWN_LOG2_SLOTS: u8 = 10;

const COOKIE: u32 = 0x3e3_1f20;

/// Offsets of a ring's fields.
pub const FLAGS: usize = 4;
pub const HEAD: usize = 6;
pub const TAIL: usize = 64;
pub const DESCRIPTORS: usize = 128;

/// A part of a frame, or an empty buffer.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Descriptor {
    /// 1 if the frame goes on in the next slot.
    pub continues: u16,
    pub region: u16,
    pub length: u32,
    pub offset: u32,
    pub metadata: u32,
}

/// A file that cannot shrink below `bytes`, and its place in a window.
pub struct Region {
    pub file: OwnedFd,
    pub start: usize,
    pub bytes: usize,
}

impl Region {
    /// Accepts a client's file, to lie behind `earlier`, if no access to it can fault.
    pub fn adopt(file: OwnedFd, bytes: u64, earlier: &[Self]) -> Result<Self, Reason> {
        let is_plain = fs::fstatfs(&file).is_ok_and(|found| found.f_type == linux_raw_sys::general::TMPFS_MAGIC.into());
        let seals = fs::fcntl_get_seals(&file).unwrap_or(SealFlags::empty());
        if !is_plain || !seals.contains(SealFlags::SHRINK) {
            return Err("a region must be a memfd of small pages with F_SEAL_SHRINK; turn zero-copy off".into());
        }
        if bytes == 0 || !fs::fstat(&file).is_ok_and(|found| found.st_size as u64 >= bytes) {
            return Err("a region is shorter than announced".into());
        }
        let start = earlier.last().map_or(0, |last| (last.start + last.bytes).next_multiple_of(PAGE_BYTES));
        if bytes as usize > WINDOW_BYTES - start {
            return Err(format!("the regions exceed {} MiB; use smaller rings or buffers", WINDOW_BYTES >> 20));
        }
        Ok(Self { file, start, bytes: bytes as usize })
    }
}

/// A ring that lies wholly in a region.
pub struct Ring {
    /// Its place in a window.
    pub start: usize,
    pub log2_slots: u8,
    /// The eventfd that wakes its receiver.
    pub doorbell: OwnedFd,
    /// Where its buffers are, if we made them.
    own_buffers: Option<usize>,
}

impl Ring {
    /// Accepts a client's ring.
    pub fn adopt(ring: &AddRing, doorbell: OwnedFd, regions: &[Region]) -> Result<Self, Reason> {
        if ring.index != 0 || ring.log2_slots > MAX_LOG2_SLOTS || ring.private_bytes != 0 {
            return Err("only one ring each way, of up to 16384 slots and with no private header, is served".into());
        }
        let offset = ring.offset as usize;
        let region = regions.get(usize::from(ring.region));
        let region =
            region.filter(|region| offset.is_multiple_of(4) && offset + ring_bytes(ring.log2_slots) <= region.bytes);
        let region = region.ok_or("a ring is misaligned or lies outside its region")?;
        let mut cookie = 0_u32;
        if pread(&region.file, cookie.as_mut_bytes(), offset as u64).is_err() || cookie != COOKIE {
            return Err("a ring lacks the memif cookie".into());
        }
        let anonymous = linux_raw_sys::general::ANON_INODE_FS_MAGIC.into();
        if !fs::fstatfs(&doorbell).is_ok_and(|found| found.f_type == anonymous)
            || fs::fcntl_setfl(&doorbell, OFlags::NONBLOCK).is_err()
        {
            return Err("a ring's interrupt is not an eventfd".into());
        }
        Ok(Self { start: region.start + offset, log2_slots: ring.log2_slots, doorbell, own_buffers: None })
    }

    pub fn slots(&self) -> u16 {
        1 << self.log2_slots
    }

    /// The place of an index in the ring.
    pub fn slot(&self, index: u16) -> usize {
        (index & (self.slots() - 1)).into()
    }

    /// The empty buffer for an index, if the ring is ours. A client never takes a buffer's place from the ring.
    pub fn own_buffer(&self, index: u16) -> Option<Descriptor> {
        let offset = (self.own_buffers? + self.slot(index) * BUFFER_BYTES) as u32;
        Some(Descriptor { continues: 0, region: 0, length: BUFFER_BYTES as u32, offset, metadata: 0 })
    }
}

fn ring_bytes(log2_slots: u8) -> usize {
    DESCRIPTORS + (size_of::<Descriptor>() << log2_slots)
}

/// All that the two directions need to exchange frames with one peer.
pub struct Session {
    pub regions: Vec<Region>,
    pub inward: Ring,
    pub outward: Ring,
}

impl Session {
    /// Makes a client's memory. Each connection gets its own, so an earlier server sees nothing of it.
    pub fn create(max_log2_slots: u8) -> Result<Self, Errno> {
        let log2_slots = max_log2_slots.min(OWN_LOG2_SLOTS);
        let ring_bytes = ring_bytes(log2_slots).next_multiple_of(PAGE_BYTES);
        let half = (ring_bytes + (BUFFER_BYTES << log2_slots)).next_multiple_of(PAGE_BYTES);
        let file = fs::memfd_create(c"sinter-memif", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, 2 * half as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let ring = |start: usize| -> Result<Ring, Errno> {
            use rustix::event::{EventfdFlags, eventfd};
            pwrite(&file, COOKIE.as_bytes(), start as u64)?;
            let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            Ok(Ring { start, log2_slots, doorbell, own_buffers: Some(start + ring_bytes) })
        };
        let (outward, inward) = (ring(0)?, ring(half)?);
        Ok(Self { regions: alloc::vec![Region { file, start: 0, bytes: 2 * half }], inward, outward })
    }

    /// Offers a client's empty buffers. This waits for the handshake's end, where DPDK's server zeroes the indices.
    pub fn offer_buffers(&self) -> Result<(), Errno> {
        let (ring, file) = (&self.inward, &self.regions[0].file);
        let buffers: Vec<_> = (0..ring.slots()).filter_map(|index| ring.own_buffer(index)).collect();
        pwrite(file, buffers.as_bytes(), (ring.start + DESCRIPTORS) as u64)?;
        pwrite(file, ring.slots().as_bytes(), (ring.start + HEAD) as u64).map(drop)
    }

    pub fn is_client(&self) -> bool {
        self.inward.own_buffers.is_some()
    }
}
