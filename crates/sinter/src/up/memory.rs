//! A program's `memory` limit: a cgroup below the supervisor's own. See cgroups(7).

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::process::getpid;

use super::processes::Tree;
use crate::{Context, Error, Result};

const FIX: &str = "run it as root or with a delegated cgroup, which `systemd-run --user --scope -p Delegate=yes \
                   sinter up` gives, and `Delegate=yes` in a unit";

/// After an alarm, a kill is looked for this often, and for this long.
const LOOK_PERIOD: Duration = Duration::from_millis(10);
const KILL_TIME: Duration = Duration::from_secs(30);

/// The cgroup of one program. It is readable when the program may have gone over its limit, and is removed when dropped.
pub struct Limit {
    folder: Folder,
    /// `cgroup.procs`.
    members: File,
    alarm: OwnedFd,
    /// When an alarm came for which no kill has been seen yet.
    alarm_at: Option<Instant>,
    /// The file that counts the OOM killer's kills, and its last count.
    events: File,
    kills: u64,
}

struct Folder(PathBuf);

impl Drop for Folder {
    fn drop(&mut self) {
        // One that a daemon still lives in stays.
        let _ = fs::remove_dir(&self.0);
    }
}

/// The cgroup in which the supervisor was started.
struct Parent {
    folder: PathBuf,
    is_version_2: bool,
}

impl Limit {
    pub fn new(bytes: u64) -> Result<Self> {
        Self::make(bytes).map_err(|cause| Error::new(format!("`memory` needs a cgroup: {cause}; {FIX}")))
    }

    fn make(bytes: u64) -> Result<Self> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let parent = Parent::get()?;
        let folder = loop {
            let number = MADE.fetch_add(1, Ordering::Relaxed);
            let path = parent.folder.join(format!("sinter-{}-{number}", getpid().as_raw_pid()));
            match fs::create_dir(&path) {
                // It is that of a pod that was killed, or of one in another pid namespace.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => break made.context(format_args!("cannot make {}", path.display())).map(|()| Folder(path))?,
            }
        };
        let step = format!("cannot set {} up", folder.0.display());
        Self::set_up(folder, parent.is_version_2, bytes).context(step)
    }

    fn set_up(folder: Folder, is_version_2: bool, bytes: u64) -> io::Result<Self> {
        let file = |name| folder.0.join(name);
        let (memory, swap, swap_bytes) = if is_version_2 {
            ("memory.max", "memory.swap.max", 0)
        } else {
            ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes)
        };
        fs::write(file(memory), bytes.to_string())?;
        // Without these the program would be swapped out and never killed. Which of them exist depends on the kernel.
        for (name, value) in [(swap, swap_bytes), ("memory.swappiness", 0)] {
            if file(name).exists() {
                fs::write(file(name), value.to_string())?;
            }
        }
        let events = File::open(file(if is_version_2 { "memory.events" } else { "memory.oom_control" }))?;
        let alarm = if is_version_2 {
            let alarm = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            epoll::add(&alarm, &events, epoll::EventData::new_u64(0), epoll::EventFlags::PRI)?;
            alarm
        } else {
            let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            fs::write(file("cgroup.event_control"), format!("{} {}", alarm.as_raw_fd(), events.as_raw_fd()))?;
            alarm
        };
        let members = File::options().write(true).open(file("cgroup.procs"))?;
        Ok(Self { folder, members, alarm, alarm_at: None, events, kills: 0 })
    }

    /// The file to which a process writes `0` to join.
    pub fn door(&self) -> BorrowedFd<'_> {
        self.members.as_fd()
    }

    pub fn members(&self) -> Vec<i32> {
        members(&self.folder.0)
    }

    /// When to call [`Self::was_exceeded`] though there has been no new alarm.
    pub fn deadline(&self) -> Option<Instant> {
        self.alarm_at.map(|_| Instant::now() + LOOK_PERIOD)
    }

    /// Whether the OOM killer has taken a member since the last call.
    pub fn was_exceeded(&mut self) -> bool {
        let mut buffer = [0; 512];
        // The alarm of version 1 comes before the kill, and also when a cgroup above is full. Version 2's cannot be read.
        if rustix::io::read(&self.alarm, &mut buffer).is_ok() {
            self.alarm_at = Some(Instant::now());
        }
        let length = self.events.read_at(&mut buffer, 0).unwrap_or(0);
        let text = String::from_utf8_lossy(&buffer[..length]);
        let kills = text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(self.kills);
        let has_killed = kills > std::mem::replace(&mut self.kills, kills);
        self.alarm_at.take_if(|time| has_killed || time.elapsed() > KILL_TIME);
        has_killed
    }
}

impl AsFd for Limit {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }
}

impl Parent {
    /// It is found once, since the supervisor may have to leave it.
    fn get() -> Result<&'static Self> {
        static PARENT: OnceLock<Parent> = OnceLock::new();
        let parent = match PARENT.get() {
            Some(parent) => parent,
            None => {
                let read = |path| fs::read_to_string(path).context(format_args!("cannot read {path}"));
                let found = Self::find(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?);
                let found =
                    found.ok_or_else(|| Error::new("no cgroup file system with a memory controller is mounted"))?;
                PARENT.get_or_init(|| found)
            }
        };
        if parent.is_version_2 {
            let step = format_args!("cannot enable the memory controller in {}", parent.folder.display());
            parent.enable_controller().context(step)?;
        }
        Ok(parent)
    }

    fn find(cgroups: &str, mounts: &str) -> Option<Self> {
        let has = |list: &str, word| list.split(',').any(|it| it == word);
        let path_for = |controller| {
            let mut lines = cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            lines.find(|(controllers, _)| has(controllers, controller)).map(|(_, path)| Path::new(path))
        };
        let (own, is_version_2) = path_for("memory").map(|own| (own, false)).or_else(|| Some((path_for("")?, true)))?;
        mounts.lines().rev().find_map(|line| {
            let [_, _, _, root, point, .., kind, _, options] = line.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let fits = if is_version_2 { kind == "cgroup2" } else { kind == "cgroup" && has(options, "memory") };
            let below = own.strip_prefix(root).ok().filter(|_| fits)?;
            Some(Self { folder: Path::new(point).join(below), is_version_2 })
        })
    }

    /// Only a cgroup with no process of its own can do that, so the pod's move to a leaf.
    fn enable_controller(&self) -> io::Result<()> {
        if !fs::read_to_string(self.folder.join("cgroup.controllers"))?.split_whitespace().any(|it| it == "memory") {
            return Err(io::Error::other("its parent does not offer that"));
        }
        let enable = || fs::write(self.folder.join("cgroup.subtree_control"), "+memory");
        match enable() {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            other => return other,
        }
        let members = members(&self.folder);
        let descendants = Tree::read().pids_below(&[getpid().as_raw_pid()]);
        // That takes in the supervisor, a parent that waits under `-d`, and a `sinter reload`.
        let runs_sinter = |pid| fs::read_link(format!("/proc/{pid}/exe")).ok() == std::env::current_exe().ok();
        if !members.iter().all(|&pid| runs_sinter(pid) || descendants.contains(&pid)) {
            return Err(io::Error::other("it holds other processes"));
        }
        let leaf = self.folder.join("sinter");
        fs::create_dir_all(&leaf)?;
        // One that has ended meanwhile is out of the way, and any other failure shows below.
        members.iter().for_each(|pid| drop(fs::write(leaf.join("cgroup.procs"), pid.to_string())));
        enable()
    }
}

fn members(cgroup: &Path) -> Vec<i32> {
    let text = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    // A process of another pid namespace is listed as 0.
    text.lines().filter_map(|line| line.parse().ok()).filter(|pid| *pid > 0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_controller_is_found_in_either_version() {
        let mounts = "1 0 0:1 /box /sys/fs/cgroup/memory rw shared:1 - cgroup cgroup rw,memory\n\
                      2 0 0:2 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
        let find = |cgroups| Parent::find(cgroups, mounts).map(|parent| (parent.folder, parent.is_version_2));
        assert_eq!(find("4:memory:/box/a\n0::/b\n"), Some(("/sys/fs/cgroup/memory/a".into(), false)));
        assert_eq!(find("0::/b\n"), Some(("/sys/fs/cgroup/unified/b".into(), true)));
        assert_eq!(find("4:memory:/elsewhere\n"), None);
    }
}
