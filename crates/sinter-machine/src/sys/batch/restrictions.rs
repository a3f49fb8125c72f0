//! What a ring may do. Seccomp does not see a ring's requests, so io_uring's own restrictions stand in for it.

use linux_raw_sys::io_uring::io_uring_op::{IORING_OP_CLOSE, IORING_OP_OPENAT2, IORING_OP_POLL_ADD, IORING_OP_READ};
use linux_raw_sys::io_uring::io_uring_register_op::{IORING_REGISTER_ENABLE_RINGS, IORING_REGISTER_RESTRICTIONS};
use linux_raw_sys::io_uring::io_uring_register_restriction_op::{
    IORING_RESTRICTION_REGISTER_OP, IORING_RESTRICTION_SQE_OP,
};
use linux_raw_sys::io_uring::{io_uring_op, io_uring_register_op, io_uring_restriction};

use crate::errno::EBUSY;
use crate::raw::call;
use crate::{HostFd, Result};

const fn restriction(kind: u16, operation: u8) -> io_uring_restriction {
    // SAFETY: zeroes must be valid for every field, and all are integers.
    let mut restriction: io_uring_restriction = unsafe { core::mem::zeroed() };
    (restriction.opcode, restriction.__bindgen_anon_1.sqe_op) = (kind, operation);
    restriction
}

const fn request(operation: io_uring_op) -> io_uring_restriction {
    restriction(IORING_RESTRICTION_SQE_OP as u16, operation as u8)
}

const fn registration(operation: io_uring_register_op) -> io_uring_restriction {
    restriction(IORING_RESTRICTION_REGISTER_OP as u16, operation as u8)
}

/// Linux's `io_uring_task_restriction`.
#[repr(C)]
struct Restrictions {
    flags: u16,
    count: u16,
    reserved: [u32; 3],
    allowed: [io_uring_restriction; COUNT],
}

const COUNT: usize = 6;

/// Any other request, and any with a flag, fails with `EACCES`.
static RESTRICTIONS: Restrictions = Restrictions {
    flags: 0,
    count: COUNT as u16,
    reserved: [0; 3],
    allowed: [
        request(IORING_OP_OPENAT2),
        request(IORING_OP_READ),
        request(IORING_OP_CLOSE),
        request(IORING_OP_POLL_ADD),
        registration(IORING_REGISTER_RESTRICTIONS),
        registration(IORING_REGISTER_ENABLE_RINGS),
    ],
};

/// Restricts every ring that the calling thread, or any that it starts, will make. Linux can do that since 7.0. Before,
/// only [`restrict_and_enable`] does, and docs/host-interface.md says what that leaves open.
pub(crate) fn restrict_future_rings() {
    // SAFETY: the kernel only reads the header, and the restrictions that it counts.
    let _ = unsafe { call!(__NR_io_uring_register, -1isize, IORING_REGISTER_RESTRICTIONS, &raw const RESTRICTIONS, 1) };
}

/// Readies a ring that was made with `IORING_SETUP_R_DISABLED`. A ring for a single issuer becomes the calling thread's.
pub(super) fn restrict_and_enable(ring: &HostFd) -> Result<()> {
    let (ring, allowed) = (ring.number(), RESTRICTIONS.allowed.as_ptr());
    // SAFETY: the kernel only reads the restrictions, of which there are that many.
    match unsafe { call!(__NR_io_uring_register, ring, IORING_REGISTER_RESTRICTIONS, allowed, COUNT) } {
        // It has its thread's restrictions already.
        Ok(_) | Err(EBUSY) => {}
        Err(errno) => return Err(errno),
    }
    // SAFETY: the call takes no pointer.
    unsafe { call!(__NR_io_uring_register, ring, IORING_REGISTER_ENABLE_RINGS, 0, 0) }.map(drop)
}
