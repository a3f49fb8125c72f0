//! Device rules, for the kernel and for a fused pod's monitor. As in runc, a container may make any node.

use libcontainer::oci_spec::runtime::{LinuxDeviceCgroup, LinuxDeviceType};
use sinter::{Error, Result};
use sinter_control::container::DeviceRule;

/// The character devices that every container has: null, zero, full, random, urandom, tty, console, ptmx and pts.
const STANDARD: [(u32, Option<u32>); 9] = [
    (1, Some(3)),
    (1, Some(5)),
    (1, Some(7)),
    (1, Some(8)),
    (1, Some(9)),
    (5, Some(0)),
    (5, Some(1)),
    (5, Some(2)),
    (136, None),
];

fn rule(asked: &LinuxDeviceCgroup) -> Result<DeviceRule> {
    let bad = || Error::new(format!("linux.resources.devices has the bad rule `{asked}`"));
    let number = |number: Option<i64>| number.filter(|&it| it != -1).map(u32::try_from).transpose().map_err(|_| bad());
    let access = asked.access().as_deref().filter(|access| !access.is_empty()).unwrap_or("rwm");
    if access.chars().any(|letter| !"rwm".contains(letter)) {
        return Err(bad());
    }
    let block = match asked.typ() {
        None | Some(LinuxDeviceType::A) => None,
        Some(LinuxDeviceType::B) => Some(true),
        Some(LinuxDeviceType::C | LinuxDeviceType::U) => Some(false),
        Some(LinuxDeviceType::P) => return Err(bad()),
    };
    let (major, minor) = (number(asked.major())?, number(asked.minor())?);
    Ok(DeviceRule { allow: asked.allow(), block, major, minor, access: ['r', 'w'].map(|it| access.contains(it)) })
}

/// The bundle's rules, and after them those for the standard devices.
pub fn compile(asked: &[LinuxDeviceCgroup]) -> Result<Vec<DeviceRule>> {
    let allow =
        |(major, minor)| DeviceRule { allow: true, block: Some(false), major: Some(major), minor, access: [true; 2] };
    asked.iter().map(rule).chain(STANDARD.map(allow).map(Ok)).collect()
}
