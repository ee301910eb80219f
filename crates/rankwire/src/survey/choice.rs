//! What one rank wants tried, and what it gives each library once the results are in.

use std::net::IpAddr;

use rankwire_iface::{Selector, is_link_local};
use rankwire_proto::survey::{Listener, MAX_LISTENERS, Reach};
use rankwire_proto::{Error, Result};

use super::Library;
use super::library::Wish;
use super::nics::{Nic, Nics};

/// A message lists this many of a host's interfaces.
const INTERFACES_SHOWN: usize = 12;

/// A rank's interfaces, and what its user has said about them.
pub(super) struct Chooser {
    pub(super) host_name: String,
    pub(super) nics: Nics,
    /// In the order of [`Library::ALL`].
    pub(super) wishes: [Option<Wish>; Library::ALL.len()],
    /// The interface setting that the join used, and its name. Unset variables follow it if they can.
    pub(super) preference: Option<(String, Selector)>,
}

impl Chooser {
    /// The addresses to listen on, best first. The limit never
    /// drops the interface that holds `own`, since the job has met over it.
    pub(super) fn to_try(&self, own: Option<IpAddr>) -> Vec<Listener> {
        let named = self.wishes.iter().flatten().flat_map(|wish| &wish.nics);
        let named = named.filter(|nic| !nic.ip.is_unspecified()).map(|nic| (nic.clone(), true));
        let automatic = [Library::Gloo, Library::Nccl].map(|library| self.nics.automatic(library));
        let mut all: Vec<(Nic, bool)> = Vec::new();
        for (nic, named) in named.chain(automatic.into_iter().flatten().map(|nic| (nic, false))) {
            if all.iter().all(|(earlier, _)| earlier.ip != nic.ip) {
                all.push((nic, named));
            }
        }
        let own = own.and_then(|ip| self.nics.holding(ip)).map(|nic| nic.index);
        let place = |nic: &Nic| self.nics.place(nic).unwrap_or(usize::MAX);
        all.sort_by_key(|(nic, named)| {
            (Some(nic.index) != own, is_link_local(nic.ip), !named, place(nic))
        });
        all.truncate(MAX_LISTENERS);
        all.sort_by_key(|(nic, named)| (!named, place(nic)));
        all.iter().map(|(nic, named)| nic.listener(*named)).collect()
    }

    /// The interfaces for `library` on `host`, which is ours. There is at least one.
    pub(super) fn choose(&self, library: Library, reach: &Reach, host: usize) -> Result<Vec<Nic>> {
        let chosen = match self.wish(library) {
            Some(wish) => {
                let mut left = pick(&wish.nics, |addresses| reach.narrow(host, addresses));
                left.truncate(library.most_interfaces(&wish.value));
                left
            }
            None => self.choose_unasked(library, reach, host),
        };
        if chosen.is_empty() { Err(self.diagnose(library, reach, host)) } else { Ok(chosen) }
    }

    /// What to set `library`'s variable to, unless the user's own value says just that.
    pub(super) fn export(&self, library: Library, chosen: &[Nic]) -> Option<String> {
        let stays = match self.wish(library) {
            Some(wish) => wish.verbatim && wish.nics == chosen,
            // Such an address is of no use without a zone, and the zone differs between hosts.
            None => library.takes_address() && chosen.iter().any(Nic::needs_zone),
        };
        (!stays).then(|| library.spell(chosen, &self.nics))
    }

    pub(super) fn wish(&self, library: Library) -> Option<&Wish> {
        self.wishes[library as usize].as_ref()
    }

    /// What [`choose`](Self::choose) would give if the user had not set `library`'s variable.
    pub(super) fn choose_unasked(&self, library: Library, reach: &Reach, host: usize) -> Vec<Nic> {
        let best = |nics: &[Nic]| pick(nics, |addresses| reach.best(host, addresses));
        let mut chosen = match &self.preference {
            // People put Gloo on a slow network, and do not mean NCCL's data to go there.
            Some((name, _)) if library == Library::Nccl && name == Library::Gloo.variable() => {
                vec![]
            }
            Some((_, selector)) => {
                let mut preferred = self.nics.for_library(library);
                preferred.retain(|nic| self.nics.allows(selector, nic));
                best(&preferred)
            }
            None => Vec::new(),
        };
        if chosen.is_empty() {
            chosen = best(&self.nics.automatic(library));
        }
        match chosen.first().cloned() {
            // Left alone, NCCL spreads its data over several NICs. It keeps all of those that work.
            Some(first) if library == Library::Nccl => chosen.retain(|nic| nic.is_like(&first)),
            _ => chosen.truncate(1),
        }
        chosen
    }

    fn diagnose(&self, library: Library, reach: &Reach, host: usize) -> Error {
        let (name, variable) = (&self.host_name, library.variable());
        let (nics, summary) = match self.wish(library) {
            Some(Wish { value, nics, .. }) => {
                let what = if nics.is_empty() { "is usable there" } else { "all hosts can reach" };
                (
                    nics.clone(),
                    format!("{variable}=\"{value}\" on {name} selects nothing that {what}"),
                )
            }
            None => (
                self.nics.automatic(library),
                format!(
                    "{library} cannot connect: {name} has no interface that all hosts can reach"
                ),
            ),
        };
        let tried: Vec<_> = nics.iter().map(|nic| (&*nic.name, nic.ip)).collect();
        let mut error = reach.diagnose(host, &tried, summary);
        if nics.is_empty() {
            let all = self.nics.host().interfaces.iter().take(INTERFACES_SHOWN);
            let all = all.map(ToString::to_string).collect::<Vec<_>>().join(", ");
            error.evidence.notes = vec![format!("{name} has {all}")];
        }
        error.with_advice(match self.choose_unasked(library, reach, host).first() {
            Some(nic) => format!("unset {variable}: {} ({}) works", nic.name, nic.ip),
            None => "on one network, admit TCP between all hosts to the ports of \
                     net.ipv4.ip_local_port_range"
                .into(),
        })
    }
}

/// The `nics` whose addresses `judge` keeps.
fn pick(nics: &[Nic], judge: impl FnOnce(&[IpAddr]) -> Vec<IpAddr>) -> Vec<Nic> {
    let kept = judge(&nics.iter().map(|nic| nic.ip).collect::<Vec<_>>());
    nics.iter().filter(|nic| kept.contains(&nic.ip)).cloned().collect()
}
