//! Failures, each with one line for the user and an exit status.

use std::{fmt, io};

/// The result of a step of the supervisor.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a command cannot go on.
#[derive(Debug, PartialEq, Eq)]
pub struct Error {
    /// The status with which to exit.
    pub status: u8,
    /// What to print after `sinter: `.
    pub message: String,
}

impl Error {
    /// The status that says that Sinter itself failed.
    pub const OWN_FAILURE: u8 = 125;

    /// A failure of Sinter itself, or of what it was told.
    pub fn new(message: impl Into<String>) -> Self {
        Self { status: Self::OWN_FAILURE, message: message.into() }
    }

    /// A pod that has hung up.
    pub(crate) fn pod_ended() -> Self {
        Self::new("the pod has ended")
    }

    /// A pod that has not answered in time.
    pub(crate) fn no_answer() -> Self {
        Self::new("the pod does not answer; it may be stopped")
    }

    /// A program that cannot be executed, with the status that a shell would give. An empty `cause` is the errno's.
    pub fn cannot_execute(name: &[u8], errno: i32, cause: &str) -> Self {
        let cause = if cause.is_empty() { describe(&io::Error::from_raw_os_error(errno)) } else { cause.to_owned() };
        let status = if errno == libc::ENOENT { 127 } else { 126 };
        Self { status, message: format!("{}: {cause}", crate::text::printable(name)) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Names the step that failed.
pub trait Context<T> {
    /// Turns an error into `STEP: CAUSE`.
    fn context(self, step: impl fmt::Display) -> Result<T>;
}

impl<T, E: fmt::Display> Context<T> for Result<T, E> {
    fn context(self, step: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::new(format!("{step}: {}", describe(&cause))))
    }
}

/// The error's text, without the number that `io::Error` appends.
pub fn describe(cause: &impl fmt::Display) -> String {
    let mut text = cause.to_string();
    text.truncate(text.rfind(" (os error ").unwrap_or(text.len()));
    text
}
