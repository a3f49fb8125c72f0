//! Sinter's own messages, and names as they appear in them.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::{ErrorKind, Write};

pub use sinter_control::signal::{signal_name, signal_number};

/// Prints a line in the place of [`say`].
pub(crate) type Voice = Box<dyn Fn(String)>;

thread_local!(static VOICE: RefCell<Option<Voice>> = RefCell::default());

/// Sets who prints the calling thread's messages.
pub(crate) fn set_voice(voice: Option<Voice>) {
    VOICE.set(voice);
}

/// Prints `sinter: MESSAGE` on standard error, in one write. With standard error closed there is nobody to tell.
pub fn say(message: impl Display) {
    let line = format!("sinter: {message}\n");
    VOICE.with_borrow(|voice| match voice {
        Some(print) => print(line),
        None => {
            if std::io::stderr().write_all(line.as_bytes()).is_err_and(|error| error.kind() == ErrorKind::BrokenPipe) {
                // A stand-in would pass the signal on to its guest.
                crate::sys::signals::discard(libc::SIGPIPE);
            }
        }
    });
}

/// Any bytes as text on one line: control characters and invalid UTF-8 are escaped, so that no name can forge a line
/// or steer a terminal.
pub fn printable(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for character in chunk.valid().chars() {
            if character.is_control() {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// A line of a program's output as text, with its tabs and without its line end.
pub(crate) fn printable_line(line: &[u8]) -> String {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let fields = line.strip_suffix(b"\r").unwrap_or(line).split(|byte| *byte == b'\t');
    fields.map(printable).collect::<Vec<_>>().join("\t")
}

/// The one of `known` that `word` is most like, if any is close.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.to_lowercase().chars().take(64).collect();
    let scored = known.into_iter().map(|name| (strsim::jaro_winkler(&word, &name.to_lowercase()), name));
    scored.filter(|(score, _)| *score > 0.7).max_by(|left, right| left.0.total_cmp(&right.0)).map(|(_, name)| name)
}

/// The exit status that a shell gives for this wait status.
pub fn shell_status(status: i32) -> u8 {
    (if libc::WIFSIGNALED(status) { 128 + libc::WTERMSIG(status) } else { libc::WEXITSTATUS(status) }) as u8
}

/// How a process with this wait status ended: `exited with status 3`, or `was killed by SIGKILL`.
pub fn ending(status: i32) -> String {
    if libc::WIFSIGNALED(status) {
        format!("was killed by {}", signal_name(libc::WTERMSIG(status)))
    } else {
        format!("exited with status {}", libc::WEXITSTATUS(status))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_stay_on_one_line() {
        assert_eq!(super::printable(b"a\n\x1b[2J\xff\xc3\xa9"), r"a\n\u{1b}[2J\xffé");
    }
}
