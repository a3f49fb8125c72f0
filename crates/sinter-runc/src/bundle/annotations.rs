//! Annotations: which pod a container is in, the pod's options, and the container's own.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU32;

use clap::{Args, Command, FromArgMatches};
use serde::{Deserialize, Serialize};
use sinter::text::nearest;
use sinter::{Context, Error, PodOptions, Result};
use sinter_control::options::{Isolation, Local, Options};
use sinter_control::spawn::Class;

use crate::settings::{self, Settings};
use crate::state;

/// Annotations, as a bundle has them.
pub type Annotations = HashMap<String, String>;

const PREFIX: &str = "sinter.";
/// Each is the option of `sinter run` that has its name.
const POD_OPTIONS: [&str; 11] =
    ["name", "workers", "idle", "isolation", "local", "channels", "nic", "nic-allow", "nic-mode", "address", "gateway"];
/// Each can differ between the containers of a pod.
const CONTAINER_OPTIONS: [&str; 4] = ["plain", "own-space", "class", "cpu"];

// As containerd spells them, and then as CRI-O and Podman do.
const SANDBOX_ID: [&str; 2] = ["io.kubernetes.cri.sandbox-id", "io.kubernetes.cri-o.SandboxID"];
const TYPE: [&str; 2] = ["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"];
const NAME: [&str; 2] = ["io.kubernetes.cri.container-name", "io.kubernetes.container.name"];
const POD_NAME: [&str; 2] = ["io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"];

/// How much of an id engines show.
const SHORT_ID: usize = 12;

/// A container's place.
#[derive(Clone, Debug)]
pub struct Placement {
    /// The id of its pod: its sandbox's, or its own.
    pub pod: String,
    /// What `sinter ps` calls it, unless it is fused.
    pub name: String,
    /// Whether other containers are expected in that pod.
    pub is_member: bool,
    /// Whether it only holds the pod's namespaces.
    pub is_sandbox: bool,
    /// Whether it asks for plain Linux.
    pub is_plain: bool,
    /// Whether it gets spaces of its own if it is fused, in its own cgroup.
    pub has_own_space: bool,
    /// The pod's level. Any but `domains` fuses its containers.
    pub isolation: Isolation,
    /// How its programs are scheduled.
    pub scheduling: Scheduling,
    /// The pod's options that are named.
    pub options: BTreeMap<String, String>,
    pod_name: String,
}

/// The class and the quota of a container's programs.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Scheduling {
    pub class: Class,
    pub cpu_percent: Option<NonZeroU32>,
}

/// Every annotation of Sinter's, without the prefix.
fn names() -> impl Iterator<Item = &'static str> {
    POD_OPTIONS.into_iter().chain(CONTAINER_OPTIONS)
}

/// Every annotation of Sinter's.
pub fn all() -> Vec<String> {
    names().map(|name| format!("{PREFIX}{name}")).collect()
}

fn ours(annotations: &Annotations) -> impl Iterator<Item = (String, String)> {
    annotations.iter().filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?.into(), value.clone())))
}

fn bad(key: &str, expected: &str) -> Error {
    Error::new(format!("bad annotation: {PREFIX}{key} is {expected}"))
}

/// Takes the annotations that can single out containers by their names.
struct Chooser<'a> {
    options: &'a mut BTreeMap<String, String>,
    name: Option<&'a str>,
    is_sandbox: bool,
}

impl Chooser<'_> {
    fn is_named(&self, key: &str, name: &str) -> Result<bool> {
        let has_names = self.name.is_some() || self.is_sandbox;
        has_names.then(|| Some(name.trim()) == self.name).ok_or_else(|| bad(key, "a list of names only in Kubernetes"))
    }

    /// `true`, `false`, or names with commas between.
    fn flag(&mut self, key: &str) -> Result<bool> {
        match self.options.remove(key).as_deref() {
            None | Some("false") => Ok(false),
            Some("true") => Ok(true),
            Some(list) => list.split(',').try_fold(false, |found, name| Ok(found | self.is_named(key, name)?)),
        }
    }

    /// Entries with commas between, each `VALUE` or `NAME=VALUE`. The last one that applies counts.
    fn value<T>(&mut self, key: &str, expected: &str, parse: fn(&str) -> Option<T>) -> Result<Option<T>> {
        let mut chosen = None;
        for entry in self.options.remove(key).iter().flat_map(|list| list.split(',')) {
            let (name, text) = entry.split_once('=').map_or((None, entry), |(name, text)| (Some(name), text));
            let value = parse(text.trim()).ok_or_else(|| bad(key, expected))?;
            if name.map_or(Ok(true), |name| self.is_named(key, name))? {
                chosen = Some(value);
            }
        }
        Ok(chosen)
    }
}

fn parse(options: &BTreeMap<String, String>) -> Result<PodOptions> {
    let words = options.iter().map(|(name, value)| format!("--{name}={value}"));
    let parsed = PodOptions::augment_args(Command::new("").no_binary_name(true)).try_get_matches_from(words);
    parsed.and_then(|matches| PodOptions::from_arg_matches(&matches)).map_err(|error| {
        let text = error.to_string().replace("error: ", "").replace("'--", &format!("'{PREFIX}"));
        Error::new(format!("bad annotation: {}", text.lines().take(2).map(str::trim).collect::<Vec<_>>().join(" ")))
    })
}

/// The pod's level, if the node allows it and the CPU can give it.
fn level(asked: &PodOptions, settings: &Settings) -> Result<Isolation> {
    let fuses = settings.fuses || asked.nic.is_some();
    let level = asked.isolation.unwrap_or(if fuses { Isolation::Strict } else { Isolation::Domains });
    if asked.nic.is_some() {
        settings.require(settings::NIC, "sinter.nic")?;
    }
    if matches!(level, Isolation::Keys | Isolation::None) {
        settings.require(settings::WEAK_ISOLATION, "a sinter.isolation of `keys` or `none`")?;
    }
    match level {
        Isolation::Domains if asked.nic.is_some() => Err(Error::new("sinter.nic needs a fused pod, not `domains`")),
        Isolation::Strict | Isolation::Keys if !sinter::has_keys() => {
            Err(Error::new("a fused pod needs protection keys, which this node lacks; `sinter doctor` says more"))
        }
        level => Ok(level),
    }
}

impl Placement {
    /// Reads the annotations of the container `id`. `of_sandbox` gives those of its sandbox, which fill the gaps.
    pub fn read(
        id: &str,
        annotations: &Annotations,
        of_sandbox: impl FnOnce(&str) -> Annotations,
        settings: &Settings,
    ) -> Result<Self> {
        let get = |keys: [&str; 2]| keys.iter().find_map(|key| annotations.get(*key)).map(String::as_str);
        let sandbox = get(SANDBOX_ID).map(state::id).transpose().context("bad sandbox id")?;
        let inherited = sandbox.as_deref().map(of_sandbox).unwrap_or_default();
        let inherited = ours(&inherited).filter(|(key, _)| POD_OPTIONS.contains(&key.as_str()));
        let mut options: BTreeMap<_, _> = inherited.chain(ours(annotations)).collect();
        if let Some(unknown) = options.keys().find(|key| names().all(|name| name != *key)) {
            let hint = nearest(unknown, names()).map(|name| format!("; did you mean {PREFIX}{name}?"));
            return Err(Error::new(format!("unknown annotation {PREFIX}{unknown}{}", hint.unwrap_or_default())));
        }
        let is_sandbox = get(TYPE) == Some("sandbox");
        let mut own = Chooser { options: &mut options, name: get(NAME), is_sandbox };
        let (is_plain, has_own_space) = (own.flag("plain")?, own.flag("own-space")?);
        let class = own.value("class", "latency, normal or batch", |word| serde_json::from_value(word.into()).ok())?;
        let cpu_percent = own.value("cpu", "a share such as 30%", |share| share.strip_suffix('%')?.parse().ok())?;
        let asked = parse(&options)?;
        let isolation = level(&asked, settings)?;
        if class.is_some() && isolation == Isolation::Domains {
            return Err(bad("class", "for a fused pod; elsewhere the containers' CPU requests rank them"));
        }
        let is_member = is_sandbox || sandbox.is_some();
        let pod = sandbox.unwrap_or_else(|| id.into());
        let pod_name = asked.name.as_deref().or(get(POD_NAME)).unwrap_or(&pod).to_owned();
        let own_name = get(NAME).unwrap_or(if is_sandbox { "sandbox" } else { &id[..id.len().min(SHORT_ID)] });
        let name = if is_member { format!("{pod_name}/{own_name}") } else { pod_name.clone() };
        let scheduling = Scheduling { class: class.unwrap_or_default(), cpu_percent };
        let placement = Self {
            pod,
            name,
            is_member,
            is_sandbox,
            is_plain,
            has_own_space,
            isolation,
            scheduling,
            options,
            pod_name,
        };
        placement.pod_options().map(|_| placement)
    }

    /// The same for a container that has a monitor of its own, whatever its pod asks for.
    pub fn unfused(mut self) -> Self {
        self.options.retain(|name, _| !matches!(name.as_str(), "nic" | "address" | "gateway"));
        Self { isolation: Isolation::Domains, pod_name: self.name.clone(), ..self }
    }

    /// The options for a pod that is launched by the calling process.
    pub fn pod_options(&self) -> Result<Options> {
        let mut options = parse(&self.options)?;
        // A sidecar reaches its application at the pod's own address.
        options.local.get_or_insert(Local::All);
        options.isolation = Some(self.isolation);
        options.resolve(&self.pod_name)
    }
}
