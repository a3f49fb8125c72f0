//! Lets a tracer on plain Linux attach to guests.
//!
//! Left alone it would find only their stand-ins. So it gets a seccomp filter that holds up each call which names another
//! process, and an agent that the kernel asks first. The agent has that process leave for Linux if it is a guest, and then
//! lets the call go on. It is a process of its own since the guest may be a pod's last, and it ends with the filter's last user.
//!
//! It is forked from a stand-in, so nothing may allocate, panic or touch thread-local storage.

use std::io::{Cursor, Write};
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use linux_raw_sys::ptrace::{
    AUDIT_ARCH_X86_64, BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, PTRACE_ATTACH, PTRACE_SEIZE,
    SECCOMP_FILTER_FLAG_NEW_LISTENER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
    SECCOMP_RET_ALLOW, SECCOMP_RET_USER_NOTIF, SECCOMP_SET_MODE_FILTER, SECCOMP_USER_NOTIF_FLAG_CONTINUE, seccomp_data,
    seccomp_notif, seccomp_notif_resp, sock_filter, sock_fprog,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use rustix::process::{Pid, WaitOptions, getpid, waitpid};
use sinter_control::native::{ATTACH_CODE, Role, rendezvous};

use crate::sys::{packet, raw, signals};

/// How long a monitor has to answer.
const PATIENCE: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };
/// How often, and at what pace, the agent looks whether a thread has left the restorer.
const LOOKS: usize = 1000;
const LOOK: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

const fn load(offset: usize) -> sock_filter {
    sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset as u32 }
}

/// Skips `jt` instructions if the word is `value`, and otherwise `jf`.
const fn skip(value: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: (BPF_JMP | BPF_JEQ | BPF_K) as u16, jt, jf, k: value }
}

const fn give(verdict: u32) -> sock_filter {
    sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k: verdict }
}

fn filter(role: Role) -> [sock_filter; 11] {
    let for_copies = |distance| if role == Role::Reader { distance } else { 0 };
    [
        load(offset_of!(seccomp_data, arch)),
        skip(AUDIT_ARCH_X86_64, 0, 7),
        load(offset_of!(seccomp_data, nr)),
        skip(libc::SYS_process_vm_readv as u32, for_copies(6), 0),
        skip(libc::SYS_process_vm_writev as u32, for_copies(5), 0),
        skip(libc::SYS_ptrace as u32, 0, 3),
        load(offset_of!(seccomp_data, args)),
        skip(PTRACE_ATTACH, 2, 0),
        skip(PTRACE_SEIZE, 1, 0),
        give(SECCOMP_RET_ALLOW),
        give(SECCOMP_RET_USER_NOTIF),
    ]
}

/// `fork`, without the C library's part in it. The child gets `None`.
fn fork() -> Result<Option<Pid>> {
    // SAFETY: the child has its own copy of all memory, and keeps to what this module allows.
    unsafe { raw::syscall(libc::SYS_clone, [libc::SIGCHLD as usize, 0, 0, 0]) }.map(|pid| Pid::from_raw(pid as i32))
}

/// Puts the filter on this process, which must be no subreaper, and starts the agent with the same rights.
pub fn watch_own_calls(role: Role) -> Result<()> {
    // It would adopt the agent, and a tracer waits for all its children.
    if getpid().is_init() {
        return Err(Errno::CHILD);
    }
    // The agent comes first, or it would be a user of the filter itself.
    let (ours, theirs) = packet::pair()?;
    let Some(between) = fork()? else {
        match fork() {
            Ok(None) => serve(theirs),
            forked => raw::exit(forked.is_err().into()),
        }
    };
    if waitpid(Some(between), WaitOptions::empty())?.is_none_or(|(_, status)| status.as_raw() != 0) {
        return Err(Errno::AGAIN);
    }
    let listener = match install(role) {
        Err(Errno::ACCESS) => rustix::thread::set_no_new_privs(true).and_then(|()| install(role)),
        installed => installed,
    }?;
    packet::send(ours.as_fd(), &[0], &[listener.as_fd()])
}

/// Returns the filter's listener.
fn install(role: Role) -> Result<OwnedFd> {
    let mut steps = filter(role);
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let with = |flags: u32| {
        let flags = flags | SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        let arguments = [SECCOMP_SET_MODE_FILTER as usize, flags as usize, &raw const program as usize, 0];
        // SAFETY: the kernel only reads the description and the program, and returns a descriptor that nothing else owns.
        unsafe { raw::syscall(libc::SYS_seccomp, arguments).map(|number| OwnedFd::from_raw_fd(number as RawFd)) }
    };
    // These calls are not expected to give `EINTR`. Linux has had the flag since 5.19.
    with(SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV)
        .or_else(|errno| if errno == Errno::INVAL { with(0) } else { Err(errno) })
}

/// The agent's life. The filter's listener comes on `socket`.
fn serve(socket: OwnedFd) -> ! {
    // SAFETY: this never returns to the owners of the others.
    unsafe { raw::close_all_but(&[socket.as_raw_fd()]) };
    // It does its job without these too.
    let _ = (rustix::process::setsid(), rustix::process::chdir(c"/"), rustix::thread::set_name(c"sinter-attach"));
    let mut listener = None;
    let _ = packet::receive(socket.as_fd(), &mut [0], |descriptor| listener = Some(descriptor));
    let (Some(listener), own) = (listener, Status::of(getpid().as_raw_pid())) else { raw::exit(0) };
    let control = |request: libc::Ioctl, record: usize| {
        // SAFETY: each request below comes with the record that it reads or writes.
        unsafe { raw::syscall(libc::SYS_ioctl, [listener.as_raw_fd() as usize, request as usize, record, 0]) }
    };
    while await_event(&listener, None).contains(PollFlags::IN) {
        // SAFETY: the record holds only integers.
        let mut call: seccomp_notif = unsafe { std::mem::zeroed() };
        // Either request fails if a signal has ended the call meanwhile.
        if control(libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call as usize).is_ok() {
            let (error, flags) = match own.map_or(Ok(()), |own| prepare(&call, own)) {
                Ok(()) => (0, SECCOMP_USER_NOTIF_FLAG_CONTINUE),
                Err(_) => (-libc::EPERM, 0),
            };
            let verdict = seccomp_notif_resp { id: call.id, val: 0, error, flags };
            let _ = control(libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const verdict as usize);
        }
    }
    raw::exit(0)
}

fn await_event(file: &OwnedFd, timeout: Option<&Timespec>) -> PollFlags {
    let mut watched = [PollFd::new(file, PollFlags::IN)];
    let _ = retry_on_intr(|| poll(&mut watched, timeout));
    let [file] = watched;
    file.revents()
}

/// What anybody may know of a thread.
#[derive(Clone, Copy, Default)]
struct Status {
    user: u64,
    code_kib: u64,
    blocked: u64,
}

impl Status {
    fn of(tid: i32) -> Option<Self> {
        let (mut path, mut text) = (Cursor::new([0; 32]), [0; 4096]);
        write!(path, "/proc/{tid}/status").ok()?;
        let path = std::ffi::CStr::from_bytes_until_nul(path.get_ref()).ok()?;
        let file = rustix::fs::open(path, OFlags::CLOEXEC, Mode::empty()).ok()?;
        let length = rustix::io::read(file, &mut text).ok()?;
        let field = |name: &[u8], radix| {
            let rest = text.get(..length)?.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(name))?;
            u64::from_str_radix(str::from_utf8(rest).ok()?.split_whitespace().next()?, radix).ok()
        };
        Some(Self { user: field(b"Uid:", 10)?, code_kib: field(b"VmExe:", 10)?, blocked: field(b"SigBlk:", 16)? })
    }

    /// How many signals it leaves unblocked, besides the two that cannot be blocked.
    fn unblocked(self) -> u32 {
        self.blocked.count_zeros().saturating_sub(2)
    }

    /// A stand-in runs the agent's own program, and blocks every signal but the one that it stops with. Its `exe` would
    /// tell more, but may be hidden even from its own user.
    fn is_standin(self, agent: Self) -> bool {
        self.code_kib == agent.code_kib && self.unblocked() <= 1
    }
}

/// Sees to it that the kernel finds what the caller means. A failure says that a guest has stayed in its pod.
fn prepare(call: &seccomp_notif, agent: Status) -> Result<()> {
    let attaches = call.data.nr == libc::SYS_ptrace as i32;
    let [first, second, ..] = call.data.args;
    let target = if attaches { second } else { first } as i32;
    let Some(status) = Status::of(target) else { return Ok(()) };
    if status.is_standin(agent) {
        // The caller may be a descendant of the tracer that has given up rights.
        Status::of(call.pid as i32).filter(|caller| [0, status.user].contains(&caller.user)).ok_or(Errno::PERM)?;
        ask_to_leave(target, call.id)?;
        if Status::of(target).is_some_and(|status| status.is_standin(agent)) {
            return Err(Errno::PERM);
        }
    }
    // The restorer blocks every signal until its last step. So may the program, which therefore gets only so long.
    for _ in (0..LOOKS).take_while(|_| attaches && Status::of(target).is_some_and(|status| status.unblocked() == 0)) {
        let _ = poll(&mut [], Some(&LOOK));
    }
    Ok(())
}

/// Asks a stand-in's guest to leave, and waits until it is rebuilt or has refused. The kernel checks the right to ask.
fn ask_to_leave(standin: i32, unique: u64) -> Result<()> {
    let socket = net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?;
    net::bind(&socket, &SocketAddrUnix::new_abstract_name(&rendezvous(unique))?)?;
    net::listen(&socket, 1)?;
    // A program ignores this signal, should it have taken the stand-in's place by now.
    signals::queue(standin, libc::SIGURG, ATTACH_CODE, unique)?;
    if await_event(&socket, Some(&PATIENCE)).contains(PollFlags::IN) {
        await_event(&net::accept(&socket)?, None);
    }
    Ok(())
}
