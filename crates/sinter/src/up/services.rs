//! All the programs of a pod.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::memory::Limit;
use super::output::Console;
use super::processes::Tree;
use super::service::Service;
use crate::podfile::Entry;
use crate::registry::protocol::ProgramStatus;
use crate::style::Palette;
use crate::text::{nearest, printable};
use crate::{Error, Result};

/// The services, in start order.
pub struct Services {
    list: Vec<Service>,
    grace: Duration,
    console: Console,
    /// The cgroups of earlier services, which cannot be removed before their last spaces have ended.
    retired: Vec<Limit>,
}

impl Services {
    pub fn new(grace: Duration, console: Console) -> Self {
        Self { list: Vec::new(), grace, console, retired: Vec::new() }
    }

    /// A service that is not one of these yet.
    pub fn prepare(&self, entry: Entry) -> Result<Service> {
        Service::new(entry, self.grace, &self.console)
    }

    /// Replaces them all, and forgets the output of those that are still here.
    pub fn set(&mut self, list: Vec<Service>) {
        for removed in std::mem::replace(&mut self.list, list) {
            self.console.history.borrow_mut().forget(&removed.entry.name);
            self.retire(removed);
        }
        let printed: Vec<_> = self.list.iter_mut().filter(|service| service.entry.log.is_none()).collect();
        let prefixes = Palette::of(&std::io::stdout()).prefixes(printed.iter().map(|service| &*service.entry.name));
        printed.into_iter().zip(prefixes).for_each(|(service, prefix)| service.output.prefix = prefix);
    }

    /// Disposes of a service that has stopped, and is no longer one of these.
    pub fn retire(&mut self, service: Service) {
        self.retired.extend(service.limit);
        self.retired.retain(|limit| !limit.members().is_empty());
    }

    pub fn take(&mut self, name: &str) -> Option<Service> {
        self.position(name).map(|index| self.list.remove(index))
    }

    pub fn find(&self, name: &str) -> Option<&Service> {
        self.position(name).map(|index| &self.list[index])
    }

    pub fn find_mut(&mut self, name: &str) -> Option<&mut Service> {
        self.position(name).map(|index| &mut self.list[index])
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.list.iter().position(|service| service.entry.name == name)
    }

    pub fn check_names(&self, names: &[String]) -> Result<()> {
        let Some(name) = names.iter().find(|name| self.find(name).is_none()) else { return Ok(()) };
        let hint = match nearest(name, self.list.iter().map(|service| &*service.entry.name)) {
            Some(near) => format!("did you mean `{near}`?"),
            None => "`sinter ps` lists them".into(),
        };
        Err(Error::new(printable(format!("the pod has no program `{name}`; {hint}"))))
    }

    /// Whether none of those that this one is `after` is on its way up.
    pub fn may_start(&self, index: usize) -> bool {
        self.list[index].entry.after.iter().filter_map(|name| self.find(name)).all(|need| !need.is_starting)
    }

    /// How each is. The usage of one that is native, or of all if the pod is `plain`, comes from `/proc`. That of the others is
    /// the monitor's to tell.
    pub fn statuses(&self, plain: bool) -> Vec<ProgramStatus> {
        let mut tree = None;
        let status = |service: &Service| {
            let mut status = service.status();
            if plain || status.native {
                for process in tree.get_or_insert_with(Tree::read).below(&service.reaper_pids()) {
                    status.usage.processes += 1;
                    status.usage.cpu_ns += process.cpu_ns;
                    status.usage.memory_bytes += process.memory_bytes;
                }
            }
            status
        };
        self.list.iter().map(status).collect()
    }
}

impl Deref for Services {
    type Target = [Service];

    fn deref(&self) -> &[Service] {
        &self.list
    }
}

impl DerefMut for Services {
    fn deref_mut(&mut self) -> &mut [Service] {
        &mut self.list
    }
}
