//! A program's arguments and environment, and its first stack.

use alloc::ffi::CString;
use alloc::vec::Vec;
use core::ffi::CStr;

use linux_raw_sys::auxvec::{
    AT_BASE, AT_CLKTCK, AT_EGID, AT_ENTRY, AT_EUID, AT_EXECFN, AT_FLAGS, AT_GID, AT_HWCAP, AT_HWCAP2, AT_MINSIGSTKSZ,
    AT_NULL, AT_PAGESZ, AT_PHDR, AT_PHENT, AT_PHNUM, AT_PLATFORM, AT_RANDOM, AT_SECURE, AT_SYSINFO_EHDR, AT_UID,
};
use sinter_machine::boot;
use zerocopy::IntoBytes;

use super::Image;
use crate::abi::errno::E2BIG;
use crate::abi::{Address, Result};
use crate::identity::Credentials;

/// Linux's `MAX_ARG_STRLEN`, and the least that it allows for all strings together.
const MAX_STRING_BYTES: usize = 128 << 10;
const MAX_TOTAL_BYTES: usize = 6 << 20;
const POINTER_BYTES: usize = 8;
const PLATFORM: &[u8] = b"x86_64\0";

/// Strings, each with its NUL, one after the other.
#[derive(Default)]
pub struct Strings {
    bytes: Vec<u8>,
    count: usize,
}

impl Strings {
    /// Copies the strings of a guest's array, which may be null.
    pub fn read(array: Address) -> Result<Self> {
        let mut strings = Self::default();
        while let Some(string) = array.non_null().map(|array| array.plus(strings.count * POINTER_BYTES).read()) {
            let Some(string) = Address::non_null(string?) else { break };
            if !string.append_string(MAX_STRING_BYTES, &mut strings.bytes)? || strings.size() > MAX_TOTAL_BYTES {
                return Err(E2BIG);
            }
            strings.push(b"");
        }
        Ok(strings)
    }

    /// Adds a string, up to its first NUL.
    fn push(&mut self, string: &[u8]) {
        self.bytes.extend(string.iter().take_while(|&&byte| byte != 0).chain(&[0]));
        self.count += 1;
    }

    fn size(&self) -> usize {
        self.bytes.len() + self.count * POINTER_BYTES
    }

    /// The strings' addresses if the first is at `start`, and a null.
    fn pointers(&self, start: usize) -> impl Iterator<Item = u64> {
        let strings = self.bytes.split_inclusive(|&byte| byte == 0);
        strings.scan(start, |next, string| Some(core::mem::replace(next, *next + string.len()) as u64)).chain([0])
    }
}

impl<S: AsRef<[u8]>> FromIterator<S> for Strings {
    fn from_iter<I: IntoIterator<Item = S>>(strings: I) -> Self {
        let mut all = Self::default();
        strings.into_iter().for_each(|string| all.push(string.as_ref()));
        all
    }
}

/// What exec passes to a program.
pub struct Arguments {
    pub(super) file_name: CString,
    arguments: Strings,
    environment: Strings,
    limit: usize,
}

/// What the auxiliary vector tells besides the host's facts.
pub(super) struct Facts<'a> {
    /// The address and the number of the program's headers.
    pub(super) headers: (usize, usize),
    pub(super) linker_bias: usize,
    pub(super) own_entry: usize,
    pub(super) noise: [usize; 2],
    pub(super) credentials: &'a Credentials,
    pub(super) is_secure: bool,
    pub(super) may_set_gs: bool,
}

impl Arguments {
    /// Fails if they take more than a quarter of the stack.
    pub fn new(file_name: CString, mut arguments: Strings, environment: Strings, stack_limit: u64) -> Result<Self> {
        if arguments.count == 0 {
            arguments.push(b"");
        }
        let limit = ((stack_limit / 4) as usize).clamp(MAX_STRING_BYTES, MAX_TOTAL_BYTES);
        let this = Self { file_name, arguments, environment, limit };
        this.check_size().map(|()| this)
    }

    /// The file's name, the arguments and the environment, with a NUL after each string.
    pub fn texts(&self) -> [&[u8]; 3] {
        [self.file_name.as_bytes_with_nul(), &self.arguments.bytes, &self.environment.bytes]
    }

    pub(super) fn bytes(&self) -> usize {
        self.file_name.as_bytes_with_nul().len() + self.arguments.size() + self.environment.size()
    }

    fn check_size(&self) -> Result<()> {
        if self.bytes() <= self.limit { Ok(()) } else { Err(E2BIG) }
    }

    /// Puts an interpreter, its argument and the script in the place of the first argument.
    pub(super) fn run_by(&mut self, interpreter: &CStr, argument: Option<&CStr>, script: &CStr) -> Result<()> {
        let first = [Some(interpreter), argument, Some(script)].into_iter().flatten().map(CStr::to_bytes);
        self.arguments = first.chain(self.arguments.bytes.split_inclusive(|&byte| byte == 0).skip(1)).collect();
        self.check_size()
    }

    /// Writes the stack, laid out as Linux does, and completes `image` with where things are.
    pub(super) fn write(&self, mut image: Image, facts: &Facts) -> Result<Image> {
        let file_name = self.file_name.as_bytes_with_nul();
        let file_name_at = image.stack_top - POINTER_BYTES - file_name.len();
        image.environment = file_name_at - self.environment.bytes.len()..file_name_at;
        image.arguments = image.environment.start - self.arguments.bytes.len()..image.environment.start;
        let platform_at = image.arguments.start - PLATFORM.len();
        let noise_at = platform_at - size_of_val(&facts.noise);
        image.auxiliary = auxiliary_vector(facts, [noise_at, file_name_at, platform_at]);

        let mut words = alloc::vec![self.arguments.count as u64];
        words.extend(self.arguments.pointers(image.arguments.start));
        words.extend(self.environment.pointers(image.environment.start));
        words.extend(image.auxiliary.as_flattened());
        image.stack_pointer = (noise_at - words.as_bytes().len()) & !15;
        [
            (image.stack_pointer, words.as_bytes()),
            (noise_at, facts.noise.as_bytes()),
            (platform_at, PLATFORM),
            (image.arguments.start, &self.arguments.bytes),
            (image.environment.start, &self.environment.bytes),
            (file_name_at, file_name),
        ]
        .into_iter()
        .try_for_each(|(address, bytes)| Address(address).write(bytes))?;
        Ok(image)
    }
}

const HWCAP2_FSGSBASE: usize = 1 << 1;

fn auxiliary_vector(facts: &Facts, [noise_at, file_name_at, platform_at]: [usize; 3]) -> Vec<[u64; 2]> {
    let Credentials { user, group, .. } = facts.credentials;
    let hosts = [AT_SYSINFO_EHDR, AT_MINSIGSTKSZ, AT_HWCAP, AT_PAGESZ, AT_CLKTCK, AT_HWCAP2];
    let hidden = |kind| if kind == AT_HWCAP2 && !facts.may_set_gs { HWCAP2_FSGSBASE } else { 0 };
    let hosts =
        hosts.map(|kind| (kind, boot::auxiliary(kind) & !hidden(kind))).into_iter().filter(|&(_, value)| value != 0);
    let own = [
        (AT_PHDR, facts.headers.0),
        (AT_PHENT, sinter_elf::HEADER_BYTES),
        (AT_PHNUM, facts.headers.1),
        (AT_BASE, facts.linker_bias),
        (AT_FLAGS, 0),
        (AT_ENTRY, facts.own_entry),
        (AT_UID, user.real as usize),
        (AT_EUID, user.effective as usize),
        (AT_GID, group.real as usize),
        (AT_EGID, group.effective as usize),
        (AT_SECURE, facts.is_secure.into()),
        (AT_RANDOM, noise_at),
        (AT_EXECFN, file_name_at),
        (AT_PLATFORM, platform_at),
        (AT_NULL, 0),
    ];
    hosts.chain(own).map(|(kind, value)| [kind.into(), value as u64]).collect()
}
