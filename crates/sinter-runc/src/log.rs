//! Errors as engines read them, and the causes that `libcontainer` tells only to its log.

use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use chrono::{DateTime, SecondsFormat, Utc};
use clap::{Args, ValueEnum};
use rustix::fs::{MemfdFlags, memfd_create};
use sinter::text::printable;
use sinter::{Context, Error, Result};
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Format {
    Text,
    Json,
}

/// The engine's log.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct Log {
    /// Write errors and warnings to this file
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// The format of that file
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: Format,
}

impl Log {
    /// Tells the user and the engine why the command failed.
    pub fn report(&self, error: &Error) {
        let message = printable(&error.message);
        let _ = writeln!(std::io::stderr(), "sinter-runc: {message}");
        self.write("error", &message);
    }

    /// Tells only the engine, since standard error is the container's.
    pub fn warn(&self, message: &str) {
        self.write("warning", &printable(message));
    }

    fn write(&self, level: &str, message: &str) {
        let Some(path) = &self.log else { return };
        let time = DateTime::<Utc>::from(SystemTime::now()).to_rfc3339_opts(SecondsFormat::Secs, true);
        let line = match self.log_format {
            Format::Text => format!("time={time:?} level={level} msg={message:?}\n"),
            Format::Json => format!("{}\n", serde_json::json!({ "level": level, "msg": message, "time": time })),
        };
        let log = File::options().append(true).create(true).open(path);
        if let Err(cause) = log.and_then(|mut log| log.write_all(line.as_bytes())) {
            let _ = writeln!(std::io::stderr(), "sinter-runc: cannot write to {}: {cause}", path.display());
        }
    }
}

/// Runs a step of `libcontainer`. If it fails, the error has the first cause that any of its processes logged.
pub fn explained<T, E: fmt::Display>(step: &str, call: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let causes = Arc::new(File::from(memfd_create("causes", MemfdFlags::CLOEXEC).context(step)?));
    let outcome = tracing::subscriber::with_default(Causes(causes.clone()), call);
    outcome.map_err(|error| {
        let mut bytes = [0; 2048];
        let length = causes.read_at(&mut bytes, 0).unwrap_or(0);
        let logged = String::from_utf8_lossy(&bytes[..length]);
        let error = error.to_string().replace('\0', "");
        let error = error.rsplit("error in executing process : ").next().unwrap_or_default();
        match logged.lines().next().filter(|cause| !error.contains(cause) && !cause.contains(error)) {
            Some(cause) => Error::new(format!("{step}: {cause} ({error})")),
            None => Error::new(format!("{step}: {error}")),
        }
    })
}

/// Writes each error as a line to a file, which forked processes share.
struct Causes(Arc<File>);

impl Subscriber for Causes {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() == Level::ERROR
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, ", {name} {value:?}"),
            };
        });
        let _ = writeln!(&*self.0, "{}", line.replace('\n', " "));
    }

    // No span is enabled, so the rest is never called.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
