//! Open connections as people think of them: who talks to whom, and which way.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;

use sinter_control::report::{Connection, Protocol, Status, Transport};

use super::stats::transport_cell;
use super::table::{Table, cell};
use super::{ps, units};

/// The open connections from one client to one server.
#[derive(Clone, Debug)]
pub struct Link {
    pub route: Route,
    pub count: usize,
    /// In both directions.
    pub bytes: u64,
}

/// What the connections of a [`Link`] have in common.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    client: String,
    server: String,
    protocol: Protocol,
    transport: Transport,
    reason: Option<String>,
}

/// The pod's links.
pub fn of(status: &Status) -> Vec<Link> {
    let programs: HashMap<_, _> = status.processes.iter().map(|process| (process.pid, ps::program(process))).collect();
    let program =
        |end: &Connection| programs.get(&end.pid).map_or_else(|| format!("pid {}", end.pid), |name| (*name).to_owned());
    let is_local_server = |end: &&Connection| end.transport == Transport::Local && end.accepted;
    let servers: HashMap<_, _> =
        status.connections.iter().filter(is_local_server).map(|end| (plain(&end.server), end)).collect();
    let mut links = BTreeMap::new();
    for end in status.connections.iter().filter(|end| !is_local_server(end)) {
        let address = plain(&end.server);
        let local_server = servers.get(&address).filter(|_| end.transport == Transport::Local && !address.is_empty());
        let server = match if end.accepted { Some(end) } else { local_server.copied() } {
            Some(server) => format!("{} {address}", program(server)),
            None if address.is_empty() => "(socket pair)".into(),
            None => address,
        };
        let outsider =
            || end.client.parse().map_or("(outside)".into(), |it: SocketAddr| it.ip().to_canonical().to_string());
        let client = if end.accepted { outsider() } else { program(end) };
        let route =
            Route { client, server, protocol: end.protocol, transport: end.transport, reason: end.reason.clone() };
        let link = links.entry(route.clone()).or_insert(Link { route, count: 0, bytes: 0 });
        link.count += 1;
        link.bytes += end.bytes_sent + end.bytes_received;
    }
    links.into_values().collect()
}

/// An address as both ends would write it: a listener on IPv6 sees IPv4 ones mapped.
fn plain(address: &str) -> String {
    let canonical = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port()).to_string();
    address.parse().map_or_else(|_| address.to_owned(), canonical)
}

/// Links, with a column for their traffic.
pub fn table(links: &[Link], title: &str, traffic: impl Fn(&Link) -> String) -> Table {
    let mut table = Table::new(&["CLIENT", "SERVER", "TYPE", ">OPEN", title, "TRANSPORT", "WHY"]);
    for link in links {
        let Route { client, server, protocol, transport, reason } = &link.route;
        table.push([
            cell(client),
            cell(server),
            cell(units::word(protocol)),
            cell(link.count),
            cell(traffic(link)),
            transport_cell(*transport),
            cell(reason.as_deref().unwrap_or_default()),
        ]);
    }
    table
}
