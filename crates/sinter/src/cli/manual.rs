//! `sinter completions` and `sinter manual`, which are made from the command line's own definition.

use std::path::PathBuf;

use clap::{Args, CommandFactory, ValueHint};
use clap_complete::Shell;

use super::{Cli, print};
use crate::{Context, Result};

/// Print a script that completes sinter's commands in a shell
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter completions bash >~/.local/share/bash-completion/completions/sinter
  sinter completions fish >~/.config/fish/completions/sinter.fish")]
pub struct Completions {
    /// The shell
    shell: Shell,
}

impl Completions {
    pub fn execute(self) -> Result<u8> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "sinter", &mut script);
        print(script).map(|()| 0)
    }
}

/// Write the man pages to a folder
#[derive(Args, Debug)]
#[command(after_help = "Example:\n  sinter manual ~/.local/share/man/man1 && man sinter-run")]
pub struct Manual {
    /// The folder, which is made if it is missing
    #[arg(value_hint = ValueHint::DirPath)]
    folder: PathBuf,
}

impl Manual {
    pub fn execute(self) -> Result<u8> {
        std::fs::create_dir_all(&self.folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &self.folder))
            .context(format_args!("cannot write to {}", self.folder.display()))?;
        Ok(0)
    }
}
