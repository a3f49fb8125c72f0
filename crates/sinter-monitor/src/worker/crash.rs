//! The line that tells the user where a guest crashed.

use alloc::format;
use alloc::string::String;

use linux_raw_sys::general::SI_KERNEL;
use sinter_control::signal::signal_name;
use sinter_machine::context::Trap;

use crate::host;
use crate::process::Task;
use crate::space::Mapping;

/// Reports the task's last fault, if that is what its process is dying of. A handler may have run in between.
#[cold]
pub(super) fn report(task: &Task) {
    let Trap { signal, code, address, .. } = task.frames.last_fault;
    let killer = task.process.signals.exit_status().map(|status| status as u32 & 0x7f);
    let Some(instruction) = task.fault_site.filter(|_| killer == Some(signal)) else { return };
    let describe = |address| place(task, address);
    // For a general protection fault the CPU gives no address.
    let has_target = code != SI_KERNEL as i32 && address != instruction;
    let target = if has_target { format!(" on address {}", describe(address)) } else { String::new() };
    let (name, pid, signal) = (task.process.name(), task.process.pid, signal_name(signal as i32));
    host::notice(format!("{name} (pid {pid}) crashed with {signal}{target}, at {}", describe(instruction)));
}

/// An address, with the file that holds it and the offset there.
fn place(task: &Task, address: usize) -> String {
    let is_own = task.memory.region_at(address).is_some();
    let mut text = format!("{address:#x}{}", if is_own { "" } else { " (not mapped)" });
    // Without the host's account the address stands alone.
    let _ = task.member.resources().space.each_mapping(false, |Mapping { range, offset, name, .. }| {
        if range.contains(&address) && !name.is_empty() && (is_own || name == "[vdso]") {
            text = format!("{address:#x} ({name}+{:#x})", address - range.start + offset);
        }
    });
    text
}
