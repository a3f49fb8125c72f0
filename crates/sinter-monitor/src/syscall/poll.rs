//! poll(2) and select(2).

use crate::abi::{Address, Result, Timespec, Timeval};
use crate::poll::{self, Patience};
use crate::process::Task;
use crate::sched;
use crate::signal::SigSet;

/// A timeout in milliseconds, where a negative one stands for none.
#[inline]
pub(super) fn from_ms(timeout_ms: i32) -> Option<u64> {
    u64::try_from(timeout_ms).ok().map(|timeout| timeout * 1_000_000)
}

/// Makes a call, and then has `report` write how much of its timeout is left. A restarted call goes by that.
fn counting_down(
    timeout_ns: Option<u64>,
    report: impl FnOnce(u64) -> Result<()>,
    call: impl FnOnce(Patience) -> Result<usize>,
) -> Result<usize> {
    let patience = Patience::new(timeout_ns, |timeout| sched::now().saturating_add(timeout));
    let result = call(patience);
    if let Patience::Deadline(deadline) = patience {
        // As on Linux, a timeout in read-only memory does not fail the call.
        let _ = report(deadline.saturating_sub(sched::now()));
    }
    result
}

pub(super) fn poll(task: &mut Task, entries: Address, count: u32, timeout_ms: i32) -> Result<usize> {
    let patience = Patience::new(from_ms(timeout_ms), |timeout| task.restartable_deadline(timeout));
    poll::poll(&task.caller, &task.files, entries, count, patience)
}

pub(super) fn ppoll(
    task: &mut Task,
    entries: Address,
    count: u32,
    timeout: Address,
    mask: Address,
    size: usize,
) -> Result<usize> {
    let (timeout_ns, mask) = (Timespec::read_ns(timeout)?, SigSet::read_optional(mask, size)?);
    counting_down(
        timeout_ns,
        |left| timeout.write(&Timespec::from_ns(left)),
        |patience| task.with_signal_mask(mask, |task| poll::poll(&task.caller, &task.files, entries, count, patience)),
    )
}

pub(super) fn select(
    task: &mut Task,
    limit: i32,
    read: Address,
    write: Address,
    except: Address,
    timeout: Address,
) -> Result<usize> {
    let normalise = |Timeval { seconds, microseconds }| {
        Timeval { seconds: seconds.saturating_add(microseconds / 1_000_000), microseconds: microseconds % 1_000_000 }
            .to_ns()
    };
    let timeout_ns = timeout.read_optional()?.map(normalise).transpose()?;
    counting_down(
        timeout_ns,
        |left| timeout.write(&Timeval::from_ns(left)),
        |patience| poll::select(&task.caller, &task.files, limit, [read, write, except], patience),
    )
}

pub(super) fn pselect6(
    task: &mut Task,
    limit: i32,
    read: Address,
    write: Address,
    except: Address,
    timeout: Address,
    mask_and_size: Address,
) -> Result<usize> {
    let [mask, size]: [usize; 2] = mask_and_size.read_optional()?.unwrap_or_default();
    let (timeout_ns, mask) = (Timespec::read_ns(timeout)?, SigSet::read_optional(Address(mask), size)?);
    counting_down(
        timeout_ns,
        |left| timeout.write(&Timespec::from_ns(left)),
        |patience| {
            task.with_signal_mask(mask, |task| {
                poll::select(&task.caller, &task.files, limit, [read, write, except], patience)
            })
        },
    )
}
