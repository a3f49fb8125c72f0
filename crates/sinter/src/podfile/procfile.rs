//! Procfiles: a line of `NAME: COMMAND` for each program.

use std::path::Path;

use super::source::Mistake;
use super::{Entry, Ready, env_file};

const SHELL: &str = "/bin/sh";
/// Foreman's, and its step from one program to the next.
const FIRST_PORT: u32 = 5000;
const PORT_STEP: usize = 100;
/// The process type that runs to its end before the others start.
const RELEASE: &str = "release";

/// Whether the file is named as Procfiles are: `Procfile`, `Procfile.dev` or `web.procfile`.
pub fn is_procfile(path: &Path) -> bool {
    let is_word = |part: Option<&std::ffi::OsStr>, word| part.is_some_and(|part| part.eq_ignore_ascii_case(word));
    !is_word(path.extension(), "toml")
        && (is_word(path.file_stem(), "procfile") || is_word(path.extension(), "procfile"))
}

/// The programs, in start order. Each gets the variables in `env`.
pub fn parse(text: &str, folder: &Path, env: &Vec<(String, String)>) -> Result<Vec<Entry>, Mistake> {
    let (mut programs, mut end) = (Vec::<Entry>::new(), 0);
    for whole in text.split_inclusive('\n') {
        end += whole.len();
        let (line, start) = (whole.trim(), end - whole.trim_start().len());
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let mistake = |problem: String, fix| Mistake::new(start..start + line.len(), problem, fix);
        let split = line.split_once(':').map(|(name, command)| (name.trim_end(), command.trim_start()));
        let Some((name, command)) = split.filter(|(name, _)| is_name(name)) else {
            return Err(mistake(
                "this line names no program".into(),
                "write `NAME: COMMAND`, such as `web: node app.js`",
            ));
        };
        if command.is_empty() {
            return Err(mistake(format!("`{name}` has no command"), "write it after the colon"));
        }
        if programs.iter().any(|other| other.name == name) {
            return Err(mistake(format!("there are two programs named `{name}`"), "rename one"));
        }
        let command = [SHELL, "-c", command].map(String::from).into();
        programs.push(Entry { env: env.clone(), ..Entry::new(name, command, SHELL.into(), folder.into()) });
    }
    if programs.is_empty() {
        return Err(Mistake::new(0..0, "the file names no program", "add a line such as `web: node app.js`"));
    }
    assign_ports(&mut programs, env);
    if let Some(place) = programs.iter().position(|entry| entry.name == RELEASE) {
        programs[..=place].rotate_right(1);
        programs[0].ready = Some(Ready::SET_UP);
        programs[1..].iter_mut().for_each(|entry| entry.after.push(RELEASE.into()));
    }
    Ok(programs)
}

fn is_name(text: &str) -> bool {
    (1..=255).contains(&text.len()) && text.chars().all(|it| it.is_alphanumeric() || "_-.".contains(it))
}

/// Gives `web` the first `PORT`, and the others the later ones. A `PORT` that is no number stays as it is.
fn assign_ports(programs: &mut [Entry], env: &Vec<(String, String)>) {
    let Ok(first) = env_file::get(env, "PORT").map_or(Ok(FIRST_PORT), |port| port.parse::<u16>().map(u32::from)) else {
        return;
    };
    let mut programs: Vec<_> = programs.iter_mut().collect();
    programs.sort_by_key(|entry| (entry.name != "web", entry.name == RELEASE));
    for (entry, port) in programs.into_iter().zip((first..).step_by(PORT_STEP)) {
        env_file::set(&mut entry.env, "PORT", port.to_string());
    }
}
