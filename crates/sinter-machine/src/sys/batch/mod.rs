//! Many host calls for one kernel entry, by io_uring.
//!
//! A batch is synchronous: it has ended when [`run`] returns. So a request borrows its descriptor and its buffer, none
//! can outlive a close or a space, and each runs with the calling worker's root and credentials. Buffers are the
//! monitor's own, never a guest's.

mod request;
mod restrictions;
mod ring;

use alloc::vec::Vec;

pub use request::{Done, Request};
pub(crate) use restrictions::restrict_future_rings;
pub use ring::{ENTRIES, Ring};

use crate::Result;

/// What came of a batch.
pub struct Outcome {
    /// One for each request, in order.
    pub results: Vec<Result<Done>>,
    /// How often the kernel was entered.
    pub entries: usize,
}

/// Starts the requests in order, and waits for them all. Without a ring, each is an ordinary syscall.
pub fn run(mut ring: Option<&mut Ring>, requests: Vec<Request>) -> Outcome {
    let mut outcome = Outcome { results: Vec::with_capacity(requests.len()), entries: 0 };
    let mut requests = requests.into_iter();
    while let Some(present) = ring.as_deref_mut().filter(|_| requests.len() > 1) {
        let mut codes = [0; ENTRIES];
        let (taken, entries) = present.run(requests.as_mut_slice(), &mut codes);
        outcome.entries += entries;
        // SAFETY: the ring has run these very requests, and each is settled once.
        let settle = |(&code, request): (&i32, Request)| unsafe { request.settle(code) };
        outcome.results.extend(codes[..taken].iter().zip(requests.by_ref()).map(settle));
        if taken == 0 {
            ring = None;
        }
    }
    outcome.entries += requests.len();
    outcome.results.extend(requests.map(Request::perform));
    outcome
}
