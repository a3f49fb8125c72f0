//! A guest thread's registers, and running it until it needs the monitor.

use alloc::boxed::Box;
use core::arch::asm;
use core::mem::offset_of;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;

use crate::errno::Result;
use crate::gate::{EXIT_INTERRUPT, EXIT_SYSCALL};
use crate::keys::Key;
use crate::vector::{self, Image, Wide};
use crate::worker::{self, Worker};
use crate::{arena, trap, window};

/// The general registers, in the order of Linux's `sigcontext`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields are the registers of the same names")]
pub struct Registers {
    pub r8: u64,
    pub r9: u64,
    pub r10: u64,
    pub r11: u64,
    pub r12: u64,
    pub r13: u64,
    pub r14: u64,
    pub r15: u64,
    pub rdi: u64,
    pub rsi: u64,
    pub rbp: u64,
    pub rbx: u64,
    pub rdx: u64,
    pub rax: u64,
    pub rcx: u64,
    pub rsp: u64,
    pub rip: u64,
    pub rflags: u64,
}

impl Registers {
    /// The registers as words, in the order of the fields.
    pub fn to_words(self) -> [u64; 18] {
        // SAFETY: the struct is eighteen `u64`s in C layout.
        unsafe { core::mem::transmute(self) }
    }

    /// The inverse of [`Registers::to_words`].
    pub fn from_words(words: [u64; 18]) -> Self {
        // SAFETY: the struct is eighteen `u64`s in C layout, and any value suits each.
        unsafe { core::mem::transmute(words) }
    }
}

/// A real signal that guest code caused, as the kernel described it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Trap {
    /// `si_signo`. `SIGSYS` is a syscall from a site that is not patched.
    pub signal: u32,
    /// `si_code`.
    pub code: i32,
    /// `si_addr`.
    pub address: usize,
    /// For `SIGSYS`, the audit architecture of the call.
    pub architecture: u32,
    /// The CPU's exception number.
    pub number: u64,
    /// The CPU's error code.
    pub error: u64,
}

/// Why [`Context::run`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// A syscall from a patched site. `rip` is in its stub.
    Syscall,
    /// A tick or a kick.
    Interrupt,
    /// See [`Context::trap`].
    Trap,
}

#[repr(C, align(64))]
pub(crate) struct State {
    pub(crate) registers: Registers,
    pub(crate) monitor_rsp: usize,
    pub(crate) resume: usize,
    pub(crate) xmm: [u128; 16],
    fs_base: usize,
    pub(crate) gs_base: usize,
    pub(crate) trap: Trap,
    wide: Wide,
}

/// A guest thread that is not attached to a fiber, and so may be sent to one.
pub struct Snapshot(Box<State>);

/// A guest thread, owned by the fiber that runs it.
///
/// The gate saves the general registers and xmm0-15. The FS base and the other vector registers stay in the CPU, which
/// the monitor's code leaves alone, until the worker switches to another fiber.
pub struct Context(NonNull<State>);

impl Snapshot {
    /// A thread as `execve` starts it.
    pub fn new(entry: usize, stack_pointer: usize) -> Self {
        let registers = Registers { rip: entry as u64, rsp: stack_pointer as u64, rflags: 0x202, ..Default::default() };
        let (trap, wide) = (Trap::default(), Wide::initial());
        Self(Box::new(State { registers, monitor_rsp: 0, resume: 0, xmm: [0; 16], fs_base: 0, gs_base: 0, trap, wide }))
    }

    /// The general registers.
    pub fn registers(&mut self) -> &mut Registers {
        &mut self.0.registers
    }

    /// Sets the FS base, or fails if the address is not a guest's.
    pub fn set_fs_base(&mut self, base: usize) -> Result<()> {
        window::check(base, 0).map(|()| self.0.fs_base = base)
    }
}

impl From<Snapshot> for Context {
    fn from(snapshot: Snapshot) -> Self {
        Self(NonNull::from(Box::leak(snapshot.0)))
    }
}

/// Moves the FS base and the wide registers from the CPU to the context that owns them, if any does.
#[inline(always)]
pub(crate) fn unload(worker: &Worker) {
    let state = worker.context.load(Relaxed) as *mut State;
    if !state.is_null() {
        worker.context.store(0, Relaxed);
        // SAFETY: a loaded context belongs to the running fiber, and unloads itself before it is freed. No reference
        // to these two fields outlives a method of `Context`. The kernel has enabled FSGSBASE, which boot checks.
        unsafe {
            asm!("rdfsbase {}", out(reg)(*state).fs_base, options(nomem, nostack, preserves_flags));
            (*state).wide.save();
        }
    }
}

impl Context {
    /// Runs the guest with the key that the fiber has adopted.
    #[inline(always)]
    pub fn run(&mut self) -> Exit {
        let worker = worker::current();
        if worker.context.load(Relaxed) != self.0.as_ptr() as usize {
            self.load(worker);
        }
        let slots = arena::slots(Key(worker.key.load(Relaxed)));
        worker.slot.store(slots.start + worker.slot_offset.load(Relaxed), Relaxed);
        let exit: u32;
        // Jumps, not a call and a return, which would put the CPU's return predictor out of step with the guest.
        // SAFETY: every way back from the guest restores rsp from the state and jumps to the label, with the monitor's
        // rights and flags. rbx and rbp are saved here, and all other registers are declared lost.
        unsafe {
            asm!(
                "push rbp", "push rbx", "lea rax, [rip + 2f]", "mov [rcx + {resume}], rax", "mov [rcx + {rsp}], rsp",
                "jmp sinter_enter", "2:", "pop rbx", "pop rbp",
                resume = const offset_of!(State, resume), rsp = const offset_of!(State, monitor_rsp),
                in("rcx") self.0.as_ptr(), out("eax") exit,
                out("r12") _, out("r13") _, out("r14") _, out("r15") _, clobber_abi("sysv64"),
            );
        }
        if exit == EXIT_SYSCALL {
            return Exit::Syscall;
        }
        core::hint::cold_path();
        trap::after_leaving();
        if exit == EXIT_INTERRUPT { Exit::Interrupt } else { Exit::Trap }
    }

    #[inline]
    fn load(&mut self, worker: &Worker) {
        unload(worker);
        // SAFETY: the state is this context's. The base is canonical, for it was checked or came from the CPU, and the
        // monitor never uses FS.
        unsafe {
            let state = self.0.as_mut();
            asm!("wrfsbase {}", in(reg) state.fs_base, options(nomem, nostack, preserves_flags));
            state.wide.restore();
        }
        worker.context.store(self.0.as_ptr() as usize, Relaxed);
    }

    /// The whole state, with nothing of it left in the CPU.
    fn unloaded(&mut self) -> &mut State {
        unload(worker::current());
        // SAFETY: the state is this context's, and no worker points at it now.
        unsafe { self.0.as_mut() }
    }

    /// What the last [`Exit::Trap`] was.
    pub fn trap(&self) -> Trap {
        // SAFETY: the state is this context's, and the field changes only during `run`.
        unsafe { (*self.0.as_ptr()).trap }
    }

    /// A copy of the thread, for `clone`.
    pub fn snapshot(&mut self) -> Snapshot {
        let state = self.unloaded();
        Snapshot(Box::new(State { wide: state.wide.clone(), ..*state }))
    }

    /// The FS base.
    pub fn fs_base(&mut self) -> usize {
        self.unloaded().fs_base
    }

    /// Sets the FS base, or fails if the address is not a guest's.
    pub fn set_fs_base(&mut self, base: usize) -> Result<()> {
        window::check(base, 0).map(|()| self.unloaded().fs_base = base)
    }

    /// The GS base that the thread has given itself, or 0. It is seen only when `run` returns for a trap or an interrupt,
    /// which any syscall then does. The thread does not get it back at the next `run`.
    pub fn gs_base(&self) -> usize {
        // SAFETY: the state is this context's, and the field changes behind its back only during `run`.
        unsafe { (*self.0.as_ptr()).gs_base }
    }

    /// Sets what [`Context::gs_base`] gives.
    pub fn note_gs_base(&mut self, base: usize) {
        self.unloaded().gs_base = base;
    }

    /// Takes the floating-point and vector registers for a signal frame, and leaves them in their initial state.
    pub fn take_vectors(&mut self) -> Image {
        let state = self.unloaded();
        let image = vector::export(&state.wide, &state.xmm);
        (state.wide, state.xmm) = (Wide::initial(), [0; 16]);
        image
    }

    /// Sets the floating-point and vector registers from a signal frame. Fails if the CPU would refuse the image.
    pub fn set_vectors(&mut self, image: &Image) -> Result<()> {
        let state = self.unloaded();
        vector::import(image, &mut state.wide, &mut state.xmm)
    }
}

impl Deref for Context {
    type Target = Registers;

    #[inline(always)]
    fn deref(&self) -> &Registers {
        // SAFETY: the state is this context's, and the field changes behind its back only during `run`.
        unsafe { &(*self.0.as_ptr()).registers }
    }
}

impl DerefMut for Context {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Registers {
        // SAFETY: as for `deref`, and the context is borrowed exclusively.
        unsafe { &mut (*self.0.as_ptr()).registers }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the state came from a box, and once it is unloaded nothing else points at it.
        drop(unsafe { Box::from_raw(self.unloaded()) });
    }
}
