//! Names the monitor's image, which `sinter` embeds.

fn main() -> std::io::Result<()> {
    let image = std::path::Path::new(&std::env::var_os("OUT_DIR").unwrap_or_default()).join("sinter-image");
    println!("cargo::rustc-env=SINTER_IMAGE={}", image.display());
    std::fs::write(image, [])
}
