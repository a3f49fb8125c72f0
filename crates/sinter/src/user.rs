//! Users and groups, from the system's databases.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use rustix::process::{Gid, Uid};

/// Whom a program runs as.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// The name and the home folder, unless the user is only a number.
    pub account: Option<(OsString, OsString)>,
}

impl User {
    /// Looks up `USER` or `USER:GROUP`, where each is a name or a number. The error is the name that is unknown.
    pub fn find(text: &str) -> Result<Self, String> {
        let (name, group) = text.split_once(':').map_or((text, None), |(name, group)| (name, Some(group)));
        let bare = || number(name).map(|uid| Self { uid, gid: uid, groups: Vec::new(), account: None });
        let mut user = account(name).or_else(bare).ok_or_else(|| format!("user `{name}`"))?;
        if let Some(group) = group {
            user.gid = group_id(group).ok_or_else(|| format!("group `{group}`"))?;
        }
        if let Some((name, _)) = &user.account {
            user.groups = memberships(name, user.gid);
        }
        Ok(user)
    }

    /// Whether this process may become the user.
    pub fn is_within_reach(&self) -> bool {
        rustix::process::geteuid().is_root() || self.is_current()
    }

    /// Whether this process is the user already.
    pub fn is_current(&self) -> bool {
        (self.uid, self.gid) == (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw())
    }

    /// Makes this process, which has one thread, the user for good.
    pub fn assume(&self) -> rustix::io::Result<()> {
        if self.is_current() {
            return Ok(());
        }
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        rustix::thread::set_thread_groups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        rustix::thread::set_thread_res_gid(gid, gid, gid)?;
        rustix::thread::set_thread_res_uid(uid, uid, uid)
    }
}

/// An id. The largest means "unchanged" to Linux.
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

fn account(name: &str) -> Option<User> {
    let text = CString::new(name).ok()?;
    // SAFETY: the argument is a C string. The entry and its strings are valid until the next look-up, and are copied
    // before that, since only one thread looks users up.
    unsafe {
        let entry = number(name).map_or_else(|| libc::getpwnam(text.as_ptr()), |uid| libc::getpwuid(uid)).as_ref()?;
        let copy = |text| OsStr::from_bytes(CStr::from_ptr(text).to_bytes()).to_owned();
        let account = Some((copy(entry.pw_name), copy(entry.pw_dir)));
        Some(User { uid: entry.pw_uid, gid: entry.pw_gid, groups: Vec::new(), account })
    }
}

fn group_id(name: &str) -> Option<u32> {
    let text = CString::new(name).ok()?;
    // SAFETY: the argument is a C string, and the entry is read before the next look-up.
    number(name).or_else(|| unsafe { libc::getgrnam(text.as_ptr()).as_ref() }.map(|entry| entry.gr_gid))
}

fn memberships(name: &OsStr, gid: u32) -> Vec<u32> {
    const NGROUPS_MAX: i32 = 65536;
    let name = CString::new(name.as_bytes()).unwrap_or_default();
    let (mut groups, mut count) = (vec![0; NGROUPS_MAX as usize], NGROUPS_MAX);
    // SAFETY: the name is a C string, and `groups` has room for `count` ids.
    unsafe { libc::getgrouplist(name.as_ptr(), gid, groups.as_mut_ptr(), &raw mut count) };
    groups.into_iter().take(count as usize).collect()
}
