//! The container that a whole pod is inside.

use alloc::format;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use sinter_control::container::Enclosure;
use sinter_machine::Once;

use super::Filter;
use crate::abi::Result;
use crate::fs::Executable;
use crate::host;
use crate::identity::{Credentials, Grant};
use crate::process::{Task, domain};

/// Its seccomp profile, and whether an exec may grant privileges.
static RULES: Once<(Option<Filter>, bool)> = Once::new();

/// Takes note of the container, before any guest runs.
pub fn enter(Enclosure { seccomp, new_privileges }: Enclosure) {
    RULES.get_or_init(|| (seccomp.map(Filter::new), new_privileges));
}

/// Its seccomp profile.
pub fn filter() -> Option<&'static Filter> {
    RULES.get()?.0.as_ref()
}

/// Whether an exec may grant privileges to the programs that are started in it. `None` if there is no such container.
pub fn allows_new_privileges() -> Option<bool> {
    RULES.get().map(|rules| rules.1)
}

impl Task {
    /// Its credentials once it runs `file`, and whether that must distrust its environment.
    pub(in crate::process) fn credentials_after_exec(
        &self,
        file: &Executable,
        name: &[u8],
    ) -> Result<(Credentials, bool)> {
        static IS_TOLD: AtomicBool = AtomicBool::new(false);
        let (own, is_enclosed) = (&self.caller.credentials, RULES.get().is_some());
        // Outside a container no file grants anything.
        let counts = is_enclosed || self.process.container().is_some();
        let grant = if counts { file.grant(&self.directories.view())? } else { Grant::default() };
        let granted = own.after_exec(grant)?;
        if !is_enclosed || !own.new_privileges || domain::can_give(&granted.0) {
            return Ok(granted);
        }
        if !IS_TOLD.swap(true, Relaxed) {
            host::notice(format!(
                "{} gets no rights that its monitor has given up; with the annotation sinter.plain it would",
                name.escape_ascii()
            ));
        }
        own.after_exec_without_gain(grant)
    }
}
