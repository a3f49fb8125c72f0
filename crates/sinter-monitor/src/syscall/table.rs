//! The one table of syscalls. It drives dispatch, tracing and the compatibility page.
//!
//! A row is Linux's number, and then one of:
//!
//! - `full(handler)`;
//! - `partial(handler, "what differs from Linux")`;
//! - `native(ERRNO, "why")`, for a call that moves the process to plain Linux, and fails if it cannot move;
//! - `declined(ERRNO, "why")`, for a call that programs only try, and do without;
//! - `unsupported(ERRNO, "why")`, which is also reported to the user.

use linux_raw_sys::general as linux;

use super::handler::{Handler, Kind, kinds};
use crate::abi::{Errno, Result, errno};
use crate::process::Task;

/// Every syscall's number is below this.
pub const NUMBERS: usize = 512;

/// How well a syscall works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    /// As on Linux.
    Full,
    /// As on Linux, but for the caveat.
    Partial,
    /// The process moves to plain Linux. If it cannot, the call fails with this errno, and the user is told once.
    Native(Errno),
    /// It fails with this errno, which programs expect.
    Declined(Errno),
    /// It fails with this errno, and the user is told once.
    Unsupported(Errno),
}

/// One syscall.
pub struct Row {
    /// Its number on x86-64.
    pub number: u32,
    /// Its name.
    pub name: &'static str,
    /// How well it works.
    pub support: Support,
    /// What differs from Linux, or why it fails.
    pub caveat: &'static str,
    /// What its arguments are.
    pub arguments: &'static [Kind],
    handler: fn(&mut Task) -> Result<usize>,
}

const fn name(constant: &'static str) -> &'static str {
    constant.split_at("__NR_".len()).1
}

macro_rules! row {
    ($number:ident full($($handler:ident)::+)) => {
        row!(@ $number, Support::Full, "", super::$($handler)::+)
    };
    ($number:ident partial($($handler:ident)::+, $caveat:literal)) => {
        row!(@ $number, Support::Partial, $caveat, super::$($handler)::+)
    };
    ($number:ident native($errno:ident, $why:literal)) => {
        row!(@ $number, Support::Native(errno::$errno), $why, |task: &mut Task| {
            Err::<(), _>(super::on_linux(task, name(stringify!($number)), errno::$errno))
        })
    };
    ($number:ident native($errno:ident, $why:literal, $($handler:ident)::+)) => {
        row!(@ $number, Support::Native(errno::$errno), $why, super::$($handler)::+)
    };
    ($number:ident declined($errno:ident, $why:literal)) => {
        row!(@ $number, Support::Declined(errno::$errno), $why, |_: &mut Task| Err::<(), _>(errno::$errno.because($why)))
    };
    ($number:ident unsupported($errno:ident, $why:literal)) => {
        row!(@ $number, Support::Unsupported(errno::$errno), $why, |task: &mut Task| {
            Err::<(), _>(super::unsupported(task, name(stringify!($number)), errno::$errno))
        })
    };
    (@ $number:ident, $support:expr, $caveat:expr, $handler:expr) => {
        Row {
            number: linux::$number,
            name: name(stringify!($number)),
            support: $support,
            caveat: $caveat,
            arguments: kinds(&$handler),
            handler: |task| Handler::call($handler, task),
        }
    };
}

macro_rules! table {
    ($($number:ident $level:ident $details:tt)*) => { &[$(row!($number $level $details)),*] };
}

/// Every syscall that Sinter knows, by family.
pub static ROWS: &[Row] = table! {
    // Memory.
    __NR_brk full(memory::brk)
    __NR_get_mempolicy full(numa::get_mempolicy)
    __NR_madvise full(memory::madvise)
    __NR_mbind full(numa::mbind)
    __NR_membarrier partial(memory::membarrier, "The private expedited commands.")
    __NR_mincore full(memory::mincore)
    __NR_mlock full(memory::mlock)
    __NR_mlock2 full(memory::mlock2)
    __NR_mlockall partial(memory::mlockall, "Under a limit on locked memory, the stack is locked only as far as it has grown.")
    __NR_mmap partial(memory::mmap, "MAP_FIXED fails on a neighbour's addresses. A MAP_GROWSDOWN mapping grows for the program's own accesses, and not for a syscall's.")
    __NR_mprotect full(memory::mprotect)
    __NR_mremap full(memory::mremap)
    __NR_msync full(memory::msync)
    __NR_munlock full(memory::munlock)
    __NR_munlockall full(memory::munlockall)
    __NR_munmap full(memory::munmap)
    __NR_pkey_alloc declined(ENOSPC, "Sinter uses every protection key.")
    __NR_pkey_free declined(EINVAL, "A guest has no protection key to free.")
    __NR_pkey_mprotect partial(memory::pkey_mprotect, "Only keys -1 and 0 exist for a guest.")
    __NR_process_madvise partial(pidfd::process_madvise, "Only on the caller's own process.")
    __NR_process_vm_readv partial(peek::process_vm_readv, "For a process of another domain or outside the pod, native. Under an isolation of strict that was asked for, only on the caller's own process.")
    __NR_process_vm_writev partial(peek::process_vm_writev, "As process_vm_readv.")
    __NR_set_mempolicy partial(numa::set_mempolicy, "Any policy but the default is native. mbind sets one for a range.")
    __NR_shmat full(segment::shmat)
    __NR_shmctl partial(segment::shmctl, "The pid of a guest of another domain is given as its space's. So is the last one, after a detach by exit.")
    __NR_shmdt full(segment::shmdt)
    __NR_shmget full(segment::shmget)

    // Processes and threads.
    __NR_arch_prctl partial(prctl::arch_prctl, "Setting GS is native, and so is the instruction WRGSBASE. AMX and shadow stacks are not offered.")
    __NR_clone partial(clone::clone, "New namespaces are native. So is CLONE_SIGHAND without CLONE_THREAD, and in a process with one thread CLONE_VM with CLONE_UNTRACED.")
    __NR_clone3 partial(clone::clone3, "As clone. set_tid and CLONE_INTO_CGROUP are native too.")
    __NR_execve partial(exec::execve, "ELF files for x86, and #! scripts. Programs that gain privileges, and 32-bit ones, run on plain Linux. A running program's file can be written from outside the pod. One that is open for writing is refused only if it is local, and the pod's user owns it or is root.")
    __NR_execveat partial(exec::execveat, "As execve.")
    __NR_exit full(exec::exit)
    __NR_exit_group full(exec::exit_group)
    __NR_fork full(clone::fork)
    __NR_getpgid full(ids::getpgid)
    __NR_getpgrp full(ids::getpgrp)
    __NR_getpid full(ids::getpid)
    __NR_getppid full(ids::getppid)
    __NR_getrlimit full(limits::getrlimit)
    __NR_getsid full(ids::getsid)
    __NR_gettid partial(ids::gettid, "Thread ids other than the pid exist only inside the pod, and change when a process leaves it.")
    __NR_kcmp partial(compare::kcmp, "Files, memory, descriptor tables, directories and signal actions, within the pod.")
    __NR_personality partial(prctl::personality, "With ADDR_NO_RANDOMIZE, addresses depend on which neighbours a program has. Other personalities are native.")
    __NR_pidfd_getfd full(pidfd::pidfd_getfd)
    __NR_pidfd_open partial(pidfd::pidfd_open, "One for a process outside the pod can be polled and signalled, and no more.")
    __NR_pidfd_send_signal partial(pidfd::pidfd_send_signal, "No flags.")
    __NR_prctl partial(prctl::prctl, "Seccomp and Syscall User Dispatch are native. Other options that act on the whole address space are refused.")
    __NR_prlimit64 full(limits::prlimit64)
    __NR_rseq declined(ENOSYS, "Threads share host threads, so the kernel's sequences would not hold.")
    __NR_set_tid_address full(ids::set_tid_address)
    __NR_setpgid full(ids::setpgid)
    __NR_setrlimit full(limits::setrlimit)
    __NR_setsid full(ids::setsid)
    __NR_unshare partial(clone::unshare, "New namespaces are native.")
    __NR_vfork full(clone::vfork)
    __NR_wait4 partial(wait::wait4, "Usage is as in getrusage.")
    __NR_waitid partial(wait::waitid, "As wait4.")

    // Signals.
    __NR_kill partial(kill::kill, "A pid of -1 reaches only the pod's own processes.")
    __NR_pause full(signal::pause)
    __NR_restart_syscall full(signal::restart_syscall)
    __NR_rt_sigaction full(signal::rt_sigaction)
    __NR_rt_sigpending full(signal::rt_sigpending)
    __NR_rt_sigprocmask full(signal::rt_sigprocmask)
    __NR_rt_sigqueueinfo full(kill::rt_sigqueueinfo)
    __NR_rt_sigreturn full(signal::rt_sigreturn)
    __NR_rt_sigsuspend full(signal::rt_sigsuspend)
    __NR_rt_sigtimedwait full(signal::rt_sigtimedwait)
    __NR_rt_tgsigqueueinfo partial(kill::rt_tgsigqueueinfo, "Only for threads in the pod.")
    __NR_sigaltstack full(signal::sigaltstack)
    __NR_signalfd full(signal::signalfd)
    __NR_signalfd4 full(signal::signalfd4)
    __NR_tgkill full(kill::tgkill)
    __NR_tkill full(kill::tkill)

    // Scheduling.
    __NR_getcpu full(scheduling::getcpu)
    __NR_getpriority partial(scheduling::getpriority, "Of a group or a user, only the tasks in the pod count.")
    __NR_sched_get_priority_max full(scheduling::sched_get_priority_max)
    __NR_sched_get_priority_min full(scheduling::sched_get_priority_min)
    __NR_sched_getaffinity full(scheduling::sched_getaffinity)
    __NR_sched_getattr full(scheduling::sched_getattr)
    __NR_sched_getparam full(scheduling::sched_getparam)
    __NR_sched_getscheduler full(scheduling::sched_getscheduler)
    __NR_ioprio_get partial(ioprio::ioprio_get, "Asking about a group or a user is native.")
    __NR_ioprio_set partial(ioprio::ioprio_set, "Native, and only for the caller's own threads.")
    __NR_sched_rr_get_interval partial(scheduling::sched_rr_get_interval, "Every policy has the same time slice.")
    __NR_sched_setaffinity partial(scheduling::sched_setaffinity, "A task in the pod is kept within the pod's own CPUs.")
    __NR_sched_setattr partial(scheduling::sched_setattr, "As sched_setscheduler. No deadlines, custom slices or utilisation clamps.")
    __NR_sched_setparam partial(scheduling::sched_setparam, "Real-time priorities all mean the latency class.")
    __NR_sched_setscheduler partial(scheduling::sched_setscheduler, "A policy picks one of three classes, which count only inside the pod.")
    __NR_setpriority partial(scheduling::setpriority, "A nice value weighs a thread against others of the pod, and not against processes outside.")
    __NR_sched_yield full(scheduling::sched_yield)

    // Files.
    __NR_access full(files::status::access)
    __NR_cachestat partial(files::storage::cachestat, "Only for the host's files.")
    __NR_chdir full(files::directories::chdir)
    __NR_chmod full(files::metadata::chmod)
    __NR_chown full(files::metadata::chown)
    __NR_chroot partial(files::directories::chroot, "The pod must have been started with CAP_SYS_CHROOT.")
    __NR_close full(files::descriptors::close)
    __NR_close_range full(files::descriptors::close_range)
    __NR_copy_file_range full(files::splice::copy_file_range)
    __NR_creat full(files::open::creat)
    __NR_dup full(files::descriptors::dup)
    __NR_dup2 full(files::descriptors::dup2)
    __NR_dup3 full(files::descriptors::dup3)
    __NR_faccessat full(files::status::faccessat)
    __NR_faccessat2 full(files::status::faccessat2)
    __NR_fadvise64 full(files::storage::fadvise64)
    __NR_fallocate full(files::storage::fallocate)
    __NR_fchdir full(files::directories::fchdir)
    __NR_fchmod partial(files::metadata::fchmod, "Not for a guest's files in /proc.")
    __NR_fchmodat full(files::metadata::fchmodat)
    __NR_fchmodat2 full(files::metadata::fchmodat2)
    __NR_fchown partial(files::metadata::fchown, "Not for a guest's files in /proc.")
    __NR_fchownat full(files::metadata::fchownat)
    __NR_fcntl partial(files::control::fcntl, "Leases and F_NOTIFY are native. A file's owner must be in the pod.")
    __NR_fdatasync full(files::storage::fdatasync)
    __NR_fgetxattr full(files::attributes::fgetxattr)
    __NR_flistxattr full(files::attributes::flistxattr)
    __NR_flock partial(files::control::flock, "A lock on one of the pod's own pipes holds only inside the pod.")
    __NR_fremovexattr full(files::attributes::fremovexattr)
    __NR_fsetxattr full(files::attributes::fsetxattr)
    __NR_fstat full(files::status::fstat)
    __NR_fstatfs full(files::status::fstatfs)
    __NR_fsync full(files::storage::fsync)
    __NR_ftruncate full(files::storage::ftruncate)
    __NR_futimesat full(files::metadata::futimesat)
    __NR_getcwd full(files::directories::getcwd)
    __NR_getdents full(files::directories::getdents)
    __NR_getdents64 full(files::directories::getdents64)
    __NR_getxattr full(files::attributes::getxattr)
    __NR_getxattrat full(files::attributes::getxattrat)
    __NR_inotify_add_watch full(files::open::inotify_add_watch)
    __NR_inotify_init full(files::open::inotify_init)
    __NR_inotify_init1 full(files::open::inotify_init1)
    __NR_inotify_rm_watch full(files::open::inotify_rm_watch)
    __NR_ioctl partial(files::control::ioctl, "Terminal, file and block device requests with flat arguments. Others get ENOTTY.")
    __NR_lchown full(files::metadata::lchown)
    __NR_lgetxattr full(files::attributes::lgetxattr)
    __NR_link full(files::directories::link)
    __NR_linkat full(files::directories::linkat)
    __NR_listxattr full(files::attributes::listxattr)
    __NR_listxattrat full(files::attributes::listxattrat)
    __NR_llistxattr full(files::attributes::llistxattr)
    __NR_lremovexattr full(files::attributes::lremovexattr)
    __NR_lseek full(files::transfer::lseek)
    __NR_lsetxattr full(files::attributes::lsetxattr)
    __NR_lstat full(files::status::lstat)
    __NR_memfd_create full(files::open::memfd_create)
    __NR_mkdir full(files::directories::mkdir)
    __NR_mkdirat full(files::directories::mkdirat)
    __NR_mknod full(files::directories::mknod)
    __NR_mknodat full(files::directories::mknodat)
    __NR_name_to_handle_at declined(EOPNOTSUPP, "A handle could be opened outside the guest's root.")
    __NR_newfstatat full(files::status::newfstatat)
    __NR_open full(files::open::open)
    __NR_openat full(files::open::openat)
    __NR_openat2 full(files::open::openat2)
    __NR_pread64 full(files::transfer::pread64)
    __NR_preadv full(files::transfer::preadv)
    __NR_preadv2 full(files::transfer::preadv2)
    __NR_pwrite64 full(files::transfer::pwrite64)
    __NR_pwritev full(files::transfer::pwritev)
    __NR_pwritev2 full(files::transfer::pwritev2)
    __NR_read full(files::transfer::read)
    __NR_readahead full(files::storage::readahead)
    __NR_readlink full(files::status::readlink)
    __NR_readlinkat full(files::status::readlinkat)
    __NR_readv full(files::transfer::readv)
    __NR_removexattr full(files::attributes::removexattr)
    __NR_removexattrat full(files::attributes::removexattrat)
    __NR_rename full(files::directories::rename)
    __NR_renameat full(files::directories::renameat)
    __NR_renameat2 full(files::directories::renameat2)
    __NR_rmdir full(files::directories::rmdir)
    __NR_sendfile full(files::splice::sendfile)
    __NR_setxattr full(files::attributes::setxattr)
    __NR_setxattrat full(files::attributes::setxattrat)
    __NR_splice partial(files::splice::splice, "The bytes are copied.")
    __NR_stat full(files::status::stat)
    __NR_statfs full(files::status::statfs)
    __NR_statx full(files::status::statx)
    __NR_symlink full(files::directories::symlink)
    __NR_symlinkat full(files::directories::symlinkat)
    __NR_sync full(files::storage::sync)
    __NR_sync_file_range full(files::storage::sync_file_range)
    __NR_syncfs full(files::storage::syncfs)
    __NR_tee partial(files::splice::tee, "The bytes are copied.")
    __NR_truncate full(files::storage::truncate)
    __NR_umask full(files::directories::umask)
    __NR_unlink full(files::directories::unlink)
    __NR_unlinkat full(files::directories::unlinkat)
    __NR_utime full(files::metadata::utime)
    __NR_utimensat full(files::metadata::utimensat)
    __NR_utimes full(files::metadata::utimes)
    __NR_vmsplice partial(files::splice::vmsplice, "The bytes are copied.")
    __NR_write full(files::transfer::write)
    __NR_writev full(files::transfer::writev)

    // Semaphores and message queues.
    __NR_mq_getsetattr full(ipc::mq_getsetattr)
    __NR_mq_notify native(ENOSYS, "The host would signal the space. A queue can be polled instead.")
    __NR_mq_open full(ipc::mq_open)
    __NR_mq_timedreceive full(ipc::mq_timedreceive)
    __NR_mq_timedsend full(ipc::mq_timedsend)
    __NR_mq_unlink full(ipc::mq_unlink)
    __NR_msgctl partial(ipc::msgctl, "The pid of a guest of another domain is given as its space's.")
    __NR_msgget full(ipc::msgget)
    __NR_msgrcv full(ipc::msgrcv)
    __NR_msgsnd full(ipc::msgsnd)
    __NR_semctl partial(ipc::semctl, "As msgctl.")
    __NR_semget full(ipc::semget)
    __NR_semop full(ipc::semop)
    __NR_semtimedop full(ipc::semtimedop)

    // Credentials.
    __NR_capget full(credentials::capget)
    __NR_capset full(credentials::capset)
    __NR_getegid full(credentials::getegid)
    __NR_geteuid full(credentials::geteuid)
    __NR_getgid full(credentials::getgid)
    __NR_getgroups full(credentials::getgroups)
    __NR_getresgid full(credentials::getresgid)
    __NR_getresuid full(credentials::getresuid)
    __NR_getuid full(credentials::getuid)
    __NR_setfsgid full(credentials::setfsgid)
    __NR_setfsuid full(credentials::setfsuid)
    __NR_setgid full(credentials::setgid)
    __NR_setgroups full(credentials::setgroups)
    __NR_setregid full(credentials::setregid)
    __NR_setresgid full(credentials::setresgid)
    __NR_setresuid full(credentials::setresuid)
    __NR_setreuid full(credentials::setreuid)
    __NR_setuid full(credentials::setuid)

    // Sockets.
    __NR_accept full(sockets::connections::accept)
    __NR_accept4 full(sockets::connections::accept4)
    __NR_bind full(sockets::connections::bind)
    __NR_connect full(sockets::connections::connect)
    __NR_getpeername full(sockets::connections::getpeername)
    __NR_getsockname full(sockets::connections::getsockname)
    __NR_getsockopt partial(sockets::connections::getsockopt, "No options that make descriptors or follow pointers, such as SO_PEERPIDFD and the firewall's.")
    __NR_listen full(sockets::connections::listen)
    __NR_recvfrom full(sockets::messages::recvfrom)
    __NR_recvmmsg full(sockets::messages::recvmmsg)
    __NR_recvmsg full(sockets::messages::recvmsg)
    __NR_sendmmsg full(sockets::messages::sendmmsg)
    __NR_sendmsg partial(sockets::messages::sendmsg, "Some of the monitor's own files cannot be passed out of the pod.")
    __NR_sendto full(sockets::messages::sendto)
    __NR_setsockopt partial(sockets::connections::setsockopt, "No options that take descriptors or follow pointers, such as SO_ATTACH_BPF and the firewall's.")
    __NR_shutdown full(sockets::connections::shutdown)
    __NR_socket partial(sockets::connections::socket, "Multipath TCP is refused, so programs take plain TCP.")
    __NR_socketpair full(sockets::connections::socketpair)

    // Polling, pipes and futexes.
    __NR_epoll_create full(epoll::epoll_create)
    __NR_epoll_create1 full(epoll::epoll_create1)
    __NR_epoll_ctl full(epoll::epoll_ctl)
    __NR_epoll_pwait full(epoll::epoll_pwait)
    __NR_epoll_pwait2 full(epoll::epoll_pwait2)
    __NR_epoll_wait full(epoll::epoll_wait)
    __NR_eventfd full(pipe::eventfd)
    __NR_eventfd2 full(pipe::eventfd2)
    __NR_futex partial(futex::futex, "A lock's owner inherits no priority. In a file or a System V segment, no requeueing to such a lock, and no handing it to a process outside the pod.")
    __NR_futex_requeue full(futex::futex_requeue)
    __NR_futex_wait full(futex::futex_wait)
    __NR_futex_waitv partial(futex::futex_waitv, "A word in a file, in a System V segment or shared with another domain is native.")
    __NR_futex_wake full(futex::futex_wake)
    __NR_get_robust_list full(futex::get_robust_list)
    __NR_pipe full(pipe::pipe)
    __NR_pipe2 full(pipe::pipe2)
    __NR_poll full(poll::poll)
    __NR_ppoll full(poll::ppoll)
    __NR_pselect6 full(poll::pselect6)
    __NR_select full(poll::select)
    __NR_set_robust_list full(futex::set_robust_list)

    // Clocks and timers.
    __NR_alarm full(timer::alarm)
    __NR_getitimer full(timer::getitimer)
    __NR_setitimer partial(timer::setitimer, "ITIMER_VIRTUAL counts the monitor's own code too.")
    __NR_timer_create partial(timer::timer_create, "No alarm clocks.")
    __NR_timer_delete full(timer::timer_delete)
    __NR_timer_getoverrun full(timer::timer_getoverrun)
    __NR_timer_gettime full(timer::timer_gettime)
    __NR_timer_settime partial(timer::timer_settime, "A timer signals at most every 20 microseconds; the rest are overruns.")
    __NR_timerfd_create partial(timer::timerfd_create, "No alarm clocks.")
    __NR_timerfd_gettime full(timer::timerfd_gettime)
    __NR_timerfd_settime full(timer::timerfd_settime)
    __NR_adjtimex full(clock::adjtimex)
    __NR_clock_adjtime full(clock::clock_adjtime)
    __NR_clock_getres full(clock::clock_getres)
    __NR_clock_gettime partial(clock::clock_gettime, "CPU-time clocks exist only for processes in the pod. No clock devices.")
    __NR_clock_nanosleep partial(clock::clock_nanosleep, "No alarm clocks.")
    __NR_clock_settime full(clock::clock_settime)
    __NR_getrusage partial(clock::getrusage, "The monitor's own code counts as user time. Faults and blocks go to whichever thread of a worker was running, a millisecond at a time.")
    __NR_gettimeofday full(clock::gettimeofday)
    __NR_nanosleep full(clock::nanosleep)
    __NR_settimeofday full(clock::settimeofday)
    __NR_time full(clock::time)
    __NR_times partial(clock::times, "The monitor's own code counts as user time.")

    // The system.
    __NR_getrandom full(system::getrandom)
    __NR_sysinfo full(system::sysinfo)
    __NR_sethostname full(system::sethostname)
    __NR_setdomainname full(system::setdomainname)
    __NR_uname full(system::uname)

    // Asynchronous I/O.
    __NR_io_cancel full(aio::io_cancel)
    __NR_io_destroy full(aio::io_destroy)
    __NR_io_getevents full(aio::io_getevents)
    __NR_io_pgetevents full(aio::io_pgetevents)
    __NR_io_setup partial(aio::io_setup, "Events come only by syscall, not through the context's ring. fs.aio-max-nr counts for each process.")
    __NR_io_submit partial(aio::io_submit, "Under RLIMIT_FSIZE, a write has the priority of its process.")
    __NR_io_uring_enter partial(uring::io_uring_enter, "The operations that the probe reports: see asynchronous-io.md.")
    __NR_io_uring_register partial(uring::io_uring_register, "The probe, files, buffers, rings of buffers and an eventfd.")
    __NR_io_uring_setup partial(uring::io_uring_setup, "No polled I/O, large entries, disabled rings or rings in the caller's own memory.")

    // What no monitor can give.
    __NR_ptrace native(EPERM, "Guests share host threads, so the tracer and the traced both move. `sinter trace` needs no move.", ptrace::ptrace)
    __NR_userfaultfd native(ENOSYS, "It would act on the whole space.")
    __NR_modify_ldt native(ENOSYS, "It would act on the whole space.")
    __NR_set_thread_area native(ENOSYS, "It would act on the whole space.")
    __NR_get_thread_area native(ENOSYS, "It would act on the whole space.")
    __NR_iopl native(ENOSYS, "It would act on the whole space.")
    __NR_ioperm native(ENOSYS, "It would act on the whole space.")
    __NR_perf_event_open native(ENOSYS, "It would act on the whole space.")
    __NR_migrate_pages native(ENOSYS, "It would act on the whole space.")
    __NR_move_pages native(ENOSYS, "It would act on the whole space.")
    __NR_set_mempolicy_home_node native(ENOSYS, "It would act on the whole space.")
    __NR_process_mrelease native(ENOSYS, "It would act on the whole space.")
    __NR_remap_file_pages native(ENOSYS, "It would act on the whole space.")
    __NR_memfd_secret native(ENOSYS, "It would act on the whole space.")
    __NR_map_shadow_stack native(ENOSYS, "It would act on the whole space.")
    __NR_mseal declined(ENOSYS, "It is new in Linux, so programs do without it.")
    __NR_landlock_create_ruleset native(ENOSYS, "It would act on the whole space.")
    __NR_landlock_add_rule native(ENOSYS, "It would act on the whole space.")
    __NR_landlock_restrict_self native(ENOSYS, "It would act on the whole space.")
    __NR_mount native(EPERM, "The guests of a domain share their mounts and namespaces.")
    __NR_umount2 native(EPERM, "The guests of a domain share their mounts and namespaces.")
    __NR_pivot_root native(EPERM, "The guests of a domain share their mounts and namespaces.")
    __NR_setns native(EPERM, "The guests of a domain share their mounts and namespaces.")
    __NR_open_tree native(EPERM, "The guests of a domain share their mounts and namespaces.")
    __NR_move_mount native(EPERM, "The guests of a domain share their mounts and namespaces.")
    __NR_fsopen native(EPERM, "The guests of a domain share their mounts and namespaces.")
    __NR_fsconfig native(EPERM, "The guests of a domain share their mounts and namespaces.")
    __NR_fsmount native(EPERM, "The guests of a domain share their mounts and namespaces.")
    __NR_fspick native(EPERM, "The guests of a domain share their mounts and namespaces.")
    __NR_mount_setattr native(EPERM, "The guests of a domain share their mounts and namespaces.")
    __NR_reboot native(EPERM, "It administers the machine, which no monitor may.")
    __NR_swapon native(EPERM, "It administers the machine, which no monitor may.")
    __NR_swapoff native(EPERM, "It administers the machine, which no monitor may.")
    __NR_init_module native(EPERM, "It administers the machine, which no monitor may.")
    __NR_finit_module native(EPERM, "It administers the machine, which no monitor may.")
    __NR_delete_module native(EPERM, "It administers the machine, which no monitor may.")
    __NR_kexec_load native(EPERM, "It administers the machine, which no monitor may.")
    __NR_kexec_file_load native(EPERM, "It administers the machine, which no monitor may.")
    __NR_acct native(EPERM, "It administers the machine, which no monitor may.")
    __NR_quotactl native(EPERM, "It administers the machine, which no monitor may.")
    __NR_quotactl_fd native(EPERM, "It administers the machine, which no monitor may.")
    __NR_syslog native(EPERM, "It administers the machine, which no monitor may.")
    __NR_vhangup native(EPERM, "It administers the machine, which no monitor may.")
    __NR_bpf native(EPERM, "It administers the machine, which no monitor may.")
    __NR_fanotify_init native(EPERM, "It administers the machine, which no monitor may.")
    __NR_fanotify_mark native(EPERM, "It administers the machine, which no monitor may.")
    __NR_open_by_handle_at native(EPERM, "It administers the machine, which no monitor may.")
    __NR_seccomp native(ENOSYS, "Only the kernel can hold a filter against hostile code.")
    __NR_listmount declined(ENOSYS, "It is new in Linux, so programs do without it.")
    __NR_statmount declined(ENOSYS, "It is new in Linux, so programs do without it.")
    __NR_open_tree_attr declined(ENOSYS, "It is new in Linux, so programs do without it.")
    __NR_lsm_get_self_attr declined(ENOSYS, "It is new in Linux, so programs do without it.")
    __NR_lsm_set_self_attr declined(ENOSYS, "It is new in Linux, so programs do without it.")
    __NR_lsm_list_modules declined(ENOSYS, "It is new in Linux, so programs do without it.")
    __NR_sysfs unsupported(ENOSYS, "It is obsolete.")
    __NR_ustat unsupported(ENOSYS, "It is obsolete.")
    __NR_add_key declined(ENOSYS, "Keyrings belong to host threads, which guests share.")
    __NR_request_key declined(ENOSYS, "Keyrings belong to host threads, which guests share.")
    __NR_keyctl declined(ENOSYS, "Keyrings belong to host threads, which guests share.")
};

/// The row for a number.
pub fn row(number: u32) -> Option<&'static Row> {
    ROWS.iter().find(|row| row.number == number)
}

pub(super) static HANDLERS: [fn(&mut Task) -> Result<usize>; NUMBERS] = {
    let mut handlers = [super::unknown as fn(&mut Task) -> Result<usize>; NUMBERS];
    let (mut taken, mut index) = ([false; NUMBERS], 0);
    while index < ROWS.len() {
        let number = ROWS[index].number as usize;
        assert!(!taken[number], "a syscall has two rows");
        (handlers[number], taken[number]) = (ROWS[index].handler, true);
        index += 1;
    }
    handlers
};
