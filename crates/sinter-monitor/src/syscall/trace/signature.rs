//! The forms of each syscall's arguments.

use alloc::vec::Vec;

use linux_raw_sys::general::{__O_TMPFILE, O_CREAT};

use super::form::Form::{self, *};
use super::form::OPEN;
use super::names::*;
use crate::syscall::{Kind, Row};

const SIGNAL: Form = OneOf(SIGNALS);
const SOCKET_TYPE: Form = Mixed(0xf, SOCKET_TYPES, SOCKET_FLAGS);

/// The types of the handler's parameters say how to show a call, where the list below knows no better.
pub fn of(row: &Row, registers: &[u64; 6]) -> Vec<Form> {
    let plain = row.arguments.iter().map(|kind| match kind {
        Kind::Fd | Kind::Int => Int,
        Kind::Address => Pointer,
        Kind::Unsigned => Hex32,
        Kind::Long => Long,
        Kind::Size => Size,
    });
    let known = leading(row.name);
    let mut forms: Vec<_> = known.iter().copied().chain(plain.skip(known.len())).collect();
    // The mode means something only when a file is made.
    if matches!(row.name, "open" | "openat") && registers[forms.len() - 2] as u32 & (O_CREAT | __O_TMPFILE) == 0 {
        forms.pop();
    }
    forms
}

/// The forms of a call's first arguments.
fn leading(name: &str) -> &'static [Form] {
    match name {
        "read" | "pread64" => &[Int, Out, Size],
        "write" | "pwrite64" => &[Int, In, Size],
        "readv" | "preadv" | "preadv2" => &[Int, OutVector, Int],
        "writev" | "pwritev" | "pwritev2" => &[Int, InVector, Int],
        "lseek" => &[Int, Long, OneOf(WHENCES)],
        "fcntl" => &[Int, OneOf(FCNTLS), Hex],
        "ioctl" => &[Int, OneOf(IOCTLS), Hex],
        "pipe" => &[OutPair],
        "pipe2" => &[OutPair, Bits(OPEN_FLAGS)],

        "open" => &[Path, OPEN, Mode],
        "openat" => &[Dir, Path, OPEN, Mode],
        "access" => &[Path, Bits(RIGHTS)],
        "faccessat" | "faccessat2" => &[Dir, Path, Bits(RIGHTS)],
        "newfstatat" => &[Dir, Path, Pointer, Bits(AT_FLAGS)],
        "statx" | "unlinkat" => &[Dir, Path, Bits(AT_FLAGS)],
        "readlink" => &[Path, Out, Int],
        "readlinkat" => &[Dir, Path, Out, Int],
        "getcwd" | "getrandom" => &[Out, Size],
        "umask" => &[Mode],
        "chmod" | "creat" | "mkdir" | "mknod" => &[Path, Mode],
        "fchmodat" | "fchmodat2" | "mkdirat" | "mknodat" => &[Dir, Path, Mode],
        "chdir" | "chown" | "chroot" | "lchown" | "lstat" | "memfd_create" | "rmdir" | "stat" | "statfs"
        | "truncate" | "unlink" | "utime" | "utimes" | "listxattr" | "llistxattr" => &[Path],
        "link" | "rename" | "symlink" | "getxattr" | "lgetxattr" | "setxattr" | "lsetxattr" => &[Path, Path],
        "fchownat" | "inotify_add_watch" | "openat2" | "utimensat" => &[Dir, Path],
        "linkat" | "renameat" | "renameat2" => &[Dir, Path, Dir, Path],
        "symlinkat" => &[Path, Dir, Path],

        "mmap" => &[Pointer, Size, Bits(PROTECTIONS), Bits(MAP_FLAGS), Int, Hex],
        "mprotect" => &[Pointer, Size, Bits(PROTECTIONS)],
        "madvise" => &[Pointer, Size, OneOf(ADVICE)],
        "brk" | "mremap" | "munmap" => &[Pointer],

        "clone" => &[Mixed(0xff, SIGNALS, CLONE_FLAGS), Pointer, Pointer, Pointer, Pointer],
        "execve" => &[Path, Strings],
        "execveat" => &[Dir, Path, Strings],
        "exit" | "exit_group" => &[Int],
        "wait4" => &[Int, Pointer, Bits(WAIT_FLAGS)],
        "kill" | "tkill" | "pidfd_send_signal" => &[Int, SIGNAL],
        "tgkill" => &[Int, Int, SIGNAL],
        "rt_sigaction" => &[SIGNAL],
        "rt_sigprocmask" => &[OneOf(MASK_CHANGES)],
        "futex" => &[Pointer, Mixed(0x7f, FUTEX_OPERATIONS, FUTEX_FLAGS), Int, Pointer],
        "nanosleep" => &[InTime],
        "clock_gettime" | "timerfd_create" => &[OneOf(CLOCKS)],
        "clock_nanosleep" => &[OneOf(CLOCKS), Int, InTime],

        "poll" => &[Pointer, Int],
        "ppoll" => &[Pointer, Int, InTime],
        "epoll_ctl" => &[Int, OneOf(EPOLL_CHANGES)],
        "socket" => &[OneOf(FAMILIES), SOCKET_TYPE, Int],
        "socketpair" => &[OneOf(FAMILIES), SOCKET_TYPE, Int, OutPair],
        "bind" | "connect" => &[Int, InAddress, Int],
        "listen" => &[Int, Int],
        "accept" | "getpeername" | "getsockname" => &[Int, OutAddress],
        "accept4" => &[Int, OutAddress, Pointer, Bits(SOCKET_FLAGS)],
        "sendto" => &[Int, In, Size, Bits(MESSAGE_FLAGS), InAddress, Int],
        "recvfrom" => &[Int, Out, Size, Bits(MESSAGE_FLAGS), OutAddress],
        "sendmsg" => &[Int, InMessage, Bits(MESSAGE_FLAGS)],
        "recvmsg" => &[Int, OutMessage, Bits(MESSAGE_FLAGS)],
        "setsockopt" => &[Int, OneOf(LEVELS), Int, In, Int],
        "getsockopt" => &[Int, OneOf(LEVELS), Int],
        "shutdown" => &[Int, OneOf(SHUTDOWNS)],
        _ => &[],
    }
}
