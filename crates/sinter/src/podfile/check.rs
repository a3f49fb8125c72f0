//! A program's `ready` and `live` checks.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::command;
use super::source::Mistake;
use super::value::{Table, Value};

type Result<T> = std::result::Result<T, Mistake>;

const READY_TIMEOUT: Duration = Duration::from_secs(30);
const LIVE_INTERVAL: Duration = Duration::from_secs(2);
const LIVE_TIMEOUT: Duration = Duration::from_secs(5);
const LIVE_FAILURES: u32 = 3;
const LIVE_START_PERIOD: Duration = Duration::from_secs(10);

/// How to tell that a program is ready, and how long to wait for that.
#[derive(Debug, PartialEq, Eq)]
pub struct Ready {
    pub probe: Probe,
    pub timeout: Duration,
}

/// How to tell that a program still works.
#[derive(Debug, PartialEq, Eq)]
pub struct Live {
    pub probe: Probe,
    pub interval: Duration,
    /// For each attempt.
    pub timeout: Duration,
    /// So many in a row restart the program.
    pub failures: u32,
    /// Failures do not count for so long after a start, unless the program has passed a check already.
    pub start_period: Duration,
}

/// A sign that a program works.
#[derive(Debug, PartialEq, Eq)]
pub enum Probe {
    /// One of these addresses accepts a connection.
    Tcp(Vec<SocketAddr>),
    /// This Unix socket does.
    Unix(PathBuf),
    /// A `GET` has a 2xx reply.
    Http(Url),
    /// This command succeeds.
    Command(Vec<String>),
    /// The program itself has ended with status 0.
    Exit,
}

/// An `http` URL.
#[derive(Debug, PartialEq, Eq)]
pub struct Url {
    /// The host and the port, as they were written.
    pub authority: String,
    pub host: String,
    pub port: u16,
    /// The path and the query.
    pub target: String,
}

impl Ready {
    /// That of a step which the other programs wait for, however long it takes.
    pub const SET_UP: Self = Self { probe: Probe::Exit, timeout: Duration::from_secs(7 * 86400) };

    pub fn read(value: &Value, cwd: &Path, env: &[(String, String)]) -> Result<Self> {
        let table = value.table("a table, such as { tcp = 8080 }")?;
        table.check_keys(&["tcp", "unix", "http", "command", "exit", "timeout"], &[])?;
        let probe = probe(value, &table, cwd, env, "give `tcp`, `unix`, `http`, `command` or `exit = true`")?;
        Ok(Self { probe, timeout: table.get("timeout", Value::duration)?.unwrap_or(READY_TIMEOUT) })
    }
}

impl Live {
    pub fn read(value: &Value, cwd: &Path, env: &[(String, String)]) -> Result<Self> {
        let table = value.table("a table, such as { tcp = 8080 }")?;
        table
            .check_keys(&["tcp", "unix", "http", "command", "interval", "timeout", "failures", "start-period"], &[])?;
        let time = |value: &Value| {
            let time = Some(value.duration()?).filter(|time| !time.is_zero());
            value.checked(time.ok_or_else(|| "expected a time above zero".into()))
        };
        let count = |value: &Value| {
            let count = u32::try_from(value.integer()?).ok().filter(|count| *count > 0);
            value.checked(count.ok_or_else(|| "expected a whole number above zero".into()))
        };
        Ok(Self {
            probe: probe(value, &table, cwd, env, "give `tcp`, `unix`, `http` or `command`")?,
            interval: table.get("interval", time)?.unwrap_or(LIVE_INTERVAL),
            timeout: table.get("timeout", time)?.unwrap_or(LIVE_TIMEOUT),
            failures: table.get("failures", count)?.unwrap_or(LIVE_FAILURES),
            start_period: table.get("start-period", Value::duration)?.unwrap_or(LIVE_START_PERIOD),
        })
    }
}

fn probe(value: &Value, table: &Table, cwd: &Path, env: &[(String, String)], fix: &str) -> Result<Probe> {
    let probes = [
        table.get("tcp", addresses)?.map(Probe::Tcp),
        table.get("unix", Value::string)?.map(|path| Probe::Unix(cwd.join(path))),
        table.get("http", |value| value.parsed(url))?.map(Probe::Http),
        table.get("command", |value| command::read(value, cwd, env))?.map(|(words, _)| Probe::Command(words)),
        table.get("exit", Value::boolean)?.and_then(|wanted| wanted.then_some(Probe::Exit)),
    ];
    let mut probes = probes.into_iter().flatten();
    match (probes.next(), probes.next()) {
        (Some(probe), None) => Ok(probe),
        _ => Err(value.mistake(format!("`{}` takes exactly one check", value.key), fix)),
    }
}

fn addresses(value: &Value) -> Result<Vec<SocketAddr>> {
    const EXPECTED: &str = "a port from 1 to 65535, or an address such as \"192.0.2.1:80\"";
    let word = value.word().map_err(|_| value.wrong_type(EXPECTED))?;
    let addresses: Option<Vec<SocketAddr>> = match word.strip_prefix("localhost:").unwrap_or(&word).parse() {
        Ok(port) => Some(vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]),
        Err(_) => word.parse().ok().map(|address| vec![address]),
    };
    let addresses = addresses.filter(|addresses| addresses.iter().all(|address| address.port() != 0));
    value.checked(addresses.ok_or_else(|| format!("expected {EXPECTED}")))
}

fn url(text: &str) -> std::result::Result<Url, String> {
    const EXPECTED: &str = "expected a URL such as \"http://127.0.0.1:8080/health\"";
    let uri: http::Uri = text.parse().map_err(|_| EXPECTED)?;
    let authority = uri.authority().ok_or(EXPECTED)?;
    if uri.scheme_str() == Some("https") || authority.as_str().contains('@') {
        return Err("for TLS or a password, check with `command = \"curl --fail URL\"`".into());
    }
    let port = if authority.host() == authority.as_str() { Some(80) } else { authority.port_u16() };
    let is_whole = uri.scheme_str() == Some("http") && !authority.host().is_empty();
    Ok(Url {
        authority: authority.to_string(),
        host: authority.host().trim_matches(['[', ']']).to_owned(),
        port: port.filter(|port| is_whole && *port != 0).ok_or(EXPECTED)?,
        target: uri.query().map_or_else(|| uri.path().to_owned(), |query| format!("{}?{query}", uri.path())),
    })
}
