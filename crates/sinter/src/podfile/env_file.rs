//! Files of variables, such as `.env`.
//!
//! The `dotenvy` crate refuses a space in a bare value and drops `$word` from a password, and both are common. A mistake
//! does not show its line, which may hold a secret.

use std::path::Path;

use super::source::{Mistake, Source};
use crate::Result;

type Variables = Vec<(String, String)>;

/// Adds the variables of a file to `known`.
pub fn read(path: &Path, known: &mut Variables) -> Result<()> {
    let source = Source::read(path, "file")?;
    parse(&source.text, known).map_err(|mistake| source.locate(&mistake))
}

/// Sets a variable, in the place of any earlier one of its name.
pub fn set(known: &mut Variables, name: &str, value: String) {
    let place = known.partition_point(|(other, _)| other.as_str() < name);
    match known.get_mut(place).filter(|(other, _)| other == name) {
        Some((_, old)) => *old = value,
        None => known.insert(place, (name.to_owned(), value)),
    }
}

/// The value that a program with these variables sees.
pub fn get(known: &Variables, name: &str) -> Option<String> {
    let own = known.iter().find(|(other, _)| other == name).map(|(_, value)| value.clone());
    own.or_else(|| std::env::var(name).ok())
}

fn parse(text: &str, known: &mut Variables) -> Result<(), Mistake> {
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let start = text.len() - rest.len();
        rest = assignment(rest, known).map_err(|(problem, fix)| Mistake::new(start..start, problem, fix))?.trim_start();
    }
    Ok(())
}

type Problem = (String, &'static str);

/// Reads the comment or the variable at the start of `text`, and returns what follows.
fn assignment<'a>(text: &'a str, known: &mut Variables) -> Result<&'a str, Problem> {
    let (line, next_lines) = first_line(text);
    if line.starts_with('#') {
        return Ok(next_lines);
    }
    let (head, bare) = line.split_once('=').ok_or(("this line has no `=`".into(), "write NAME=value"))?;
    let name = match head.split_whitespace().collect::<Vec<_>>()[..] {
        [name] | ["export", name] if name.chars().all(|it| is_in_name(it) || ".-".contains(it)) => name,
        _ => return Err(("this line does not start with a name".into(), "a name has letters, digits and `_`")),
    };
    let (value, rest) = match bare.trim_start().chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let inside = &text[line.len() - bare.trim_start().len() + 1..];
            let unclosed = || (format!("the value of {name} ends inside a quote"), "close the quote");
            let (value, after) = inside.split_at(closing(inside, quote).ok_or_else(unclosed)?);
            let (tail, rest) = first_line(&after[1..]);
            if tail.trim_start().starts_with(|first| first != '#') {
                return Err((format!("the value of {name} goes on after its quote"), "quote all of it"));
            }
            (if quote == '"' { expand(value, true, known)? } else { value.to_owned() }, rest)
        }
        Some('“' | '‘') => return Err((format!("the value of {name} has curly quotes"), "use straight quotes")),
        _ => {
            let comment = bare.match_indices('#').find(|(index, _)| bare[..*index].ends_with(char::is_whitespace));
            (expand(bare[..comment.map_or(bare.len(), |(index, _)| index)].trim(), false, known)?, next_lines)
        }
    };
    set(known, name, value);
    Ok(rest)
}

fn first_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// Where the quote ends that `text` is inside of.
fn closing(text: &str, quote: char) -> Option<usize> {
    let mut is_escaped = false;
    text.find(|character| {
        let closes = character == quote && !is_escaped;
        is_escaped = character == '\\' && quote == '"' && !is_escaped;
        closes
    })
}

/// Replaces references to variables, and in double quotes escapes too.
fn expand(mut text: &str, is_quoted: bool, known: &Variables) -> Result<String, Problem> {
    /// Linux's `MAX_ARG_STRLEN`. References could otherwise double a value on every line.
    const VALUE_BYTES: usize = 128 * 1024;
    let mut value = String::new();
    while let Some(first) = text.chars().next() {
        text = &text[first.len_utf8()..];
        let (piece, length) = match (first, text.chars().next()) {
            ('\\', Some('$')) => ("$".into(), 1),
            ('\\', Some(next @ ('"' | '\\'))) if is_quoted => (next.into(), 1),
            ('\\', Some('n')) if is_quoted => ("\n".into(), 1),
            ('\\', Some('r')) if is_quoted => ("\r".into(), 1),
            ('\\', Some('t')) if is_quoted => ("\t".into(), 1),
            ('$', _) => reference(text, known)?.unwrap_or(("$".into(), 0)),
            _ => (first.into(), 0),
        };
        value += &piece;
        text = &text[length..];
        if value.len() >= VALUE_BYTES {
            return Err(("the value is too long".into(), "Linux passes on less than 128 KiB"));
        }
    }
    Ok(value)
}

/// The value and the length of the reference that follows a `$`, if it is one.
fn reference(text: &str, known: &Variables) -> Result<Option<(String, usize)>, Problem> {
    let Some((inside, _)) = text.strip_prefix('{').and_then(|text| text.split_once('}')) else {
        let name = &text[..text.find(|character| !is_in_name(character)).unwrap_or(text.len())];
        return Ok(get(known, name).map(|value| (value, name.len())));
    };
    let value = match inside.split_once(":-") {
        Some((name, default)) => get(known, name).filter(|value| !value.is_empty()).or(Some(default.to_owned())),
        None => get(known, inside),
    };
    let unset = || (format!("${{{inside}}} is not set"), "set it above, or put the value in single quotes");
    Ok(Some((value.ok_or_else(unset)?, inside.len() + 2)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_read_as_people_mean_them() {
        for (line, value) in [
            ("A=two words  # comment", "two words"),
            ("  export A = 'x # $B \\n' # comment", "x # $B \\n"),
            ("A=\"say \\\"$B\\\"\\n\"", "say \"b\"\n"),
            ("A=\"two\nlines\"", "two\nlines"),
            ("A=pa$$w0rd#1=", "pa$$w0rd#1="),
            ("A=${B}c${NOT_SET:-d}\\$B", "bcd$B"),
            ("A=C:\\new it's", "C:\\new it's"),
            ("A=old\nA= # none", ""),
        ] {
            let mut known = Vec::new();
            parse(&format!("# it's B\nB=b\n\n{line}"), &mut known).unwrap();
            assert_eq!(known, [("A".into(), value.into()), ("B".into(), "b".into())], "{line}");
        }
    }

    #[test]
    fn mistakes_have_their_line() {
        for line in ["A", "=b", "A B=c", "A='b", "A='b'c", "A=${NOT_SET}", "A=“b”"] {
            assert_eq!(parse(&format!("B=b\n{line}\n"), &mut Vec::new()).unwrap_err().span.start, 4, "{line}");
        }
    }
}
