//! A copy of a bundle that asks less of `libcontainer`, for the steps that `sinter-runc` takes itself.

use std::fs;
use std::path::{Path, PathBuf};

use libcontainer::container::Container;
use libcontainer::oci_spec::runtime::Spec;
use sinter::{Context, Result};

use super::Bundle;
use super::mounts::{Staged, is_mapped};
use crate::cgroup::Cgroup;

/// A folder with the changed `config.json`, and links to the bundle's other files. It goes when it is dropped.
pub struct Edited {
    /// Where it is.
    pub folder: PathBuf,
    _staged: Option<Staged>,
}

/// Makes the folder `to`, with a link for each file in `from` but one.
fn link_all_but(name: &str, from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let other = entry?.file_name();
        if other != name {
            std::os::unix::fs::symlink(from.join(&other), to.join(&other))?;
        }
    }
    Ok(())
}

impl Edited {
    /// See [`Edited::for_exec`].
    pub const STATES: &str = "@states";

    /// Makes one in `root` for the bundle in `folder`, unless that will do as it is.
    pub fn make(
        root: &Path,
        folder: &Path,
        bundle: &Bundle,
        cgroup: &Cgroup,
        keeps_rights: bool,
    ) -> Result<Option<Self>> {
        let (mut spec, mut linux, mut process) = (bundle.spec.clone(), bundle.linux.clone(), bundle.process.clone());
        if keeps_rights {
            process.set_capabilities(None);
        }
        if cgroup.systemd {
            linux.set_resources(None);
        }
        if cgroup.path.is_absolute() {
            linux.set_cgroups_path(Some(cgroup.path.clone()));
        }
        spec.set_linux(Some(linux)).set_process(Some(process));
        let staged = Staged::make(bundle, folder, spec.mounts_mut().as_deref_mut().unwrap_or_default())?;
        (spec != bundle.spec).then(|| Self::write(root, folder, &spec, staged)).transpose()
    }

    /// For an `exec`, at which `libcontainer` would refuse the id-mapped mounts in the bundle of `container`: a copy without
    /// them. Its folder [`Edited::STATES`] then takes the place of `root`.
    pub fn for_exec(root: &Path, container: &Container, bundle: &Bundle) -> Result<Option<Self>> {
        if !bundle.spec.mounts().iter().flatten().any(is_mapped) {
            return Ok(None);
        }
        let edited = Self::write(root, container.bundle(), bundle.spec.clone().set_mounts(Some(Vec::new())), None)?;
        let mut copy = container.clone();
        copy.state.bundle.clone_from(&edited.folder);
        copy.root = edited.folder.join(Self::STATES).join(container.id());
        const STEP: &str = "cannot copy the container's state";
        fs::create_dir(edited.folder.join(Self::STATES)).context(STEP)?;
        link_all_but("state.json", &container.root, &copy.root).context(STEP)?;
        copy.save().context(STEP).map(|()| Some(edited))
    }

    fn write(root: &Path, original: &Path, spec: &Spec, staged: Option<Staged>) -> Result<Self> {
        let edited = Self { folder: root.join(format!("@@bundle-{}", std::process::id())), _staged: staged };
        edited.fill(original, spec).context(format_args!("cannot copy the bundle to {}", edited.folder.display()))?;
        Ok(edited)
    }

    fn fill(&self, folder: &Path, spec: &Spec) -> std::io::Result<()> {
        link_all_but("config.json", folder, &self.folder)?;
        let mut spec = spec.clone();
        spec.canonicalize_rootfs(folder).map_err(std::io::Error::other)?;
        fs::write(self.folder.join("config.json"), serde_json::to_vec(&spec)?)
    }
}

impl Drop for Edited {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}
