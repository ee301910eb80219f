//! What a rank can add to the socket's diagnosis of a dial, from what it knows of the job.

use rankwire_proto::error::{Party, Phase};
use rankwire_proto::group::{Answer, Contact};
use rankwire_proto::judge::NODE_PORTS;
use rankwire_proto::{Cause, Error};

use super::Dialling;
use crate::config::is_loopback;
use crate::engine::Core;
use crate::engine::venue::{MEANS_THIS_HOST, RootPlace};
use crate::iface;

const REFUSALS_SHOWN: usize = 3;
const NODE_PORT: &str = "a Kubernetes NodePort (30000-32767)";

impl Core {
    pub(super) fn judge(&self, dialling: &Dialling) -> Error {
        let mut evidence = dialling.dial.evidence(self.now);
        evidence.local = self.node.local_party();
        let root = || Party { host: Some("the root".into()), ..Party::default() };
        evidence.peer = dialling.peer.as_ref().map_or_else(root, Contact::party);
        evidence.listener = dialling.report;
        let mut error = self.venue.blame_loopback(dialling.peer.as_ref(), evidence.judge());
        let Some(peer) = &dialling.peer else { return self.explain_root(error) };
        match (error.cause, dialling.moved_to) {
            // The table says that a rank listens there, and it does not answer over the tree either.
            (Cause::NotAPeer, _) if dialling.dial.awaits_reply() => {
                error.cause = Cause::PeerStalled;
                error
                    .with_likely("that process is stopped, or a NAT rule gives its port to a program that says nothing")
                    .with_advice("run `rankwire status` on its host")
            }
            (Cause::NoAnswer | Cause::Rejected, Some(port)) => {
                let (rank, host) = (peer.id.rank, &peer.host);
                let likely = match error.cause {
                    Cause::Rejected => format!("a firewall admits neither port of {host}"),
                    _ => format!(
                        "a firewall admits neither port of {host}, or this network does not lead there"
                    ),
                };
                error
                    .with_note(format!("it opened port {port} too, in case a rule takes the first"))
                    .with_likely(likely)
                    .with_advice(format!("open a range of TCP ports between the hosts and give it in RANKWIRE_PORT_RANGE, or set RANKWIRE_IFNAME to a network that reaches rank {rank}"))
            }
            _ => error,
        }
    }

    fn explain_root(&self, mut error: Error) -> Error {
        error.peer.host = None;
        let RootPlace::Fixed(root) = &self.venue.root else {
            let error = error.with_note("its address is from the unique id");
            return match error.cause {
                Cause::Refused => error.with_likely("the process that made the id has exited, or the id was used before: each is good for one join"),
                _ => error,
            };
        };
        let (error, starter) = (self.locate_root(error), root.starter());
        match error.cause {
            Cause::Refused => error
                .with_likely(format!("{starter} has not started, has exited, or runs on another host; or a firewall answers with resets"))
                .with_advice(format!("read {starter}'s own output, and check that this address is its host's")),
            Cause::WrongJob => self.venue.explain_key(error),
            _ => error,
        }
    }

    fn locate_root(&self, mut error: Error) -> Error {
        let RootPlace::Fixed(root) = &self.venue.root else { return error };
        error = error.with_note(root.note());
        let ip = root.target.ip().or(error
            .peer
            .address
            .filter(|_| error.peer.rank.is_none())
            .map(|it| it.ip()));
        let is_foreign = |ip: &_| iface::route(*ip).is_ok_and(|route| !route.local);
        match ip.filter(|_| root.is_started_by(self.node.contact().id.rank)).filter(is_foreign) {
            Some(ip) => error.with_note(format!(
                "{ip} is not an address of {}'s host, so it works only if NAT leads it here",
                root.starter()
            )),
            None => error,
        }
    }

    /// Adds what this rank knows of why others may not have come.
    pub(in crate::engine) fn explain_missing_ranks(&self, mut error: Error) -> Error {
        if error.cause != Cause::MissingRanks {
            return error;
        }
        if self.listeners.is_public_name_taken() {
            error.cause = Cause::WrongJob;
            let error = error
                .with_note("this host had ranks with the same launch and name, and another key")
                .with_likely("RANKWIRE_JOB_KEY differs between ranks, or those were another job's");
            return self.venue.explain_key(error);
        }
        error = self.locate_root(error);
        if let RootPlace::Fixed(root) = &self.venue.root
            && is_loopback(&root.target)
        {
            error = error.with_note(MEANS_THIS_HOST);
        }
        if self.journal.findings().iter().any(|finding| finding.cause == Cause::WrongJob) {
            error = self.venue.explain_key(error);
        }
        if let RootPlace::Fixed(root) = &self.venue.root
            && root.target.port.is_some_and(|port| NODE_PORTS.contains(&port))
        {
            error = error
                .with_note(format!("that port may be {NODE_PORT}, which other hosts cannot reach"));
        }
        let is_refusal = |finding: &&Error| {
            matches!(finding.cause, Cause::WrongJob | Cause::WrongVersion | Cause::SettingsMismatch)
        };
        let refusals = self.journal.findings().iter().filter(is_refusal).take(REFUSALS_SHOWN);
        refusals.fold(error, |error, it| error.with_note(format!("{} [{}]", it.summary, it.cause)))
    }

    pub(super) fn gone(&self, dialling: &Dialling, answer: &Answer) -> Error {
        let mut error = self.judge(dialling);
        error.cause = Cause::PeerExited;
        error.summary = format!("{} has closed its groups or exited", error.peer);
        (error.likely, error.advice) = (None, Some("read that rank's own output".into()));
        error.with_phase(Phase::Dial).with_note(match answer {
            Answer::Left => "its neighbour in the tree saw it go",
            _ => "nothing listens on its port, and the tree no longer reaches it",
        })
    }
}

/// Turns the trouble with a rank's first port into a finding, now that its new `port` has worked.
pub(super) fn moved(mut trouble: Error, peer: &Contact, port: u16) -> Error {
    let (first, host) = (peer.port, &peer.host);
    let such_as = match NODE_PORTS.contains(&first) {
        true => format!(", such as {NODE_PORT}"),
        false => String::new(),
    };
    trouble.cause = Cause::PortHijacked;
    trouble.summary =
        format!("{} cannot be reached at that port, and has moved to port {port}", peer.party());
    trouble
        .with_likely(format!("a firewall or NAT rule takes port {first}{such_as}"))
        .with_advice(format!("find the rule with `nft list ruleset` or `iptables-save` on {host}, and put its ports in net.ipv4.ip_local_reserved_ports, so that no listener gets them"))
}
