//! What is kept about containers between commands.
//!
//! A container has the folder `ROOT/ID`, with `libcontainer`'s state and a [`Record`]. A fused pod has `ROOT/@ID`.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use libcontainer::container::{self, ContainerStatus};
use libcontainer::oci_spec::runtime::LinuxResources;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sinter::registry::containers::{self, Listing};
use sinter::{Context, Error, Result};
use sinter_control::container::Order;

use crate::bundle::annotations::{Annotations, Scheduling};
use crate::cgroup::Cgroup;
use crate::mode::Mode;
use crate::pod::Pod;
use crate::process::{self, Process};

/// The version of the files that [`write`] makes. Adding a field does not change it.
const VERSION: u64 = 1;
const RECORD: &str = "sinter.json";

/// Replaces a file, so that no reader sees half of it.
pub fn replace(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_file_name(format!(".{}.new", path.file_name().unwrap_or_default().display()));
    let written = fs::write(&draft, text).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| drop(fs::remove_file(&draft))).context(format_args!("cannot write {}", path.display()))
}

/// Stores a structure as JSON, with the version.
pub fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    let mut object = serde_json::to_value(value).context(path.display())?;
    object["version"] = VERSION.into();
    replace(path, &object.to_string())
}

/// Reads what [`write`] stored, if the file is there.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other.context(path.display())?,
    };
    let object: serde_json::Value = serde_json::from_slice(&bytes).context(path.display())?;
    if object["version"] != VERSION {
        return Err(Error::new(format!("{} is from another version of sinter-runc", path.display())));
    }
    serde_json::from_value(object).context(path.display())
}

/// Checks that an id is fit for a folder's name.
pub fn id(text: &str) -> Result<String, String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_+-.".contains(&byte));
    let is_fit = is_plain && text.len() < 240 && !matches!(text, "" | "." | "..");
    is_fit.then(|| text.into()).ok_or_else(|| "an id has 1 to 239 letters, digits and signs of `_+-.`".into())
}

/// The ids of all containers, in order.
pub fn ids(root: &Path) -> Vec<String> {
    let entries = fs::read_dir(root).into_iter().flatten().flatten();
    let mut ids: Vec<_> = entries.filter_map(|entry| id(entry.file_name().to_str()?).ok()).collect();
    ids.sort();
    ids
}

/// The annotations of the container `id`, if there is one.
pub fn annotations(root: &Path, id: &str) -> Annotations {
    container::State::load(&root.join(id)).ok().and_then(|state| state.annotations).unwrap_or_default()
}

/// What `libcontainer` does not keep.
#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    /// The id of its pod.
    pub pod: String,
    /// Its first process, or the stand-in of that.
    pub init: Process,
    /// Its cgroup.
    pub cgroup: Cgroup,
    /// Its root on the host.
    pub rootfs: PathBuf,
    /// Whether its programs may share a space with those of others, if it is fused.
    pub fuse: bool,
    /// How it runs.
    #[serde(default)]
    pub mode: Mode,
    /// What `sinter ps` calls it, unless it is fused.
    #[serde(default)]
    pub name: String,
    /// Its class and quota.
    #[serde(default)]
    pub scheduling: Scheduling,
    /// Whether its processes have the session keyring of the runtime.
    #[serde(default)]
    pub keeps_keyring: bool,
    /// Where `sinter ps` finds it, unless it is fused.
    pub listing: Option<Listing>,
    /// Its limits, if they count toward those of its pod's cgroup.
    pub pooled: Option<LinuxResources>,
}

impl Record {
    /// That of the container `id`, unless it is not there or is still being made.
    pub fn load(root: &Path, id: &str) -> Result<Option<Self>> {
        read(&root.join(id).join(RECORD))
    }

    /// Whether the monitor of its pod serves it.
    pub fn is_fused(&self) -> bool {
        matches!(self.mode, Mode::Fused | Mode::Earlier)
    }

    /// Why it runs on plain Linux, if it does.
    pub fn reason(&self) -> Option<String> {
        if let Mode::Plain(reason) = &self.mode { Some(reason.clone()) } else { None }
    }

    /// Has `sinter ps` and the like find it.
    pub fn show(&self) -> Result<()> {
        let container = containers::Container { name: self.name.clone(), pid: self.init.pid, reason: self.reason() };
        self.listing.as_ref().map_or(Ok(()), |listing| listing.show(&container))
    }

    /// Stores it for the container `id`.
    pub fn save(&self, root: &Path, id: &str) -> Result<()> {
        write(&root.join(id).join(RECORD), self)
    }
}

/// What `libcontainer` has stored. Its own `load` also looks at the process, and fails if that is reaped meanwhile.
pub fn load_base(folder: &Path) -> Result<container::Container> {
    let state = container::State::load(folder).context("cannot read the container's state")?;
    Ok(container::Container { state, root: folder.into() })
}

/// A container that has been created.
pub struct Container {
    /// As `libcontainer` knows it.
    pub base: container::Container,
    /// The rest.
    pub record: Record,
    /// Its pod.
    pub pod: Pod,
}

impl Container {
    /// Finds a container. Engines know the words of the error.
    pub fn load(root: &Path, id: &str) -> Result<Self> {
        let record = Record::load(root, id)?.ok_or_else(|| Error::new(format!("{id}: container does not exist")))?;
        let mut base = load_base(&root.join(id))?;
        if !record.init.is_alive() {
            base.set_status(ContainerStatus::Stopped);
        }
        Ok(Self { base, pod: Pod::new(root, &record.pod), record })
    }

    /// Its status, as the runtime specification words it.
    pub fn status(&self) -> String {
        self.base.status().to_string().to_lowercase()
    }

    /// Fails unless its status is one of `allowed`.
    pub fn require(&self, verb: &str, allowed: &[ContainerStatus]) -> Result<()> {
        let refusal = || Error::new(format!("cannot {verb} {}: the container is {}", self.base.id(), self.status()));
        allowed.contains(&self.base.status()).then_some(()).ok_or_else(refusal)
    }

    /// Fails if its monitor cannot be spoken to.
    pub fn require_current(&self) -> Result<()> {
        let refusal = || Error::new(format!("an earlier sinter-runc made {}: restart its pod first", self.base.id()));
        (self.record.mode != Mode::Earlier).then_some(()).ok_or_else(refusal)
    }

    /// Has the monitor of its pod carry out an order about it.
    pub fn order(&self, order: Order) -> Result<()> {
        self.require_current()?;
        self.pod.order(&self.pod.connect(None)?, self.base.id(), order, &[])
    }

    /// The host's pids of its processes. Its cgroup may hold spaces and their keeper too.
    pub fn pids(&self) -> Result<Vec<i32>> {
        let keeper = self.pod.keeper()?.filter(|keeper| keeper.is_alive());
        let mut pids = self.record.cgroup.pids()?;
        pids.retain(|&pid| keeper.is_none_or(|keeper| !keeper.is_or_made(pid)));
        pids.retain(|&pid| self.record.mode != Mode::Domain || !process::is_monitor(pid));
        Ok(pids)
    }
}
