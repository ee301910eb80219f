//! Collecting the evidence on a dial. None of this runs for a dial that just connects.

use std::time::Instant;

use rankwire_proto::error::{Party, Phase};
use rankwire_proto::judge::{DialEvidence, Outcome, PathEvidence};
use rankwire_proto::{Cause, Error};

use super::Dial;
use super::path::Path;
use crate::{Connection, host};

impl Dial {
    /// Why it has not connected so far. The dial goes on.
    pub fn diagnosis(&self, now: Instant) -> Error {
        self.evidence(now).judge()
    }

    /// What [`diagnosis`](Self::diagnosis) judges. Add the ranks and the listener's report to it
    /// for a better verdict. It asks the kernel for routes and neighbours, so it is not cheap.
    pub fn evidence(&self, now: Instant) -> DialEvidence {
        DialEvidence {
            local: Party::default(),
            peer: Party::default(),
            socket_type: self.options.socket_type,
            elapsed: now - self.started,
            paths: self.shown().map(|(index, _)| self.path_evidence(index)).collect(),
            listener: None,
            is_listed: false,
        }
    }

    /// The cause so far, with no system call. It is `None` until every target has failed once.
    pub fn cause(&self, now: Instant) -> Option<Cause> {
        let paths = || self.shown().map(|(_, path)| &path.evidence);
        let all_failed = !self.awaits_reply() && paths().all(|path| path.outcome.is_some());
        if all_failed { DialEvidence::cause_of(paths(), now - self.started) } else { None }
    }

    /// Whether a socket has connected and waits for the listener's reply. If so the path works, and
    /// it is the peer that is slow.
    pub fn awaits_reply(&self) -> bool {
        self.attempts.iter().any(|(_, attempt)| attempt.has_sent_hello)
    }

    /// The paths that a diagnosis lists. A name that has resolved is left to its addresses.
    fn shown(&self) -> impl Iterator<Item = (usize, &Path)> {
        self.paths.iter().enumerate().filter(|(_, path)| !path.has_resolved)
    }

    fn path_evidence(&self, index: usize) -> PathEvidence {
        let Path { target, name, evidence, .. } = &self.paths[index];
        let mut evidence = evidence.clone();
        evidence.target = match name {
            Some(name) => format!("{name} ({target})"),
            None => target.to_string(),
        };
        for (_, attempt) in self.attempts.iter().filter(|(_, attempt)| attempt.path == index) {
            evidence.unanswered_syns += attempt.unanswered_syns();
            // A retry that has only just connected says less than the attempt before it.
            let is_news = evidence.outcome.is_none() || attempt.started.elapsed().as_secs() >= 1;
            if is_news && let Some(outcome) = attempt.outcome_so_far() {
                evidence.record(outcome);
            }
        }
        if self.paths[index].is_name() {
            evidence.outcome.get_or_insert(Outcome::Unresolved("nothing yet".into()));
        }
        if let Some(address) = target.address() {
            let route = host::route(address, target.source, target.device.as_deref());
            evidence.neighbour = route.neighbour(address.ip());
            evidence.source = route.source;
            evidence.gateway = route.gateway;
            evidence.interface = route.interface;
        }
        evidence
    }

    /// The finding for a plain path that won over one through a named interface.
    pub(super) fn route_mismatch(
        &self,
        winner: usize,
        connection: &Connection,
        now: Instant,
    ) -> Option<Error> {
        let won = &self.paths[winner].target;
        if won.device.is_some() {
            return None;
        }
        let bound = self
            .paths
            .iter()
            .position(|path| path.target.device.is_some() && path.started.is_some())?;
        let named = self.paths[bound].target.device.as_ref()?;
        let address = won.address()?;
        let local = connection.local_party();
        let route = host::route(address, local.address.map(|local| local.ip()), None);
        if route.is_local {
            return None;
        }
        let used = route.interface.as_deref().unwrap_or("another interface");
        let summary = if used == named {
            format!("traffic from {won} may not come back through {named}")
        } else {
            format!("traffic to {won} leaves by {used}, and not by {named} as asked")
        };
        let tried = DialEvidence { paths: vec![self.path_evidence(bound)], ..self.evidence(now) };
        let gateway = route.gateway.map(|gateway| format!(" via {gateway}")).unwrap_or_default();
        let source = route.source.map(|source| format!(" src {source}")).unwrap_or_default();
        let finding = Error::new(Cause::RouteMismatch, summary)
            .with_phase(Phase::Dial)
            .with_local(local)
            .with_peer(connection.peer_party())
            .with_note(format!("the route is: {}{gateway} dev {used}{source}", address.ip()))
            .with_note(format!("bound to {named}: {}", tried.judge().evidence.notes.join("; ")))
            .with_likely(format!("the routes of one host or both prefer another interface, and rp_filter, ARP or the lack of a route keeps a socket bound to {named} from working"))
            .with_advice(format!("route that network through {named} on both hosts, or set rp_filter to 2 and arp_ignore to 1"));
        Some(finding)
    }
}
