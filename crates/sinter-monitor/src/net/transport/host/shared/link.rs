//! The doorbells that all channels between two spaces of two monitors share.
//!
//! A link is a shared page with a mailbox for each side, and a doorbell for each. The answerer makes it. Each side keeps
//! it for as long as it has one of its channels.

use alloc::collections::BTreeSet;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use sinter_channel::Side;
use sinter_channel::doorbell::{Change, Mailbox, NUMBERS, Ring};
use sinter_machine::shared::SharedFile;
use sinter_machine::sys::event;
use sinter_machine::{HostFd, Lock, PAGE_SIZE};

use super::quarantine::Exposed;
use super::{HostSocket, chores, sweep};
use crate::abi::errno::EINVAL;
use crate::abi::{Events, Result};
use crate::fs;
use crate::host::reactor::{Listener, Watch};
use crate::sched::{Scheduler, device, mailbox};
use crate::wait::WaitQueue;

const NO_SPACE: usize = usize::MAX;
/// So many polls that find nothing cost about as much as a ring of the doorbell.
const IDLE_POLLS: u32 = 128;

/// How a link is found again: by the peer's monitor, as its proof names it, and by what tells that one's links apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Key {
    /// By the answerer: the space from which the offer came, and the one that uses the channel here.
    Made { monitor: [u64; 2], spaces: [u64; 2] },
    /// By the offerer: the name that the answerer gave it.
    Given { monitor: [u64; 2], name: u64 },
}

static LINKS: Lock<Vec<(Key, Weak<Link>)>> = Lock::new(Vec::new());

/// What a link is made of.
pub(super) struct Parts {
    page: SharedFile,
    /// By the side that hears each.
    doorbells: [HostFd; 2],
}

impl Parts {
    pub fn create() -> Result<Self> {
        Ok(Self {
            page: SharedFile::create(PAGE_SIZE)?,
            doorbells: [event::shared_doorbell()?, event::shared_doorbell()?],
        })
    }

    /// From what a peer has sent, which may be any files at all. It is a call for the quarantine.
    pub fn check([page, first, second]: [HostFd; 3]) -> Result<Self> {
        let doorbells = [first, second];
        if !doorbells.iter().all(|file| fs::path_of(file).is_ok_and(|path| path == b"anon_inode:[eventfd]")) {
            return Err(EINVAL);
        }
        Ok(Self { page: SharedFile::adopt(page, PAGE_SIZE)?, doorbells })
    }
}

pub(super) struct Link {
    this: Weak<Self>,
    pub name: u64,
    side: Side,
    watch: Arc<Watch>,
    doorbells: [Exposed; 2],
    /// The pod's CPU, if it has only one.
    only_cpu: Option<u32>,
    /// The scheduler that last asked to watch it.
    space: AtomicUsize,
    has_many_spaces: AtomicBool,
    /// Whether it has asked for the doorbell at every post, so that a space need not poll it. Written under `state`.
    is_parked: AtomicBool,
    state: Lock<State>,
}

struct State {
    file: SharedFile,
    idle_polls: u32,
    /// By number. The peer may use a number again while a channel that it has left is still here.
    members: Vec<Vec<Member>>,
    /// The channels that need the monitor. A chore is on its way unless this is empty.
    needy: BTreeSet<usize>,
}

struct Member {
    queue: Arc<WaitQueue>,
    host: Weak<HostSocket>,
}

impl Link {
    /// The link of this key, which is made of `parts` if there is none.
    pub fn find(key: Key, parts: impl FnOnce() -> Result<Parts>) -> Result<Arc<Self>> {
        static NAMES: AtomicUsize = AtomicUsize::new(0);
        let known = LINKS.lock().iter().rfind(|(other, _)| *other == key).map(|(_, link)| link.clone());
        if let Some(link) = known.as_ref().and_then(Weak::upgrade) {
            return Ok(link);
        }
        let (name, side) = match key {
            Key::Made { .. } => (NAMES.fetch_add(1, Relaxed) as u64, Side::Answerer),
            Key::Given { name, .. } => (name, Side::Offerer),
        };
        let Parts { page: mut file, doorbells } = parts()?;
        let (doorbells, only_cpu) = (doorbells.map(Exposed::new), mailbox::only_cpu());
        let view = file.view()?;
        only_cpu.inspect(|&cpu| Mailbox(side).set_only_cpu(view.page(), cpu));
        // The offerer may have had it before, and left it parked.
        Mailbox(side).resume_polling(view.page());
        let link = Arc::new_cyclic(|this: &Weak<Self>| Self {
            this: this.clone(),
            name,
            side,
            watch: Watch::new(doorbells[side as usize].0.clone(), this.clone()),
            doorbells,
            only_cpu,
            space: AtomicUsize::new(NO_SPACE),
            has_many_spaces: AtomicBool::new(false),
            is_parked: AtomicBool::new(false),
            state: Lock::new(State { file, idle_polls: 0, members: Vec::new(), needy: BTreeSet::new() }),
        });
        // Two for one key would take each other's posts.
        let mut links = LINKS.lock();
        links.retain(|(_, link)| link.strong_count() != 0);
        let rival = links.iter().filter(|(other, _)| *other == key).find_map(|(_, link)| link.upgrade());
        links.extend(rival.is_none().then(|| (key, Arc::downgrade(&link))));
        drop(links);
        Ok(rival.unwrap_or(link))
    }

    /// What the offerer needs for its [`Parts`].
    pub fn files(&self) -> [Arc<HostFd>; 3] {
        let [first, second] = &self.doorbells;
        [self.state.lock().file.descriptor().clone(), first.0.clone(), second.0.clone()]
    }

    /// Adds a connection under the number that the answerer has given it, or under a free one.
    pub fn add(self: &Arc<Self>, host: &HostSocket, number: Option<usize>) -> Membership {
        let members = &mut self.state.lock().members;
        let emptiest = || (0..NUMBERS).min_by_key(|&number| members.get(number).map_or(0, Vec::len));
        let number = number.or_else(emptiest).unwrap_or(0);
        members.resize_with(members.len().max(number + 1), Vec::new);
        members[number].reserve_exact(1);
        members[number].push(Member { queue: host.queue().clone(), host: host.weak() });
        Membership { link: self.clone(), number, host: host.weak() }
    }

    /// Has the caller's space poll the mailbox and hear the doorbell.
    #[inline]
    pub fn watch(&self) -> Result<()> {
        if let Some(scheduler) = Scheduler::current().filter(|it| it.id() != self.space.load(Relaxed)) {
            self.be_polled_by(scheduler);
        }
        self.watch.arm(Events::OUT)
    }

    fn be_polled_by(&self, scheduler: &Scheduler) {
        if ![NO_SPACE, scheduler.id()].contains(&self.space.load(SeqCst)) {
            self.has_many_spaces.store(true, SeqCst);
        }
        scheduler.add_mailbox(self.this.clone());
        if ![NO_SPACE, scheduler.id()].contains(&self.space.swap(scheduler.id(), SeqCst)) {
            self.has_many_spaces.store(true, SeqCst);
        }
    }

    /// The lock is held until all have been woken, so whoever polls next finds each change in one place or the other.
    fn deliver(&self, State { file, members, needy, .. }: &mut State) -> bool {
        let Ok(view) = file.view() else {
            members.iter().flatten().for_each(|member| member.queue.wake_all());
            return true;
        };
        Mailbox(self.side).collect(view.page(), |number, change| {
            let mut events = if change.is_readable { Events::READABLE } else { Events::empty() };
            events.set(Events::WRITABLE | Events::WRBAND, change.is_writable);
            if !events.is_empty() {
                members.get(number).into_iter().flatten().for_each(|member| member.queue.wake(events));
            }
            if change.needs_monitor && needy.insert(number) && needy.len() == 1 {
                let link = self.this.clone();
                chores::add(move || _ = link.upgrade().inspect(|link| link.attend()));
            }
        })
    }

    fn attend(&self) {
        let mut state = self.state.lock();
        let numbers = core::mem::take(&mut state.needy);
        let members = numbers.into_iter().filter_map(|number| state.members.get(number)).flatten();
        let hosts: Vec<_> = members.map(|member| member.host.clone()).collect();
        drop(state);
        hosts.iter().for_each(sweep::attend);
    }
}

impl mailbox::Mailbox for Link {
    /// Only a link of one space is parked. If a second comes to use it meanwhile, it keeps asking for the doorbell.
    fn poll(&self, may_park: bool) -> bool {
        let (mut state, mailbox) = (self.state.lock(), Mailbox(self.side));
        let has_one_space = !self.has_many_spaces.load(SeqCst);
        if self.is_parked.load(Relaxed) && has_one_space {
            self.is_parked.store(false, SeqCst);
            let _ = state.file.view().map(|view| mailbox.resume_polling(view.page()));
        }
        state.idle_polls = if self.deliver(&mut state) || !may_park { 0 } else { state.idle_polls + 1 };
        if state.idle_polls < IDLE_POLLS {
            return true;
        }
        state.idle_polls = 0;
        !has_one_space || {
            self.is_parked.store(true, SeqCst);
            !state.file.view().is_ok_and(|view| mailbox.stop_polling(view.page()))
        }
    }

    fn prepare_sleep(&self) -> bool {
        self.state.lock().file.view().map_or(true, |view| Mailbox(self.side).prepare_sleep(view.page()))
    }
}

impl Listener for Link {
    fn notify(&self, _events: Events) {
        if self.is_parked.load(SeqCst) {
            Scheduler::current().inspect(|scheduler| self.be_polled_by(scheduler));
        }
        // The ring has used up the request of every worker that sleeps, and they do not wake to make another.
        if self.has_many_spaces.load(SeqCst) || !device::is_only_polled() {
            mailbox::Mailbox::prepare_sleep(self);
        }
        self.deliver(&mut self.state.lock());
    }
}

/// A channel's place in its link.
pub(super) struct Membership {
    link: Arc<Link>,
    pub number: usize,
    host: Weak<HostSocket>,
}

impl Membership {
    #[inline]
    pub fn link(&self) -> &Arc<Link> {
        &self.link
    }

    /// Tells the peer of a change.
    #[inline]
    pub fn post(&self, change: Change) -> Option<DueRing> {
        let (link, mailbox) = (&self.link, Mailbox(self.link.side.other()));
        let mut state = link.state.lock();
        let view = state.file.view().ok()?;
        let ring = mailbox.post(view.page(), self.number, change);
        let shares_cpu = link.only_cpu.is_some_and(|cpu| mailbox.has_only_cpu(view.page(), cpu));
        drop(state);
        if shares_cpu {
            mailbox::note_post();
        }
        let doorbell = || link.doorbells[link.side.other() as usize].0.clone();
        match ring {
            // The peer's workers may all be stuck in the host.
            _ if change.needs_monitor => Some(DueRing { doorbell: doorbell(), may_wait: false }),
            Ring::Never => None,
            _ => Some(DueRing { doorbell: doorbell(), may_wait: shares_cpu && ring == Ring::Soon }),
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let members = &mut self.link.state.lock().members[self.number];
        members.iter().position(|it| Weak::ptr_eq(&it.host, &self.host)).map(|index| members.swap_remove(index));
    }
}

/// A doorbell to ring once the end's lock is free, since the host may run the peer at once.
#[must_use]
pub(super) struct DueRing {
    doorbell: Arc<HostFd>,
    may_wait: bool,
}

impl DueRing {
    pub fn ring(self) {
        if self.may_wait { mailbox::ring_later(self.doorbell) } else { event::ring_shared(&self.doorbell) }
    }
}
