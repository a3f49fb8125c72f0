//! Taking a ring to another domain. Its queues are a file, so all that travels is what has been registered.

use serde::{Deserialize, Serialize};
use sinter_machine::HostFd;

use super::Ring;
use super::engine::State;
use super::queues::{Cursors, Queues, Shape};
use super::resources::{Registered, Resources};
use crate::abi::Result;
use crate::abi::errno::{EBUSY, EINVAL};
use crate::file::{Description, OpenFile, Packed};
use crate::wait::{Mutex, WaitQueue};

#[derive(Serialize, Deserialize)]
struct Parcel {
    flags: u32,
    shape: Shape,
    cursors: Cursors,
    registered: Registered,
}

pub(super) fn pack(ring: &Ring) -> Result<Packed> {
    let state = ring.state.lock();
    if !state.is_idle() {
        return Err(EBUSY.because("an io_uring has requests that have not ended"));
    }
    let (registered, files) = state.resources.pack();
    let parcel = Parcel { flags: ring.flags, shape: ring.queues.shape, cursors: state.cursors.clone(), registered };
    Ok(Packed { bytes: postcard::to_allocvec(&parcel).map_err(|_| EINVAL)?, files })
}

/// The ring that another domain has packed, with its `queues` and its status flags.
pub fn unpack(Packed { bytes, files }: Packed, queues: HostFd, status_flags: u32) -> Result<OpenFile> {
    let Parcel { flags, shape, cursors, registered } = postcard::from_bytes(&bytes).map_err(|_| EINVAL)?;
    let state = Mutex::new(State::resumed(cursors, Resources::unpack(registered, files)));
    let ring = Ring { flags, queues: Queues::in_file(queues, shape)?, state, completions: WaitQueue::new() };
    Ok(Description::open(ring, status_flags))
}
