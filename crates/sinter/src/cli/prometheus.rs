//! A pod's status in Prometheus's text format.

use std::fmt::Display;

use sinter_control::report::{Counters, Process, Status, Totals};

use super::stats::each_transport;
use super::{nic, ps, units};
use crate::registry::Snapshot;
use crate::registry::protocol::{ProgramStatus, State, Usage};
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

pub fn render(Snapshot { status, has_monitor, programs, .. }: &Snapshot) -> String {
    let mut page = Page { pod: &status.name, text: String::new() };
    page.metric("uptime_seconds", "How long the pod has run.", [(String::new(), seconds(status.uptime_ns))]);
    if !programs.is_empty() {
        add_programs(&mut page, programs, *has_monitor);
    }
    if *has_monitor {
        add_counters(&mut page, &status.counters);
        add_processes(&mut page, status);
    }
    page.text
}

/// These have no `pid`, so each series outlasts a restart.
fn add_programs(page: &mut Page, programs: &[ProgramStatus], has_monitor: bool) {
    let states = programs.iter().flat_map(|program| {
        let labels = |state| label("program", &program.name) + &label("state", &units::word(state));
        State::ALL.map(|state| (labels(state), u8::from(state == program.state)))
    });
    page.metric("program_state", "1 for the state that a program is in.", states);
    let mut add = |name, help, read: fn(&ProgramStatus) -> Option<f64>| {
        page.metric(name, help, programs.iter().filter_map(|it| Some((label("program", &it.name), read(it)?))));
    };
    add("program_up", "1 for a program that runs and is ready.", |it| Some((it.state == State::Running).into()));
    add("program_restarts_total", "How often a program was started again.", |it| Some(it.restarts as f64));
    add("program_last_exit_status", "How it last ended, as a shell says it.", |it| {
        Some(it.last_exit.as_ref()?.status.into())
    });
    add("program_processes", "How many processes a program has.", |it| Some(it.usage.processes as f64));
    add("program_memory_bytes", "Their resident memory.", |it| Some(it.usage.memory_bytes as f64));
    if has_monitor {
        fn usage(program: &ProgramStatus) -> Option<&Usage> {
            (!program.native).then_some(&program.usage)
        }
        add("program_cpu_seconds_total", "Time that a program has run.", |it| Some(seconds(usage(it)?.cpu_ns)));
        add("program_cpu_wait_seconds_total", "Time that it has waited for a core.", |it| {
            Some(seconds(usage(it)?.wait_ns))
        });
        add("program_syscalls_total", "Syscalls that a program has made.", |it| Some(usage(it)?.syscalls as f64));
    }
}

fn add_counters(page: &mut Page, counters: &Counters) {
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
    page.metric("host_calls_total", "Host calls that call programs can batch.", [(String::new(), host.calls)]);
    page.metric("host_call_entries_total", "Kernel entries for those calls.", [(String::new(), host.kernel_entries)]);
    if let Some(link) = &counters.nic {
        page.metric("nic_info", "The mode of the link of --nic.", [(label("mode", &link.mode), 1)]);
        let drops = nic::each_drop(&link.drops).map(|(reason, count)| (label("reason", reason), count));
        page.metric("nic_drops_total", "Packets dropped on that link, by reason.", drops);
    }
}

fn add_processes(page: &mut Page, status: &Status) {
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
        "process_cpu_wait_seconds_total",
        "Time that a process has waited for a core.",
        by_process(|process| seconds(process.wait_ns)),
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
}
