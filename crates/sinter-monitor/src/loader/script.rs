//! The `#!` line, read as Linux's `binfmt_script` reads it.

use alloc::ffi::CString;

use crate::abi::Result;
use crate::abi::errno::ENOEXEC;

/// Linux's `BINPRM_BUF_SIZE`, less the byte for a NUL.
const LINE_BYTES: usize = 255;

fn is_blank(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

fn trim(text: &[u8]) -> &[u8] {
    let start = text.iter().take_while(|byte| is_blank(byte)).count();
    let end = text.len() - text.iter().rev().take_while(|byte| is_blank(byte)).count();
    &text[start.min(end)..end]
}

/// The interpreter and its one argument, if `head` is the start of a script.
pub(super) fn parse(head: &[u8]) -> Result<Option<(CString, Option<CString>)>> {
    let Some(text) = head[..head.len().min(LINE_BYTES)].strip_prefix(b"#!") else { return Ok(None) };
    let end = text.iter().position(|byte| matches!(byte, b'\n' | 0));
    let is_cut = end.is_none() && head.get(LINE_BYTES).is_some_and(|&next| next != b'\n');
    let untrimmed = &text[..end.unwrap_or(text.len())];
    let line = trim(untrimmed);
    let (name, argument) = line.split_at(line.iter().position(is_blank).unwrap_or(line.len()));
    if name.is_empty() || (is_cut && untrimmed.ends_with(name) && argument.is_empty()) {
        return Err(ENOEXEC.because("its #! line names no interpreter, or is too long"));
    }
    let owned = |text: &[u8]| CString::new(text).map_err(|_| ENOEXEC);
    Ok(Some((owned(name)?, Some(trim(argument)).filter(|text| !text.is_empty()).map(owned).transpose()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rest_of_the_line_is_one_argument() {
        let parsed = parse(b"#! \t/bin/awk  -f  x \t\nbody");
        assert_eq!(parsed, Ok(Some((c"/bin/awk".into(), Some(c"-f  x".into())))));
        assert_eq!(parse(b"#!/bin/sh"), Ok(Some((c"/bin/sh".into(), None))));
        assert_eq!(parse(b"echo"), Ok(None));
    }

    #[test]
    fn a_name_that_is_missing_or_cut_is_refused() {
        assert_eq!(parse(b"#!  \n/bin/sh"), Err(ENOEXEC));
        assert_eq!(parse(&[b"#!".as_slice(), &[b'x'; 300]].concat()), Err(ENOEXEC));
        assert!(parse(&[b"#!/bin/sh ".as_slice(), &[b'x'; 300]].concat()).is_ok());
    }
}
