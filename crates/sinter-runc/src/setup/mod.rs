//! `setup`: adds the runtime to the settings of a node's engines, or takes it out.

mod engines;

use std::fs;
use std::io::{ErrorKind, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use similar::TextDiff;
use sinter::{Context, Error, Result};

use self::engines::{Engine, Programs};
use crate::settings::FUSED_NAME;

/// `setup`.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct Setup {
    /// The engines [default: those that are installed]
    engines: Vec<Engine>,
    /// Take Sinter out again
    #[arg(long)]
    undo: bool,
    /// Make the change without asking
    #[arg(long, short)]
    yes: bool,
    /// Change nothing, and fail if there is something to change
    #[arg(long, conflicts_with = "yes")]
    check: bool,
    /// The root of the node's files, as when building its image
    #[arg(long, value_name = "FOLDER", default_value = "/")]
    prefix: PathBuf,
}

/// A file or a link that is to change. `None` stands for its absence.
struct Change {
    path: PathBuf,
    is_link: bool,
    old: Option<String>,
    new: Option<String>,
}

fn read(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some).context(path.display()),
    }
}

impl Change {
    fn describe(&self) -> String {
        let (path, [old, new]) = (self.path.to_string_lossy(), [&self.old, &self.new].map(Option::as_deref));
        match new {
            Some(target) if self.is_link => format!("link {path} to {target}\n"),
            None if self.is_link => format!("remove the link {path}\n"),
            _ => {
                let name = |text: Option<&str>| text.map_or("/dev/null", |_| &path);
                let diff = TextDiff::from_lines(old.unwrap_or_default(), new.unwrap_or_default());
                diff.unified_diff().header(name(old), name(new)).to_string()
            }
        }
    }

    /// An engine that starts meanwhile sees the old file or the new one.
    fn apply(&self) -> std::io::Result<()> {
        let Some(new) = &self.new else { return fs::remove_file(&self.path) };
        let path = if self.is_link || self.old.is_none() { self.path.clone() } else { self.path.canonicalize()? };
        let draft = path.with_file_name(format!(".sinter-{}", std::process::id()));
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let write = || match (self.is_link, &self.old) {
            (true, _) => std::os::unix::fs::symlink(new, &draft),
            // The copy brings the file's mode along.
            (false, Some(_)) => fs::copy(&path, &draft).and_then(|_| fs::write(&draft, new)),
            (false, None) => fs::write(&draft, new),
        };
        write().and_then(|()| fs::rename(&draft, &path)).inspect_err(|_| _ = fs::remove_file(&draft))
    }
}

impl Setup {
    fn engines(&self) -> Result<Vec<Engine>> {
        let installed = Engine::value_variants().iter().copied().filter(|engine| engine.is_in_use(&self.prefix));
        let engines = if self.engines.is_empty() { installed.collect() } else { self.engines.clone() };
        let none = || Error::new("found no containerd, CRI-O or Docker; name the engine to set it up anyway");
        Some(engines).filter(|engines| !engines.is_empty()).ok_or_else(none)
    }

    fn changes(&self, engines: &[Engine]) -> Result<Vec<Change>> {
        let own = std::env::current_exe().context("cannot find this program")?;
        let own = own.to_str().ok_or_else(|| Error::new("the path of this program is not UTF-8"))?;
        let programs = Programs { usual: own.into(), fused: format!("/usr/local/bin/{FUSED_NAME}") };
        let mut changes = Vec::new();
        for engine in engines {
            let path = self.prefix.join(engine.file());
            let old = read(&path)?;
            let text = old.as_deref().unwrap_or_default();
            let new = if self.undo { engine.without(text) } else { engine.with(text, &programs, &self.prefix) };
            let new = new.context(path.display())?;
            // A file that held nothing but Sinter's settings goes with them.
            let new = if new == text { old.clone() } else { Some(new).filter(|new| !new.is_empty()) };
            changes.push(Change { path, is_link: false, old, new });
        }
        let path = self.prefix.join(&programs.fused[1..]);
        let old = fs::read_link(&path).ok().map(|target| target.to_string_lossy().into_owned());
        let keeps_it = |engine: &Engine| !engines.contains(engine) && engine.names(&programs.fused, &self.prefix);
        if engines.iter().any(|it| it.has_pods()) && !(self.undo && Engine::value_variants().iter().any(keeps_it)) {
            changes.push(Change { path, is_link: true, old, new: (!self.undo).then_some(programs.usual) });
        }
        changes.retain(|change| change.old != change.new);
        Ok(changes)
    }

    fn is_approved(&self) -> Result<bool> {
        if self.yes || !std::io::stdin().is_terminal() {
            return Ok(self.yes);
        }
        let mut answer = String::new();
        write!(std::io::stderr(), "Make this change? [y/N] ").context("cannot ask")?;
        std::io::stdin().read_line(&mut answer).context("cannot read the answer")?;
        Ok(matches!(answer.trim(), "y" | "Y" | "yes"))
    }

    /// Shows the change, and makes it if the user agrees.
    pub fn execute(&self) -> Result<()> {
        let print = |text: &str| std::io::stdout().write_all(text.as_bytes()).context("cannot write the output");
        let engines = self.engines()?;
        let changes = self.changes(&engines)?;
        let Some(first) = changes.first() else { return print("There is nothing to change.\n") };
        changes.iter().try_for_each(|change| print(&change.describe()))?;
        if self.check {
            return Err(Error::new(format!("{} is not as `setup` would leave it", first.path.display())));
        }
        if !self.is_approved()? {
            return Err(Error::new("nothing was changed; --yes makes the change without asking"));
        }
        for change in &changes {
            change.apply().context(format_args!("cannot change {}", change.path.display()))?;
        }
        let services: Vec<_> = engines.iter().map(|engine| engine.service()).collect();
        print(&format!("Done. It takes effect after: systemctl restart {}\n", services.join(" ")))
    }
}
