//! Tables for people to read.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::style::{BOLD, Palette, Style};
use crate::text::printable;

/// One field of a row.
pub struct Cell {
    text: String,
    style: Style,
}

impl Cell {
    pub fn styled(style: Style, text: impl ToString) -> Self {
        Self { text: printable(text.to_string()), style }
    }
}

/// A field with no style.
pub fn cell(text: impl ToString) -> Cell {
    Cell::styled(Style::new(), text)
}

/// Columns under a heading. A column whose title starts with `>` is aligned to the right.
pub struct Table {
    to_the_right: Vec<bool>,
    rows: Vec<Vec<Cell>>,
}

impl Table {
    pub fn new(titles: &[&str]) -> Self {
        let heading = titles.iter().map(|title| Cell::styled(BOLD, title.trim_start_matches('>'))).collect();
        Self { to_the_right: titles.iter().map(|title| title.starts_with('>')).collect(), rows: vec![heading] }
    }

    pub fn push(&mut self, row: impl IntoIterator<Item = Cell>) {
        self.rows.push(row.into_iter().collect());
    }

    /// The table for standard output.
    pub fn render(&self) -> String {
        self.lines(Palette::of(&std::io::stdout()), usize::MAX).iter().map(|line| format!("{line}\n")).collect()
    }

    /// The table's lines, each cut to `limit` columns.
    pub fn lines(&self, palette: Palette, limit: usize) -> Vec<String> {
        let widest =
            |column| self.rows.iter().filter_map(|row| row.get(column)).map(|cell: &Cell| cell.text.width()).max();
        let widths: Vec<_> = (0..self.to_the_right.len()).map(|column| widest(column).unwrap_or(0)).collect();
        let line = |row: &Vec<Cell>| {
            let (mut line, mut room) = (String::new(), limit);
            for ((cell, width), to_the_right) in row.iter().zip(&widths).zip(&self.to_the_right) {
                let padding = " ".repeat(width - cell.text.width());
                let (before, after) = if *to_the_right { (&*padding, "") } else { ("", &*padding) };
                line += &cut(before, &mut room);
                line += &palette.paint(cell.style, cut(&cell.text, &mut room));
                line += &cut(&format!("{after}  "), &mut room);
            }
            line.trim_end().to_owned()
        };
        self.rows.iter().map(line).collect()
    }
}

/// As much of `text` as fits in `room` columns, which it uses up.
pub fn cut(text: &str, room: &mut usize) -> String {
    let fits = |character: &char| {
        let left = room.checked_sub(character.width().unwrap_or(0));
        *room = left.unwrap_or(0);
        left.is_some()
    };
    text.chars().take_while(fits).collect()
}
