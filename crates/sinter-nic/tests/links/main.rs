//! Tests of both kinds of link. Those of AF_XDP make network namespaces of their own, and need root.

mod hostile;
mod interface;
mod memif;
mod network;
mod packet;
mod spaces;
mod steering;
mod support;

use libtest_mimic::{Arguments, Trial};

macro_rules! trials {
    ($lack:expr; $($test:path),* $(,)?) => {
        [$(trial(stringify!($test), $test, $lack)),*]
    };
}

/// A test that runs in a thread of its own, since a namespace sticks to a thread. `lack` says why it cannot run.
fn trial(name: &str, test: fn(), lack: Option<&str>) -> Trial {
    let name = lack.map_or(name.into(), |lack| format!("{name} ({lack})"));
    let run = move || std::thread::spawn(test).join().map_err(|_| "the test panicked".into());
    Trial::test(name, run).with_ignored_flag(lack.is_some())
}

fn main() {
    let no_keys = (!sinter_sandbox::has_protection_keys()).then_some("needs protection keys");
    let mut tests = Vec::from(trials![None;
        memif::frames_pass_both_ways_in_order,
        memif::a_full_ring_loses_nothing,
        memif::only_a_sleeper_is_woken,
        memif::a_client_finds_a_restarted_server,
        memif::errors_name_the_cause,
        memif::routes_follow_the_options,
        hostile::unsafe_memory_is_refused,
        hostile::bad_descriptors_are_dropped,
        hostile::scribbled_rings_do_no_harm,
        spaces::a_fork_serves_clients_that_come_later,
    ]);
    tests.extend(trials![no_keys; spaces::a_peers_memory_gets_the_key]);
    tests.extend(trials![network::lack();
        steering::only_steered_ports_are_taken,
        steering::wildcards_follow_the_addresses,
        steering::icmp_errors_follow_their_port,
        steering::odd_packets_stay_with_the_kernel,
        interface::buffers_are_reused,
        interface::every_queue_is_served,
        interface::jumbo_frames_pass,
        interface::generic_mode_serves_other_drivers,
        interface::long_segments_are_cut_and_summed,
        interface::routes_and_state_follow_the_kernel,
        interface::neighbours_are_resolved,
        interface::errors_name_the_cause,
        interface::the_named_capabilities_are_enough,
        spaces::a_fork_uses_the_interface,
        spaces::a_killed_owner_leaves_the_interface_as_it_was,
    ]);
    libtest_mimic::run(&Arguments::from_args(), tests).exit();
}
