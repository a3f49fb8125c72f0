//! Links used from several address spaces, which share the heap and the descriptor table as a pod's do.

use crate::memif::{connect, listen, options};
use crate::network::{Network, datagram, open, run, udp};
use crate::packet::{self, at};
use crate::support::{await_event, eventually, next_frame, send_now};
use sinter_nic::{Area, Event, Nic, Protocol, Role};
use std::alloc::{GlobalAlloc, Layout};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use tempfile::tempdir;

const HEAP_BYTES: usize = 1 << 30;

/// A heap in shared memory that never frees. Its first word counts what is taken.
struct SharedHeap(OnceLock<usize>);

#[global_allocator]
static HEAP: SharedHeap = SharedHeap(OnceLock::new());

// SAFETY: the atomic count hands out each aligned range of the mapping once, in all address spaces.
unsafe impl GlobalAlloc for SharedHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping replaces nothing.
        let map = || unsafe { libc::mmap(std::ptr::null_mut(), HEAP_BYTES, 3, flags, -1, 0) } as usize;
        let base = *self.0.get_or_init(map);
        let bytes = layout.size() + layout.align();
        // SAFETY: the first word is mapped for ever and only used here.
        let end = 8 + bytes + unsafe { AtomicUsize::from_ptr(base as _) }.fetch_add(bytes, Ordering::Relaxed);
        if end > HEAP_BYTES { std::ptr::null_mut() } else { (base + end - bytes).next_multiple_of(layout.align()) as _ }
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}

/// Runs `work` in a new address space. Returns a function that waits for it and gives its wait status.
fn fork(work: impl FnOnce()) -> impl FnOnce() -> i32 + 'static {
    // SAFETY: the child has only this thread, takes no lock unless it fails, and leaves by `_exit`.
    let pid = unsafe { libc::syscall(libc::SYS_clone, libc::CLONE_FILES | libc::SIGCHLD, 0, 0, 0, 0) } as i32;
    if pid == 0 {
        let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err();
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(failed.into()) }
    }
    move || {
        let pid = rustix::process::Pid::from_raw(pid).unwrap();
        rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::empty()).unwrap().unwrap().1.as_raw()
    }
}

pub fn a_fork_serves_clients_that_come_later() {
    let folder = tempdir().unwrap();
    let mut server = listen(&folder);
    let echo = fork(|| {
        for _ in 0..3 {
            let frame = next_frame(&mut server.queues[0].receiver);
            send_now(&mut server.queues[0], &frame);
        }
    });
    let mut client = None;
    for round in 0..3 {
        if client.take().is_some() {
            await_event(&mut server.link, |event| matches!(event, Event::Down(_)));
        }
        let queue = &mut client.insert(connect(&mut server.link, &folder)).queues[0];
        send_now(queue, &[round; 60]);
        assert_eq!(next_frame(&mut queue.receiver), [round; 60]);
    }
    assert_eq!(echo(), 0);
    send_now(&mut server.queues[0], &[9; 60]);
    assert_eq!(next_frame(&mut client.unwrap().queues[0].receiver), [9; 60]);
}

pub fn a_peers_memory_gets_the_key() {
    // SAFETY: a new key changes no mapping.
    let key = unsafe { libc::syscall(libc::SYS_pkey_alloc, 0, 0) } as u32;
    let folder = tempdir().unwrap();
    let mut server = Nic::memif(options(Role::Server, &folder), Area::reserve(None, Some(key)).unwrap()).unwrap();
    let _client = connect(&mut server.link, &folder);
    send_now(&mut server.queues[0], &[0; 60]);
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let key_of = |entry: &str| entry.split("ProtectionKey:").nth(1)?.split_whitespace().next()?.parse().ok();
    assert!(maps.split("memfd:sinter-memif").skip(1).any(|entry| key_of(entry) == Some(key)));
}

pub fn a_fork_uses_the_interface() {
    let network = Network::new("");
    let mut nic = Box::new(open());
    let steer = fork(|| nic.link.steer(Protocol::Udp, at("192.0.2.1", 7)).unwrap());
    assert_eq!(steer(), 0);
    let echo = fork(|| {
        let frame = next_frame(&mut nic.queues[0].receiver);
        send_now(&mut nic.queues[0], &packet::udp(at("192.0.2.1", 7), at("192.0.2.2", 10), &frame[42..]));
    });
    let client = network.far(|| udp("192.0.2.2:10"));
    client.send_to(b"fork", "192.0.2.1:7").unwrap();
    assert_eq!((datagram(&client), echo()), (b"fork".into(), 0));
    crate::interface::exchange(&network, &mut nic, 2, 2, 100);
}

pub fn a_killed_owner_leaves_the_interface_as_it_was() {
    let network = Network::new("");
    let state = || run("ip -d link show near0; ethtool -k near0") + &network.far(|| run("ethtool -k far0"));
    let before = state();
    let owner = fork(|| {
        // SAFETY: this process has one thread, and goes on using only descriptors that it opens from here on.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::FILES) }.unwrap();
        let _nic = open();
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
    });
    assert_eq!(owner(), libc::SIGKILL);
    eventually(|| state() == before);
    crate::interface::exchange(&network, &mut open(), 2, 2, 100);
}
