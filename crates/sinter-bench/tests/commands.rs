//! The command line, from a run to its files. No speed is asserted.

use std::fs;
use std::time::Duration;

use sinter_sandbox::{End, Outcome, Sandbox};

const BENCH: &str = env!("CARGO_BIN_EXE_sinter-bench");

fn sandbox() -> Sandbox {
    Sandbox::new().unwrap().show(BENCH.as_ref()).timeout(Duration::from_secs(120))
}

fn bench(sandbox: &Sandbox, words: &str) -> Outcome {
    let mut command = sandbox.command(BENCH);
    command.args(words.split(' '));
    sandbox.run(command).unwrap()
}

#[test]
fn a_run_can_be_shown_plotted_and_compared() {
    let sandbox = sandbox();
    let run = bench(&sandbox, "--control --short --json --output out share/density@1 share/density@3");
    assert!(run.success(), "{run}");
    let results: serde_json::Value = serde_json::from_str(&run.stdout).unwrap();
    let figure = &results["figures"][0];
    let ratio = figure["sinter"][0].as_f64().unwrap() / figure["linux"][0].as_f64().unwrap();
    assert!((figure["ratio"]["median"].as_f64().unwrap() - ratio).abs() < 1e-9);
    assert!(fs::read_to_string(sandbox.folder().join("out/share-density.svg")).unwrap().contains("KiB a pod"));
    assert!(bench(&sandbox, "show out/results.json").stdout.contains("share/density@3"));
    assert!(bench(&sandbox, "compare out/results.json out/results.json").stdout.contains("+0.0%"));
}

#[test]
fn a_launcher_that_fails_gives_no_figure() {
    let run = bench(&sandbox(), "--sinter /bin/false --short share/cpu");
    assert_eq!(run.end, End::Exit(1), "{run}");
    assert!(run.stdout.contains("share/cpu failed: under Sinter"), "{run}");
}

#[test]
fn bad_input_is_named() {
    let sandbox = sandbox();
    fs::write(sandbox.folder().join("future.json"), r#"{"format": 99}"#).unwrap();
    for (words, cause) in [("micro/tc", "micro/tc"), ("micro/tcp@2", "no value"), ("show future.json", "format 99")] {
        let run = bench(&sandbox, words);
        assert!(run.end == End::Exit(2) && run.stderr.contains(cause), "{run}");
    }
}
