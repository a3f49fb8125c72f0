//! What connections and segments cost in memory.

use crate::hosts::*;
use sinter_tcp::*;

/// Hands frames straight to the other stack.
struct Direct<'a>(&'a mut Stack, Micros);

impl Link for Direct<'_> {
    fn send(&mut self, frame: &Frame<'_>) -> Result<(), LinkFull> {
        let (mut bytes, mut length) = ([0; 1514], 0);
        for part in frame.parts {
            bytes[length..][..part.len()].copy_from_slice(part);
            length += part.len();
        }
        self.0.receive(self.1, &bytes[..length]);
        Ok(())
    }
}

fn connect(stacks: &mut [Stack; 2], count: u16) -> Vec<[ConnectionId; 2]> {
    let listener = stacks[0].listen(end(1, false, 80), 8, Options::default()).unwrap();
    let one = |port| {
        let client = stacks[1].connect(0, end(2, false, 1 + port), end(1, false, 80), Options::default()).unwrap();
        exchange(stacks, 0);
        [stacks[0].accept(listener).unwrap(), client]
    };
    (0..count).map(one).collect()
}

/// Sends `size` bytes each way.
fn converse([server, client]: &mut [Stack; 2], ids: [ConnectionId; 2], size: usize, now: Micros) {
    let pass = |from: &mut Stack, writer, to: &mut Stack, reader| {
        assert_eq!(from.write(writer, size, false, |room| Ok::<_, Error>(room.len())), Ok(size));
        from.transmit(now, &mut Direct(to, now)).unwrap();
        assert_eq!(to.read(reader, size, |run| Ok::<_, Error>(run.len())), Ok(size));
        to.set_quick_ack(reader, true).unwrap();
        to.transmit(now, &mut Direct(from, now)).unwrap();
        while to.next_event().is_some() {}
    };
    pass(client, ids[1], server, ids[0]);
    pass(server, ids[0], client, ids[1]);
}

#[test]
fn an_idle_connection_takes_under_a_kibibyte_and_no_timer() {
    let mut stacks = [1, 2].map(|host| Stack::new(config(host)));
    let used = allocation_counter::measure(|| {
        for ids in connect(&mut stacks, 1000) {
            converse(&mut stacks, ids, 10_000, 0);
        }
        exchange(&mut stacks, 10 * SECOND);
    });
    assert!(used.bytes_current / 2000 < 1024, "{used:?}");
    assert_eq!(stacks.map(|stack| stack.deadline()), [None; 2]);
}

#[test]
fn steady_traffic_allocates_nothing() {
    let mut stacks = [1, 2].map(|host| Stack::new(config(host)));
    let connections = connect(&mut stacks, 10);
    let mut round = |now| connections.iter().for_each(|&ids| converse(&mut stacks, ids, 9000, now));
    round(MS);
    assert_eq!(allocation_counter::measure(|| (2..50).for_each(|n| round(n * MS))).count_total, 0);
}

#[test]
fn a_buffer_that_is_nearly_drained_shrinks() {
    let mut stacks = [1, 2].map(|host| Stack::new(config(host)));
    let [server, client] = connect(&mut stacks, 1)[0];
    assert_eq!(write(&mut stacks[1], client, &[5; 100_000]), Ok(100_000));
    exchange(&mut stacks, 0);
    assert_eq!(read(&mut stacks[0], server, 99_999).unwrap().len(), 99_999);
    exchange(&mut stacks, 10 * SECOND);
    assert!(stacks[0].buffer_bytes() <= 4096);
    assert_eq!(read(&mut stacks[0], server, 9), Ok(vec![5]));
}
