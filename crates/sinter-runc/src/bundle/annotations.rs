//! Annotations: which pod a container is in, the pod's options, and whether the container is fused.

use std::collections::{BTreeMap, HashMap};

use clap::{Args, Command, FromArgMatches};
use sinter::text::nearest;
use sinter::{Context, Error, PodOptions, Result};
use sinter_control::options::{Local, Options};

use crate::state;

const PREFIX: &str = "sinter.";
const OWN_SPACE: &str = "own-space";
/// Each is the option of `sinter run` that has its name.
const POD_OPTIONS: [&str; 8] = ["name", "workers", "idle", "isolation", "local", "nic", "address", "gateway"];

// As containerd spells them, and then as CRI-O and Podman do.
const SANDBOX_ID: [&str; 2] = ["io.kubernetes.cri.sandbox-id", "io.kubernetes.cri-o.SandboxID"];
const TYPE: [&str; 2] = ["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"];
const NAME: [&str; 2] = ["io.kubernetes.cri.container-name", "io.kubernetes.container.name"];
const POD_NAME: [&str; 2] = ["io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"];

/// A container's place.
#[derive(Debug)]
pub struct Placement {
    /// The id of its pod: its sandbox's, or its own.
    pub pod: String,
    /// Whether other containers are expected in that pod.
    pub is_member: bool,
    /// Whether its programs may share a space with those of others.
    pub fuse: bool,
    /// Whether it gets spaces of its own, in its own cgroup.
    pub has_own_space: bool,
    /// The pod's options that it names.
    pub options: BTreeMap<String, String>,
    default_name: String,
}

/// Every annotation of Sinter's, without the prefix.
fn names() -> impl Iterator<Item = &'static str> {
    POD_OPTIONS.into_iter().chain([OWN_SPACE])
}

/// Every annotation of Sinter's.
pub fn all() -> Vec<String> {
    names().map(|name| format!("{PREFIX}{name}")).collect()
}

impl Placement {
    /// Reads the annotations of the container `id`.
    pub fn read(id: &str, annotations: &HashMap<String, String>) -> Result<Self> {
        let get = |keys: [&str; 2]| keys.iter().find_map(|key| annotations.get(*key)).map(String::as_str);
        let ours =
            annotations.iter().filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?.into(), value.clone())));
        let mut options: BTreeMap<String, String> = ours.collect();
        if let Some(unknown) = options.keys().find(|key| names().all(|name| name != *key)) {
            let hint = nearest(unknown, names()).map(|name| format!("; did you mean {PREFIX}{name}?"));
            return Err(Error::new(format!("unknown annotation {PREFIX}{unknown}{}", hint.unwrap_or_default())));
        }
        let is_sandbox = get(TYPE) == Some("sandbox");
        let has_own_space = match options.remove(OWN_SPACE).as_deref() {
            None | Some("false") => false,
            Some("true") => true,
            Some(list) if get(NAME).is_some() || is_sandbox => list.split(',').any(|it| Some(it.trim()) == get(NAME)),
            Some(_) => return Err(Error::new(format!("{PREFIX}{OWN_SPACE} is `true` or `false` outside Kubernetes"))),
        };
        let sandbox = get(SANDBOX_ID).map(state::id).transpose().context("bad sandbox id")?;
        let is_member = is_sandbox || sandbox.is_some();
        let pod = sandbox.unwrap_or_else(|| id.into());
        let default_name = get(POD_NAME).unwrap_or(&pod).into();
        // A sandbox only sleeps. At home it would take a key, and often the addresses that an application needs.
        let fuse = !has_own_space && !is_sandbox;
        let placement = Self { pod, is_member, fuse, has_own_space, options, default_name };
        placement.pod_options().map(|_| placement)
    }

    /// The options for a pod that is launched by the calling process.
    pub fn pod_options(&self) -> Result<Options> {
        let words = self.options.iter().map(|(name, value)| format!("--{name}={value}"));
        let parsed = PodOptions::augment_args(Command::new("").no_binary_name(true)).try_get_matches_from(words);
        let mut options = parsed.and_then(|matches| PodOptions::from_arg_matches(&matches)).map_err(|error| {
            let text = error.to_string().replace("error: ", "").replace("'--", &format!("'{PREFIX}"));
            Error::new(format!("bad annotation: {}", text.lines().take(2).map(str::trim).collect::<Vec<_>>().join(" ")))
        })?;
        // A sidecar reaches its application at the pod's own address.
        options.local.get_or_insert(Local::All);
        options.resolve(&self.default_name)
    }
}
