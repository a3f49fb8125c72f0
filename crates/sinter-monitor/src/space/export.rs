//! Forking a guest into another monitor, and giving it the home space there.

use serde::{Deserialize, Serialize};
use sinter_machine::{HostFd, reboot};

use super::growth::Flagged;
use super::{Residence, home};
use crate::abi::errno::ENOMEM;
use crate::abi::{Pid, Result};
use crate::identity;
use crate::memory::{Memory, Record};

/// A guest's memory, apart from the pages.
#[derive(Serialize, Deserialize)]
pub struct Exported {
    record: Record,
    flagged: Flagged,
}

impl Residence {
    /// Starts a monitor that has a copy of the guest's pages, and `socket` as its pod socket. Returns its pid. The guest's
    /// other threads must have stopped.
    pub fn export(&self, socket: &HostFd) -> Result<(Pid, Exported)> {
        let _pinned = self.pin.lock();
        let flagged = Flagged::find(&self.space(), &self.memory)?;
        flagged.keep_on_fork(&self.memory);
        let forked = self.memory.export(|| identity::assume_pod().and_then(|()| reboot::fork(socket)));
        flagged.wipe_on_fork(&self.memory);
        forked.map(|(pid, record)| (pid, Exported { record, flagged }))
    }

    /// Takes up the guest for which this monitor was forked. The caller must be in the home space.
    pub fn import(Exported { record, flagged }: Exported) -> Result<Self> {
        let stay = home().enter().ok_or(ENOMEM)?;
        let memory = Memory::import(&home().layout, record)?;
        memory.key().adopt();
        flagged.wipe_on_fork(&memory);
        flagged.lock_again(&memory);
        Ok(Self::new(stay, memory, None))
    }
}
