//! Takes all hosts through the rounds in which one rail is measured.

use std::collections::BTreeMap;

use rankwire_proto::Result;
use rankwire_proto::survey::{Fault, Listener, Plan, Quality, Rail, Sample, Transfer, Trials};

use super::transfer::Meter;
use crate::Group;
use crate::survey::exchange;

/// How good each host is on one rail.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Measurement {
    /// The rail's name.
    pub rail: String,
    /// One for each host that has a working address on it.
    pub qualities: Vec<Quality>,
    /// The outliers.
    pub faults: Vec<Fault>,
}

/// Measures `rail`. Every rank calls it, as a collective.
pub(super) fn rail(
    group: &Group,
    plan: &Plan,
    rail: &Rail,
    progress: &mut dyn FnMut(&str),
) -> Result<Measurement> {
    let host = group.host_index();
    let mut members: BTreeMap<_, _> =
        rail.sound_members(plan).into_iter().map(|at| (at.host, plan.listener(at))).collect();
    let meter = match members.get(&host) {
        Some(own) if group.local_rank() == 0 => {
            Meter::new(own, plan.offers()[host].token, group.settings())?
        }
        _ => None,
    };
    let port = (group.local_rank() == 0).then(|| meter.as_ref().map(Meter::port));
    let ports = exchange::of_hosts(group, port)?;
    members.retain(|&host, _| ports[host].is_some());

    let (mut trials, mut serial) = (Trials::new(members.keys().copied().collect()), 0);
    loop {
        let rounds = trials.next_rounds();
        if rounds.is_empty() {
            let (qualities, faults) = (trials.qualities(), trials.faults(plan, &rail.name));
            return Ok(Measurement { rail: rail.name.clone(), qualities, faults });
        }
        let mut own = Vec::new();
        for round in &rounds {
            serial += 1;
            progress(&format!("measuring {}, round {serial}", rail.name));
            // No host starts while another is still in the last round.
            group.barrier()?;
            let transfer = round.iter().find(|t| t.from == host || t.to == host);
            own.push(match (&meter, transfer) {
                (Some(meter), Some(&Transfer { to, .. })) if to != host => {
                    let place = Listener { port: ports[to].unwrap_or(0), ..members[&to].clone() };
                    meter.send(place.address(), &plan.offers()[to].token, serial)?
                }
                (Some(meter), Some(_)) => meter.receive(serial)?,
                _ => Sample::default(),
            });
        }
        let all = exchange::of_hosts(group, (group.local_rank() == 0).then_some(own))?;
        for (index, round) in rounds.iter().enumerate() {
            let seen_by = |host: usize| all[host].get(index).copied().unwrap_or_default();
            for &transfer in round {
                let bandwidth = seen_by(transfer.to).bandwidth;
                trials.record(transfer, Sample { bandwidth, ..seen_by(transfer.from) });
            }
        }
    }
}
