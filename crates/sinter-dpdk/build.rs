//! Builds the C side and sets `cfg(dpdk)` if pkg-config knows libdpdk.

use std::process::Command;

fn pkg_config(question: &str) -> Option<Vec<String>> {
    let output = Command::new("pkg-config").args([question, "libdpdk"]).output().ok()?;
    let words = String::from_utf8_lossy(&output.stdout).split_whitespace().map(String::from).collect();
    output.status.success().then_some(words)
}

fn main() {
    println!("cargo::rustc-check-cfg=cfg(dpdk)");
    println!("cargo::rerun-if-changed=src/port.c");
    println!("cargo::rerun-if-env-changed=PKG_CONFIG_PATH");
    println!("cargo::rerun-if-env-changed=PKG_CONFIG_LIBDIR");
    let Some((flags, libraries)) = pkg_config("--cflags").zip(pkg_config("--libs")) else { return };

    let mut build = cc::Build::new();
    for flag in &flags {
        // As system headers, DPDK's own cause no warnings.
        build.flag(flag.strip_prefix("-I").map_or(flag.clone(), |folder| format!("-isystem{folder}")));
    }
    build.file("src/port.c").warnings_into_errors(std::env::var("PROFILE").is_ok_and(|name| name == "debug"));
    build.compile("port");
    for word in &libraries {
        if let Some(folder) = word.strip_prefix("-L") {
            println!("cargo::rustc-link-search={folder}");
        } else if let Some(library) = word.strip_prefix("-l") {
            println!("cargo::rustc-link-lib={library}");
        }
    }
    println!("cargo::rustc-cfg=dpdk");
}
