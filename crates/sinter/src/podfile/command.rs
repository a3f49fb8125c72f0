//! Commands in a pod file: a list of words, or one string that is split as a shell would.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::source::Mistake;
use super::value::Value;
use crate::lookup;

/// The command's words, and the file that it names for a program with this directory and environment.
pub fn read(value: &Value, cwd: &Path, env: &[(String, String)]) -> Result<(Vec<String>, PathBuf), Mistake> {
    let words = if value.content.is_str() {
        split(value.string()?).map_err(|(problem, fix)| value.mistake(problem, fix))?
    } else {
        value.items("a string, or a list of strings")?.iter().map(Value::word).collect::<Result<_, _>>()?
    };
    let Some(name) = words.first().filter(|name| !name.is_empty()) else {
        return Err(value.mistake("the command is empty", "name a program"));
    };
    let own_path = env.iter().find(|(name, _)| name == "PATH").map(|(_, path)| OsString::from(path));
    match lookup::find(name.as_ref(), own_path.or_else(|| std::env::var_os("PATH")).as_deref(), cwd) {
        Ok(file) => Ok((words, cwd.join(file))),
        Err(error) => {
            Err(Mistake { status: error.status, ..value.mistake(error.message, fix(name, error.status, cwd)) })
        }
    }
}

fn fix(name: &str, status: u8, cwd: &Path) -> String {
    let system = ["/usr/local/sbin", "/usr/sbin", "/sbin"].map(|folder| Path::new(folder).join(name));
    if status == 126 {
        "name a file that this user may execute (see chmod +x)".into()
    } else if name.contains('=') {
        "set variables with `env = { NAME = \"value\" }`".into()
    } else if name.contains(' ') {
        "in a list, each word is a string of its own".into()
    } else if name.contains('/') {
        format!("correct the path; a relative one starts at {}", cwd.display())
    } else if cwd.join(name).is_file() {
        format!("write ./{name} for the file in the program's directory")
    } else if let Some(file) = system.iter().find(|file| file.is_file()) {
        format!("it is not on PATH: write {}", file.display())
    } else {
        "install it, or give its full path".into()
    }
}

/// Splits `text` into words. What only a real shell could carry out is refused, lest it become an argument.
fn split(text: &str) -> Result<Vec<String>, (String, &'static str)> {
    if let Some(found) = shell_syntax(text) {
        let fix = "no shell runs this: write [\"sh\", \"-c\", \"...\"], or put the character in single quotes";
        return Err((format!("the command has a shell's `{found}`"), fix));
    }
    shlex::split(text).ok_or_else(|| ("the command ends inside a quote".into(), "close the quote"))
}

/// The first operator or expansion that is not quoted.
fn shell_syntax(text: &str) -> Option<char> {
    let (mut characters, mut quote) = (text.chars(), None);
    while let Some(character) = characters.next() {
        match (quote, character) {
            (Some(open), _) if open == character => quote = None,
            (Some('\''), _) => {}
            (_, '\\') => drop(characters.next()),
            (None, '\'' | '"') => quote = Some(character),
            (_, '$' | '`') | (None, '|' | '&' | ';' | '<' | '>') => return Some(character),
            _ => {}
        }
    }
    None
}
