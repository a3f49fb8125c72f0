//! Why a call failed. The worker keeps the reason, so that an errno still fits in a register.

use crate::{Errno, worker};

impl Errno {
    /// Notes why the call fails, for traces and error messages, and returns the errno unchanged.
    #[cold]
    pub fn because(self, reason: &'static str) -> Self {
        if cfg!(freestanding) {
            *worker::current().reason.lock() = Some((self, reason));
        }
        self
    }

    /// Takes the reason that this worker last noted, if it was for this errno.
    pub fn take_reason(self) -> Option<&'static str> {
        let (errno, reason) = worker::current().reason.lock().take()?;
        (errno == self).then_some(reason)
    }
}
