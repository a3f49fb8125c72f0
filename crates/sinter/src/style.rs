//! Colour, where it is wanted.

use std::fmt::Display;
use std::io::IsTerminal;

pub use clap::builder::styling::{AnsiColor, Style};
use unicode_width::UnicodeWidthStr;

use crate::text::printable;

pub const BOLD: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

/// Whether one stream gets colour.
#[derive(Clone, Copy, Debug)]
pub struct Palette {
    pub enabled: bool,
}

impl Palette {
    /// Colour only on a terminal, and not if `NO_COLOR` is set to anything.
    pub fn of(stream: &impl IsTerminal) -> Self {
        let refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        Self { enabled: stream.is_terminal() && !refused }
    }

    pub fn paint(self, style: Style, text: impl Display) -> String {
        if self.enabled { format!("{style}{text}{style:#}") } else { text.to_string() }
    }

    /// For each program, what stands before the lines of its output.
    pub fn prefixes<'a>(self, names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
        use AnsiColor::{Blue, Cyan, Green, Magenta, Yellow};
        let names: Vec<_> = names.into_iter().map(printable).collect();
        let widest = names.iter().map(|name| name.width()).max().unwrap_or(0);
        let prefix = |(name, colour): (&String, AnsiColor)| {
            let padding = " ".repeat(widest - name.width());
            self.paint(colour.on_default(), format_args!("{name}{padding} |")) + " "
        };
        names.iter().zip([Cyan, Green, Magenta, Yellow, Blue].into_iter().cycle()).map(prefix).collect()
    }
}
