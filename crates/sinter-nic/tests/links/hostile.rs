//! A memif client, written out byte by byte, that breaks the rules.

use crate::memif::{connect, listen};
use crate::support::{await_event, next_frame};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage};
use sinter_nic::{Event, Nic, SendError};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use tempfile::{TempDir, tempdir};

const REGION_BYTES: u32 = 8192;
const TO_CLIENT: u32 = 1024;

/// What the client claims. Its rings have 8 slots, at 0 and at [`TO_CLIENT`].
#[derive(Clone, Copy)]
struct Claims {
    seals: SealFlags,
    file_bytes: u64,
    region_bytes: u64,
    ring_region: u16,
    ring_offset: u32,
    log2_slots: u8,
}

const HONEST: Claims = Claims {
    seals: SealFlags::SHRINK,
    file_bytes: REGION_BYTES as u64,
    region_bytes: REGION_BYTES as u64,
    ring_region: 0,
    ring_offset: 0,
    log2_slots: 3,
};

struct Client {
    socket: OwnedFd,
    memory: File,
}

impl Client {
    /// Sends a whole handshake without waiting for answers, and returns the server's verdict.
    fn connect(server: &mut Nic, folder: &TempDir, claims: Claims) -> (Self, Event) {
        let socket = net::socket(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, None).unwrap();
        net::connect(&socket, &net::SocketAddrUnix::new(folder.path().join("link")).unwrap()).unwrap();
        let client = Self { socket, memory: memfd_create("hostile", MemfdFlags::ALLOW_SEALING).unwrap().into() };
        client.memory.set_len(claims.file_bytes).unwrap();
        fcntl_add_seals(&client.memory, claims.seals).unwrap();
        client.say(&[&[3, 0, 0, 2]], None);
        client.say(&[&[4, 0, 0, 0], &claims.region_bytes.to_le_bytes()], Some(client.memory.as_fd()));
        for (to_server, place, claimed) in [(1, 0, claims.ring_offset), (0, TO_CLIENT, TO_CLIENT)] {
            client.write(place, &0x3e3_1f20_u32.to_le_bytes());
            let (region, offset) = (claims.ring_region.to_le_bytes(), claimed.to_le_bytes());
            let doorbell = eventfd(0, EventfdFlags::empty()).unwrap();
            client.say(&[&[5, 0, to_server, 0, 0, 0], &region, &offset, &[claims.log2_slots]], Some(doorbell.as_fd()));
        }
        client.say(&[&[6, 0]], None);
        (client, await_event(&mut server.link, |_| true))
    }

    fn say(&self, parts: &[&[u8]], file: Option<BorrowedFd>) {
        let mut message = parts.concat();
        message.resize(128, 0);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        net::sendmsg(&self.socket, &[std::io::IoSlice::new(&message)], &mut control, net::SendFlags::empty()).unwrap();
    }

    fn write(&self, offset: u32, bytes: &[u8]) {
        self.memory.write_all_at(bytes, offset.into()).unwrap();
    }

    /// Writes a descriptor, whose first word holds its flags and region, and moves the head past it.
    fn publish(&self, ring: u32, index: u16, descriptor: [u32; 3]) {
        self.write(ring + 128 + u32::from(index % 8) * 16, descriptor.map(u32::to_le_bytes).as_flattened());
        self.write(ring + 6, &index.wrapping_add(1).to_le_bytes());
    }
}

pub fn unsafe_memory_is_refused() {
    let folder = tempdir().unwrap();
    let mut server = listen(&folder);
    for (claims, cause) in [
        (Claims { seals: SealFlags::empty(), ..HONEST }, "F_SEAL_SHRINK"),
        (Claims { file_bytes: 4096, ..HONEST }, "shorter"),
        (Claims { region_bytes: u64::MAX, ..HONEST }, "shorter"),
        (Claims { file_bytes: 1 << 40, region_bytes: 1 << 40, ..HONEST }, "exceed"),
        (Claims { ring_region: 1, ..HONEST }, "outside"),
        (Claims { ring_offset: REGION_BYTES - 252, ..HONEST }, "outside"),
        (Claims { ring_offset: 1, ..HONEST }, "misaligned"),
        (Claims { ring_offset: 64, ..HONEST }, "cookie"),
        (Claims { log2_slots: 9, ..HONEST }, "outside"),
        (Claims { log2_slots: 200, ..HONEST }, "slots"),
    ] {
        let (_, verdict) = Client::connect(&mut server, &folder, claims);
        assert!(matches!(&verdict, Event::Refused(reason) if reason.contains(cause)), "{cause}: {verdict:?}");
    }
    assert!(connect(&mut server.link, &folder).link.properties().up);
}

pub fn bad_descriptors_are_dropped() {
    let folder = tempdir().unwrap();
    let mut server = listen(&folder);
    let (client, _) = Client::connect(&mut server, &folder, HONEST);
    let queue = &mut server.queues[0];
    let bad = [[1 << 16, 60, 0], [0, 60, REGION_BYTES - 59], [0, u32::MAX, 1], [0, 60, u32::MAX], [0, 0, 0]];
    for (index, descriptor) in (0..).zip(bad) {
        client.publish(0, index, descriptor);
        client.publish(TO_CLIENT, 0, descriptor);
        assert_eq!(queue.transmitter.send(&[&[0; 60]]), Err(SendError::Down));
    }
    client.publish(0, 5, [1, 60, 4096]);
    assert_eq!((queue.receiver.receive(9, |_| ()), queue.receiver.dropped()), (0, 6));
    client.write(REGION_BYTES - 60, &[7; 60]);
    client.publish(0, 6, [0, 60, REGION_BYTES - 60]);
    assert_eq!(next_frame(&mut queue.receiver), [7; 60]);
}

/// The region has unmapped addresses behind it, so any step outside ends the test.
pub fn scribbled_rings_do_no_harm() {
    let folder = tempdir().unwrap();
    let mut server = listen(&folder);
    let (client, _) = Client::connect(&mut server, &folder, HONEST);
    let mut state = 1_u64;
    let mut below = |limit: u32| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as u32 % limit
    };
    let (queue, mut received, mut sent) = (&mut server.queues[0], 0, 0);
    for _ in 0..20_000 {
        for ring in [0, TO_CLIENT] {
            let mut tail = [0; 2];
            client.memory.read_exact_at(&mut tail, (ring + 64).into()).unwrap();
            let index = u16::from_le_bytes(tail).wrapping_add(below(12) as u16).wrapping_sub(2);
            client.publish(ring, index, [below(2) | (below(9) / 8) << 16, below(3000), 2048 + below(7000)]);
        }
        received += queue.receiver.receive(4, |frame| assert!(frame.len() >= 14));
        sent += usize::from(queue.transmitter.send(&[&[0xff; 2000]]).is_ok());
        queue.transmitter.flush();
    }
    assert!(received > 0 && sent > 0 && queue.receiver.dropped() > 0);
}
