//! The headers of the two ELF files that are not a guest's: the monitor's image and the vDSO.

use core::slice;

use linux_raw_sys::elf::{Elf_Ehdr, Elf_Phdr};

/// An ELF file that is linked at address 0, and whose headers are mapped for good.
#[derive(Clone, Copy)]
pub(crate) struct MappedElf {
    base: usize,
}

impl MappedElf {
    /// # Safety
    /// A well-formed file of that kind must start at `base`, and its headers must never change.
    pub unsafe fn at(base: usize) -> Self {
        Self { base }
    }

    /// Where it starts.
    pub fn base(self) -> usize {
        self.base
    }

    pub fn header(self) -> &'static Elf_Ehdr {
        // SAFETY: the header must be mapped, aligned and constant, which the caller of `at` promised.
        unsafe { &*(self.base as *const Elf_Ehdr) }
    }

    /// Its program headers of one kind.
    pub fn segments(self, kind: u32) -> impl Iterator<Item = &'static Elf_Phdr> + Clone {
        let Elf_Ehdr { e_phoff, e_phnum, .. } = *self.header();
        // SAFETY: the program headers must be mapped, aligned and constant, which the caller of `at` promised.
        let all = unsafe { slice::from_raw_parts((self.base + e_phoff) as *const Elf_Phdr, e_phnum.into()) };
        all.iter().filter(move |segment| segment.p_type == kind)
    }
}
