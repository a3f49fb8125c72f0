//! The command line.

mod options;
mod run;
mod stats;

use clap::{Parser, Subcommand};

use crate::text::say;
use crate::{Error, Result};

/// Runs unmodified Linux programs together, with the kernel off the path between them
#[derive(Debug, Parser)]
#[command(name = "sinter", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    Run(run::Run),
}

/// Runs the command in this process's arguments, and returns its exit status.
pub fn main() -> u8 {
    let outcome = match Cli::try_parse() {
        Ok(cli) => dispatch(cli.command),
        Err(usage) => explain(&usage),
    };
    outcome.unwrap_or_else(|error| {
        say(&error);
        error.status
    })
}

fn dispatch(command: Command) -> Result<u8> {
    match command {
        Command::Run(run) => run.execute(),
    }
}

/// Prints the help that was asked for, or words a mistake like any other message.
fn explain(usage: &clap::Error) -> Result<u8> {
    if let Some(mistake) = usage.to_string().strip_prefix("error: ") {
        return Err(Error::new(mistake.trim_end()));
    }
    // Nobody is left to tell if the help cannot be written.
    let _ = usage.print();
    Ok(if usage.use_stderr() { Error::OWN_FAILURE } else { 0 })
}
