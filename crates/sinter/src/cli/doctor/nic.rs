//! Tries `--nic` on one interface.

use std::process::{Command, Stdio};

use sinter_control::report::Nic;

use super::Finding;
use crate::cli::nic::{NicOptions, summary};
use crate::error::describe;
use crate::text::printable;

/// Starts a pod on the interface, and says which mode it got.
pub fn probe(interface: &str, options: &NicOptions) -> Finding {
    let outcome = trial_run(interface, options);
    let mode = outcome.as_ref().map(|nic| format!(": {}", summary(nic))).unwrap_or_default();
    let problem = outcome.err();
    Finding {
        name: "nic",
        required: true,
        available: problem.is_none(),
        purpose: format!("--nic {}{mode}", printable(interface)),
        fix: problem.is_some().then_some("Do as that says, or run without --nic."),
        problem,
    }
}

fn trial_run(interface: &str, options: &NicOptions) -> Result<Nic, String> {
    let own = std::env::current_exe().map_err(|error| describe(&error))?;
    let mut run = Command::new(&own);
    run.args(["run", "--stats=/dev/stdout", &format!("--nic={interface}")]).args(options.arguments());
    let output = run.arg("--").arg(&own).arg("--version").stdin(Stdio::null()).output();
    let output = output.map_err(|error| describe(&error))?;
    if !output.status.success() {
        let message = output.stderr.trim_ascii();
        return Err(printable(message.strip_prefix(b"sinter: ").unwrap_or(message)).to_string());
    }
    // The counters follow the line with the version.
    let counters = output.stdout.splitn(2, |&byte| byte == b'\n').last().unwrap_or_default();
    let document = serde_json::from_slice::<serde_json::Value>(counters);
    let nic = document.and_then(|document| serde_json::from_value(document["counters"]["nic"].clone()));
    nic.map_err(|error| format!("the trial pod left no counters: {error}"))
}
