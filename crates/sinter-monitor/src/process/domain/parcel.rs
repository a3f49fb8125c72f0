//! The messages of a move, in the order in which they are sent. Each says which descriptors travel beside it.
//!
//! The new monitor believes them, since the old one has had all of the process in its hands. Large parts are boxed, since
//! each level of decoding copies its value on a small stack.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;
use core::num::NonZeroU32;

use serde::{Deserialize, Serialize};
use sinter_control::spawn::{Class, Ids, LIMITS};

use super::freeze::Frozen;
use super::transfer;
use crate::fs::locks::HeldLocks;
use crate::identity::Credentials;
use crate::loader::Image;
use crate::process::timers::ExportedTimers;
use crate::process::{Change, Usage};
use crate::signal::{self, Signal};
use crate::space;

/// What the new monitor is to be. Beside it: the root directory, and `/proc` if it is to have one.
#[derive(Serialize, Deserialize)]
pub(super) struct Confinement {
    pub(super) credentials: Credentials,
    pub(super) changes_root: bool,
    /// Whether no process can leave it for plain Linux, and whether the stand-in has yet to be told.
    pub(super) is_sealed: bool,
    pub(super) seals_standin: bool,
    pub(super) is_dumpable: bool,
    pub(super) is_private: bool,
    pub(super) may_be_traced: bool,
}

/// What cannot change while the process is frozen. Beside it: the root directory, the working directory, the program's
/// file if it has one, its quota's if that is shared, one for each of `locks`, and those of `files`.
#[derive(Serialize, Deserialize)]
pub(super) struct Body {
    pub(super) memory: Box<space::Exported>,
    pub(super) threads: Vec<Frozen>,
    pub(super) files: transfer::Description,
    pub(super) locks: Vec<HeldLocks>,
    pub(super) umask: u32,
    pub(super) image: Box<Image>,
    pub(super) has_program_file: bool,
    /// Its quota, in hundredths of one CPU.
    pub(super) cpu_percent: Option<NonZeroU32>,
    pub(super) is_quota_shared: bool,
}

/// The new monitor's answer to a [`Body`]: an errno if it could not take it up.
pub(super) type Verdict = Result<(), i32>;

/// What others can change until the last moment. Beside it: the stand-in's socket, the relation to the parent if there is
/// one, and that to each child.
#[derive(Serialize, Deserialize)]
pub(super) struct Rest {
    pub(super) ids: Ids,
    pub(super) is_root: bool,
    pub(super) has_parent: bool,
    /// The nearest subreaper among its ancestors, or 0.
    pub(super) reaper: i32,
    pub(super) children: Vec<Child>,
    pub(super) signals: signal::Exported,
    pub(super) timers: Box<ExportedTimers>,
    pub(super) settings: Box<Settings>,
    /// Its adjustments to System V semaphores: the set, the semaphore, and what to add at its end.
    pub(super) adjustments: Vec<(i32, i16, i16)>,
}

/// A child that stays where it is.
#[derive(Serialize, Deserialize)]
pub(super) struct Child {
    pub(super) ids: Ids,
    pub(super) user: u32,
    pub(super) exit_signal: Option<Signal>,
    /// What its parent has yet to wait for.
    pub(super) change: Option<Change>,
    pub(super) usage: [Usage; 2],
    pub(super) has_called_exec: bool,
}

/// The plain values of a process and of its lineage.
#[derive(Serialize, Deserialize)]
pub(super) struct Settings {
    pub(super) label: Option<String>,
    pub(super) class: Class,
    pub(super) fuse: bool,
    pub(super) limits: [(u64, u64); LIMITS],
    pub(super) started_at: u64,
    pub(super) name: [u8; 16],
    pub(super) usage: [Usage; 2],
    pub(super) scatters: bool,
    pub(super) dumpable: bool,
    pub(super) wants_privacy: bool,
    pub(super) is_subreaper: bool,
    pub(super) has_called_exec: bool,
    pub(super) parent_death_signal: i32,
    pub(super) core_filter: Option<u32>,
    pub(super) oom: [i32; 3],
    /// The id and the size of each context for libaio.
    pub(super) aio: Vec<(usize, u32)>,
}
