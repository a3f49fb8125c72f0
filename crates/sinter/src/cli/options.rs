//! The options of a pod, as `sinter run` and `sinter up` take them.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueHint};
use sinter_control::options::{Idle, Isolation, Link, Local, Nic, Options};
use sinter_control::spawn::Class;

use crate::{Context, Error, Result};

/// The time between asking a program to end and killing it, unless the user sets another.
pub const GRACE: Duration = Duration::from_secs(10);

/// The words that a setting takes, and what each means.
pub type Choices<T> = &'static [(&'static str, T)];

pub const IDLE: Choices<Idle> = &[("sleep", Idle::Sleep), ("poll", Idle::Poll)];
pub const ISOLATION: Choices<Isolation> =
    &[("none", Isolation::None), ("keys", Isolation::Keys), ("strict", Isolation::Strict)];
pub const LOCAL: Choices<Local> = &[("loopback", Local::Loopback), ("all", Local::All), ("off", Local::Off)];
pub const CLASS: Choices<Class> = &[("latency", Class::Latency), ("normal", Class::Normal), ("batch", Class::Batch)];

/// A pod's options. What is `None` was left out.
#[derive(Args, Clone, Debug, Default, PartialEq, Eq)]
#[command(about = None, long_about = None)]
pub struct PodOptions {
    /// The pod's name, for ps, top and the like [default: the program's, or the pod file's]
    #[arg(long, value_parser = name)]
    pub name: Option<String>,
    /// The most workers that run at once [default: the allowed CPUs, within the cgroup's quota]
    #[arg(long, value_name = "N", value_parser = workers)]
    pub workers: Option<NonZeroU32>,
    /// What a worker does with nothing to run [default: sleep]
    #[arg(long, value_name = "MODE", value_parser = choice(IDLE))]
    pub idle: Option<Idle>,
    /// How programs are kept apart [default: keys]
    #[arg(long, value_name = "MODE", value_parser = choice(ISOLATION))]
    pub isolation: Option<Isolation>,
    /// Which connections inside the pod skip the kernel [default: loopback]
    #[arg(long, value_name = "SCOPE", value_parser = choice(LOCAL))]
    pub local: Option<Local>,
    /// Bypass the kernel for the pod's own ports on IFACE, memif:PATH or memif-server:PATH
    #[arg(long, value_name = "LINK", value_parser = |text: &str| link(text, Path::new("")))]
    pub nic: Option<Link>,
    /// The pod's address on that link, such as 192.0.2.1/24
    #[arg(long, value_name = "CIDR", value_parser = address)]
    pub address: Option<(IpAddr, u8)>,
    /// The router on that link
    #[arg(long, value_name = "IP")]
    pub gateway: Option<IpAddr>,
    /// Last until every process has ended, for daemons
    #[arg(long)]
    pub wait_all: bool,
    /// The time between SIGTERM and SIGKILL for processes that are left [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub grace: Option<Duration>,
    /// Write the final counters to FILE as JSON
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub stats: Option<PathBuf>,
}

impl PodOptions {
    /// These options, with those that were left out taken from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            name: self.name.or(other.name),
            workers: self.workers.or(other.workers),
            idle: self.idle.or(other.idle),
            isolation: self.isolation.or(other.isolation),
            local: self.local.or(other.local),
            nic: self.nic.or(other.nic),
            address: self.address.or(other.address),
            gateway: self.gateway.or(other.gateway),
            wait_all: self.wait_all || other.wait_all,
            grace: self.grace.or(other.grace),
            stats: self.stats.or(other.stats),
        }
    }

    /// Fills in the defaults, and checks the options against each other.
    pub fn resolve(&self, default_name: &str) -> Result<Options> {
        let workers = match self.workers {
            Some(workers) => workers.get(),
            None => usable_cpus()?,
        };
        Ok(Options {
            name: self.name.as_deref().unwrap_or(default_name).to_owned(),
            workers,
            idle: self.idle.unwrap_or_default(),
            isolation: self.isolation.unwrap_or_default(),
            isolation_required: self.isolation.is_some(),
            local: self.local.unwrap_or_default(),
            nic: self.resolve_nic()?,
            wait_all: self.wait_all,
            grace: self.grace.unwrap_or(GRACE),
        })
    }

    fn resolve_nic(&self) -> Result<Option<Nic>> {
        let (address, gateway) = (self.address, self.gateway);
        match &self.nic {
            None if address.is_none() && gateway.is_none() => Ok(None),
            None => Err(Error::new("`address` and `gateway` describe a link: name it with `nic`")),
            Some(Link::MemifClient(_) | Link::MemifServer(_)) if address.is_none() => {
                Err(Error::new("a memif link needs an address, such as --address 192.0.2.1/24"))
            }
            Some(link) => Ok(Some(Nic { link: link.clone(), address, gateway })),
        }
    }
}

/// Reads one of `choices`.
pub fn choice<T: Copy + Send + Sync + 'static>(choices: Choices<T>) -> impl TypedValueParser<Value = T> {
    let names = PossibleValuesParser::new(choices.iter().map(|(name, _)| name));
    names.try_map(|word| choices.iter().find(|(name, _)| *name == word).map(|(_, value)| *value).ok_or("unknown"))
}

/// Reads a pod's name.
pub fn name(text: &str) -> Result<String, String> {
    if text.is_empty() || text.len() > 255 { Err("a name has from 1 to 255 bytes".into()) } else { Ok(text.into()) }
}

/// The allowed CPUs, or as many whole ones as the cgroup's quota pays for if that is fewer.
fn usable_cpus() -> Result<u32> {
    let allowed = rustix::thread::sched_getaffinity(None).context("cannot count the allowed CPUs")?.count();
    if allowed == 1 {
        return Ok(1);
    }
    Ok(allowed.min(std::thread::available_parallelism().context("cannot read the CPU quota")?.get() as u32))
}

/// Reads a number of workers.
pub fn workers(text: &str) -> Result<NonZeroU32, String> {
    let count = text.parse().ok().filter(|count: &NonZeroU32| count.get() <= 1024);
    count.ok_or_else(|| "expected a whole number from 1 to 1024".into())
}

/// Reads a link. A relative path starts at `folder`.
pub fn link(text: &str, folder: &Path) -> Result<Link, String> {
    let absolute = |path| std::path::absolute(folder.join(path)).map(|path| path.into_os_string().into_vec()).ok();
    let link = match text.split_once(':') {
        Some((_, "")) => None,
        Some(("memif", path)) => absolute(path).map(Link::MemifClient),
        Some(("memif-server", path)) => absolute(path).map(Link::MemifServer),
        Some(_) => None,
        None => (1..libc::IFNAMSIZ).contains(&text.len()).then(|| Link::Interface(text.into())),
    };
    link.ok_or_else(|| "expected an interface's name, memif:PATH or memif-server:PATH".into())
}

/// Reads an address with the length of its prefix.
pub fn address(text: &str) -> Result<(IpAddr, u8), String> {
    let parsed = text.split_once('/').and_then(|(address, prefix)| Some((address.parse().ok()?, prefix.parse().ok()?)));
    parsed
        .filter(|(address, prefix): &(IpAddr, u8)| *prefix <= if address.is_ipv4() { 32 } else { 128 })
        .ok_or_else(|| "expected an address and the length of its prefix, such as 192.0.2.1/24".into())
}

/// Reads a time with its unit, of at most a week.
pub fn duration(text: &str) -> Result<Duration, String> {
    let (number, unit) = text.split_at(text.find(|character: char| character.is_alphabetic()).unwrap_or(text.len()));
    let seconds = number.trim().parse::<f64>().ok().and_then(|number| match unit {
        "ms" => Some(number / 1000.0),
        "s" => Some(number),
        "m" => Some(number * 60.0),
        "h" => Some(number * 3600.0),
        "" if number == 0.0 => Some(0.0),
        _ => None,
    });
    let seconds = seconds.filter(|seconds| (0.0..=7.0 * 86400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "expected a time with its unit, such as 500ms, 10s or 2m".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_need_a_unit() {
        for (text, milliseconds) in [("500ms", 500), ("1.5s", 1500), ("2 m", 120_000), ("1h", 3_600_000), ("0", 0)] {
            assert_eq!(duration(text), Ok(Duration::from_millis(milliseconds)));
        }
        for text in ["10", "", "s", "-1s", "1e99s", "inf", "999h", "1 day"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn links_and_addresses() {
        assert_eq!(link("memif:a/b", Path::new("/pod")), Ok(Link::MemifClient(b"/pod/a/b".into())));
        assert_eq!(link("eth0", Path::new("")), Ok(Link::Interface("eth0".into())));
        assert!(["", "memif:", "tap:x", "sixteen-letters-"].iter().all(|text| link(text, Path::new("")).is_err()));
        assert_eq!(address("192.0.2.1/24"), Ok(([192, 0, 2, 1].into(), 24)));
        assert!(["192.0.2.1", "192.0.2.1/33", "x/8"].iter().all(|text| address(text).is_err()));
    }
}
