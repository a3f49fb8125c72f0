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
    since(&[], status)
}

/// The same, with only the bytes that each connection has carried since it was among the `earlier` ones.
pub fn since(earlier: &[Connection], status: &Status) -> Vec<Link> {
    // Unix connections may have all of this in common, and then count as one.
    let identity = |end: &Connection| (end.pid, end.accepted, end.client.clone(), end.server.clone());
    let mut carried = HashMap::<_, u64>::new();
    earlier.iter().for_each(|end| *carried.entry(identity(end)).or_default() += end.bytes_sent + end.bytes_received);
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
        let no_channel = end.no_channel.as_ref().map_or_else(String::new, |why| format!("; no channel: {why}"));
        let reason = end.reason.clone().map(|reason| reason + &no_channel);
        let route = Route { client, server, protocol: end.protocol, transport: end.transport, reason };
        let link = links.entry(route.clone()).or_insert(Link { route, count: 0, bytes: 0 });
        link.count += 1;
        let (total, before) = (end.bytes_sent + end.bytes_received, carried.entry(identity(end)).or_default());
        link.bytes += total.saturating_sub(*before);
        *before = before.saturating_sub(total);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_that_has_closed_hides_no_traffic_of_the_others() {
        let end = |port: u16, bytes_sent| Connection {
            pid: 1,
            protocol: Protocol::Tcp,
            client: format!("127.0.0.1:{port}"),
            server: "127.0.0.1:80".into(),
            accepted: false,
            transport: Transport::Local,
            reason: None,
            no_channel: None,
            bytes_sent,
            bytes_received: 0,
        };
        let now = Status { connections: vec![end(2, 15), end(3, 7)], ..Status::default() };
        let links = since(&[end(1, 1000), end(2, 10)], &now);
        assert_eq!(Vec::from_iter(links.iter().map(|link| (link.count, link.bytes))), [(2, 12)]);
    }
}
