//! `sinter capture`.

mod pcapng;
mod streams;

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use clap::{Args, ValueHint};
use sinter_control::pod::{Command, Event};
use sinter_control::watch::{Captured, Traffic};

use self::pcapng::Interface;
use self::streams::Streams;
use super::{Target, follow};
use crate::text::say;
use crate::{Context, Error, Result};

/// Write a pod's local and bypass traffic as pcapng, since tcpdump cannot see it
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter capture web -w web.pcapng
  sinter capture -w - | tshark -r - -Y http

A local connection has no packets, so its bytes are shown as the TCP segments that would have
carried them. Traffic through the kernel is left to tcpdump.")]
pub struct Capture {
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    write: PathBuf,
    /// End after this many packets
    #[arg(short, long, value_name = "N")]
    count: Option<u64>,
    #[command(flatten)]
    target: Target,
}

impl Capture {
    pub fn execute(self) -> Result<u8> {
        if self.write == Path::new("-") && std::io::stdout().is_terminal() {
            return Err(Error::new("a capture is not text: name a file, or pipe it to `tshark -r -`"));
        }
        let pod = self.target.find()?;
        let mut output = follow::open(&self.write)?;
        pcapng::begin(&mut output).context("cannot write the output")?;
        let (mut streams, limit) = (Streams::default(), self.count.unwrap_or(u64::MAX));
        let (mut written, mut lost) = (0, 0);
        follow::follow(&pod, &Command::Capture, "capturing", &mut output, |output, event| {
            let Event::Capture(records, dropped) = event else { return Ok(true) };
            for Captured { time_ns, traffic } in records {
                let (interface, frames) = match traffic {
                    Traffic::Frame(frame) => (Interface::Bypass, vec![frame]),
                    Traffic::Stream { from, to, from_client, segment } => {
                        (Interface::Local, streams.frames(from, to, from_client, &segment))
                    }
                };
                for frame in frames.iter().take((limit - written).try_into().unwrap_or(usize::MAX)) {
                    pcapng::packet(output, interface, time_ns, frame)?;
                    written += 1;
                }
            }
            if dropped > 0 {
                streams.mark_gap();
                lost += dropped;
            }
            Ok(written < limit)
        })?;
        let loss = if lost > 0 {
            format!("; {lost} writes or frames were dropped, as the output was too slow")
        } else {
            String::new()
        };
        say(format_args!("{written} packets captured{loss}"));
        Ok(0)
    }
}
