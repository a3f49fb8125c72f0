//! Bind mounts that `libcontainer` cannot make from their sources: id-mapped ones, and those of a container with a user
//! namespace, whose root may have no way to the source. Each is first mounted on the node, for as long as `create` takes.

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use libcontainer::oci_spec::runtime::{LinuxIdMapping, LinuxNamespaceType, Mount};
use libcontainer::rootfs::utils::is_bind;
use rustix::fs::{CWD, FileType};
use rustix::mount::{self, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use sinter::{Context, Error, Result};

use super::Bundle;
use crate::cgroup;

type Mappings<'a> = [&'a Option<Vec<LinuxIdMapping>>; 2];

fn has_option(mount: &Mount, name: &str) -> bool {
    mount.options().iter().flatten().any(|option| option == name)
}

/// Whether it asks for its files' owners to be translated.
pub fn is_mapped(mount: &Mount) -> bool {
    let has_own = [mount.uid_mappings(), mount.gid_mappings()].into_iter().flatten().any(|ranges| !ranges.is_empty());
    has_own || has_option(mount, "idmap") || has_option(mount, "ridmap")
}

/// A new user namespace, which takes a process to make.
fn user_namespace([users, groups]: Mappings) -> io::Result<File> {
    // SAFETY: the child has its own copy of memory, and only sleeps until it is killed.
    let child = match unsafe { libc::syscall(libc::SYS_clone, libc::CLONE_NEWUSER | libc::SIGCHLD, 0, 0, 0, 0) } {
        0 => loop {
            rustix::event::pause();
        },
        pid => Pid::from_raw(pid.max(0) as i32).ok_or_else(io::Error::last_os_error)?,
    };
    let folder = PathBuf::from(format!("/proc/{child}"));
    let map = |name, ranges: &Option<Vec<LinuxIdMapping>>| {
        let line = |it: &LinuxIdMapping| format!("{} {} {}\n", it.container_id(), it.host_id(), it.size());
        fs::write(folder.join(name), ranges.iter().flatten().map(line).collect::<String>())
    };
    let made = map("uid_map", users).and(map("gid_map", groups)).and_then(|()| File::open(folder.join("ns/user")));
    kill_process(child, Signal::KILL)?;
    waitpid(Some(child), WaitOptions::empty())?;
    made
}

/// The namespace whose mappings a mount is to have: its own, or else the container's.
fn mapping_of(mount: &Mount, bundle: &Bundle) -> io::Result<File> {
    let is_given = |mappings: Mappings| mappings.iter().all(|ranges| ranges.iter().flatten().next().is_some());
    let (own, linux) = ([mount.uid_mappings(), mount.gid_mappings()], &bundle.linux);
    match bundle.namespace(LinuxNamespaceType::User).map(|namespace| namespace.path()) {
        _ if is_given(own) => user_namespace(own),
        Some(Some(path)) => File::open(path),
        Some(None) => user_namespace([linux.uid_mappings(), linux.gid_mappings()]),
        None => Err(io::Error::other("it needs uidMappings and gidMappings, or a user namespace")),
    }
}

fn change(tree: &OwnedFd, is_recursive: bool, attributes: libc::mount_attr) -> io::Result<()> {
    let (flags, size) =
        (libc::AT_EMPTY_PATH | if is_recursive { libc::AT_RECURSIVE } else { 0 }, size_of_val(&attributes));
    // SAFETY: the kernel only reads the empty path and the attributes, which have that size.
    let status =
        unsafe { libc::syscall(libc::SYS_mount_setattr, tree.as_raw_fd(), c"".as_ptr(), flags, &attributes, size) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A copy of a mount's source that is mounted nowhere, and that passes no unmount on to the source.
fn copy_source(mount: &Mount, source: &Path, bundle: &Bundle) -> io::Result<OwnedFd> {
    let depth = if has_option(mount, "rbind") { OpenTreeFlags::AT_RECURSIVE } else { OpenTreeFlags::empty() };
    let tree =
        mount::open_tree(CWD, source, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | depth)?;
    let none = libc::mount_attr { attr_set: 0, attr_clr: 0, propagation: 0, userns_fd: 0 };
    change(&tree, true, libc::mount_attr { propagation: libc::MS_SLAVE, ..none })?;
    if is_mapped(mount) {
        let namespace = mapping_of(mount, bundle)?;
        let mapped =
            libc::mount_attr { attr_set: libc::MOUNT_ATTR_IDMAP, userns_fd: namespace.as_raw_fd() as u64, ..none };
        change(&tree, has_option(mount, "ridmap"), mapped)?;
    }
    Ok(tree)
}

/// A folder of such mounts, which only the container's root can enter. It goes when it is dropped.
pub struct Staged(PathBuf);

impl Staged {
    /// Stages those of `mounts` that need it, if any do, and has them name what was staged. Relative sources start in `folder`.
    pub fn make(bundle: &Bundle, folder: &Path, mounts: &mut [Mount]) -> Result<Option<Self>> {
        let is_confined = bundle.user_on_node(0) != 0 && !cgroup::is_rootless();
        let mut due = mounts.iter_mut().filter(|it| is_mapped(it) || is_confined && is_bind(it)).enumerate().peekable();
        if due.peek().is_none() {
            return Ok(None);
        }
        let staged = Self::open(bundle).context("cannot make a folder in /run for the container's mounts")?;
        for (index, mount) in due {
            let (place, step) =
                (staged.0.join(index.to_string()), format!("cannot mount {}", mount.destination().display()));
            let source = mount.source().as_ref().filter(|_| is_bind(mount));
            let source = source.ok_or_else(|| Error::new(format!("{step}: only a bind mount can be id-mapped")))?;
            let tree = copy_source(mount, &folder.join(source), bundle);
            tree.and_then(|tree| attach(&tree, &place)).context(format_args!("{step} from {}", source.display()))?;
            let options = mount.options().iter().flatten().filter(|it| !matches!(it.as_str(), "idmap" | "ridmap"));
            let options = options.cloned().collect();
            mount.set_source(Some(place)).set_options(Some(options)).set_uid_mappings(None).set_gid_mappings(None);
        }
        Ok(Some(staged))
    }

    fn open(bundle: &Bundle) -> io::Result<Self> {
        let path = PathBuf::from(format!("/run/sinter-runc-mounts-{:x}", RandomState::new().hash_one(())));
        DirBuilder::new().mode(0o700).create(&path)?;
        let staged = Self(path);
        let options = std::ffi::CString::new(format!("mode=700,uid={}", bundle.user_on_node(0)))?;
        mount::mount("sinter", &staged.0, "tmpfs", mount::MountFlags::empty(), &*options)?;
        // What is mounted in it from now on reaches no other namespace.
        mount::mount_change(&staged.0, MountPropagationFlags::PRIVATE)?;
        Ok(staged)
    }
}

fn attach(tree: &OwnedFd, place: &Path) -> io::Result<()> {
    let is_folder = FileType::from_raw_mode(rustix::fs::fstat(tree)?.st_mode) == FileType::Directory;
    if is_folder { fs::create_dir(place) } else { fs::write(place, "") }?;
    Ok(mount::move_mount(tree, "", CWD, place, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = mount::unmount(&self.0, UnmountFlags::DETACH);
        let _ = fs::remove_dir(&self.0);
    }
}
