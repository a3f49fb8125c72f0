//! Tests of both kinds of link. Those of AF_XDP make network namespaces of their own, and need root.

mod firewall;
mod hostile;
mod interface;
mod memif;
mod network;
mod packet;
mod sharing;
mod spaces;
mod steering;
mod support;

use libtest_mimic::{Arguments, Completion, Trial};

macro_rules! trials {
    ($lack:expr; $($test:path),* $(,)?) => {
        [$(trial(stringify!($test), $test, $lack)),*]
    };
}

/// A test that runs in a thread of its own, since a namespace sticks to a thread. `lack` says why it cannot run.
fn trial(name: &str, test: fn(), lack: Option<&'static str>) -> Trial {
    Trial::ignorable_test(name, move || match lack {
        Some(lack) => Ok(Completion::ignored_with(lack)),
        None => std::thread::spawn(test).join().map(|()| Completion::Completed).map_err(|_| "the test panicked".into()),
    })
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
        steering::a_narrowed_port_takes_only_its_flows,
        steering::wildcards_follow_the_addresses,
        steering::icmp_errors_follow_their_port,
        steering::odd_packets_stay_with_the_kernel,
        firewall::filter_rules_are_not_skipped_unasked,
        firewall::a_later_rule_makes_the_link_unfit,
        firewall::only_allowed_peers_leave_the_kernel,
        interface::buffers_are_reused,
        interface::each_of_many_queues_takes_a_burst,
        interface::datagrams_that_no_buffer_holds_stay_with_the_kernel,
        interface::a_mode_can_be_forced,
        interface::an_interface_that_stops_receiving_is_given_back,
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
    tests.extend(trials![network::lack().or((!network::has_linux_6_6()).then_some("needs Linux 6.6"));
        sharing::each_pod_gets_only_its_own_frames,
        sharing::only_allowed_peers_reach_a_shared_link,
        sharing::slots_are_reused_and_long_frames_pass,
        sharing::a_shared_link_sleeps_after_the_interface_was_down,
    ]);
    libtest_mimic::run(&Arguments::from_args(), tests).exit();
}
