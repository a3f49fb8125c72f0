//! The XDP program. It finds the local end of a packet, and takes the packet if the steering table lists that end.
//!
//! The local end is the destination of a TCP or UDP packet, or the source of the one that an ICMP error quotes.
//! All else goes on to the kernel, fragments and packets with IPv6 extension headers included.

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

/// The third word of an IPv4-mapped address, as the program loads it.
const MAPPED: i32 = i32::from_ne_bytes([0, 0, 0xff, 0xff]);

const XDP_DROP: i32 = 1;
const XDP_PASS: i32 = 2;
const MAP_LOOKUP_ELEM: i32 = 1;
const REDIRECT_MAP: i32 = 51;

fn big_endian(value: u16) -> i32 {
    value.to_be().into()
}

/// Builds the program around the descriptors of its two maps.
pub fn build(table: i32, sockets: i32) -> Vec<Instruction> {
    let mut program = Program::default();
    program.find_local_end();
    program.check_table(table);
    let Program { mut code, pass } = program;
    code.load_map(ARGUMENTS[0], sockets);
    code.load(Word, ARGUMENTS[1], CONTEXT, 16); // xdp_md.rx_queue_index
    code.compute(Move, ARGUMENTS[2], XDP_DROP); // If that queue has no socket.
    code.call(REDIRECT_MAP);
    code.exit();
    code.place(pass);
    code.compute(Move, RESULT, XDP_PASS);
    code.exit();
    code.finish()
}

#[derive(Default)]
struct Program {
    code: Assembler,
    pass: Label,
}

impl Program {
    /// Fills in the key.
    fn find_local_end(&mut self) {
        let [mut ipv6, mut source, mut destination, mut found, mut known] = Default::default();
        self.code.compute(Move, CONTEXT, ARGUMENTS[0]);
        self.code.load(Word, CURSOR, CONTEXT, 0); // xdp_md.data
        self.code.load(Word, END, CONTEXT, 4); // xdp_md.data_end
        self.need(14);
        self.code.load(Half, SCRATCH, CURSOR, 12);
        self.code.compute(Add, CURSOR, 14);
        self.code.jump_if(SCRATCH, Equal, big_endian(0x86dd), &mut ipv6);
        self.code.jump_if(SCRATCH, Unequal, big_endian(0x0800), &mut self.pass);

        self.ipv4_header(16);
        self.code.jump_if(PROTOCOL, Unequal, 1, &mut destination);
        self.icmp_error(&[3, 11, 12]);
        self.ipv4_header(12);
        self.code.jump(&mut source);

        self.code.place(ipv6);
        self.ipv6_header(24);
        self.code.jump_if(PROTOCOL, Unequal, 58, &mut destination);
        self.icmp_error(&[1, 2, 3, 4]);
        self.ipv6_header(8);

        self.code.place(source);
        self.port(0);
        self.code.jump(&mut found);
        self.code.place(destination);
        self.port(2);

        self.code.place(found);
        self.code.jump_if(PROTOCOL, Equal, Protocol::Tcp as i32, &mut known);
        self.code.jump_if(PROTOCOL, Unequal, Protocol::Udp as i32, &mut self.pass);
        self.code.place(known);
        self.code.store(Half, STACK, KEY_PROTOCOL, PROTOCOL);
    }

    /// Goes on only if the key is listed, or if both its address and its port's wildcard are.
    fn check_table(&mut self, table: i32) {
        let mut take = Label::default();
        self.look_up(table);
        self.code.jump_if(RESULT, Unequal, 0, &mut take);

        let port_and_protocol = PROTOCOL;
        self.code.load(Word, port_and_protocol, STACK, KEY_PORT);
        self.code.store(Word, STACK, KEY_PORT, 0);
        self.look_up(table);
        self.code.jump_if(RESULT, Equal, 0, &mut self.pass);

        self.code.load(Word, SCRATCH, RESULT, 0);
        self.code.store(Word, STACK, KEY + 8, SCRATCH);
        for offset in [0, 4, 12] {
            self.code.store(Word, STACK, KEY + offset, 0);
        }
        self.code.store(Word, STACK, KEY_PORT, port_and_protocol);
        self.look_up(table);
        self.code.jump_if(RESULT, Equal, 0, &mut self.pass);
        self.code.place(take);
    }

    fn look_up(&mut self, table: i32) {
        self.code.load_map(ARGUMENTS[0], table);
        self.code.compute(Move, ARGUMENTS[1], STACK);
        self.code.compute(Add, ARGUMENTS[1], i32::from(KEY));
        self.code.call(MAP_LOOKUP_ELEM);
    }

    /// Goes on only if `bytes` more follow the cursor.
    fn need(&mut self, bytes: i32) {
        self.code.compute(Move, SCRATCH, CURSOR);
        self.code.compute(Add, SCRATCH, bytes);
        self.code.jump_if(SCRATCH, Above, END, &mut self.pass);
    }

    /// Steps over an IPv4 header, keeping its protocol and the address at `address`.
    fn ipv4_header(&mut self, address: i16) {
        self.need(20);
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

    /// Steps over an IPv6 header, keeping its protocol and the address at `address`.
    fn ipv6_header(&mut self, address: i16) {
        self.need(40);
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

    fn port(&mut self, offset: i16) {
        self.need(4);
        self.code.load(Half, SCRATCH, CURSOR, offset);
        self.code.store(Half, STACK, KEY_PORT, SCRATCH);
    }
}
