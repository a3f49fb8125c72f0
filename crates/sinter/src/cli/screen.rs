//! The terminal, taken over for a live view and given back afterwards.

use std::io::{IsTerminal, stdin, stdout};

use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

use super::print;
use crate::Result;

/// The alternate screen, with keys that arrive at once and unechoed.
pub struct Screen {
    modes: Option<Termios>,
}

impl Screen {
    /// `None` if standard output is not a terminal that can be drawn on.
    pub fn open() -> Result<Option<Self>> {
        if !stdout().is_terminal() || std::env::var_os("TERM").is_some_and(|name| name == "dumb") {
            return Ok(None);
        }
        let modes = tcgetattr(stdin()).ok().filter(|modes| {
            let mut raw = modes.clone();
            raw.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            tcsetattr(stdin(), OptionalActions::Now, &raw).is_ok()
        });
        let screen = Self { modes };
        print("\x1b[?1049h\x1b[?25l").map(|()| Some(screen))
    }

    /// Whether standard input gives keys.
    pub fn has_keys(&self) -> bool {
        self.modes.is_some()
    }

    /// Columns and rows.
    pub fn size(&self) -> (usize, usize) {
        let size = tcgetwinsize(stdout()).ok().filter(|size| size.ws_col > 0 && size.ws_row > 0);
        size.map_or((80, 24), |size| (size.ws_col.into(), size.ws_row.into()))
    }

    /// Replaces what is shown with as many of `lines` as fit.
    pub fn draw(&self, lines: &[String]) -> Result<()> {
        print(format!("\x1b[H{}\x1b[J", lines[..lines.len().min(self.size().1)].join("\x1b[K\n")))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // A terminal that has gone needs no restoring.
        let _ = print("\x1b[?25h\x1b[?1049l");
        let _ = self.modes.as_ref().map(|modes| tcsetattr(stdin(), OptionalActions::Now, modes));
    }
}
