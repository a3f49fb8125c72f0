//! `sinter syscalls`, and the compatibility page, which is made from the same table.

use clap::Args;
use sinter_control::pod::Command;
use sinter_control::report::{Level, Syscall};

use super::options::PodOptions;
use super::table::{Cell, Table, cell};
use super::{json, print, units};
use crate::style::{BAD, DOUBTFUL, GOOD};
use crate::text::{nearest, printable};
use crate::{Connection, Error, Pod, Result};

const INTRODUCTION: &str = "\
# Compatibility

`sinter syscalls --markdown` makes this page from the table that drives dispatch. A syscall that is not listed fails
with `ENOSYS`, as on a kernel that lacks it.
";

/// Each level, with its heading and its meaning.
const LEVELS: [(Level, &str, &str); 5] = [
    (Level::Full, "Full", "behave as on Linux"),
    (Level::Partial, "Partial", "behave as on Linux, but for the caveat"),
    (
        Level::Native,
        "Native",
        "move the process to [plain Linux](native.md#in-the-middle-of-a-program). If it cannot move, they fail with \
         this errno, and Sinter says why the first time",
    ),
    (Level::Declined, "Declined", "fail in a way that programs expect, and do without"),
    (Level::Unsupported, "Unsupported", "fail, and Sinter says so the first time"),
];

/// List each syscall's level of support, with its caveat
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter syscalls mmap clone
  sinter syscalls --json | jq -r '.syscalls[] | select(.support != \"full\") | .name'")]
pub struct Syscalls {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the compatibility page
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Only these
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

impl Syscalls {
    pub fn execute(self) -> Result<u8> {
        // Only a monitor knows the table.
        let options = PodOptions { isolation: Some(sinter_control::options::Isolation::None), ..PodOptions::default() };
        let mut syscalls = ask(Pod::launch(options.resolve("syscalls")?)?.connection())?;
        check_names(&self.names, &syscalls)?;
        syscalls.retain(|syscall| self.names.is_empty() || self.names.contains(&syscall.name));
        syscalls.sort_by(|left, right| left.name.cmp(&right.name));
        print(match (self.json, self.markdown) {
            (true, _) => json(serde_json::json!({ "syscalls": syscalls })),
            (_, true) => page(&syscalls),
            _ => table(&syscalls).render(),
        })?;
        Ok(0)
    }
}

/// The monitor's table.
pub fn ask(connection: &Connection) -> Result<Vec<Syscall>> {
    connection.ask(&Command::Syscalls, &[])?.ok_or_else(Error::pod_ended)
}

/// Fails if one of `names` is not in the table.
pub fn check_names(names: &[String], syscalls: &[Syscall]) -> Result<()> {
    let known = || syscalls.iter().map(|syscall| syscall.name.as_str());
    let Some(unknown) = names.iter().find(|name| !known().any(|known| known == *name)) else { return Ok(()) };
    let hint = nearest(unknown, known()).map(|near| format!("; did you mean `{near}`?"));
    Err(Error::new(format!("Sinter knows no syscall `{}`{}", printable(unknown), hint.unwrap_or_default())))
}

fn caveat(syscall: &Syscall) -> String {
    syscall.errno.as_ref().map_or_else(|| syscall.caveat.clone(), |errno| format!("{errno}. {}", syscall.caveat))
}

fn table(syscalls: &[Syscall]) -> Table {
    let mut table = Table::new(&["SYSCALL", ">NUMBER", "SUPPORT", "CAVEAT"]);
    for syscall in syscalls {
        let style = match syscall.support {
            Level::Full => GOOD,
            Level::Partial | Level::Native | Level::Declined => DOUBTFUL,
            Level::Unsupported => BAD,
        };
        let support = Cell::styled(style, units::word(syscall.support));
        table.push([cell(&syscall.name), cell(syscall.number), support, cell(caveat(syscall))]);
    }
    table
}

fn page(syscalls: &[Syscall]) -> String {
    let mut page = INTRODUCTION.to_owned();
    for (level, heading, meaning) in LEVELS {
        let rows: Vec<_> = syscalls.iter().filter(|syscall| syscall.support == level).collect();
        page += &format!("\n## {heading}\n\nThese {meaning}.\n\n");
        if level == Level::Full {
            page.extend(rows.iter().map(|syscall| format!("`{}`\n", syscall.name)));
        } else {
            page += "| Syscall | Caveat |\n| --- | --- |\n";
            page.extend(
                rows.iter()
                    .map(|syscall| format!("| `{}` | {} |\n", syscall.name, caveat(syscall).replace('|', "\\|"))),
            );
        }
    }
    page
}
