//! What pod files mean, and what their mistakes say.

use super::*;

fn parse(text: &str) -> Result<PodFile, Mistake> {
    PodFile::parse(text, Path::new("/usr/pod.toml"))
}

#[test]
fn every_key_is_read() {
    let pod = parse(
        r#"
        version = 1
        workers = 2
        wait_all = true
        [programs.app]
        command = "sh -c 'echo $A | cat' \"two words\""
        after = ["store"]
        env = { A = "b", PORT = 8080 }
        cwd = "bin"
        restart = "on-failure"
        class = "batch"
        memory = "1.5 GiB"
        live = { http = "http://[::1]:81?a=b", failures = 2 }
        stop = { signal = "sigquit", grace = "2s" }
        log = "app.log"
        [programs.store]
        command = ["sleep", 1]
        ready = { tcp = "192.0.2.1:80", timeout = "1m" }
        "#,
    )
    .unwrap();
    let [store, app] = &pod.programs[..] else { panic!("{pod:?}") };
    assert_eq!(
        (pod.default_name.as_str(), pod.options.workers.map(u32::from), pod.options.wait_all),
        ("usr", Some(2), true)
    );
    assert_eq!(app.command, ["sh", "-c", "echo $A | cat", "two words"]);
    assert_eq!(app.env, [("A".into(), "b".into()), ("PORT".into(), "8080".into())]);
    assert_eq!(
        (&app.after[..], &*app.cwd, app.log.as_deref()),
        (&["store".to_owned()][..], "/usr/bin".as_ref(), Some("/usr/app.log".as_ref()))
    );
    assert_eq!((app.restart, app.class, app.fuse), (Restart::OnFailure, Class::Batch, false));
    assert_eq!((app.stop_signal, app.stop_grace), (libc::SIGQUIT, Some(Duration::from_secs(2))));
    assert_eq!(app.memory_bytes, Some(3 << 29));
    let url = Url { authority: "[::1]:81".into(), host: "::1".into(), port: 81, target: "/?a=b".into() };
    assert_eq!(app.live.as_ref().map(|live| (&live.probe, live.failures)), Some((&Probe::Http(url), 2)));
    let probe = Probe::Tcp(vec!["192.0.2.1:80".parse().unwrap()]);
    assert_eq!(store.ready, Some(Ready { probe, timeout: Duration::from_secs(60) }));
}

#[test]
fn mistakes_name_their_place_and_fix() {
    for (lines, marked, problem, fix) in [
        ("comand = 'x'", "comand", "unknown key `comand`", "did you mean `command`?"),
        ("workers = 2", "workers", "unknown key", "move it above"),
        ("cpu = '0%'", "'0%'", "cpu", "percentage"),
        ("fuse = 'no'", "'no'", "`fuse` cannot be a string", "true or false"),
        ("restart = 'yes'", "'yes'", "bad value", "\"on-failure\""),
        ("stop = { grace = 10 }", "10", "cannot be a number", "\"10s\""),
        ("stop = { signal = 'TREM' }", "'TREM'", "bad value", "\"TERM\""),
        ("ready = { tcp = 70000 }", "70000", "bad value", "65535"),
        ("ready = { tpc = 1 }", "tpc", "unknown key", "tcp"),
        ("ready = {}", "{}", "exactly one", "`tcp`"),
        ("ready = { http = 'localhost:80' }", "'localhost:80'", "bad value", "http://"),
        ("ready = { http = 'http://a:99999/' }", "'http://a:99999/'", "bad value", "http://"),
        ("ready = { http = 'https://a/' }", "'https://a/'", "bad value", "curl"),
        ("live = { exit = true }", "exit", "unknown key", ""),
        ("live = { tcp = 1, interval = '0s' }", "'0s'", "bad value", "above zero"),
        ("memory = '512'", "'512'", "bad value", "\"512M\""),
        ("memory = '1G'\nfuse = true", "true", "space of its own", "remove"),
        ("native = true\ncpu = '5%'", "cpu", "native program", "remove"),
        ("env-file = 'no-such'", "'no-such'", "no file /usr/no-such", "named here"),
        ("after = ['frist']", "'frist'", "no program `frist`", "did you mean `first`?"),
        ("after = ['first']", "'first'", "first -> first", "remove"),
        (
            "after = ['b']\n[programs.b]\ncommand = 'true'\nafter = [\"first\"]",
            "\"first\"",
            "first -> b -> first",
            "remove",
        ),
        ("user = 'no-such-user'", "'no-such-user'", "unknown user `no-such-user`", "create"),
        ("cwd = 'no-such'", "'no-such'", "no folder /usr/no-such", "make it"),
        ("env = { 'A=B' = '' }", "'A=B'", "cannot name", "`=`"),
        ("[programs.b]", "b", "`b` has no command", "add `command"),
        ("[programs.b]\ncommand = 'no-such x'", "'no-such x'", "no-such: command not found", "install"),
        ("[programs.b]\ncommand = 'true >log'", "'true >log'", "shell's `>`", "\"sh\""),
        ("[programs.b]\ncommand = []", "[]", "empty", "name a program"),
    ] {
        let text = format!("[programs.first]\ncommand = 'true'\n{lines}");
        let mistake = parse(&text).unwrap_err();
        assert_eq!(&text[mistake.span.clone()], marked);
        assert!(mistake.problem.contains(problem) && mistake.fix.contains(fix), "{lines}: {mistake:?}");
    }
}

#[test]
fn a_later_version_is_refused_before_its_keys() {
    assert!(parse("novelty = 1\nversion = 2").unwrap_err().problem.contains("version 2"));
}
