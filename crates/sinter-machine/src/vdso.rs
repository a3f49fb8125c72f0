//! The host's vDSO, which the monitor and the guests all use.

use core::ffi::CStr;
use core::slice;

use linux_raw_sys::auxvec::AT_SYSINFO_EHDR;
use linux_raw_sys::elf::{Elf_Ehdr, Elf_Phdr, Elf_Sym, PT_DYNAMIC};
use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};

use crate::errno::{ENOENT, ENOSPC, Result};
use crate::raw::call;
use crate::{PAGE_SIZE, boot, gate};

/// A `clock_gettime` that takes CPU-time clocks to the gate, and all others to the vDSO's own.
#[rustfmt::skip]
const DIVERSION: [u8; 46] = [
    0x8d, 0x47, 0xfe,             // lea eax, [rdi - 2]
    0x83, 0xf8, 0x02,             // cmp eax, 2
    0x72, 0x09,                   // jb 1f
    0x85, 0xff,                   // test edi, edi
    0x78, 0x05,                   // js 1f
    0xe9, 0, 0, 0, 0,             // jmp ORIGINAL
    0xb8, 228, 0, 0, 0,           // 1: mov eax, __NR_clock_gettime
    0x48, 0x8d, 0x0d, 6, 0, 0, 0, // lea rcx, [rip + 2f]
    0xff, 0x25, 3, 0, 0, 0,       // jmp [rip + 3f]
    0xc3, 0xcc, 0xcc,             // 2: ret
    0, 0, 0, 0, 0, 0, 0, 0,       // 3: GATE
];
const ORIGINAL_AT: usize = 13;
const GATE_AT: usize = 38;

fn header() -> Option<(usize, &'static Elf_Ehdr)> {
    let base = boot::auxiliary(AT_SYSINFO_EHDR);
    // SAFETY: the address is the kernel's word for where the vDSO is, if it has one. It is mapped for good.
    unsafe { (base as *const Elf_Ehdr).as_ref() }.map(|header| (base, header))
}

/// The entries of its symbol table that name `clock_gettime`.
fn clock_symbols() -> Option<impl Iterator<Item = *mut Elf_Sym>> {
    const DT_HASH: usize = 4;
    const DT_STRTAB: usize = 5;
    const DT_SYMTAB: usize = 6;
    let (base, header) = header()?;
    // SAFETY: the vDSO is a well-formed ELF image, linked at address 0 and mapped whole.
    unsafe {
        let segments = slice::from_raw_parts((base + header.e_phoff) as *const Elf_Phdr, header.e_phnum.into());
        let dynamic = segments.iter().find(|segment| segment.p_type == PT_DYNAMIC)?;
        let tags = slice::from_raw_parts((base + dynamic.p_offset) as *const [usize; 2], dynamic.p_filesz / 16);
        let table = |tag| tags.iter().find(|entry| entry[0] == tag).map(|entry| base + entry[1]);
        let (hash, names, symbols) = (table(DT_HASH)?, table(DT_STRTAB)?, table(DT_SYMTAB)? as *mut Elf_Sym);
        let all = (0..*(hash as *const u32).add(1) as usize).map(move |index| symbols.add(index));
        Some(all.filter(move |&symbol| {
            let name = CStr::from_ptr((names + (*symbol).st_name as usize) as *const _);
            [c"__vdso_clock_gettime", c"clock_gettime"].contains(&name)
        }))
    }
}

/// The address that its symbol table gives for `clock_gettime`.
pub(crate) fn clock_gettime() -> Option<usize> {
    // SAFETY: the entry is in the vDSO.
    Some(header()?.0 + unsafe { (*clock_symbols()?.next()?).st_value })
}

/// Makes guests reach the gate for CPU-time clocks, where the vDSO would make a syscall, which traps. The code goes in
/// the room after the vDSO's last byte. Call this once, before a guest or a second worker starts.
pub fn divert_cpu_clocks() -> Result<()> {
    let ((base, header), original) = header().zip(clock_gettime()).ok_or(ENOENT)?;
    let used = header.e_shoff + usize::from(header.e_shnum) * usize::from(header.e_shentsize);
    let (start, mapped) = (used.next_multiple_of(16), used.next_multiple_of(PAGE_SIZE));
    if start + DIVERSION.len() > mapped {
        return Err(ENOSPC);
    }
    let mut code = DIVERSION;
    let distance = original.wrapping_sub(base + start + ORIGINAL_AT + 4) as u32;
    code[ORIGINAL_AT..][..4].copy_from_slice(&distance.to_le_bytes());
    code[GATE_AT..].copy_from_slice(&gate::address().to_le_bytes());
    // SAFETY: the mapping is private, and no other thread runs it. The room is unused, and the monitor has read the
    // symbol already. The kernel refuses a length that is not the whole vDSO's.
    unsafe {
        call!(__NR_pkey_mprotect, base, mapped, PROT_READ | PROT_WRITE | PROT_EXEC, -1isize)?;
        ((base + start) as *mut [u8; DIVERSION.len()]).write(code);
        clock_symbols().into_iter().flatten().for_each(|symbol| (*symbol).st_value = start);
        call!(__NR_pkey_mprotect, base, mapped, PROT_READ | PROT_EXEC, -1isize).map(drop)
    }
}
