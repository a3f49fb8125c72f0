//! What this machine offers.

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::{env, fs, io, mem};

/// Whether this process runs as root.
pub fn is_root() -> bool {
    // SAFETY: geteuid has no preconditions.
    unsafe { libc::geteuid() == 0 }
}

/// Whether the CPU has protection keys and the kernel has turned them on.
pub fn has_protection_keys() -> bool {
    const OSPKE: u32 = 1 << 4;
    std::arch::x86_64::__cpuid_count(7, 0).ecx & OSPKE != 0
}

/// The system's folders for programs and then the caller's, so that packaged programs come before private builds.
pub fn search_path() -> OsString {
    let mut path = OsString::from("/usr/sbin:/usr/bin:/sbin:/bin");
    if let Some(own) = env::var_os("PATH") {
        path.push(":");
        path.push(own);
    }
    path
}

/// Finds a program on [`search_path`]. An absolute path is checked as it is.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let runnable =
        |path: &PathBuf| fs::metadata(path).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    env::split_paths(&search_path()).map(|folder| folder.join(name)).find(runnable)
}

/// The CPUs on which the calling thread may run.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    // SAFETY: all zeros is an empty set, the size passed is the set's own, and indices stay below CPU_SETSIZE.
    unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        crate::enter::check(libc::sched_getaffinity(0, size_of_val(&set), &mut set))?;
        Ok((0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect())
    }
}

/// Confines the calling thread to `cpus`. Allocates nothing, so it may be called between fork and exec.
pub fn pin(cpus: &[usize]) -> io::Result<()> {
    // SAFETY: all zeros is an empty set, the size passed is the set's own, and indices stay below CPU_SETSIZE.
    unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        for &cpu in cpus.iter().filter(|&&cpu| cpu < libc::CPU_SETSIZE as usize) {
            libc::CPU_SET(cpu, &mut set);
        }
        crate::enter::check(libc::sched_setaffinity(0, size_of_val(&set), &set)).map(drop)
    }
}
