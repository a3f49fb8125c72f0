//! TOML values that know their key and their place, read as the types that a pod file has.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use toml::de::{DeTable, DeValue};

use super::source::Mistake;
use crate::cli::options::{self, Choices};
use crate::text::nearest;

type Result<T> = std::result::Result<T, Mistake>;

/// A value, or an item of a list.
#[derive(Clone, Debug)]
pub struct Value<'a> {
    pub key: &'a str,
    pub key_span: Range<usize>,
    pub span: Range<usize>,
    pub content: &'a DeValue<'a>,
}

/// A table's values, in the file's order.
pub struct Table<'a>(Vec<Value<'a>>);

impl<'a> Table<'a> {
    pub fn top(table: &'a DeTable<'a>) -> Self {
        let value = |(key, value): (&'a toml::Spanned<toml::de::DeString<'a>>, &'a toml::Spanned<DeValue<'a>>)| Value {
            key: key.get_ref(),
            key_span: key.span(),
            span: value.span(),
            content: value.get_ref(),
        };
        let mut values: Vec<_> = table.iter().map(value).collect();
        values.sort_by_key(|value| value.key_span.start);
        Self(values)
    }

    /// Refuses keys that are not `known`. Those in `elsewhere` belong at the file's other level.
    pub fn check_keys(&self, known: &[&str], elsewhere: &[&str]) -> Result<()> {
        let mut seen = Vec::new();
        for value in &self.0 {
            let key = value.key.replace('_', "-");
            let fix = if seen.contains(&key) {
                return Err(Mistake::new(value.key_span.clone(), format!("`{key}` is set twice"), "remove one"));
            } else if known.contains(&&*key) {
                seen.push(key);
                continue;
            } else if elsewhere.contains(&&*key) && known.contains(&"programs") {
                "this is a program's key: move it below `[programs.NAME]`".to_owned()
            } else if elsewhere.contains(&&*key) {
                "this is a key of the whole pod: move it above the first `[programs.NAME]`".to_owned()
            } else {
                suggest(&key, known)
            };
            return Err(Mistake::new(value.key_span.clone(), format!("unknown key `{}`", value.key), fix));
        }
        Ok(())
    }

    /// The value of `key`, if it is there. `_` may stand for `-`.
    pub fn get<T>(&self, key: &str, read: impl FnOnce(&Value<'a>) -> Result<T>) -> Result<Option<T>> {
        self.0.iter().find(|value| value.key.replace('_', "-") == key).map(read).transpose()
    }
}

/// The fix for a word that is not one of `known`.
pub fn suggest(word: &str, known: &[&str]) -> String {
    match nearest(word, known.iter().copied()) {
        Some(near) => format!("did you mean `{near}`?"),
        None => format!("expected one of: {}", known[..known.len().min(20)].join(", ")),
    }
}

impl<'a> Value<'a> {
    pub fn mistake(&self, problem: impl Into<String>, fix: impl Into<String>) -> Mistake {
        Mistake::new(self.span.clone(), problem, fix)
    }

    pub fn wrong_type(&self, expected: &str) -> Mistake {
        let found = match self.content {
            DeValue::String(_) => "a string",
            DeValue::Integer(_) => "a number",
            DeValue::Float(_) => "a number with a fraction",
            DeValue::Boolean(_) => "true or false",
            DeValue::Datetime(_) => "a date or time",
            DeValue::Array(_) => "a list",
            DeValue::Table(_) => "a table",
        };
        self.mistake(format!("`{}` cannot be {found}", self.key), format!("expected {expected}"))
    }

    /// Places the complaint of a parser that the command line shares.
    pub fn checked<T>(&self, parsed: std::result::Result<T, String>) -> Result<T> {
        parsed.map_err(|fix| self.mistake(format!("`{}` has a bad value", self.key), fix))
    }

    pub fn parsed<T>(&self, parse: impl FnOnce(&str) -> std::result::Result<T, String>) -> Result<T> {
        self.checked(parse(self.string()?))
    }

    pub fn string(&self) -> Result<&'a str> {
        let text = self.content.as_str().ok_or_else(|| self.wrong_type("a string in quotes"))?;
        self.checked(if text.contains('\0') { Err("remove the NUL character".into()) } else { Ok(text) })
    }

    pub fn integer(&self) -> Result<i64> {
        let number = self.content.as_integer().ok_or_else(|| self.wrong_type("a whole number, without quotes"))?;
        self.checked(i64::from_str_radix(number.as_str(), number.radix()).map_err(|_| "the number is too large".into()))
    }

    /// A string, or a whole number as its digits.
    pub fn word(&self) -> Result<String> {
        if self.content.is_integer() { Ok(self.integer()?.to_string()) } else { Ok(self.string()?.to_owned()) }
    }

    pub fn boolean(&self) -> Result<bool> {
        self.content.as_bool().ok_or_else(|| self.wrong_type("true or false, without quotes"))
    }

    pub fn duration(&self) -> Result<Duration> {
        let text = self.content.as_str().ok_or_else(|| self.wrong_type("a time with its unit, such as \"10s\""))?;
        self.checked(options::duration(text))
    }

    pub fn choice<T: Copy>(&self, choices: Choices<T>) -> Result<T> {
        let names = choices.iter().map(|(name, _)| format!("\"{name}\"")).collect::<Vec<_>>().join(", ");
        let word = self.content.as_str().ok_or_else(|| self.wrong_type(&format!("one of {names}")))?;
        let found = choices.iter().find(|(name, _)| *name == word).map(|(_, value)| *value);
        self.checked(found.ok_or_else(|| format!("expected one of {names}")))
    }

    /// A file to write, in a folder that exists.
    pub fn output_path(&self, folder: &Path) -> Result<PathBuf> {
        let path = folder.join(self.string()?);
        match path.parent().filter(|parent| !parent.is_dir()) {
            Some(parent) => Err(self.mistake(format!("there is no folder {}", parent.display()), "make it first")),
            None if path.is_dir() => Err(self.mistake(format!("{} is a folder", path.display()), "name a file")),
            None => Ok(path),
        }
    }

    pub fn items(&self, expected: &str) -> Result<Vec<Self>> {
        let items = self.content.as_array().ok_or_else(|| self.wrong_type(expected))?;
        Ok(items.iter().map(|item| Self { span: item.span(), content: item.get_ref(), ..self.clone() }).collect())
    }

    pub fn table(&self, expected: &str) -> Result<Table<'a>> {
        self.content.as_table().map(Table::top).ok_or_else(|| self.wrong_type(expected))
    }

    /// The values of a table whose keys are the user's own.
    pub fn entries(&self) -> Result<Vec<Self>> {
        let example = if self.key == "env" { "a table, such as { PORT = \"8080\" }" } else { "`[programs.NAME]`" };
        self.table(example).map(|table| table.0)
    }
}
