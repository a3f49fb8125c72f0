//! `select`, in terms of `poll`.

use alloc::vec::Vec;

use sinter_machine::heap;

use super::Patience;
use super::scan::{self, Entry};
use crate::abi::errno::EINVAL;
use crate::abi::{Address, Events, Fd, Result};
use crate::file::Descriptors;
use crate::identity::Caller;

/// What each of the three sets asks for.
const ASKS: [Events; 3] = [Events::READABLE.union(Events::RDBAND), Events::WRITABLE.union(Events::WRBAND), Events::PRI];
/// What else puts a descriptor in each.
const ALSO: [Events; 3] = [Events::ALWAYS, Events::ERR, Events::empty()];

fn sets_asked(wanted: Events) -> impl Iterator<Item = usize> {
    (0..ASKS.len()).filter(move |&set| wanted.intersects(ASKS[set]))
}

/// One entry for each descriptor below `limit` that is in any set.
fn entries_of(sets: [&[u64]; 3], limit: usize) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for word in 0..sets[0].len() {
        let mut bits = sets.iter().fold(0, |bits, set| bits | set[word]);
        while bits != 0 {
            let bit = bits.trailing_zeros() as usize;
            bits &= bits - 1;
            let asked = sets.iter().zip(ASKS).filter(|(set, _)| set[word] >> bit & 1 != 0);
            let wanted = asked.map(|(_, events)| events).collect::<Events>().bits() as u16;
            if word * 64 + bit < limit {
                heap::reserve(&mut entries, 1)?;
                entries.push(Entry { fd: (word * 64 + bit) as i32, wanted, found: 0 });
            }
        }
    }
    Ok(entries)
}

/// `select`, on the sets for reading, writing and exceptions in the caller's memory.
pub fn select(
    caller: &Caller,
    files: &Descriptors,
    limit: i32,
    sets: [Address; 3],
    patience: Patience,
) -> Result<usize> {
    let limit = usize::try_from(limit).map_err(|_| EINVAL)?.min(files.capacity());
    let words = limit.div_ceil(64);
    let mut bits = heap::filled(0u64, 3 * words)?;
    let range = |set: usize| set * words..(set + 1) * words;
    let given = || sets.into_iter().enumerate().filter(|(_, address)| address.0 != 0);
    given().try_for_each(|(set, address)| address.read_into(&mut bits[range(set)]))?;
    let mut entries = entries_of([0, 1, 2].map(|set| &bits[range(set)]), limit)?;
    entries.iter().try_for_each(|entry| files.closes_on_exec(Fd(entry.fd)).map(drop))?;

    let counts = |wanted| sets_asked(wanted).map(|set| ASKS[set] | ALSO[set]).collect();
    scan::wait(caller, files, &mut entries, patience, counts)?;

    bits.fill(0);
    let mut ready = 0;
    for entry in entries.iter().filter(|entry| entry.found != 0) {
        let [wanted, found] = [entry.wanted, entry.found].map(|bits| Events::from_bits_truncate(bits.into()));
        for set in sets_asked(wanted).filter(|&set| found.intersects(ASKS[set] | ALSO[set] | Events::NVAL)) {
            bits[set * words + entry.fd as usize / 64] |= 1 << (entry.fd % 64);
            ready += 1;
        }
    }
    given().try_for_each(|(set, address)| address.write(&bits[range(set)]))?;
    Ok(ready)
}
