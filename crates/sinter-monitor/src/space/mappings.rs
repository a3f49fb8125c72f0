//! What the host knows of a space's mappings.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use super::Space;
use crate::abi::Result;
use crate::fs;

/// One line of the host's `/proc/PID/maps`.
pub struct Mapping {
    /// Its addresses.
    pub range: Range<usize>,
    /// Where it starts in its file.
    pub offset: usize,
    /// The file's path, or nothing.
    pub path: String,
    /// How much of it is in memory, if that was asked for.
    pub resident_bytes: u64,
}

impl Space {
    /// The mappings of all its guests and of the monitor. `with_sizes` walks every page table.
    pub fn mappings(&self, with_sizes: bool) -> Result<Vec<Mapping>> {
        let text = fs::read_proc(&format!("{}/{}", self.pid(), if with_sizes { "smaps" } else { "maps" }))?;
        Ok(parse(&String::from_utf8_lossy(&text)))
    }
}

fn parse(text: &str) -> Vec<Mapping> {
    let mut mappings: Vec<Mapping> = Vec::new();
    for line in text.lines() {
        let resident = line.strip_prefix("Rss:").and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok());
        match (resident, mappings.last_mut()) {
            (Some(kibibytes), Some(last)) => last.resident_bytes = kibibytes << 10,
            _ => mappings.extend(heading(line)),
        }
    }
    mappings
}

fn heading(line: &str) -> Option<Mapping> {
    let number = |text| usize::from_str_radix(text, 16).ok();
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let offset = number(fields.nth(1)?)?;
    let path = fields.nth(2).unwrap_or_default().trim_start().into();
    Some(Mapping { range: number(start)?..number(end)?, offset, path, resident_bytes: 0 })
}
