//! Telling whether an interface receives, by having the kernel probe a neighbour.
//!
//! A driver can accept an XDP program and its buffers and then receive nothing, for the host as for the pod.

use super::Kernel;
use super::query::Neighbour;
use crate::error::{Error, Step};
use crate::sys;
use alloc::vec::Vec;

const MOST_CANDIDATES: usize = 8;
const POLLS_A_SECOND: u32 = 200;

/// How long an interface may take to receive again. Many drivers reset the link when a program is attached.
const RECOVERY_SECONDS: u32 = 10;

impl Kernel {
    /// A neighbour that answers now, if the kernel knows any.
    pub fn responsive_neighbour(&mut self) -> Result<Option<Neighbour>, Error> {
        let known = self.interface.neighbours(&mut self.requests).step("list the interface's neighbours")?;
        let mut candidates: Vec<_> = known.into_iter().filter(Neighbour::is_learnt).collect();
        candidates.sort_by_key(|neighbour| !neighbour.is_certain());
        candidates.truncate(MOST_CANDIDATES);
        if candidates.is_empty() { Ok(None) } else { self.first_to_answer(&candidates) }
    }

    /// Whether a neighbour that answered before still does.
    pub fn still_answers(&mut self, neighbour: Neighbour) -> Result<bool, Error> {
        for _ in 0..RECOVERY_SECONDS {
            if self.first_to_answer(&[neighbour])?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Probes the neighbours, and waits up to a second for an answer.
    fn first_to_answer(&mut self, neighbours: &[Neighbour]) -> Result<Option<Neighbour>, Error> {
        for neighbour in neighbours {
            neighbour.probe(&mut self.requests).privileged_step("probe a neighbour")?;
        }
        for _ in 0..POLLS_A_SECOND {
            sys::pause(sys::milliseconds((1000 / POLLS_A_SECOND).into()));
            for neighbour in neighbours {
                let entry = self.interface.neighbour(&mut self.requests, neighbour.address);
                if entry.step("look up a neighbour")?.is_some_and(|entry| entry.is_certain()) {
                    return Ok(Some(*neighbour));
                }
            }
        }
        Ok(None)
    }
}
