//! `sinter check`.

mod shape;

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::{Args, ValueHint};
use serde::Serialize;
use sinter_control::options::{Isolation, Options};
use sinter_control::pod::Departure;

use self::shape::Shape;
use super::doctor::has_keys;
use super::table::{Cell, Table, cell};
use super::{json, print};
use crate::podfile::{PodFile, Probe};
use crate::style::{BAD, DOUBTFUL, GOOD};
use crate::{Error, Result, lookup};

/// How many guests of one space can each have a protection key. Strict isolation takes one for itself.
const GUEST_KEYS: usize = 14;

/// Say whether programs will be fused, run beside the rest or on plain Linux, or be refused, and why
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter check                  the programs of ./pod.toml
  sinter check node caddy       two programs, if they ran in one pod

This reads the files and starts nothing, so it cannot know what a program will fork or execute.
The exit status is 1 if a program is refused.")]
pub struct Check {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// A pod file, or programs
    #[arg(default_value = ".", value_name = "FILE", value_hint = ValueHint::FilePath)]
    subjects: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Fused,
    Beside,
    Native,
    Refused,
}

#[derive(Debug, Serialize)]
struct Finding {
    program: String,
    verdict: Verdict,
    reason: String,
}

impl Check {
    pub fn execute(self) -> Result<u8> {
        let findings = match &self.subjects[..] {
            [folder] if folder.is_dir() => check_pod(&PodFile::find(folder))?,
            [file] if is_pod_file(file) => check_pod(file)?,
            programs => check_programs(programs)?,
        };
        if self.json {
            print(json(serde_json::json!({ "programs": findings })))?;
        } else {
            let mut table = Table::new(&["PROGRAM", "VERDICT", "WHY"]);
            for finding in &findings {
                let verdict = match finding.verdict {
                    Verdict::Fused => Cell::styled(GOOD, "fused"),
                    Verdict::Beside => Cell::styled(DOUBTFUL, "beside"),
                    Verdict::Native => Cell::styled(DOUBTFUL, "native"),
                    Verdict::Refused => Cell::styled(BAD, "refused"),
                };
                table.push([cell(&finding.program), verdict, cell(&finding.reason)]);
            }
            print(table.render())?;
        }
        Ok(findings.iter().any(|finding| finding.verdict == Verdict::Refused).into())
    }
}

/// A pod file ends in `.toml`, or is text that nobody may execute.
fn is_pod_file(file: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let is_inert = file.metadata().is_ok_and(|status| status.is_file() && status.mode() & 0o111 == 0);
    file.extension().is_some_and(|extension| extension == "toml") || (is_inert && lookup::is_bare_script(file))
}

fn check_pod(path: &Path) -> Result<Vec<Finding>> {
    let pod = PodFile::read(path)?;
    let options = pod.options.resolve(&pod.default_name)?;
    let wants_keys = matches!(options.isolation, Isolation::Keys | Isolation::Strict);
    if wants_keys && options.isolation_required && !has_keys() {
        return Err(Error::new("the pod file asks for isolation, which this machine lacks; see `sinter doctor`"));
    }
    let mut home = Home::new(&options);
    let findings = pod.programs.iter().map(|entry| {
        let own_path = entry.env.iter().find(|(name, _)| name == "PATH").map(|(_, path)| OsString::from(path));
        let shape = shape::of(&entry.file, &entry.cwd, own_path.or_else(|| std::env::var_os("PATH")).as_deref());
        let stays = entry.ready.as_ref().is_none_or(|ready| ready.probe != Probe::Exit);
        match entry.user.as_ref().filter(|user| options.isolation == Isolation::Domains && !user.is_current()) {
            _ if entry.native => {
                let reason = Departure::Named.explanation().into();
                Finding { program: entry.name.clone(), verdict: Verdict::Native, reason }
            }
            Some(user) if shape.is_ok() => {
                let reason = format!("it runs as user {}, in a domain of its own", user.uid);
                Finding { program: entry.name.clone(), verdict: Verdict::Beside, reason }
            }
            _ => home.place(&entry.name, shape, entry.fuse, stays),
        }
    });
    Ok(findings.collect())
}

fn check_programs(programs: &[PathBuf]) -> Result<Vec<Finding>> {
    let (mut home, path, cwd) =
        (Home::new(&super::options::PodOptions::default().resolve("")?), std::env::var_os("PATH"), Path::new("."));
    let shape = |name: &OsStr| {
        let found = lookup::find(name, path.as_deref(), cwd);
        // A bare name may also mean the file in this directory.
        let file = found.or_else(|error| lookup::find(cwd.join(name).as_os_str(), None, cwd).map_err(|_| error));
        shape::of(&file.map_err(|error| error.message)?, cwd, path.as_deref())
    };
    Ok(programs.iter().map(|name| home.place(&name.to_string_lossy(), shape(name.as_os_str()), true, true)).collect())
}

/// The home space, as it fills.
struct Home {
    room: usize,
    fixed: Vec<(Range<usize>, String)>,
    /// The programs that are named as native, if any program can leave for plain Linux.
    native: Option<Vec<Vec<u8>>>,
}

impl Home {
    fn new(options: &Options) -> Self {
        let isolation = options.isolation;
        Self {
            room: if isolation != Isolation::None && has_keys() {
                GUEST_KEYS - usize::from(isolation == Isolation::Strict)
            } else {
                usize::MAX
            },
            fixed: Vec::new(),
            native: options.has_domains().then(|| options.native.clone()),
        }
    }

    /// `stays` is false for a program that ends before the next starts.
    fn place(&mut self, name: &str, shape: Result<Shape, String>, fuse: bool, stays: bool) -> Finding {
        let (verdict, reason) = match shape {
            Err(cause) => (Verdict::Refused, cause),
            Ok(shape) if let Some(why) = self.departure(&shape) => (Verdict::Native, why.explanation().into()),
            Ok(Shape { is_narrow: true, .. }) => {
                (Verdict::Refused, "it is a 32-bit program, and cannot leave for plain Linux".into())
            }
            Ok(shape) => match self.obstacle(&shape, fuse) {
                Some(obstacle) => (Verdict::Beside, obstacle),
                None => {
                    if stays {
                        self.room -= 1;
                        self.fixed.extend(shape.fixed.clone().map(|range| (range, name.to_owned())));
                    }
                    (Verdict::Fused, summary(&shape))
                }
            },
        };
        Finding { program: name.to_owned(), verdict, reason }
    }

    fn departure(&self, shape: &Shape) -> Option<Departure> {
        let names =
            |file: &PathBuf| [file.as_os_str(), file.file_name().unwrap_or_default()].map(|it| it.as_bytes().to_vec());
        match self.native.as_ref()? {
            named if shape.files.iter().flat_map(names).any(|name| named.contains(&name)) => Some(Departure::Named),
            _ if shape.is_narrow => Some(Departure::Narrow),
            _ => shape.is_privileged.then_some(Departure::Privileged),
        }
    }

    fn obstacle(&self, shape: &Shape, fuse: bool) -> Option<String> {
        let clash = |wanted: &Range<usize>| {
            let (_, holder) = self.fixed.iter().find(|(held, _)| held.start < wanted.end && wanted.start < held.end)?;
            Some(format!("it must load at {:#x}, where {holder} is; a PIE build would fuse", wanted.start))
        };
        match (fuse, self.room) {
            (false, _) => Some("fuse = false".into()),
            (true, 0) => Some("the protection keys of the home space are all taken".into()),
            (true, _) => shape.fixed.as_ref().and_then(clash),
        }
    }
}

fn summary(shape: &Shape) -> String {
    let script = shape.interpreter.as_ref().map(|file| format!("a script for {}: ", file.display()));
    let address =
        shape.fixed.as_ref().map_or("position-independent".into(), |range| format!("fixed at {:#x}", range.start));
    let linking = if shape.dynamic { "dynamic" } else { "static" };
    let caveat = if shape.is_privileged { "; it gains no privileges at this level of isolation" } else { "" };
    format!("{}{address}, {linking}{caveat}", script.unwrap_or_default())
}
