//! Foretells whether NCCL and Gloo would start, on the interfaces that they pick by themselves, and
//! names the hosts at fault.
//!
//! ```no_run
//! use rankwire::survey::preflight::{Options, Preflight};
//!
//! let group = rankwire::Group::from_launcher(&rankwire::Config::new())?;
//! let preflight = Preflight::take(&group, &Options::default(), &mut |_step| {})?;
//! for fault in preflight.faults() {
//!     eprintln!("{fault}");
//! }
//! # Ok::<(), rankwire::Error>(())
//! ```

mod leader;
mod measure;
mod picks;
mod sys;
mod transfer;
mod transport;
mod variables;
mod verdict;

use std::time::Duration;

use rankwire_proto::survey::{Coverage, Listener, Plan, Reach, Scope};
pub use rankwire_proto::survey::{
    Dial, Fault, Forecast, Outcome, Quality, Rail, Subject, show_bandwidth,
};
use rankwire_proto::{Cause, Error, Result};
use serde::{Deserialize, Serialize};

use self::leader::{Leader, Profile};
pub use self::measure::Measurement;
use self::variables::Variables;
pub use self::verdict::Verdict;
use super::{Library, exchange, probe};
use crate::{Group, Settings};

/// The libraries whose own choice is known.
const LIBRARIES: [Library; 2] = [Library::Nccl, Library::Gloo];
/// No other interface is a cure for these.
const OF_PORTS: [Cause; 2] = [Cause::PortHijacked, Cause::PortInUse];
/// How long a probe is waited for when no library's start depends on it: one resent SYN.
const IDLE_PATIENCE: Duration = Duration::from_millis(1200);

/// What a preflight does. Rank 0's options hold for all ranks, but for the host's name.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Options {
    /// Whether the job needs NCCL. It does by default.
    pub nccl: bool,
    /// Whether the job needs Gloo. A library that it does not need is judged too, and blames no host.
    pub gloo: bool,
    /// Whether to measure each rail, and to try more pairs and ports.
    pub thorough: bool,
    /// What to call this host, if not by its host name.
    pub host_name: Option<String>,
}

/// What a preflight has found. Every rank gets the same. Hosts go by their numbers in the group.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Preflight {
    /// The options that held.
    pub options: Options,
    /// Each host's name.
    pub hosts: Vec<String>,
    /// How many pairs of hosts were tried.
    pub coverage: Coverage,
    /// For each host, how many ports its search for captured ones had no time for.
    pub ports_left: Vec<usize>,
    /// NCCL's and Gloo's.
    pub verdicts: Vec<Verdict>,
    /// The rails that the job would use.
    pub rails: Vec<Rail>,
    /// One for each of those that works, if the preflight was thorough.
    pub measurements: Vec<Measurement>,
    /// What is amiss and would not stop a start, such as a route by another NIC.
    pub findings: Vec<Error>,
}

impl Default for Options {
    fn default() -> Self {
        Self { nccl: true, gloo: false, thorough: false, host_name: None }
    }
}

impl Options {
    /// Whether the job needs `library`.
    pub fn needs(&self, library: Library) -> bool {
        (library == Library::Nccl && self.nccl) || (library == Library::Gloo && self.gloo)
    }

    /// The longest wait for any answer.
    fn patience(&self, settings: &Settings) -> Duration {
        let allowed = probe::time_allowed(settings);
        if self.nccl || self.gloo { allowed } else { allowed.min(IDLE_PATIENCE) }
    }
}

impl Preflight {
    /// Has the hosts of `group` try what NCCL and Gloo would. Every rank calls it, as a collective.
    /// `progress` is told of each step as it starts.
    ///
    /// It fails only if the group or this process does, and then fails the group.
    pub fn take(group: &Group, options: &Options, progress: &mut dyn FnMut(&str)) -> Result<Self> {
        Self::probe(group, options, progress).inspect_err(|error| group.fail(error.clone()))
    }

    /// The faults of the libraries that the job needs, and the outliers. Widespread faults come
    /// first, then the bad hosts, and then the pairs.
    pub fn faults(&self) -> Vec<&Fault> {
        let needed = self.verdicts.iter().filter(|verdict| self.options.needs(verdict.library));
        let faults = needed.flat_map(|verdict| &verdict.forecast.faults);
        let mut faults: Vec<_> =
            faults.chain(self.measurements.iter().flat_map(|m| &m.faults)).collect();
        faults.sort_by_key(|fault| (&fault.subject, &fault.rail, &fault.what));
        faults.dedup();
        faults
    }

    /// The names of the hosts that the job would do better without.
    pub fn bad_hosts(&self) -> Vec<&str> {
        let mut hosts: Vec<_> = self.faults().into_iter().filter_map(Fault::bad_host).collect();
        hosts.dedup();
        hosts.into_iter().map(|host| &*self.hosts[host]).collect()
    }

    fn probe(group: &Group, own: &Options, progress: &mut dyn FnMut(&str)) -> Result<Self> {
        let (options, mut leader) = prepare(group, own)?;
        progress("searching for captured ports");
        let mut offer = None;
        if let Some(leader) = &mut leader {
            leader.search_ports(options.thorough)?;
            offer = Some(leader.listen(own.host_name.as_deref())?);
        }
        let scope = if options.thorough { Scope::THOROUGH } else { Scope::CHECK };
        let plan = Plan::new(exchange::of_hosts(group, offer)?, scope);

        progress("dialling between hosts");
        let (settings, host) = (group.settings(), group.host_index());
        let outcomes = match leader {
            Some(_) => probe::dial(&plan, host, true, options.patience(settings), settings)?,
            None => Vec::new(),
        };
        let reach = Reach::judge(&plan, exchange::outcomes(group, &plan, &outcomes)?);
        let profiles =
            exchange::of_hosts(group, leader.as_ref().map(|it| it.profile(&plan, &options)))?;
        let judge = |index| judge(group, index, &reach, &profiles, leader.as_ref());
        let verdicts = (0..LIBRARIES.len()).map(judge).collect::<Result<_>>()?;

        let mut rails = used_rails(&options, &reach, &profiles);
        // Nobody dials loopback, or an address that several hosts hold.
        rails.retain(|rail| !rail.dials.is_empty());
        let mut preflight = Self {
            hosts: plan.offers().iter().map(|offer| offer.host.clone()).collect(),
            coverage: plan.coverage(),
            findings: Fault::findings(&plan, profiles.iter().map(|profile| &profile.findings[..])),
            ports_left: profiles.iter().map(|profile| profile.ports_left).collect(),
            measurements: Vec::new(),
            options,
            verdicts,
            rails,
        };
        if preflight.options.thorough {
            for rail in preflight.rails.iter().filter(|rail| rail.is_alive()) {
                preflight.measurements.push(measure::rail(group, &plan, rail, progress)?);
            }
        }
        Ok(preflight)
    }
}

/// Rank 0's options, and on the first rank of a host, what the libraries would pick for its ranks.
fn prepare<'a>(group: &'a Group, own: &Options) -> Result<(Options, Option<Leader<'a>>)> {
    let is_leader = group.local_rank() == 0;
    let ranks = [&[0][..], if is_leader { group.local_ranks() } else { &[] }].concat();
    let all = exchange::of_ranks(group, &(own.clone(), Variables::read()), &ranks)?;
    let options = all[0].0.clone();
    let mut distinct = Vec::new();
    for (_, variables) in all.into_iter().skip(1) {
        if !distinct.contains(&variables) {
            distinct.push(variables);
        }
    }
    let leader = is_leader.then(|| Leader::new(group, distinct, &options)).transpose()?;
    Ok((options, leader))
}

/// The verdict on the library that has `index` in [`LIBRARIES`]. It is a collective.
fn judge(
    group: &Group,
    index: usize,
    reach: &Reach,
    profiles: &[Profile],
    leader: Option<&Leader>,
) -> Result<Verdict> {
    let library = LIBRARIES[index];
    let usages: Vec<_> = profiles.iter().map(|profile| &profile.usages[index]).collect();
    let forecast = Forecast::judge(reach, &usages);
    let mut exports = Vec::new();
    if forecast.faults.iter().any(|fault| !OF_PORTS.contains(&fault.cause)) {
        let root =
            if library == Library::Nccl { leader::better_root(reach, profiles) } else { None };
        let mends = exchange::of_hosts(group, leader.map(|it| it.mend(library, reach, root)))?;
        let mends = mends.into_iter().collect::<Option<Vec<_>>>().unwrap_or_default();
        // The hosts must also agree with each other, which none of them could tell alone.
        if mends.windows(2).all(|pair| pair[0].shared == pair[1].shared) {
            exports = mends.into_iter().map(|mend| mend.exports).collect();
        }
    }
    Ok(Verdict::new(library, forecast, exports, reach.plan()))
}

/// The rails of the libraries that the job needs. If it needs none, or none of theirs works, the
/// best address of each host makes one too.
fn used_rails(options: &Options, reach: &Reach, profiles: &[Profile]) -> Vec<Rail> {
    let is_needed = |host: usize, listener: &Listener| {
        let mut usages = LIBRARIES.into_iter().zip(&profiles[host].usages);
        usages.any(|(library, usage)| options.needs(library) && usage.needs(listener.ip))
    };
    let rails = Rail::all(reach, is_needed);
    if rails.iter().any(Rail::is_alive) {
        return rails;
    }
    Rail::all(reach, |host, l| is_needed(host, l) || reach.address(host) == Some(l.ip))
}
