//! `sinter start`, `stop`, `restart` and `reload`.

use clap::Args;

use super::Target;
use crate::registry::protocol::{Reply, Request};
use crate::registry::{self, Found};
use crate::text::say;
use crate::{Error, Result};

/// Which pod the programs on the command line belong to.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct Owner {
    /// The pod's name or pid, which may be left out when only one runs
    #[arg(long, value_name = "NAME")]
    pod: Option<String>,
}

impl Owner {
    pub fn find(&self) -> Result<Found> {
        find(self.pod.as_deref())
    }
}

#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
struct Programs {
    #[command(flatten)]
    owner: Owner,
    /// Programs of the pod file
    #[arg(required = true, value_name = "PROGRAM")]
    names: Vec<String>,
}

/// Start programs of a running pod, and wait until they are ready
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter start worker
  sinter start --pod shop redis app

Programs that are not named stay as they are. One that does not become ready is stopped again.")]
pub struct Start {
    #[command(flatten)]
    programs: Programs,
}

/// Stop programs of a running pod, and wait until they have ended
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter stop worker

They stay stopped until `sinter start`, whatever `restart` says, and the pod goes on.")]
pub struct Stop {
    #[command(flatten)]
    programs: Programs,
}

/// Stop programs of a running pod, start them again, and wait until they are ready
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter restart app

The pod file is not read again: `sinter reload` does that.")]
pub struct Restart {
    #[command(flatten)]
    programs: Programs,
}

/// Read a running pod's file again, and touch only the programs that have changed
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter reload
  sinter reload shop

A file with a mistake changes nothing.")]
pub struct Reload {
    #[command(flatten)]
    target: Target,
}

impl Start {
    pub fn execute(self) -> Result<u8> {
        carry_out(&self.programs.owner.find()?, &Request::Start { programs: self.programs.names })
    }
}

impl Stop {
    pub fn execute(self) -> Result<u8> {
        carry_out(&self.programs.owner.find()?, &Request::Stop { programs: self.programs.names })
    }
}

impl Restart {
    pub fn execute(self) -> Result<u8> {
        carry_out(&self.programs.owner.find()?, &Request::Restart { programs: self.programs.names })
    }
}

impl Reload {
    pub fn execute(self) -> Result<u8> {
        carry_out(&find(self.target.pod.as_deref())?, &Request::Reload)
    }
}

fn find(wanted: Option<&str>) -> Result<Found> {
    registry::find(wanted, |pod| pod.supervisor.is_some())
}

fn carry_out(pod: &Found, request: &Request) -> Result<u8> {
    let supervisor = pod.supervisor()?;
    supervisor.send(request)?;
    let Some(Reply::Done { notes }) = supervisor.receive(None)? else { return Err(Error::pod_ended()) };
    notes.iter().for_each(say);
    Ok(0)
}
