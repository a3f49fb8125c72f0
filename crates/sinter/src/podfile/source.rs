//! The text of a pod file, and mistakes shown in it.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use crate::style::Palette;
use crate::text::printable;
use crate::{Context, Error, Result};

const LIMIT_BYTES: u64 = 1 << 20;

/// Something wrong at one place in a pod file.
#[derive(Debug, PartialEq, Eq)]
pub struct Mistake {
    pub span: Range<usize>,
    pub problem: String,
    pub fix: String,
    pub status: u8,
}

impl Mistake {
    pub fn new(span: Range<usize>, problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { span, problem: problem.into(), fix: fix.into(), status: Error::OWN_FAILURE }
    }

    pub fn syntax(text: &str, error: &toml::de::Error) -> Self {
        let span = error.span().unwrap_or(0..0);
        let line_start = text.get(..span.start).and_then(|before| before.rfind('\n')).map_or(0, |index| index + 1);
        let line = text.get(line_start..).and_then(|rest| rest.lines().next()).unwrap_or_default();
        let fix = if line.contains(['“', '”', '‘', '’']) {
            "use straight quotes"
        } else if line.contains('\u{a0}') {
            "replace the no-break spaces on this line with plain ones"
        } else {
            error.message()
        };
        Self::new(span, "this is not TOML", fix)
    }
}

/// A pod file's text, with plain line ends and no byte-order mark.
pub struct Source {
    pub name: String,
    pub text: String,
}

impl Source {
    /// `kind` is what to call the file.
    pub fn read(path: &Path, kind: &str) -> Result<Self> {
        let name = printable(path.as_os_str().as_bytes());
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(LIMIT_BYTES + 1).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(Error::new(format!("there is no {kind} {name}; `sinter up --help` shows an example")));
            }
            other => other.context(format_args!("cannot read {name}"))?,
        };
        if bytes.len() as u64 > LIMIT_BYTES {
            return Err(Error::new(format!("{name} is over 1 MiB, which is too large for a {kind}")));
        }
        // A byte-order mark overrides UTF-8, so this also reads the UTF-16 that Windows writes.
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if let Some(offset) = text.find(|it| it == '\0' || (is_malformed && it == char::REPLACEMENT_CHARACTER)) {
            let line = line_at(text.as_bytes(), offset);
            return Err(Error::new(format!("{name}:{line}: this is not UTF-8 text; save the file as UTF-8")));
        }
        Ok(Self { name, text: text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n") })
    }

    /// The mistake on one line, with nothing of the text.
    pub fn locate(&self, Mistake { span, problem, fix, status }: &Mistake) -> Error {
        let line = line_at(self.text.as_bytes(), span.start);
        Error { status: *status, message: format!("{}:{line}: {}; {fix}", self.name, printable(problem)) }
    }

    /// The mistake, marked on its line.
    pub fn explain(&self, mistake: &Mistake) -> Error {
        let [start, end] = [mistake.span.start, mistake.span.end].map(|index| self.text.floor_char_boundary(index));
        let line = line_at(self.text.as_bytes(), start);
        // A table or a long string is marked on its first line.
        let end = self.text[start..end].find('\n').map_or(end, |length| start + length);
        let title = format!("{}:{line}: {}", self.name, printable(&mistake.problem));
        let fix = printable(&mistake.fix);
        let snippet = Snippet::source(&self.text).annotation(AnnotationKind::Primary.span(start..end).label(&fix));
        let renderer = if Palette::of(&std::io::stderr()).enabled { Renderer::styled() } else { Renderer::plain() };
        let message = if self.text.trim().is_empty() {
            format!("{title}; {fix}")
        } else {
            renderer.render(&[Level::ERROR.no_name().primary_title(&title).element(snippet)])
        };
        Error { status: mistake.status, message }
    }
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|byte| **byte == b'\n').count()
}
