//! `stat`, `statm` and `status`: proc_pid_stat(5) and its neighbours.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::fmt::Display;

use linux_raw_sys::general::{PROT_EXEC, PROT_WRITE, RLIMIT_RSS, RLIMIT_SIGPENDING, SIGCHLD};

use super::subject::{self, Subject};
use crate::abi::errno::ESRCH;
use crate::abi::{PAGE_SIZE, Result};
use crate::identity::{Caller, Credentials, Ids};
use crate::memory::{Label, Resident};
use crate::process::{CLOCK_TICK_NS, Resources, Usage};
use crate::{fs, sched};

const KIB_PER_PAGE: usize = PAGE_SIZE / 1024;

/// What a guest has mapped, in KiB.
#[derive(Default)]
struct Sizes {
    total: usize,
    peak: usize,
    locked: usize,
    data: usize,
    stack: usize,
    program: usize,
    libraries: usize,
    resident: Resident,
    peak_resident: usize,
}

impl Sizes {
    fn of(subject: &Subject, caller: &Caller) -> Result<Self> {
        let Some(member) = subject.member() else { return Ok(Self::default()) };
        let (Resources { memory, space, .. }, program) =
            (member.resources(), subject.process.image.lock().segments.clone());
        // A pod without `CAP_SYS_PTRACE` can count a space that has served other users only from inside.
        let count = || space.resident(&memory);
        let resident = match count().or_else(|_| subject::visit(&member, caller, count)) {
            Err(ESRCH) => Resident::default(),
            counted => counted?,
        };
        let (mapped, peak_resident) = (memory.sizes(), memory.with_footprint(|footprint| footprint.peak_kib));
        let [total, peak, locked, stack] =
            [mapped.total, mapped.peak, mapped.locked, mapped.stack].map(|bytes| bytes >> 10);
        let mut sizes = Self { total, peak, locked, stack, resident, peak_resident, ..Self::default() };
        for (range, region) in memory.regions().into_iter().filter(|(_, region)| region.label != Label::Stack) {
            let size = range.len() >> 10;
            match region.protection & (PROT_WRITE | PROT_EXEC) {
                PROT_EXEC if program.contains(&range.start) => sizes.program += size,
                PROT_EXEC => sizes.libraries += size,
                _ if region.is_data() => sizes.data += size,
                _ => {}
            }
        }
        Ok(sizes)
    }
}

pub(super) fn name(subject: &Subject) -> Vec<u8> {
    match subject.member().filter(|_| subject.thread.is_some()) {
        Some(member) => member.name().into_iter().take_while(|&byte| byte != 0).collect(),
        None => subject.process.name().into_bytes(),
    }
}

fn state(subject: &Subject) -> (char, &'static str) {
    match subject.member() {
        None => ('Z', "zombie"),
        Some(_) if subject.process.signals.is_stopped() => ('T', "stopped"),
        Some(member) if member.thread.is_asleep() => ('S', "sleeping"),
        Some(_) => ('R', "running"),
    }
}

/// The signals that are pending for the thread, pending for the process, blocked, ignored and caught.
fn signal_sets(subject: &Subject) -> [u64; 5] {
    let (signals, member) = (&subject.process.signals, subject.member());
    let (pending, blocked) =
        member.map_or((0, 0), |member| (member.signals.own_pending().0, member.signals.blocked().0));
    let (ignored, caught) = signals.ignored_and_caught();
    [pending, signals.pending().0, blocked, ignored.0, caught.0]
}

fn joined<T: Display>(values: impl IntoIterator<Item = T>, separator: &str) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(separator)
}

/// The terminal and its foreground group, which only the stand-in has.
fn terminal_fields(subject: &Subject, caller: &Caller) -> Option<String> {
    let text = subject.standin_text(caller, "stat").ok()?;
    let fields = str::from_utf8(text.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace();
    Some(joined(fields.skip(4).take(2), " "))
}

pub(super) fn stat(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    subject.process.pull_scheduling();
    let (process, sizes, member) = (&subject.process, Sizes::of(subject, caller)?, subject.member());
    caller.thread.collect_usage();
    let usage = member.as_deref().filter(|_| subject.thread.is_some()).map_or_else(|| process.usage(), Usage::of);
    let (children, started) = (process.children_usage(), process.started_at / CLOCK_TICK_NS);
    let faults = joined([usage.faults[0], children.faults[0], usage.faults[1], children.faults[1]], " ");
    let times = joined([usage.clock_ticks(), children.clock_ticks()].concat(), " ");
    let [pending, _, blocked, ignored, caught] = signal_sets(subject).map(|set| set & 0x7fff_ffff);
    let (image, heap) =
        (process.image.lock().clone(), member.as_ref().map_or(0, |member| member.resources().memory.heap().start));
    let may_see = member.is_some() && subject.check_inspection(caller).is_ok();
    let addresses =
        |addresses: &[usize]| joined(addresses.iter().map(|&address| if may_see { address } else { 0 }), " ");
    let policy = process.pid_namespace.named(subject.id()).map(|named| named.policy());
    let (nice, real_time, kind) = policy.map_or((0, 0, 0), |it| (it.nice, it.priority, it.kind));
    let priority = if real_time == 0 { 20 + nice } else { -1 - real_time as i32 };
    let (code, arguments, environment) = (&image.segments, &image.arguments, &image.environment);
    let fields = [
        format!(") {} {} {} {}", state(subject).0, process.parent(), process.group(), process.session()),
        terminal_fields(subject, caller).unwrap_or_else(|| "0 -1".into()),
        format!("0 {faults} {times} {priority} {nice}"),
        format!("{} 0 {started}", process.thread_ids().len()),
        format!("{} {} {}", sizes.total * 1024, sizes.resident.total() / KIB_PER_PAGE, process.limits.soft(RLIMIT_RSS)),
        addresses(&[code.start, code.end, image.stack_pointer, 0, 0]),
        format!("{pending} {blocked} {ignored} {caught} 0 0 0 {SIGCHLD} 0 {real_time} {kind} 0 0 0"),
        addresses(&[code.start, code.end, heap, arguments.start, arguments.end, environment.start, environment.end]),
        format!("{}\n", process.zombie_status().unwrap_or(0)),
    ];
    Ok([format!("{} (", subject.id()).into_bytes(), name(subject), fields.join(" ").into_bytes()].concat())
}

pub(super) fn statm(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    let Sizes { total, data, stack, program, resident, .. } = Sizes::of(subject, caller)?;
    let sizes = [total, resident.total(), resident.file + resident.shared, program, 0, data + stack, 0];
    Ok((joined(sizes.map(|size| size / KIB_PER_PAGE), " ") + "\n").into_bytes())
}

fn memory_lines(sizes: &Sizes) -> String {
    let resident = sizes.resident;
    let lines = [
        ("VmPeak", sizes.peak),
        ("VmSize", sizes.total),
        ("VmLck", sizes.locked),
        ("VmPin", 0),
        ("VmHWM", sizes.peak_resident),
        ("VmRSS", resident.total()),
        ("RssAnon", resident.anonymous),
        ("RssFile", resident.file),
        ("RssShmem", resident.shared),
        ("VmData", sizes.data),
        ("VmStk", sizes.stack),
        ("VmExe", sizes.program),
        ("VmLib", sizes.libraries),
        ("VmSwap", resident.swapped),
        ("HugetlbPages", resident.huge),
    ];
    lines.map(|(key, size)| format!("{key}:\t{size:>8} kB\n")).concat()
}

fn set_lines(keys: [&str; 5], sets: [u64; 5]) -> String {
    keys.iter().zip(sets).map(|(key, set)| format!("{key}:\t{set:016x}\n")).collect()
}

fn capability_lines(credentials: &Credentials) -> String {
    let sets = credentials.capabilities;
    let sets = [sets.inheritable, sets.permitted, sets.effective, credentials.bounding_set(), sets.ambient];
    set_lines(["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"], sets)
}

fn identity_lines(subject: &Subject, credentials: &Credentials) -> String {
    let (process, id) = (&subject.process, subject.id());
    let (pid, parent, group, session) = (process.pid, process.parent(), process.group(), process.session());
    let ids = |ids: Ids| joined([ids.real, ids.effective, ids.saved, ids.filesystem], "\t");
    let (users, groups, others) = (ids(credentials.user), ids(credentials.group), joined(&credentials.groups, " "));
    let highest = subject.files().ok().and_then(|files| files.list().last().map(|(fd, _)| fd.0 as usize));
    let slots = (highest.unwrap_or(0) + 1).next_power_of_two().max(64);
    format!(
        "Tgid:\t{pid}\nNgid:\t0\nPid:\t{id}\nPPid:\t{parent}\nTracerPid:\t0\nUid:\t{users}\nGid:\t{groups}\n\
         FDSize:\t{slots}\nGroups:\t{others} \nNStgid:\t{pid}\nNSpid:\t{id}\nNSpgid:\t{group}\nNSsid:\t{session}\n\
         Kthread:\t0\n"
    )
}

/// The thread's CPUs, as a mask in the form of the host's own `line`, and as a list.
fn cpu_lines(subject: &Subject, line: &str) -> Result<String> {
    subject.process.pull_scheduling();
    let (mask, _) = sched::affinity(subject.process.pid_namespace.named(subject.id())?.thread())?;
    let mut digits =
        mask.iter().flat_map(|byte| [byte & 15, byte >> 4]).map(|digit| char::from_digit(digit.into(), 16));
    let form = line.trim_end().rsplit('\t').next().unwrap_or_default().chars().rev();
    let backwards: Vec<char> = form.filter_map(|old| if old == ',' { Some(old) } else { digits.next()? }).collect();
    let cpus: Vec<usize> = (0..8 * mask.len()).filter(|cpu| mask[cpu / 8] >> (cpu % 8) & 1 != 0).collect();
    let runs = cpus.chunk_by(|low, high| low + 1 == *high).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => joined(run, ""),
    });
    Ok(format!("Cpus_allowed:\t{}\nCpus_allowed_list:\t{}\n", joined(backwards.iter().rev(), ""), joined(runs, ",")))
}

pub(super) fn status(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    let (process, member, (letter, word)) = (&subject.process, subject.member(), state(subject));
    let credentials =
        member.as_ref().map(|member| member.credentials()).or_else(|| process.credentials()).ok_or(ESRCH)?;
    let (signals, [voluntary, forced]) =
        (signal_sets(subject), member.as_ref().map_or([0; 2], |member| member.thread.switches()));
    let queued = (signals[0].count_ones() + signals[1].count_ones(), process.limits.soft(RLIMIT_SIGPENDING));
    let host = fs::read_proc("thread-self/status")?;
    let host = String::from_utf8_lossy(&host);
    // These lines are the same for a guest as for its worker.
    let host_lines = |keys: &[&str]| -> String {
        host.split_inclusive('\n').filter(|line| keys.iter().any(|key| line.starts_with(key))).collect()
    };
    let memory = match &member {
        Some(member) => {
            let refuses = member.resources().memory.refuses_huge_pages();
            let huge_pages = if refuses { "THP_enabled:\t0\n".into() } else { host_lines(&["THP_enabled"]) };
            let sizes = memory_lines(&Sizes::of(subject, caller)?);
            // No guest dumps core.
            format!("{sizes}CoreDumping:\t0\n{huge_pages}{}", host_lines(&["untag_mask"]))
        }
        None => String::new(),
    };
    let name = String::from_utf8_lossy(&name(subject)).replace('\\', "\\\\").replace('\n', "\\n");
    let parts = [
        format!("Name:\t{name}\n"),
        subject.view().map(|view| format!("Umask:\t{:04o}\n", view.umask)).unwrap_or_default(),
        format!("State:\t{letter} ({word})\n"),
        identity_lines(subject, &credentials),
        memory,
        format!("Threads:\t{}\nSigQ:\t{}/{}\n", process.thread_ids().len(), queued.0, queued.1),
        set_lines(["SigPnd", "ShdPnd", "SigBlk", "SigIgn", "SigCgt"], signals),
        capability_lines(&credentials),
        format!(
            "NoNewPrivs:\t{}\nSeccomp:\t{}\nSeccomp_filters:\t{}\n",
            u8::from(credentials.bars_privileges()),
            process.seccomp_mode(),
            process.seccomp_mode().min(1)
        ),
        host_lines(&["Speculation"]),
        cpu_lines(subject, &host_lines(&["Cpus_allowed:"]))?,
        host_lines(&["Mems_allowed"]),
        format!("voluntary_ctxt_switches:\t{voluntary}\nnonvoluntary_ctxt_switches:\t{forced}\n"),
    ];
    Ok(parts.concat().into_bytes())
}
