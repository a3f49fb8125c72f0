//! Each module of the monitor uses only those that `lib.rs` lists before it, and no transport uses another.

use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

/// The modules that `code` names after `crate::`, alone or in braces.
fn used_modules(code: &str) -> Vec<String> {
    let word = |text: &str| text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let uses = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').map(word).collect(),
        None => vec![word(rest)],
    });
    uses.collect()
}

#[test]
fn modules_use_only_lower_ones() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let library = fs::read_to_string(root.join("lib.rs")).unwrap();
    let layers: Vec<_> = library.lines().filter_map(|line| line.strip_prefix("pub mod ")?.strip_suffix(';')).collect();
    assert!(layers.len() > 10, "lib.rs lists the layers");
    let mut upward = Vec::new();
    for (index, layer) in layers.iter().enumerate() {
        for file in sources(&root.join(layer)) {
            let text = fs::read_to_string(&file).unwrap();
            let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            let higher = used_modules(&code).into_iter().filter(|used| layers[index + 1..].contains(&used.as_str()));
            upward.extend(higher.map(|used| format!("{} uses {used}", file.display())));
        }
    }
    assert!(upward.is_empty(), "{upward:#?}");
}

/// The words of the paths in `code` that start at `crate::net` or at `super`.
fn words_in_paths(code: &str) -> Vec<&str> {
    let starts = code.match_indices("crate::net::").chain(code.match_indices("super::"));
    let paths = starts.map(|(start, _)| code[start..].split([';', '(']).next().unwrap());
    paths.flat_map(|path| path.split(|c: char| !c.is_alphanumeric() && c != '_')).collect()
}

#[test]
fn no_transport_uses_another() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/net/transport");
    let folders = fs::read_dir(&root).unwrap().map(|entry| entry.unwrap()).filter(|entry| entry.path().is_dir());
    let transports: Vec<_> = folders.map(|entry| entry.file_name().into_string().unwrap()).collect();
    assert!(transports.len() >= 3, "each transport is a folder");
    let mut crossings = Vec::new();
    for own in &transports {
        for file in sources(&root.join(own)) {
            let text = fs::read_to_string(&file).unwrap();
            let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            // `OnHost` is the protocol that does everything through the host transport.
            let is_other = |word: &&str| *word == "OnHost" || word != own && transports.iter().any(|it| it == word);
            let others = words_in_paths(&code).into_iter().filter(is_other);
            crossings.extend(others.map(|other| format!("{} uses {other}", file.display())));
        }
    }
    assert!(crossings.is_empty(), "{crossings:#?}");
}

#[test]
fn uses_are_found_alone_and_in_braces() {
    assert_eq!(used_modules("use crate::{fs, net}; crate::poll::Epoll"), ["fs", "net", "poll"]);
    assert!(words_in_paths("use crate::net::{Base, bypass};").contains(&"bypass"));
}
