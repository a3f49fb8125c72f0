//! Turning the booted image into the pod's home space.

use alloc::format;
use alloc::sync::Arc;

use linux_raw_sys::general::O_RDONLY;
use sinter_control::options::{Idle, Isolation, Options};
use sinter_control::pod;
use sinter_machine::sys::path::open_absolute;
use sinter_machine::sys::process as own;
use sinter_machine::{keys, seccomp, spawn, standby, strict};
use sinter_patch::inspect;

use crate::abi::Result;
use crate::host::{fatal, notice};
use crate::memory;
use crate::process::{self, Member};
use crate::sched::{self, Settings, Thread};
use crate::signal::{SigInfo, Signal, ThreadSignals};
use crate::space;

/// How late the host may end a worker's sleep.
const TIMER_SLACK_NS: u64 = 1000;

/// Linux's default, for where `/proc` is not mounted.
const USUAL_MAX_MAP_COUNT: usize = 65530;

fn isolate(options: &Options) -> Result<()> {
    if options.isolation == Isolation::None {
        return Ok(());
    }
    match keys::enable() {
        Ok(()) => {}
        Err(_) if options.has_domains() => return Ok(()),
        Err(why) if options.isolation_required => fatal(format!("{why}; `--isolation none` runs without them")),
        Err(why) => {
            notice(format!("{why}, so programs are not isolated; `--isolation none` silences this"));
            return Ok(());
        }
    }
    if options.isolation != Isolation::Strict {
        return Ok(());
    }
    let Some(address) = shared_hazard() else { return strict::enable().and_then(|()| crate::fs::note_pod_start()) };
    let why = format!("strict isolation is not available: the code at {address:#x} could lift a guest's keys");
    if options.isolation_required {
        fatal(why);
    }
    notice(format!("{why}, so the pod has `--isolation domains`"));
    Ok(())
}

/// A sequence that lifts keys, if the compiler or the kernel has put one where every guest can run it.
fn shared_hazard() -> Option<usize> {
    let hazards = |code: &'static [u8]| inspect::hazards(code).map(|(offset, _)| code.as_ptr().addr() + offset);
    strict::shared_code().flat_map(hazards).find(|&address| !strict::is_guarded(address))
}

fn kill_lost_guests() {
    let is_lost = |member: &Arc<Member>| member.resources().memory.is_lost();
    for process in process::all().into_iter().filter(|process| process.members().iter().any(is_lost)) {
        process.notify(SigInfo::kernel(Signal::SIGKILL));
    }
}

const _: () = assert!(standby::KILLED_IN_MONITOR == pod::KILLED_IN_MONITOR);
const _: () = assert!(standby::ONLY_SPACE_KILLED == pod::ONLY_SPACE_KILLED);
const _: () = assert!(standby::NOT_REPLACED == pod::NOT_REPLACED);

fn max_map_count() -> Option<usize> {
    let (file, mut text) = (open_absolute(c"/proc/sys/vm/max_map_count", O_RDONLY).ok()?, [0; 16]);
    let length = crate::fs::read_at(&file, &mut text, 0).ok()?;
    str::from_utf8(&text[..length]).ok()?.trim().parse().ok()
}

fn start(options: &Options, control: impl FnOnce() + Send + 'static) -> Result<()> {
    own::start_session()?;
    own::set_name(spawn::SPACE_NAME)?;
    own::forbid_new_privileges()?;
    own::set_timer_slack(TIMER_SLACK_NS)?;
    own::widen_descriptor_table()?;
    crate::identity::lift_host_limits()?;
    isolate(options)?;
    if let Err(errno) = seccomp::install(if options.nic.is_some() { sinter_nic::HOST_CALLS } else { &[] }) {
        fatal(format!("cannot install the monitor's seccomp filter: {errno:?}"));
    }
    if !strict::is_enabled() {
        sinter_machine::exempt_own_calls()?;
        // Where the vDSO is sealed or full, its calls go on trapping, which is only slower.
        let _ = sinter_machine::vdso::divert_cpu_clocks();
    }
    memory::set_mapping_limit(max_map_count().unwrap_or(USUAL_MAX_MAP_COUNT));
    crate::fs::set_job_control(crate::syscall::terminal::check_transfer);
    let allowed = own::affinity()?.0.iter().map(|cpus| cpus.count_ones() as usize).sum::<usize>();
    let workers = options.workers as usize;
    sched::configure(Settings { workers, cpus: allowed.min(workers), spins: options.idle == Idle::Poll });
    sched::start_watchdog()?;
    crate::wait::set_work_runner(|thread| ThreadSignals::of(thread).is_some_and(|signals| signals.run_work()));
    space::on_loss(kill_lost_guests);
    options.enclosure.clone().into_iter().for_each(process::enclosure::enter);
    let scheduler = space::open_home();
    process::domain::name_native(&options.native);
    process::domain::on_tracer(crate::native::leave_for_tracer);
    if options.has_domains() {
        crate::net::hand_over_passed_files();
    }
    crate::net::configure(options.local, options.channels, scheduler);
    Thread::new().prepare()?.start(scheduler, control);
    sched::work(scheduler);
    Ok(())
}

/// Makes the calling host thread the home space's first worker, with `control` as its first thread.
pub fn boot(options: &Options, control: impl FnOnce() + Send + 'static) -> ! {
    fatal(match start(options, control) {
        Ok(()) => "the home space has closed".into(),
        Err(errno) => format!("cannot start the home space: {errno:?}"),
    })
}
