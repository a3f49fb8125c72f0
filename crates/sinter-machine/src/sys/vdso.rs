//! The host's vDSO, which the monitor and the guests all use.

use core::ffi::CStr;
use core::slice;

use linux_raw_sys::auxvec::AT_SYSINFO_EHDR;
use linux_raw_sys::elf::{DT_HASH, DT_STRTAB, DT_SYMTAB, Elf_Dyn, Elf_Sym, PT_DYNAMIC};
use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};

use super::mapped_elf::MappedElf;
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
const ENTER_AT: usize = 29;
const GATE_AT: usize = 38;

/// The vDSO, if the kernel has one.
pub(crate) fn image() -> Option<MappedElf> {
    let base = boot::auxiliary(AT_SYSINFO_EHDR);
    // SAFETY: the address is the kernel's word for where the vDSO is. It is linked at 0 and mapped for good, and
    // `divert_cpu_clocks` leaves its headers alone.
    (base != 0).then(|| unsafe { MappedElf::at(base) })
}

/// Its pages, if there are any.
pub(crate) fn pages() -> core::ops::Range<usize> {
    image().map_or(0..0, |image| {
        let header = image.header();
        let used = header.e_shoff + usize::from(header.e_shnum) * usize::from(header.e_shentsize);
        image.base()..image.base() + used.next_multiple_of(PAGE_SIZE)
    })
}

/// The entries of its symbol table that name `clock_gettime`.
fn clock_symbols() -> Option<impl Iterator<Item = *mut Elf_Sym>> {
    let (base, dynamic) = (image()?.base(), image()?.segments(PT_DYNAMIC).next()?);
    let count = dynamic.p_filesz / size_of::<Elf_Dyn>();
    // SAFETY: the tables must be mapped and well-formed, and the kernel's vDSO is. The three tags hold addresses.
    unsafe {
        let tags = slice::from_raw_parts((base + dynamic.p_offset) as *const Elf_Dyn, count);
        let table = |tag| tags.iter().find(|entry| entry.d_tag == tag).map(|entry| base + entry.d_un.d_ptr);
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
    Some(image()?.base() + unsafe { (*clock_symbols()?.next()?).st_value })
}

/// Makes guests reach the gate for CPU-time clocks, where the vDSO would make a syscall, which traps. The code goes in
/// the room after the vDSO's last byte. It fails once a second worker has started.
pub fn divert_cpu_clocks() -> Result<()> {
    crate::worker::check_alone()?;
    let (image, original) = image().zip(clock_gettime()).ok_or(ENOENT)?;
    let (base, header) = (image.base(), image.header());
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
        call!(__NR_mprotect, base, mapped, PROT_READ | PROT_WRITE | PROT_EXEC)?;
        ((base + start) as *mut [u8; DIVERSION.len()]).write(code);
        clock_symbols().into_iter().flatten().for_each(|symbol| (*symbol).st_value = start);
        call!(__NR_mprotect, base, mapped, PROT_READ | PROT_EXEC).map(drop)
    }
}

/// Where the code of [`divert_cpu_clocks`] is, if anywhere, and a copy of it that makes a plain syscall.
pub fn diversion_without_gate() -> Option<(usize, [u8; DIVERSION.len()])> {
    let (image, address) = image().zip(clock_gettime())?;
    if address < image.base() + image.header().e_shoff {
        return None;
    }
    // SAFETY: only the diversion lies past the section headers, and it is mapped for good.
    let mut code = unsafe { (address as *const [u8; DIVERSION.len()]).read() };
    code[ENTER_AT..][..6].copy_from_slice(&[0x90, 0x90, 0x90, 0x90, 0x0f, 0x05]);
    code[GATE_AT..].fill(0);
    Some((address, code))
}
