//! A seeded network on a virtual clock, with a client and a server that send each other known bytes.

use crate::hosts::*;
use fastrand::Rng;
use sinter_tcp::*;
use smoltcp::wire::TcpPacket;
use std::collections::BTreeMap;

/// What the network does. Rates are for each thousand frames.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub loss: u32,
    pub duplication: u32,
    pub reordering: u32,
    /// Acknowledgements whose window is cut down on the way.
    pub shrinking: u32,
    pub delay: Micros,
    /// The share of reads that are put off, for each thousand.
    pub dawdling: u32,
    /// Whether SYNs lose their options, so that neither side uses SACK, scaling or timestamps.
    pub plain: bool,
}

/// One end of a connection. It acts only on events, so a lost event hangs the run.
#[derive(Default)]
struct Talker {
    written: usize,
    read: usize,
    wake_at: Option<Micros>,
    shut: bool,
    ended: bool,
}

type Tap = Box<dyn FnMut(&mut Stack, Micros, &[u8])>;

pub struct Network {
    pub stacks: [Stack; 2],
    pub now: Micros,
    pub finished: usize,
    /// Called with each frame that a stack is about to get.
    pub tap: Tap,
    /// Whether connections may fail or carry wrong bytes, because the tap forges segments.
    pub hostile: bool,
    rng: Rng,
    weather: Weather,
    data: Vec<u8>,
    talkers: BTreeMap<(usize, usize), (ConnectionId, Talker)>,
    in_flight: BTreeMap<(Micros, u64), (usize, Vec<u8>)>,
    frames: u64,
}

impl Network {
    /// Host 2 connects to host 1, and each end sends `bytes`. The seed picks family, offload and buffer sizes.
    pub fn new(seed: u64, weather: Weather, connections: u16, bytes: usize, now: Micros) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (ipv6, segmentation_offload) = (rng.bool(), rng.bool());
        let buffer_budget = if weather.dawdling > 0 && rng.bool() { 64 << 10 } else { 64 << 20 };
        let mut stacks = [1, 2].map(|host| Stack::new(Config { segmentation_offload, buffer_budget, ..config(host) }));
        let receive_buffer = (weather.dawdling > 0).then(|| rng.u32(2048..100_000));
        let options = Options { no_delay: rng.bool(), receive_buffer, ..Options::default() };
        stacks[0].listen(end(1, ipv6, 80), 128, options).unwrap();
        let mut connect = |port| stacks[1].connect(now, end(2, ipv6, 1000 + port), end(1, ipv6, 80), options).unwrap();
        let talkers = (0..connections).map(&mut connect).map(|id| ((1, id.index()), (id, Talker::default()))).collect();
        let data = (0..bytes).map(|n| (n % 251 + n / 251) as u8).collect();
        let (tap, in_flight) = (Box::new(|_: &mut Stack, _, _: &[u8]| ()), BTreeMap::new());
        Self { stacks, now, finished: 0, tap, hostile: false, rng, weather, data, talkers, in_flight, frames: 0 }
    }

    fn happens(&mut self, rate: u32) -> bool {
        self.rng.u32(..1000) < rate
    }

    fn tamper(&mut self, frame: &mut [u8]) {
        let ((source, destination), offset) = (addresses(frame), if frame[12] == 8 { 34 } else { 54 });
        let mut tcp = TcpPacket::new_unchecked(&mut frame[offset..]);
        if tcp.syn() && self.weather.plain {
            tcp.options_mut().fill(1);
        } else if !tcp.syn() && self.happens(self.weather.shrinking) {
            tcp.set_window_len(tcp.window_len().checked_shr(self.rng.u32(1..20)).unwrap_or(0));
        } else {
            return;
        }
        tcp.fill_checksum(&source, &destination);
    }

    fn carry(&mut self, to: usize, mut frame: Vec<u8>) {
        assert!(frame.len() <= 1514 || self.hostile);
        if frame[12..14] == [8, 0] && frame[23] == 6 || frame[12] == 0x86 && frame[20] == 6 {
            self.tamper(&mut frame);
            if self.happens(self.weather.loss) {
                return;
            }
        }
        for _ in 0..=u8::from(self.happens(self.weather.duplication)) {
            let late = if self.happens(self.weather.reordering) { self.rng.u64(..=3 * self.weather.delay) } else { 0 };
            self.frames += 1;
            self.in_flight.insert((self.now + self.weather.delay + late, self.frames), (to, frame.clone()));
        }
    }

    fn talk(&mut self, key: (usize, usize)) {
        let dawdles = self.happens(self.weather.dawdling);
        let (stack, (id, talker)) = (&mut self.stacks[key.0], self.talkers.get_mut(&key).unwrap());
        talker.wake_at = dawdles.then(|| self.now + self.rng.u64(..300 * MS));
        let mut failure = None;
        while talker.written < self.data.len() && failure.is_none() {
            let end = self.data.len().min(talker.written + self.rng.usize(1..50_000));
            failure = write(stack, *id, &self.data[talker.written..end]).map(|count| talker.written += count).err();
        }
        if talker.written == self.data.len() && !std::mem::replace(&mut talker.shut, true) {
            stack.shut_down_write(*id).unwrap();
        }
        failure = failure.filter(|&error| error != Error::WouldBlock);
        while !dawdles && !talker.ended && failure.is_none() {
            match read(stack, *id, self.rng.usize(1..50_000)) {
                Ok(bytes) => {
                    assert!(self.hostile || self.data[talker.read..].starts_with(&bytes));
                    (talker.read, talker.ended) = (talker.read + bytes.len(), bytes.is_empty());
                }
                Err(error) => failure = Some(error),
            }
        }
        failure = failure.filter(|&error| error != Error::WouldBlock);
        if talker.ended && talker.shut || failure.is_some() {
            assert!(self.hostile || failure.is_none() && talker.read == self.data.len(), "{failure:?}");
            stack.close(*id).unwrap();
            self.talkers.remove(&key);
            self.finished += 1;
        }
    }

    fn serve(&mut self, host: usize) {
        let due =
            self.talkers.iter().filter(|(key, it)| key.0 == host && it.1.wake_at.is_some_and(|at| at <= self.now));
        due.map(|(&key, _)| key).collect::<Vec<_>>().into_iter().for_each(|key| self.talk(key));
        loop {
            // A small link is often full.
            let mut tape = Tape { frames: Vec::new(), capacity: Some(self.rng.usize(1..64)) };
            let _ = self.stacks[host].transmit(self.now, &mut tape);
            tape.frames.into_iter().for_each(|frame| self.carry(1 - host, frame));
            while let Some(event) = self.stacks[host].next_event() {
                match event {
                    Event::Connection(id, _) => self.talk((host, id.index())),
                    Event::Listener(listener) => {
                        while let Ok(id) = self.stacks[host].accept(listener) {
                            self.talkers.insert((host, id.index()), (id, Talker::default()));
                            self.talk((host, id.index()));
                        }
                    }
                    _ => {}
                }
            }
            if !self.stacks[host].has_output() {
                return;
            }
        }
    }

    /// Moves on to the next moment at which anything happens, and returns whether there was one.
    pub fn step(&mut self) -> bool {
        (0..2).for_each(|host| self.serve(host));
        let arrival = self.in_flight.first_key_value().map(|(&(at, _), _)| at);
        let timers = self.stacks.iter().map(Stack::deadline).chain(self.talkers.values().map(|it| it.1.wake_at));
        let Some(next) = timers.chain([arrival]).flatten().min() else { return false };
        self.now = next.max(self.now + 1);
        while let Some(entry) = self.in_flight.first_entry().filter(|entry| entry.key().0 <= self.now) {
            let (to, frame) = entry.remove();
            (self.tap)(&mut self.stacks[to], self.now, &frame);
            self.stacks[to].receive(self.now, &frame);
        }
        true
    }
}
