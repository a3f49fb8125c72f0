//! Each module of the monitor uses only those that `lib.rs` lists before it.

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

#[test]
fn uses_are_found_alone_and_in_braces() {
    assert_eq!(used_modules("use crate::{fs, net}; crate::poll::Epoll"), ["fs", "net", "poll"]);
}
