//! TCP headers and options.

use super::{ECN_BITS, Envelope, Flow, Packet};
use crate::{Checksums, Frame, Link, LinkFull, Segmentation};
use smoltcp::wire::{IpProtocol, TCP_HEADER_LEN, TcpOption, TcpPacket, TcpSeqNumber, checksum};

/// What the timestamp option takes from each segment, padding included.
pub const TIMESTAMP_BYTES: u16 = 12;
const FLAGS_OFFSET: usize = 13;
const MAX_WINDOW_SCALE: u8 = 14;

bitflags::bitflags! {
    /// The control bits that the stack acts on.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u8 {
        const FIN = 1;
        const SYN = 2;
        const RST = 4;
        const PSH = 8;
        const ACK = 16;
    }

    /// The control bits of RFC 3168.
    #[derive(Clone, Copy, Default)]
    pub struct EcnFlags: u8 {
        const ECE = 64;
        const CWR = 128;
    }
}

/// The timestamp option of RFC 7323.
#[derive(Clone, Copy)]
pub struct Timestamp {
    pub value: u32,
    pub echo: u32,
}

/// The options that only a SYN carries.
#[derive(Clone, Copy, Default)]
pub struct SynOptions {
    pub max_segment: Option<u16>,
    pub window_scale: Option<u8>,
    pub sack: bool,
}

impl SynOptions {
    /// The largest segment that the peer takes (RFC 9293, 3.7.1).
    pub fn segment_size(&self, flow: &Flow) -> u16 {
        self.max_segment.unwrap_or(if flow.local.is_ipv4() { 536 } else { 1220 })
    }
}

/// A TCP header without its ports.
#[derive(Clone, Copy, Default)]
pub struct Header {
    pub flags: Flags,
    pub ecn: EcnFlags,
    pub sequence: u32,
    pub ack: u32,
    pub window: u16,
    pub timestamp: Option<Timestamp>,
    pub sacks: [Option<(u32, u32)>; 3],
    pub syn: SynOptions,
}

impl Header {
    pub fn has(&self, flags: Flags) -> bool {
        self.flags.contains(flags)
    }

    /// Reads options up to the first that is malformed, as Linux does.
    fn read_options(&mut self, mut bytes: &[u8]) {
        while let Ok((rest, option)) = TcpOption::parse(bytes) {
            match option {
                TcpOption::EndOfList => break,
                TcpOption::MaxSegmentSize(size) => self.syn.max_segment = Some(size).filter(|&size| size != 0),
                TcpOption::WindowScale(scale) => self.syn.window_scale = Some(scale.min(MAX_WINDOW_SCALE)),
                TcpOption::SackPermitted => self.syn.sack = true,
                TcpOption::SackRange(sacks) => self.sacks = sacks,
                TcpOption::TimeStamp { tsval, tsecr } => self.timestamp = Some(Timestamp { value: tsval, echo: tsecr }),
                TcpOption::NoOperation | TcpOption::Unknown { .. } => {}
            }
            bytes = rest;
        }
    }

    /// Writes the options, each padded in front to a multiple of four bytes, and returns their length.
    fn write_options(&self, bytes: &mut [u8; 40]) -> usize {
        let mut length = 0;
        let mut put = |option: TcpOption| {
            let end = length + option.buffer_len().next_multiple_of(4);
            option.emit(&mut bytes[end - option.buffer_len()..end]);
            length = end;
        };
        if let Some(Timestamp { value, echo }) = self.timestamp {
            put(TcpOption::TimeStamp { tsval: value, tsecr: echo });
        }
        if self.has(Flags::SYN) {
            self.syn.max_segment.map(TcpOption::MaxSegmentSize).into_iter().for_each(&mut put);
            self.syn.window_scale.map(TcpOption::WindowScale).into_iter().for_each(&mut put);
            self.syn.sack.then_some(TcpOption::SackPermitted).into_iter().for_each(&mut put);
        } else if self.sacks[0].is_some() {
            put(TcpOption::SackRange(self.sacks));
        }
        length
    }

    /// Sends a segment. One with more than `segment_size` bytes of payload is left to the link to cut up.
    pub fn send(
        &self,
        envelope: &Envelope,
        flow: &Flow,
        [first, second]: [&[u8]; 2],
        segment_size: usize,
        link: &mut impl Link,
    ) -> Result<(), LinkFull> {
        const NO_OPERATION: u8 = 1;
        let mut options = [NO_OPERATION; 40];
        let header_bytes = TCP_HEADER_LEN + self.write_options(&mut options);
        let payload_bytes = first.len() + second.len();
        let mut headers = envelope.headers(IpProtocol::Tcp, header_bytes + payload_bytes, None);
        let segmentation = (payload_bytes > segment_size).then(|| Segmentation {
            ipv6: flow.local.is_ipv6(),
            transport_offset: headers.bytes().len() as u16,
            payload_offset: (headers.bytes().len() + header_bytes) as u16,
            segment_size: segment_size as u16,
        });

        let bytes = headers.grow(header_bytes);
        bytes[FLAGS_OFFSET] = self.flags.bits() | self.ecn.bits();
        bytes[TCP_HEADER_LEN..].copy_from_slice(&options[..header_bytes - TCP_HEADER_LEN]);
        let mut tcp = TcpPacket::new_unchecked(bytes);
        tcp.set_src_port(flow.local_port);
        tcp.set_dst_port(flow.remote_port);
        tcp.set_seq_number(TcpSeqNumber(self.sequence as i32));
        tcp.set_ack_number(TcpSeqNumber(self.ack as i32));
        tcp.set_header_len(header_bytes as u8);
        tcp.set_window_len(self.window);

        let mut sum = envelope.pseudo_sum(IpProtocol::Tcp, header_bytes + payload_bytes);
        if segmentation.is_none() {
            // A run that starts at an odd offset adds up with its bytes swapped (RFC 1071).
            let tail = checksum::data(second).rotate_left(8 * (first.len() as u32 % 2));
            sum = !checksum::combine(&[sum, checksum::data(tcp.as_ref()), checksum::data(first), tail]);
        }
        tcp.set_checksum(sum);
        link.send(&Frame { parts: [headers.bytes(), first, second], segmentation })
    }

    /// Sends a segment with no payload.
    pub fn send_bare(&self, envelope: &Envelope, flow: &Flow, link: &mut impl Link) -> Result<(), LinkFull> {
        self.send(envelope, flow, [&[], &[]], 0, link)
    }
}

/// A segment that has arrived.
pub struct Segment<'a> {
    pub flow: Flow,
    pub header: Header,
    pub payload: &'a [u8],
    /// Whether a router has marked its packet.
    pub met_congestion: bool,
}

impl<'a> Segment<'a> {
    pub fn parse(packet: &Packet<'a>, checksums: Checksums) -> Option<Self> {
        let tcp = TcpPacket::new_checked(packet.payload).ok()?;
        if tcp.src_port() == 0 || !packet.has_good_checksum(tcp.checksum(), checksums) {
            return None;
        }
        let mut header = Header {
            flags: Flags::from_bits_truncate(packet.payload[FLAGS_OFFSET]),
            ecn: EcnFlags::from_bits_truncate(packet.payload[FLAGS_OFFSET]),
            sequence: tcp.seq_number().0 as u32,
            ack: tcp.ack_number().0 as u32,
            window: tcp.window_len(),
            ..Header::default()
        };
        header.read_options(tcp.options());
        let Envelope { source: remote, destination: local, .. } = packet.envelope;
        let flow = Flow { local, remote, local_port: tcp.dst_port(), remote_port: tcp.src_port() };
        let met_congestion = packet.envelope.traffic_class & ECN_BITS == ECN_BITS;
        Some(Self { flow, header, payload: tcp.payload(), met_congestion })
    }

    /// How many sequence numbers the segment takes.
    pub fn length(&self) -> u32 {
        self.payload.len() as u32 + u32::from(self.header.has(Flags::SYN)) + u32::from(self.header.has(Flags::FIN))
    }

    /// The reset that answers this segment where no connection wants it (RFC 9293, 3.10.7.1).
    pub fn refusal(&self) -> Option<Header> {
        if self.header.has(Flags::RST) {
            None
        } else if self.header.has(Flags::ACK) {
            Some(Header { flags: Flags::RST, sequence: self.header.ack, ..Header::default() })
        } else {
            let ack = self.header.sequence.wrapping_add(self.length());
            Some(Header { flags: Flags::RST | Flags::ACK, ack, ..Header::default() })
        }
    }
}
