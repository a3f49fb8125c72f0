//! Follows a stream of records from a pod, for `sinter trace` and `sinter capture`.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use rustix::net::Shutdown;
use sinter_control::pod::{Command, Event};

use crate::registry::Found;
use crate::text::{printable, say};
use crate::{Context, Result, Signals, wait_readable};

/// Where records go.
pub type Output = BufWriter<Box<dyn Write>>;

/// Opens a file that only its owner may read, since guests' secrets end up in it. `-` is standard output.
pub fn open(path: &Path) -> Result<Output> {
    if path == Path::new("-") {
        return Ok(BufWriter::new(Box::new(io::stdout())));
    }
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    Ok(BufWriter::new(Box::new(file.context(format_args!("cannot write {}", path.display()))?)))
}

/// Sends `command`, and gives `write` each event, until the pod ends, the user interrupts or `write` returns false.
/// `activity` is for the line that says that it has begun.
pub fn follow(
    pod: &Found,
    command: &Command,
    activity: &str,
    output: &mut Output,
    mut write: impl FnMut(&mut Output, Event) -> io::Result<bool>,
) -> Result<()> {
    let (connection, signals) = (pod.monitor()?, Signals::capture()?);
    connection.set_patience(None)?;
    connection.send(command, &[])?;
    let (mut announced, mut patience) = (false, None);
    loop {
        let ready = wait_readable(&[connection.as_fd(), signals.as_fd()], patience)?;
        if let Some(libc::SIGINT | libc::SIGTERM | libc::SIGHUP | libc::SIGQUIT) =
            signals.take().map(|info| info.signal)
        {
            // The monitor sends what it still has, and hangs up.
            let _ = rustix::net::shutdown(connection, Shutdown::Write);
            patience = Some(Duration::from_secs(2));
        }
        let event = match ready[..] {
            [true, _] => connection.receive()?,
            [false, true] => continue,
            _ => None,
        };
        let Some(event) = event else { return Ok(()) };
        if !std::mem::replace(&mut announced, true) {
            say(format_args!("{activity} {}; Ctrl-C ends it", printable(&pod.name)));
        }
        match write(output, event).and_then(|goes_on| output.flush().map(|()| goes_on)) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            Ok(false) => return Ok(()),
            other => other.context("cannot write the output")?,
        };
    }
}
