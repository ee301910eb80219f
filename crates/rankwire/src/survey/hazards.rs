//! What may hurt NCCL on interfaces that work. A job is waiting to start, so each look is made only
//! on a host that could have the fault.

use std::time::{Duration, Instant};

use rankwire_iface::{Host, Interface, Kind};
use rankwire_proto::survey::Plan;
use rankwire_proto::{Error, Result};

use super::nics::Nic;
use super::{ports, routes};
use crate::Group;

/// How long a start may wait for the search for captured ports.
const SEARCH_TIME: Duration = Duration::from_millis(400);

/// The findings for NCCL on the `chosen` ones of this host's `interfaces`.
pub(super) fn find(
    group: &Group,
    plan: &Plan,
    chosen: &[Nic],
    interfaces: &Host,
) -> Result<Vec<Error>> {
    let (mut findings, settings) = (Vec::new(), group.settings());
    let is_way_out = |nic: &&Interface| nic.up && nic.kind != Kind::Loopback;
    let has_other_way = interfaces.interfaces.iter().filter(is_way_out).count() > 1;
    if has_other_way && !routes::has_net_plugin(settings) {
        let detour =
            |nic: &Nic| routes::detour(plan, group.host_index(), &nic.listener(false), interfaces);
        findings.extend(chosen.iter().filter_map(detour));
    }
    if let (Some(nic), Some(kernel)) = (chosen.first(), ports::kernel_ports())
        && kernel.node_ports().next().is_some()
        && ports::may_have_nat()
    {
        let deadline = Instant::now() + SEARCH_TIME;
        let search =
            ports::search(&nic.listener(false), kernel.node_ports(), deadline, settings.cancel())?;
        findings.extend(kernel.captured(&search.captured, search.left > 0).map(|it| it.finding()));
    }
    Ok(findings)
}
