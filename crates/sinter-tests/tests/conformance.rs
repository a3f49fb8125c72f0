//! The cases under `guests/`, as a test program.

fn main() -> anyhow::Result<()> {
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), sinter_tests::conformance::trials()?).exit()
}
