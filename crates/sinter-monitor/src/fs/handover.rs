//! Turning a pipe or an eventfd of the monitor's into the kernel's, for all who hold it.

use linux_raw_sys::general::{EFD_SEMAPHORE, O_DIRECT, O_NONBLOCK, O_RDWR};
use sinter_machine::HostFd;
use sinter_machine::sys::event;
use sinter_machine::sys::file::{self, Control};
use sinter_machine::sys::io::{self, At};
use sinter_machine::sys::path::How;

use super::HostFile;
use crate::abi::Result;
use crate::abi::errno::EBUSY;
use crate::file::{Contents, Description, EventFd, OpenFile, PipeEnd};
use crate::identity;
use crate::sched::host_call;

fn kernel_pipe(Contents { parts, size, flags }: Contents) -> Result<[OpenFile; 2]> {
    let [reader, writer] = io::pipe()?;
    let set_flags = |end, flags: u32| file::control(end, Control::SetFlags, (flags & (O_NONBLOCK | O_DIRECT)) as usize);
    // A user who has many pipes gets a smaller one, as on Linux.
    let _ = file::control(&writer, Control::SetPipeSize, size);
    for (bytes, is_packet) in parts {
        set_flags(&writer, O_NONBLOCK | if is_packet { O_DIRECT } else { 0 })?;
        if io::write(&writer, &bytes, At::default()) != Ok(bytes.len()) {
            return Err(EBUSY.because("a pipe holds more than the kernel's would"));
        }
    }
    set_flags(&reader, flags[0])?;
    set_flags(&writer, flags[1])?;
    Ok([(reader, flags[0]), (writer, flags[1])].map(|(end, flags)| Description::open(HostFile::new(end), flags)))
}

fn kernel_counter(count: u64, is_semaphore: bool, flags: u32) -> Result<OpenFile> {
    let counter = event::counter(flags & O_NONBLOCK | if is_semaphore { EFD_SEMAPHORE } else { 0 })?;
    io::write(&counter, &count.to_ne_bytes(), At::default())?;
    Ok(Description::open(HostFile::new(counter), flags))
}

/// For a pipe that is open both ways and has been handed over: the kernel's, opened likewise.
pub fn open_both_ways(open: &Description) -> Option<Result<HostFd>> {
    let reader = open.downcast::<PipeEnd>()?.successor()?.file.host_fd()?;
    let how = How { flags: (O_RDWR | open.flags() & O_NONBLOCK).into(), ..How::default() };
    Some(host_call(|| identity::assume_pod().and_then(|()| super::reopen(reader, how))))
}

/// Hands a pipe, an eventfd or a timerfd over, and does nothing to any other kind of file.
pub fn hand_over(open: &Description) -> Result<()> {
    match (open.downcast::<PipeEnd>(), open.downcast::<EventFd>()) {
        (Some(pipe), _) => pipe.hand_over(kernel_pipe),
        (_, Some(counter)) => {
            counter.hand_over(|count, is_semaphore| kernel_counter(count, is_semaphore, open.flags()))
        }
        _ => open.file.become_kernels(open.flags()),
    }
}
