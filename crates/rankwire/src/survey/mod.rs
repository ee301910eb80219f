//! Finds the interface that really works between all hosts, for libraries that make plain
//! connections, and gives the variables that make them use it.
//!
//! ```no_run
//! use rankwire::survey::{self, Library, Survey};
//!
//! let group = rankwire::Group::from_launcher(&survey::must_agree(rankwire::Config::new())?)?;
//! let survey = Survey::take(&group)?;
//! survey.verdict(Library::Nccl)?;
//! let mut trainer = std::process::Command::new("./train");
//! trainer.envs(survey.exports().iter().cloned());
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! A [`preflight`] makes the same probes to tell what NCCL and Gloo would do with no such help.

mod agreement;
mod choice;
mod exchange;
mod hazards;
mod library;
mod nics;
mod ports;
pub mod preflight;
mod probe;
mod routes;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use rankwire_iface::{Host, Selector, route};
pub use rankwire_proto::survey::Coverage;
use rankwire_proto::survey::{Fault, Listener, Offer, Outcome, Plan, Reach, Scope};
use rankwire_proto::{Error, Result, printable};
use rankwire_socket::os_error;

pub use self::agreement::{is_agreed, must_agree};
use self::choice::Chooser;
pub use self::library::{Library, UserValues};
use self::nics::{Nic, Nics};
use self::probe::Responder;
use crate::config::Setting;
use crate::{Group, Settings};

/// For each of [`Library::ALL`], its interfaces on this rank or why the job has none.
type Choices = [Result<Vec<Nic>>; Library::ALL.len()];

/// The summary says why for this many of the interfaces that do not work.
const REJECTS_SHOWN: usize = 3;

/// What works for each [`Library`].
///
/// A user's own value of a library's variable is kept if it works, and narrowed if part of it does.
/// It is never swapped for an interface that it excludes.
#[derive(Clone, Debug)]
pub struct Survey {
    failures: [Option<Error>; Library::ALL.len()],
    exports: Vec<(&'static str, String)>,
    /// By rank.
    addresses: Vec<Option<IpAddr>>,
    coverage: Option<Coverage>,
    findings: Vec<Error>,
    summary: String,
}

impl Survey {
    /// Has the hosts of `group` try each other's interfaces. Every rank calls it, as a collective.
    ///
    /// It fails only if the group or this process does, and then fails the group. A network on
    /// which nothing works is a [`verdict`](Self::verdict).
    pub fn take(group: &Group) -> Result<Self> {
        Self::take_with(group, &UserValues::read())
    }

    /// As [`take`](Self::take), on a thread that cannot safely read the environment.
    pub fn take_with(group: &Group, values: &UserValues) -> Result<Self> {
        Self::probe(group, values).inspect_err(|error| group.fail(error.clone()))
    }

    /// For a process that has no group: takes the interface of the route to `root` on trust.
    pub fn by_route(settings: &Settings, root: Option<IpAddr>) -> Result<Self> {
        let root = root.filter(|ip| !ip.is_loopback() && !ip.is_unspecified());
        let route = root.and_then(|ip| route(ip).ok());
        let own = route.and_then(|route| if route.local { root } else { route.source });
        let chooser = chooser(&UserValues::read(), settings, own)?;
        let (index, reason) = match (own.and_then(|ip| chooser.nics.holding(ip)), root) {
            (Some(nic), Some(root)) => (Some(nic.index), format!("by the route to {root}")),
            _ => (chooser.nics.host().default_route, "with no route to a root to go by".into()),
        };
        let mut nics = chooser.nics.automatic(Library::Gloo);
        nics.extend(chooser.nics.automatic(Library::Nccl));
        let trusted = nics.iter().find(|nic| Some(nic.index) == index).or(nics.first());
        let trusted = nics.iter().filter(|nic| trusted.is_some_and(|t| t.name == nic.name));
        let listeners: Vec<Listener> = trusted.map(|nic| nic.listener(false)).collect();

        // A root elsewhere is a second host, beside which loopback does not work.
        let mut offers =
            vec![Offer { host: chooser.host_name.clone(), listeners, ..Offer::default() }];
        if route.is_some_and(|route| !route.local) {
            offers.push(Offer::default());
        }
        let plan = Plan::new(offers, Scope::START);
        let reach = Reach::judge(&plan, std::iter::repeat(Outcome::Reached));
        let choices = Library::ALL.map(|library| chooser.choose(library, &reach, 0));
        Ok(Self::new(&chooser, &choices, vec![reach.address(0)], &format!("{reason}, untried")))
    }

    /// Whether `library` can connect on every rank. All ranks get the same answer.
    pub fn verdict(&self, library: Library) -> Result<()> {
        self.failures[library as usize].clone().map_or(Ok(()), Err)
    }

    /// The variables to set for this rank. A user's value that stays as it is has no entry, and nor
    /// has a library whose verdict is an error.
    pub fn exports(&self) -> &[(&'static str, String)] {
        &self.exports
    }

    /// An address of `rank`'s host that the other hosts have reached.
    pub fn address(&self, rank: u32) -> Option<IpAddr> {
        *self.addresses.get(rank as usize)?
    }

    /// How much of the job was tried. Nothing was for [`by_route`](Self::by_route).
    pub fn coverage(&self) -> Option<Coverage> {
        self.coverage
    }

    /// What may hurt NCCL on the interfaces that were chosen: a route by another NIC, and captured
    /// ports. All ranks get the same.
    pub fn findings(&self) -> &[Error] {
        &self.findings
    }

    /// One line that says what this rank has chosen, on what evidence, and what does not work.
    pub fn summary(&self) -> String {
        printable(&self.summary).into_owned()
    }

    fn probe(group: &Group, values: &UserValues) -> Result<Self> {
        let (host, own) = (group.host_index(), group.party(group.rank())?.address.map(|a| a.ip()));
        let chooser = chooser(values, group.settings(), own)?;
        // One rank speaks for each host.
        let (_responder, offer) = match group.local_rank() {
            0 => Some(Responder::start(chooser.host_name.clone(), chooser.to_try(own))?).unzip(),
            _ => (None, None),
        };
        let plan = Plan::new(exchange::of_hosts(group, offer)?, Scope::START);

        let (mut hurry, limit) = (true, probe::time_allowed(group.settings()));
        let (reach, choices, hazards) = loop {
            let outcomes = match group.local_rank() {
                0 => probe::dial(&plan, host, hurry, limit, group.settings())?,
                _ => Vec::new(),
            };
            let reach = Reach::judge(&plan, exchange::outcomes(group, &plan, &outcomes)?);
            let choices = Library::ALL.map(|library| chooser.choose(library, &reach, host));
            let own = match (group.local_rank(), &choices[Library::Nccl as usize]) {
                (0, Ok(nics)) => Some(hazards::find(group, &plan, nics, chooser.nics.host())?),
                (0, Err(_)) => Some(Vec::new()),
                _ => None,
            };
            let has_hazards = own.as_ref().is_some_and(|own| !own.is_empty());
            let (choices, any_has_hazards) = exchange::choices(group, choices, has_hazards)?;
            // A job is never refused over an address that was merely slow.
            let was_hurried = |rank| group.host_of(rank).is_ok_and(|host| reach.was_hurried(host));
            let mut failures = choices.iter().filter_map(|choice| choice.as_ref().err());
            if !(hurry && failures.any(|failure| failure.ranks.iter().any(was_hurried))) {
                let hazards =
                    if any_has_hazards { exchange::of_hosts(group, own)? } else { Vec::new() };
                break (reach, choices, hazards);
            }
            hurry = false;
        };

        let by_host: Vec<_> = (0..group.host_count()).map(|host| reach.address(host)).collect();
        let addresses = (0..group.size()).map(|rank| Ok(by_host[group.host_of(rank)?]));
        let rejects = plan.offers()[host].listeners.iter().filter_map(|listener| {
            Some(format!("; {} {}", listener.interface, reach.why_not(host, listener.ip)?))
        });
        let rejects: String = rejects.take(REJECTS_SHOWN).collect();
        let evidence = format!("{}{rejects}", plan.coverage());
        let survey = Self::new(&chooser, &choices, addresses.collect::<Result<_>>()?, &evidence);
        let findings = Fault::findings(&plan, hazards.iter().map(Vec::as_slice));
        Ok(Self { coverage: Some(plan.coverage()), findings, ..survey })
    }

    fn new(
        chooser: &Chooser,
        choices: &Choices,
        addresses: Vec<Option<IpAddr>>,
        evidence: &str,
    ) -> Self {
        let exports = Library::ALL.into_iter().zip(choices).filter_map(|(library, chosen)| {
            Some((library.variable(), chooser.export(library, chosen.as_ref().ok()?)?))
        });
        let describe = |library: Library| match &choices[library as usize] {
            Ok(nics) => {
                let nics = nics.iter().map(|nic| format!("{} ({})", nic.name, nic.ip));
                nics.collect::<Vec<_>>().join(" and ")
            }
            Err(_) => "no interface".into(),
        };
        let chosen = match (describe(Library::Nccl), describe(Library::Gloo)) {
            (nccl, gloo) if nccl == gloo => format!("NCCL and Gloo use {nccl}"),
            (nccl, gloo) => format!("NCCL uses {nccl}, and Gloo {gloo}"),
        };
        Self {
            failures: choices.each_ref().map(|choice| choice.as_ref().err().cloned()),
            exports: exports.collect(),
            addresses,
            coverage: None,
            findings: Vec::new(),
            summary: format!("{chosen} on {}: {evidence}", chooser.host_name),
        }
    }
}

/// Reads this host's interfaces. The job knows the host as `own`.
fn chooser(values: &UserValues, settings: &Settings, own: Option<IpAddr>) -> Result<Chooser> {
    let mut host = Host::read().map_err(|error| os_error("list this host's interfaces", error))?;
    let given = settings.given(Setting::Interfaces);
    if given.is_some() {
        host.read_rdma_devices();
    }
    let nics = Nics::new(host, settings.family(), own);
    Ok(Chooser {
        host_name: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
        wishes: Library::ALL.map(|library| library.wish(values, settings, &nics)),
        nics,
        preference: given.and_then(|given| {
            Some((given.name().to_owned(), given.value().parse::<Selector>().ok()?))
        }),
    })
}
