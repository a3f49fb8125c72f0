//! Tries each feature that Sinter uses.

use std::os::fd::{FromRawFd, OwnedFd};
use std::process::{Command, Stdio};

use linux_raw_sys::io_uring::{IORING_SETUP_NO_MMAP, IORING_SETUP_NO_SQARRAY, io_uring_params};
use linux_raw_sys::prctl::PR_SET_SYSCALL_USER_DISPATCH;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};
use rustix::thread::{CapabilitySet, MembarrierCommand};

use super::Finding;
use crate::error::describe;
use crate::registry::{Kind, Listener};
use crate::sys::raw::syscall;
use crate::text::printable;

/// What is wrong, and the fix.
type Outcome = Result<(), (String, &'static str)>;

pub fn probe_all() -> Vec<Finding> {
    let finding = |name, required, purpose: &str, outcome: Outcome| {
        let (problem, fix) = outcome.err().unzip();
        Finding { name, required, available: problem.is_none(), purpose: purpose.into(), problem, fix }
    };
    vec![
        finding("dispatch", true, "catching syscalls (Syscall User Dispatch)", dispatch()),
        finding("fsgsbase", true, "switching between threads without the kernel", fsgsbase()),
        finding("keys", false, "stopping stray loads and stores (protection keys)", keys()),
        finding("membarrier", false, "patching busy syscall sites", membarrier()),
        finding("io_uring", false, "many host calls for one kernel entry", io_uring()),
        finding("AF_XDP", false, "--nic IFACE", xdp()),
        finding("control", false, "ps, top, exec and the like (the control socket)", control_socket()),
        finding("engines", false, "containers under containerd, CRI-O or Docker", engines()),
        finding("pod", true, "everything: a trial run", trial_run()),
    ]
}

fn dispatch() -> Outcome {
    let off = 0;
    // SAFETY: this turns off what is off already, and takes no pointer. Linux wants the fifth argument 0 as well.
    let status = unsafe { libc::prctl(PR_SET_SYSCALL_USER_DISPATCH as i32, off, 0usize, 0usize, 0usize) };
    if status == 0 {
        return Ok(());
    }
    let fix = "Use Linux 5.11 or later, outside emulators and sandboxes that hide it, such as gVisor.";
    Err((describe(&std::io::Error::last_os_error()), fix))
}

fn fsgsbase() -> Outcome {
    const HWCAP2_FSGSBASE: u64 = 2;
    // SAFETY: `getauxval` takes any number.
    if unsafe { libc::getauxval(libc::AT_HWCAP2) } & HWCAP2_FSGSBASE != 0 {
        return Ok(());
    }
    let fix = "Remove `nofsgsbase` from the kernel's command line, or give the virtual machine the host's CPU model.";
    Err(("the CPU or the kernel does not offer it".into(), fix))
}

/// Whether guests can be given protection keys.
pub fn has_keys() -> bool {
    keys().is_ok()
}

fn keys() -> Outcome {
    // SAFETY: neither call takes a pointer, and the key protects no memory.
    let allocated =
        unsafe { syscall(libc::SYS_pkey_alloc, [0; 4]).and_then(|key| syscall(libc::SYS_pkey_free, [key, 0, 0, 0])) };
    if allocated.is_err() {
        let fix = "Use a CPU with PKU (Intel Skylake-SP, AMD Zen 3 or later) and pass it to the virtual machine. \
                    Without that, programs with the same rights can reach each other's memory.";
        return Err(("the CPU or the kernel has no protection keys".into(), fix));
    }
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version: Vec<u32> = release.split(['.', '-']).take(2).filter_map(|part| part.parse().ok()).collect();
    if version < vec![6, 12] {
        let problem = "before 6.12, Linux cannot deliver a signal on a stack that a key protects";
        return Err((problem.into(), "Use Linux 6.12 or later."));
    }
    Ok(())
}

fn membarrier() -> Outcome {
    if rustix::thread::membarrier_query().contains_command(MembarrierCommand::PrivateExpeditedSyncCore) {
        return Ok(());
    }
    Err(("SYNC_CORE is not offered".into(), "Build the kernel with CONFIG_MEMBARRIER, and allow the call in seccomp."))
}

/// Makes a ring as the monitor does: in memory of the caller's own.
fn io_uring() -> Outcome {
    #[repr(C, align(4096))]
    struct Page([u8; 4096]);
    let [entries, queues] = [(); 2].map(|()| Box::into_raw(Box::new(Page([0; 4096]))) as u64);
    // SAFETY: the struct has only integers, for which zero is a value.
    let mut parameters: io_uring_params = unsafe { std::mem::zeroed() };
    parameters.flags = IORING_SETUP_NO_MMAP | IORING_SETUP_NO_SQARRAY;
    (parameters.sq_off.user_addr, parameters.cq_off.user_addr) = (entries, queues);
    // SAFETY: the kernel uses the parameters now, and the pages for good, which are never freed. The descriptor is new,
    // and closed here.
    let entered = unsafe {
        let opened = syscall(libc::SYS_io_uring_setup, [2, &raw mut parameters as usize, 0, 0]);
        opened.and_then(|number| {
            let _ring = OwnedFd::from_raw_fd(number as i32);
            syscall(libc::SYS_io_uring_enter, [number, 0, 0, 0])
        })
    };
    let fix = |errno| match errno {
        Errno::INVAL => "Use Linux 6.6 or later. Until then Sinter uses epoll and one syscall for each host call.",
        _ => {
            "Set kernel.io_uring_disabled to 0, and allow io_uring in the container's seccomp profile. \
             Until then Sinter uses epoll and one syscall for each host call."
        }
    };
    entered.map(drop).map_err(|errno| (describe(&errno), fix(errno)))
}

fn xdp() -> Outcome {
    const PRIVILEGE: &str = "Run as root, or with CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF. A memif link needs none.";
    match rustix::net::socket(AddressFamily::XDP, SocketType::RAW, None) {
        Err(errno @ Errno::AFNOSUPPORT) => return Err((describe(&errno), "Build the kernel with CONFIG_XDP_SOCKETS.")),
        other => other.map_err(|errno| (describe(&errno), PRIVILEGE))?,
    };
    let held = rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    if held.contains(CapabilitySet::NET_ADMIN) && held.intersects(CapabilitySet::BPF | CapabilitySet::SYS_ADMIN) {
        return Ok(());
    }
    Err(("this user may not attach an XDP program".into(), PRIVILEGE))
}

fn control_socket() -> Outcome {
    Listener::open(Kind::Monitor)
        .map(drop)
        .map_err(|error| (error.message, "Set SINTER_RUNTIME_DIR to a private folder."))
}

/// Runs this very program in a pod.
fn engines() -> Outcome {
    let fail = |problem| (problem, "Run `sinter-runc setup` as root, which shows its change first.");
    let runtime = std::env::current_exe().map_err(|error| fail(describe(&error)))?.with_file_name("sinter-runc");
    let ran = Command::new(&runtime).args(["setup", "--check"]).stdin(Stdio::null()).output();
    let output = ran.map_err(|error| fail(format!("{}: {}", runtime.display(), describe(&error))))?;
    if output.status.success() { Ok(()) } else { Err(fail(printable(output.stderr.trim_ascii()))) }
}

fn trial_run() -> Outcome {
    let fail = |problem| (problem, "Fix what is missing above. A memfd must be executable too (vm.memfd_noexec).");
    let own = std::env::current_exe().map_err(|error| fail(describe(&error)))?;
    let ran = Command::new(&own).args(["run", "--"]).arg(&own).arg("--version").stdin(Stdio::null()).output();
    let output = ran.map_err(|error| fail(describe(&error)))?;
    if output.status.success() {
        return Ok(());
    }
    Err(fail(format!("{}: {}", output.status, printable(output.stderr.trim_ascii()))))
}
