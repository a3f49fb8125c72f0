//! The steering program. It finds the local end of a packet, and takes the packet if the steering table lists that end.
//!
//! The local end is the destination of a TCP or UDP packet, or the source of the one that an ICMP error quotes.
//! The other end is the peer, which must be allowed, and on a narrowed port listed too. All else goes on to the kernel,
//! fragments and packets with IPv6 extension headers included.

use super::assembler::Condition::{Above, AnyBit, Below, Equal, Unequal};
use super::assembler::Operation::{Add, And, Move, ShiftLeft};
use super::assembler::Width::{Byte, Half, Word};
use super::assembler::{Assembler, Instruction, Label, Register};
use crate::types::Protocol;
use alloc::vec::Vec;

const RESULT: Register = Register(0);
const ARGUMENTS: [Register; 3] = [Register(1), Register(2), Register(3)];
const SCRATCH: Register = Register(2);
const CONTEXT: Register = Register(6);
const CURSOR: Register = Register(7);
const END: Register = Register(8);
const PROTOCOL: Register = Register(9);
const STACK: Register = Register(10);

/// Where a [`Key`](super::steering::Key) is built on the stack.
const KEY: i16 = -24;
const KEY_PORT: i16 = KEY + 16;
const KEY_PROTOCOL: i16 = KEY + 18;

/// Where a [`Peer`](super::steering::Peer) is built on the stack.
const PEER: i16 = -48;
const PEER_PORT: i16 = PEER + 2;
const PEER_VERSION: i16 = PEER + 4;
const PEER_ADDRESS: i16 = PEER + 8;

/// The third word of an IPv4-mapped address, as the program loads it.
const MAPPED: i32 = i32::from_ne_bytes([0, 0, 0xff, 0xff]);

const XDP_DROP: i32 = 1;
const XDP_PASS: i32 = 2;
const TCX_NEXT: i32 = -1;
const TCX_PASS: i32 = 0;
const PACKET_OTHERHOST: i32 = 3;
const MAP_LOOKUP_ELEM: i32 = 1;
const SKB_CHANGE_TYPE: i32 = 32;
const SKB_PULL_DATA: i32 = 39;
const REDIRECT_MAP: i32 = 51;

// Fields of `__sk_buff`.
const SKB_LENGTH: i16 = 0;
const SKB_MARK: i16 = 8;
const SKB_VLAN_PRESENT: i16 = 20;
const SKB_DATA: i16 = 76;
const SKB_DATA_END: i16 = 80;
const SKB_GSO_SIZE: i16 = 176;

/// The most that the program reads of a packet: an ICMP error, with options in both IP headers.
const HEADERS_BYTES: i32 = 14 + 60 + 8 + 60 + 8;

fn big_endian(value: u16) -> i32 {
    value.to_be().into()
}

/// How the packets that the program takes get to the pod.
#[derive(Clone, Copy)]
pub enum Delivery {
    /// From XDP, to the queue's socket in the map with this descriptor.
    Redirect(i32),
    /// From traffic control, to the packet sockets that look for this mark.
    Mark(u32),
}

/// What the program is built around.
pub struct Parameters {
    /// The descriptors of the maps. Without one of peers, all are allowed.
    pub table: i32,
    pub flows: i32,
    pub peers: Option<i32>,
    /// The longest UDP datagram, with its header, that the sockets can take. The kernel delivers longer ones.
    pub longest_datagram: i32,
}

pub fn build(
    &Parameters { table, flows, peers, longest_datagram }: &Parameters,
    delivery: Delivery,
) -> Vec<Instruction> {
    let mut program = Program::default();
    program.code.compute(Move, CONTEXT, ARGUMENTS[0]);
    match delivery {
        Delivery::Redirect(_) => program.open_frame(),
        Delivery::Mark(_) => program.open_socket_buffer(),
    }
    program.find_ends(longest_datagram);
    program.check_table(table);
    program.check_flow(flows);
    if let Some(peers) = peers {
        program.check_peer(peers);
    }
    let to_kernel = match delivery {
        Delivery::Redirect(sockets) => program.redirect(sockets),
        Delivery::Mark(mark) => program.mark(mark),
    };
    let Program { mut code, pass, .. } = program;
    code.exit();
    code.place(pass);
    code.compute(Move, RESULT, to_kernel);
    code.exit();
    code.finish()
}

#[derive(Default)]
struct Program {
    code: Assembler,
    pass: Label,
}

impl Program {
    /// Sets the cursor and the end from an `xdp_md`.
    fn open_frame(&mut self) {
        self.code.load(Word, CURSOR, CONTEXT, 0); // data
        self.code.load(Word, END, CONTEXT, 4); // data_end
    }

    /// Sets the cursor and the end from a `__sk_buff`, whose headers may first have to be put in one piece.
    fn open_socket_buffer(&mut self) {
        let mut is_short = Label::default();
        self.code.load(Word, SCRATCH, CONTEXT, SKB_VLAN_PRESENT);
        self.code.jump_if(SCRATCH, Unequal, 0, &mut self.pass);
        self.code.load(Word, ARGUMENTS[1], CONTEXT, SKB_LENGTH);
        self.code.jump_if(ARGUMENTS[1], Below, HEADERS_BYTES, &mut is_short);
        self.code.compute(Move, ARGUMENTS[1], HEADERS_BYTES);
        self.code.place(is_short);
        self.code.call(SKB_PULL_DATA);
        self.code.load(Word, CURSOR, CONTEXT, SKB_DATA);
        self.code.load(Word, END, CONTEXT, SKB_DATA_END);
    }

    /// Takes the packet. This and the next return the hook's verdict for a packet that is not taken.
    fn redirect(&mut self, sockets: i32) -> i32 {
        self.code.load_map(ARGUMENTS[0], sockets);
        self.code.load(Word, ARGUMENTS[1], CONTEXT, 16); // xdp_md.rx_queue_index
        self.code.compute(Move, ARGUMENTS[2], XDP_DROP); // If that queue has no socket.
        self.code.call(REDIRECT_MAP);
        XDP_PASS
    }

    /// The kernel's IP drops a packet for another host, and packet sockets still get it.
    fn mark(&mut self, mark: u32) -> i32 {
        let mut take = Label::default();
        // Datagrams that travel as one packet have to be cut apart by the kernel.
        self.code.load(Half, SCRATCH, STACK, KEY_PROTOCOL);
        self.code.jump_if(SCRATCH, Equal, Protocol::Tcp as i32, &mut take);
        self.code.load(Word, SCRATCH, CONTEXT, SKB_GSO_SIZE);
        self.code.jump_if(SCRATCH, Unequal, 0, &mut self.pass);
        self.code.place(take);
        self.code.compute(Move, SCRATCH, mark as i32);
        self.code.store(Word, CONTEXT, SKB_MARK, SCRATCH);
        self.code.compute(Move, ARGUMENTS[0], CONTEXT);
        self.code.compute(Move, ARGUMENTS[1], PACKET_OTHERHOST);
        self.code.call(SKB_CHANGE_TYPE);
        self.code.compute(Move, RESULT, TCX_PASS);
        TCX_NEXT
    }

    /// Fills in the key and the peer.
    fn find_ends(&mut self, longest_datagram: i32) {
        let [mut ipv6, mut source, mut destination, mut found, mut known] = Default::default();
        self.need(14);
        self.code.load(Half, SCRATCH, CURSOR, 12);
        self.code.compute(Add, CURSOR, 14);
        self.code.jump_if(SCRATCH, Equal, big_endian(0x86dd), &mut ipv6);
        self.code.jump_if(SCRATCH, Unequal, big_endian(0x0800), &mut self.pass);

        self.ipv4_header(16, 12);
        self.code.jump_if(PROTOCOL, Unequal, 1, &mut destination);
        self.icmp_error(&[3, 11, 12]);
        self.ipv4_header(12, 16);
        self.code.jump(&mut source);

        self.code.place(ipv6);
        self.ipv6_header(24, 8);
        self.code.jump_if(PROTOCOL, Unequal, 58, &mut destination);
        self.icmp_error(&[1, 2, 3, 4]);
        self.ipv6_header(8, 24);

        self.code.place(source);
        self.ports(0, 2);
        self.code.jump(&mut found);
        self.code.place(destination);
        self.ports(2, 0);
        self.code.jump_if(PROTOCOL, Unequal, Protocol::Udp as i32, &mut found);
        self.check_datagram(longest_datagram);

        self.code.place(found);
        self.code.jump_if(PROTOCOL, Equal, Protocol::Tcp as i32, &mut known);
        self.code.jump_if(PROTOCOL, Unequal, Protocol::Udp as i32, &mut self.pass);
        self.code.place(known);
        self.code.store(Half, STACK, KEY_PROTOCOL, PROTOCOL);
    }

    /// Goes on only if the key is listed, or if both its address and its port's wildcard are.
    fn check_table(&mut self, table: i32) {
        let mut take = Label::default();
        self.look_up(table, KEY);
        self.code.jump_if(RESULT, Unequal, 0, &mut take);

        let port_and_protocol = PROTOCOL;
        self.code.load(Word, port_and_protocol, STACK, KEY_PORT);
        self.code.store(Word, STACK, KEY_PORT, 0);
        self.look_up(table, KEY);
        self.code.jump_if(RESULT, Equal, 0, &mut self.pass);

        self.code.load(Word, SCRATCH, RESULT, 0);
        self.code.store(Word, STACK, KEY + 8, SCRATCH);
        for offset in [0, 4, 12] {
            self.code.store(Word, STACK, KEY + offset, 0);
        }
        self.code.store(Word, STACK, KEY_PORT, port_and_protocol);
        self.look_up(table, KEY);
        self.code.jump_if(RESULT, Equal, 0, &mut self.pass);
        self.code.place(take);
    }

    /// Goes on only if the port that was found is whole, or the packet's flow is listed.
    fn check_flow(&mut self, flows: i32) {
        let mut take = Label::default();
        self.code.load(Word, SCRATCH, RESULT, 0);
        self.code.jump_if(SCRATCH, Equal, 0, &mut take);
        self.look_up(flows, PEER);
        self.code.jump_if(RESULT, Equal, 0, &mut self.pass);
        self.code.place(take);
    }

    /// Goes on only if the peer is in an allowed network.
    fn check_peer(&mut self, peers: i32) {
        self.code.store(Word, STACK, PEER, super::steering::Peer::BITS as i32);
        self.look_up(peers, PEER);
        self.code.jump_if(RESULT, Equal, 0, &mut self.pass);
    }

    /// Goes on only if the UDP header at the cursor gives a length of at most `longest`.
    fn check_datagram(&mut self, longest: i32) {
        self.need(8);
        self.code.load(Byte, SCRATCH, CURSOR, 4);
        self.code.compute(ShiftLeft, SCRATCH, 8);
        self.code.load(Byte, RESULT, CURSOR, 5);
        self.code.compute(Add, SCRATCH, RESULT);
        self.code.jump_if(SCRATCH, Above, longest, &mut self.pass);
    }

    fn look_up(&mut self, map: i32, key: i16) {
        self.code.load_map(ARGUMENTS[0], map);
        self.code.compute(Move, ARGUMENTS[1], STACK);
        self.code.compute(Add, ARGUMENTS[1], i32::from(key));
        self.code.call(MAP_LOOKUP_ELEM);
    }

    /// Goes on only if `bytes` more follow the cursor.
    fn need(&mut self, bytes: i32) {
        self.code.compute(Move, SCRATCH, CURSOR);
        self.code.compute(Add, SCRATCH, bytes);
        self.code.jump_if(SCRATCH, Above, END, &mut self.pass);
    }

    /// Keeps the peer's address, which is the `bytes` at `offset` in a header of this IP version.
    fn keep_peer(&mut self, version: i32, offset: i16, bytes: i16) {
        self.code.store(Word, STACK, PEER_VERSION, version);
        for word in [0, 4, 8, 12] {
            if word < bytes {
                self.code.load(Word, SCRATCH, CURSOR, offset + word);
                self.code.store(Word, STACK, PEER_ADDRESS + word, SCRATCH);
            } else {
                self.code.store(Word, STACK, PEER_ADDRESS + word, 0);
            }
        }
    }

    /// Steps over an IPv4 header, keeping its protocol, the local address at `address` and the peer's at `peer`.
    fn ipv4_header(&mut self, address: i16, peer: i16) {
        self.need(20);
        self.keep_peer(4, peer, 4);
        self.code.load(Half, SCRATCH, CURSOR, 6);
        self.code.jump_if(SCRATCH, AnyBit, big_endian(0x3fff), &mut self.pass); // A fragment.
        for (offset, word) in [(0, 0), (4, 0), (8, MAPPED)] {
            self.code.store(Word, STACK, KEY + offset, word);
        }
        self.code.load(Word, SCRATCH, CURSOR, address);
        self.code.store(Word, STACK, KEY + 12, SCRATCH);
        self.code.load(Byte, PROTOCOL, CURSOR, 9);
        self.code.load(Byte, SCRATCH, CURSOR, 0);
        self.code.compute(And, SCRATCH, 0xf);
        self.code.compute(ShiftLeft, SCRATCH, 2);
        self.code.jump_if(SCRATCH, Below, 20, &mut self.pass);
        self.code.compute(Add, CURSOR, SCRATCH);
    }

    /// The same for IPv6.
    fn ipv6_header(&mut self, address: i16, peer: i16) {
        self.need(40);
        self.keep_peer(6, peer, 16);
        for offset in [0, 4, 8, 12] {
            self.code.load(Word, SCRATCH, CURSOR, address + offset);
            self.code.store(Word, STACK, KEY + offset, SCRATCH);
        }
        self.code.load(Byte, PROTOCOL, CURSOR, 6);
        self.code.compute(Add, CURSOR, 40);
    }

    /// Steps over an ICMP header, if its type is one of `types`.
    fn icmp_error(&mut self, types: &[i32]) {
        let mut is_error = Label::default();
        self.need(8);
        self.code.load(Byte, SCRATCH, CURSOR, 0);
        for &kind in types {
            self.code.jump_if(SCRATCH, Equal, kind, &mut is_error);
        }
        self.code.jump(&mut self.pass);
        self.code.place(is_error);
        self.code.compute(Add, CURSOR, 8);
    }

    /// Keeps the local port at `local`, and the peer's at `peer`.
    fn ports(&mut self, local: i16, peer: i16) {
        self.need(4);
        self.code.load(Half, SCRATCH, CURSOR, local);
        self.code.store(Half, STACK, KEY_PORT, SCRATCH);
        self.code.store(Half, STACK, PEER, SCRATCH);
        self.code.load(Half, SCRATCH, CURSOR, peer);
        self.code.store(Half, STACK, PEER_PORT, SCRATCH);
    }
}
