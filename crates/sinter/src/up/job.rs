//! `start`, `stop`, `restart` and `reload`. Each stops some programs, the last to start first, and then starts some.

use super::Services;
use super::service::{Sequel, Service};
use crate::podfile::Entry;
use crate::registry::protocol::{Reply, State};
use crate::text::printable;
use crate::{Error, Result};

/// A command that is being carried out.
#[derive(Default)]
pub struct Job {
    to_stop: Vec<String>,
    /// The programs of a file that was read again, which replace the present ones once those above have stopped.
    successors: Option<Vec<Successor>>,
    to_start: Vec<String>,
    has_begun_starting: bool,
    notes: Vec<String>,
    failure: Option<Error>,
}

enum Successor {
    /// The present service goes on.
    Same(Box<Entry>),
    New(Box<Service>),
}

impl Job {
    pub fn new(services: &Services, names: &[String], stops: bool, starts: bool) -> Result<Self> {
        services.check_names(names)?;
        let named = || services.iter().filter(|service| names.contains(&service.entry.name));
        let list = |wanted: bool| named().filter(|_| wanted).map(|service| service.entry.name.clone()).collect();
        let note = |service: &Service| match service.state() {
            State::Running if !stops => Some(format!("{} is running already", printable(&service.entry.name))),
            State::Exited | State::Failed if !starts => Some(format!("{} had ended", printable(&service.entry.name))),
            _ => None,
        };
        Ok(Self {
            to_stop: list(stops),
            to_start: list(starts),
            notes: named().filter_map(note).collect(),
            ..Self::default()
        })
    }

    /// Nothing has changed if this fails.
    pub fn reload(services: &Services, entries: Vec<Entry>) -> Result<Self> {
        let (mut job, mut successors) = (Self::default(), Vec::new());
        for present in services.iter().map(|service| &service.entry) {
            let change = match entries.iter().find(|entry| entry.name == present.name) {
                Some(entry) if entry == present => continue,
                Some(entry) if entry.runs_like(present) => "updated",
                Some(_) => "changed",
                None => "removed",
            };
            job.notes.push(format!("{change} {}", printable(&present.name)));
            job.to_stop.extend((change != "updated").then(|| present.name.clone()));
        }
        for entry in entries {
            let present = services.find(&entry.name);
            if present.is_some_and(|present| entry.runs_like(&present.entry)) {
                successors.push(Successor::Same(entry.into()));
                continue;
            }
            job.notes.extend(present.is_none().then(|| format!("added {}", printable(&entry.name))));
            let mut service = services.prepare(entry)?;
            if present.is_some_and(|present| present.state() == State::Stopped) {
                service.stand_down();
            } else {
                job.to_start.push(service.entry.name.clone());
            }
            successors.push(Successor::New(service.into()));
        }
        if job.notes.is_empty() {
            job.notes.push("nothing has changed".into());
        }
        Ok(Self { successors: Some(successors), ..job })
    }

    /// Takes the next steps. Returns the reply once the job is done.
    pub fn advance(&mut self, services: &mut Services) -> Option<Reply> {
        while let Some(service) = self.to_stop.last().and_then(|name| services.find_mut(name)) {
            service.stop(Sequel::Stay);
            if service.state() == State::Stopping {
                return None;
            }
            if let Some(error) = service.stop_failure.take() {
                self.to_start.retain(|name| *name != service.entry.name);
                self.failure.get_or_insert(error);
            }
            self.to_stop.pop();
        }
        if let Some(successors) = self.successors.take() {
            replace(services, successors);
        }
        let is_busy = |services: &Services| {
            let mut own = self.to_start.iter().filter_map(|name| services.find(name));
            own.any(|service| service.state() == State::Stopping || (self.has_begun_starting && service.is_starting))
        };
        if is_busy(services) {
            return None;
        }
        if !std::mem::replace(&mut self.has_begun_starting, true) {
            services.iter_mut().filter(|service| self.to_start.contains(&service.entry.name)).for_each(Service::start);
            return self.advance(services);
        }
        Some(self.failure.take().map_or_else(|| Reply::Done { notes: std::mem::take(&mut self.notes) }, Reply::from))
    }

    /// Takes note that a program cannot be started. Those that wait for it are given up too.
    pub fn fail(&mut self, services: &mut Services, index: usize, mut error: Error) {
        services[index].stop(Sequel::Fail);
        let mut failed = vec![services[index].entry.name.clone()];
        for service in services.iter_mut().filter(|service| service.state() == State::Waiting) {
            if service.entry.after.iter().any(|need| failed.contains(need)) {
                service.stop(Sequel::Fail);
                error.message += &format!("\nsinter: so {} was not started", printable(&service.entry.name));
                failed.push(service.entry.name.clone());
            }
        }
        match &mut self.failure {
            Some(first) => first.message += &format!("\nsinter: {error}"),
            None => self.failure = Some(error),
        }
    }
}

fn replace(services: &mut Services, successors: Vec<Successor>) {
    let mut list = Vec::new();
    for successor in successors {
        match successor {
            Successor::Same(entry) => list.extend(services.take(&entry.name).map(|mut service| {
                service.update(*entry);
                service
            })),
            Successor::New(mut service) => {
                if let Some(earlier) = services.take(&service.entry.name) {
                    service.succeed(&earlier);
                    services.retire(earlier);
                }
                list.push(*service);
            }
        }
    }
    services.set(list);
}
