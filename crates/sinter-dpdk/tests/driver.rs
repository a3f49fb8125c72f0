//! The driver on a virtual port. That port is DPDK's own memif driver, so our memif meets it here in both roles.

use sinter_nic::{Area, Mac, MemifOptions, Nic, Role};
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use tempfile::{TempDir, tempdir};

const WIRE: Mac = [2, 0, 0, 0, 0, 9];
const PODS: [Mac; 2] = [[2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]];
const EVERYONE: Mac = [0xff; 6];

fn eventually(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(15), "it never happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// The running program, which is killed if the test fails.
struct Driver {
    child: Child,
    folder: TempDir,
}

impl Driver {
    fn start(folder: TempDir, port: &[&str]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_sinter-dpdk"));
        command.current_dir(&folder).env("RUNTIME_DIRECTORY", folder.path());
        command.args(["--pod", "a", "--pod", "b", "--idle", "nap", "--"]);
        command.args(["--no-pci", "--no-huge", "--no-shconf", "--no-telemetry", "-m", "64"]).args(port);
        let child = command.stderr(std::fs::File::create(folder.path().join("log")).unwrap()).spawn().unwrap();
        Self { child, folder }
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    fn wait(&mut self) -> Option<i32> {
        eventually(|| self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }

    fn connect(&self, name: &str) -> Nic {
        let mut nic = None;
        eventually(|| {
            nic = open(Role::Client, &self.folder.path().join(name)).ok();
            nic.is_some()
        });
        nic.unwrap()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
        eprint!("{}", self.log());
    }
}

fn open(role: Role, path: &Path) -> Result<Nic, sinter_nic::Error> {
    let options = MemifOptions { role, path: path.to_str().unwrap().into(), addresses: Vec::new(), gateway: None };
    Nic::memif(options, Area::reserve(None, None)?)
}

/// Sends a frame, and returns it.
fn send(nic: &mut Nic, to: Mac, from: Mac, seed: usize) -> Vec<u8> {
    let frame = [&to[..], &from, &vec![seed as u8; 48 + seed % 1455]].concat();
    nic.queues[0].transmitter.send(&[&frame]).unwrap();
    nic.queues[0].transmitter.flush();
    frame
}

#[track_caller]
fn expect(nic: &mut Nic, frame: &[u8]) {
    let mut got = Vec::new();
    eventually(|| nic.queues[0].receiver.receive(1, |bytes| got = bytes.to_vec()) == 1);
    assert_eq!(got, frame);
}

/// Each link keeps its frames in order, so one that went astray fails the next `expect` there.
fn switches_frames(mut driver: Driver, mut wire: Nic) {
    let (mut a, mut b) = (driver.connect("a"), driver.connect("b"));
    let greeting = send(&mut a, EVERYONE, PODS[0], 1);
    expect(&mut wire, &greeting);
    expect(&mut b, &greeting);
    let answer = send(&mut b, PODS[0], PODS[1], 2);
    expect(&mut a, &answer);

    for round in 0..30 {
        for (pod, mac) in [(&mut a, PODS[0]), (&mut b, PODS[1])] {
            let seeds = round * 100..(round + 1) * 100;
            let inward: Vec<_> = seeds.clone().map(|seed| send(&mut wire, mac, WIRE, seed)).collect();
            let outward: Vec<_> = seeds.map(|seed| send(pod, WIRE, mac, seed)).collect();
            inward.iter().for_each(|frame| expect(pod, frame));
            outward.iter().for_each(|frame| expect(&mut wire, frame));
        }
    }

    send(&mut b, WIRE, PODS[0], 3);
    let honest = send(&mut b, WIRE, PODS[1], 4);
    expect(&mut wire, &honest);

    drop(a);
    let mut successor = driver.connect("a");
    let call = send(&mut wire, EVERYONE, WIRE, 5);
    expect(&mut successor, &call);
    expect(&mut b, &call);

    let pid = rustix::process::Pid::from_child(&driver.child);
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    assert_eq!(driver.wait(), Some(0));
    assert!(driver.log().contains(" frames switched, 1 dropped"));
    assert!(!driver.folder.path().join("a").exists());
}

/// DPDK's socket is abstract.
#[test]
#[cfg_attr(not(dpdk), ignore = "needs libdpdk-dev")]
fn with_dpdk_as_the_memif_server() {
    let folder = tempdir().unwrap();
    let name = format!("{}/wire", folder.path().display());
    let driver = Driver::start(folder, &[&format!("--vdev=net_memif0,role=server,socket={name}")]);
    // A pod is answered only once the port has started.
    drop(driver.connect("a"));
    let wire = open(Role::Client, format!("@{name}").as_ref()).unwrap();
    switches_frames(driver, wire);
}

/// DPDK's buffers are small, so that frames span several.
#[test]
#[cfg_attr(not(dpdk), ignore = "needs libdpdk-dev")]
fn with_dpdk_as_the_memif_client() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("wire");
    let mut wire = open(Role::Server, &path).unwrap();
    let port = format!("--vdev=net_memif0,role=client,socket={},socket-abstract=no,bsize=512", path.display());
    let driver = Driver::start(folder, &[&port]);
    eventually(|| wire.link.service().is_ok() && wire.link.properties().up);
    // DPDK offers its buffers once it has seen the handshake's end. This probe leaves with the next flush, when
    // both pods have spoken, and is for neither.
    eventually(|| wire.queues[0].transmitter.send(&[&[0; 60]]).is_ok());
    switches_frames(driver, wire);
}

#[test]
fn says_what_is_missing() {
    let mut driver = Driver::start(tempdir().unwrap(), &[]);
    assert_eq!(driver.wait(), Some(1));
    assert!(driver.log().contains(if cfg!(dpdk) { "found no port" } else { "install libdpdk-dev" }));
}
