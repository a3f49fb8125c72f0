//! Several links on one interface.

use crate::interface::exchange;
use crate::network::{HOSTS, Network, datagram, open, run, udp};
use crate::packet::at;
use crate::support::{area, await_event, is_readable, next_frame};
use sinter_nic::{Event, InterfaceOptions, Mode, ModeChoice, Nic, Protocol};
use std::time::Duration;

fn open_shared() -> Nic {
    Nic::interface("near0", &InterfaceOptions { mode: ModeChoice::Shared, ..Default::default() }, area()).unwrap()
}

pub fn each_pod_gets_only_its_own_frames() {
    let network = Network::new("");
    // One CPU, so that a stray datagram would come before a later one that is expected.
    sinter_sandbox::pin(&sinter_sandbox::allowed_cpus().unwrap()[..1]).unwrap();
    let mut pods = vec![(7, open()), (8, open()), (9, open())];
    let modes: Vec<_> = pods.iter().map(|(_, nic)| nic.link.properties().mode).collect();
    assert_eq!(modes, [Mode::XdpNative, Mode::Packet, Mode::Packet]);
    let (kernel, client) = ([7, 8, 9].map(|port| udp(&format!("[::]:{port}"))), network.far(|| udp("[::]:1")));
    while !pods.is_empty() {
        for (near, _) in HOSTS {
            pods.iter_mut().for_each(|(port, nic)| nic.link.steer(Protocol::Udp, at(near, *port)).unwrap());
            let message = |port| [port as u8, pods.len() as u8];
            let messages = [7, 8, 9].map(message);
            (7..).zip(&messages).for_each(|(port, bytes)| _ = client.send_to(bytes, at(near, port)).unwrap());
            for (index, bytes) in messages.iter().enumerate() {
                let got = match pods.iter_mut().find(|(port, _)| usize::from(*port) == 7 + index) {
                    Some((_, nic)) => next_frame(&mut nic.queues[0].receiver),
                    None => datagram(&kernel[index]),
                };
                assert!(got.ends_with(bytes));
            }
        }
        // The rest go on when one leaves. A fork in another test may keep its program attached for a while.
        let (port, mut nic) = pods.remove(0);
        HOSTS.iter().for_each(|(near, _)| nic.link.unsteer(Protocol::Udp, at(near, port)).unwrap());
    }
}

pub fn only_allowed_peers_reach_a_shared_link() {
    crate::firewall::check_allowed_peers(ModeChoice::Shared);
}

pub fn slots_are_reused_and_long_frames_pass() {
    exchange(&Network::new(""), &mut open_shared(), 60, 40, 100);
    exchange(&Network::new("mtu 9000"), &mut open_shared(), 10, 4, 8972);
}

pub fn a_shared_link_sleeps_after_the_interface_was_down() {
    let _network = Network::new("");
    let mut nic = open_shared();
    run("ip link set near0 down");
    await_event(&mut nic.link, |event| matches!(event, Event::Down(_)));
    assert!(!is_readable(nic.queues[0].receiver.wake_fd(), Duration::ZERO));
}
