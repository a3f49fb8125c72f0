//! What a task does when a crash ends its process: the core, and the line that tells the user.

use alloc::format;
use alloc::string::{String, ToString};

use linux_raw_sys::general::{SI_KERNEL, SI_TKILL};
use sinter_control::signal::signal_name;
use sinter_machine::context::Trap;

use crate::abi::{Address, Pid, Result};
use crate::dump::{self, Area};
use crate::host;
use crate::process::Task;
use crate::signal::{Crash, SigInfo, Signal};

/// The most callers that are told.
const CALLERS: usize = 16;

/// Does the task's part, if its process is ending by a signal that dumps a core.
#[cold]
pub(super) fn attend(task: &mut Task) {
    let Some(Crash { taker, info }) = task.process.signals.crash() else { return };
    if taker != task.caller.signals.serial {
        if dump::is_due(task) {
            // Debuggers take a thread whose word has been cleared for one that had ended before.
            task.clear_tid = Address(0);
            let thread = task.describe_thread(None);
            task.process.crashed.lock().push(thread);
        }
        return;
    }
    let core = dump::is_due(task).then(|| {
        task.outlive_others();
        dump::write_for_crash(task, info).map(|name| name.escape_ascii().to_string())
    });
    let (name, pid, signal) = (task.process.name(), task.process.pid, signal_name(info.signal().number()));
    match (describe(task, &info), &core) {
        (Some(place), _) => host::notice(format!("{name} (pid {pid}) crashed with {signal}{place}{}", of_core(core))),
        (None, Some(Err(_))) => host::notice(format!("{name} (pid {pid}) was ended by {signal}{}", of_core(core))),
        (None, _) => {}
    }
}

fn of_core(core: Option<Result<String>>) -> String {
    match core {
        None => String::new(),
        Some(Ok(name)) => format!("; its core is {name}"),
        Some(Err(errno)) => {
            format!("; cannot write its core: {}", errno.take_reason().map_or(format!("{errno:?}"), String::from))
        }
    }
}

/// Where the task is, if it has brought the signal on itself by a fault or by `abort`. A handler may have run in between.
fn describe(task: &Task, info: &SigInfo) -> Option<String> {
    let Trap { signal, code, address, .. } = task.frames.last_fault;
    let fault = task.fault_site.filter(|_| signal as i32 == info.signal().number());
    let is_abort = (info.signal(), info.code, info.fields[0] as Pid) == (Signal::SIGABRT, SI_TKILL, task.caller.pid);
    let mut registers = *task.context;
    task.memory.leave_stub(&mut registers);
    let instruction = fault.or(is_abort.then_some(registers.rip as usize))?;
    // Without the host's account the addresses stand alone.
    let areas = dump::areas(&task.member, &task.caller, false).unwrap_or_default();
    let place = |address| place(task, &areas, address);
    // For a general protection fault the CPU gives no address.
    let has_target = fault.is_some() && code != SI_KERNEL as i32 && address != instruction;
    let target = if has_target { format!(" on address {}", place(address)) } else { String::new() };
    let is_there = [task.context.rip, registers.rip].contains(&(instruction as u64));
    let callers = dump::callers(&areas, &registers).take(if is_there { CALLERS } else { 0 });
    Some(callers.fold(format!("{target}, at {}", place(instruction)), |line, caller| line + ", from " + &place(caller)))
}

/// An address, with the file that holds it and the offset there.
fn place(task: &Task, areas: &[Area], address: usize) -> String {
    match areas.iter().find(|area| area.range.contains(&address) && !area.name.is_empty()) {
        Some(Area { range, offset, name, .. }) => {
            format!("{address:#x} ({name}+{:#x})", address - range.start + offset)
        }
        None if task.memory.region_at(address).is_some() => format!("{address:#x}"),
        None => format!("{address:#x} (not mapped)"),
    }
}
