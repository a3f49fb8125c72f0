//! The settings of each engine, with Sinter and without. The files in `deploy/` are the patterns.

use std::fs;
use std::path::Path;

use clap::ValueEnum;
use serde_json::{Map, Value, json};
use sinter::{Context, Error, Result};
use toml_edit::{DocumentMut, Item};

use crate::settings::FUSED_NAME;

const BEGIN: &str = "# Added by `sinter-runc setup`, which `--undo` takes out again.\n";
const END: &str = "# End of what `sinter-runc setup` added.\n";

/// A container engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Engine {
    Containerd,
    CriO,
    Docker,
}

/// The paths of the runtime under its two names.
pub struct Programs {
    pub usual: String,
    pub fused: String,
}

impl Programs {
    /// The tables of a file in `deploy/`, with these paths in them.
    fn fill(&self, pattern: &str) -> String {
        let tables = &pattern[pattern.find("\n[").map_or(0, |at| at + 1)..];
        let quoted = |path: &str| toml_edit::Value::from(path).to_string();
        let tables = tables.replace(&format!("\"/usr/local/bin/{FUSED_NAME}\""), &quoted(&self.fused));
        tables.replace("\"/usr/bin/sinter-runc\"", &quoted(&self.usual))
    }
}

fn parse(text: &str) -> Result<DocumentMut> {
    text.parse().map_err(|error: toml_edit::TomlError| Error::new(format!("bad TOML: {}", error.message())))
}

fn lookup<'a>(document: &'a DocumentMut, keys: &[&str]) -> Option<&'a Item> {
    keys.iter().try_fold(document.as_item(), |item, key| item.get(key))
}

fn without_block(text: &str) -> Result<String> {
    let Some((before, rest)) = text.split_once(BEGIN) else { return Ok(text.into()) };
    let (_, after) = rest.split_once(END).ok_or_else(|| Error::new(format!("the line `{}` is missing", END.trim())))?;
    Ok([before, after].concat())
}

/// `text` with `block` in place of the one that it may have.
fn with_block(text: &str, block: &str) -> Result<String> {
    let rest = without_block(text)?;
    let (before, after) = rest.split_at(text.find(BEGIN).unwrap_or(rest.len()));
    let gap = if before.is_empty() || before.ends_with('\n') { "" } else { "\n" };
    let new = [before, gap, BEGIN, block, END, after].concat();
    parse(&new).map(|_| new).context("it cannot take Sinter's runtimes; remove any that were added by hand")
}

/// The section depends on the file's version, and the cgroup driver is that of the default runtime.
fn containerd(text: &str, programs: &Programs) -> Result<String> {
    let document = parse(&without_block(text)?)?;
    let older = ("io.containerd.grpc.v1.cri", include_str!("../../../../deploy/containerd.toml"));
    let newer = ("io.containerd.cri.v1.runtime", include_str!("../../../../deploy/containerd-v3.toml"));
    let (head, (plugin, pattern)) = match document.get("version").and_then(Item::as_integer) {
        None if document.is_empty() => ("version = 2\n", older),
        Some(2) => ("", older),
        Some(3..) => ("", newer),
        _ => {
            return Err(Error::new(
                "it is in containerd's format 1; `containerd config dump` prints it in a newer one",
            ));
        }
    };
    let get = |keys: &[&str]| lookup(&document, &[&["plugins", plugin, "containerd"], keys].concat());
    let default = get(&["default_runtime_name"]).and_then(Item::as_str).unwrap_or("runc");
    let systemd = get(&["runtimes", default, "options", "SystemdCgroup"]).and_then(Item::as_bool).unwrap_or(false);
    let mut block = programs.fill(pattern).replace("SystemdCgroup = true", &format!("SystemdCgroup = {systemd}"));
    // containerd 1 forgets its own runtime as soon as the file names any.
    if get(&["runtimes"]).is_none() {
        block +=
            &format!("\n[plugins.\"{plugin}\".containerd.runtimes.runc]\nruntime_type = \"io.containerd.runc.v2\"\n");
    }
    with_block(text, &[head, &block].concat())
}

/// CRI-O's packages keep `conmon` off the `PATH`, and name it for each runtime.
fn cri_o(text: &str, programs: &Programs, prefix: &Path) -> Result<String> {
    let entries = fs::read_dir(prefix.join("etc/crio/crio.conf.d")).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.path()).chain([prefix.join("etc/crio/crio.conf")]).collect();
    files.sort();
    let conmon = files.iter().rev().find_map(|file| {
        let document = parse(&without_block(&fs::read_to_string(file).ok()?).ok()?).ok()?;
        let runtimes = lookup(&document, &["crio", "runtime", "runtimes"])?.as_table_like()?;
        runtimes.iter().find_map(|(_, runtime)| runtime.get("monitor_path")?.as_str().map(toml_edit::Value::from))
    });
    let line = conmon.map(|path| format!("monitor_path = {path}\n")).unwrap_or_default();
    let block = programs.fill(include_str!("../../../../deploy/crio.conf"));
    with_block(text, &block.replace("runtime_type =", &format!("{line}runtime_type =")))
}

/// Docker's settings with `runtime` as Sinter's. They stay as they were written if that changes nothing.
fn docker(text: &str, runtime: Option<Value>) -> Result<String> {
    let mut settings: Map<_, _> =
        serde_json::from_str(if text.trim().is_empty() { "{}" } else { text }).context("bad JSON")?;
    let runtimes = settings.entry("runtimes").or_insert(json!({})).as_object_mut();
    let runtimes = runtimes.ok_or_else(|| Error::new("`runtimes` is not an object"))?;
    if runtimes.get("sinter") == runtime.as_ref() {
        return Ok(text.into());
    }
    runtimes.remove("sinter");
    runtimes.extend(runtime.clone().map(|runtime| ("sinter".into(), runtime)));
    if runtimes.is_empty() {
        settings.remove("runtimes");
    }
    if runtime.is_none() && settings.get("default-runtime") == Some(&json!("sinter")) {
        return Err(Error::new("Sinter is its `default-runtime`; change that first"));
    }
    Ok(if settings.is_empty() { String::new() } else { format!("{:#}\n", Value::Object(settings)) })
}

impl Engine {
    /// The file that gets Sinter's settings.
    pub fn file(self) -> &'static str {
        match self {
            Self::Containerd => "etc/containerd/config.toml",
            Self::CriO => "etc/crio/crio.conf.d/90-sinter.conf",
            Self::Docker => "etc/docker/daemon.json",
        }
    }

    /// Its unit.
    pub fn service(self) -> &'static str {
        match self {
            Self::Containerd => "containerd",
            Self::CriO => "crio",
            Self::Docker => "docker",
        }
    }

    /// Whether it runs pods, which can be fused.
    pub fn has_pods(self) -> bool {
        self != Self::Docker
    }

    fn settings(self, prefix: &Path) -> String {
        fs::read_to_string(prefix.join(self.file())).unwrap_or_default()
    }

    /// Whether its settings have this text.
    pub fn names(self, program: &str, prefix: &Path) -> bool {
        self.settings(prefix).contains(program)
    }

    /// Whether it is installed. A containerd that serves only Docker has its Kubernetes plug-in turned off.
    pub fn is_in_use(self, prefix: &Path) -> bool {
        let program = if self == Self::Docker { "dockerd" } else { self.service() };
        let folders = ["usr/bin", "usr/sbin", "usr/local/bin", "usr/local/sbin"];
        let is_cri = |name: &toml_edit::Value| matches!(name.as_str(), Some("cri" | "io.containerd.grpc.v1.cri"));
        let is_off =
            || Some(parse(&self.settings(prefix)).ok()?.get("disabled_plugins")?.as_array()?.iter().any(is_cri));
        folders.iter().any(|folder| prefix.join(folder).join(program).exists()) && is_off() != Some(true)
    }

    /// Its file with Sinter's settings.
    pub fn with(self, text: &str, programs: &Programs, prefix: &Path) -> Result<String> {
        match self {
            Self::Containerd => containerd(text, programs),
            Self::CriO => cri_o(text, programs, prefix),
            Self::Docker => docker(text, Some(json!({ "path": programs.usual }))),
        }
    }

    /// Its file without them.
    pub fn without(self, text: &str) -> Result<String> {
        if self == Self::Docker { docker(text, None) } else { without_block(text) }
    }
}
