//! The DPDK port: a safe face on `port.c`.

use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::io::Error;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};

unsafe extern "C" {
    safe fn sinter_stop_asked() -> c_int;
    fn sinter_eal_start(count: c_int, arguments: *mut *mut c_char) -> c_int;
    fn sinter_port_start(step: &mut *const c_char) -> c_int;
    fn sinter_port_receive() -> c_uint;
    fn sinter_port_frame(index: c_uint, length: &mut usize) -> *const u8;
    fn sinter_port_send(frame: *const u8, length: usize);
    fn sinter_port_flush();
    fn sinter_port_dropped() -> u64;
    fn sinter_port_close();
}

/// Whether SIGINT or SIGTERM has come since the port was opened.
pub fn stop_asked() -> bool {
    sinter_stop_asked() != 0
}

/// Proof that the process's one port is started, and that this is the thread that started it.
pub struct Port(PhantomData<*mut ()>);

impl Port {
    /// Starts DPDK with options for its environment layer (EAL), which must leave it exactly one port.
    pub fn open(options: &[String]) -> Result<Self, String> {
        static OPENED: AtomicBool = AtomicBool::new(false);
        assert!(!OPENED.swap(true, Ordering::Relaxed), "DPDK starts only once");
        let words = ["sinter-dpdk"].into_iter().chain(options.iter().map(String::as_str));
        let words = words.map(|word| CString::new(word).map(CString::into_raw));
        let mut arguments = words.collect::<Result<Vec<_>, _>>().map_err(|error| error.to_string())?;
        arguments.push(std::ptr::null_mut());
        // SAFETY: this is the only call, and the list and its strings are terminated, writable and never freed.
        match unsafe { sinter_eal_start(arguments.len() as c_int - 1, arguments.leak().as_mut_ptr()) } {
            1 => {}
            0 => return Err("DPDK found no port; bind a device with dpdk-devbind.py, or add one with --vdev".into()),
            count @ 2.. => return Err(format!("DPDK found {count} ports; pick one with `-a ADDRESS` after `--`")),
            negated => {
                let cause = Error::from_raw_os_error(-negated);
                return Err(format!("cannot start DPDK: {cause}; check the options after `--`, and the huge pages"));
            }
        }
        let mut step = c"".as_ptr();
        // SAFETY: DPDK is started and has a port, and `step` is only ever set to a string literal.
        match unsafe { (sinter_port_start(&mut step), CStr::from_ptr(step).to_string_lossy()) } {
            (0, _) => Ok(Self(PhantomData)),
            (negated, step) => Err(format!("cannot {step} the port: {}", Error::from_raw_os_error(-negated))),
        }
    }

    /// Passes a burst of frames to `deliver`, and returns how many came.
    pub fn receive(&mut self, mut deliver: impl FnMut(&[u8])) -> usize {
        // SAFETY: `self` proves the port and the thread, and no slice of the last burst is left.
        let count = unsafe { sinter_port_receive() };
        for index in 0..count {
            let mut length = 0;
            // SAFETY: the index is within the burst.
            let frame = unsafe { sinter_port_frame(index, &mut length) };
            if !frame.is_null() {
                // SAFETY: the frame has that length, and stays until the next burst, which needs `self`.
                deliver(unsafe { std::slice::from_raw_parts(frame, length) });
            }
        }
        count as usize
    }

    /// Queues a frame, or counts it as dropped.
    pub fn send(&mut self, frame: &[u8]) {
        // SAFETY: `self` proves the port and the thread, and the frame is only read during the call.
        unsafe { sinter_port_send(frame.as_ptr(), frame.len()) }
    }

    pub fn flush(&mut self) {
        // SAFETY: `self` proves the port and the thread.
        unsafe { sinter_port_flush() }
    }

    pub fn dropped(&self) -> u64 {
        // SAFETY: `self` proves the port and the thread.
        unsafe { sinter_port_dropped() }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        // SAFETY: `self` proves the port and the thread, and nothing can use DPDK afterwards.
        unsafe { sinter_port_close() }
    }
}
