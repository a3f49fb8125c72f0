//! The three blocks of pcapng that a capture needs (draft-ietf-opsawg-pcapng, section 4).

use std::io::{Result, Write};

const SECTION_HEADER: u32 = 0x0a0d_0d0a;
const INTERFACE_DESCRIPTION: u32 = 1;
const ENHANCED_PACKET: u32 = 6;
const BYTE_ORDER_MAGIC: u32 = 0x1a2b_3c4d;
const ETHERNET: u32 = 1;
const SNAP_BYTES: u32 = 262_144;
const OPTION_NAME: u16 = 2;
const OPTION_TIME_RESOLUTION: u16 = 9;

/// The file's interfaces, in order.
#[derive(Clone, Copy)]
pub enum Interface {
    Local,
    Bypass,
}

/// Writes what comes before the packets.
pub fn begin(output: &mut impl Write) -> Result<()> {
    let (version, unknown_length) = (1, u32::MAX);
    block(output, SECTION_HEADER, &[BYTE_ORDER_MAGIC, version, unknown_length, unknown_length], &[])?;
    ["local", "bypass"].iter().try_for_each(|name| {
        let nanoseconds = option(OPTION_TIME_RESOLUTION, &[9]);
        let options = [option(OPTION_NAME, name.as_bytes()), nanoseconds, option(0, &[])].concat();
        block(output, INTERFACE_DESCRIPTION, &[ETHERNET, SNAP_BYTES], &options)
    })
}

/// Writes one Ethernet frame.
pub fn packet(output: &mut impl Write, interface: Interface, time_ns: u64, frame: &[u8]) -> Result<()> {
    let length = frame.len() as u32;
    block(output, ENHANCED_PACKET, &[interface as u32, (time_ns >> 32) as u32, time_ns as u32, length, length], frame)
}

fn padding(bytes: &[u8]) -> &'static [u8] {
    &[0; 3][..bytes.len().next_multiple_of(4) - bytes.len()]
}

fn option(code: u16, value: &[u8]) -> Vec<u8> {
    [&code.to_le_bytes(), &(value.len() as u16).to_le_bytes(), value, padding(value)].concat()
}

fn block(output: &mut impl Write, kind: u32, words: &[u32], bytes: &[u8]) -> Result<()> {
    let length = (4 * (3 + words.len()) + bytes.len().next_multiple_of(4)) as u32;
    [kind, length].iter().chain(words).try_for_each(|word| output.write_all(&word.to_le_bytes()))?;
    [bytes, padding(bytes), &length.to_le_bytes()].iter().try_for_each(|part| output.write_all(part))
}
