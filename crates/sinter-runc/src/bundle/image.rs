//! Looks at a container's root from outside, before anything runs there.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use libcontainer::oci_spec::runtime::Process;
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use walkdir::WalkDir;

use crate::workload::search_path;

const CAPABILITIES: &str = "security.capability";

/// The file that a process starts with.
pub struct Program(File);

impl Program {
    /// `None` if it is not in `rootfs` itself.
    pub fn find(rootfs: &Path, process: &Process) -> Option<Self> {
        let (root, name) = (File::open(rootfs).ok()?, process.args().as_ref()?.first()?);
        let folders = if name.contains('/') { "" } else { search_path(process).unwrap_or("/bin:/usr/bin") };
        std::env::split_paths(folders).find_map(|folder| {
            let (path, flags) = (process.cwd().join(folder).join(name), OFlags::PATH | OFlags::CLOEXEC);
            let found = rustix::fs::openat2(&root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT).ok()?;
            // An image may hold any device, and opening one can have effects.
            let is_file = FileType::from_raw_mode(rustix::fs::fstat(&found).ok()?.st_mode).is_file();
            let reopened = || File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&found))).ok();
            is_file.then(reopened).flatten().map(Self)
        })
    }

    /// Whether it is an ELF file, but not for x86-64.
    pub fn is_foreign(&self) -> bool {
        let mut head = [0; 20];
        let is_elf = self.0.read_exact_at(&mut head, 0).is_ok() && head.starts_with(b"\x7fELF");
        is_elf && (head[libc::EI_CLASS] != libc::ELFCLASS64 || head[18..] != libc::EM_X86_64.to_le_bytes())
    }

    /// Whether it has file capabilities.
    pub fn has_capabilities(&self) -> bool {
        rustix::fs::fgetxattr(&self.0, CAPABILITIES, &mut [0; 0]).is_ok()
    }
}

/// A program below `rootfs` that is set-id or has capabilities, by its path in the container.
pub fn privileged_program(rootfs: &Path) -> Option<PathBuf> {
    let grants = |entry: &walkdir::DirEntry| {
        let mode = entry.metadata().map_or(0, |status| status.mode());
        let has_capabilities = || rustix::fs::lgetxattr(entry.path(), CAPABILITIES, &mut [0; 0]).is_ok();
        mode & 0o111 != 0 && (mode & (libc::S_ISUID | libc::S_ISGID) != 0 || has_capabilities())
    };
    let found = WalkDir::new(rootfs).into_iter().flatten().filter(|entry| entry.file_type().is_file()).find(grants)?;
    Some(Path::new("/").join(found.path().strip_prefix(rootfs).ok()?))
}
