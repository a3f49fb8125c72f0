//! A parent and its child in different domains.
//!
//! A socket joins the child to a *proxy* in the parent's tree: a process with no threads, which only waits and pidfds
//! find. Every other call takes the child for an outsider, so the kernel decides what the two may do to each other. A
//! hang-up tells the parent that the child's domain has died, and the child that it has been reaped or is an orphan.
//!
//! Neither side trusts the other. A message only says what the sender could have brought about on Linux.

use alloc::boxed::Box;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use sinter_control::standin::{MESSAGE_BYTES, decode, encode};
use sinter_machine::sys::event::poll_now;
use sinter_machine::sys::{packet, process as host};
use sinter_machine::{Guard, HostFd, Lock};

use crate::abi::errno::{EAGAIN, ESRCH};
use crate::abi::{Events, Pid, Result};
use crate::host::reactor::{Listener, Watch};
use crate::process::exit::INIT;
use crate::process::tree::Tree;
use crate::process::{Change, Process, Usage};
use crate::sched::{self, Expire, Timer};
use crate::signal::{CORE_FLAG, SigInfo, SigSet, Signal};
use crate::space;

/// More messages than a socket holds. A peer that sends on while they are read causes another notification.
const MOST_AT_ONCE: usize = 1024;
/// How long a child's domain has to report its end, once its stand-in has been killed.
const LAST_WORDS_NS: u64 = 5_000_000_000;

#[derive(Serialize, Deserialize)]
enum Message {
    /// To the parent: the child has changed, with this wait status. The usage is its own and its children's.
    Changed(i32, Box<[Usage; 2]>),
    /// To the parent: the child has called exec.
    Executed,
    /// To the parent: this descendant of the child is an orphan. The relation to it is beside the message.
    Orphan(Pid),
    /// To the child: its parent has ended, and this one has adopted it.
    Adopted(Pid),
    /// To the parent: the child goes on to plain Linux, so a hang-up follows.
    Native,
    /// Either way: the child's stand-in has stopped, or has a new group or session.
    Look,
}

/// One end of the socket. The node in the tree owns it, and it is read only under the tree's lock.
pub(in crate::process) struct Relation {
    watch: Arc<Watch>,
    socket: Arc<HostFd>,
    process: Weak<Process>,
    /// At a proxy's end, a pidfd for the child's stand-in, and the timer that starts when that has died.
    pid: Option<(Arc<Watch>, Arc<HostFd>)>,
    last_words: Timer,
    /// Whether the child runs on plain Linux.
    is_native: AtomicBool,
    /// What did not fit in the socket: the last message of each kind.
    unsent: Lock<Vec<Vec<u8>>>,
}

impl Relation {
    /// The child's end.
    pub(super) fn new(socket: HostFd, child: &Arc<Process>) -> Result<Arc<Self>> {
        Self::with_pidfd(socket, child, None)
    }

    /// The parent's end, for the child's proxy. Where no pidfd can be had, the child's stand-in has died already.
    pub(super) fn for_proxy(socket: HostFd, proxy: &Arc<Process>) -> Result<Arc<Self>> {
        match host::open_pidfd(proxy.pid) {
            Err(ESRCH) => Self::with_pidfd(socket, proxy, None),
            pidfd => Self::with_pidfd(socket, proxy, Some(Arc::new(pidfd?))),
        }
    }

    fn with_pidfd(socket: HostFd, process: &Arc<Process>, pidfd: Option<Arc<HostFd>>) -> Result<Arc<Self>> {
        let (socket, process) = (Arc::new(socket), Arc::downgrade(process));
        let relation = Arc::new_cyclic(|this: &Weak<Self>| Self {
            watch: Watch::new(socket.clone(), this.clone()),
            socket,
            process,
            pid: pidfd.map(|pidfd| (Watch::new(pidfd.clone(), this.clone()), pidfd)),
            last_words: Timer::new(this.clone()),
            is_native: AtomicBool::new(false),
            unsent: Lock::default(),
        });
        // The home space outlasts the others.
        relation.pid.iter().try_for_each(|(watch, _)| watch.arm_in(space::home().scheduler(), Events::IN))?;
        relation.watch.arm_in(space::home().scheduler(), Events::IN | Events::OUT).map(|()| relation)
    }

    /// Gives `process` the end that `socket` is, on which messages may be waiting.
    pub(super) fn join(process: &Arc<Process>, socket: HostFd) -> Result<()> {
        let mut tree = process.pid_namespace.tree.lock();
        let make = if process.is_away() { Self::for_proxy } else { Self::new };
        make(socket, process).map(|relation| tree.relate(process.pid, relation))
    }

    pub(super) fn socket(&self) -> &HostFd {
        &self.socket
    }

    fn is_in(&self, tree: &Tree, process: &Process) -> bool {
        tree.nodes.get(&process.pid).and_then(|node| node.relation.as_deref()).is_some_and(|it| core::ptr::eq(it, self))
    }

    fn send(&self, message: &Message) {
        if let Ok(bytes) = encode(message, &mut [0; MESSAGE_BYTES]) {
            let mut unsent = self.unsent.lock();
            // A message's first byte says of which kind it is.
            unsent.retain(|earlier| earlier.first() != bytes.first());
            unsent.push(bytes.into());
        }
        self.flush();
    }

    fn flush(&self) {
        let mut unsent = self.unsent.lock();
        // Any other failure means a hang-up, which reading finds too.
        while unsent.first().is_some_and(|bytes| packet::send(&self.socket, bytes, &[], false) != Err(EAGAIN)) {
            unsent.remove(0);
        }
    }

    /// Tells the parent what has become of `child`.
    pub(in crate::process) fn report(&self, child: &Process, change: Change) {
        self.send(&Message::Changed(change.status(), [child.usage(), child.children_usage()].into()));
    }

    /// Tells the parent, over the child's end of a relation, that the child goes on to plain Linux.
    pub(super) fn say_native(socket: &HostFd) -> Result<()> {
        packet::send(socket, encode(&Message::Native, &mut [0; MESSAGE_BYTES]).map_err(|_| EAGAIN)?, &[], false)
    }

    /// Passes an orphan up, with the parent's end of its relation.
    pub(super) fn send_orphan(&self, pid: Pid, socket: &HostFd) -> Result<()> {
        let mut buffer = [0; MESSAGE_BYTES];
        packet::send(&self.socket, encode(&Message::Orphan(pid), &mut buffer).map_err(|_| EAGAIN)?, &[socket], false)
    }

    /// For a proxy's end: whether the child's pid has gone, and so may have become another's.
    pub(in crate::process) fn has_lost_pid(&self) -> bool {
        self.pid.as_ref().is_some_and(|(_, pidfd)| poll_now(pidfd, Events::IN.bits()) != 0)
    }

    /// Tells the child of its new parent.
    pub(in crate::process) fn tell_adopted(&self, parent: Pid) {
        self.send(&Message::Adopted(parent));
    }
}

impl Listener for Relation {
    fn notify(&self, _: Events) {
        let Some(process) = self.process.upgrade() else { return };
        self.flush();
        for _ in 0..MOST_AT_ONCE {
            let (tree, mut buffer) = (process.pid_namespace.tree.lock(), [0; MESSAGE_BYTES]);
            if !self.is_in(&tree, &process) {
                return;
            }
            let (length, mut descriptors) = match packet::receive(&self.socket, &mut buffer, false) {
                Err(EAGAIN) => break,
                other => other.unwrap_or_default(),
            };
            match (decode(&buffer[..length]).ok(), process.is_away()) {
                (Some(Message::Orphan(pid)), true) => {
                    drop(tree);
                    // A refusal hangs up, which makes it a plain orphan.
                    let _ = descriptors.pop().map(|socket| process.pass_orphan(pid, socket));
                }
                (Some(Message::Native), true) => {
                    self.is_native.store(true, Relaxed);
                    process.has_called_exec.store(true, Relaxed);
                }
                (None, true) if self.is_native.load(Relaxed) => break,
                (message, true) => process.hear_from_child(tree, message),
                (message, false) => process.hear_from_parent(tree, message),
            }
        }
        if self.has_lost_pid() {
            self.last_words.set_no_later_than(sched::now() + LAST_WORDS_NS);
        }
    }
}

impl Expire for Relation {
    fn expire(&self, _now: u64) {
        let Some(process) = self.process.upgrade() else { return };
        let tree = process.pid_namespace.tree.lock();
        if self.is_in(&tree, &process) {
            process.hear_from_child(tree, None);
        }
    }
}

/// The change that a wait status stands for. One that no process can have counts as a kill.
fn change_of(status: i32) -> Change {
    let stop = Signal::new(status >> 8).ok().filter(|&signal| SigSet::STOPPING.contains(signal));
    match (status, stop) {
        (0xffff, _) => Change::Continued,
        (_, Some(signal)) if status & 0xff == 0x7f => Change::Stopped(signal),
        _ if status & !0xff00 == 0 || Signal::new(status & !CORE_FLAG).is_ok() => Change::Ended(status),
        _ => Change::Ended(Signal::SIGKILL.number()),
    }
}

impl Process {
    fn tell_relative(&self, message: &Message) {
        if super::is_split() {
            let tree = self.pid_namespace.tree.lock();
            tree.nodes.get(&self.pid).and_then(|node| node.relation.as_ref()).inspect(|it| it.send(message));
        }
    }

    /// For a proxy: whether a signal to its pid could reach another process.
    pub(in crate::process) fn has_lost_pid(&self) -> bool {
        let tree = self.pid_namespace.tree.lock();
        tree.nodes
            .get(&self.pid)
            .is_some_and(|node| node.has_ended() || node.relation.as_ref().is_some_and(|it| it.has_lost_pid()))
    }

    /// For a proxy: whether the child runs on plain Linux.
    pub(super) fn is_native(&self) -> bool {
        let relation = self.pid_namespace.tree.lock().nodes.get(&self.pid).and_then(|node| node.relation.clone());
        // It may not have been read yet that the child has left.
        relation
            .inspect(|relation| relation.notify(Events::IN))
            .is_some_and(|relation| relation.is_native.load(Relaxed))
    }

    /// Has the other side look at the stand-in, if the process or its parent is in another domain.
    pub(in crate::process) fn have_relative_look(&self) {
        self.tell_relative(&Message::Look);
    }

    /// Tells a parent in another domain that the process has called exec.
    pub(in crate::process) fn tell_parent_of_exec(&self) {
        self.tell_relative(&Message::Executed);
    }

    fn take_group_from_host(&self, tree: &mut Tree) {
        if let (Ok(group), Ok(session)) = (host::group_of(self.pid), host::session_of(self.pid)) {
            self.session.store(session, Relaxed);
            tree.set_group(self, group);
        }
    }

    /// For a proxy: takes in what its real parent has found by waiting, if it runs on plain Linux.
    pub(in crate::process) fn hear_from_host(&self, status: i32, [user_us, system_us, peak_kib]: [u64; 3]) {
        let relation = self.pid_namespace.tree.lock().nodes.get(&self.pid).and_then(|node| node.relation.clone());
        let Some(relation) = relation else { return };
        // It may not have been read yet that the child has left.
        relation.notify(Events::IN);
        let mut tree = self.pid_namespace.tree.lock();
        if relation.is_native.load(Relaxed) && relation.is_in(&tree, self) {
            let [cpu_ns, system_ns] = [user_us.saturating_add(system_us), system_us].map(|us| us.min(1 << 50) * 1000);
            let usage = [Usage { cpu_ns, system_ns, peak_kib: peak_kib as usize, ..Usage::ZERO }, Usage::ZERO];
            self.take_group_from_host(&mut tree);
            self.hear_from_child(tree, Some(Message::Changed(status, usage.into())));
        }
    }

    /// For a proxy. `None` is a hang-up.
    fn hear_from_child(&self, mut tree: Guard<Tree>, message: Option<Message>) {
        let has_ended = tree.nodes.get(&self.pid).is_none_or(|node| node.has_ended());
        match message {
            Some(Message::Changed(status, usage)) if !has_ended => {
                *self.usage.lock() = *usage;
                self.report_in(tree, change_of(status));
            }
            Some(Message::Executed) => self.has_called_exec.store(true, Relaxed),
            Some(Message::Look) => self.take_group_from_host(&mut tree),
            Some(_) => {}
            None => {
                tree.nodes.get_mut(&self.pid).map(|node| node.relation.take());
                if !has_ended {
                    self.report_in(tree, Change::Ended(Signal::SIGKILL.number()));
                }
            }
        }
    }

    /// For the child. `None` is a hang-up.
    fn hear_from_parent(self: &Arc<Self>, mut tree: Guard<Tree>, message: Option<Message>) {
        let parent = match message {
            Some(Message::Adopted(parent)) => parent.max(INIT),
            Some(Message::Look) => {
                self.take_group_from_host(&mut tree);
                drop(tree);
                return self.look_for_stop();
            }
            Some(_) => return,
            None => {
                tree.nodes.get_mut(&self.pid).map(|node| node.relation.take());
                INIT
            }
        };
        let former = self.parent.swap(parent, Relaxed);
        match tree.nodes.get(&self.pid).and_then(|node| node.change()) {
            Some(change @ Change::Ended(_)) => self.report_in(tree, change),
            _ => {
                drop(tree);
                if let Ok(signal) = Signal::new(self.parent_death_signal.load(Relaxed)) {
                    self.notify(SigInfo::user(signal, former, self.real_user()));
                }
            }
        }
    }
}
