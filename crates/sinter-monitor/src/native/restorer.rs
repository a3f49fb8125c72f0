//! The restorer's file: an ELF header, the code, what the steps point at, the steps, and a signal frame.

use alloc::format;
use alloc::vec::Vec;

use linux_raw_sys::general::{
    __NR_close, __NR_mmap, __NR_mprotect, __NR_mremap, __NR_munmap, __NR_pread64, __NR_rt_sigreturn, MAP_ANONYMOUS,
    MAP_FIXED, MAP_PRIVATE, MFD_EXEC, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_EXEC, PROT_READ, PROT_WRITE,
};
use sinter_machine::HostFd;
use sinter_machine::restorer::{self, CODE_BYTES, MAY_FAIL, MESSAGE_END, Step};
use sinter_machine::sys::file;
use sinter_machine::sys::io::{self, At};
use zerocopy::{Immutable, IntoBytes};

use crate::abi::errno::{EINVAL, ENOMEM, ENOSPC};
use crate::abi::{PAGE_SIZE, Result};
use crate::memory::page_down;
use crate::process::Task;
use crate::process::domain::Resumption;
use crate::sched::host_call;
use crate::signal::frame::Return;

/// How many addresses it keeps for itself. It lies at their start, and the second half is spare.
pub(super) const ROOM_BYTES: usize = 1 << 30;
/// Where it may go: clear of the guests' quarters, and of what the kernel maps at an exec.
const PLACES: core::ops::Range<usize> = 0x6400_0000_0000..0x7d00_0000_0000;
const CODE_AT: usize = 128;
const HEAD_BYTES: usize = CODE_AT + CODE_BYTES + 32;
pub(super) const PRIVATE_ZEROES: usize = (MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED) as usize;
pub(super) const READ_WRITE: usize = (PROT_READ | PROT_WRITE) as usize;

/// A restorer that is being written.
pub(super) struct Restorer {
    /// Its address.
    pub(super) base: usize,
    file: HostFd,
    /// Its bytes before the steps.
    bytes: Vec<u8>,
    message_bytes: usize,
    steps: Vec<Step>,
    /// What it is started with, by number.
    descriptors: Vec<(i32, HostFd)>,
    /// The numbers that are only lent to it, and are closed at its end. The first is its own file's.
    lent: Vec<usize>,
}

fn step(number: u32, arguments: &[usize], flags: usize) -> Step {
    let mut step = [number as usize, 0, 0, 0, 0, 0, 0, flags];
    step[1..][..arguments.len()].copy_from_slice(arguments);
    step
}

/// Writes all of `bytes` at an offset.
pub(super) fn write_at(file: &HostFd, bytes: &[u8], offset: usize) -> Result<()> {
    let count = host_call(|| io::write(file, bytes, At { offset: Some(offset as u64), flags: 0 }))?;
    if count == bytes.len() { Ok(()) } else { Err(ENOSPC) }
}

impl Restorer {
    pub(super) fn new(task: &Task) -> Result<Self> {
        let regions = task.memory.regions();
        let is_free = |base: &usize| regions.iter().all(|(it, _)| it.end <= *base || base + ROOM_BYTES <= it.start);
        let base = PLACES.step_by(64 * ROOM_BYTES).find(is_free).ok_or(ENOMEM)?;
        let file = match file::create_in_memory(c"sinter-restorer", MFD_EXEC) {
            // Before Linux 6.3 every such file can be executed.
            Err(EINVAL) => file::create_in_memory(c"sinter-restorer", 0),
            made => made.map_err(|errno| errno.because("no file in memory can be executed: see vm.memfd_noexec")),
        }?;
        // A program that cannot be read starts undumpable, so nobody can look into the process who could not before.
        host_call(|| file::set_mode(&file, 0o111))?;
        let (name, pid) = (task.process.name(), task.process.pid);
        let name = name.escape_debug();
        let message = format!("sinter: {name} (pid {pid}) cannot be rebuilt on plain Linux: syscall {MESSAGE_END}");
        let bytes = [&[0; HEAD_BYTES], message.as_bytes()].concat();
        let (steps, descriptors, lent) = Default::default();
        Ok(Self { base, file, bytes, message_bytes: message.len(), steps, descriptors, lent })
    }

    /// Adds a syscall.
    pub(super) fn call(&mut self, number: u32, arguments: &[usize]) {
        self.call_with(0, number, arguments);
    }

    /// Adds one whose failure does no harm.
    pub(super) fn attempt(&mut self, number: u32, arguments: &[usize]) {
        self.call_with(MAY_FAIL, number, arguments);
    }

    pub(super) fn call_with(&mut self, flags: usize, number: u32, arguments: &[usize]) {
        self.steps.push(step(number, arguments, flags));
    }

    /// The address at which the steps find a copy of `value`.
    pub(super) fn hold<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) -> usize {
        let at = self.bytes.len().next_multiple_of(8);
        self.bytes.resize(at, 0);
        self.bytes.extend(value.as_bytes());
        self.base + at
    }

    /// Starts it with the process's own descriptors, which are in ascending order.
    pub(super) fn give(&mut self, own: Vec<(i32, HostFd)>) -> Result<()> {
        self.descriptors = own;
        self.lend(&file::duplicate(&self.file)?).map(drop)
    }

    /// The number that its next new descriptor gets, and its place among the others.
    fn free_number(&self) -> usize {
        self.descriptors.iter().enumerate().take_while(|(index, (number, _))| *index == *number as usize).count()
    }

    /// Starts it with one more descriptor, and returns the number.
    pub(super) fn lend(&mut self, descriptor: &HostFd) -> Result<usize> {
        let number = self.free_number();
        self.descriptors.insert(number, (number as i32, file::duplicate(descriptor)?));
        self.lent.push(number);
        Ok(number)
    }

    /// Closes the descriptors that have been lent so far, but for `kept`.
    pub(super) fn close_lent_but(&mut self, kept: usize) {
        let lent = self.lent.clone().into_iter().filter(|&number| number != kept);
        lent.for_each(|number| self.call(__NR_close, &[number]));
    }

    /// What the stand-in needs to start it.
    pub(super) fn launch(&mut self) -> Result<Resumption> {
        let (numbers, descriptors) = core::mem::take(&mut self.descriptors).into_iter().unzip();
        Ok(Resumption { program: file::duplicate(&self.file)?, numbers, descriptors })
    }

    /// Writes the file. Its last step returns to `frame`, and leaves only the code and the frame mapped.
    pub(super) fn finish(mut self, frame: Return) -> Result<()> {
        const FIRST_STEPS: usize = 3;
        const LAST_STEPS: usize = 3;
        let (base, spare) = (self.base, self.base + ROOM_BYTES / 2);
        let steps_at = self.bytes.len().next_multiple_of(PAGE_SIZE);
        let last_at = steps_at + (FIRST_STEPS + self.steps.len()) * size_of::<Step>();
        let frame_at = last_at + LAST_STEPS * size_of::<Step>();
        let frame = frame.bytes_at(base + frame_at);
        let length = (frame_at + frame.len()).next_multiple_of(PAGE_SIZE);
        // Linux lets a process name another file as its program only once the present one is no longer mapped.
        let first: [Step; FIRST_STEPS] = [
            step(__NR_mmap, &[spare, length, READ_WRITE | PROT_EXEC as usize, PRIVATE_ZEROES, usize::MAX], 0),
            step(__NR_pread64, &[*self.lent.first().ok_or(EINVAL)?, spare, length], 0),
            step(__NR_mremap, &[spare, length, length, (MREMAP_MAYMOVE | MREMAP_FIXED) as usize, base], 0),
        ];
        let last: [Step; LAST_STEPS] = [
            step(__NR_mprotect, &[base, length, (PROT_READ | PROT_EXEC) as usize], 0),
            step(__NR_munmap, &[base + PAGE_SIZE, page_down(last_at) - PAGE_SIZE], MAY_FAIL),
            step(__NR_rt_sigreturn, &[], 0),
        ];
        let words = [base + steps_at, base + frame_at, base + HEAD_BYTES, self.message_bytes];
        let head = [elf_header(base, length).as_bytes(), restorer::code(), words.as_bytes()].concat();
        self.bytes[..HEAD_BYTES].copy_from_slice(&head);
        let steps = [first.as_bytes(), self.steps.as_bytes(), last.as_bytes(), &frame].concat();
        host_call(|| file::truncate(&self.file, length as i64))?;
        write_at(&self.file, &self.bytes, 0).and_then(|()| write_at(&self.file, &steps, steps_at))
    }
}

/// The headers of a program for x86-64 that is one segment, with all rights, and starts right after them.
fn elf_header(base: usize, length: usize) -> [usize; CODE_AT / 8] {
    let (identity, kind) = (usize::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"), 2 | 62 << 16 | 1 << 32);
    let file = [identity, 0, kind, base + CODE_AT, 64, 0, 64 << 32 | 56 << 48, 1];
    let segment = [1 | 7 << 32, 0, base, base, length, length, PAGE_SIZE, 0];
    zerocopy::transmute!([file, segment])
}
