//! Fallible access to the running guest's memory.
//!
//! An address inside the monitor's window is refused here. One in a neighbour faults, because a worker holds only the
//! running guest's key, and a fault in these routines comes back as `EFAULT`.

use alloc::vec::Vec;
use core::arch::global_asm;

use crate::errno::{EFAULT, Result};
use crate::{checkpoint, window};

// A fault between the first and the last label resumes at the last, which returns -1. `sinter_copy` reads all of a
// short source before it writes, and takes 64 bytes a round up to where `rep movsb` is faster.
global_asm!(
    ".globl sinter_copy, sinter_load_u32, sinter_exchange_u32, sinter_access_failed",
    ".p2align 5",
    "sinter_copy:",
    "cmp rdx, 16",
    "jae 4f",
    "cmp edx, 4",
    "jae 2f",
    "test edx, edx",
    "jz 9f",
    "movzx eax, byte ptr [rsi]",
    "movzx ecx, byte ptr [rsi + rdx - 1]",
    "mov r8d, edx",
    "shr r8d, 1",
    "movzx esi, byte ptr [rsi + r8]",
    "mov [rdi], al",
    "mov [rdi + r8], sil",
    "mov [rdi + rdx - 1], cl",
    "9: xor eax, eax",
    "ret",
    "2: cmp edx, 8",
    "jae 3f",
    "mov eax, [rsi]",
    "mov ecx, [rsi + rdx - 4]",
    "mov [rdi], eax",
    "mov [rdi + rdx - 4], ecx",
    "xor eax, eax",
    "ret",
    "3: mov rax, [rsi]",
    "mov rcx, [rsi + rdx - 8]",
    "mov [rdi], rax",
    "mov [rdi + rdx - 8], rcx",
    "xor eax, eax",
    "ret",
    "4: cmp rdx, 512",
    "ja 8f",
    "5: cmp edx, 64",
    "jbe 6f",
    ".irp n, 0, 1, 2, 3",
    "movups xmm\\n, [rsi + 16 * \\n]",
    ".endr",
    ".irp n, 0, 1, 2, 3",
    "movups [rdi + 16 * \\n], xmm\\n",
    ".endr",
    "add rsi, 64",
    "add rdi, 64",
    "sub edx, 64",
    "jmp 5b",
    "6: cmp edx, 16",
    "jbe 7f",
    "movups xmm0, [rsi]",
    "movups [rdi], xmm0",
    "add rsi, 16",
    "add rdi, 16",
    "sub edx, 16",
    "jmp 6b",
    "7: movups xmm0, [rsi + rdx - 16]",
    "movups [rdi + rdx - 16], xmm0",
    "xor eax, eax",
    "ret",
    // A long copy may fault many pages in, which is when the OOM killer comes. It then fails as after a fault.
    "8: or rax, -1",
    checkpoint::enter!(),
    "call 81f",
    checkpoint::leave!(),
    "ret",
    "81: mov rcx, rdx",
    "rep movsb",
    "xor eax, eax",
    "ret",
    "sinter_load_u32:",
    "mov eax, [rdi]",
    "ret",
    "sinter_exchange_u32:",
    "mov eax, esi",
    "lock cmpxchg [rdi], edx",
    "mov eax, eax",
    "ret",
    "sinter_access_failed:",
    "mov rax, -1",
    "ret",
    checkpoint = const checkpoint::OFFSET,
);

unsafe extern "sysv64" {
    fn sinter_copy(to: usize, from: usize, length: usize) -> i64;
    fn sinter_load_u32(address: usize) -> i64;
    fn sinter_exchange_u32(address: usize, expected: u32, new: u32) -> i64;
}

/// A range of guest memory, laid out as an `iovec`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[repr(C)]
pub struct Span {
    /// Where it starts.
    pub address: usize,
    /// How many bytes it has.
    pub length: usize,
}

#[inline]
fn outcome(result: i64) -> Result<u32> {
    if result < 0 { Err(EFAULT) } else { Ok(result as u32) }
}

/// Copies bytes that others may change meanwhile. A fault gives `EFAULT`.
///
/// # Safety
/// The destination must hold no Rust value that anyone else can reach.
#[inline]
pub(crate) unsafe fn copy(to: usize, from: usize, length: usize) -> Result<()> {
    // SAFETY: the caller vouches for the destination, and a fault on either side is caught.
    outcome(unsafe { sinter_copy(to, from, length) }).map(drop)
}

/// Fills `into` from the guest's memory.
#[inline]
pub fn read(address: usize, into: &mut [u8]) -> Result<()> {
    window::check(address, into.len())?;
    // SAFETY: the destination is an exclusive slice. The source is not Rust's, and a fault on it is caught.
    outcome(unsafe { sinter_copy(into.as_mut_ptr() as usize, address, into.len()) }).map(drop)
}

/// Appends `length` bytes of the guest's memory to a vector, without zeroing the room first.
#[inline]
pub fn append(address: usize, length: usize, to: &mut Vec<u8>) -> Result<()> {
    window::check(address, length)?;
    crate::heap::reserve(to, length)?;
    // SAFETY: the destination is reserved room, and is counted only once it is written. The source is as in `read`.
    unsafe {
        outcome(sinter_copy(to.as_mut_ptr().add(to.len()) as usize, address, length))?;
        to.set_len(to.len() + length);
    }
    Ok(())
}

/// Copies `bytes` into the guest's memory.
#[inline]
pub fn write(address: usize, bytes: &[u8]) -> Result<()> {
    window::check(address, bytes.len())?;
    // SAFETY: the source is a slice. The destination is not Rust's, and a fault on it is caught.
    outcome(unsafe { sinter_copy(address, bytes.as_ptr() as usize, bytes.len()) }).map(drop)
}

/// Reads a word in one access.
#[inline]
pub fn load_u32(address: usize) -> Result<u32> {
    window::check(address, 4)?;
    // SAFETY: the word is not Rust's, and a fault on it is caught.
    outcome(unsafe { sinter_load_u32(address) })
}

/// Atomically replaces a word if it holds `expected`. Returns what it held.
pub fn compare_exchange_u32(address: usize, expected: u32, new: u32) -> Result<u32> {
    window::check(address, 4)?;
    // SAFETY: the word is not Rust's, and a fault on it is caught.
    outcome(unsafe { sinter_exchange_u32(address, expected, new) })
}
