//! What commands and the supervisor of `sinter up` say to each other: a line of JSON for each message.
//!
//! A command may meet a pod that another version of Sinter started. So messages only ever gain variants, and fields that
//! have a default.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::text::{shell_status, signal_name};

/// To the supervisor.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", tag = "request")]
pub enum Request {
    /// Asks for [`Reply::Description`].
    Describe {
        with_programs: bool,
    },
    /// Asks for the [`Reply::Output`] that is kept of these programs or of all, and then [`Reply::Done`]. With `follow`,
    /// later output comes after that.
    Logs {
        programs: Vec<String>,
        follow: bool,
    },
    /// This and the rest ask for [`Reply::Done`].
    Start {
        programs: Vec<String>,
    },
    Stop {
        programs: Vec<String>,
    },
    Restart {
        programs: Vec<String>,
    },
    Reload,
}

/// From the supervisor.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", tag = "reply")]
pub enum Reply {
    Description(Description),
    /// Lines of a program, or Sinter's own messages, as text. After a gap, some before them have been dropped.
    Output {
        program: Option<String>,
        lines: Vec<String>,
        is_after_gap: bool,
    },
    /// With lines for the user.
    Done {
        notes: Vec<String>,
    },
    Failed {
        status: u8,
        message: String,
    },
}

impl From<Error> for Reply {
    fn from(Error { status, message }: Error) -> Self {
        Self::Failed { status, message }
    }
}

/// A pod, as its supervisor knows it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Description {
    pub name: String,
    pub plain: bool,
    pub uptime_ns: u64,
    /// In start order, if they were asked for.
    pub programs: Vec<ProgramStatus>,
}

/// One program of a pod file. The fields' names are those of the commands' JSON.
#[derive(Debug, Serialize, Deserialize)]
pub struct ProgramStatus {
    pub name: String,
    pub state: State,
    pub pid: Option<i32>,
    /// Whether the pod file has it run on plain Linux.
    #[serde(default)]
    pub native: bool,
    /// How often it has been started again, for any reason.
    pub restarts: u64,
    pub last_exit: Option<Exit>,
    #[serde(flatten)]
    pub usage: Usage,
}

/// The totals of a program's processes.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub processes: u64,
    pub memory_bytes: u64,
    /// In a pod, these three include the processes that have ended, and so earlier runs.
    pub cpu_ns: u64,
    pub wait_ns: u64,
    pub syscalls: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Waiting,
    Starting,
    Running,
    Restarting,
    Stopping,
    Stopped,
    Exited,
    Failed,
}

impl State {
    pub const ALL: [Self; 8] = {
        use State::*;
        [Waiting, Starting, Running, Restarting, Stopping, Stopped, Exited, Failed]
    };
}

/// How a program ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell gives it.
    pub status: u8,
    pub signal: Option<String>,
    pub out_of_memory: bool,
}

impl Exit {
    pub fn new(wait_status: i32, out_of_memory: bool) -> Self {
        let signal = libc::WIFSIGNALED(wait_status).then(|| signal_name(libc::WTERMSIG(wait_status)));
        Self { status: shell_status(wait_status), signal, out_of_memory }
    }
}

/// A message, with its line end.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = serde_json::to_vec(message).expect("a message has no map, and so no key that JSON refuses");
    bytes.push(b'\n');
    bytes
}
