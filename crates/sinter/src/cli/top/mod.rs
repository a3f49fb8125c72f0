//! `sinter top`.

mod view;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use clap::Args;

use self::view::View;
use super::screen::Screen;
use super::{JSON_VERSION, Target, options, print, stats};
use crate::registry::{Snapshot, Wanted};
use crate::text::say;
use crate::{Result, Signals, wait_readable};

/// The first view comes at most this long after the start.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);

/// Watch a pod's programs, syscalls and traffic, live
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter top web
  sinter top --threads
  sinter top --count 1 --interval 5s >five-seconds.txt

`H` switches between processes and threads, and `q` ends it. Unless its output is a terminal, it
prints one view after another.")]
pub struct Top {
    /// The time between views
    #[arg(short = 'd', long, default_value = "1s", value_name = "TIME", value_parser = options::duration)]
    interval: Duration,
    /// Print this many views, and end
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
    /// Print the JSON of `sinter stats`, on one line for each view
    #[arg(long)]
    json: bool,
    /// List threads in the place of processes
    #[arg(short = 'H', long)]
    threads: bool,
    #[command(flatten)]
    target: Target,
}

impl Top {
    pub fn execute(mut self) -> Result<u8> {
        let (pod, wanted) = (self.target.find()?, Wanted { processes: true, connections: true });
        pod.monitor()?;
        let signals = Signals::capture()?;
        let screen = if self.json || self.count.is_some() { None } else { Screen::open()? };
        let mut interval = if screen.is_some() { self.interval.min(FIRST_INTERVAL) } else { self.interval };
        let mut before = pod.snapshot(wanted)?;
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            if !pause(std::mem::replace(&mut interval, self.interval), &signals, screen.as_ref(), &mut self.threads)? {
                break;
            }
            let (Some(earlier), Some(now)) = (before, pod.snapshot(wanted)?) else {
                drop(screen);
                say("the pod has ended");
                break;
            };
            self.show(&earlier, &now, screen.as_ref())?;
            before = Some(now);
        }
        Ok(0)
    }

    fn show(&self, earlier: &Snapshot, now: &Snapshot, screen: Option<&Screen>) -> Result<()> {
        if self.json {
            let mut document = stats::document(now);
            if self.threads {
                document["threads"] = serde_json::json!(now.status.threads);
            }
            document["version"] = JSON_VERSION.into();
            return print(format!("{document}\n"));
        }
        let view = View::new(earlier, now, self.threads);
        match screen {
            // Writing to the last column would wrap.
            Some(screen) => screen.draw(&view.lines(screen.size().0 - 1, screen.size().1)),
            None => print(view.lines(usize::MAX, usize::MAX).join("\n") + "\n\n"),
        }
    }
}

/// Waits for the next view. False if the user has had enough.
fn pause(interval: Duration, signals: &Signals, screen: Option<&Screen>, shows_threads: &mut bool) -> Result<bool> {
    let (stdin, deadline) = (std::io::stdin(), Instant::now() + interval);
    let keys = screen.filter(|screen| screen.has_keys()).map(|_| stdin.as_fd());
    let watched: Vec<_> = [signals.as_fd()].into_iter().chain(keys).collect();
    loop {
        let ready = wait_readable(&watched, Some(deadline.saturating_duration_since(Instant::now())))?;
        let mut key = [0];
        if ready.get(1) == Some(&true) && (rustix::io::read(&stdin, &mut key) != Ok(1) || matches!(&key, b"q" | b"Q")) {
            return Ok(false);
        }
        if matches!(&key, b"h" | b"H") {
            *shows_threads ^= true;
            return Ok(true);
        }
        match signals.take().map(|info| info.signal) {
            Some(libc::SIGINT | libc::SIGTERM | libc::SIGHUP | libc::SIGQUIT) => return Ok(false),
            Some(libc::SIGWINCH) => return Ok(true),
            _ if Instant::now() >= deadline => return Ok(true),
            _ => {}
        }
    }
}
