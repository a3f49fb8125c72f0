//! Finds the cases under `guests/`, and reads what each says about itself.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::{find_program, guests_folder, has_protection_keys, is_root};

/// One test.
#[derive(Clone)]
pub(crate) struct Case {
    /// `AREA/FILE/CASE` for C, `AREA/FILE` for a script.
    pub name: String,
    pub program: Program,
    pub traits: Traits,
}

impl Case {
    /// The same case under strict isolation.
    fn under_strict(&self) -> Self {
        let mut traits = Traits { keys: true, drops_root: false, ..self.traits.clone() };
        traits.options.push("--isolation=strict".into());
        Self { name: format!("isolation/strict/{}", self.name), program: self.program.clone(), traits }
    }
}

/// What a case runs.
#[derive(Clone)]
pub(crate) enum Program {
    Compiled { guest: String, case: String },
    Script(PathBuf),
}

/// The words of a file's `case:` lines and of a `CASE` after its name. `docs/testing.md` explains each.
#[derive(Clone, Default)]
pub(crate) struct Traits {
    pub bypass: bool,
    pub root: bool,
    pub keys: bool,
    pub strict: bool,
    pub drops_root: bool,
    pub notices: bool,
    pub any_status: bool,
    pub outside: bool,
    pub sinter_only: bool,
    pub timeout: Option<Duration>,
    pub needs: Vec<String>,
    pub uses: Vec<String>,
    pub options: Vec<String>,
    pub compiler: Option<String>,
    pub cflags: Vec<String>,
}

impl Traits {
    pub fn of_file(text: &str) -> Result<Self> {
        let lines = text.lines().filter_map(|line| line.strip_prefix("// case:").or(line.strip_prefix("# case:")));
        Self::default().with(lines.flat_map(str::split_whitespace))
    }

    fn with<'a>(mut self, words: impl Iterator<Item = &'a str>) -> Result<Self> {
        for word in words {
            match word.split_once('=').map_or((word, None), |(key, value)| (key, Some(value.to_owned()))) {
                ("bypass", None) => self.bypass = true,
                ("root", None) => self.root = true,
                ("keys", None) => self.keys = true,
                ("strict", None) => self.strict = true,
                ("drops-root", None) => self.drops_root = true,
                ("notices", None) => self.notices = true,
                ("any-status", None) => self.any_status = true,
                ("outside", None) => self.outside = true,
                ("sinter-only", None) => self.sinter_only = true,
                ("timeout", Some(seconds)) => self.timeout = Some(Duration::from_secs(seconds.parse()?)),
                ("needs", Some(program)) => self.needs.push(program),
                ("uses", Some(program)) => self.uses.push(program),
                ("option", Some(option)) => self.options.push(option),
                ("cc", Some(compiler)) => self.compiler = Some(compiler),
                ("cflag", Some(flag)) => self.cflags.push(flag),
                _ => bail!("`{word}` is not a trait of a case; docs/testing.md lists them"),
            }
        }
        Ok(self)
    }

    /// What this machine lacks for the case, if anything.
    pub fn lacking(&self) -> Option<&str> {
        if self.root && !is_root() {
            return Some("root");
        }
        let mut programs = self.needs.iter().chain(&self.compiler).map(String::as_str);
        let missing = programs.find(|program| find_program(program).is_none());
        missing.or((self.keys && !has_protection_keys()).then_some("protection keys"))
    }
}

/// Every case in `guests/AREA/*.c` and `guests/AREA/*.sh`.
pub(crate) fn discover() -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for area in fs::read_dir(guests_folder())? {
        let area = area?.path();
        if area.is_dir() {
            for file in fs::read_dir(area)? {
                let file = file?.path();
                cases.extend(cases_in(&file).with_context(|| file.display().to_string())?);
            }
        }
    }
    let under_strict: Vec<_> = cases.iter().filter(|case| case.traits.strict).map(Case::under_strict).collect();
    cases.extend(under_strict);
    cases.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(cases)
}

/// Keeps the cases that need protection keys, and those that `list` names by themselves or by their file.
pub(crate) fn sample(mut cases: Vec<Case>, list: &str) -> Result<Vec<Case>> {
    let names: Vec<&str> = list.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    let is_named = |case: &Case, name: &str| Path::new(&case.name).starts_with(name);
    if let Some(stale) = names.iter().find(|name| !cases.iter().any(|case| is_named(case, name))) {
        bail!("sample.txt names {stale}, and there is no such case");
    }
    cases.retain(|case| case.traits.keys || names.iter().any(|name| is_named(case, name)));
    Ok(cases)
}

fn cases_in(file: &Path) -> Result<Vec<Case>> {
    let Some(extension @ ("c" | "sh")) = file.extension().and_then(|extension| extension.to_str()) else {
        return Ok(Vec::new());
    };
    let name = file.strip_prefix(guests_folder())?.with_extension("").to_string_lossy().into_owned();
    let text = fs::read_to_string(file)?;
    let traits = Traits::of_file(&text)?;
    if extension == "sh" {
        return Ok(vec![Case { name, program: Program::Script(file.to_owned()), traits }]);
    }
    let case_of = |head: &str| {
        let (inside, _) = head.split_once(')').context("a CASE's name and traits must be on one line")?;
        let mut words = inside.split([',', ' ']).filter(|word| !word.is_empty());
        let case = words.next().context("a CASE needs a name")?.to_owned();
        let traits = traits.clone().with(words)?;
        Ok(Case { name: format!("{name}/{case}"), program: Program::Compiled { guest: name.clone(), case }, traits })
    };
    text.lines().filter_map(|line| line.strip_prefix("CASE(")).map(case_of).collect()
}
