//! The `sinter` command.
//!
//! Rust's own `main` would ignore SIGPIPE and open any closed standard stream, and guests must inherit both as they
//! were.

#![no_main]

// The unwinder that `std` names. As a shared library it would be loaded at every start.
#[link(name = "gcc_eh", kind = "static", modifiers = "+whole-archive,-bundle")]
unsafe extern "C" {}

// SAFETY: with `no_main` nothing else defines this symbol, and the C runtime may call it with arguments that it ignores.
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    sinter::cli::main().into()
}
