//! Tells the files under test that they are compiled here, so that they leave their own unit tests out.

fn main() {
    println!("cargo::rustc-cfg=loom");
}
