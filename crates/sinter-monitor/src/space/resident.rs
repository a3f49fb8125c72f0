//! Counting how much of a guest's memory is resident.

use sinter_machine::sys::limits;
use sinter_machine::sys::pagemap::{self, Backing};
use sinter_machine::sys::path::{self, How};

use super::{Apart, Residence, Space};
use crate::abi::Result;
use crate::abi::errno::EINVAL;
use crate::memory::{Count, Label, Memory, Resident, Totals, Urgency};
use crate::{fs, identity, sched};

impl Space {
    fn totals(&self) -> Result<Totals> {
        let (pid, is_alone, at) = (self.pid(), self.tenants.count() == 1, sched::now());
        let (text, mut resident) = (fs::read_of_process(pid, "status")?, Resident::default());
        for (key, value) in str::from_utf8(&text).unwrap_or_default().lines().filter_map(|line| line.split_once(':')) {
            let field = match key {
                "RssAnon" => &mut resident.anonymous,
                "RssFile" => &mut resident.file,
                "RssShmem" => &mut resident.shared,
                "VmSwap" => &mut resident.swapped,
                "HugetlbPages" => &mut resident.huge,
                _ => continue,
            };
            *field = value.trim_end_matches("kB").trim().parse().map_err(|_| EINVAL)?;
        }
        Ok(Totals { pid, is_alone, resident, at })
    }

    /// Walks the page tables of the whole space.
    fn count_by_smaps(&self, memory: &Memory) -> Result<Resident> {
        let mut resident = Resident::default();
        self.each_mapping(true, |mapping| {
            let Some((_, region)) = memory.region_at(mapping.range.start) else { return };
            let size = |wanted: &str| mapping.sizes().find(|(key, _)| *key == wanted).map_or(0, |(_, size)| size);
            let (present, anonymous) = (size("Rss"), size("Anonymous"));
            resident.anonymous += anonymous;
            *if region.shared.is_some() { &mut resident.shared } else { &mut resident.file } +=
                present.saturating_sub(anonymous);
            resident.huge += size("Shared_Hugetlb") + size("Private_Hugetlb");
            resident.swapped += size("Swap");
            if region.label == Label::Stack {
                memory.note_stack_use(mapping.range.end - (present << 10));
            }
        })?;
        Ok(resident)
    }

    /// Walks only the guest's page tables, and ten times as fast. It needs Linux 6.7, and cannot tell hugetlbfs's pages.
    fn count_by_scan(&self, memory: &Memory) -> Result<Resident> {
        let name = fs::of_process(self.pid(), "pagemap")?;
        let (regions, quarter, mut resident) = (memory.regions(), memory.quarter(), Resident::default());
        let stack = regions.iter().find(|(_, region)| region.label == Label::Stack).map(|(range, _)| range.clone());
        // No neighbour has pages in the gaps of a guest's quarter.
        let mut groups = regions.chunk_by(|(low, first), (high, second)| {
            let is_joined = low.end == high.start || (quarter.contains(&low.start) && quarter.contains(&high.start));
            is_joined && first.shared.is_some() == second.shared.is_some()
        });
        sched::host_call(|| {
            identity::assume_pod()?;
            let file = path::open((fs::host_proc()?, &name), How::default())?;
            groups.try_for_each(|group| {
                let (range, is_shared) = (group[0].0.start..group[group.len() - 1].0.end, group[0].1.shared.is_some());
                pagemap::scan(&file, range, |pages, backing| {
                    *match backing {
                        Backing::Anonymous => &mut resident.anonymous,
                        Backing::File if is_shared => &mut resident.shared,
                        Backing::File => &mut resident.file,
                        Backing::Swap => &mut resident.swapped,
                    } += pages.len() >> 10;
                    if stack.as_ref().is_some_and(|stack| stack.contains(&pages.start)) {
                        memory.note_stack_use(pages.start);
                    }
                })
            })
        })?;
        Ok(resident)
    }

    /// What one of its guests has resident now. That also brings the guest's peak up to date.
    pub fn resident(&self, memory: &Memory) -> Result<Resident> {
        let totals = self.totals()?;
        let resident = match memory.with_footprint(|footprint| footprint.last?.carried_to(&totals)) {
            Some(resident) => resident,
            None => {
                let start = sched::now();
                let scanned = (totals.resident.huge == 0).then(|| self.count_by_scan(memory).ok()).flatten();
                let resident = scanned.map_or_else(|| self.count_by_smaps(memory), Ok)?;
                let count = Count { resident, totals, took_ns: sched::now() - start };
                memory.with_footprint(|footprint| footprint.last = Some(count));
                resident
            }
        };
        memory.with_footprint(|footprint| footprint.note(&resident));
        Ok(resident)
    }
}

impl Residence {
    /// Looks for a new peak. The calls that lead here have no error for a count that cannot be made.
    pub fn sample_peak(&self, urgency: Urgency) {
        let (memory, space_peak_kib, start) = (self.memory(), limits::peak_resident_kib().unwrap_or(0), sched::now());
        if urgency == Urgency::Always || memory.with_footprint(|it| it.is_sample_worth_it(space_peak_kib, start)) {
            let _ = self.space().resident(memory);
            let end = sched::now();
            memory.with_footprint(|footprint| footprint.note_sample(space_peak_kib, start, end));
        }
    }

    /// Looks for a new peak before the guest gives back up to `bytes`, as Linux's `update_hiwater_rss` does.
    pub fn before_release(&self, bytes: usize) {
        if bytes != 0
            && let Some(urgency) = self.memory().with_footprint(|footprint| footprint.release(bytes >> 10))
        {
            self.sample_peak(urgency);
        }
    }

    /// Looks for a new peak for the last time, in the quickest way, since every exit and exec pays for it.
    pub fn settle_peak(&self) {
        let (space, memory) = (self.space(), self.memory());
        let found_kib = if memory.with_footprint(|footprint| footprint.last.is_some()) {
            space.resident(memory).map(|resident| resident.total())
        } else if self.apart() == Some(Apart::Forked) {
            // The space was made for this guest, and holds little else.
            limits::peak_resident_kib()
        } else {
            space.count_by_scan(memory).map(|resident| resident.total())
        };
        memory.with_footprint(|footprint| footprint.peak_kib = footprint.peak_kib.max(found_kib.unwrap_or(0)));
    }
}
