//! What this crate asks of the kernel.

use linux_raw_sys::general as nr;
use linux_raw_sys::net::{SOL_PACKET, SOL_SOCKET, SOL_XDP};
use sinter_seccomp::Entry;

use crate::sys::SIOCETHTOOL;
use crate::xdp::bpf;

/// Every syscall that this crate makes, for a seccomp allow-list.
pub const HOST_CALLS: &[Entry] = &[
    Entry::call(nr::__NR_accept4),
    Entry::call(nr::__NR_bind),
    Entry::call(nr::__NR_capget),
    Entry::call(nr::__NR_close),
    Entry::call(nr::__NR_connect),
    Entry::call(nr::__NR_epoll_create1),
    Entry::call(nr::__NR_epoll_ctl),
    Entry::call(nr::__NR_epoll_pwait),
    Entry::call(nr::__NR_epoll_pwait2),
    Entry::call(nr::__NR_eventfd2),
    Entry::call(nr::__NR_fstat),
    Entry::call(nr::__NR_fstatfs),
    Entry::call(nr::__NR_ftruncate),
    Entry::call(nr::__NR_getcwd),
    Entry::call(nr::__NR_listen),
    Entry::call(nr::__NR_memfd_create),
    Entry::call(nr::__NR_mmap),
    Entry::call(nr::__NR_munmap),
    Entry::call(nr::__NR_newfstatat),
    Entry::call(nr::__NR_openat),
    Entry::call(nr::__NR_pkey_mprotect),
    Entry::call(nr::__NR_ppoll),
    Entry::call(nr::__NR_pread64),
    Entry::call(nr::__NR_prlimit64),
    Entry::call(nr::__NR_pwrite64),
    Entry::call(nr::__NR_read),
    Entry::call(nr::__NR_recvfrom),
    Entry::call(nr::__NR_recvmsg),
    Entry::call(nr::__NR_sendmsg),
    Entry::call(nr::__NR_sendto),
    Entry::call(nr::__NR_socket),
    Entry::call(nr::__NR_timerfd_create),
    Entry::call(nr::__NR_timerfd_settime),
    Entry::call(nr::__NR_unlinkat),
    Entry::call(nr::__NR_write),
    Entry::call(nr::__NR_writev),
    Entry::operation(nr::__NR_bpf, bpf::MAP_CREATE as u32),
    Entry::operation(nr::__NR_bpf, bpf::MAP_UPDATE_ELEM as u32),
    Entry::operation(nr::__NR_bpf, bpf::MAP_DELETE_ELEM as u32),
    Entry::operation(nr::__NR_bpf, bpf::PROG_LOAD as u32),
    Entry::operation(nr::__NR_bpf, bpf::LINK_CREATE as u32),
    Entry::operation(nr::__NR_fcntl, nr::F_ADD_SEALS),
    Entry::operation(nr::__NR_fcntl, nr::F_GET_SEALS),
    Entry::operation(nr::__NR_fcntl, nr::F_SETFL),
    Entry::operation(nr::__NR_getsockopt, SOL_PACKET),
    Entry::operation(nr::__NR_getsockopt, SOL_SOCKET),
    Entry::operation(nr::__NR_getsockopt, SOL_XDP),
    Entry::operation(nr::__NR_ioctl, SIOCETHTOOL as u32),
    Entry::operation(nr::__NR_setsockopt, SOL_PACKET),
    Entry::operation(nr::__NR_setsockopt, SOL_SOCKET),
    Entry::operation(nr::__NR_setsockopt, SOL_XDP),
];
