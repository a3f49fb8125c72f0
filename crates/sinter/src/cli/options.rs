//! The options of a pod, as `sinter run` and `sinter up` take them.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueHint};
use sinter_control::options::{Channels, Idle, Isolation, Link, Local, Nic, Options};
use sinter_control::spawn::Class;
use sinter_seccomp::inherited;

use super::doctor::has_keys;
use super::nic::NicOptions;
use crate::{Context, Error, Result, hardening};

/// The time between asking a program to end and killing it, unless the user sets another.
pub const GRACE: Duration = Duration::from_secs(10);

/// The words that a setting takes, and what each means.
pub type Choices<T> = &'static [(&'static str, T)];

pub const IDLE: Choices<Idle> = &[("sleep", Idle::Sleep), ("poll", Idle::Poll)];
pub const ISOLATION: Choices<Isolation> = &[
    ("none", Isolation::None),
    ("keys", Isolation::Keys),
    ("domains", Isolation::Domains),
    ("strict", Isolation::Strict),
];
pub const LOCAL: Choices<Local> = &[("loopback", Local::Loopback), ("all", Local::All), ("off", Local::Off)];
pub const CHANNELS: Choices<Channels> =
    &[("auto", Channels::Auto), ("always", Channels::Always), ("off", Channels::Off)];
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
    /// How programs are kept apart [default: strict with protection keys, and else domains]
    #[arg(long, value_name = "MODE", value_parser = choice(ISOLATION))]
    pub isolation: Option<Isolation>,
    /// Which connections inside the pod skip the kernel [default: loopback]
    #[arg(long, value_name = "SCOPE", value_parser = choice(LOCAL))]
    pub local: Option<Local>,
    /// Which connections to other domains and pods go through shared memory [default: auto]
    #[arg(long, value_name = "WHEN", value_parser = choice(CHANNELS))]
    pub channels: Option<Channels>,
    /// Bypass the kernel for the pod's own ports on IFACE, memif:PATH or memif-server:PATH
    #[arg(long, value_name = "LINK", value_parser = |text: &str| link(text, Path::new("")))]
    pub nic: Option<Link>,
    /// How that link is used
    #[command(flatten)]
    pub nic_options: NicOptions,
    /// The pod's address on that link, such as 192.0.2.1/24
    #[arg(long, value_name = "CIDR", value_parser = address)]
    pub address: Option<(IpAddr, u8)>,
    /// The router on that link
    #[arg(long, value_name = "IP")]
    pub gateway: Option<IpAddr>,
    /// Run this program on plain Linux whenever a guest executes it; may be repeated
    #[arg(long, value_name = "PROGRAM", value_hint = ValueHint::CommandName)]
    pub native: Vec<PathBuf>,
    /// Last until every process has ended, for daemons
    #[arg(long)]
    pub wait_all: bool,
    /// The time between SIGTERM and SIGKILL for processes that are left [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub grace: Option<Duration>,
    /// Write the final counters to FILE as JSON
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub stats: Option<PathBuf>,
    /// Serve Prometheus metrics at /metrics, such as on 127.0.0.1:9100
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = endpoint)]
    pub metrics: Option<SocketAddr>,
}

fn default_isolation() -> Isolation {
    if has_keys() && !inherited::forbids_new_code() { Isolation::Strict } else { Isolation::Domains }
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
            channels: self.channels.or(other.channels),
            nic: self.nic.or(other.nic),
            nic_options: self.nic_options.or(other.nic_options),
            address: self.address.or(other.address),
            gateway: self.gateway.or(other.gateway),
            native: if self.native.is_empty() { other.native } else { self.native },
            wait_all: self.wait_all || other.wait_all,
            grace: self.grace.or(other.grace),
            stats: self.stats.or(other.stats),
            metrics: self.metrics.or(other.metrics),
        }
    }

    /// The key, as a pod file has it, of the first option that `other` sets otherwise.
    pub(crate) fn first_difference(&self, other: &Self) -> Option<&'static str> {
        let Self {
            name,
            workers,
            idle,
            isolation,
            local,
            channels,
            nic,
            nic_options,
            address,
            gateway,
            native,
            wait_all,
            grace,
            stats,
            metrics,
        } = self;
        let keys = [
            ("name", *name == other.name),
            ("workers", *workers == other.workers),
            ("idle", *idle == other.idle),
            ("isolation", *isolation == other.isolation),
            ("local", *local == other.local),
            ("channels", *channels == other.channels),
            ("nic", *nic == other.nic),
            ("nic-allow", nic_options.nic_allow == other.nic_options.nic_allow),
            ("nic-mode", nic_options.nic_mode == other.nic_options.nic_mode),
            ("address", *address == other.address),
            ("gateway", *gateway == other.gateway),
            ("native", *native == other.native),
            ("wait-all", *wait_all == other.wait_all),
            ("grace", *grace == other.grace),
            ("stats", *stats == other.stats),
            ("metrics", *metrics == other.metrics),
        ];
        keys.into_iter().find(|(_, is_same)| !is_same).map(|(key, _)| key)
    }

    /// Fills in the defaults, and checks the options against each other.
    pub fn resolve(&self, default_name: &str) -> Result<Options> {
        hardening::survey()?;
        let workers = match self.workers {
            Some(workers) => workers.get(),
            None => usable_cpus()?,
        };
        let options = Options {
            name: self.name.as_deref().unwrap_or(default_name).to_owned(),
            workers,
            idle: self.idle.unwrap_or_default(),
            isolation: self.isolation.unwrap_or_else(default_isolation),
            isolation_required: self.isolation.is_some(),
            local: self.local.unwrap_or_default(),
            channels: self.channels.unwrap_or_default(),
            nic: self.resolve_nic()?,
            native: self.native.iter().map(|program| native(program)).collect::<Result<_>>()?,
            wait_all: self.wait_all,
            grace: self.grace.unwrap_or(GRACE),
            enclosure: None,
            forbidden_calls: inherited::forbidden(),
        };
        if !options.native.is_empty() && !options.has_domains() {
            return Err(Error::new(
                "no program can leave at this level of isolation: `native` needs `--isolation domains`",
            ));
        }
        Ok(options)
    }

    fn resolve_nic(&self) -> Result<Option<Nic>> {
        let (address, gateway) = (self.address, self.gateway);
        let NicOptions { nic_allow: allow, nic_mode: mode } = self.nic_options.clone();
        match &self.nic {
            None if !allow.is_empty() => Err(Error::new("`nic-allow` guards a link: name it with `nic`")),
            None | Some(Link::MemifClient(_) | Link::MemifServer(_)) if mode.is_some() => {
                Err(Error::new("`nic-mode` is for an interface: name one with `nic`"))
            }
            None if address.is_none() && gateway.is_none() => Ok(None),
            None => Err(Error::new("`address` and `gateway` describe a link: name it with `nic`")),
            Some(Link::MemifClient(_) | Link::MemifServer(_)) if address.is_none() => {
                Err(Error::new("a memif link needs an address, such as --address 192.0.2.1/24"))
            }
            Some(link) => Ok(Some(Nic { link: link.clone(), address, gateway, allow, mode: mode.unwrap_or_default() })),
        }
    }
}

/// A bare name stands for every file of that name, and a path for one file.
fn native(program: &Path) -> Result<Vec<u8>> {
    let is_bare = program.file_name() == Some(program.as_os_str());
    let named = if is_bare { Ok(program.into()) } else { program.canonicalize() };
    Ok(named.context(format_args!("cannot find the native program {}", program.display()))?.into_os_string().into_vec())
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

/// Reads an address and a port to listen on.
pub fn endpoint(text: &str) -> Result<SocketAddr, String> {
    let parsed = text.replacen("localhost:", "127.0.0.1:", 1).parse().ok();
    parsed
        .filter(|address: &SocketAddr| address.port() != 0)
        .ok_or_else(|| "expected an address and a port, such as 127.0.0.1:9100, or 0.0.0.0:9100 for all".into())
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
