//! The limits of fused containers. Their programs run in one cgroup, which gets the sum.

use libcontainer::oci_spec::runtime::LinuxResources;
use serde_json::{Value, json};

const PERIOD_US: i64 = 100_000;

/// Memory, memory with swap, and CPU time in a period, where they are limited.
fn amounts(limits: &LinuxResources) -> [Option<i64>; 3] {
    let (memory, cpu) = (limits.memory().unwrap_or_default(), limits.cpu().clone().unwrap_or_default());
    let period = cpu.period().filter(|period| *period != 0).map_or(PERIOD_US, u64::cast_signed);
    let quota = cpu.quota().map(|quota| quota.saturating_mul(PERIOD_US) / period);
    [memory.limit(), memory.swap(), quota].map(|amount| amount.filter(|amount| *amount > 0))
}

/// The limits that cannot be added up, and that hold for all fused containers together.
pub fn common(limits: &LinuxResources) -> LinuxResources {
    let mut common = limits.clone();
    let cpu = limits.cpu().clone().unwrap_or_default();
    let mut cpuset = libcontainer::oci_spec::runtime::LinuxCpu::default();
    let named = |list: &Option<String>| list.clone().filter(|list| !list.is_empty());
    cpuset.set_cpus(named(cpu.cpus())).set_mems(named(cpu.mems()));
    // Processes are counted by their stand-ins, in each container's own cgroup.
    common.set_memory(None).set_pids(None).set_cpu(Some(cpuset));
    let files = limits.unified().iter().flatten().filter(|(file, _)| *file != "memory.oom.group");
    common.set_unified(Some(files.map(|(file, value)| (file.clone(), value.clone())).collect()));
    common.unified_mut().take_if(|files| files.is_empty());
    common
}

/// Whether both limit the same amounts. Otherwise a sum would drop a limit, or put one on a container that has none.
pub fn can_add(one: &LinuxResources, other: &LinuxResources) -> bool {
    amounts(one).map(|amount| amount.is_some()) == amounts(other).map(|amount| amount.is_some())
}

/// Whether there is anything to pool.
pub fn has_any(limits: &LinuxResources) -> bool {
    let none = LinuxResources::default();
    !can_add(limits, &none) || common(limits) != common(&none)
}

/// The sum of their amounts and of their CPU shares.
pub fn sum(members: &[LinuxResources]) -> serde_json::Result<LinuxResources> {
    let total = |at: usize| members.iter().try_fold(0i64, |sum, it| Some(sum.saturating_add(amounts(it)[at]?)));
    let shares = members.iter().filter_map(|limits| limits.cpu().as_ref()?.shares()).reduce(u64::saturating_add);
    let quota = total(2).map(|quota| quota.max(1000));
    serde_json::from_value(json!({
        "memory": { "limit": total(0), "swap": total(1) },
        "cpu": { "quota": quota, "period": quota.and(Some(PERIOD_US)), "shares": shares },
    }))
}

/// `limits` after an update that names only some.
pub fn updated(limits: &LinuxResources, update: &LinuxResources) -> serde_json::Result<LinuxResources> {
    fn merge(old: &mut Value, new: Value) {
        match new {
            Value::Object(fields) => fields.into_iter().for_each(|(name, value)| merge(&mut old[name], value)),
            Value::Null => {}
            value => *old = value,
        }
    }
    let mut merged = serde_json::to_value(limits)?;
    merge(&mut merged, serde_json::to_value(update)?);
    serde_json::from_value(merged)
}
