//! The file for a crash's core, as `kernel.core_pattern` names it: core(5).

use alloc::ffi::CString;
use alloc::string::ToString;
use alloc::vec::Vec;

use linux_raw_sys::general::{AT_FDCWD, CLOCK_REALTIME, O_CREAT, O_EXCL, O_NOFOLLOW, O_WRONLY, RLIMIT_CORE};
use sinter_machine::clock;
use sinter_machine::sys::path::{self, How};
use sinter_machine::sys::process as host;

use crate::abi::errno::{EINVAL, EOPNOTSUPP};
use crate::abi::{Fd, NS_PER_SECOND, Result};
use crate::file::OpenFile;
use crate::process::Task;
use crate::signal::Signal;
use crate::{fs, procfs};

/// A name that the guest has chosen cannot lead to another directory.
fn escaped(text: &[u8]) -> Vec<u8> {
    let mut text: Vec<_> =
        text.iter().take_while(|&&byte| byte != 0).map(|&it| if it == b'/' { b'!' } else { it }).collect();
    match &text[..] {
        [] => text.push(b'!'),
        b"." | b".." => text[0] = b'!',
        _ => {}
    }
    text
}

/// Replaces each specifier with what `value` gives for its letter.
fn expand(pattern: &[u8], appends_pid: bool, value: impl Fn(u8) -> Vec<u8>) -> Vec<u8> {
    let (mut bytes, mut name, mut has_pid) = (pattern.iter().copied(), Vec::new(), false);
    while let Some(byte) = bytes.next() {
        match (byte == b'%').then(|| bytes.next()) {
            None => name.push(byte),
            Some(Some(b'%')) => name.push(b'%'),
            Some(Some(letter)) => {
                has_pid |= letter == b'p';
                name.extend(value(letter));
            }
            Some(None) => {}
        }
    }
    if appends_pid && !has_pid { [name, b".".into(), value(b'p')].concat() } else { name }
}

fn value(task: &Task, signal: Signal, letter: u8) -> Vec<u8> {
    let program = || task.process.image.lock().file.clone().map(|file| file.file.link_text()).unwrap_or_default();
    let number = match letter {
        b'e' => return escaped(&task.member.name()),
        b'E' => return escaped(&program()),
        b'f' => return escaped(fs::last_component(&program())),
        b'h' => return escaped(&host::names().map_or([0; 65], |names| names[1])),
        b'p' | b'P' => task.caller.pid as u64,
        b'i' | b'I' => task.caller.tid as u64,
        b'u' => task.caller.credentials.user.real.into(),
        b'g' => task.caller.credentials.group.real.into(),
        b'd' => 1,
        b's' => signal.number() as u64,
        b't' => clock::read(CLOCK_REALTIME as i32).unwrap_or(0) / NS_PER_SECOND,
        b'c' => task.caller.limits.soft(RLIMIT_CORE),
        b'C' => host::cpu_and_node().map_or(0, |[cpu, _]| cpu.into()),
        _ => return Vec::new(),
    };
    number.to_string().into()
}

/// Makes the file with the task's own rights, in the place of an older one. Returns its name too.
pub(super) fn create(task: &Task, signal: Signal) -> Result<(Vec<u8>, OpenFile)> {
    let [pattern, uses_pid] = ["sys/kernel/core_pattern", "sys/kernel/core_uses_pid"].map(fs::read_proc);
    let (pattern, appends_pid) = (pattern?, uses_pid? != b"0\n");
    if pattern.starts_with(b"|") || pattern.starts_with(b"@") {
        return Err(EOPNOTSUPP.because("kernel.core_pattern names a program, which only the kernel can call"));
    }
    let name = expand(pattern.trim_ascii_end(), appends_pid, |letter| value(task, signal, letter));
    let lookup = procfs::lookup(task, Fd(AT_FDCWD), CString::new(&name[..]).map_err(|_| EINVAL)?, 0)?;
    // If an older one stays, making the new one fails.
    let _ = lookup.in_parent(|name| path::remove(name, 0));
    let how = How { flags: (O_WRONLY | O_CREAT | O_EXCL | O_NOFOLLOW).into(), mode: 0o600, resolve: 0 };
    lookup.open(how).map(|file| (name, file))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn specifiers_are_expanded() {
        let value = |letter| match letter {
            b'p' => b"7".into(),
            b'e' => escaped(b"../a\0b"),
            _ => Vec::new(),
        };
        assert_eq!(expand(b"core", false, value), b"core");
        assert_eq!(expand(b"core", true, value), b"core.7");
        assert_eq!(expand(b"/cores/%e.%p", true, value), b"/cores/..!a.7");
        assert_eq!(expand(b"%%p%z%", true, value), b"%p.7");
        assert_eq!([&b""[..], b".", b".."].map(escaped), [&b"!"[..], b"!", b"!."]);
    }
}
