//! The restorer's file: an ELF header, the code, a signal frame for each thread, what the steps point at, and the steps.
//!
//! The first page has the code and each thread's last steps. It stays mapped, and so do the frames.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::vec::Vec;

use linux_raw_sys::general::{
    __NR_clone, __NR_close, __NR_exit, __NR_futex, __NR_mmap, __NR_mprotect, __NR_mremap, __NR_munmap, __NR_pread64,
    __NR_rt_sigreturn, __NR_wait4, __WCLONE, CLONE_FILES, CLONE_FS, CLONE_NEWUSER, CLONE_PARENT_SETTID, CLONE_SIGHAND,
    CLONE_SYSVSEM, CLONE_THREAD, CLONE_VFORK, CLONE_VM, FUTEX_OP_ADD, FUTEX_WAIT_PRIVATE, FUTEX_WAKE_OP_PRIVATE,
    MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MFD_EXEC, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_EXEC, PROT_READ, PROT_WRITE,
};
use sinter_machine::HostFd;
use sinter_machine::restorer::{self, ADDS, CODE_BYTES, JUMPS, MAY_FAIL, MESSAGE_END, NEXT_STEP, STARTS_THREAD, Step};
use sinter_machine::sys::file;
use sinter_machine::sys::io::{self, At};
use zerocopy::{Immutable, IntoBytes};

use crate::abi::errno::{EINVAL, ENOMEM, ENOSPC};
use crate::abi::{PAGE_SIZE, Pid, Result};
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
/// Where the last steps are, of the threads that the restorer makes and of its first one.
const OTHERS_END_AT: usize = 2048;
const FIRSTS_END_AT: usize = 3072;
/// Two futex words: how many of those threads are ready, and whether they may go on.
const READY_AT: usize = PAGE_SIZE;
const GO_AT: usize = PAGE_SIZE + 4;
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
    /// How many of them stay mapped.
    kept_bytes: usize,
    /// The address of each thread's frame, by its present id.
    frames: BTreeMap<Pid, usize>,
    /// Where Linux stores the new id of each thread but the first, by its present id.
    new_ids: BTreeMap<Pid, usize>,
    pid: Pid,
    /// How many threads the steps have started.
    started: usize,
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

/// Adds 1 to a futex word, and wakes all who wait on it.
fn post(word: usize) -> Step {
    let (all, add_one) = (i32::MAX as usize, (FUTEX_OP_ADD as usize) << 28 | 1 << 12);
    step(__NR_futex, &[word, FUTEX_WAKE_OP_PRIVATE as usize, all, 0, word, add_one], 0)
}

/// Waits while a futex word has this value.
fn wait(word: usize, value: usize) -> Step {
    step(__NR_futex, &[word, FUTEX_WAIT_PRIVATE as usize, value], MAY_FAIL)
}

/// Writes all of `bytes` at an offset.
pub(super) fn write_at(file: &HostFd, bytes: &[u8], offset: usize) -> Result<()> {
    let count = host_call(|| io::write(file, bytes, At { offset: Some(offset as u64), flags: 0 }))?;
    if count == bytes.len() { Ok(()) } else { Err(ENOSPC) }
}

impl Restorer {
    /// One for the task's process, whose threads have these ids and go on with these frames.
    pub(super) fn new(task: &Task, threads: &[(Pid, Return)]) -> Result<Self> {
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
        let (mut bytes, message_bytes) = ([&[0; HEAD_BYTES], message.as_bytes()].concat(), message.len());
        let (mut frames, mut new_ids) = (BTreeMap::new(), BTreeMap::new());
        bytes.resize(GO_AT + size_of::<u32>(), 0);
        for (tid, frame) in threads {
            let id_at = bytes.len().next_multiple_of(8);
            bytes.resize(id_at + 8, 0);
            new_ids.extend((*tid != pid).then_some((*tid, base + id_at)));
            frames.insert(*tid, base + bytes.len());
            bytes.extend(frame.bytes_at(base + bytes.len()));
        }
        let (kept_bytes, (steps, descriptors, lent)) = (bytes.len().next_multiple_of(PAGE_SIZE), Default::default());
        Ok(Self {
            base,
            file,
            bytes,
            message_bytes,
            kept_bytes,
            frames,
            new_ids,
            pid,
            started: 0,
            steps,
            descriptors,
            lent,
        })
    }

    /// The address of a thread's frame.
    pub(super) fn frame_of(&self, tid: Pid) -> usize {
        self.frames.get(&tid).copied().unwrap_or_default()
    }

    /// Returns the steps that `add` adds, in place of keeping them.
    pub(super) fn aside(&mut self, add: impl FnOnce(&mut Self) -> Result<()>) -> Result<Vec<Step>> {
        let earlier = core::mem::take(&mut self.steps);
        let added = add(self);
        let steps = core::mem::replace(&mut self.steps, earlier);
        added.map(|()| steps)
    }

    /// Adds steps that were set aside.
    pub(super) fn append(&mut self, steps: Vec<Step>) {
        self.steps.extend(steps);
    }

    /// Makes the thread that had the id `tid`, and waits until that has taken `steps`. It then waits for the restorer's end.
    pub(super) fn start_thread(&mut self, tid: Pid, mut steps: Vec<Step>) -> Result<()> {
        let shared = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM;
        steps.push(step(0, &[self.base + OTHERS_END_AT], JUMPS));
        let (new_id, first) = (*self.new_ids.get(&tid).ok_or(EINVAL)?, self.hold(&steps[..]));
        let arguments = [(shared | CLONE_PARENT_SETTID) as usize, self.frame_of(tid), new_id, 0, 0, first];
        self.steps.extend([step(__NR_clone, &arguments, STARTS_THREAD), wait(self.base + READY_AT, self.started)]);
        self.started += 1;
        Ok(())
    }

    /// Puts a thread's new id in place of `tid` in the word at `address`, which keeps its other bits. The step must come
    /// after the thread's start. Nothing is done for an id that stays.
    pub(super) fn renumber(&mut self, address: usize, tid: Pid) {
        self.renumber_times(1, address, tid);
    }

    /// Adds a syscall whose first argument holds a thread's id times a factor.
    pub(super) fn call_on_thread(&mut self, (tid, factor): (Pid, isize), number: u32, arguments: &[usize]) {
        self.renumber_times(factor, NEXT_STEP, tid);
        self.call(number, arguments);
    }

    fn renumber_times(&mut self, factor: isize, address: usize, tid: Pid) {
        if let Some(&new_id) = self.new_ids.get(&tid) {
            self.steps.push(step(0, &[address, new_id, tid as usize, factor as usize], ADDS));
        }
    }

    /// Adds a syscall.
    pub(super) fn call(&mut self, number: u32, arguments: &[usize]) {
        self.call_with(0, number, arguments);
    }

    /// Adds one whose failure does no harm, unless the filter that Sinter was started under would kill for it.
    pub(super) fn attempt(&mut self, number: u32, arguments: &[usize]) {
        if !sinter_machine::seccomp::forbids(number) {
            self.call_with(MAY_FAIL, number, arguments);
        }
    }

    /// Adds one that a child makes, which has the same memory and a user namespace of its own, if Linux allows that.
    pub(super) fn attempt_in_user_namespace(&mut self, number: u32, arguments: &[usize]) {
        let childs = self.hold(&[step(number, arguments, MAY_FAIL), step(__NR_exit, &[], 0)]);
        let flags = (CLONE_VM | CLONE_VFORK | CLONE_NEWUSER) as usize;
        self.call_with(STARTS_THREAD | MAY_FAIL, __NR_clone, &[flags, 0, 0, 0, 0, childs]);
        // No other child ends without a signal.
        self.attempt(__NR_wait4, &[usize::MAX, 0, __WCLONE as usize]);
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

    /// Writes the file. Its last steps unmap the others, and return each thread to its frame.
    pub(super) fn finish(mut self) -> Result<()> {
        const FIRST_STEPS: usize = 3;
        let (base, spare, kept) = (self.base, self.base + ROOM_BYTES / 2, self.kept_bytes);
        self.steps.push(step(0, &[base + FIRSTS_END_AT], JUMPS));
        let steps_at = self.bytes.len().next_multiple_of(PAGE_SIZE);
        let length = (steps_at + (FIRST_STEPS + self.steps.len()) * size_of::<Step>()).next_multiple_of(PAGE_SIZE);
        // Linux lets a process name another file as its program only once the present one is no longer mapped.
        let first: [Step; FIRST_STEPS] = [
            step(__NR_mmap, &[spare, length, READ_WRITE | PROT_EXEC as usize, PRIVATE_ZEROES, usize::MAX], 0),
            step(__NR_pread64, &[*self.lent.first().ok_or(EINVAL)?, spare, length], 0),
            step(__NR_mremap, &[spare, length, length, (MREMAP_MAYMOVE | MREMAP_FIXED) as usize, base], 0),
        ];
        let others_end = [post(base + READY_AT), wait(base + GO_AT, 0), step(__NR_rt_sigreturn, &[], 0)];
        // The others go on last, since one of them may be about to put a filter on all.
        let firsts_end = [
            step(__NR_munmap, &[base + kept, length - kept], 0),
            step(__NR_mprotect, &[base + PAGE_SIZE, kept - PAGE_SIZE, READ_WRITE], 0),
            step(__NR_mprotect, &[base, PAGE_SIZE, (PROT_READ | PROT_EXEC) as usize], 0),
            post(base + GO_AT),
            step(if self.frames.contains_key(&self.pid) { __NR_rt_sigreturn } else { __NR_exit }, &[], 0),
        ];
        let words = [base + steps_at, self.frame_of(self.pid), base + HEAD_BYTES, self.message_bytes];
        let head = [elf_header(base, length).as_bytes(), restorer::code(), words.as_bytes()].concat();
        for (at, part) in
            [(0, &head[..]), (OTHERS_END_AT, others_end.as_bytes()), (FIRSTS_END_AT, firsts_end.as_bytes())]
        {
            self.bytes[at..][..part.len()].copy_from_slice(part);
        }
        let steps = [first.as_bytes(), self.steps.as_bytes()].concat();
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
