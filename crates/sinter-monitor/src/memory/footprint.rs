//! What is known of a guest's resident memory, and when it must be counted again.
//!
//! The host keeps totals only for a whole space. Counting one guest's share walks its page tables, so a count is kept
//! for as long as the space's totals show that it is still right.

use super::Memory;

/// Memory may be given back without a count, until it adds up to this much or to a 64th of the peak.
const GRAIN_KIB: usize = 1 << 10;
/// A release, or a rise of the space's peak, of this much and of a quarter of the peak is always worth a count.
const LARGE_KIB: usize = 8 << 10;
/// Other counts that only look for a peak may take one part in this many of the time,
const SAMPLING_SHARE: u64 = 200;
/// and this much at a stretch.
const SAMPLING_BURST_NS: u64 = 2_000_000;
/// After a long walk, not even a smaller rise of the space's peak brings another for this many times as long.
const REST_RATIO: u64 = 20;
/// A walk that takes longer than this is a stall that a server's clients notice.
const LONG_WALK_NS: u64 = 500_000;

/// What a guest or a space has in memory and in swap, in KiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resident {
    /// Its own pages.
    pub anonymous: usize,
    /// Pages of files.
    pub file: usize,
    /// Pages of shared mappings.
    pub shared: usize,
    /// Pages of hugetlbfs, which the total leaves out.
    pub huge: usize,
    /// Pages in swap.
    pub swapped: usize,
}

impl Resident {
    /// The resident set.
    pub fn total(&self) -> usize {
        self.anonymous + self.file + self.shared
    }
}

/// The host's totals for a guest's space at one moment.
#[derive(Clone, Copy)]
pub struct Totals {
    /// The space's host pid.
    pub pid: i32,
    /// Whether the guest had the space to itself.
    pub is_alone: bool,
    /// What the space held.
    pub resident: Resident,
    /// When.
    pub at: u64,
}

/// The result of one walk.
#[derive(Clone, Copy)]
pub struct Count {
    /// The guest's share.
    pub resident: Resident,
    /// The totals just before.
    pub totals: Totals,
    /// How long the walk took.
    pub took_ns: u64,
}

impl Count {
    /// The guest's share when the space has the totals `now`, if that is known without a walk.
    pub fn carried_to(&self, now: &Totals) -> Option<Resident> {
        let (old, new, age_ns) = (self.totals.resident, now.resident, now.at.saturating_sub(self.totals.at));
        let is_hurried = self.took_ns > LONG_WALK_NS && age_ns < 50 * self.took_ns;
        let tolerance = self.resident.total() / if is_hurried { 8 } else { 256 };
        let moved = old.file.abs_diff(new.file) + old.shared.abs_diff(new.shared);
        if self.totals.pid != now.pid || old.huge != new.huge {
            return None;
        }
        if self.totals.is_alone && now.is_alone {
            // The monitor's own pages are shared, so each change of the private ones is the guest's.
            let anonymous = (self.resident.anonymous + new.anonymous).saturating_sub(old.anonymous);
            let swapped = (self.resident.swapped + new.swapped).saturating_sub(old.swapped);
            return (moved <= tolerance).then_some(Resident { anonymous, swapped, ..self.resident });
        }
        // A neighbour's loss can hide the guest's gain, so steady totals are trusted only for a while.
        let is_steady = moved + old.anonymous.abs_diff(new.anonymous) <= tolerance;
        (is_steady && age_ns < 1000 * self.took_ns).then_some(self.resident)
    }
}

/// A guest's last count, and its peak.
#[derive(Clone, Default)]
pub struct Footprint {
    /// The last walk.
    pub last: Option<Count>,
    /// The highest resident set that has been found, in KiB.
    pub peak_kib: usize,
    /// What it has given back since it was last counted.
    released_kib: usize,
    /// Its space's peak when its own was last looked for.
    space_peak_kib: usize,
    /// When the time spent on looking for its peak is made up for.
    paid_at: u64,
    /// When the rest after a long walk ends.
    rested_at: u64,
}

impl Footprint {
    /// Records the resident set.
    pub fn note(&mut self, resident: &Resident) {
        (self.peak_kib, self.released_kib) = (self.peak_kib.max(resident.total()), 0);
    }

    /// The least change of size that is worth a look.
    fn grain_kib(&self) -> usize {
        GRAIN_KIB.max(self.peak_kib / 64)
    }

    fn is_large(&self, kib: usize) -> bool {
        kib >= LARGE_KIB.max(self.peak_kib / 4)
    }

    /// Records that the guest is about to give back up to `kib`, and says how badly a new peak should be looked for.
    pub fn release(&mut self, kib: usize) -> Option<Urgency> {
        self.released_kib = self.released_kib.saturating_add(kib);
        if self.is_large(kib) {
            return Some(Urgency::Always);
        }
        self.released_kib.checked_sub(self.grain_kib()).map(|_| {
            self.released_kib = 0;
            Urgency::IfWorthIt
        })
    }

    /// Whether to look for a new peak: if the space's own has risen, or else if there is time for it.
    pub fn is_sample_worth_it(&self, space_peak_kib: usize, now: u64) -> bool {
        let rise_kib = space_peak_kib.abs_diff(self.space_peak_kib);
        let has_time = self.paid_at <= now + SAMPLING_BURST_NS * SAMPLING_SHARE;
        self.is_large(rise_kib) || now >= self.rested_at && (rise_kib >= self.grain_kib() || has_time)
    }

    /// Records a look for a new peak, and the time that it took.
    pub fn note_sample(&mut self, space_peak_kib: usize, start: u64, end: u64) {
        self.space_peak_kib = space_peak_kib;
        self.rested_at = if end - start > SAMPLING_BURST_NS { end + (end - start) * REST_RATIO } else { 0 };
        self.paid_at = self.paid_at.max(start) + (end - start).min(SAMPLING_BURST_NS) * SAMPLING_SHARE;
    }
}

/// How badly a guest's peak should be looked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Whatever it costs.
    Always,
    /// If [`Footprint::is_sample_worth_it`].
    IfWorthIt,
}

impl Memory {
    /// Gives `visit` the footprint, under the lock of the guest's map.
    pub fn with_footprint<T>(&self, visit: impl FnOnce(&mut Footprint) -> T) -> T {
        visit(&mut self.map.lock().footprint)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn totals(is_alone: bool, anonymous: usize, at: u64) -> Totals {
        Totals { pid: 7, is_alone, resident: Resident { anonymous, file: 3000, ..Resident::default() }, at }
    }

    fn count(is_alone: bool) -> Count {
        let resident = Resident { anonymous: 100_000, file: 2000, ..Resident::default() };
        Count { resident, totals: totals(is_alone, 100_040, 0), took_ns: 100_000 }
    }

    #[test]
    fn a_lone_guest_follows_its_space() {
        let carried = count(true).carried_to(&totals(true, 300_040, u64::MAX));
        assert_eq!(carried.map(|resident| resident.total()), Some(302_000));
    }

    #[test]
    fn a_guest_with_neighbours_is_counted_after_a_change_or_a_while() {
        assert!(count(false).carried_to(&totals(false, 100_100, 1_000_000)).is_some());
        assert!(count(false).carried_to(&totals(false, 110_000, 1_000_000)).is_none());
        assert!(count(false).carried_to(&totals(false, 100_040, 200_000_000)).is_none());
        assert!(count(true).carried_to(&totals(false, 110_000, 1_000_000)).is_none());
    }

    #[test]
    fn small_releases_add_up() {
        let mut footprint = Footprint::default();
        let urgencies = [600, 600, 600, 20_000].map(|kib| footprint.release(kib));
        assert_eq!(urgencies, [None, Some(Urgency::IfWorthIt), None, Some(Urgency::Always)]);
    }

    #[test]
    fn a_large_rise_ends_the_rest_after_a_long_walk() {
        let mut footprint = Footprint::default();
        footprint.note_sample(5000, 0, 2 * SAMPLING_BURST_NS);
        assert_eq!([7000, 5000 + LARGE_KIB].map(|kib| footprint.is_sample_worth_it(kib, 0)), [false, true]);
    }

    #[test]
    fn growth_is_sampled_beyond_the_budget() {
        let mut footprint = Footprint::default();
        (0..2).for_each(|_| footprint.note_sample(5000, 0, SAMPLING_BURST_NS));
        assert_eq!([5100, 7000].map(|kib| footprint.is_sample_worth_it(kib, 0)), [false, true]);
        assert!(footprint.is_sample_worth_it(5000, SAMPLING_BURST_NS * SAMPLING_SHARE));
    }
}
