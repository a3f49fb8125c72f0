//! Executes the monitor, which is embedded in this program.

mod boot;

use std::ffi::CStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr;

use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{Resource, Signal, getrlimit, set_parent_process_death_signal};
use sinter_control::POD_SOCKET;
use sinter_control::pod::{NO_FSGSBASE, NO_MEMORY};

use crate::sys::{raw, signals};
use crate::{Context, Error, Result};

const NAME: &CStr = c"sinter-space";
/// Names a monitor to execute in place of the embedded one, so that `perf` and `gdb` find its symbols.
const OVERRIDE: &str = "SINTER_MONITOR";

#[repr(C, align(4096))]
struct PageAligned<T: ?Sized>(T);

static IMAGE: &PageAligned<[u8]> = &PageAligned(*include_bytes!(env!("SINTER_IMAGE")));

/// The monitor's executable.
pub fn embedded() -> &'static [u8] {
    &IMAGE.0
}

/// Starts the home space as a child of this process, with `pod_socket` as its end of that socket. Returns its pid.
pub fn execute(pod_socket: OwnedFd) -> Result<i32> {
    let (program, source) = open_program()?;
    let mut launch = Launch {
        program: program.as_raw_fd(),
        source: source.as_ref().map(File::as_raw_fd),
        pod_socket: pod_socket.as_raw_fd(),
        failure: None,
    };
    let mut stack = Box::<[u128]>::new_uninit_slice(2048);
    let top = stack.as_mut_ptr_range().end.cast();
    // SAFETY: `CLONE_VFORK` suspends this thread until the child executes or exits, so the aligned stack and `launch`
    // are the child's alone for as long as it needs them. `become_monitor` keeps to raw syscalls.
    let started =
        unsafe { raw::clone_vm(libc::CLONE_VFORK, top, ptr::null_mut(), become_monitor, &raw mut launch as usize) };
    launch.failure.map_or(started, Err).context("cannot execute the monitor")
}

/// Why the monitor could not start, if the status that `wait` gave for it says so.
pub fn failure_to_start(status: i32) -> Option<Error> {
    let cause = match libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status) as u8)? {
        NO_FSGSBASE => "this CPU or kernel lacks FSGSBASE; `sinter doctor` says what to do".to_owned(),
        NO_MEMORY => format!("there is no room for its memory{}", memory_limits()),
        _ => return None,
    };
    Some(Error::new(format!("the monitor cannot start: {cause}")))
}

/// The settings in force that can refuse a mapping.
fn memory_limits() -> String {
    let limit = |option, bytes: Option<u64>| Some(format!("; `ulimit {option}` is {} KiB", bytes? >> 10));
    let overcommit = std::fs::read_to_string("/proc/sys/vm/overcommit_memory").ok().filter(|mode| mode.trim() == "2");
    let limits = [
        limit("-v", getrlimit(Resource::As).maximum),
        limit("-d", getrlimit(Resource::Data).current),
        overcommit.map(|_| "; vm.overcommit_memory is 2, so it must fit under CommitLimit in /proc/meminfo".into()),
    ];
    limits.into_iter().flatten().collect()
}

/// The file to execute, and the one from which that maps the monitor unless it is the monitor itself.
fn open_program() -> Result<(File, Option<File>)> {
    if let Some(path) = std::env::var_os(OVERRIDE) {
        return Ok((File::open(&path).context(format_args!("{OVERRIDE}: {}", path.display()))?, None));
    }
    let (boot, source) = boot::executable(&IMAGE.0).unzip();
    Ok((in_memory(boot.as_deref().unwrap_or(&IMAGE.0)).context("cannot put the monitor in a memfd")?, source))
}

fn in_memory(bytes: &[u8]) -> std::io::Result<File> {
    let opened = match memfd_create(NAME, MemfdFlags::CLOEXEC | MemfdFlags::EXEC) {
        // Before Linux 6.3 every memfd is executable, and the flag is unknown.
        Err(Errno::INVAL) => memfd_create(NAME, MemfdFlags::CLOEXEC),
        other => other,
    };
    let mut file = File::from(opened?);
    file.write_all(bytes)?;
    Ok(file)
}

struct Launch {
    program: RawFd,
    source: Option<RawFd>,
    pod_socket: RawFd,
    failure: Option<Errno>,
}

/// # Safety
///
/// `launch` is the address of a [`Launch`] that nothing else touches, and this is a new process.
unsafe extern "C" fn become_monitor(launch: usize) -> ! {
    // SAFETY: as above.
    let launch = unsafe { &mut *(launch as *mut Launch) };
    // SAFETY: the descriptor table is this process's own copy, and none of the descriptors' owners runs here.
    launch.failure = unsafe { launch.execute() }.err();
    raw::exit(1)
}

impl Launch {
    /// # Safety
    ///
    /// This replaces or closes every descriptor.
    unsafe fn execute(&self) -> rustix::io::Result<usize> {
        let null = rustix::fs::open(c"/dev/null", OFlags::RDWR, Mode::empty()).map(std::os::fd::IntoRawFd::into_raw_fd);
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let (argv, env) = ([NAME.as_ptr(), ptr::null()], [ptr::null::<u8>()]);
        // SAFETY: the caller gives up the descriptors. `execveat` gets a C string and two null-ended arrays of them.
        unsafe {
            let lift =
                |from: RawFd| raw::syscall(libc::SYS_fcntl, [from as usize, libc::F_DUPFD_CLOEXEC as usize, 8, 0]);
            let place = |from: usize, to: RawFd| raw::syscall(libc::SYS_dup2, [from, to as usize, 0, 0]);
            let (program, pod_socket) = (lift(self.program)?, lift(self.pod_socket)?);
            let (null, source) = (null.and_then(lift), self.source.map(lift).transpose()?);
            raw::syscall(libc::SYS_close_range, [0, u32::MAX as usize, libc::CLOSE_RANGE_CLOEXEC as usize, 0])?;
            if let Ok(null) = null {
                (0..3).try_for_each(|stream| place(null, stream).map(drop))?;
            }
            place(pod_socket, POD_SOCKET)?;
            source.map(|source| place(source, boot::SOURCE)).transpose()?;
            signals::mask(libc::SIG_SETMASK, 0);
            Err(raw::execute_at(BorrowedFd::borrow_raw(program as RawFd), c"", argv.as_ptr().cast(), env.as_ptr()))
        }
    }
}
