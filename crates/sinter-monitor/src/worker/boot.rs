//! Turning the booted image into the pod's home space.

use alloc::format;
use alloc::sync::Arc;

use linux_raw_sys::general::O_RDONLY;
use sinter_control::options::{Idle, Isolation, Options};
use sinter_machine::sys::path::open_absolute;
use sinter_machine::sys::process as own;
use sinter_machine::{keys, seccomp, strict};
use sinter_patch::inspect;

use crate::abi::Result;
use crate::host::reactor::EpollReactor;
use crate::host::{fatal, notice};
use crate::memory;
use crate::process::{self, Member};
use crate::sched::{self, Settings, Thread};
use crate::signal::{SigInfo, Signal};
use crate::space::{self, Space};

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
        Err(why) if options.isolation_required => fatal(format!("{why}; `--isolation none` runs without them")),
        Err(why) => {
            notice(format!("{why}, so programs are not isolated; `--isolation none` silences this"));
            return Ok(());
        }
    }
    if options.isolation == Isolation::Strict {
        inspect_shared_code();
        strict::enable()?;
    }
    seccomp::install(if options.nic.is_some() { sinter_nic::HOST_CALLS } else { &[] })
}

/// Ends the pod if the compiler or the kernel has put a sequence that lifts keys where every guest can run it.
fn inspect_shared_code() {
    for code in strict::shared_code() {
        let mut addresses = inspect::hazards(code).map(|(offset, _)| code.as_ptr().addr() + offset);
        if let Some(address) = addresses.find(|&address| !strict::is_guarded(address)) {
            fatal(format!("strict isolation is not available: the code at {address:#x} could lift a guest's keys"));
        }
    }
}

fn kill_guests(space: &Space) {
    let lives_there = |member: &Arc<Member>| core::ptr::eq(&*member.resources().space, space);
    for process in process::all().into_iter().filter(|process| process.members().iter().any(lives_there)) {
        process.notify(SigInfo::kernel(Signal::SIGKILL));
    }
}

const _: () = assert!(sinter_machine::ABANDONED_LOCK == sinter_control::pod::ABANDONED_LOCK);

fn max_map_count() -> Option<usize> {
    let (file, mut text) = (open_absolute(c"/proc/sys/vm/max_map_count", O_RDONLY).ok()?, [0; 16]);
    let length = crate::fs::read_at(&file, &mut text, 0).ok()?;
    str::from_utf8(&text[..length]).ok()?.trim().parse().ok()
}

fn start(options: &Options, control: impl FnOnce() + Send + 'static) -> Result<()> {
    own::start_session()?;
    own::set_name(c"sinter-space")?;
    own::forbid_new_privileges()?;
    own::set_timer_slack(TIMER_SLACK_NS)?;
    own::widen_descriptor_table()?;
    isolate(options)?;
    if !strict::is_enabled() {
        sinter_machine::exempt_own_calls()?;
        // Where the vDSO is sealed or full, its calls go on trapping, which is only slower.
        let _ = sinter_machine::vdso::divert_cpu_clocks();
    }
    memory::set_mapping_limit(max_map_count().unwrap_or(USUAL_MAX_MAP_COUNT));
    crate::fs::set_job_control(crate::syscall::terminal::check_transfer);
    let allowed = own::affinity()?.0.iter().map(|cpus| cpus.count_ones() as usize).sum::<usize>();
    let lanes = options.workers as usize;
    sched::configure(Settings {
        lanes,
        cpus: allowed.min(lanes),
        polls: options.idle == Idle::Poll,
        reactor: &EpollReactor,
    });
    space::on_loss(kill_guests);
    let crew = space::open_home();
    crate::net::configure(options.local, crew);
    Thread::new().prepare()?.start(crew, control);
    sched::work(crew);
    Ok(())
}

/// Makes the calling host thread the home space's first worker, with `control` as its first thread.
pub fn boot(options: &Options, control: impl FnOnce() + Send + 'static) -> ! {
    fatal(match start(options, control) {
        Ok(()) => "the home space has closed".into(),
        Err(errno) => format!("cannot start the home space: {errno:?}"),
    })
}
