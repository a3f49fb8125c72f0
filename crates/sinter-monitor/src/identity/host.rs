//! The credentials of workers, which take on a guest's just before a host call that depends on them.
//!
//! A worker keeps the pod's real and saved ids and its permitted capabilities. So it can always switch back, workers
//! can signal each other, and a guest's user outside the pod cannot signal a space.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_SETUID};
use sinter_machine::sys::identity as sys;
use sinter_machine::{Lock, Once, spawn, worker};

use super::{Credentials, Namespaces};
use crate::abi::Result;
use crate::abi::errno::EPERM;

/// The token of the credentials that the pod was started with.
const POD: u64 = 0;
/// The token of a worker whose switch failed half-way.
const UNKNOWN: u64 = u64::MAX;
/// How many personas are remembered. One that is forgotten gets a new token, which costs a needless switch.
const REMEMBERED: usize = 64;

/// The part of a task's credentials that the host sees.
#[derive(Clone, PartialEq, Eq)]
struct Persona {
    effective: (u32, u32),
    filesystem: (u32, u32),
    groups: Vec<u32>,
    capabilities: u64,
    /// Only their token, so that a persona that is remembered keeps no namespace alive.
    namespaces: u64,
}

struct Pod {
    persona: Persona,
    real: (u32, u32),
    permitted: u64,
    inheritable: u64,
}

/// It is first asked for before any worker has switched.
fn pod() -> &'static Pod {
    static POD: Once<Pod> = Once::new();
    POD.get_or_init(|| {
        let [users, groups] = sys::all_ids().expect("a process can read its own ids");
        let (real, effective) = ((users[0], groups[0]), (users[1], groups[1]));
        let groups = sys::groups().expect("a process can read its own groups");
        let [capabilities, permitted, inheritable] = sys::capabilities(0).expect("a process can read its capabilities");
        let namespaces = Namespaces::default().token;
        Pod {
            persona: Persona { effective, filesystem: effective, groups, capabilities, namespaces },
            real,
            permitted,
            inheritable,
        }
    })
}

/// The real user and group of every worker.
pub fn real_ids_of_pod() -> (u32, u32) {
    pod().real
}

impl Persona {
    fn of(Credentials { user, group, groups, capabilities, namespaces, .. }: &Credentials) -> Self {
        Self {
            effective: (user.effective, group.effective),
            filesystem: (user.filesystem, group.filesystem),
            groups: groups.clone(),
            capabilities: capabilities.effective & pod().permitted,
            namespaces: namespaces.token,
        }
    }

    fn adopt(&self, namespaces: &Namespaces) -> Result<()> {
        let Pod { permitted, inheritable, .. } = *pod();
        let enforce = |effective| sys::set_capabilities([effective, permitted, inheritable]);
        enforce(permitted)?;
        namespaces.enter()?;
        sys::keep_capabilities()?;
        sys::set_groups(&self.groups)
            .or_else(|errno| if sys::groups()? == self.groups { Ok(()) } else { Err(errno) })?;
        sys::set_effective_ids(self.effective.0, self.effective.1)?;
        if self.filesystem != self.effective {
            enforce(permitted)?;
            sys::set_file_ids(self.filesystem.0, self.filesystem.1)?.then_some(()).ok_or(EPERM)?;
        }
        enforce(self.capabilities)
    }
}

/// A number that only credentials which look the same to the host share.
pub(super) fn token(credentials: &Credentials) -> u64 {
    static KNOWN: Lock<VecDeque<(Persona, u64)>> = Lock::new(VecDeque::new());
    let persona = Persona::of(credentials);
    if persona == pod().persona {
        return POD;
    }
    let mut known = KNOWN.lock();
    if let Some((_, token)) = known.iter().find(|(other, _)| *other == persona) {
        return *token;
    }
    let token = known.back().map_or(POD, |(_, last)| *last) + 1;
    if known.len() == REMEMBERED {
        known.pop_front();
    }
    known.push_back((persona, token));
    token
}

#[cold]
fn switch(persona: &Persona, namespaces: &Namespaces, token: u64) -> Result<()> {
    let outcome = persona.adopt(namespaces);
    worker::current().credentials_token.store(if outcome.is_ok() { token } else { UNKNOWN }, Relaxed);
    spawn::end_with_launcher();
    outcome.map_err(|errno| errno.because("the pod may not act as this user"))
}

impl Credentials {
    /// Gives the calling worker these credentials, until the thread next waits or returns from a host call.
    #[inline]
    pub fn assume(&self) -> Result<()> {
        if worker::current().credentials_token.load(Relaxed) == self.token {
            return Ok(());
        }
        switch(&Persona::of(self), &self.namespaces, self.token)
    }
}

/// Gives the calling worker the credentials that the pod was started with, for a host call of the monitor's own.
pub fn assume_pod() -> Result<()> {
    if worker::current().credentials_token.load(Relaxed) == POD {
        Ok(())
    } else {
        switch(&pod().persona, &Namespaces::default(), POD)
    }
}

/// Like [`assume_pod`], but what the worker makes belongs to this user and group.
pub fn assume_pod_for([user, group]: [u32; 2]) -> Result<()> {
    switch(&Persona { filesystem: (user, group), ..pod().persona.clone() }, &Namespaces::default(), UNKNOWN)
}

impl Credentials {
    /// Whether it can write to root's files, or come to, and yet lacks a capability that the monitor has.
    pub fn is_lesser_root(&self) -> bool {
        const WAYS: u64 = 1 << CAP_CHOWN | 1 << CAP_DAC_OVERRIDE | 1 << CAP_FOWNER | 1 << CAP_SETUID;
        let (user, permitted) = (self.user, self.capabilities.permitted);
        let can_write = user.all().contains(&0) || user.filesystem == 0 || permitted & WAYS != 0;
        can_write && pod().permitted & !permitted != 0
    }
}

/// The bounding set that the pod was started with, and all the capabilities that the kernel knows.
pub(super) fn bounding_and_known() -> (u64, u64) {
    static SETS: Once<(u64, u64)> = Once::new();
    *SETS.get_or_init(|| {
        let answers = (0..u64::BITS).map_while(|number| Some((number, sys::is_in_bounding_set(number).ok()?)));
        answers.fold((0, 0), |(set, known), (number, has)| (set | u64::from(has) << number, known | 1 << number))
    })
}
