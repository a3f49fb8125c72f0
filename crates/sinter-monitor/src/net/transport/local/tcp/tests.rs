//! The rules of a local connection, on a clock that the test moves.

use alloc::vec;
use alloc::vec::Vec;

use proptest::prelude::*;

use super::ends::{Ends, NS_PER_MS};
use super::{CLIENT, SERVER, Tuning};
use crate::abi::errno::{EAGAIN, ECONNRESET, EPIPE, ETIMEDOUT};
use crate::abi::{Events, NS_PER_SECOND, Result, Sink, Source};
use crate::net::transport::status::State;

fn connected(client: Tuning) -> Ends {
    let mut ends = Ends::default();
    ends.tune(CLIENT, client);
    assert!(ends.establish(Tuning::default(), 0));
    ends
}

fn write(ends: &mut Ends, own: usize, bytes: &[u8], now: u64) -> Result<usize> {
    ends.send(own, &mut Source::Monitor(bytes), false, now).map(|sent| sent.count)
}

fn read(ends: &mut Ends, own: usize, most: usize, now: u64) -> Result<(Vec<u8>, [Events; 2])> {
    let mut room = vec![0; most];
    let (count, events) = ends.receive(own, &mut Sink::Monitor(&mut room), (0, 0), None, || now)?;
    room.truncate(count);
    Ok((room, events))
}

fn fill(ends: &mut Ends, now: u64) -> usize {
    core::iter::from_fn(|| write(ends, CLIENT, &[7; 1 << 16], now).ok()).sum()
}

#[test]
fn a_close_with_unread_bytes_resets_the_peer() {
    let mut ends = connected(Tuning::default());
    write(&mut ends, CLIENT, b"x", 0).unwrap();
    ends.close(SERVER, false);
    assert_eq!(read(&mut ends, CLIENT, 1, 0), Err(ECONNRESET));
    assert_eq!(write(&mut ends, CLIENT, b"x", 0), Err(EPIPE));
}

#[test]
fn a_fin_waits_behind_unsent_bytes() {
    let mut ends = connected(Tuning::default());
    let total = fill(&mut ends, 0);
    ends.shut_down(CLIENT, false, true);
    assert_eq!([CLIENT, SERVER].map(|own| ends.state(own)), [State::FinWait1, State::Established]);
    assert!(!ends.readiness(SERVER).contains(Events::RDHUP));
    let (_, [to_reader, _]) = read(&mut ends, SERVER, total - 1, 0).unwrap();
    assert!(to_reader.contains(Events::IN) && ends.readiness(SERVER).contains(Events::RDHUP));
    assert_eq!([CLIENT, SERVER].map(|own| ends.state(own)), [State::FinWait2, State::CloseWait]);
}

#[test]
fn a_stalled_writer_times_out_and_a_slow_one_does_not() {
    let mut ends = connected(Tuning { user_timeout_ms: 500, ..Tuning::default() });
    fill(&mut ends, 0);
    read(&mut ends, SERVER, 1000, 600 * NS_PER_MS).unwrap();
    assert_eq!(ends.expire(700 * NS_PER_MS), ([Events::empty(); 2], Some(1300 * NS_PER_MS)));
    let delivered = ends.status(SERVER, 0).unread;
    assert_eq!(ends.expire(1300 * NS_PER_MS), ([Events::all(); 2], None));
    assert_eq!(write(&mut ends, CLIENT, b"x", 0), Err(ETIMEDOUT));
    assert_eq!(read(&mut ends, SERVER, 4 << 20, 0).unwrap().0.len(), delivered);
    assert_eq!(read(&mut ends, SERVER, 1, 0), Err(ECONNRESET));
}

#[test]
fn delivered_bytes_never_time_out() {
    let mut ends = connected(Tuning { user_timeout_ms: 1, ..Tuning::default() });
    write(&mut ends, CLIENT, &[0; 50_000], 0).unwrap();
    assert_eq!(ends.expire(100 * NS_PER_SECOND), ([Events::empty(); 2], None));
}

#[test]
fn a_handshake_ends_when_linux_would_give_up() {
    let limit = |tuning| {
        let mut ends = Ends::default();
        ends.tune(CLIENT, tuning);
        let deadline = ends.limit_handshake(0);
        assert_eq!(ends.expire(deadline - 1).1, Some(deadline));
        ends.expire(deadline);
        assert_eq!(ends.sides[CLIENT].error, Some(ETIMEDOUT));
        assert!(!ends.establish(Tuning::default(), deadline));
        deadline / NS_PER_MS
    };
    assert_eq!(limit(Tuning::default()), 127_000);
    assert_eq!(limit(Tuning { syn_retries: 1, ..Tuning::default() }), 3000);
    assert_eq!(limit(Tuning { user_timeout_ms: 250, ..Tuning::default() }), 250);
}

#[test]
fn a_paced_writer_keeps_its_rate() {
    for most_rate in [100_000, 3_000_000, 500_000_000] {
        let (mut ends, mut now, mut total) = (connected(Tuning { most_rate, ..Tuning::default() }), 0, 0);
        while total < most_rate.min(40_000_000) * 4 {
            match write(&mut ends, CLIENT, &[0; 1 << 16], now) {
                Ok(count) => total += read(&mut ends, SERVER, count, now).unwrap().0.len() as u64,
                Err(errno) => {
                    assert!(errno == EAGAIN && !ends.readiness(CLIENT).contains(Events::OUT));
                    now = ends.deadline(CLIENT, now).unwrap();
                    assert!(ends.expire(now).0[CLIENT].contains(Events::OUT));
                }
            }
        }
        let allowed = most_rate * now / NS_PER_SECOND;
        assert!((allowed..allowed + most_rate / 50 + (1 << 17)).contains(&(total + 1000)), "{total} by {now}");
    }
}

#[test]
fn idle_times_count_from_the_last_data() {
    let mut ends = connected(Tuning::default());
    write(&mut ends, CLIENT, b"x", 100 * NS_PER_MS).unwrap();
    let status = ends.status(SERVER, 500 * NS_PER_MS);
    assert_eq!((status.incoming.idle_ms, status.incoming.data_segments), (400, 1));
    assert_eq!((status.outgoing.idle_ms, status.outgoing.data_segments), (500, 0));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(60))]

    /// Bytes come in order, each is counted in one queue, and whoever was refused is told when that has changed.
    #[test]
    fn bytes_are_kept_and_counted(
        send_bytes in 4608..300_000u32,
        steps in prop::collection::vec((any::<bool>(), 1..200_000usize), 1..40),
    ) {
        let pattern = (0..=250).collect::<Vec<u8>>().repeat(800);
        let (mut ends, mut queued) = (connected(Tuning { send_bytes, ..Tuning::default() }), Vec::new());
        for (is_write, size) in steps {
            let was_writable = ends.readiness(CLIENT).contains(Events::OUT);
            if is_write {
                let count = write(&mut ends, CLIENT, &pattern[..size], 0).unwrap_or(0);
                prop_assert!(count != 0 || !was_writable);
                queued.extend_from_slice(&pattern[..count]);
            } else if let Ok((bytes, [_, to_writer])) = read(&mut ends, SERVER, size, 0) {
                prop_assert!(bytes == queued.drain(..size.min(queued.len())).as_slice());
                prop_assert!(was_writable || to_writer.contains(Events::OUT) == ends.readiness(CLIENT).contains(Events::OUT));
            }
            prop_assert_eq!(ends.status(CLIENT, 0).unacknowledged + ends.status(SERVER, 0).unread, queued.len());
            prop_assert_eq!(ends.readiness(SERVER).contains(Events::IN), !queued.is_empty());
        }
    }
}
