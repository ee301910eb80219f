//! Whether a library would start on the interfaces that it picks by itself.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Captured, Fault, Plan, Rail, Reach, Standing, Subject};
use crate::{Cause, Error};

/// What a library would do on one host, under the settings of that host's ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The interfaces and addresses that it would listen on. Any other host may need any of them.
    pub addresses: Vec<(String, IpAddr)>,
    /// Why those, such as `by NCCL_SOCKET_IFNAME="ib"`.
    pub basis: String,
    /// What would stop it before it connects to anyone.
    pub obstacle: Option<Error>,
    /// What must be the same on all hosts, such as the transport, and what it is on this one.
    pub shared: Vec<(String, String)>,
    /// The ports that it may be given, and that a rule of this host captures.
    pub captured: Option<Captured>,
}

/// Whether one library would start.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Forecast {
    /// What most hosts would use and why, such as `ib0 and ib1, by its own choice`.
    pub choice: String,
    /// The rails that it would use.
    pub rails: Vec<Rail>,
    /// Why it would not start, or might not. Widespread faults come first, and then bad hosts.
    pub faults: Vec<Fault>,
}

impl Usage {
    /// Whether the library would listen on `ip`.
    pub fn needs(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|(_, address)| *address == ip)
    }

    /// Whether it could listen on `host`, and be reached by all that have tried.
    pub fn works(&self, reach: &Reach, host: usize) -> bool {
        let works = |(_, ip): &(_, IpAddr)| matches!(reach.standing(host, *ip), Standing::Works(_));
        self.obstacle.is_none() && self.addresses.iter().all(works)
    }

    fn choice(&self) -> String {
        let mut names: Vec<_> = self.addresses.iter().map(|(name, _)| &**name).collect();
        names.dedup();
        match names.split_last() {
            None => format!("no interface, {}", self.basis),
            Some((only, [])) => format!("{only}, {}", self.basis),
            Some((last, rest)) => format!("{} and {last}, {}", rest.join(", "), self.basis),
        }
    }

    /// What is wrong with `host` whatever its probes say.
    fn own_faults(&self, reach: &Reach, host: usize) -> Vec<Fault> {
        let mut faults = Vec::new();
        if let Some(obstacle) = &self.obstacle {
            faults.push(Fault::of_host(reach.plan(), host, obstacle));
        }
        for (name, ip) in &self.addresses {
            let why = match reach.standing(host, *ip) {
                Standing::Private if ip.is_loopback() => "is loopback, which no other host reaches",
                Standing::Private => "is an address that other hosts have too",
                Standing::Untried => "cannot be listened on",
                Standing::Works(_) | Standing::Failed => continue,
            };
            let (subject, what) = (Subject::Host(host), format!("{ip} {why}"));
            faults.push(Fault::new(reach.plan(), subject, Cause::NoInterface, what).on_rail(name));
        }
        if let Some(captured) = &self.captured {
            faults.push(Fault::of_host(reach.plan(), host, &captured.finding()));
        }
        faults
    }
}

impl Forecast {
    /// Judges the `usages` of one library, which are in the order of hosts.
    pub fn judge(reach: &Reach, usages: &[&Usage]) -> Self {
        let plan = reach.plan();
        let own = (0..).zip(usages).flat_map(|(host, usage)| usage.own_faults(reach, host));
        let mut faults = Fault::fold(plan, own.collect());
        faults.extend(disagreements(plan, usages));
        let rails = Rail::all(reach, |host, listener| usages[host].needs(listener.ip));
        faults.extend(rails.iter().flat_map(|rail| rail.faults(plan)));
        faults.sort_by(|one, other| one.subject.cmp(&other.subject));

        let choices = by_value(usages.iter().map(|usage| usage.choice()).enumerate());
        let choice = match &choices[..] {
            [] => String::new(),
            [(choice, _)] => choice.clone(),
            [(choice, hosts), ..] => {
                format!("{choice}, on {} of {} hosts", hosts.len(), usages.len())
            }
        };
        Self { choice, rails, faults }
    }

    /// Whether nothing is known against it, but that a name which it needs gave no address.
    pub fn lacks_only_a_name(&self) -> bool {
        !self.faults.is_empty() && self.faults.iter().all(|f| f.cause == Cause::NameUnresolved)
    }

    /// The diagnosis, if `library` would not start.
    pub fn error(&self, library: &str) -> Option<Error> {
        let summary = match self.lacks_only_a_name() {
            true => format!("{library} may not start: {}", self.faults.first()?.what),
            false => format!("{library} would not start: it would use {}", self.choice),
        };
        Fault::summarise(&self.faults, summary)
    }
}

/// The hosts that differ from most in something that all must share.
fn disagreements(plan: &Plan, usages: &[&Usage]) -> Vec<Fault> {
    let mut by_name = BTreeMap::<&str, Vec<_>>::new();
    for (host, usage) in usages.iter().enumerate() {
        for (name, value) in &usage.shared {
            by_name.entry(name).or_default().push((host, &**value));
        }
    }
    let mut faults = Vec::new();
    for (name, values) in by_name {
        let values = by_value(values);
        let [(usual, most), (other, fewer), ..] = &values[..] else { continue };
        let usual = format!("{usual} on {}", plan.names(most));
        if most.len() * 2 <= usages.len() || most == fewer {
            let subject = Subject::Widespread((0..usages.len()).collect());
            let what = format!("{name} is {usual}, and {other} on {}", plan.names(fewer));
            faults.push(Fault::new(plan, subject, Cause::SettingsMismatch, what));
            continue;
        }
        for (value, hosts) in &values[1..] {
            let what = format!("{name} is {value} here, and {usual}");
            let fault =
                |&host| Fault::new(plan, Subject::Host(host), Cause::SettingsMismatch, &what);
            faults.extend(hosts.iter().map(fault));
        }
    }
    faults
}

/// Each value with the hosts that have it, the commonest first.
pub fn by_value<V: Ord>(values: impl IntoIterator<Item = (usize, V)>) -> Vec<(V, Vec<usize>)> {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    for (host, value) in values {
        hosts.entry(value).or_default().push(host);
    }
    let mut hosts: Vec<_> = hosts.into_iter().collect();
    hosts.sort_by_key(|(_, hosts)| (Reverse(hosts.len()), hosts[0]));
    hosts
}
