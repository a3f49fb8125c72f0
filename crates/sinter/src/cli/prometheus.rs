//! A pod's status in Prometheus's text format.

use std::fmt::Display;

use sinter_control::report::{Process, Status, Totals};

use super::stats::each_transport;
use super::{ps, units};
use crate::text::printable;

struct Page<'a> {
    pod: &'a str,
    text: String,
}

/// Labels, already written out, and a value.
type Sample<T> = (String, T);

impl Page<'_> {
    /// Adds a metric. By convention a counter's name ends in `_total`.
    fn metric<T: Display>(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = Sample<T>>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.text += &format!("# HELP sinter_{name} {help}\n# TYPE sinter_{name} {kind}\n");
        for (labels, value) in samples {
            self.text += &format!("sinter_{name}{{pod=\"{}\"{labels}}} {value}\n", escape(self.pod));
        }
    }
}

fn escape(value: &str) -> String {
    printable(value).replace('\\', r"\\").replace('"', "\\\"")
}

fn label(name: &str, value: &str) -> String {
    format!(",{name}=\"{}\"", escape(value))
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

pub fn render(status: &Status) -> String {
    let mut page = Page { pod: &status.name, text: String::new() };
    let counters = &status.counters;
    page.metric("uptime_seconds", "How long the pod has run.", [(String::new(), seconds(status.uptime_ns))]);
    let paths = [("patched", counters.syscalls.patched), ("trapped", counters.syscalls.trapped)];
    page.metric(
        "syscalls_total",
        "Syscalls, by their path to the monitor.",
        paths.map(|(path, calls)| (label("path", path), calls)),
    );

    let by_transport = |read: fn(&Totals) -> u64| {
        each_transport(&counters.transports)
            .map(|(transport, totals)| (label("transport", &units::word(transport)), read(&totals)))
    };
    page.metric("connections_total", "Connections made or accepted.", by_transport(|totals| totals.connections));
    page.metric("open_connections", "Connections that are open.", by_transport(|totals| totals.open));
    page.metric("sent_bytes_total", "Bytes that programs sent.", by_transport(|totals| totals.bytes_sent));
    page.metric("received_bytes_total", "Bytes that programs received.", by_transport(|totals| totals.bytes_received));
    let reasons = counters.host_reasons.iter().map(|(reason, count)| (label("reason", reason), count));
    page.metric("host_connections_total", "Connections that went through the kernel, by reason.", reasons);
    let host = counters.host_calls;
    page.metric("host_calls_total", "Host calls that can be gathered.", [(String::new(), host.calls)]);
    page.metric("host_call_entries_total", "Kernel entries for those calls.", [(String::new(), host.kernel_entries)]);

    let by_process = |read: fn(&Process) -> f64| {
        let labels =
            |process: &Process| label("program", ps::program(process)) + &label("pid", &process.pid.to_string());
        status.processes.iter().map(move |process| (labels(process), read(process)))
    };
    page.metric(
        "process_cpu_seconds_total",
        "Time that a process has run.",
        by_process(|process| seconds(process.cpu_ns)),
    );
    page.metric(
        "process_memory_bytes",
        "A process's resident memory.",
        by_process(|process| process.memory_bytes as f64),
    );
    page.metric(
        "process_fused",
        "1 for a process in the home space.",
        by_process(|process| process.not_fused.is_none().into()),
    );
    page.text
}
