//! Beside a kernel, the stack's owner knows each path's next hop and MTU.

use crate::{hosts::*, script::*};
use sinter_tcp::*;

fn beside_a_kernel() -> Script {
    Script::listening(Config { resolution: Resolution::Delegated, ..config(1) }, 8)
}

fn path() -> Path {
    Path { source: ip(1, false), destination: ip(2, false) }
}

/// Expects the stack to have sent nothing and to ask for the route, and answers.
fn answer(s: &mut Script, mac: Option<Mac>, mtu: u16) -> &mut Script {
    assert_eq!(events(&mut s.expect(&[]).stack), [Event::Route(path())]);
    s.stack.set_route(s.now, path(), NextHop { mac, mtu });
    s
}

#[test]
fn an_active_open_announces_the_routes_mtu() {
    let mut s = beside_a_kernel();
    s.id = s.stack.connect(s.now, end(1, false, 80), s.peer, Options::default()).ok();
    answer(&mut s, None, 1240).expect(&[]);
    s.stack.set_route(s.now, path(), NextHop { mac: Some(mac(9)), mtu: 1240 });
    assert_eq!(s.expect(&["S 0"]).last_options().0, Some(1200));
    assert_eq!(s.last[..6], mac(9));
    s.send("S. 0 ack=1 mss=1460").write(2400).expect(&[". 1:1201 ack=1", ". 1201:2401 ack=1"]);
}

#[test]
fn a_passive_open_waits_for_the_mtu_but_not_for_the_neighbour() {
    let mut s = beside_a_kernel();
    assert_eq!(answer(s.send("S 0 mss=1460"), None, 1240).expect(&["S. 0 ack=1"]).last_options().0, Some(1200));
    assert_eq!(s.last[..6], mac(2));
    events(&mut s.stack);
    s.send(". 1 ack=1").accept().write(1200).expect(&[". 1:1201 ack=1"]);
    s.stack.set_route(s.now, path(), NextHop { mac: Some(mac(9)), mtu: 640 });
    s.send(". 1 ack=1201").write(1200).expect(&[". 1201:1801 ack=1", ". 1801:2401 ack=1"]);
    assert_eq!(s.last[..6], mac(9));
}

#[test]
fn a_passive_open_goes_on_if_the_owner_never_answers() {
    beside_a_kernel().send("S 0").wait(3 * SECOND + MS).expect(&["S. 0 ack=1"]);
}

#[test]
fn the_first_datagram_is_cut_to_the_routes_mtu() {
    let mut s = beside_a_kernel();
    s.stack.send_datagram(end(1, false, 1), s.peer, &[0; 1400], &Options::default()).unwrap();
    let frames = sent_by(&mut answer(&mut s, Some(mac(9)), 1300).stack, 0);
    assert_eq!(frames.iter().map(Vec::len).collect::<Vec<_>>(), [1314, 162]);
}
