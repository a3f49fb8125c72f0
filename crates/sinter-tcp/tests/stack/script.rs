//! Drives one stack with segments written as text, and checks what it sends.
//!
//! A segment is its flags (`S`, `F`, `R`, `E` for ECE, `W` for CWR, `.` for ACK), `START:END` or `START`, and any of `ack=N`, `win=N`,
//! `sack=A:B,C:D`, `mss=N`, `ws=N`, `sackok`, `ts=N`, `echo=N` and `ce`. Numbers count from each side's SYN. What the stack sends is
//! compared in its flags, range, `ack` and `sack`, and in `win` where the script gives one.

use crate::hosts::{self, *};
use sinter_tcp::*;
use smoltcp::wire::{
    Icmpv4Packet, IpProtocol, Ipv4Packet, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber, TcpTimestampRepr,
};
use std::net::SocketAddr;

/// Close to the wrap, so that every script crosses it.
const PEER_SYN: u32 = u32::MAX - 1500;
pub const USUAL: &str = "mss=1000 sackok ws=0";

pub struct Script {
    pub stack: Stack,
    pub now: Micros,
    pub listener: ListenerId,
    pub id: Option<ConnectionId>,
    pub peer: SocketAddr,
    pub our_syn: u32,
    /// The last frame that the stack sent.
    pub last: Vec<u8>,
    sent: Vec<Vec<u8>>,
}

impl Script {
    /// A stack that listens on port 80.
    pub fn listening(config: Config, backlog: usize) -> Self {
        let mut stack = Stack::new(config);
        let listener = stack.listen("0.0.0.0:80".parse().unwrap(), backlog, Options::default()).unwrap();
        Self {
            stack,
            now: SECOND,
            listener,
            id: None,
            peer: end(2, false, 5000),
            our_syn: 0,
            last: vec![],
            sent: vec![],
        }
    }

    /// An accepted connection with a round trip of 10 ms, whose peer offered `options`.
    pub fn established(options: &str) -> Self {
        let mut script = Self::listening(config(1), 8);
        script.send(&format!("S 0 {options}")).expect(&["S. 0 ack=1"]).wait(10 * MS).send(". 1 ack=1").accept();
        script
    }

    /// A connection that has sent its SYN.
    pub fn connecting() -> Self {
        let mut script = Self::listening(config(1), 8);
        script.stack.set_neighbour(script.now, script.peer.ip(), mac(2));
        script.id = script.stack.connect(script.now, end(1, false, 80), script.peer, Options::default()).ok();
        script.expect(&["S 0"]);
        script
    }

    pub fn id(&self) -> ConnectionId {
        self.id.unwrap()
    }

    pub fn info(&self) -> Info {
        self.stack.info(self.id()).unwrap()
    }

    pub fn accept(&mut self) -> &mut Self {
        assert_eq!(events(&mut self.stack), [Event::Listener(self.listener)]);
        self.id = Some(self.stack.accept(self.listener).unwrap());
        self
    }

    pub fn call(&mut self, call: impl FnOnce(&mut Stack, ConnectionId) -> Result<(), Error>) -> &mut Self {
        call(&mut self.stack, self.id.unwrap()).unwrap();
        self
    }

    pub fn set(&mut self, options: Options) -> &mut Self {
        self.call(|stack, id| stack.set_options(id, options))
    }

    pub fn write(&mut self, length: usize) -> &mut Self {
        assert_eq!(hosts::write(&mut self.stack, self.id.unwrap(), &vec![7; length]), Ok(length));
        self
    }

    pub fn read(&mut self) -> Result<Vec<u8>, Error> {
        hosts::read(&mut self.stack, self.id.unwrap(), usize::MAX)
    }

    /// The frame for a segment of the peer's. Each byte of payload is its own sequence number.
    pub fn frame(&self, text: &str) -> Vec<u8> {
        let number = |text: &str| text.parse::<i64>().unwrap() as u32;
        let pair = |text: &str| {
            text.split_once(':').map_or_else(|| (number(text), number(text)), |(a, b)| (number(a), number(b)))
        };
        let words: Vec<_> = text.split(' ').collect();
        let value = |name: &str| words.iter().find_map(|word| word.strip_prefix(name));
        let ours = |offset: u32| self.our_syn.wrapping_add(offset);
        let (start, stop) = pair(words[1]);
        let mut sacks = value("sack=").into_iter().flat_map(|list| list.split(',')).map(pair);
        let controls = [('S', TcpControl::Syn), ('F', TcpControl::Fin), ('R', TcpControl::Rst)];
        let tcp = TcpRepr {
            src_port: self.peer.port(),
            dst_port: 80,
            control: controls.iter().find(|it| words[0].contains(it.0)).map_or(TcpControl::None, |it| it.1),
            seq_number: TcpSeqNumber(PEER_SYN.wrapping_add(start) as i32),
            ack_number: value("ack=").map(|ack| TcpSeqNumber(ours(number(ack)) as i32)),
            window_len: value("win=").map_or(65535, number) as u16,
            window_scale: value("ws=").map(|scale| number(scale) as u8),
            max_seg_size: value("mss=").map(|size| number(size) as u16),
            sack_permitted: value("sackok").is_some(),
            sack_ranges: std::array::from_fn(|_| sacks.next().map(|(from, to)| (ours(from), ours(to)))),
            timestamp: value("ts=").map(|time| TcpTimestampRepr::new(number(time), value("echo=").map_or(0, number))),
            payload: &(start..stop).map(|sequence| sequence as u8).collect::<Vec<_>>(),
        };
        let mut bytes = vec![0; tcp.buffer_len()];
        let (source, destination) = (self.peer.ip().into(), ip(1, false).into());
        let mut packet = TcpPacket::new_unchecked(&mut bytes);
        tcp.emit(&mut packet, &source, &destination, &Default::default());
        packet.set_ece(words[0].contains('E'));
        packet.set_cwr(words[0].contains('W'));
        packet.fill_checksum(&source, &destination);
        let mut frame = frame_to_us(self.peer.ip(), IpProtocol::Tcp, &bytes);
        if words.contains(&"ce") {
            let mut ip = Ipv4Packet::new_unchecked(&mut frame[14..]);
            ip.set_ecn(3);
            ip.fill_checksum();
        }
        frame
    }

    pub fn send(&mut self, text: &str) -> &mut Self {
        self.stack.receive(self.now, &self.frame(text));
        self
    }

    /// Sends an ICMP "unreachable" that quotes the stack's last segment.
    pub fn send_icmp(&mut self, code: u8, mtu: u16) -> &mut Self {
        let mut bytes = [&[3, code, 0, 0, 0, 0][..], &mtu.to_be_bytes(), &self.last[14..42]].concat();
        Icmpv4Packet::new_unchecked(&mut bytes).fill_checksum();
        self.stack.receive(self.now, &frame_to_us(ip(9, false), IpProtocol::Icmp, &bytes));
        self
    }

    /// Lets time pass, calling the stack only when it has asked to be called.
    pub fn wait(&mut self, time: Micros) -> &mut Self {
        let until = self.now + time;
        while self.now < until {
            self.sent.extend(sent_by(&mut self.stack, self.now));
            self.now = self.stack.deadline().unwrap_or(until).clamp(self.now + 1, until);
        }
        self.sent.extend(sent_by(&mut self.stack, self.now));
        self
    }

    fn describe(&mut self, frame: Vec<u8>, with_window: bool) -> String {
        let (source, destination) = addresses(&frame);
        let packet = TcpPacket::new_checked(&frame[34..]).unwrap();
        let tcp = TcpRepr::parse(&packet, &source, &destination, &Default::default()).unwrap();
        if packet.syn() {
            self.our_syn = tcp.seq_number.0 as u32;
        }
        let flags = [
            (packet.syn(), "S"),
            (packet.fin(), "F"),
            (packet.rst(), "R"),
            (packet.ece(), "E"),
            (packet.cwr(), "W"),
            (packet.ack(), "."),
        ];
        let flags: String = flags.iter().filter(|it| it.0).map(|it| it.1).collect();
        let start = (tcp.seq_number.0 as u32).wrapping_sub(self.our_syn) as usize;
        let theirs = |number: u32| number.wrapping_sub(PEER_SYN);
        let sacks = tcp.sack_ranges.iter().flatten().map(|&(from, to)| format!("{}:{}", theirs(from), theirs(to)));
        let parts = [
            Some(format!("{flags} {start}")),
            (!tcp.payload.is_empty()).then(|| format!(":{}", start + tcp.payload.len())),
            tcp.ack_number.map(|ack| format!(" ack={}", theirs(ack.0 as u32))),
            tcp.sack_ranges[0].map(|_| format!(" sack={}", sacks.collect::<Vec<_>>().join(","))),
            with_window.then(|| format!(" win={}", tcp.window_len)),
        ];
        self.last = frame;
        parts.into_iter().flatten().collect()
    }

    /// The options of the last segment that the stack sent: its maximum segment size and its timestamp.
    pub fn last_options(&self) -> (Option<u16>, Option<u32>) {
        let (source, destination) = addresses(&self.last);
        let packet = TcpPacket::new_unchecked(&self.last[34..]);
        let tcp = TcpRepr::parse(&packet, &source, &destination, &Default::default()).unwrap();
        (tcp.max_seg_size, tcp.timestamp.map(|it| it.tsval))
    }

    /// The TCP segments that were sent since the last look.
    pub fn segments(&mut self, with_window: bool) -> Vec<String> {
        let frames = std::mem::take(&mut self.wait(0).sent).into_iter().filter(|frame| frame[12..14] == [8, 0]);
        frames.map(|frame| self.describe(frame, with_window)).collect()
    }

    #[track_caller]
    pub fn expect(&mut self, expected: &[&str]) -> &mut Self {
        assert_eq!(self.segments(expected.iter().any(|text| text.contains("win="))), expected);
        self
    }

    /// Expects silence until a millisecond before `time`, and `expected` by a millisecond after.
    #[track_caller]
    pub fn expect_after(&mut self, time: Micros, expected: &[&str]) -> &mut Self {
        self.wait(time - MS).expect(&[]).wait(2 * MS).expect(expected)
    }
}
