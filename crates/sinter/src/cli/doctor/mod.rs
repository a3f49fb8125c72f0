//! `sinter doctor`.

mod features;
mod nic;

use clap::Args;
use serde::Serialize;

use super::nic::NicOptions;
use super::table::{Cell, Table, cell};
use super::{json, print};
use crate::style::{BAD, DOUBTFUL, GOOD};
use crate::{Error, Result};

pub use self::features::has_keys;

/// Show what this machine offers, and the fix for what it lacks
#[derive(Args, Debug)]
#[command(after_help = "\
Example:
  sinter doctor --json | jq -r '.features[] | select(.available | not) | .mend'

The exit status is 1 if pods cannot run here.")]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also start a pod on this interface, and show the mode that it gets
    #[arg(long, value_name = "IFACE")]
    nic: Option<String>,
    #[command(flatten)]
    nic_options: NicOptions,
}

/// What one probe found.
#[derive(Debug, Serialize)]
struct Finding {
    name: &'static str,
    /// No pod runs without it.
    required: bool,
    available: bool,
    purpose: String,
    problem: Option<String>,
    #[serde(rename = "mend")]
    fix: Option<&'static str>,
}

impl Doctor {
    pub fn execute(self) -> Result<u8> {
        if self.nic.is_none() && self.nic_options.arguments().next().is_some() {
            return Err(Error::new("--nic-allow and --nic-mode are for an interface: name it with --nic"));
        }
        let mut findings = features::probe_all();
        findings.extend(self.nic.map(|interface| nic::probe(&interface, &self.nic_options)));
        let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
        if self.json {
            print(json(serde_json::json!({ "kernel": kernel, "features": findings })))?;
        } else {
            print(format!("Sinter {} on Linux {kernel}\n\n{}", env!("CARGO_PKG_VERSION"), report(&findings)))?;
        }
        Ok(findings.iter().any(|finding| finding.required && !finding.available).into())
    }
}

fn report(findings: &[Finding]) -> String {
    let mut table = Table::new(&["FEATURE", "STATE", "NEEDED FOR"]);
    let mut fixes = String::new();
    for finding in findings {
        let state = match (finding.available, finding.required) {
            (true, _) => Cell::styled(GOOD, "ok"),
            (false, true) => Cell::styled(BAD, "missing"),
            (false, false) => Cell::styled(DOUBTFUL, "missing"),
        };
        table.push([cell(finding.name), state, cell(&finding.purpose)]);
        if let (Some(problem), Some(fix)) = (&finding.problem, finding.fix) {
            fixes += &format!("\n{}: {problem}\n  {fix}\n", finding.name);
        }
    }
    table.render() + &fixes
}
