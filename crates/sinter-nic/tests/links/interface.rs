//! AF_XDP on veth: frames, queues, offload, and what is learnt from the kernel.

use crate::network::{FAR_MAC, HOSTS, NEAR_MAC, Network, datagram, has_linux_6_6, open, run, udp};
use crate::packet::{self, at};
use crate::support::{PATIENCE, area, await_event, eventually, next_frame, pattern, send_now};
use sinter_nic::{Error, Event, InterfaceOptions, Mode, ModeChoice, Nic, Protocol, Route, SendError};
use std::io::Read;
use std::net::{IpAddr, TcpListener};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Passes `rounds` batches of datagrams to the pod and back.
pub fn exchange(network: &Network, nic: &mut Nic, rounds: usize, batch: usize, length: usize) {
    let (near, far) = (at("192.0.2.1", 7), at("192.0.2.2", 9));
    // One CPU, so that the kernel keeps the datagrams in order.
    sinter_sandbox::pin(&sinter_sandbox::allowed_cpus().unwrap()[..1]).unwrap();
    let client = network.far(|| udp("192.0.2.2:9"));
    nic.link.steer(Protocol::Udp, near).unwrap();
    let queue = &mut nic.queues[0];
    for round in 0..rounds {
        let payloads: Vec<_> = (0..batch).map(|index| pattern(round + index, length)).collect();
        payloads.iter().for_each(|payload| assert_eq!(client.send_to(payload, near).unwrap(), length));
        for payload in &payloads {
            assert_eq!(packet::transport(&next_frame(&mut queue.receiver))[8..], *payload);
            let reply = packet::udp(near, far, payload);
            queue.transmitter.send(&[&reply[..20], &[], &reply[20..]]).unwrap();
        }
        assert!(queue.transmitter.flush());
        payloads.iter().for_each(|payload| assert_eq!(datagram(&client), *payload));
    }
    assert_eq!(queue.receiver.dropped(), 0);
}

pub fn buffers_are_reused() {
    exchange(&Network::new(""), &mut open(), 50, 80, 100);
}

pub fn jumbo_frames_pass() {
    let network = Network::new("mtu 9001");
    let mut nic = open();
    let mtu = nic.link.properties().mtu;
    assert_eq!(mtu, if has_linux_6_6() { 9001 } else { 1500 });
    exchange(&network, &mut nic, 100, 4, mtu - 28);
}

pub fn datagrams_that_no_buffer_holds_stay_with_the_kernel() {
    let network = Network::new("mtu 20000");
    let mut nic = open();
    let (kernel, client) = (udp("192.0.2.1:7"), network.far(|| udp("192.0.2.2:9")));
    nic.link.steer(Protocol::Udp, at("192.0.2.1", 7)).unwrap();
    let longest = nic.link.properties().mtu - 28;
    for length in [longest, longest + 1] {
        client.send_to(&pattern(0, length), "192.0.2.1:7").unwrap();
    }
    assert_eq!(packet::transport(&next_frame(&mut nic.queues[0].receiver))[8..], pattern(0, longest));
    assert_eq!(datagram(&kernel), pattern(0, longest + 1));
}

pub fn each_of_many_queues_takes_a_burst() {
    let network = Network::new("numrxqueues 96 numtxqueues 96");
    let mut nic = open();
    assert_eq!(nic.queues.len(), 96);
    nic.link.steer(Protocol::Udp, at("192.0.2.1", 7)).unwrap();
    let (client, mut count) = (network.far(|| udp("192.0.2.2:9")), 0);
    (0..200).for_each(|_| _ = client.send_to(b"x", "192.0.2.1:7").unwrap());
    eventually(|| {
        count += nic.queues.iter_mut().map(|queue| queue.receiver.receive(200, |_| ())).sum::<usize>();
        count == 200
    });
}

pub fn a_mode_can_be_forced() {
    let network = Network::new("");
    let options = InterfaceOptions { mode: ModeChoice::Generic, ..Default::default() };
    let mut nic = Nic::interface("near0", &options, area()).unwrap();
    assert_eq!(nic.link.properties().mode, Mode::XdpGeneric);
    exchange(&network, &mut nic, 3, 10, 1400);
}

/// The far side answers the probe before the program is attached, and no later one.
pub fn an_interface_that_stops_receiving_is_given_back() {
    let with_learnt_neighbour = || {
        let network = Network::new("");
        run("ip neighbour replace 192.0.2.2 lladdr 02:00:00:00:00:02 dev near0 nud stale");
        network
    };
    let _answering = (with_learnt_neighbour(), open());
    let network = with_learnt_neighbour();
    network.far(|| {
        run("nft 'add table arp t; add chain arp t c { type filter hook input priority 0; };
             add rule arp t c limit rate over 1/day burst 1 packets drop'")
    });
    let error = Nic::interface("near0", &Default::default(), area()).err().unwrap();
    assert!(matches!(error, Error::StoppedReceiving { neighbour, .. } if neighbour == ip("192.0.2.2")), "{error}");
    eventually(|| !run("ip link show near0").contains("xdp"));
}

pub fn generic_mode_serves_other_drivers() {
    let network = Network::new("");
    run("ip address flush dev near0; ip link add bridge0 address 02:00:00:00:00:01 up type bridge
         ip link set near0 master bridge0; ip address add 192.0.2.1/24 dev bridge0");
    let mut nic = Nic::interface("bridge0", &Default::default(), area()).unwrap();
    assert_eq!(nic.link.properties().mode, Mode::XdpGeneric);
    eventually(|| run("ip link show bridge0").contains("state UP"));
    exchange(&network, &mut nic, 3, 10, 1400);
}

pub fn every_queue_is_served() {
    let network = Network::new("numrxqueues 4 numtxqueues 4");
    let mut nic = open();
    assert_eq!(nic.queues.len(), 4);
    nic.link.steer(Protocol::Udp, at("0.0.0.0", 7)).unwrap();
    network.far(|| (1000..1100).for_each(|port| _ = udp(&format!("0.0.0.0:{port}")).send_to(b"x", "192.0.2.1:7")));
    let mut counts = [0; 4];
    eventually(|| {
        nic.queues.iter_mut().zip(&mut counts).for_each(|(queue, count)| *count += queue.receiver.receive(8, |_| ()));
        counts.iter().sum::<usize>() == 100
    });
    assert!(!counts.contains(&0), "{counts:?}");
    let client = network.far(|| udp("192.0.2.2:9"));
    for queue in &mut nic.queues {
        send_now(queue, &packet::udp(at("192.0.2.1", 7), at("192.0.2.2", 9), b"reply"));
        assert_eq!(datagram(&client), b"reply");
    }
}

/// Linux's TCP takes the segments whole while the device offloads, and checks their sums when it does not.
pub fn long_segments_are_cut_and_summed() {
    const SYN: u8 = 0x02;
    const ACK: u8 = 0x10;
    let network = Network::new("");
    let mut nic = open();
    for (port, offload) in [(80, "on"), (81, "off")] {
        run(&format!("ethtool -K near0 tx {offload}"));
        network.far(|| run(&format!("ethtool -K far0 rx {offload}")));
        for (near, far) in HOSTS {
            let (near, far, queue) = (at(near, port), at(far, port), &mut nic.queues[0]);
            let listener = network.far(|| TcpListener::bind(far)).unwrap();
            nic.link.steer(Protocol::Tcp, near).unwrap();
            send_now(queue, &packet::tcp(near, far, 0, 0, SYN, b""));
            let answer = std::iter::repeat_with(|| next_frame(&mut queue.receiver))
                .find(|frame| packet::transport(frame)[13] == SYN | ACK)
                .unwrap();
            let ack = u32::from_be_bytes(packet::transport(&answer)[4..8].try_into().unwrap()).wrapping_add(1);
            queue.transmitter.send(&[&packet::tcp(near, far, 1, ack, ACK, b"")]).unwrap();

            let payload = pattern(0, 40_001);
            for (sequence, part) in [(1, &payload[..40_000]), (40_001, &payload[40_000..])] {
                let frame = packet::tcp(near, far, sequence, ack, ACK, part);
                let (headers, (front, back)) = (&frame[..frame.len() - part.len()], part.split_at(part.len() / 3));
                queue.transmitter.send_segmented(headers, &[front, back], 1400).unwrap();
                assert_eq!(queue.transmitter.send_segmented(&headers[..40], &[part], 1400), Err(SendError::Invalid));
            }
            let (mut stream, mut got) = (listener.accept().unwrap().0, vec![0; payload.len()]);
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
            stream.read_exact(&mut got).unwrap();
            assert!(got == payload);
        }
    }
}

pub fn routes_and_state_follow_the_kernel() {
    let _network = Network::new("");
    let link = &mut open().link;
    let properties = link.properties();
    assert_eq!((properties.mac, properties.mtu, properties.up), (NEAR_MAC, 1500, true));
    assert_eq!(link.addresses().iter().map(|cidr| cidr.prefix).collect::<Vec<_>>(), [24, 64]);
    let route = |source, next_hop, mtu| Ok(Some(Route { source: ip(source), next_hop: ip(next_hop), mtu }));
    assert_eq!(link.route(None, ip("192.0.2.9")), route("192.0.2.1", "192.0.2.9", 1500));
    for elsewhere in ["192.0.2.1", "192.0.2.255", "198.51.100.1", "2001:db8:1::1"] {
        assert_eq!(link.route(None, ip(elsewhere)), Ok(None), "{elsewhere}");
    }

    run(
        "ip route add default via 192.0.2.2 mtu 1300; ip route add default via 2001:db8::2; ip link set near0 mtu 1400",
    );
    await_event(link, |event| *event == Event::Changed);
    assert_eq!(link.route(None, ip("198.51.100.1")), route("192.0.2.1", "192.0.2.2", 1300));
    assert_eq!(link.route(None, ip("2001:db8:1::1")), route("2001:db8::1", "2001:db8::2", 1400));
    run("ip address add 192.0.2.3/24 dev near0; ip address add 2001:db8::3/64 dev near0 nodad");
    for (family, source, router, destination) in
        [("-4", "192.0.2.3", "192.0.2.7", "198.51.100.1"), ("-6", "2001:db8::3", "2001:db8::7", "2001:db8:1::1")]
    {
        run(&format!("ip {family} rule add from {source} table 7; ip route add default via {router} mtu 1290 table 7"));
        await_event(link, |event| *event == Event::Changed);
        assert_eq!(link.route(Some(ip(source)), ip(destination)), route(source, router, 1290));
    }
    run("ip link set near0 down");
    await_event(link, |event| matches!(event, Event::Down(_)));
    run("ip link set near0 up");
    await_event(link, |event| *event == Event::Up);
    run("ip link del near0");
    await_event(link, |event| matches!(event, Event::Down(_)));
}

pub fn neighbours_are_resolved() {
    let network = Network::new("");
    let link = &mut open().link;
    assert_eq!(link.neighbour(ip("192.0.2.2")), Ok(Some(FAR_MAC)));
    assert!(run("ip neighbour show 192.0.2.2").contains("PERMANENT"));
    network.far(|| run("ip address add 192.0.2.5/24 dev far0; ip address add 2001:db8::5/64 dev far0 nodad"));
    run("ip address add fe80::1/64 dev near0 nodad; ip ntable change name arp_cache dev near0 retrans 100");
    for (address, mac) in [("192.0.2.5", Some(FAR_MAC)), ("2001:db8::5", Some(FAR_MAC)), ("192.0.2.6", None)] {
        link.neighbour(ip(address)).unwrap();
        await_event(link, |event| *event == Event::Neighbour(ip(address), mac));
        assert_eq!(link.neighbour(ip(address)), Ok(mac));
    }
}

pub fn errors_name_the_cause() {
    let _network = Network::new("");
    let error = |name: &str| Nic::interface(name, &Default::default(), area()).err().unwrap();
    for name in ["eth9", "a-name-that-is-too-long"] {
        assert_eq!(error(name), Error::NoInterface(name.into()));
    }
    assert_eq!(error("lo"), Error::NotEthernet("lo".into()));
    run("ip link add wide0 numrxqueues 500 numtxqueues 500 type veth");
    assert_eq!(error("wide0"), Error::InterfaceDown("wide0".into()));
    run("ip link set wide0 up");
    assert!(error("wide0").to_string().contains("ethtool -L wide0 combined 404"));
    run("ip link add bridge0 type bridge; ip link set wide0 master bridge0");
    assert_eq!(error("wide0"), Error::Port("wide0".into(), "bridge"));
    let _owner = open();
    let generic = InterfaceOptions { mode: ModeChoice::Generic, ..Default::default() };
    assert_eq!(Nic::interface("near0", &generic, area()).err(), Some(Error::ProgramAttached("near0".into())));
    if !has_linux_6_6() {
        assert_eq!(error("near0"), Error::CannotShare("near0".into()));
    }
    rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(65534)).unwrap();
    assert!(matches!(error("near0"), Error::NotPermitted(_)));
}

pub fn the_named_capabilities_are_enough() {
    use rustix::thread::{CapabilitySet as Set, CapabilitySets, set_capabilities};
    let network = Network::new("");
    let client = network.far(|| udp("192.0.2.2:9"));
    let named = Set::NET_ADMIN | Set::NET_RAW | Set::BPF | Set::PERFMON | Set::IPC_LOCK;
    set_capabilities(None, CapabilitySets { effective: named, permitted: named, inheritable: Set::empty() }).unwrap();
    let mut nic = open();
    nic.link.steer(Protocol::Udp, at("192.0.2.1", 7)).unwrap();
    assert_eq!(nic.link.neighbour(ip("192.0.2.6")), Ok(None));
    client.send_to(b"pod", "192.0.2.1:7").unwrap();
    assert!(next_frame(&mut nic.queues[0].receiver).ends_with(b"pod"));
}
