//! prctl(2), arch_prctl(2) and personality(2).

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::prctl::{
    PR_GET_CHILD_SUBREAPER, PR_GET_DUMPABLE, PR_GET_NAME, PR_GET_PDEATHSIG, PR_GET_SECCOMP, PR_GET_THP_DISABLE,
    PR_GET_TID_ADDRESS, PR_GET_TIMERSLACK, PR_SET_CHILD_SUBREAPER, PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_PDEATHSIG,
    PR_SET_SECCOMP, PR_SET_SYSCALL_USER_DISPATCH, PR_SET_THP_DISABLE, PR_SET_TIMERSLACK,
};
use sinter_control::standin::Request;

use super::{on_linux, program};
use crate::abi::errno::{EINVAL, EPERM};
use crate::abi::{Address, Result};
use crate::process::Task;
use crate::signal::Signal;

/// An option of debug builds, for the test that independent programs share no lock.
const LOCK_HANDOVERS: u32 = sinter_control::CALL_PROGRAMS_OPTION + 1;

/// Returns how often a lock has passed from one space to another, and writes where in the source one last did.
fn lock_handovers(place: Address) -> Result<usize> {
    let (count, last) = sinter_machine::lock_handovers();
    last.map_or(Ok(()), |last| place.write(alloc::format!("{last}\0").as_bytes())).map(|()| count as usize)
}

pub(super) fn prctl(
    task: &mut Task,
    option: u32,
    second: usize,
    third: usize,
    fourth: usize,
    fifth: usize,
) -> Result<usize> {
    let (process, address) = (&task.process, Address(second));
    match option {
        PR_SET_NAME => {
            let mut name = Vec::new();
            address.append_string(15, &mut name)?;
            task.member.set_name(&name);
        }
        PR_GET_NAME => address.write(&task.member.name())?,
        PR_SET_PDEATHSIG => {
            let signal = Signal::optional(second.try_into().map_err(|_| EINVAL)?)?;
            let number = signal.map_or(0, Signal::number);
            // A parent outside the pod is the stand-in's, which passes the signal on.
            if process.is_root {
                process.standin.call(&task.caller.thread, Request::SetParentDeathSignal(number), &[])?;
            }
            process.parent_death_signal.store(number, Relaxed);
        }
        PR_GET_PDEATHSIG => address.write(&process.parent_death_signal.load(Relaxed))?,
        PR_SET_DUMPABLE if second <= 1 => task.set_dumpable(second == 1)?,
        PR_GET_DUMPABLE => return Ok(process.dumpable.load(Relaxed).into()),
        PR_SET_CHILD_SUBREAPER => process.is_subreaper.store(second != 0, Relaxed),
        PR_GET_CHILD_SUBREAPER => address.write(&i32::from(process.is_subreaper.load(Relaxed)))?,
        PR_GET_TID_ADDRESS => address.write(&task.clear_tid)?,
        PR_SET_THP_DISABLE if (third, fourth, fifth) == (0, 0, 0) => task.memory.refuse_huge_pages(second != 0)?,
        PR_GET_THP_DISABLE if (second, third, fourth, fifth) == (0, 0, 0, 0) => {
            return Ok(task.memory.refuses_huge_pages().into());
        }
        PR_SET_TIMERSLACK => task.member.set_timer_slack(second),
        PR_GET_TIMERSLACK => return Ok(task.member.timer_slack_ns.load(Relaxed)),
        PR_GET_SECCOMP => return Ok(process.seccomp_mode()),
        LOCK_HANDOVERS if cfg!(debug_assertions) => return lock_handovers(address),
        sinter_control::CALL_PROGRAMS_OPTION => return program::hand_over(task, second, Address(third)),
        PR_SET_SECCOMP => return Err(on_linux(task, "a seccomp filter", EINVAL)),
        PR_SET_SYSCALL_USER_DISPATCH => return Err(on_linux(task, "Syscall User Dispatch", EINVAL)),
        _ => {
            let answer = super::credentials::prctl(task, option, [second, third, fourth, fifth]);
            return answer.unwrap_or_else(|| Err(EINVAL.because("unknown option")));
        }
    }
    Ok(0)
}

pub(super) fn arch_prctl(task: &mut Task, option: u32, address: Address) -> Result<usize> {
    const SET_GS: u32 = 0x1001;
    const SET_FS: u32 = 0x1002;
    const GET_FS: u32 = 0x1003;
    const GET_GS: u32 = 0x1004;
    const GET_CPUID: u32 = 0x1011;
    match option {
        SET_FS => task.context.set_fs_base(address.0).map_err(|_| EPERM)?,
        GET_FS => address.write(&task.context.fs_base())?,
        SET_GS => return Err(on_linux(task, "a GS base of its own", EPERM)),
        GET_GS => address.write(&0u64)?,
        GET_CPUID => return Ok(1),
        _ => return Err(EINVAL.because("unknown option")),
    }
    Ok(0)
}

pub(super) fn personality(task: &mut Task, persona: u32) -> Result<u32> {
    const NO_RANDOM_ADDRESSES: u32 = 0x4_0000;
    let scattered = match persona {
        u32::MAX => task.process.scatters.load(Relaxed),
        0 | NO_RANDOM_ADDRESSES => task.process.scatters.swap(persona == 0, Relaxed),
        _ => return Err(on_linux(task, "another personality", EINVAL)),
    };
    Ok(if scattered { 0 } else { NO_RANDOM_ADDRESSES })
}
