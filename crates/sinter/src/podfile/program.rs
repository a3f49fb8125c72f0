//! One `[programs.NAME]` table.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::source::Mistake;
use super::value::Value;
use super::{Entry, Probe, Ready, Restart, command};
use crate::cli::options::{CLASS, Choices};
use crate::text::signal_number;
use crate::user::User;

type Result<T> = std::result::Result<T, Mistake>;

pub const KEYS: &[&str] =
    &["command", "after", "ready", "env", "cwd", "user", "restart", "essential", "class", "cpu", "fuse", "stop", "log"];
const RESTART: Choices<Restart> =
    &[("no", Restart::No), ("on-failure", Restart::OnFailure), ("always", Restart::Always)];
const READY_TIMEOUT: Duration = Duration::from_secs(30);

/// The program, and the names in its `after`, which are not looked up yet.
pub fn read<'a>(value: &Value<'a>, folder: &Path) -> Result<(Entry, Vec<Value<'a>>)> {
    let at_name = |problem: String, mend| Mistake::new(value.key_span.clone(), problem, mend);
    if value.key.is_empty() || value.key.len() > 255 {
        return Err(at_name("a program's name has from 1 to 255 bytes".into(), "choose another"));
    }
    let table = value.table("a table: write `[programs.NAME]`, with a `command` below it")?;
    table.check_keys(KEYS, super::KEYS)?;
    let env = table.get("env", environment)?.unwrap_or_default();
    let cwd = table.get("cwd", |value| directory(value, folder))?.unwrap_or_else(|| folder.to_owned());
    let Some((command, file)) = table.get("command", |value| command::read(value, &cwd, &env))? else {
        return Err(at_name(
            format!("`{}` has no command", value.key),
            "add `command = \"PROGRAM ARGUMENT\"` below it",
        ));
    };
    let (stop_signal, stop_grace) = table.get("stop", stop)?.unwrap_or_default();
    let entry = Entry {
        name: value.key.to_owned(),
        command,
        file,
        after: Vec::new(),
        ready: table.get("ready", |value| ready(value, &cwd, &env))?,
        user: table.get("user", user)?,
        restart: table.get("restart", |value| value.choice(RESTART))?.unwrap_or_default(),
        essential: table.get("essential", Value::boolean)?.unwrap_or(false),
        class: table.get("class", |value| value.choice(CLASS))?.unwrap_or_default(),
        cpu_percent: table.get("cpu", |value| value.parsed(percent))?,
        fuse: table.get("fuse", Value::boolean)?.unwrap_or(true),
        stop_signal: stop_signal.unwrap_or(libc::SIGTERM),
        stop_grace,
        log: table.get("log", |value| value.output_path(folder))?,
        env,
        cwd,
    };
    let after = table.get("after", |value| value.items("a list of programs, such as [\"redis\"]"))?;
    Ok((entry, after.unwrap_or_default()))
}

fn percent(text: &str) -> std::result::Result<std::num::NonZeroU32, String> {
    let number = text.strip_suffix('%').and_then(|number| number.parse().ok());
    number.ok_or_else(|| "write a whole percentage of one CPU above zero, such as \"30%\"".into())
}

fn environment(value: &Value) -> Result<Vec<(String, String)>> {
    let variable = |value: &Value| {
        if value.key.is_empty() || value.key.contains(['=', '\0']) {
            let problem = format!("`{}` cannot name a variable", value.key);
            return Err(Mistake::new(value.key_span.clone(), problem, "a name is not empty and has no `=`"));
        }
        Ok((value.key.to_owned(), value.word()?))
    };
    value.entries()?.iter().map(variable).collect()
}

fn directory(value: &Value, folder: &Path) -> Result<PathBuf> {
    let path = folder.join(value.string()?);
    if !path.is_dir() {
        let mend = "make it, or correct the path; a relative one starts at the pod file";
        return Err(value.mistake(format!("there is no folder {}", path.display()), mend));
    }
    Ok(path)
}

fn user(value: &Value) -> Result<User> {
    let unknown = |what| value.mistake(format!("unknown {what}"), "create it, or name one that `getent` knows");
    let user = User::find(&value.word()?).map_err(unknown)?;
    if !user.is_within_reach() {
        return Err(value.mistake("only root can start a program as another user", "run as root, or remove `user`"));
    }
    Ok(user)
}

fn stop(value: &Value) -> Result<(Option<i32>, Option<Duration>)> {
    let table = value.table("a table, such as { signal = \"TERM\", grace = \"10s\" }")?;
    table.check_keys(&["signal", "grace"], &[])?;
    let signal = |value: &Value| {
        let word = value.word()?;
        let signal = signal_number(&word).or_else(|| word.parse().ok().filter(|number| (1..=64).contains(number)));
        value.checked(signal.ok_or_else(|| "expected a signal, such as \"TERM\", \"INT\" or \"QUIT\"".into()))
    };
    Ok((table.get("signal", signal)?, table.get("grace", Value::duration)?))
}

fn ready(value: &Value, cwd: &Path, env: &[(String, String)]) -> Result<Ready> {
    let table = value.table("a table, such as { tcp = 8080 }")?;
    table.check_keys(&["tcp", "unix", "command", "exit", "timeout"], &[])?;
    let probes = [
        table.get("tcp", addresses)?.map(Probe::Tcp),
        table.get("unix", Value::string)?.map(|path| Probe::Unix(cwd.join(path))),
        table.get("command", |value| command::read(value, cwd, env))?.map(|(words, _)| Probe::Command(words)),
        table.get("exit", Value::boolean)?.and_then(|wanted| wanted.then_some(Probe::Exit)),
    ];
    let mut probes = probes.into_iter().flatten();
    let (Some(probe), None) = (probes.next(), probes.next()) else {
        return Err(value.mistake("`ready` takes exactly one check", "give `tcp`, `unix`, `command` or `exit = true`"));
    };
    Ok(Ready { probe, timeout: table.get("timeout", Value::duration)?.unwrap_or(READY_TIMEOUT) })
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
