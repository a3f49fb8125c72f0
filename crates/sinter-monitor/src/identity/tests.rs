//! Changes of credentials, held to credentials(7), capabilities(7) and the pages of the calls.

use alloc::vec;

use linux_raw_sys::general::{CAP_CHOWN, CAP_KILL, CAP_NET_RAW, CAP_SETGID, CAP_SETPCAP, CAP_SETUID};
use sinter_control::spawn::{self, Capabilities};

use super::Side::{Group, User};
use super::{Credentials, FileCapabilities, Grant, Namespaces};
use crate::abi::Result;
use crate::abi::errno::{EINVAL, EPERM};

const KEEP: u32 = u32::MAX;
const CHOWN: u64 = 1 << CAP_CHOWN;
const KILL: u64 = 1 << CAP_KILL;
const RAW: u64 = 1 << CAP_NET_RAW;
const ALL: u64 = CHOWN | KILL | RAW | 1 << CAP_SETGID | 1 << CAP_SETPCAP | 1 << CAP_SETUID;
const SECBIT_NOROOT: usize = 1 << 0;
const SECBIT_NO_SETUID_FIXUP: usize = 1 << 2;
const SECBIT_KEEP_CAPS_LOCKED: usize = 1 << 5;
const SECBIT_NO_CAP_AMBIENT_RAISE: usize = 1 << 6;

fn with(ids: [u32; 3], held: u64) -> Credentials {
    let capabilities = Capabilities { effective: held, permitted: held, bounding: Some(ALL), ..Default::default() };
    Credentials::new(
        spawn::Credentials { uids: ids, gids: ids, groups: vec![], capabilities },
        Namespaces::default(),
        true,
    )
}

fn root() -> Credentials {
    with([0; 3], ALL)
}

/// An ordinary user with `CAP_NET_RAW` in every set, the ambient one too.
fn with_ambient() -> Credentials {
    with([1; 3], RAW).with_capabilities([RAW; 3]).unwrap().with_ambient(CAP_NET_RAW as usize).unwrap()
}

/// The effective, permitted and ambient sets.
fn sets(Credentials { capabilities, .. }: &Credentials) -> [u64; 3] {
    [capabilities.effective, capabilities.permitted, capabilities.ambient]
}

fn users(changed: Result<Credentials>) -> Result<[u32; 3]> {
    changed.map(|new| new.user.all())
}

/// A file with the second revision of `security.capability`.
fn file_with(permitted: u64, inheritable: u64, is_effective: bool) -> Grant {
    let words = [2 << 24 | u32::from(is_effective), permitted as u32, inheritable as u32, 0, 0];
    Grant {
        capabilities: FileCapabilities::parse(words.map(u32::to_le_bytes).as_flattened()).unwrap(),
        ..Grant::default()
    }
}

#[test]
fn setuid_sets_all_ids_with_privilege_and_only_the_effective_one_without() {
    assert_eq!(users(root().with_id(User, 7)), Ok([7; 3]));
    let user = with([1, 2, 3], 0);
    assert_eq!([1, 3, 4].map(|id| users(user.with_id(User, id))), [Ok([1, 1, 3]), Ok([1, 3, 3]), Err(EPERM)]);
    assert_eq!(users(root().with_id(User, KEEP)), Err(EINVAL));
}

#[test]
fn setreuid_saves_the_effective_id_unless_that_only_returns_to_the_real_one() {
    let user = with([1, 2, 3], 0);
    assert_eq!(users(user.with_two_ids(User, KEEP, 1)), Ok([1, 1, 3]));
    assert_eq!(users(user.with_two_ids(User, KEEP, 2)), Ok([1, 2, 2]));
    assert_eq!(users(user.with_two_ids(User, 2, 1)), Ok([2, 1, 1]));
    assert_eq!(users(user.with_two_ids(User, 3, KEEP)), Err(EPERM), "the saved id cannot become the real one");
}

#[test]
fn setresuid_without_privilege_only_shuffles_ids() {
    let user = with([1, 2, 3], 0);
    assert_eq!(users(user.with_three_ids(User, [3, KEEP, 1])), Ok([3, 2, 1]));
    assert_eq!(users(user.with_three_ids(User, [1, 2, 0])), Err(EPERM));
    assert_eq!(user.with_three_ids(User, [KEEP, 3, KEEP]).unwrap().user.filesystem, 3);
}

#[test]
fn groups_need_their_own_capability_and_leave_capabilities_alone() {
    let only_users = with([1; 3], 1 << CAP_SETUID);
    assert_eq!(only_users.with_id(Group, 2), Err(EPERM));
    assert_eq!(only_users.with_groups(vec![]), Err(EPERM));
    let new = root().with_id(Group, 2).unwrap();
    assert_eq!((new.group.all(), new.user.all(), sets(&new)), ([2; 3], [0; 3], [ALL, ALL, 0]));
}

#[test]
fn capabilities_follow_the_user() {
    let for_now = root().with_three_ids(User, [KEEP, 1, KEEP]).unwrap();
    assert_eq!(sets(&for_now), [0, ALL, 0]);
    assert_eq!(sets(&for_now.with_id(User, 0).unwrap()), [ALL, ALL, 0]);
    let for_good = root().with_id(User, 1).unwrap();
    assert_eq!(sets(&for_good), [0; 3]);
    assert_eq!(for_good.with_id(User, 0), Err(EPERM));
}

#[test]
fn secure_bits_keep_capabilities_across_setuid() {
    let keeping = root().with_capabilities([ALL; 3]).unwrap().with_ambient(CAP_KILL as usize).unwrap();
    assert_eq!(sets(&keeping.keeping_capabilities(true).unwrap().with_id(User, 1).unwrap()), [0, ALL, 0]);
    assert_eq!(
        sets(&root().with_secure_bits(SECBIT_NO_SETUID_FIXUP).unwrap().with_id(User, 1).unwrap()),
        [ALL, ALL, 0]
    );
}

#[test]
fn a_locked_secure_bit_never_changes() {
    let locked = root().with_secure_bits(SECBIT_KEEP_CAPS_LOCKED).unwrap();
    assert_eq!(locked.keeping_capabilities(true), Err(EPERM));
    assert_eq!(locked.with_secure_bits(0), Err(EPERM));
    assert!(locked.with_secure_bits(SECBIT_KEEP_CAPS_LOCKED | SECBIT_NOROOT).is_ok());
    assert_eq!(with([1; 3], 0).with_secure_bits(SECBIT_NOROOT), Err(EPERM));
}

#[test]
fn setfsuid_moves_only_the_capabilities_for_files() {
    let other = root().with_filesystem_id(User, 1).unwrap();
    assert_eq!((other.user.all(), sets(&other)), ([0; 3], [ALL & !CHOWN, ALL, 0]));
    assert_eq!(sets(&other.with_filesystem_id(User, 0).unwrap()), [ALL, ALL, 0]);
}

#[test]
fn capset_gains_nothing() {
    let user = with([1; 3], RAW | KILL);
    assert_eq!(user.with_capabilities([0, RAW | CHOWN, 0]), Err(EPERM));
    assert_eq!(user.with_capabilities([KILL, RAW, 0]), Err(EPERM));
    assert_eq!(user.with_capabilities([0, RAW, CHOWN]), Err(EPERM));
    assert_eq!(sets(&user.with_capabilities([0, RAW, KILL]).unwrap()), [0, RAW, 0]);
    let bounded = root().without_bounding(CAP_KILL as usize).unwrap();
    assert_eq!(bounded.with_capabilities([ALL, ALL, KILL]), Err(EPERM));
    assert_eq!(user.without_bounding(CAP_KILL as usize), Err(EPERM));
    assert_eq!(user.is_bounded_to(63), Err(EINVAL));
}

#[test]
fn an_ambient_capability_is_always_permitted_and_inheritable() {
    assert_eq!(root().with_ambient(CAP_KILL as usize), Err(EPERM));
    assert_eq!(sets(&with_ambient().with_capabilities([RAW, RAW, 0]).unwrap()), [RAW, RAW, 0]);
    let barred = root().with_capabilities([ALL; 3]).unwrap().with_secure_bits(SECBIT_NO_CAP_AMBIENT_RAISE).unwrap();
    assert_eq!(barred.with_ambient(CAP_KILL as usize), Err(EPERM));
}

#[test]
fn access_checks_with_the_real_ids() {
    let checked = with([1, 0, 0], ALL).for_access().unwrap();
    assert_eq!((checked.user.filesystem, checked.group.filesystem, checked.capabilities.effective), (1, 1, 0));
    assert_eq!(root().for_access(), None);
}

#[test]
fn exec_gives_root_its_bounding_set_and_a_user_only_the_ambient_one() {
    let after = |old: Credentials| sets(&old.after_exec(Grant::default()).unwrap().0);
    let bounded = root().without_bounding(CAP_KILL as usize).unwrap().with_capabilities([0; 3]).unwrap();
    assert_eq!(after(bounded), [ALL & !KILL, ALL & !KILL, 0]);
    assert_eq!(after(root().with_secure_bits(SECBIT_NOROOT).unwrap()), [0; 3]);
    assert_eq!(after(with([1; 3], ALL)), [0; 3]);
    assert_eq!(after(with_ambient()), [RAW; 3]);
    assert!(!root().keeping_capabilities(true).unwrap().after_exec(Grant::default()).unwrap().0.keeps_capabilities());
}

#[test]
fn a_set_user_id_file_changes_the_effective_and_saved_ids_unless_new_privileges_are_barred() {
    let grant = Grant { user: Some(0), ..Grant::default() };
    let (new, is_secure) = with_ambient().after_exec(grant).unwrap();
    assert_eq!((new.user.all(), sets(&new), is_secure), ([1, 0, 0], [ALL, ALL, 0], true));
    let (new, is_secure) = with([1; 3], 0).without_new_privileges().after_exec(grant).unwrap();
    assert_eq!((new.user.all(), sets(&new), is_secure), ([1; 3], [0; 3], false));
}

#[test]
fn file_capabilities_follow_the_formula() {
    let after = |old: &Credentials, grant| old.after_exec(grant).map(|(new, is_secure)| (sets(&new), is_secure));
    assert_eq!(after(&with_ambient(), file_with(KILL, RAW | CHOWN, false)), Ok(([0, KILL | RAW, 0], true)));
    assert_eq!(after(&with_ambient(), file_with(KILL, 0, true)), Ok(([KILL, KILL, 0], true)));
    let set_user_id_too = Grant { user: Some(0), ..file_with(KILL, 0, true) };
    assert_eq!(after(&with([1; 3], 0), set_user_id_too), Ok(([KILL, KILL, 0], true)));
    let bounded = root().without_bounding(CAP_KILL as usize).unwrap().with_id(User, 1).unwrap();
    assert_eq!(after(&bounded, file_with(KILL, 0, true)), Err(EPERM), "a program that expects it must not run without");
    assert_eq!(FileCapabilities::parse(&[0; 20]).err(), Some(EINVAL));
}
