//! The smaller files of a guest's directory.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{O_CLOEXEC, SEEK_CUR};
use zerocopy::IntoBytes;

use super::subject::Subject;
use crate::abi::errno::ENOENT;
use crate::abi::{Fd, PAGE_SIZE, Result};
use crate::fs::{self, HostFile};
use crate::identity::{Caller, UNLIMITED};
use crate::process::Usage;

/// The name and the unit of each resource, by `RLIMIT_*`.
const RESOURCES: [(&str, &str); 16] = [
    ("cpu time", "seconds"),
    ("file size", "bytes"),
    ("data size", "bytes"),
    ("stack size", "bytes"),
    ("core file size", "bytes"),
    ("resident set", "bytes"),
    ("processes", "processes"),
    ("open files", "files"),
    ("locked memory", "bytes"),
    ("address space", "bytes"),
    ("file locks", "locks"),
    ("pending signals", "signals"),
    ("msgqueue size", "bytes"),
    ("nice priority", ""),
    ("realtime priority", ""),
    ("realtime timeout", "us"),
];

pub(super) fn auxiliary_vector(subject: &Subject, _: &Caller) -> Result<Vec<u8>> {
    Ok(subject.process.image.lock().auxiliary.as_bytes().to_vec())
}

/// All of a process's children count as its oldest thread's.
pub(super) fn children(subject: &Subject, _: &Caller) -> Result<Vec<u8>> {
    let is_oldest = subject.process.first_member().is_some_and(|first| first.tid() == subject.id());
    let children = subject.process.children().into_iter().filter(|_| is_oldest);
    Ok(children.flat_map(|pid| format!("{pid} ").into_bytes()).collect())
}

pub(super) fn command_line(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    let image = subject.process.image.lock().clone();
    let arguments = subject.memory(caller, image.arguments.clone());
    if arguments.last().is_none_or(|&last| last == 0) {
        return Ok(arguments);
    }
    // The program has written a title that runs on into its environment.
    let end = image.environment.end.max(image.arguments.end).min(image.arguments.start + PAGE_SIZE);
    let title = subject.memory(caller, image.arguments.start..end);
    Ok(title.split_inclusive(|&byte| byte == 0).next().unwrap_or_default().to_vec())
}

pub(super) fn environment(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    let range = subject.process.image.lock().environment.clone();
    Ok(subject.memory(caller, range))
}

/// A process's figures take in those of its reaped children, as in Linux.
pub(super) fn io(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    caller.thread.collect_usage();
    let Usage { transfers: [reads, writes], transferred_bytes: [read, written], blocks, .. } = match subject.thread {
        Some(_) => subject.member().as_deref().map_or(Usage::ZERO, Usage::of),
        None => subject.process.usage() + subject.process.children_usage(),
    };
    let [fetched, stored] = blocks.map(|count| count * 512);
    let calls = format!("rchar: {read}\nwchar: {written}\nsyscr: {reads}\nsyscw: {writes}\n");
    Ok(format!("{calls}read_bytes: {fetched}\nwrite_bytes: {stored}\ncancelled_write_bytes: 0\n").into_bytes())
}

pub(super) fn personality(subject: &Subject, _: &Caller) -> Result<Vec<u8>> {
    Ok(if subject.process.scatters.load(Relaxed) { b"00000000\n" } else { b"00040000\n" }.to_vec())
}

pub(super) fn limits(subject: &Subject, _: &Caller) -> Result<Vec<u8>> {
    subject.process.pull();
    let row = |name: &str, soft: &str, hard: &str, unit: &str| {
        let width = if unit.is_empty() { 0 } else { 10 };
        format!("{name:<25} {soft:<20} {hard:<20} {unit:<width$}\n")
    };
    let show = |value: u64| if value == UNLIMITED { "unlimited".into() } else { value.to_string() };
    let mut text = row("Limit", "Soft Limit", "Hard Limit", "Units");
    for (resource, (name, unit)) in (0..).zip(RESOURCES) {
        let limit = subject.process.limits.get(resource).ok_or(ENOENT)?;
        text += &row(&format!("Max {name}"), &show(limit.soft), &show(limit.hard), unit);
    }
    Ok(text.into_bytes())
}

pub(super) fn descriptor_info(subject: &Subject, fd: Fd) -> Result<Vec<u8>> {
    let files = subject.files()?;
    let file = files.get_any(fd).map_err(|_| ENOENT)?;
    let flags = file.flags() | if files.closes_on_exec(fd) == Ok(true) { O_CLOEXEC } else { 0 };
    let mut text = format!("pos:\t{}\nflags:\t0{flags:o}\n", file.file.seek(0, SEEK_CUR).unwrap_or(0));
    match file.downcast::<HostFile>() {
        Some(host) => {
            text.extend(String::from_utf8_lossy(&fs::descriptor_info(host.descriptor())?).split_inclusive('\n').skip(2))
        }
        None => text += &format!("mnt_id:\t0\nino:\t{}\n{}", file.file.stat()?.inode, file.file.details()),
    }
    Ok(text.into_bytes())
}
