//! The checked-in list of tests that are known to fail under Sinter.

use anyhow::{Context, Result};

pub struct KnownFailures(Vec<String>);

impl KnownFailures {
    pub fn load() -> Result<Self> {
        Self::parse(&std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/known-failures.txt"))?)
    }

    fn parse(text: &str) -> Result<Self> {
        let entries = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let name = |line: &str| {
            let (name, _reason) =
                line.split_once(' ').with_context(|| format!("known failure {line} has no reason"))?;
            Ok(name.to_owned())
        };
        entries.map(name).collect::<Result<_>>().map(Self)
    }

    pub fn lists(&self, test: &str) -> bool {
        self.0.iter().any(|name| name.strip_suffix('*').map_or(name == test, |prefix| test.starts_with(prefix)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_need_reasons_and_match_whole_names_or_prefixes() {
        assert!(KnownFailures::parse("go/os/TestA\n").is_err());
        let known = KnownFailures::parse("# note\ngo/os/TestA uses ptrace\ngo/net/TestB* too\n").unwrap();
        assert_eq!(
            ["go/os/TestA", "go/os/TestAB", "go/net/TestB/c"].map(|test| known.lists(test)),
            [true, false, true]
        );
    }
}
