//! Which packets the XDP program takes, and which it leaves to the kernel.

use crate::network::{HOSTS, Network, datagram, open, run, udp};
use crate::packet::{self, at};
use crate::support::{PATIENCE, await_event, next_frame, pattern, send_now};
use sinter_nic::{Event, Flow, Mode, Protocol};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

pub fn only_steered_ports_are_taken() {
    let network = Network::new("");
    let mut nic = open();
    assert_eq!(nic.link.properties().mode, Mode::XdpNative);
    for (near, far) in HOSTS {
        let client = network.far(|| udp(&format!("{far}:9")));
        let (shadowed, other) = (udp(&format!("{near}:7")), udp(&format!("{near}:8")));
        nic.link.steer(Protocol::Udp, at(near, 7)).unwrap();
        nic.link.steer(Protocol::Tcp, at(near, 8)).unwrap();
        client.send_to(b"kernel", at(near, 8)).unwrap();
        client.send_to(b"pod", at(near, 7)).unwrap();
        assert_eq!(datagram(&other), b"kernel");
        assert_eq!(&packet::transport(&next_frame(&mut nic.queues[0].receiver))[8..], b"pod");
        send_now(&mut nic.queues[0], &packet::udp(at(near, 7), at(far, 9), b"reply"));
        assert_eq!(datagram(&client), b"reply");

        let _listener = TcpListener::bind(at(near, 7)).unwrap();
        network.far(|| TcpStream::connect_timeout(&at(near, 7), PATIENCE)).unwrap();
        nic.link.unsteer(Protocol::Udp, at(near, 7)).unwrap();
        client.send_to(b"again", at(near, 7)).unwrap();
        assert_eq!(datagram(&shadowed), b"again");
    }
}

pub fn a_narrowed_port_takes_only_its_flows() {
    let network = Network::new("");
    let mut nic = open();
    let listener = TcpListener::bind("[::]:7").unwrap();
    for ((near, far), any) in HOSTS.into_iter().zip(["0.0.0.0", "[::]"]) {
        let connect = || network.far(|| TcpStream::connect_timeout(&at(near, 7), PATIENCE)).unwrap();
        let (mut client, (mut server, _)) = (connect(), listener.accept().unwrap());
        let flow = Flow { port: 7, peer: at(far, client.local_addr().unwrap().port()) };
        nic.link.steer(Protocol::Tcp, at(any, 7)).unwrap();
        nic.link.steer_flow(flow).unwrap();
        nic.link.narrow(at(any, 7)).unwrap();
        drop((connect(), listener.accept().unwrap()));
        client.write_all(far.as_bytes()).unwrap();
        assert!(next_frame(&mut nic.queues[0].receiver).ends_with(far.as_bytes()));

        // The client sends it again, and now the kernel gets it.
        nic.link.unsteer_flow(flow).unwrap();
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        server.read_exact(&mut vec![0; far.len()]).unwrap();
        nic.queues[0].receiver.receive(usize::MAX, |_| {});
    }
}

pub fn wildcards_follow_the_addresses() {
    let network = Network::new("");
    let mut nic = open();
    let (kernel, client) = (udp("[::]:7"), network.far(|| udp("[::]:9")));
    nic.link.steer(Protocol::Udp, at("0.0.0.0", 7)).unwrap();
    run("ip link set lo up; ip address add 192.0.2.3/32 dev lo; ip address add 192.0.2.4/24 dev near0");
    let mut expect = |link: &mut sinter_nic::Link, host: &str, is_taken: bool| {
        link.service().unwrap();
        client.send_to(host.as_bytes(), at(host, 7)).unwrap();
        let got = if is_taken { next_frame(&mut nic.queues[0].receiver) } else { datagram(&kernel) };
        assert!(got.ends_with(host.as_bytes()));
    };
    for (host, is_taken) in [("192.0.2.1", true), ("192.0.2.3", false), ("192.0.2.4", true), ("[2001:db8::1]", false)] {
        expect(&mut nic.link, host, is_taken);
    }
    nic.link.steer(Protocol::Udp, at("[::]", 7)).unwrap();
    expect(&mut nic.link, "[2001:db8::1]", true);
    run("ip address del 192.0.2.4/24 dev near0; ip address add 192.0.2.4/32 dev lo");
    await_event(&mut nic.link, |event| *event == Event::Changed);
    expect(&mut nic.link, "192.0.2.4", false);
}

pub fn icmp_errors_follow_their_port() {
    let _network = Network::new("");
    let mut nic = open();
    for ((near, far), port_unreachable) in HOSTS.into_iter().zip([[3, 3], [1, 4]]) {
        nic.link.steer(Protocol::Udp, at(near, 7)).unwrap();
        let kernel = udp(&format!("{near}:8"));
        kernel.connect(at(far, 7)).unwrap();
        kernel.send(b"anyone?").unwrap();
        assert_eq!(kernel.recv(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);

        let sent = packet::udp(at(near, 7), at(far, 9), b"anyone?");
        send_now(&mut nic.queues[0], &sent);
        let error = next_frame(&mut nic.queues[0].receiver);
        assert_eq!(packet::transport(&error)[..2], port_unreachable);
        assert!(error.ends_with(&sent[14..]));
    }
}

pub fn odd_packets_stay_with_the_kernel() {
    let network = Network::new("");
    let mut nic = open();
    for (near, far) in HOSTS {
        nic.link.steer(Protocol::Udp, at(near, 7)).unwrap();
        let (kernel, client) = (udp(&format!("{near}:7")), network.far(|| udp(&format!("{far}:9"))));
        client.send_to(&pattern(0, 4000), at(near, 7)).unwrap();
        assert_eq!(datagram(&kernel), pattern(0, 4000));
    }

    let mut far_nic =
        network.far(|| sinter_nic::Nic::interface("far0", &Default::default(), crate::support::area())).unwrap();
    let plain = packet::udp(at("192.0.2.2", 9), at("192.0.2.1", 7), b"");
    (14..38).for_each(|length| send_now(&mut far_nic.queues[0], &plain[..length]));
    let with_options = [&plain[..14], &[0x46], &plain[15..34], &[1; 4], &plain[34..]].concat();
    send_now(&mut far_nic.queues[0], &with_options);
    assert_eq!(next_frame(&mut nic.queues[0].receiver), with_options);
}
