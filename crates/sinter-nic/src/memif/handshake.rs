//! The handshake of either role, one message at a time.

use super::message::{Ack, AddRegion, AddRing, Channel, Connect, Connected, Hello, Init, Message};
use super::message::{Reason, VERSION, field};
use super::session::{MAX_LOG2_SLOTS, MAX_REGIONS, Region, Ring, Session};
use alloc::format;
use alloc::vec::Vec;
use rustix::fd::AsFd;

const NAME: &str = "sinter";

/// How far a connection has come.
pub enum Stage {
    /// A server waits for the client to pick an interface.
    Greeted,
    /// A server collects regions and rings.
    Collecting { regions: Vec<Region>, inward: Option<Ring>, outward: Option<Ring> },
    /// A client waits for the server's greeting.
    Dialled,
    /// A client has described `sent` parts of its memory, and waits for the answer.
    Describing { session: Session, sent: u8 },
    /// The handshake is over, and no message but the last is expected.
    Established,
}

impl Stage {
    /// Begins as a server.
    pub fn greet(channel: &Channel) -> Result<Self, Reason> {
        let hello = Hello {
            name: field(NAME),
            min_version: VERSION,
            max_version: VERSION,
            max_region: MAX_REGIONS - 1,
            max_rings: [0, 0],
            max_log2_slots: MAX_LOG2_SLOTS,
        };
        channel.send(&hello, None).map(|()| Self::Greeted)
    }

    /// Answers a message. Returns the next stage, and the session if this message completes it.
    pub fn advance(self, channel: &Channel, message: Message) -> Result<(Self, Option<Session>), Reason> {
        let next = match self {
            Self::Greeted => admit(channel, &message.expect()?)?,
            Self::Collecting { regions, inward, outward } if message.body::<Connect>().is_some() => {
                let (inward, outward) = inward.zip(outward).ok_or("a ring is needed in each direction")?;
                channel.send(&Connected { name: field(NAME) }, None)?;
                return Ok((Self::Established, Some(Session { regions, inward, outward })));
            }
            Self::Collecting { mut regions, mut inward, mut outward } => {
                collect(message, &mut regions, [&mut outward, &mut inward])?;
                channel.send(&Ack {}, None)?;
                Self::Collecting { regions, inward, outward }
            }
            Self::Dialled => introduce(channel, &message.expect()?)?,
            Self::Describing { session, sent: sent @ ..4 } => {
                message.expect::<Ack>()?;
                describe(channel, &session, sent)?;
                Self::Describing { session, sent: sent + 1 }
            }
            Self::Describing { session, .. } => {
                message.expect::<Connected>()?;
                session.offer_buffers().map_err(|errno| format!("cannot offer buffers: {errno}"))?;
                return Ok((Self::Established, Some(session)));
            }
            Self::Established => return Err("a memif message came after the handshake".into()),
        };
        Ok((next, None))
    }
}

fn admit(channel: &Channel, init: &Init) -> Result<Stage, Reason> {
    if (init.version, init.id, init.mode) != (VERSION, 0, 0) {
        return Err("only memif 2.0, interface id 0 and Ethernet mode are served".into());
    }
    channel.send(&Ack {}, None)?;
    Ok(Stage::Collecting { regions: Vec::new(), inward: None, outward: None })
}

/// Takes in a region or a ring. `rings` has the one to the client first.
fn collect(mut message: Message, regions: &mut Vec<Region>, rings: [&mut Option<Ring>; 2]) -> Result<(), Reason> {
    let file = message.file.take().ok_or("a region or ring came without its descriptor")?;
    if let Some(AddRegion { index, bytes }) = message.body() {
        if usize::from(index) != regions.len() || index >= MAX_REGIONS {
            return Err("the regions are out of order or too many".into());
        }
        regions.push(Region::adopt(file, bytes, regions)?);
    } else {
        let ring: AddRing = message.expect()?;
        *rings[usize::from(ring.to_server & 1)] = Some(Ring::adopt(&ring, file, regions)?);
    }
    Ok(())
}

fn introduce(channel: &Channel, hello: &Hello) -> Result<Stage, Reason> {
    if !(hello.min_version..=hello.max_version).contains(&VERSION) {
        return Err("the server does not speak memif 2.0".into());
    }
    let session = Session::create(hello.max_log2_slots).map_err(|errno| format!("cannot make the rings: {errno}"))?;
    channel.send(&Init { version: VERSION, id: 0, mode: 0, secret: [0; 24], name: field(NAME) }, None)?;
    Ok(Stage::Describing { session, sent: 0 })
}

/// Sends one of a client's four parts: the region, each ring, and the request to connect.
fn describe(channel: &Channel, session: &Session, part: u8) -> Result<(), Reason> {
    let add_ring = |ring: &Ring, to_server| {
        let (offset, log2_slots) = (ring.start as u32, ring.log2_slots);
        let body = AddRing { to_server, index: 0, region: 0, offset, log2_slots, private_bytes: 0 };
        channel.send(&body, Some(ring.doorbell.as_fd()))
    };
    let region = &session.regions[0];
    match part {
        0 => channel.send(&AddRegion { index: 0, bytes: region.bytes as u64 }, Some(region.file.as_fd())),
        1 => add_ring(&session.outward, 1),
        2 => add_ring(&session.inward, 0),
        _ => channel.send(&Connect { name: field(NAME) }, None),
    }
}
