//! What the node decides, and no author of a pod can.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use sinter::{Context, Error, Result};
use toml_edit::DocumentMut;

/// Under this name the runtime fuses the containers of every pod. Engines can choose a program, but not its options.
pub const FUSED_NAME: &str = "sinter-runc-fused";
pub const WEAK_ISOLATION: &str = "allow-weak-isolation";
pub const NIC: &str = "allow-nic";

/// The node's settings.
pub struct Settings {
    /// Whether a pod is fused unless it asks otherwise.
    pub fuses: bool,
    file: PathBuf,
    allowed: Vec<String>,
}

impl Settings {
    /// Reads `file`, which need not exist.
    pub fn load(file: &Path) -> Result<Self> {
        let text = match std::fs::read_to_string(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            other => other.context(file.display())?,
        };
        let mut allowed = Vec::new();
        for (key, value) in text.parse::<DocumentMut>().context(file.display())?.iter() {
            let bad = || format!("{}: `{key}` is not `{WEAK_ISOLATION}` or `{NIC}`, set to a boolean", file.display());
            let is_on = value.as_bool().filter(|_| [WEAK_ISOLATION, NIC].contains(&key));
            allowed.extend(is_on.ok_or_else(|| Error::new(bad()))?.then(|| key.to_owned()));
        }
        let fuses = std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with(FUSED_NAME));
        Ok(Self { fuses, file: file.into(), allowed })
    }

    /// Fails unless the setting `key` is on. `what` needs it.
    pub fn require(&self, key: &str, what: &str) -> Result<()> {
        let refusal = || Error::new(format!("{what} needs `{key} = true` in the node's {}", self.file.display()));
        self.allowed.iter().any(|allowed| allowed == key).then_some(()).ok_or_else(refusal)
    }
}
