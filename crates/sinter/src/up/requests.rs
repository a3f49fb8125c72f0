//! What the supervisor does for its clients.

use super::control::ClientId;
use super::job::Job;
use super::{Goal, Supervisor};
use crate::podfile::PodFile;
use crate::registry::protocol::{Description, Reply, Request};
use crate::text::{printable, say};
use crate::{Error, Result};

impl Supervisor {
    /// Answers a question at once. A job waits for its turn.
    pub(super) fn take_request(&mut self, client: ClientId, request: Request) {
        match request {
            Request::Describe { with_programs } => {
                let (name, plain) = (self.options.name.clone(), self.plan.plain);
                let programs = if with_programs { self.services.statuses(plain) } else { Vec::new() };
                let uptime_ns = self.started_at.elapsed().as_nanos() as u64;
                self.control.reply(client, &Reply::Description(Description { name, plain, uptime_ns, programs }));
            }
            Request::Logs { programs, follow } => match self.services.check_names(&programs) {
                Ok(()) => {
                    // What a program wrote before the client asked may still be in its pipe.
                    let unblocked = self.services.iter_mut().filter(|service| service.output.reader().is_some());
                    unblocked.for_each(|service| service.output.pump(false));
                    self.control.subscribe(client, programs, follow, &self.console.history.borrow());
                }
                Err(error) => self.control.reply(client, &error.into()),
            },
            job => self.queued.push_back((client, job)),
        }
        if self.goal != Goal::Run || self.has_run_out {
            self.refuse_jobs();
        }
    }

    /// Carries jobs out, one at a time, as far as that goes without waiting.
    pub(super) fn advance_jobs(&mut self) {
        loop {
            if let Some((client, job)) = &mut self.job {
                let Some(reply) = job.advance(&mut self.services) else { return };
                self.control.reply(*client, &reply);
                self.job = None;
            }
            let Some((client, request)) = self.queued.pop_front() else { return };
            match self.plan_job(request) {
                Ok(job) => self.job = Some((client, job)),
                Err(error) => self.control.reply(client, &error.into()),
            }
        }
    }

    pub(super) fn refuse_jobs(&mut self) {
        let clients = self.job.take().map(|(client, _)| client).into_iter().chain(self.queued.drain(..).map(|it| it.0));
        clients.for_each(|client| self.control.reply(client, &Error::new("the pod is ending").into()));
    }

    fn plan_job(&self, request: Request) -> Result<Job> {
        match request {
            Request::Start { programs } => Job::new(&self.services, &programs, false, true),
            Request::Stop { programs } => Job::new(&self.services, &programs, true, false),
            Request::Restart { programs } => Job::new(&self.services, &programs, true, true),
            Request::Reload => self.plan_reload().inspect_err(|error| {
                say(format_args!("a reload was refused: {}", error.message.lines().next().unwrap_or_default()));
            }),
            Request::Describe { .. } | Request::Logs { .. } => Ok(Job::default()),
        }
    }

    fn plan_reload(&self) -> Result<Job> {
        let path = &self.plan.path;
        // A pipe has been read to its end, and opening one could wait for ever.
        if path.exists() && !path.is_file() {
            return Err(Error::new(printable(format!("{} is not a file that can be read again", path.display()))));
        }
        let file = PodFile::read_again(path, |options| self.plan.overrides.clone().or(options), &self.plan.settings)?;
        Job::reload(&self.services, file.programs)
    }
}
