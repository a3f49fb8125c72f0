//! The pod's other domains, as its first monitor looks after them.
//!
//! Each has a thread here that reads its pod socket. A domain may be in hostile hands, so nothing waits for one without a
//! deadline, it is given no connection, and what it says counts only as its own account of itself.
//!
//! Lock order: `ASKING`, which is held across waits, then either `DOMAINS` or a domain's account.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;

use sinter_control::options::{Isolation, Options};
use sinter_control::pod::{Answer, Command, Event, Native, Question, Separation, Taps};
use sinter_control::report::{Counters, Status};
use sinter_machine::{HostFd, Lock, Once};

use super::questions::{self, Awaited};
use super::{Pod, natives, start_thread};
use crate::abi::errno::{EAGAIN, ESRCH};
use crate::abi::{Errno, Events, Pid, Result};
use crate::host::link::Link;
use crate::host::notice;
use crate::net::bypass;
use crate::net::bypass::proxy::backend::Backend;
use crate::observe::{TRACE, capture};
use crate::process::domain::Others;
use crate::process::{MOST_DOMAINS, PidNamespace};
use crate::sched::Thread;
use crate::wait::{Mutex, Until, WaitQueue};

/// How long all domains together may take to say how they are.
pub(super) const PATIENCE_NS: u64 = 2_000_000_000;
const DUMP_PATIENCE_NS: u64 = 600_000_000_000;
/// The most of a domain's notice that is passed on.
const NOTICE_BYTES: usize = 4096;
/// A process has a real, an effective, a saved and a file system user.
const MOST_USERS: usize = 4;

struct Domain {
    /// From 1 on. The first monitor is 0.
    number: u32,
    host_pid: Pid,
    why: Separation,
    /// Those that its processes can be. `None` stands for all.
    users: Option<Vec<u32>>,
    link: Arc<Link>,
    /// What makes its calls on the link of `--nic`.
    backend: Option<Arc<Backend>>,
    awaited: Awaited,
    account: Lock<Account>,
}

#[derive(Default)]
struct Account {
    /// Whether it owes a status. It is not asked again until it has paid.
    is_asked: bool,
    status: Option<Box<Status>>,
    counters: Counters,
    has_finished: bool,
    /// Its question that is yet to be passed on, and whether a thread is doing that. It may have one at a time.
    question: Option<(u64, Question)>,
    is_served: bool,
}

struct Domains {
    living: BTreeMap<u32, Arc<Domain>>,
    last_number: u32,
    /// What those that have ended had counted.
    ended: Option<Counters>,
    is_terminating: bool,
}

static DOMAINS: Lock<Domains> =
    Lock::new(Domains { living: BTreeMap::new(), last_number: 0, ended: None, is_terminating: false });
static ASKING: Once<Mutex<()>> = Once::new();
static ANSWERS: WaitQueue = WaitQueue::new();

fn taps() -> Taps {
    Taps { trace: TRACE.is_on(), capture: capture::TAP.is_on() }
}

impl Others for Arc<Pod> {
    fn register(&self, socket: HostFd, host_pid: Pid, why: Separation, users: Option<Vec<u32>>) -> Result<()> {
        register(self, socket, host_pid, why, users)
    }

    fn note_native(&self, native: Native) {
        natives::note(self, native);
    }

    fn ask(&self, thread: &Arc<Thread>, question: Question) -> Answer {
        ask_all_but(0, thread, &question)
    }
}

/// Puts a question to the domains that can know, but for the one with this number.
fn ask_all_but(asker: u32, thread: &Arc<Thread>, question: &Question) -> Answer {
    let can_know = |domain: &Arc<Domain>| match *question {
        Question::Processes | Question::Thread { .. } | Question::Runner { .. } => true,
        Question::File { user, .. } => domain.can_be(user),
    };
    let ask = |domain: Arc<Domain>| {
        let serial = domain.awaited.open(thread)?;
        domain.link.send(&Command::Ask(serial, question.clone()));
        Some((domain, serial))
    };
    let asked: Vec<_> = living().into_iter().filter(|it| it.number != asker && can_know(it)).filter_map(ask).collect();
    let deadline = crate::sched::now() + PATIENCE_NS;
    let answers = asked.iter().map(|(domain, serial)| domain.awaited.collect(thread, *serial, deadline));
    answers.fold(Answer::default(), questions::merge)
}

/// Has the domain that says that it has the process `pid` write its core to `file`.
pub(super) fn dump(thread: &Arc<Thread>, pid: Pid, file: Option<HostFd>) -> Result<()> {
    let mut all = Status::default();
    survey(thread, &mut all, true, false);
    let claims = |domain: &Arc<Domain>| {
        all.processes.iter().any(|process| (process.pid, process.domain) == (pid, domain.number))
            && domain.can_have(pid)
    };
    let (domain, silent) =
        (living().into_iter().find(claims).ok_or(ESRCH)?, || EAGAIN.because("its domain does not answer"));
    let serial = domain.awaited.open(thread).ok_or_else(silent)?;
    domain.link.send_with(&Command::Dump(serial, pid), file.into_iter().collect());
    let answer = domain.awaited.collect(thread, serial, crate::sched::now() + DUMP_PATIENCE_NS);
    answer.file.ok_or_else(silent)?.map(drop).map_err(Errno::from_number)
}

/// Takes in the monitor at the other end of `socket`.
fn register(pod: &Arc<Pod>, socket: HostFd, host_pid: Pid, why: Separation, users: Option<Vec<u32>>) -> Result<()> {
    let (is_scarce, link) = (socket.is_scarce(), Link::to_stranger(socket));
    let (backend, wire) = start_backend(&link)?.unzip();
    let mut domains = DOMAINS.lock();
    let mut numbers = (domains.last_number + 1..=MOST_DOMAINS).chain(1..=domains.last_number);
    let number = numbers.find(|number| !domains.living.contains_key(number)).filter(|_| !is_scarce);
    let Some(number) = number else {
        backend.inspect(|backend| backend.stop());
        return Err(EAGAIN.because("the pod has no room for another domain"));
    };
    let (awaited, account) = Default::default();
    let domain = Arc::new(Domain { number, host_pid, why, users, link, backend, awaited, account });
    let options = Options { isolation: Isolation::Domains, nic: None, ..pod.options.clone() };
    domain.link.send_with(&Command::Join { options, number, taps: taps() }, wire.unwrap_or_default());
    if domains.is_terminating {
        domain.link.send(&Command::Terminate);
    }
    domains.last_number = number;
    domains.living.insert(number, domain.clone());
    drop(domains);
    pod.link.send(&Event::Domain { host_pid, why, users: None });
    let (pod, own) = (pod.clone(), domain.clone());
    start_thread(move |thread| own.attend(&pod, thread)).inspect_err(|_| domain.forget())
}

/// Starts to serve a new domain on the pod's link, if it has one, and returns what the domain needs for that.
fn start_backend(link: &Arc<Link>) -> Result<Option<(Arc<Backend>, Vec<HostFd>)>> {
    static IS_TOLD: Once<()> = Once::new();
    let (Some(bypass), link) = (bypass::get(), link.clone()) else { return Ok(None) };
    if let Some(obstacle) = bypass.obstacle_to_sharing() {
        IS_TOLD
            .get_or_init(|| notice(format!("a process moves to a domain that cannot use the link, since {obstacle}")));
        return Ok(None);
    }
    let expel = move |errno| {
        notice(format!("a domain is ended, since its calls on the link cannot be served: {errno:?}"));
        link.hang_up();
    };
    Backend::start(bypass, crate::space::home().scheduler(), expel).map(Some)
}

impl Domain {
    fn attend(self: &Arc<Self>, pod: &Arc<Pod>, thread: &Arc<Thread>) {
        while let Ok((event, mut descriptors)) = self.link.receive(thread, Until::Done) {
            match event {
                Event::Notice(line) => notice(line[..line.floor_char_boundary(NOTICE_BYTES)].into()),
                Event::Fatal(why) => {
                    let why = &why[..why.floor_char_boundary(NOTICE_BYTES)];
                    notice(format!("the domain with host pid {} has ended: {why}", self.host_pid));
                    self.account.lock().has_finished = true;
                    break;
                }
                Event::Status(status) => {
                    let mut account = self.account.lock();
                    (account.is_asked, account.counters) = (false, status.counters.clone());
                    account.status = Some(status);
                    drop(account);
                    ANSWERS.wake_all();
                }
                Event::Finished(counters) => {
                    let mut account = self.account.lock();
                    (account.has_finished, account.counters) = (true, *counters);
                }
                Event::Trace(records, dropped) => TRACE.pass_on(records, dropped, |traced| traced.step.heap_bytes()),
                Event::Capture(records, dropped) => {
                    capture::TAP.pass_on(records, dropped, |it| it.traffic.heap_bytes())
                }
                // A refusal closes the socket, and then the move fails.
                Event::Domain { host_pid, why, users } => {
                    let is_within = |users: &Vec<u32>| {
                        users.len() <= MOST_USERS
                            && self.users.as_ref().is_none_or(|own| users.iter().all(|user| own.contains(user)))
                    };
                    let users = users.filter(is_within).or_else(|| self.users.clone());
                    _ = descriptors.pop().map(|socket| register(pod, socket, host_pid, why, users))
                }
                Event::Native(native) => {
                    // It may be another user by now, and then only its program is in doubt.
                    let program = native.program.filter(|_| self.can_have(native.pid));
                    natives::note(pod, Native { program, ..native });
                }
                Event::Ask(serial, question) => self.take_question(serial, question),
                Event::Answer(serial, answer) => self.awaited.deliver(serial, answer),
                _ => {}
            }
            crate::sched::checkpoint(thread);
        }
        if !self.account.lock().has_finished {
            notice(format!("the domain with host pid {} was killed, and its programs with it", self.host_pid));
        }
        self.backend.iter().for_each(|backend| backend.finish(thread, Until::timeout(Some(PATIENCE_NS))));
        self.forget();
    }

    /// Whether its processes can be this user.
    fn can_be(&self, user: u32) -> bool {
        self.users.as_ref().is_none_or(|users| users.contains(&user))
    }

    /// Whether the host process `pid` has a user that its processes can be.
    fn can_have(&self, pid: Pid) -> bool {
        let user = || crate::sched::host_call(|| crate::fs::user_of(pid));
        self.users.as_ref().is_none_or(|users| user().is_ok_and(|user| users.contains(&user)))
    }

    /// Another thread passes it on, since this one must go on reading the domain's answers to others.
    fn take_question(self: &Arc<Self>, serial: u64, question: Question) {
        let (mut account, own) = (self.account.lock(), self.clone());
        account.question = Some((serial, question));
        let is_served = core::mem::replace(&mut account.is_served, true);
        drop(account);
        if !is_served && start_thread(move |thread| own.serve_questions(thread)).is_err() {
            self.account.lock().is_served = false;
        }
    }

    fn serve_questions(&self, thread: &Arc<Thread>) {
        let next = || {
            let mut account = self.account.lock();
            account.is_served = account.question.is_some();
            account.question.take()
        };
        while let Some((serial, mut question)) = next() {
            match &mut question {
                Question::File { may_inspect, .. } => *may_inspect = false,
                Question::Thread { aim, .. } => *aim = aim.filter(|aim| self.can_be(aim.user)),
                Question::Processes | Question::Runner { .. } => {}
            }
            let mut answer = questions::answer(thread, &question);
            if answer.file.is_none() {
                answer = questions::merge(ask_all_but(self.number, thread, &question), answer);
            }
            self.link.send(&Command::Answer(serial, answer));
            // One that asks and never reads holds up only itself.
            let _ = self.link.drain(thread, Until::Done);
            crate::sched::checkpoint(thread);
        }
    }

    fn forget(&self) {
        self.link.hang_up();
        self.backend.iter().for_each(|backend| backend.stop());
        self.awaited.close();
        let mut account = self.account.lock();
        let counters = account.counters.clone().closed();
        account.is_asked = false;
        drop(account);
        let mut domains = DOMAINS.lock();
        domains.living.remove(&self.number);
        domains.ended.get_or_insert_default().add(&counters);
        drop(domains);
        ANSWERS.wake_all();
        PidNamespace::departures().wake_all();
    }
}

fn living() -> Vec<Arc<Domain>> {
    DOMAINS.lock().living.values().cloned().collect()
}

/// Whether the pod has no other domain. [`PidNamespace::departures`] is woken when one ends.
pub(super) fn are_gone() -> bool {
    DOMAINS.lock().living.is_empty()
}

/// Sends every domain a command.
pub(super) fn tell_all(command: &Command) {
    living().iter().for_each(|domain| domain.link.send(command));
}

/// Has every domain end its processes, and later ones too.
pub(super) fn terminate() {
    DOMAINS.lock().is_terminating = true;
    tell_all(&Command::Terminate);
}

/// Has every domain send the records that somebody watches now, and no others.
pub(super) fn renew_taps() {
    let domains = DOMAINS.lock();
    domains.living.values().for_each(|domain| domain.link.send(&Command::Forward(taps())));
}

/// Adds to `counters` what the other domains have last said of theirs.
pub(super) fn add_counters(counters: &mut Counters) {
    let domains = DOMAINS.lock();
    domains.ended.iter().for_each(|ended| counters.add(ended));
    domains.living.values().for_each(|domain| counters.add(&domain.account.lock().counters));
}

/// Asks the other domains how they are, and adds their processes and connections to `whole`.
pub(super) fn survey(thread: &Arc<Thread>, whole: &mut Status, processes: bool, connections: bool) {
    let (_asking, mut asked) = (ASKING.get_or_init(Mutex::default).lock(), living());
    asked.retain(|domain| !core::mem::replace(&mut domain.account.lock().is_asked, true));
    for domain in &asked {
        domain.account.lock().status = None;
        domain.link.send(&Command::Status { processes, connections });
    }
    let is_settled = |domain: &Arc<Domain>| !domain.account.lock().is_asked || domain.link.is_lost();
    let _ = ANSWERS
        .wait(thread, Events::IN, Until::timeout(Some(PATIENCE_NS)), || asked.iter().all(is_settled).then_some(()));
    for domain in asked {
        let Some(mut status) = domain.account.lock().status.take() else { continue };
        let first_space = whole.processes.iter().map(|process| process.space).max().unwrap_or(0).saturating_add(1);
        for process in &mut status.processes {
            (process.domain, process.domain_reason) = (domain.number, Some(domain.why.explanation().into()));
            process.space = first_space.saturating_add(process.space.min(u16::MAX.into()));
            process.not_fused.get_or_insert_with(|| format!("in another domain: {}", domain.why.explanation()));
        }
        whole.processes.append(&mut status.processes);
        whole.pids.append(&mut status.pids);
        whole.threads.append(&mut status.threads);
        whole.connections.append(&mut status.connections);
    }
    whole.processes.sort_by_key(|process| process.pid);
}
