//! Which rules stop a link from opening, and which peers may skip them.

use crate::network::{HOSTS, Network, datagram, run, udp};
use crate::packet::{self, at};
use crate::support::{area, next_frame, send_now};
use sinter_nic::{Cidr, Error, Event, InterfaceOptions, ModeChoice, Nic, Protocol};

pub fn filter_rules_are_not_skipped_unasked() {
    for (family, chain, rule, is_refused) in [
        ("ip", "filter hook input priority 0;", "tcp dport 80 drop", true),
        ("ip6", "filter hook output priority 0;", "tcp sport 80 drop", true),
        ("inet", "filter hook prerouting priority 0; policy drop;", "", true),
        ("netdev", "filter hook ingress device near0 priority 0;", "tcp dport 80 drop", true),
        ("inet", "filter hook input priority 0;", "", false),
        ("ip", "filter hook forward priority 0; policy drop;", "drop", false),
    ] {
        let _network = Network::new("");
        run(&format!("nft 'table {family} t {{ chain c {{ type {chain} {rule}\n}}\n}}'"));
        let refusal = Error::Firewall(r#"the chain "c" of the table "t""#.into());
        let outcome = Nic::interface("near0", &Default::default(), area());
        assert_eq!(outcome.err(), is_refused.then_some(refusal), "{family} {chain}");
    }
}

pub fn a_later_rule_makes_the_link_unfit() {
    let _network = Network::new("");
    let mut nic = Nic::interface("near0", &Default::default(), area()).unwrap();
    run("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }'");
    assert!(!nic.link.service().unwrap().iter().any(|event| matches!(event, Event::Unfit(_))));
    run("nft add rule ip t c tcp dport 80 drop");
    let reason = Error::Firewall(r#"the chain "c" of the table "t""#.into()).to_string();
    assert!(nic.link.service().unwrap().contains(&Event::Unfit(reason)));
}

pub fn only_allowed_peers_leave_the_kernel() {
    check_allowed_peers(ModeChoice::Any);
}

pub fn check_allowed_peers(mode: ModeChoice) {
    let network = Network::new("");
    network.far(|| run("ip address add 192.0.2.4/24 dev far0; ip address add 2001:db8::4/64 dev far0 nodad"));
    let allowed = [("192.0.2.2", 31), ("2001:db8::", 126)];
    let allowed = allowed.map(|(address, prefix)| Cidr { address: address.parse().unwrap(), prefix }).into();
    let mut nic = Nic::interface("near0", &InterfaceOptions { allowed, mode }, area()).unwrap();
    for ((near, far), stranger) in HOSTS.into_iter().zip(["192.0.2.4", "[2001:db8::4]"]) {
        let kernel = udp(&format!("{near}:7"));
        nic.link.steer(Protocol::Udp, at(near, 7)).unwrap();
        for sender in [stranger, far] {
            network.far(|| udp(&format!("{sender}:9"))).send_to(sender.as_bytes(), at(near, 7)).unwrap();
        }
        assert_eq!(datagram(&kernel), stranger.as_bytes());
        assert!(next_frame(&mut nic.queues[0].receiver).ends_with(far.as_bytes()));

        // An ICMP error counts as the peer's that it is about.
        let sent = packet::udp(at(near, 7), at(far, 10), b"anyone?");
        send_now(&mut nic.queues[0], &sent);
        assert!(next_frame(&mut nic.queues[0].receiver).ends_with(&sent[14..]));
    }
}
