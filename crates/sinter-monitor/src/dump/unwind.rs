//! Backtraces, from the unwinding tables that programs and libraries keep in memory.

use alloc::vec::Vec;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, LittleEndian, Register, RegisterRule, UnwindContext,
    UnwindContextStorage, UnwindSection, UnwindTableRow, X86_64,
};
use linux_raw_sys::elf_uapi::{PT_GNU_EH_FRAME, PT_LOAD};
use sinter_machine::context::Registers;

use super::Area;
use crate::abi::Address;
use crate::memory::page_down;

/// The most of a table that is copied.
const TABLE_BYTES: usize = 32 << 20;

/// Room for the rules of the general registers, which fits on a fiber's stack.
struct Room;

impl UnwindContextStorage<usize> for Room {
    type Rules = [(Register, RegisterRule<usize>); 32];
    type Stack = [UnwindTableRow<usize, Self>; 4];
}

/// The tables of one ELF file.
struct Tables {
    /// Where its first page is.
    start: usize,
    bases: BaseAddresses,
    index: Vec<u8>,
    frames: Vec<u8>,
}

fn read(address: usize, length: usize) -> Option<Vec<u8>> {
    sinter_machine::heap::check_room(length.min(TABLE_BYTES)).ok()?;
    Address(address).read_bytes(length.min(TABLE_BYTES)).ok()
}

impl Tables {
    fn at(start: usize) -> Option<Self> {
        let header: [usize; 8] = Address(start).read().ok()?;
        let (table, count) = (Address(start).plus(header[4]), header[7] & 0xffff);
        // Each is a kind and flags, an offset, two addresses, two sizes and an alignment.
        let segments = || (0..count).map_while(|index| table.plus(index * 56).read::<[usize; 7]>().ok());
        let of_kind = |kind| segments().filter(move |segment| segment[0] as u32 == kind);
        let bias = start.wrapping_sub(page_down(of_kind(PT_LOAD).next()?[2]));
        let [_, _, index_at, _, _, length, _] = of_kind(PT_GNU_EH_FRAME).next()?;
        let index_at = index_at.wrapping_add(bias);
        let (index, bases) = (read(index_at, length)?, BaseAddresses::default().set_eh_frame_hdr(index_at as u64));
        let frames_at = EhFrameHdr::new(&index, LittleEndian).parse(&bases, 8).ok()?.eh_frame_ptr().direct().ok()?;
        let rest = |[_, _, address, _, length, ..]: [usize; 7]| {
            length.checked_sub((frames_at as usize).wrapping_sub(bias).checked_sub(address)?)
        };
        let frames = read(frames_at as usize, of_kind(PT_LOAD).filter_map(rest).last()?)?;
        Some(Self { start, bases: bases.set_eh_frame(frames_at), index, frames })
    }

    /// The registers of the caller of the code at `address`, by their DWARF numbers.
    fn unwind(&self, address: u64, registers: &[u64; 17]) -> Option<[u64; 17]> {
        let (index, frames) = (EhFrameHdr::new(&self.index, LittleEndian), EhFrame::new(&self.frames, LittleEndian));
        let (index, mut context) = (index.parse(&self.bases, 8).ok()?, UnwindContext::<usize, Room>::new_in());
        let row = index.table()?.unwind_info_for_address(
            &frames,
            &self.bases,
            &mut context,
            address,
            EhFrame::cie_from_offset,
        );
        let row = row.ok()?;
        let CfaRule::RegisterAndOffset { register, offset } = *row.cfa() else { return None };
        let frame = registers.get(usize::from(register.0))?.wrapping_add_signed(offset);
        let mut callers = *registers;
        (callers[usize::from(X86_64::RSP.0)], callers[usize::from(X86_64::RA.0)]) = (frame, 0);
        for (register, rule) in row.registers() {
            if let (Some(value), RegisterRule::Offset(offset)) = (callers.get_mut(usize::from(register.0)), rule) {
                *value = Address(frame.wrapping_add_signed(*offset) as usize).read().ok()?;
            }
        }
        Some(callers)
    }
}

/// The return addresses of the running guest, innermost first, as far as its code has tables.
pub fn callers(areas: &[Area], registers: &Registers) -> impl Iterator<Item = usize> {
    let Registers { r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, .. } =
        *registers;
    let mut registers = [rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, rip];
    let (mut address, mut tables) = (rip as usize, None::<Tables>);
    core::iter::from_fn(move || {
        let below = &areas[..=areas.iter().position(|area| area.range.contains(&address))?];
        let start =
            below.iter().rfind(|area| area.offset == 0 && area.name == below[below.len() - 1].name)?.range.start;
        tables = tables.take().filter(|tables| tables.start == start).or_else(|| Tables::at(start));
        registers = tables.as_ref()?.unwind(address as u64, &registers)?;
        let next = registers[usize::from(X86_64::RA.0)] as usize;
        // A call may be the last instruction of its function.
        address = next.checked_sub(1)?;
        Some(next)
    })
}
