//! The files of a guest's directory that can be written.

use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{CAP_SYS_NICE, CAP_SYS_RESOURCE};
use sinter_control::standin::Request;

use super::status;
use super::subject::Subject;
use crate::abi::Result;
use crate::abi::errno::{EACCES, EINVAL, EPERM, ERANGE, ESRCH};
use crate::fs;
use crate::identity::Caller;
use crate::process::Member;

/// `OOM_SCORE_ADJ_MAX`, and what stands for the two ends in the older `oom_adj`.
const MOST_ADJUSTMENT: i32 = 1000;
const OLD_MOST: i32 = 15;
const OLD_LEAST: i32 = -17;

/// A number as Linux's `kstrtoll` reads it with a base of 0.
fn integer(bytes: &[u8]) -> Result<i64> {
    let text = str::from_utf8(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).map_err(|_| EINVAL)?.trim();
    let (sign, digits) = text.strip_prefix('-').map_or((1, text.strip_prefix('+').unwrap_or(text)), |rest| (-1, rest));
    let (digits, base) = match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&digits[2..], 16),
        [b'0', ..] => (digits, 8),
        _ => (digits, 10),
    };
    if digits.is_empty() || !digits.chars().all(|digit| digit.is_digit(base)) {
        return Err(EINVAL);
    }
    i64::from_str_radix(digits, base).map(|value| sign * value).map_err(|_| ERANGE)
}

fn unsigned<T: TryFrom<i64>>(bytes: &[u8]) -> Result<T> {
    integer(bytes).and_then(|value| value.try_into().map_err(|_| if value < 0 { EINVAL } else { ERANGE }))
}

fn line(value: impl core::fmt::Display) -> Result<Vec<u8>> {
    Ok(format!("{value}\n").into_bytes())
}

pub(super) fn name(subject: &Subject, _: &Caller) -> Result<Vec<u8>> {
    Ok([&status::name(subject)[..], b"\n"].concat())
}

pub(super) fn set_name(subject: &Subject, caller: &Caller, bytes: &[u8]) -> Result<()> {
    let member = subject.member().ok_or(ESRCH)?;
    if !Arc::ptr_eq(&member.signals.process, &caller.signals.process) {
        return Err(EINVAL.because("only a thread of the same process may rename one"));
    }
    member.set_name(bytes);
    Ok(())
}

/// The stand-in holds the login id and the audit session, so its children inherit them and the host's tools see them.
pub(super) fn login_id(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    subject.standin_text(caller, "loginuid")
}

pub(super) fn set_login_id(subject: &Subject, caller: &Caller, bytes: &[u8]) -> Result<()> {
    /// More than any id has, and little enough for a request.
    const MOST_BYTES: usize = 32;
    if subject.member().is_none_or(|member| !Arc::ptr_eq(&member.thread, &caller.thread)) {
        return Err(EPERM.because("a thread can only set its own login id"));
    }
    // The host takes this write only from the stand-in itself, which has the guest's capabilities.
    let (file, request) =
        (subject.open_standin_file("loginuid")?, Request::Write(&bytes[..bytes.len().min(MOST_BYTES)]));
    subject.process.standin.call(&caller.thread, request, &[&file]).map(drop)
}

pub(super) fn oom_adjustment(subject: &Subject, _: &Caller) -> Result<Vec<u8>> {
    subject.process.pull_oom_adjustment();
    line(subject.process.oom_adjustment())
}

/// Whether the caller has `CAP_SYS_RESOURCE`, which a value below `floor` needs, as in Linux's `__set_oom_adj`.
fn check_lowering(caller: &Caller, value: i32, floor: i32) -> Result<bool> {
    match caller.credentials.has(CAP_SYS_RESOURCE) {
        false if value < floor => Err(EACCES.because("so low a value needs CAP_SYS_RESOURCE")),
        is_privileged => Ok(is_privileged),
    }
}

pub(super) fn set_oom_adjustment(Subject { process, .. }: &Subject, caller: &Caller, bytes: &[u8]) -> Result<()> {
    let value = i32::try_from(integer(bytes)?).map_err(|_| ERANGE)?;
    if !(-MOST_ADJUSTMENT..=MOST_ADJUSTMENT).contains(&value) {
        return Err(EINVAL);
    }
    process.pull_oom_adjustment();
    process
        .set_oom_adjustment(value, check_lowering(caller, value, process.oom_floor())?)
        .map(|()| process.push_oom_adjustment())
}

pub(super) fn old_oom_adjustment(subject: &Subject, _: &Caller) -> Result<Vec<u8>> {
    subject.process.pull_oom_adjustment();
    line((subject.process.oom_adjustment() * -OLD_LEAST / MOST_ADJUSTMENT).min(OLD_MOST))
}

pub(super) fn set_old_oom_adjustment(Subject { process, .. }: &Subject, caller: &Caller, bytes: &[u8]) -> Result<()> {
    let value = match i32::try_from(integer(bytes)?).map_err(|_| ERANGE)? {
        OLD_MOST => MOST_ADJUSTMENT,
        value @ OLD_LEAST..OLD_MOST => value * MOST_ADJUSTMENT / -OLD_LEAST,
        _ => return Err(EINVAL),
    };
    process.pull_oom_adjustment();
    check_lowering(caller, value, process.oom_adjustment())?;
    process.set_oom_adjustment(value, false).map(|()| process.push_oom_adjustment())
}

/// The score by which the OOM killer would choose the guest is its space's.
pub(super) fn oom_score(subject: &Subject, _: &Caller) -> Result<Vec<u8>> {
    let score = |member: Arc<Member>| fs::read_of_process(member.resources().space.pid(), "oom_score");
    subject.process.first_member().map_or_else(|| line(0), score)
}

pub(super) fn core_filter(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    let filter = *subject.process.core_filter.lock();
    filter.map_or_else(|| subject.standin_text(caller, "coredump_filter"), |bits| line(format_args!("{bits:08x}")))
}

pub(super) fn set_core_filter(subject: &Subject, _: &Caller, bytes: &[u8]) -> Result<()> {
    /// `MMF_DUMP_FILTER_BITS` of them.
    const KNOWN_BITS: u32 = 0x1ff;
    *subject.process.core_filter.lock() = Some(unsigned::<u32>(bytes)? & KNOWN_BITS);
    Ok(())
}

/// The subject's thread, if the caller may see and set its timer slack.
fn slack_holder(subject: &Subject, caller: &Caller) -> Result<Arc<Member>> {
    let member = subject.member().ok_or(ESRCH)?;
    let may = Arc::ptr_eq(&member.thread, &caller.thread) || caller.credentials.has(CAP_SYS_NICE);
    if may { Ok(member) } else { Err(EPERM) }
}

pub(super) fn timer_slack(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    line(slack_holder(subject, caller)?.timer_slack_ns.load(Relaxed))
}

pub(super) fn set_timer_slack(subject: &Subject, caller: &Caller, bytes: &[u8]) -> Result<()> {
    let nanoseconds = unsigned(bytes)?;
    slack_holder(subject, caller).map(|member| member.set_timer_slack(nanoseconds))
}

pub(super) fn nothing(_: &Subject, _: &Caller) -> Result<Vec<u8>> {
    Err(EINVAL)
}

pub(super) fn clear_references(subject: &Subject, _: &Caller, bytes: &[u8]) -> Result<()> {
    const RESET_PEAK: i64 = 5;
    if integer(bytes)? != RESET_PEAK {
        return Err(EINVAL.because("only the peak can be reset, since the marks on pages are the whole space's"));
    }
    let resources = subject.member().ok_or(ESRCH)?.resources();
    resources.memory.with_footprint(|footprint| footprint.peak_kib = 0);
    resources.space.resident(&resources.memory).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_as_linux_reads_them() {
        let good = [&b"0"[..], b" 500\n", b"-1000", b"+7", b"0x31", b"010"];
        assert_eq!(good.map(|text| integer(text).ok()), [0, 500, -1000, 7, 0x31, 8].map(Some));
        assert!(
            [&b""[..], b"-", b"--1", b"0x", b"08", b"1 2", b"\xff"].iter().all(|text| integer(text) == Err(EINVAL))
        );
    }
}
