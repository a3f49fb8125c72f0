//! `--metrics`: a child of the supervisor that answers `GET /metrics`.
//!
//! It is a process of its own so that no client can hold the pod up, and because `sinter run` is under a stand-in's filter.

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::prometheus;
use crate::peer::{self, Peer};
use crate::registry::{Found, Supervisor, Wanted};
use crate::{Context, Pod, Result, child};

/// One more takes the place of the oldest.
const MOST_CLIENTS: usize = 64;
/// For a request and its reply.
const CLIENT_TIME: Duration = Duration::from_secs(10);

/// The port, before it is served.
pub struct Exporter(TcpListener);

struct Client {
    peer: Peer,
    deadline: Instant,
    is_answered: bool,
}

impl Exporter {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let bound = TcpListener::bind(address).and_then(|socket| socket.set_nonblocking(true).map(|()| socket));
        bound.map(Self).context(format_args!("cannot serve metrics on {address}"))
    }

    /// Starts the child, which asks `pod` and `supervisor` and ends with them. Returns its pid.
    pub fn start(&self, pod: Option<&Pod>, supervisor: Option<UnixStream>) -> Result<i32> {
        let monitor = pod.map(Pod::connect).transpose()?;
        let kept = [Some(self.0.as_fd()), monitor.as_ref().map(AsFd::as_fd), supervisor.as_ref().map(AsFd::as_fd)];
        let kept: Vec<_> = kept.iter().flatten().map(AsRawFd::as_raw_fd).collect();
        let pod = Found { monitor, supervisor: supervisor.map(Supervisor::new), ..Found::default() };
        let started = child::start(None, &kept, |verdict| {
            *verdict = None;
            let _ = rustix::thread::set_name(c"sinter-metrics");
            self.serve(&pod)
        });
        started.map(|(pid, _)| pid)
    }

    fn serve(&self, pod: &Found) -> Result<()> {
        let mut clients = VecDeque::<Client>::new();
        loop {
            // The monitor says nothing unasked, so an event there is its end.
            let own = [self.0.as_fd()].into_iter().chain(pod.monitor.as_ref().map(AsFd::as_fd)).map(peer::readable);
            let interests = clients.iter().map(|client| client.peer.interest()).chain(own).collect();
            let ready = peer::wait(interests, clients.front().map(|client| client.deadline))?;
            let (of_clients, own) = ready.split_at(clients.len());
            if own.get(1) == Some(&true) {
                return Ok(());
            }
            for (client, _) in clients.iter_mut().zip(of_clients).filter(|(_, is_ready)| **is_ready) {
                client.peer.exchange();
                if !client.is_answered
                    && let Some(reply) = answer(&client.peer.received, pod)
                {
                    (client.peer.unsent, client.is_answered) = (reply.into(), true);
                }
            }
            clients.retain(|Client { peer, deadline, is_answered }| {
                !peer.is_lost && Instant::now() < *deadline && !(*is_answered && peer.unsent.is_empty())
            });
            if let Ok((socket, _)) = self.0.accept() {
                clients.drain(..(clients.len() + 1).saturating_sub(MOST_CLIENTS));
                let deadline = Instant::now() + CLIENT_TIME;
                clients.push_back(Client { peer: Peer::new(socket.into()), deadline, is_answered: false });
            }
        }
    }
}

/// The reply, once the request is whole.
fn answer(received: &[u8], pod: &Found) -> Option<String> {
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request.parse(received);
    let (status, body) = match (parsed, request.method, request.path.and_then(|path| path.split('?').next())) {
        (Ok(httparse::Status::Partial), ..) => return None,
        (Err(_), ..) => ("400 Bad Request", String::new()),
        (_, Some("GET" | "HEAD"), Some("/metrics")) => {
            match pod.snapshot_within(None, Wanted { processes: true, connections: false }) {
                Ok(Some(snapshot)) => ("200 OK", prometheus::render(&snapshot)),
                Ok(None) | Err(_) => ("503 Service Unavailable", String::new()),
            }
        }
        (_, _, Some("/metrics")) => ("405 Method Not Allowed\r\nAllow: GET, HEAD", String::new()),
        _ => ("404 Not Found", "Only /metrics is served here.\n".into()),
    };
    let headers = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close";
    let sent = if request.method == Some("HEAD") { "" } else { &body };
    Some(format!("HTTP/1.1 {status}\r\n{headers}\r\nContent-Length: {}\r\n\r\n{sent}", body.len()))
}
