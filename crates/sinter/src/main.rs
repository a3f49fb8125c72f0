//! The `sinter` command.
//!
//! Rust's own `main` would ignore SIGPIPE and open any closed standard stream, and guests must inherit both as they
//! were.

#![no_main]

// SAFETY: with `no_main` nothing else defines this symbol, and the C runtime may call it with arguments that it ignores.
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    sinter::cli::main().into()
}
