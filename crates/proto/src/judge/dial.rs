//! Why a dial has not connected.

use std::time::Duration;

use super::errno::{EACCES, EADDRNOTAVAIL, EAFNOSUPPORT, EINVAL, EMFILE};
use super::{ListenerReport, NODE_PORTS, Outcome, PathEvidence, counted, refusal, seconds};
use crate::error::{Party, Phase};
use crate::{Cause, Error, SocketType};

/// A message lists this many addresses, and counts the rest.
const PATHS_SHOWN: usize = 6;
const MOVE_THE_PORT: &str = "use other ports, such as RANKWIRE_PORT_RANGE=40000-40999, or a root \
    port below 30000; `nft list ruleset` or `iptables-save` on that host shows the rule";

/// All that is known about a dial that has not connected. Its owner may add who the two ends are
/// and what the listener sees, and then calls [`judge`](Self::judge).
#[derive(Clone, Debug)]
pub struct DialEvidence {
    /// The dialling end.
    pub local: Party,
    /// The end that is wanted.
    pub peer: Party,
    /// What the connection is for.
    pub socket_type: SocketType,
    /// How long it has been tried.
    pub elapsed: Duration,
    /// Each address that was tried, in order of preference.
    pub paths: Vec<PathEvidence>,
    /// What the listener sees, if it could be asked.
    pub listener: Option<ListenerReport>,
    /// The job's table says that the peer listens there.
    pub is_listed: bool,
}

impl DialEvidence {
    /// The cause, the evidence in words, and what to try.
    pub fn judge(&self) -> Error {
        let Some(path) = most_telling(self.paths.iter(), self.elapsed) else {
            return Error::invalid("there is no address to dial").with_phase(Phase::Dial);
        };
        let cause = self.cause_on(path);
        let mut error = Error::new(cause, self.summary(path, cause))
            .with_phase(if has_connected(path) { Phase::Handshake } else { Phase::Dial })
            .with_local(Party {
                address: path.source.map(|ip| (ip, 0).into()),
                interface: path.interface.clone(),
                ..self.local.clone()
            })
            .with_peer(Party { address: path.address, ..self.peer.clone() });
        (error.evidence.errno, error.evidence.icmp) = match path.current() {
            Some(Outcome::Failed { errno, icmp }) => (Some(*errno), *icmp),
            Some(Outcome::Local(errno)) => (Some(*errno), None),
            Some(Outcome::NoDescriptor(_)) => (Some(EMFILE), None),
            Some(Outcome::NoPort(_)) => (Some(EADDRNOTAVAIL), None),
            _ => (None, None),
        };
        error.evidence.poll_events = path.poll_events;
        error.evidence.attempts = Some(self.paths.iter().map(|path| path.attempts).sum());
        error.evidence.elapsed = Some(self.elapsed);
        error.evidence.notes = self.notes(path);
        let (likely, advice) = self.explanation(path, cause);
        error.with_likely(likely).with_advice(advice)
    }

    /// The cause that `paths` point to after `elapsed`, with no message built.
    pub fn cause_of<'a>(
        paths: impl Iterator<Item = &'a PathEvidence>,
        elapsed: Duration,
    ) -> Option<Cause> {
        most_telling(paths, elapsed).map(|path| path.cause(elapsed))
    }

    /// The cause that [`judge`](Self::judge) gives, unless there is no address.
    pub fn cause(&self) -> Option<Cause> {
        most_telling(self.paths.iter(), self.elapsed).map(|path| self.cause_on(path))
    }

    fn cause_on(&self, path: &PathEvidence) -> Cause {
        let cause = path.cause(self.elapsed);
        let Some(listener) = &self.listener else {
            let is_stopped = self.is_listed && cause == Cause::NotAPeer && is_mute(path);
            return if is_stopped { Cause::PeerStalled } else { cause };
        };
        match cause {
            Cause::NotAPeer if listener.starved_at.is_some() => Cause::FdsExhausted,
            Cause::NoAnswer | Cause::Refused if listener.reaches_itself == Some(false) => {
                Cause::PortHijacked
            }
            // The hello lies in its queue, so it is the listener that is slow.
            Cause::NotAPeer if listener.queued > 0 && is_mute(path) => Cause::PeerStalled,
            // It is listening, and yet something else answered in its place.
            Cause::NotAPeer if !matches!(path.current(), Some(Outcome::Insecure(_))) => {
                Cause::PortHijacked
            }
            _ => cause,
        }
    }

    fn summary(&self, path: &PathEvidence, cause: Cause) -> String {
        let local = self.local.rank.map_or(String::new(), |_| format!("{} ", self.local));
        let peer = match (self.peer.rank, path.address) {
            (None, _) if self.peer.host.is_none() => path.target.clone(),
            (None, _) | (_, None) => format!("{} at {}", self.peer, path.target),
            (Some(_), address) => Party { address, ..self.peer.clone() }.to_string(),
        };
        let socket_type = self.socket_type;
        match cause {
            Cause::WrongJob | Cause::WrongType | Cause::WrongVersion | Cause::SettingsMismatch => {
                format!("{local}cannot open a {socket_type} connection to {peer}, which refused it")
            }
            _ => format!("{local}cannot reach {peer} to open a {socket_type} connection"),
        }
    }

    fn notes(&self, chosen: &PathEvidence) -> Vec<String> {
        let route = |path: &PathEvidence| {
            let source = path.source.map(|source| format!(" from {source}"));
            let interface = path.interface.as_ref().map(|name| format!(" on {name}"));
            let gateway = path.gateway.map(|gateway| format!(" via {gateway}"));
            [source, interface, gateway].into_iter().flatten().collect::<String>()
        };
        let (attempts, elapsed) = (counted(chosen.attempts, "attempt"), seconds(self.elapsed));
        let mut notes =
            vec![format!("{attempts} in {elapsed}{}; {}", route(chosen), chosen.observation())];
        let others = self.paths.iter().filter(|path| !std::ptr::eq(*path, chosen));
        notes.extend(others.take(PATHS_SHOWN - 1).map(|path| {
            format!("also tried {}{}: {}", path.target, route(path), path.observation())
        }));
        if self.paths.len() > PATHS_SHOWN {
            notes.push(format!("and {} more", self.paths.len() - PATHS_SHOWN));
        }
        if let Some(listener) = &self.listener {
            let who = self.peer.rank.map_or("the listener".into(), |rank| format!("rank {rank}"));
            notes.push(format!("{who} {listener}"));
        }
        notes
    }

    /// Whether the address of a peer on another host is also our own.
    fn is_shared(&self, path: &PathEvidence) -> bool {
        self.is_listed && path.source.is_some() && path.source == path.address.map(|it| it.ip())
    }

    /// The likely reason, and what to try.
    fn explanation(&self, path: &PathEvidence, cause: Cause) -> (String, String) {
        let host = path.address.map_or(path.target.clone(), |address| address.ip().to_string());
        let port = path.address.map_or(0, |address| address.port());
        let node_port = match NODE_PORTS.contains(&port) {
            true => ", such as a Kubernetes NodePort (30000-32767)",
            false => "",
        };
        let open_the_port = format!(
            "let TCP port {port} through to {host}, or set RANKWIRE_PORT_RANGE and the root's port \
             to ports that are open"
        );
        let pick_a_network = format!(
            "`rankwire ifaces --peer {host}` shows the route; RANKWIRE_IFNAME picks a network that all hosts share"
        );
        let listens = self.listener.is_some();
        let (likely, advice): (&str, &str) = match (cause, path.current()) {
            (Cause::Refused | Cause::WrongJob | Cause::PortHijacked, _) if self.is_shared(path) => {
                (
                    &format!("both hosts have the address {host}, so this host has dialled itself"),
                    "name an interface whose address is unique with RANKWIRE_IFNAME, or set RANKWIRE_ADVERTISE",
                )
            }
            (Cause::PeerStalled, _) if !listens => (
                "that process is stopped, or a NAT rule gives its port to a program that says nothing",
                "run `rankwire status` on its host",
            ),
            (Cause::PortHijacked, _) => (
                &format!(
                    "a firewall or NAT rule takes port {port} before the listener gets it{node_port}"
                ),
                MOVE_THE_PORT,
            ),
            (_, Some(Outcome::Refused(refusal))) => refusal::explanation(*refusal),
            (_, Some(Outcome::Insecure(_))) => (
                "something on the path alters or drops the traffic, or the listener exited just then",
                "look for a proxy, a firewall that inspects TLS, or a faulty NIC between the hosts",
            ),
            (Cause::WrongJob, _) => refusal::explanation(crate::handshake::Refusal::Key),
            (Cause::NameUnresolved, _) => (
                "the name is misspelt, its host is not registered yet, or this host's DNS is down",
                "check it with `getent hosts`, or give a numeric address",
            ),
            (Cause::FdsExhausted, _) => (
                "the hard limit on open files is too low for this job, or the program leaks descriptors",
                "raise it with `ulimit -Hn`, LimitNOFILE= or `docker run --ulimit nofile=`",
            ),
            (Cause::PortsExhausted, _) => (
                "too many connections to this address are open or in TIME_WAIT",
                "widen net.ipv4.ip_local_port_range; `ss -tan` shows what holds the ports",
            ),
            (Cause::NoInterface, _) => (
                "the interface was removed or renamed",
                "`rankwire ifaces` shows what this host has",
            ),
            (Cause::NoRoute, Some(Outcome::Local(EAFNOSUPPORT | EADDRNOTAVAIL))) => (
                "this host has no usable address of that family, as when IPv6 is turned off",
                "give an address of the other family, or set NCCL_SOCKET_FAMILY",
            ),
            (Cause::NoRoute, Some(Outcome::Local(EACCES | EINVAL))) => {
                ("a prohibit or blackhole route on this host covers that address", &pick_a_network)
            }
            (Cause::NoRoute, Some(Outcome::Local(_))) => {
                ("the address is on a network that this host has no route to", &pick_a_network)
            }
            (Cause::NoRoute, _) => {
                ("a router on the way has no route to that network", &pick_a_network)
            }
            (Cause::HostAbsent, _) => (
                "the host is down, the address is wrong, or it lies on another link than the route says",
                &format!("check that {host} is up and has that address; {pick_a_network}"),
            ),
            (Cause::Rejected, _) => (
                &format!("a firewall rule rejects connections to that port{node_port}"),
                &open_the_port,
            ),
            (Cause::Refused, _) if listens => (
                &format!("a firewall or NAT rule resets connections to that port{node_port}"),
                MOVE_THE_PORT,
            ),
            (Cause::Refused, _) => (
                "nothing listens there: the process has not started, has exited, or uses another address or port; or a firewall answers with resets",
                "look at that process's own log, and at `ss -ltn` on its host",
            ),
            (Cause::NotAPeer | Cause::PeerStalled, _) if is_mute(path) => (
                "its owner is not accepting: it is stopped, busy, or dialling too, as in a ring whose ranks all connect first and have no Acceptor; or another program listens there",
                &format!("`ss -ltnp 'sport = {port}'` on that host shows who listens"),
            ),
            (Cause::NotAPeer, _) => (
                "another program holds that port, such as PyTorch's store, NCCL or a proxy",
                &format!(
                    "choose another port; `ss -ltnp 'sport = {port}'` on that host shows who listens"
                ),
            ),
            (Cause::NoAnswer, _) if self.listener.is_some_and(|report| report.overflows > 0) => {
                ("the listener's accept queue overflows", "raise net.core.somaxconn on its host")
            }
            (Cause::NoAnswer, Some(Outcome::Mute { .. } | Outcome::Local(_))) => (
                "the listener's accept queue is full because it is stopped or overloaded, or the path failed just after the connect",
                "check that the process runs; `ss -ltn` on its host shows the queue",
            ),
            (Cause::NoAnswer, _) if listens => (
                &format!(
                    "a firewall or NAT rule takes that port{node_port}, or this network does not lead to that host"
                ),
                if node_port.is_empty() { &open_the_port } else { MOVE_THE_PORT },
            ),
            (Cause::NoAnswer, _) => (
                &format!(
                    "a firewall drops the packets, the host is down, a NAT rule takes that port{node_port}, or the listener's accept queue is full"
                ),
                &open_the_port,
            ),
            _ => (
                "this host's kernel or sandbox does not allow the call",
                "look at `dmesg`, and at the container's limits",
            ),
        };
        (likely.into(), advice.into())
    }
}

/// The path that got furthest, and of those the most preferred.
fn most_telling<'a>(
    paths: impl Iterator<Item = &'a PathEvidence>,
    elapsed: Duration,
) -> Option<&'a PathEvidence> {
    paths.min_by_key(|path| match path.cause(elapsed) {
        Cause::WrongType | Cause::SettingsMismatch => 0,
        Cause::FdsExhausted | Cause::PortsExhausted => 1,
        Cause::WrongVersion | Cause::WrongJob => 2,
        Cause::NotAPeer => 3,
        Cause::Rejected => 4,
        Cause::Refused if path.address.is_some() => 5,
        Cause::NoAnswer => 6,
        Cause::HostAbsent => 7,
        Cause::Refused => 9,
        _ => 8,
    })
}

fn is_mute(path: &PathEvidence) -> bool {
    matches!(path.current(), Some(Outcome::Mute { .. }))
}

fn has_connected(path: &PathEvidence) -> bool {
    use Outcome::{Closed, Echo, Foreign, Insecure, Mute, Refused, Unproven};
    matches!(
        path.current(),
        Some(Mute { .. } | Closed | Foreign(_) | Echo | Unproven | Insecure(_) | Refused(_))
    )
}
