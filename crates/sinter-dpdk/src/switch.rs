//! An Ethernet switch between the port and the pods.
//!
//! A pod has one address: the source of its first frame. It keeps it until it disconnects, and may use no other.

use crate::port::{self, Port};
use crate::{Idle, Options};
use sinter_nic::{Area, Event, Link, Mac, MemifOptions, Nic, Queue, Receiver, Role, Transmitter};
use std::error::Error;
use std::time::{Duration, Instant};

/// The most frames that a pod sends in one turn.
const BURST: usize = 32;

/// How often the pods' sockets are looked at.
const SERVICE_PERIOD: Duration = Duration::from_millis(5);

const NAP: Duration = Duration::from_micros(100);

/// Serves until a signal asks to stop.
pub fn serve(options: &Options) -> Result<(), Box<dyn Error>> {
    let (mut inlets, outlets): (Vec<_>, _) = options.pod.iter().map(|path| listen(path)).collect::<Result<_, _>>()?;
    let mut switch = Switch { outlets, forwarded: 0, dropped: 0 };
    let mut port = Port::open(&options.eal)?;
    let mut serviced = Instant::now();
    while !port::stop_asked() {
        let mut frames = port.receive(|frame| _ = switch.forward(None, frame));
        for (pod, inlet) in inlets.iter_mut().enumerate() {
            frames += inlet.receiver.receive(BURST, |frame| {
                if switch.forward(Some(pod), frame) {
                    port.send(frame);
                }
            });
        }
        if frames > 0 {
            port.flush();
            switch.outlets.iter_mut().for_each(|outlet| _ = outlet.transmitter.flush());
        } else if options.idle == Idle::Nap {
            std::thread::sleep(NAP);
        }
        if serviced.elapsed() >= SERVICE_PERIOD {
            inlets.iter_mut().zip(&mut switch.outlets).try_for_each(|(inlet, outlet)| inlet.service(outlet))?;
            serviced = Instant::now();
        }
    }
    let dropped = switch.dropped + port.dropped() + inlets.iter().map(|inlet| inlet.receiver.dropped()).sum::<u64>();
    eprintln!("sinter-dpdk: {} frames switched, {dropped} dropped", switch.forwarded);
    Ok(())
}

/// What comes from a pod.
struct Inlet {
    path: String,
    link: Link,
    receiver: Receiver,
}

/// What goes to a pod.
struct Outlet {
    transmitter: Transmitter,
    is_up: bool,
    mac: Option<Mac>,
}

fn listen(path: &str) -> Result<(Inlet, Outlet), sinter_nic::Error> {
    let options = MemifOptions { role: Role::Server, path: path.into(), addresses: Vec::new(), gateway: None };
    let Nic { link, mut queues } = Nic::memif(options, Area::reserve(None, None)?)?;
    let Queue { receiver, transmitter } = queues.remove(0);
    Ok((Inlet { path: path.into(), link, receiver }, Outlet { transmitter, is_up: false, mac: None }))
}

impl Inlet {
    fn service(&mut self, outlet: &mut Outlet) -> Result<(), sinter_nic::Error> {
        for event in self.link.service()? {
            match event {
                Event::Up => eprintln!("sinter-dpdk: {}: connected", self.path),
                Event::Down(reason) => {
                    outlet.mac = None;
                    eprintln!("sinter-dpdk: {}: disconnected: {reason}", self.path);
                }
                Event::Refused(reason) => eprintln!("sinter-dpdk: {}: refused a client: {reason}", self.path),
                Event::Changed | Event::Neighbour(..) | Event::Unfit(_) => {}
            }
        }
        outlet.is_up = self.link.properties().up;
        Ok(())
    }
}

struct Switch {
    outlets: Vec<Outlet>,
    forwarded: u64,
    dropped: u64,
}

impl Switch {
    /// Sends a frame from a pod, or the port, to the pods that it may be for. Returns whether it is for the port.
    fn forward(&mut self, from: Option<usize>, frame: &[u8]) -> bool {
        let Some((&destination, rest)) = frame.split_first_chunk::<6>() else { return false };
        if !rest.first_chunk().is_some_and(|&source| from.is_none_or(|pod| self.admit(pod, source))) {
            self.dropped += 1;
            return false;
        }
        self.forwarded += 1;
        let owner = self.owner(destination);
        for (pod, outlet) in self.outlets.iter_mut().enumerate() {
            // A pod that has not spoken yet may be the one with an unknown address.
            let is_for_pod = owner.map_or(is_group(destination) || outlet.mac.is_none(), |owner| owner == pod);
            if is_for_pod && outlet.is_up && from != Some(pod) {
                self.dropped += u64::from(outlet.transmitter.send(&[frame]).is_err());
            }
        }
        owner.is_none()
    }

    /// Whether a pod may send from `source`.
    fn admit(&mut self, pod: usize, source: Mac) -> bool {
        if self.outlets[pod].mac.is_none() && !is_group(source) && self.owner(source).is_none() {
            self.outlets[pod].mac = Some(source);
        }
        self.outlets[pod].mac == Some(source)
    }

    fn owner(&self, mac: Mac) -> Option<usize> {
        self.outlets.iter().position(|outlet| outlet.mac == Some(mac))
    }
}

fn is_group(mac: Mac) -> bool {
    mac[0] & 1 != 0
}
