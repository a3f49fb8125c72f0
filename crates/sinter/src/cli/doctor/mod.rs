//! `sinter doctor`.

mod features;

use clap::Args;
use serde::Serialize;

use super::table::{Cell, Table, cell};
use super::{json, print};
use crate::Result;
use crate::style::{BAD, DOUBTFUL, GOOD};

pub use self::features::has_keys;

/// Show what this machine offers, and the mend for what it lacks
#[derive(Args, Debug)]
#[command(after_help = "\
Example:
  sinter doctor --json | jq -r '.features[] | select(.available | not) | .mend'

The exit status is 1 if pods cannot run here.")]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What one probe found.
#[derive(Debug, Serialize)]
struct Finding {
    name: &'static str,
    /// No pod runs without it.
    required: bool,
    available: bool,
    purpose: &'static str,
    problem: Option<String>,
    mend: Option<&'static str>,
}

impl Doctor {
    pub fn execute(self) -> Result<u8> {
        let findings = features::probe_all();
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
    let mut mends = String::new();
    for finding in findings {
        let state = match (finding.available, finding.required) {
            (true, _) => Cell::styled(GOOD, "ok"),
            (false, true) => Cell::styled(BAD, "missing"),
            (false, false) => Cell::styled(DOUBTFUL, "missing"),
        };
        table.push([cell(finding.name), state, cell(finding.purpose)]);
        if let (Some(problem), Some(mend)) = (&finding.problem, finding.mend) {
            mends += &format!("\n{}: {problem}\n  {mend}\n", finding.name);
        }
    }
    table.render() + &mends
}
