//! Faults of the way to a peer, and the findings for those that were worked around.

use std::time::Duration;

use super::Fault;
use crate::error::{Party, Phase};
use crate::group::directory::{Directory, root_party};
use crate::group::ids::PeerId;
use crate::group::machine::{DialState, RootFacts};
use crate::judge::{DialEvidence, LinkSample, ListenerReport, NODE_PORTS, counted, seconds};
use crate::{Cause, Error, SocketType};

/// How a link ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ending {
    Closed,
    /// With the kernel's error number.
    Reset(Option<i32>),
    /// It carried nothing, and one end gave it up.
    Dropped,
}

pub(crate) enum PathFault<'a> {
    /// A dial has not connected. With no `state`, there was nothing to dial or nothing is known yet.
    Dial {
        peer: PeerId,
        socket_type: SocketType,
        elapsed: Duration,
        state: Option<&'a DialState>,
        listener: Option<ListenerReport>,
        moved_to: Option<u16>,
    },
    /// A link has gone silent, and a new `dial` has met this.
    Link {
        trouble: Error,
        dial: Option<Error>,
    },
    /// A link has ended, and the peer refuses a new one or does not come back.
    Exited {
        peer: PeerId,
        ending: Ending,
        was_unheard: bool,
    },
    /// A link has ended, and nothing shows whether the peer lives.
    NotResumed {
        peer: PeerId,
        ending: Ending,
        dial: Option<Error>,
    },
    /// A rank that we had no link to is no longer there.
    Gone {
        peer: PeerId,
        dial: Option<Error>,
    },

    // Findings.
    Resumed {
        peer: PeerId,
        ending: Ending,
    },
    CameBack {
        peer: PeerId,
        silence: Duration,
    },
    BlackHole {
        peer: PeerId,
        sample: LinkSample,
        segments: u16,
    },
    PortMoved {
        peer: PeerId,
        port: u16,
        trouble: Error,
    },
    Relayed {
        peer: PeerId,
        hop: PeerId,
        trouble: Error,
    },
}

impl Fault for PathFault<'_> {
    fn into_error(self, directory: &Directory) -> Error {
        let local = directory.local_party();
        let between = |cause, peer: Party, summary: String| {
            Error::new(cause, summary)
                .with_phase(directory.phase())
                .with_local(local.clone())
                .with_peer(peer)
        };
        match self {
            Self::Dial { peer, socket_type, elapsed, state, listener, moved_to } => {
                let Some(state) = state else { return undialled(directory, peer, elapsed) };
                let is_root = peer == PeerId::ROOT;
                let evidence = DialEvidence {
                    local,
                    peer: if is_root { root_party() } else { directory.party_of(peer) },
                    socket_type,
                    elapsed,
                    paths: state.evidence.paths.clone(),
                    listener,
                    is_listed: !is_root,
                };
                match &state.root {
                    Some(root) => explain_root(evidence.judge(), root),
                    None => explain_moved_port(evidence.judge(), moved_to),
                }
            }
            Self::Link { mut trouble, dial } => {
                if let (Some(from), Some(to)) = (trouble.local.address, trouble.peer.address) {
                    let nic = trouble.local.interface.as_ref().map(|nic| format!(" on {nic}"));
                    let nic = nic.unwrap_or_default();
                    trouble = trouble.with_note(format!("the link runs from {from}{nic} to {to}"));
                }
                with_new_dial(trouble, dial).with_phase(directory.phase())
            }
            Self::Exited { peer, ending, was_unheard } => {
                exited(directory, peer, ending, was_unheard)
            }
            Self::NotResumed { peer, ending, dial } => {
                let peer = directory.party_of(peer);
                let summary = format!("the link from {local} to {peer} is lost");
                let error = between(Cause::LinkLost, peer, summary)
                    .with_note(format!("it {}, and no new one can be made", ending.verb()))
                    .with_likely("something on the path ended the link, and lets no new one through; or that process has exited, on a host that cannot be dialled")
                    .with_advice("read that rank's own output; if it lived, look for a firewall, NAT or proxy between the hosts, and open a port for RANKWIRE_PORT_RANGE so that links can be made again");
                with_new_dial(ending.add_errno(error), dial)
            }
            Self::Gone { peer, dial } => {
                let peer = directory.party_of(peer);
                let summary = format!("{peer} has closed its groups or exited");
                let mut error = between(Cause::PeerExited, peer, summary).with_phase(Phase::Dial);
                error.evidence = dial.map(|dial| dial.evidence.clone()).unwrap_or_default();
                error
                    .with_note("the tree no longer reaches it")
                    .with_note("if it lives, a firewall rejects the dial, and the ranks that could relay have left")
                    .with_advice("read that rank's own output")
            }
            Self::Resumed { peer, ending } => {
                let peer = directory.party_of(peer);
                let summary = format!(
                    "the link from {local} to {peer} {}, and has been resumed",
                    ending.verb()
                );
                ending.add_errno(between(Cause::LinkLost, peer, summary))
                    .with_note("both processes are alive, and no byte was lost")
                    .with_likely("a firewall, NAT, proxy or sidecar between the two hosts ends connections, perhaps idle ones")
            }
            Self::CameBack { peer, silence } => {
                let peer = directory.party_of(peer);
                let summary =
                    format!("the link from {local} to {peer} was silent, and has come back");
                let mut finding = between(Cause::LinkLost, peer, summary)
                    .with_note(format!("its kernel sent nothing for at least {}", seconds(silence)))
                    .with_likely("a NIC, a cable or a switch between the two was down for a while");
                finding.evidence.elapsed = Some(silence);
                finding
            }
            Self::BlackHole { peer, sample, segments } => {
                let peer = directory.party_of(peer);
                let summary = format!(
                    "large packets from {local} to {peer} vanish, so a new link uses segments of {segments} bytes"
                );
                let (bytes, tries) = (
                    counted(sample.bytes_in_flight, "byte"),
                    counted(sample.retransmits, "retransmission"),
                );
                between(Cause::MtuBlackHole, peer, summary)
                    .with_note(format!("the MTU in use is {}; {bytes} went unacknowledged after {tries}, while small packets passed", sample.mtu))
                    .with_likely("a switch, tunnel or host on the path has a smaller MTU, and no ICMP says so; NCCL's own sockets will stall on it")
                    .with_advice("give the whole path one MTU (`ping -M do -s SIZE` finds it), or set net.ipv4.tcp_mtu_probing=1")
            }
            Self::PortMoved { peer, port, trouble } => {
                let peer = directory.party_of(peer);
                let (first, host) = (peer.address.map_or(0, |it| it.port()), host_of(&peer));
                let such_as = match NODE_PORTS.contains(&first) {
                    true => ", such as a Kubernetes NodePort (30000-32767)",
                    false => "",
                };
                let summary =
                    format!("{peer} cannot be reached at that port, and has moved to port {port}");
                built_on(&trouble, Cause::PortHijacked, summary)
                    .with_likely(format!("a firewall or NAT rule takes port {first}{such_as}"))
                    .with_advice(format!("find the rule with `nft list ruleset` or `iptables-save` on {host}, and put its ports in net.ipv4.ip_local_reserved_ports, so that no listener gets them"))
            }
            Self::Relayed { peer, hop, trouble } => {
                let (ours, theirs) = (host_of(&local), host_of(&directory.party_of(peer)));
                let way = if hop == peer { "the group's own link".into() } else { hop.to_string() };
                let summary = format!(
                    "{ours} cannot dial {theirs}, so what they send each other is relayed by {way}"
                );
                let advice = match trouble.cause {
                    Cause::NoInterface => trouble.advice.clone().unwrap_or_default(),
                    _ => format!(
                        "to go direct, open a range of TCP ports to {theirs} and give it in RANKWIRE_PORT_RANGE; behind NAT or in a container, also set RANKWIRE_ADVERTISE there to the address that other hosts can reach; or name a shared network in RANKWIRE_IFNAME"
                    ),
                };
                let mut finding = built_on(&trouble, trouble.cause, summary).with_advice(advice);
                finding.evidence.notes.insert(0, trouble.summary.clone());
                finding.likely.clone_from(&trouble.likely);
                finding
            }
        }
    }
}

impl Ending {
    fn verb(self) -> &'static str {
        match self {
            Self::Closed => "was closed",
            Self::Reset(_) => "was reset",
            Self::Dropped => "broke",
        }
    }

    fn add_errno(self, mut error: Error) -> Error {
        if let Self::Reset(errno) = self {
            error.evidence.errno = errno;
        }
        error
    }
}

fn host_of(party: &Party) -> String {
    party.host.clone().unwrap_or_else(|| "its host".into())
}

/// A new error with the parties and the evidence of `earlier`.
fn built_on(earlier: &Error, cause: Cause, summary: String) -> Error {
    let mut error = Error::new(cause, summary)
        .with_local(earlier.local.clone())
        .with_peer(earlier.peer.clone());
    error.phase = earlier.phase;
    error.evidence = earlier.evidence.clone();
    error
}

fn with_new_dial(mut error: Error, dial: Option<Error>) -> Error {
    if let Some(dial) = dial {
        error.evidence.icmp = dial.evidence.icmp;
        error
            .evidence
            .notes
            .extend(dial.evidence.notes.first().map(|seen| format!("a new connection: {seen}")));
    }
    error
}

/// The error of a dial that has shown nothing, or was never made.
fn undialled(directory: &Directory, peer: PeerId, elapsed: Duration) -> Error {
    let (local, party) = (directory.local_party(), directory.party_of(peer));
    let error = match directory.contact(peer) {
        Some(contact) if directory.is_on_this_host(peer.rank) || contact.is_dialable() => None,
        Some(contact) if contact.port == 0 => Some(
            Error::new(
                Cause::NoInterface,
                format!("{party} listens on no TCP port, since its root is on loopback"),
            )
            .with_advice("to go direct, give the root an address that all hosts can reach"),
        ),
        Some(_) => Some(
            Error::new(
                Cause::NoInterface,
                format!("{party} has selected only loopback, which other hosts cannot dial"),
            )
            .with_advice(
                "`rankwire ifaces` on that host shows why; name another interface there, or none",
            ),
        ),
        None => None,
    };
    let silence = || {
        Error::new(Cause::NoAnswer, format!("{local} cannot reach {party}")).with_note(format!(
            "no dial of its host has got through, and this one is {} old",
            seconds(elapsed)
        ))
    };
    error.unwrap_or_else(silence).with_phase(Phase::Dial).with_local(local).with_peer(party)
}

fn explain_root(mut error: Error, root: &RootFacts) -> Error {
    error.peer.host = None;
    error.evidence.notes.extend(root.notes.iter().cloned());
    let mut error = match (error.cause, &root.starter) {
        (Cause::Refused, None) => error.with_likely("the process that made the id has exited, or the id was used before: each is good for one join"),
        (Cause::Refused, Some(starter)) => error
            .with_likely(format!("{starter} has not started, has exited, or runs on another host; the join has ended with another process as this rank; or a firewall answers with resets"))
            .with_advice(format!("read {starter}'s own output, and check that this address is its host's")),
        _ => error,
    };
    error.advice = root.advice.clone().or(error.advice.take());
    error
}

fn explain_moved_port(error: Error, moved_to: Option<u16>) -> Error {
    let (host, Some(port)) = (host_of(&error.peer), moved_to) else { return error };
    let likely = match error.cause {
        Cause::Rejected => format!("a firewall admits neither port of {host}"),
        Cause::NoAnswer => {
            format!("a firewall admits neither port of {host}, or this network does not lead there")
        }
        _ => return error,
    };
    error
        .with_note(format!("it opened port {port} too, in case a rule takes the first"))
        .with_likely(likely)
        .with_advice("open a range of TCP ports between the hosts and give it in RANKWIRE_PORT_RANGE, or set RANKWIRE_IFNAME to a network that they share")
}

fn exited(directory: &Directory, peer: PeerId, ending: Ending, was_unheard: bool) -> Error {
    let (local, party) = (directory.local_party(), directory.party_of(peer));
    let is_joining = directory.phase() == Phase::Join;
    let when = if is_joining { "during the join" } else { "without closing the group" };
    let mut error = match party.rank {
        Some(rank) => {
            let mut likely =
                "it crashed, was killed (by the OOM killer, say), or returned early".to_owned();
            if ending != Ending::Closed && party.host != local.host {
                likely += "; if it did not, something on the way resets every connection to it";
            }
            Error::new(Cause::PeerExited, format!("{party} exited {when}"))
                .with_likely(likely)
                .with_advice(format!(
                    "read rank {rank}'s own output and exit status, and dmesg on its host"
                ))
                .with_peer(party)
        }
        None if is_joining => Error::new(
            Cause::PeerExited,
            "the process that made the unique id exited during the join",
        )
        .with_advice("keep that process alive until every rank's init has returned"),
        None => Error::new(
            Cause::PeerExited,
            "the process that made the unique id has exited, and its root relayed between hosts",
        )
        .with_advice(
            "keep that process alive until the job ends, or let the hosts dial each other",
        ),
    };
    error =
        error.with_note(format!("its connection to {local} {}, with no goodbye", ending.verb()));
    if was_unheard && is_joining && peer == PeerId::ROOT {
        error = error.with_note(
            "the root never answered, so its join may also have ended without this process",
        );
    }
    ending.add_errno(error).with_phase(directory.phase()).with_local(local)
}
