//! Sorts the addresses that a job would use into rails, and finds the faults of each.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::blame::{Blame, Connects};
use super::{Fault, Listener, Outcome, Plan, Probe, Purpose, Reach, Subject};
use crate::judge::counted;

/// Past this many failed pairs that no host explains, they are reported as one fault.
const PAIRS_SHOWN: usize = 8;

/// One network: the interface that each host has on it, and how the probes to those ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rail {
    /// What most of its hosts call their interface.
    pub name: String,
    /// The listener of each host that is on it, in the order of hosts.
    pub members: Vec<Probe>,
    /// Every probe that went to one of their addresses.
    pub dials: Vec<Dial>,
}

/// One probe, and how it ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dial {
    /// The host that made it.
    pub from: usize,
    /// Where it went.
    pub to: Probe,
    /// How it ended.
    pub outcome: Outcome,
}

impl Dial {
    /// Whether it did not get through.
    pub fn has_failed(&self) -> bool {
        self.outcome != Outcome::Reached
    }
}

impl Rail {
    /// The rails of the main listeners that are `wanted` on their hosts, in the order of their names.
    pub fn all(reach: &Reach, wanted: impl Fn(usize, &Listener) -> bool) -> Vec<Self> {
        let plan = reach.plan();
        let names = UsualNames::of(plan);
        let mut rails = BTreeMap::new();
        for (host, offer) in plan.offers().iter().enumerate() {
            let listeners = || (0..).map(|listener| Probe { host, listener }).zip(&offer.listeners);
            for (member, main) in listeners().filter(|(_, l)| l.is_main() && wanted(host, l)) {
                let name = names.of_rail(main, &offer.listeners);
                let rail = rails.entry(name).or_insert_with(|| Self {
                    name: name.into(),
                    members: Vec::new(),
                    dials: Vec::new(),
                });
                rail.members.push(member);
                for (to, _) in listeners().filter(|(_, listener)| listener.ip == main.ip) {
                    let dials = reach.dials(to).iter();
                    rail.dials.extend(dials.map(|&(from, outcome)| Dial { from, to, outcome }));
                }
            }
        }
        rails.into_values().collect()
    }

    /// Whether any two hosts have connected on it.
    pub fn is_alive(&self) -> bool {
        self.dials.iter().any(|dial| dial.from != dial.to.host && !dial.has_failed())
    }

    /// The members that can be measured: those that have connected on it, and are not to blame.
    pub fn sound_members(&self, plan: &Plan) -> Vec<Probe> {
        let bad: BTreeSet<_> = self.faults(plan).iter().filter_map(Fault::bad_host).collect();
        let worked =
            self.dials.iter().filter(|dial| dial.from != dial.to.host && !dial.has_failed());
        let reached: BTreeSet<_> = worked.map(|dial| dial.to.host).collect();
        let is_sound =
            |member: &&Probe| reached.contains(&member.host) && !bad.contains(&member.host);
        self.members.iter().filter(is_sound).copied().collect()
    }

    /// What explains every probe that has failed. It is empty only if none has.
    pub(super) fn faults(&self, plan: &Plan) -> Vec<Fault> {
        let mut by_host = vec![Vec::new(); plan.offers().len()];
        for &dial in &self.dials {
            by_host[dial.to.host].push(dial);
            if dial.from != dial.to.host {
                by_host[dial.from].push(dial);
            }
        }
        // A host's own firewall would otherwise look like a few broken pairs.
        let own: Vec<_> =
            (0..).zip(&by_host).filter_map(|(host, dials)| own_fault(plan, host, dials)).collect();
        let explained: BTreeSet<_> = own.iter().filter_map(Fault::bad_host).collect();
        let mut faults = Fault::fold(plan, own);

        let is_open =
            |dial: &&Dial| dial.from != dial.to.host && !explained.contains(&dial.to.host);
        let open: Vec<_> = self.dials.iter().filter(is_open).copied().collect();
        let mut connects = Connects::new();
        for dial in &open {
            *connects.entry([dial.from, dial.to.host]).or_insert(true) &= !dial.has_failed();
        }
        let is_dead = !self.is_alive() && self.members.len() * 2 > by_host.len();
        if is_dead && by_host.len() > 2 {
            let all = Subject::Widespread((0..by_host.len()).collect());
            faults.extend(describe(plan, all, "no two hosts can connect", &open));
        } else {
            let blame = Blame::of(by_host.len(), &connects);
            faults.extend(
                blame.hosts.iter().filter_map(|&h| host_fault(plan, h, &by_host[h], &blame.hosts)),
            );
            faults.extend(pair_faults(plan, &blame.pairs, &open));
        }
        faults.into_iter().map(|fault| fault.on_rail(&self.name)).collect()
    }
}

/// A failure that can only be `host`'s: it cannot reach itself, or some of its ports are closed to
/// diallers that reach others. `dials` are those that it made or took.
fn own_fault(plan: &Plan, host: usize, dials: &[Dial]) -> Option<Fault> {
    let inbound = || dials.iter().filter(|dial| dial.to.host == host);
    let from_peers = || inbound().filter(|dial| dial.from != host);
    // Only an address's main listener sends a full-sized packet, so a stall says nothing of its port.
    let got_in = |dial: &Dial| matches!(dial.outcome, Outcome::Reached | Outcome::Stalled);
    let is_closed = |to: Probe| !from_peers().any(|dial| dial.to == to && got_in(dial));
    let admitted: BTreeSet<_> = from_peers().filter(|d| !d.has_failed()).map(|d| d.from).collect();
    let closed: Vec<_> = from_peers()
        .filter(|dial| dial.has_failed() && admitted.contains(&dial.from) && is_closed(dial.to))
        .collect();
    if let Some(first) = closed.first() {
        let ports: BTreeSet<_> = closed.iter().map(|dial| plan.listener(dial.to).port).collect();
        let ports: Vec<_> = ports.iter().map(u16::to_string).collect();
        let what = format!("some ports take connections, but not {}", ports.join(", "));
        let advice = match plan.listener(first.to).purpose {
            Purpose::RootPort => "admit NCCL_COMM_ID's port in the firewall, or choose another",
            _ => "admit all the ports of net.ipv4.ip_local_port_range in the firewall",
        };
        let fault = Fault::new(plan, Subject::Host(host), first.outcome.cause(), what);
        return Some(Fault { advice: Some(advice.into()), ..fault });
    }
    let to_itself: Vec<_> = inbound().filter(|dial| dial.from == host).copied().collect();
    let fault = describe(plan, Subject::Host(host), "cannot connect to itself", &to_itself)?;
    Some(Fault { likely: Some("lo is down, or a firewall filters it".into()), ..fault })
}

/// The fault of a host that is to blame for the failures among `dials`, which it made or took.
/// Those that another of the `blamed` hosts explains are left out.
fn host_fault(plan: &Plan, host: usize, dials: &[Dial], blamed: &[usize]) -> Option<Fault> {
    let peer = |dial: &Dial| if dial.from == host { dial.to.host } else { dial.from };
    let is_own = |dial: &Dial| blamed.binary_search(&peer(dial)).is_err();
    let mut dials = dials.to_vec();
    if dials.iter().any(|dial| dial.has_failed() && is_own(dial)) {
        dials.retain(is_own);
    }
    let peers = |select: &dyn Fn(&Dial) -> bool| {
        let selected = dials.iter().filter(|dial| dial.from != dial.to.host && select(dial));
        selected.map(peer).collect::<BTreeSet<_>>().len()
    };
    let share = match [peers(&Dial::has_failed), peers(&|_| true)] {
        [failed, all] if failed == all => format!("any of {}", counted(all as u64, "peer")),
        [failed, all] => format!("{failed} of {all} peers"),
    };
    let fails_in = peers(&|dial| dial.has_failed() && dial.to.host == host) > 0;
    let fails_out = peers(&|dial| dial.has_failed() && dial.from == host) > 0;
    let only_stalls =
        dials.iter().all(|dial| matches!(dial.outcome, Outcome::Reached | Outcome::Stalled));
    let what = match (fails_in, fails_out) {
        _ if only_stalls => format!("passes no full-sized packet with {share}"),
        (true, true) => format!("has no connection with {share}"),
        (true, false) => format!("takes no connection from {share}"),
        (false, _) => format!("makes no connection to {share}"),
    };
    // Its own address is the better example.
    dials.retain(|dial| !fails_in || dial.to.host == host);
    describe(plan, Subject::Host(host), &what, &dials)
}

fn pair_faults(plan: &Plan, pairs: &BTreeSet<[usize; 2]>, dials: &[Dial]) -> Vec<Fault> {
    let among = |pairs: &BTreeSet<[usize; 2]>| -> Vec<Dial> {
        let ends = |dial: &Dial| [dial.from.min(dial.to.host), dial.from.max(dial.to.host)];
        dials.iter().filter(|dial| pairs.contains(&ends(dial))).copied().collect()
    };
    if pairs.len() > PAIRS_SHOWN {
        let hosts: BTreeSet<_> = pairs.iter().flatten().copied().collect();
        let what = format!("{} pairs cannot connect, and no few hosts explain them", pairs.len());
        let subject = Subject::Widespread(hosts.into_iter().collect());
        return Vec::from_iter(describe(plan, subject, &what, &among(pairs)));
    }
    let of_pair = |&pair: &[usize; 2]| {
        describe(plan, Subject::Pair(pair), "cannot connect", &among(&[pair].into()))
    };
    pairs.iter().filter_map(of_pair).collect()
}

/// A fault that says `what`, with one of the failures among `dials` as its evidence.
fn describe(plan: &Plan, subject: Subject, what: &str, dials: &[Dial]) -> Option<Fault> {
    // ICMP is rate limited, so most probes that a firewall rejects look dropped.
    let is_vague = |dial: &&Dial| matches!(dial.outcome, Outcome::Silent | Outcome::Outrun);
    let Dial { from, to, outcome } =
        *dials.iter().filter(|d| d.has_failed()).min_by_key(is_vague)?;
    let [dialler, target] = [from, to.host].map(|host| plan.names(&[host]));
    let Listener { interface, ip, .. } = plan.listener(to);
    let what = format!("{what}: {target}'s {interface} ({ip}) {outcome} {dialler}");
    let fault = Fault::new(plan, subject, outcome.cause(), what);
    Some(Fault { likely: Some(outcome.likely().into()), ..fault })
}

/// For each subnet, the name that most hosts have for their interface on it.
struct UsualNames<'a>(BTreeMap<(bool, u8, u128), &'a str>);

impl<'a> UsualNames<'a> {
    fn of(plan: &'a Plan) -> Self {
        let mut counts = BTreeMap::<_, usize>::new();
        let listeners = plan.offers().iter().flat_map(|offer| &offer.listeners);
        for listener in listeners.filter(|listener| listener.is_main()) {
            *counts.entry((listener.subnet(), &*listener.interface)).or_default() += 1;
        }
        let mut counts: Vec<_> = counts.into_iter().collect();
        counts.sort_by_key(|&(_, count)| Reverse(count));
        let mut names = BTreeMap::new();
        for ((subnet, name), _) in counts {
            names.entry(subnet).or_insert(name);
        }
        Self(names)
    }

    /// A rail goes by its name, since it may have a subnet for each rack, or share one with other
    /// rails. The subnet only corrects a host that names its interfaces differently.
    fn of_rail(&self, listener: &'a Listener, of_its_host: &[Listener]) -> &'a str {
        let usual = self.0[&listener.subnet()];
        let has_usual = |l: &Listener| l.interface == usual && l.subnet() == listener.subnet();
        if of_its_host.iter().any(has_usual) { &listener.interface } else { usual }
    }
}
