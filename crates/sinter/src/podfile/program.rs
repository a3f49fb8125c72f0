//! One `[programs.NAME]` table.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::source::Mistake;
use super::value::Value;
use super::{Entry, Live, Ready, Restart, command, env_file};
use crate::cli::options::{CLASS, Choices};
use crate::text::signal_number;
use crate::user::User;

type Result<T> = std::result::Result<T, Mistake>;

pub const KEYS: &[&str] = &[
    "command",
    "after",
    "ready",
    "live",
    "env",
    "env-file",
    "cwd",
    "user",
    "restart",
    "essential",
    "class",
    "cpu",
    "memory",
    "fuse",
    "native",
    "stop",
    "log",
];
const RESTART: Choices<Restart> =
    &[("no", Restart::No), ("on-failure", Restart::OnFailure), ("always", Restart::Always)];

/// The program, and the names in its `after`, which are not looked up yet.
pub fn read<'a>(value: &Value<'a>, folder: &Path) -> Result<(Entry, Vec<Value<'a>>)> {
    let at_name = |problem: String, fix| Mistake::new(value.key_span.clone(), problem, fix);
    if value.key.is_empty() || value.key.len() > 255 {
        return Err(at_name("a program's name has from 1 to 255 bytes".into(), "choose another"));
    }
    let table = value.table("a table: write `[programs.NAME]`, with a `command` below it")?;
    table.check_keys(KEYS, super::KEYS)?;
    let mut env = Vec::new();
    table.get("env-file", |value| env_files(value, folder, &mut env))?;
    for (name, value) in table.get("env", environment)?.unwrap_or_default() {
        env_file::set(&mut env, &name, value);
    }
    let cwd = table.get("cwd", |value| directory(value, folder))?.unwrap_or_else(|| folder.to_owned());
    let Some((command, file)) = table.get("command", |value| command::read(value, &cwd, &env))? else {
        return Err(at_name(
            format!("`{}` has no command", value.key),
            "add `command = \"PROGRAM ARGUMENT\"` below it",
        ));
    };
    let (stop_signal, stop_grace) = table.get("stop", stop)?.unwrap_or_default();
    let after = table.get("after", |value| value.items("a list of programs, such as [\"redis\"]"))?.unwrap_or_default();
    let memory_bytes = table.get("memory", size)?;
    let fuse = |value: &Value| match value.boolean()? {
        true if memory_bytes.is_some() => {
            Err(value.mistake("a program with `memory` needs a space of its own", "remove one of the two keys"))
        }
        fuse => Ok(fuse),
    };
    let native = table.get("native", Value::boolean)?.unwrap_or(false);
    for key in ["class", "cpu", "fuse"].into_iter().filter(|_| native) {
        let problem = format!("`{key}` has no effect on a native program");
        table.get(key, |value| {
            Err::<(), _>(Mistake::new(value.key_span.clone(), problem, "remove one of the two keys"))
        })?;
    }
    let usual = Entry::new(value.key, command, file, cwd);
    let entry = Entry {
        after: after.iter().map(|name| name.string().map(String::from)).collect::<Result<_>>()?,
        ready: table.get("ready", |value| Ready::read(value, &usual.cwd, &env))?,
        live: table.get("live", |value| Live::read(value, &usual.cwd, &env))?,
        user: table.get("user", user)?,
        restart: table.get("restart", |value| value.choice(RESTART))?.unwrap_or(usual.restart),
        essential: table.get("essential", Value::boolean)?.unwrap_or(usual.essential),
        class: table.get("class", |value| value.choice(CLASS))?.unwrap_or(usual.class),
        cpu_percent: table.get("cpu", |value| value.parsed(percent))?,
        memory_bytes,
        fuse: table.get("fuse", fuse)?.unwrap_or(memory_bytes.is_none()),
        native,
        stop_signal: stop_signal.unwrap_or(usual.stop_signal),
        stop_grace,
        log: table.get("log", |value| value.output_path(folder))?,
        env,
        ..usual
    };
    Ok((entry, after))
}

/// An amount of memory. Its units are powers of 1024, as in systemd and Docker.
fn size(value: &Value) -> Result<u64> {
    const EXPECTED: &str = "a size of 1M or more with its unit, such as \"512M\" or \"1.5G\"";
    let text = value.content.as_str().ok_or_else(|| value.wrong_type(EXPECTED))?.to_ascii_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let is_unit = |letter: &&str| matches!(unit.strip_prefix(letter), Some("" | "B" | "I" | "IB"));
    let scale = ["K", "M", "G", "T"].iter().position(is_unit).map(|power| 1024u64 << (10 * power));
    let bytes = number.trim().parse::<f64>().ok().zip(scale).map(|(number, scale)| (number * scale as f64) as u64);
    value
        .checked(bytes.filter(|bytes| (1 << 20..1 << 60).contains(bytes)).ok_or_else(|| format!("expected {EXPECTED}")))
}

fn env_files(value: &Value, folder: &Path, env: &mut Vec<(String, String)>) -> Result<()> {
    let files = if value.content.is_str() { vec![value.clone()] } else { value.items("a path, or a list of paths")? };
    files.iter().try_for_each(|file| {
        let read = env_file::read(&folder.join(file.string()?), env);
        read.map_err(|error| file.mistake(error.message, "the file is named here"))
    })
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
        let fix = "make it, or correct the path; a relative one starts at the pod file";
        return Err(value.mistake(format!("there is no folder {}", path.display()), fix));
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
