//! `sinter-bench` measures the same programs on Linux and under Sinter. `docs/benchmarks.md` is its manual.

mod benchmark;
mod catalog;
mod compare;
mod guest;
mod measure;
mod page;
mod plot;
mod results;
mod table;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use results::Results;

/// Measures the same programs on Linux and under Sinter, in alternating pairs on the same cores.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: Run,
}

#[derive(clap::Args)]
struct Run {
    #[command(flatten)]
    options: measure::Options,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Also write results.json and SVG plots to this folder
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// List the benchmarks
    List,
    /// Print a result file as a table
    Show { results: PathBuf },
    /// Draw a result file's plots into a folder
    Plot { results: PathBuf, folder: PathBuf },
    /// Fill in the tables of Markdown pages from a result file
    Page {
        results: PathBuf,
        #[arg(required = true)]
        pages: Vec<PathBuf>,
    },
    /// Say what changed beyond the noise between two result files; the status is 1 if anything got worse
    Compare { old: PathBuf, new: PathBuf },
    /// Run one of the ordinary Linux programs that the benchmarks measure
    Guest(guest::Arguments),
}

fn main() -> ExitCode {
    match dispatch(Arguments::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("sinter-bench: {error:#}");
            ExitCode::from(2)
        }
    }
}

/// Returns whether all was well.
fn dispatch(arguments: Arguments) -> Result<bool> {
    match arguments.command {
        None => return run(&arguments.run),
        Some(Command::List) => writeln!(io::stdout(), "{}", table::catalog(&catalog::all()))?,
        Some(Command::Show { results }) => writeln!(io::stdout(), "{}", table::results(&Results::load(&results)?))?,
        Some(Command::Plot { results, folder }) => plot::draw_all(&Results::load(&results)?, &folder)?,
        Some(Command::Page { results, pages }) => {
            let results = Results::load(&results)?;
            pages.iter().try_for_each(|path| page::fill(&results, path))?;
        }
        Some(Command::Compare { old, new }) => return compare::report(&Results::load(&old)?, &Results::load(&new)?),
        Some(Command::Guest(guest)) => guest::run(guest)?,
    }
    Ok(true)
}

fn run(run: &Run) -> Result<bool> {
    let save = |results: &Results| run.output.as_ref().map_or(Ok(()), |folder| results.save(folder));
    let results = measure::all(&run.options, save)?;
    let text = if run.json { serde_json::to_string_pretty(&results)? } else { table::results(&results) };
    writeln!(io::stdout(), "{text}")?;
    if let Some(folder) = &run.output {
        plot::draw_all(&results, folder)?;
    }
    Ok(results.failed.is_empty())
}
