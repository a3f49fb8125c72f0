//! The ways in which an argument is shown.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::net::{Ipv4Addr, Ipv6Addr};

use linux_raw_sys::general::{AT_FDCWD, O_ACCMODE};
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_UNIX};

use super::names::{self, Names};
use crate::abi::{Address, Result};

/// How much of a buffer, of a path and of a list is shown.
const BUFFER_BYTES: usize = 32;
const PATH_BYTES: usize = 512;
const LIST_ITEMS: usize = 16;

/// How an argument is shown. `In` forms are read before the call, and `Out` forms after it.
#[derive(Clone, Copy)]
pub enum Form {
    Int,
    Long,
    Size,
    Hex,
    Hex32,
    Mode,
    Pointer,
    /// A descriptor, or `AT_FDCWD`.
    Dir,
    Path,
    /// A list of strings that ends with null.
    Strings,
    /// One of these values.
    OneOf(Names),
    /// Any of these bits.
    Bits(Names),
    /// One of the first values in the bits of the mask, and any of the second bits.
    Mixed(u32, Names, Names),
    /// Bytes, as many as the next argument says.
    In,
    /// Bytes, as many as the result says.
    Out,
    /// An array of `iovec`, as long as the next argument says.
    InVector,
    OutVector,
    InMessage,
    OutMessage,
    /// A socket address, as long as the next argument says.
    InAddress,
    /// A socket address, whose length the next argument points at.
    OutAddress,
    InTime,
    OutPair,
}

/// The flags of `open`.
pub const OPEN: Form = Form::Mixed(O_ACCMODE, names::ACCESS_MODES, names::OPEN_FLAGS);

impl Form {
    pub fn is_output(&self) -> bool {
        matches!(self, Self::Out | Self::OutVector | Self::OutMessage | Self::OutAddress | Self::OutPair)
    }
}

/// A syscall's arguments, and its result once it has succeeded.
pub struct Call {
    pub registers: [u64; 6],
    pub result: Option<usize>,
}

impl Call {
    /// The argument at `index`. Memory that cannot be read is shown as its address.
    pub fn show(&self, form: Form, index: usize) -> String {
        let argument = |index: usize| self.registers.get(index).copied().unwrap_or(0);
        let (value, next) = (argument(index), argument(index + 1) as usize);
        let address = Address(value as usize);
        let contents = match (form, self.result) {
            (Form::Int, _) => return (value as i32).to_string(),
            (Form::Long, _) => return (value as i64).to_string(),
            (Form::Size, _) => return value.to_string(),
            (Form::Hex, _) => return hex(value),
            (Form::Hex32, _) => return hex((value as u32).into()),
            (Form::Mode, _) => return format!("0{:02o}", value as u32),
            (Form::Dir, _) if value as i32 == AT_FDCWD => return "AT_FDCWD".into(),
            (Form::Dir, _) => return (value as i32).to_string(),
            (Form::OneOf(names), _) => return one_of(value as u32, names),
            (Form::Bits(names), _) => return bits(None, value as u32, names),
            (Form::Mixed(mask, values, names), _) => {
                return bits(Some(one_of(value as u32 & mask, values)), value as u32 & !mask, names);
            }
            _ if value == 0 => return "NULL".into(),
            (Form::Path, _) => Some(path(address)),
            (Form::Strings, _) => Some(strings(address)),
            (Form::In, _) => Some(buffer(address, next)),
            (Form::InVector, _) => Some(vector(address, next, usize::MAX)),
            (Form::InMessage, _) => Some(message(address, usize::MAX)),
            (Form::InAddress, _) => Some(socket_address(address, next as u32)),
            (Form::InTime, _) => {
                Some(address.read().map(|[sec, nsec]: [i64; 2]| format!("{{tv_sec={sec}, tv_nsec={nsec}}}")))
            }
            (Form::Out, Some(length)) => Some(buffer(address, length.min(next))),
            (Form::OutVector, Some(length)) => Some(vector(address, next, length)),
            (Form::OutMessage, Some(length)) => Some(message(address, length)),
            (Form::OutAddress, Some(_)) => {
                Some(Address(next).read().and_then(|length| socket_address(address, length)))
            }
            (Form::OutPair, Some(_)) => Some(address.read().map(|pair: [i32; 2]| format!("{pair:?}"))),
            _ => None,
        };
        contents.and_then(Result::ok).unwrap_or_else(|| hex(value))
    }
}

fn hex(value: u64) -> String {
    if value == 0 { "0".into() } else { format!("{value:#x}") }
}

fn one_of(value: u32, names: Names) -> String {
    names
        .iter()
        .find(|(known, _)| *known == value)
        .map_or_else(|| (value as i32).to_string(), |(_, name)| (*name).into())
}

fn bits(first: Option<String>, mut value: u32, names: Names) -> String {
    let mut parts: Vec<_> = first.into_iter().collect();
    let is_empty = value == 0;
    for &(known, name) in names {
        if value & known == known && (known != 0 || is_empty) {
            parts.push(name.into());
            value &= !known;
        }
    }
    if value != 0 || parts.is_empty() {
        parts.push(hex(value.into()));
    }
    parts.join("|")
}

/// Bytes as a C string.
fn quote(bytes: &[u8], is_cut: bool) -> String {
    let mut text = String::from('"');
    for (index, &byte) in bytes.iter().enumerate() {
        match byte {
            b'"' | b'\\' | b'\t' | b'\n' | b'\r' => text.extend(byte.escape_ascii().map(char::from)),
            b' '..=b'~' => text.push(byte.into()),
            _ if bytes.get(index + 1).is_some_and(u8::is_ascii_digit) => text += &format!("\\{byte:03o}"),
            _ => text += &format!("\\{byte:o}"),
        }
    }
    text + if is_cut { "\"..." } else { "\"" }
}

fn buffer(address: Address, length: usize) -> Result<String> {
    Ok(quote(&address.read_bytes(length.min(BUFFER_BYTES))?, length > BUFFER_BYTES))
}

fn path(address: Address) -> Result<String> {
    let mut bytes = Vec::new();
    let is_whole = address.append_string(PATH_BYTES, &mut bytes)?;
    Ok(quote(&bytes, !is_whole))
}

fn list(mut items: Vec<String>, is_cut: bool) -> String {
    items.extend(is_cut.then(|| "...".into()));
    format!("[{}]", items.join(", "))
}

fn strings(address: Address) -> Result<String> {
    let pointers = (0..=LIST_ITEMS).map(|index| address.plus(8 * index).read::<usize>());
    let pointers: Vec<_> = pointers.take_while(|pointer| *pointer != Ok(0)).collect::<Result<_>>()?;
    let items = pointers.iter().take(LIST_ITEMS).map(|pointer| path(Address(*pointer)));
    Ok(list(items.collect::<Result<_>>()?, pointers.len() > LIST_ITEMS))
}

/// `filled` is how many bytes of all the buffers mean anything.
fn vector(address: Address, count: usize, mut filled: usize) -> Result<String> {
    let item = |index| {
        let [base, length]: [usize; 2] = address.plus(16 * index).read()?;
        let used = length.min(filled);
        filled -= used;
        Ok(format!("{{iov_base={}, iov_len={length}}}", buffer(Address(base), used)?))
    };
    Ok(list((0..count.min(LIST_ITEMS)).map(item).collect::<Result<_>>()?, count > LIST_ITEMS))
}

fn message(address: Address, filled: usize) -> Result<String> {
    let [name, name_bytes, buffers, count, _, control_bytes]: [usize; 6] = address.read()?;
    let name =
        Some(name).filter(|name| *name != 0).and_then(|name| socket_address(Address(name), name_bytes as u32).ok());
    let (name, buffers) = (name.as_deref().unwrap_or("NULL"), vector(Address(buffers), count, filled)?);
    Ok(format!("{{msg_name={name}, msg_iov={buffers}, msg_controllen={control_bytes}}}"))
}

fn socket_address(address: Address, length: u32) -> Result<String> {
    let bytes = address.read_bytes((length as usize).min(128))?;
    let Some((family, rest)) = bytes.split_first_chunk() else { return Ok("{}".into()) };
    let family = u16::from_le_bytes(*family).into();
    let port = rest.first_chunk().map_or(0, |port| u16::from_be_bytes(*port));
    let details = match family {
        AF_INET => rest.get(2..).and_then(<[u8]>::first_chunk).map(|octets| {
            format!(", sin_port=htons({port}), sin_addr=inet_addr(\"{}\")", Ipv4Addr::from_octets(*octets))
        }),
        AF_INET6 => rest
            .get(6..)
            .and_then(<[u8]>::first_chunk)
            .map(|octets| format!(", sin6_port=htons({port}), sin6_addr=\"{}\"", Ipv6Addr::from_octets(*octets))),
        AF_UNIX => match rest {
            [] => None,
            [0, name @ ..] => Some(format!(", sun_path=@{}", quote(name, false))),
            _ => rest.split(|byte| *byte == 0).next().map(|path| format!(", sun_path={}", quote(path, false))),
        },
        _ => None,
    };
    Ok(format!("{{sa_family={}{}}}", one_of(family, names::FAMILIES), details.unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_and_bytes_read_as_in_c() {
        let show = |form, value| Call { registers: [value; 6], result: None }.show(form, 0);
        assert_eq!(show(OPEN, 0o2000101 | 1 << 30), "O_WRONLY|O_CREAT|O_CLOEXEC|0x40000000");
        assert_eq!(
            [0, 3].map(|value| show(Form::Bits(names::PROTECTIONS), value)),
            ["PROT_NONE", "PROT_READ|PROT_WRITE"]
        );
        assert_eq!(quote(b"a\"\n\x001\x00\x1b'", true), r#""a\"\n\0001\0\33'"..."#);
    }
}
