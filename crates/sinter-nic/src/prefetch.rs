//! Asking for packet buffers early. Another core has just used them, so each line would be a stall of its own.

use core::arch::asm;

const LINE_BYTES: usize = 64;
/// The headers and a short message. The hardware follows a longer copy by itself.
const HEAD_BYTES: usize = 3 * LINE_BYTES;

fn lines(buffer: *mut [u8]) -> impl Iterator<Item = usize> {
    (buffer.addr()..buffer.addr() + buffer.len().min(HEAD_BYTES)).step_by(LINE_BYTES)
}

/// The start of a buffer is about to be read.
#[inline]
pub fn to_read(buffer: *mut [u8]) {
    // SAFETY: a prefetch changes nothing, and never faults.
    lines(buffer)
        .for_each(|line| unsafe { asm!("prefetcht0 [{}]", in(reg) line, options(nomem, nostack, preserves_flags)) });
}

/// The start of a buffer is about to be written.
#[inline]
pub fn to_write(buffer: *mut [u8]) {
    // SAFETY: as above. A CPU without this instruction passes over it.
    lines(buffer)
        .for_each(|line| unsafe { asm!("prefetchw [{}]", in(reg) line, options(nomem, nostack, preserves_flags)) });
}
