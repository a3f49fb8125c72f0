//! `sinter trace -c`: the time and the errors of each syscall.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use sinter_control::watch::{Outcome, Step, Traced};

use super::table::{Table, cell};
use super::units;

#[derive(Default)]
pub struct Summary {
    /// The name and the start of the call that each thread is in.
    open: HashMap<i32, (String, u64)>,
    totals: BTreeMap<String, Totals>,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    calls: u64,
    errors: u64,
    time_ns: u64,
}

impl Summary {
    /// A call counts when it begins, so one that never returns counts too, though with no time.
    pub fn add(&mut self, Traced { time_ns, tid, step, .. }: Traced) {
        match step {
            Step::Enter { name, .. } => {
                self.totals.entry(name.clone()).or_default().calls += 1;
                self.open.insert(tid, (name, time_ns));
            }
            Step::Leave { outcome, .. } => {
                let Some((name, start_ns)) = self.open.remove(&tid) else { return };
                let totals = self.totals.entry(name).or_default();
                totals.time_ns = totals.time_ns.saturating_add(time_ns.saturating_sub(start_ns));
                totals.errors += u64::from(matches!(outcome, Outcome::Failed { .. }));
            }
            Step::Signal(_) | Step::Ended(_) => {}
        }
    }

    /// Says that steps were dropped, so that no end is taken for that of an earlier call.
    pub fn skip(&mut self) {
        self.open.clear();
    }

    pub fn table(&self) -> Table {
        let all = self.totals.values().fold(Totals::default(), |sum, more| Totals {
            calls: sum.calls + more.calls,
            errors: sum.errors + more.errors,
            time_ns: sum.time_ns.saturating_add(more.time_ns),
        });
        let mut rows: Vec<_> = self.totals.iter().map(|(name, totals)| (name.as_str(), *totals)).collect();
        rows.sort_by_key(|(_, totals)| Reverse(totals.time_ns));
        let mut table = Table::new(&[">TIME", ">SECONDS", ">USECS/CALL", ">CALLS", ">ERRORS", "SYSCALL"]);
        for (name, Totals { calls, errors, time_ns }) in rows.into_iter().chain([("total", all)]) {
            table.push([
                cell(units::share(time_ns, all.time_ns)),
                cell(format!("{:.6}", time_ns as f64 / 1e9)),
                cell(time_ns / 1000 / calls.max(1)),
                cell(calls),
                cell(errors),
                cell(name),
            ]);
        }
        table
    }
}
