//! `sinter logs`.

use std::collections::{HashMap, VecDeque};

use clap::Args;

use super::control::Owner;
use super::print;
use crate::registry::protocol::{Reply, Request};
use crate::style::Palette;
use crate::text::{printable, say};
use crate::{Error, Result};

/// Print what the programs of a running pod have written
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter logs
  sinter logs -f -n 20 app

The last MiB of each program is kept while the pod runs. Control characters are escaped.")]
pub struct Logs {
    /// Go on printing until the pod ends
    #[arg(short, long)]
    follow: bool,
    /// Start with the last N lines
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<usize>,
    #[command(flatten)]
    owner: Owner,
    /// Programs of the pod file [default: all, with Sinter's own messages]
    #[arg(value_name = "PROGRAM")]
    programs: Vec<String>,
}

impl Logs {
    pub fn execute(self) -> Result<u8> {
        let pod = self.owner.find()?;
        let supervisor = pod.supervisor()?;
        let known = supervisor.describe(None)?.ok_or_else(Error::pod_ended)?.programs;
        let mut names: Vec<_> = known.into_iter().map(|program| program.name).collect();
        names.retain(|name| self.programs.is_empty() || self.programs.contains(name));
        let prefixes = Palette::of(&std::io::stdout()).prefixes(names.iter().map(String::as_str));
        let mut prefixes: HashMap<_, _> = names.into_iter().zip(prefixes).collect();
        supervisor.send(&Request::Logs { programs: self.programs, follow: self.follow })?;
        // The last lines so far, until all that was kept has come.
        let mut tail = self.tail.map(|count| (count, VecDeque::new()));
        while let Some(reply) = supervisor.receive(None)? {
            let Reply::Output { program, lines, is_after_gap } = reply else {
                tail.take().map_or(Ok(()), |(_, lines)| print(String::from_iter(lines)))?;
                if self.follow { continue } else { break }
            };
            if is_after_gap && tail.is_none() {
                say(format_args!(
                    "earlier lines of {} were not kept",
                    printable(program.as_deref().unwrap_or("Sinter"))
                ));
            }
            // A reload may have added the program.
            let prefix = program.map(|name| &**prefixes.entry(name).or_insert_with_key(|name| printable(name) + " | "));
            let lines = lines.iter().map(|line| format!("{}{line}\n", prefix.unwrap_or_default()));
            match &mut tail {
                Some((count, last)) => {
                    last.extend(lines);
                    last.drain(..last.len().saturating_sub(*count));
                }
                None => print(lines.collect::<String>())?,
            }
        }
        Ok(0)
    }
}
