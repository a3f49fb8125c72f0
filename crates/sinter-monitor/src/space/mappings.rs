//! What the host knows of a space's mappings.

use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use super::Space;
use crate::abi::Result;
use crate::fs;

/// One mapping, as the host's `maps` or `smaps` has it.
pub struct Mapping<'a> {
    /// Its addresses.
    pub range: Range<usize>,
    /// The four letters of its protection and sharing.
    pub rights: &'a str,
    /// Where it starts in its file.
    pub offset: usize,
    /// The device and the inode.
    pub file: &'a str,
    /// The file's path, a name in brackets, or nothing.
    pub name: &'a str,
    /// The lines after the first.
    pub details: &'a [&'a str],
}

fn is_heading(line: &str) -> bool {
    line.starts_with(|first: char| first.is_ascii_digit() || first.is_ascii_lowercase())
}

impl<'a> Mapping<'a> {
    /// Gives `visit` each mapping in the text of one of those files.
    pub fn each(text: &[u8], visit: impl FnMut(Mapping)) {
        let text = String::from_utf8_lossy(text);
        let lines: Vec<&str> = text.lines().collect();
        lines.chunk_by(|_, next| !is_heading(next)).filter_map(Mapping::parse).for_each(visit);
    }

    fn parse(lines: &'a [&'a str]) -> Option<Self> {
        let (heading, details) = lines.split_first()?;
        let (mut words, hex) = (heading.splitn(4, ' '), |word| usize::from_str_radix(word, 16).ok());
        let ((start, end), rights, offset) = (words.next()?.split_once('-')?, words.next()?, hex(words.next()?)?);
        let rest = words.next()?;
        let (file, name) = rest.split_at(rest.match_indices(' ').nth(1).map_or(rest.len(), |(at, _)| at));
        Some(Self { range: hex(start)?..hex(end)?, rights, offset, file, name: name.trim_start_matches(' '), details })
    }

    /// Each detail that is a size, in KiB.
    pub fn sizes(&self) -> impl Iterator<Item = (&'a str, usize)> {
        let parse = |line: &&'a str| {
            let (key, value) = line.strip_suffix(" kB")?.split_once(':')?;
            Some((key, value.trim().parse().ok()?))
        };
        self.details.iter().filter_map(parse)
    }
}

impl Space {
    /// Gives `visit` the mappings of all its guests and of the monitor. `with_sizes` walks every page table.
    pub fn each_mapping(&self, with_sizes: bool, visit: impl FnMut(Mapping)) -> Result<()> {
        let text = fs::read_of_process(self.pid(), if with_sizes { "smaps" } else { "maps" })?;
        Mapping::each(&text, visit);
        Ok(())
    }
}
