//! A container's seccomp profile. The kernel applies it to the container's host processes, and a monitor to its guests.

mod agent;
mod filter;
mod profile;

use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;

use libcontainer::oci_spec::runtime::{Arch, LinuxSeccomp, LinuxSeccompFilterFlag};
use sinter::{Context, Error, Result};
use sinter_control::container::{Action, Profile};
use sinter_seccomp::{Entry, selector};
use syscalls::Sysno;

use self::profile::Abi;
use crate::bundle::Bundle;

/// Sinter does without these if they fail, or makes them only for a guest's call of the same name.
const DISPENSABLE: [Sysno; 17] = {
    use Sysno::*;
    [
        io_uring_setup,
        io_uring_enter,
        io_uring_register,
        open_tree,
        setns,
        pkey_alloc,
        pkey_free,
        pkey_mprotect,
        cachestat,
        chroot,
        clock_adjtime,
        clock_settime,
        settimeofday,
        get_mempolicy,
        mbind,
        sethostname,
        setdomainname,
    ]
};

/// A profile, ready for use.
#[derive(Clone)]
pub struct Seccomp {
    /// For x86-64.
    pub profile: Profile,
    program: Vec<libc::sock_filter>,
    flags: libc::c_ulong,
    /// Where its descriptor is sent, once it is installed.
    agent: Option<Rc<OwnedFd>>,
}

impl Seccomp {
    /// Checks and compiles a bundle's profile.
    pub fn compile(asked: &LinuxSeccomp) -> Result<Self> {
        let profile = profile::resolve(asked, Abi::X86_64)?;
        let has_32_bit = asked.architectures().iter().flatten().any(|it| *it == Arch::ScmpArchX86);
        let narrow = has_32_bit.then(|| profile::resolve(asked, Abi::I386)).transpose()?;
        let program = filter::compile(&profile, narrow.as_ref());
        if program.len() > libc::BPF_MAXINSNS as usize {
            return Err(Error::new("linux.seccomp has more rules than Linux takes in one filter"));
        }
        let bit = |flag: &LinuxSeccompFilterFlag| match flag {
            LinuxSeccompFilterFlag::SeccompFilterFlagLog => libc::SECCOMP_FILTER_FLAG_LOG,
            LinuxSeccompFilterFlag::SeccompFilterFlagSpecAllow => libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
            // It is about other threads, and there are none.
            LinuxSeccompFilterFlag::SeccompFilterFlagTsync => 0,
            LinuxSeccompFilterFlag::SeccompFilterFlagWaitKillableRecv => libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
        };
        let named = asked.flags().as_ref().map(|flags| flags.iter().fold(0, |all, flag| all | bit(flag)));
        let compiled =
            Self { profile, program, flags: named.unwrap_or(libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW), agent: None };
        if compiled.notifies() && compiled.verdict(Sysno::sendmsg as u32, [0; 6]) < Action::Log {
            return Err(Error::new(
                "with SCMP_ACT_NOTIFY, linux.seccomp must allow sendmsg, by which the agent is told",
            ));
        }
        Ok(compiled)
    }

    /// The profile of `bundle`, for a new process of the container with this id and folder. `first` is the pid of its first.
    pub fn for_process(bundle: &Bundle, container: (&str, &Path), first: Option<i32>) -> Result<Option<Self>> {
        let Some((own, asked)) = bundle.seccomp.clone().zip(bundle.linux.seccomp().as_ref()) else { return Ok(None) };
        let agent = own.notifies().then(|| agent::connect(asked, bundle, container, first)).transpose()?;
        Ok(Some(Self { agent: agent.map(Rc::new), ..own }))
    }

    /// Whether it leaves some calls to an agent.
    pub fn notifies(&self) -> bool {
        self.profile.default == Action::Notify || self.profile.rules.iter().any(|rule| rule.action == Action::Notify)
    }

    /// Whether the kernel is to log what it refuses.
    pub fn is_audited(&self) -> bool {
        self.flags & libc::SECCOMP_FILTER_FLAG_LOG != 0
    }

    fn verdict(&self, number: u32, arguments: [u64; 6]) -> Action {
        let mut rules = self.profile.rules.iter().filter(|rule| rule.number == number);
        let found = rules.find(|rule| rule.conditions.iter().all(|test| test.holds(&arguments)));
        found.map_or(self.profile.default, |rule| rule.action)
    }

    fn admits(&self, entry: Entry) -> bool {
        let (number, call) = (entry.number(), Sysno::new(entry.number() as usize));
        let mut rules = self.profile.rules.iter().filter(|rule| rule.number == number);
        let has_keys = self.verdict(Sysno::pkey_alloc as u32, [0; 6]) >= Action::Log;
        if call.is_some_and(|call| DISPENSABLE.contains(&call) && !(call == Sysno::pkey_mprotect && has_keys)) {
            let is_survivable = |action| action > Action::Trap;
            return is_survivable(self.verdict(number, [0; 6])) && rules.all(|rule| is_survivable(rule.action));
        }
        // Sockets of other families are made for guests, or else done without.
        if call == Some(Sysno::socket) {
            return self.verdict(number, [libc::AF_UNIX as u64, 0, 0, 0, 0, 0]) >= Action::Log;
        }
        let chooses = selector(number).map(|index| index as u8);
        let verdict_on = |value: u32| {
            self.verdict(number, std::array::from_fn(|at| if chooses == Some(at as u8) { value.into() } else { 0 }))
        };
        rules.flat_map(|rule| &rule.conditions).all(|test| Some(test.index) == chooses)
            && [*entry.values().start(), *entry.values().end()].into_iter().all(|it| verdict_on(it) >= Action::Log)
    }

    /// A call that a monitor or a stand-in needs, and that the profile may refuse them.
    pub fn obstacle(&self) -> Option<String> {
        let number = sinter::host_calls().into_iter().find(|entry| !self.admits(*entry))?.number();
        Some(Sysno::new(number as usize).map_or_else(|| format!("syscall {number}"), |call| call.name().into()))
    }

    /// Puts this process under it. That takes `no_new_privs` or `CAP_SYS_ADMIN`.
    pub fn install(&self) -> Result<()> {
        let program = libc::sock_fprog { len: self.program.len() as u16, filter: self.program.as_ptr().cast_mut() };
        let flags = match self.agent {
            Some(_) => self.flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
            None => self.flags & !libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
        };
        // SAFETY: the kernel only reads the description and the instructions, of which there are `len`.
        match (unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) }, &self.agent)
        {
            (..0, _) => Err(std::io::Error::last_os_error()).context("cannot install linux.seccomp"),
            (_, None) => Ok(()),
            (number, Some(socket)) => {
                // SAFETY: with that flag the result is a new descriptor.
                let filter = unsafe { OwnedFd::from_raw_fd(number as i32) };
                agent::send(socket.as_fd(), &[0], filter.as_fd()).context("cannot tell the seccomp agent")
            }
        }
    }
}
