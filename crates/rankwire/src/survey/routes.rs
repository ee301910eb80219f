//! Finds traffic that would leave by another NIC than the one that it is meant for.
//!
//! NCCL listens on its interface's address, and leaves the way out to the routing table.

use rankwire_iface::{Host, Kind, route};
use rankwire_proto::error::Party;
use rankwire_proto::survey::{Listener, Plan};
use rankwire_proto::{Cause, Error};

use crate::Settings;

/// Whether NCCL's data goes through rankwire's net plugin, which keeps it on its NIC.
pub(super) fn has_net_plugin(settings: &Settings) -> bool {
    settings.variables().any(|it| it.name() == "NCCL_NET_PLUGIN" && it.value().contains("rankwire"))
}

/// The finding, if `host` would reach any of its peers on the rail of `own` by another interface.
/// `interfaces` are those of `host`, which is ours.
pub(super) fn detour(plan: &Plan, host: usize, own: &Listener, interfaces: &Host) -> Option<Error> {
    let meant = interfaces.interface_of(own.ip)?;
    // A zone picks the link by itself. An address on lo or a dummy device is meant to be routed.
    if own.zone != 0 || matches!(meant.kind, Kind::Loopback | Kind::Tunnel) {
        return None;
    }
    let (peer, route) = plan.counterparts(host, own).find_map(|peer| {
        let route = route(plan.listener(peer).ip).ok()?;
        (!route.local && route.interface != meant.index).then_some((peer.host, route))
    })?;
    let (name, actual) = (&meant.name, &interfaces.interface(route.interface)?.name);
    let summary = format!(
        "NCCL's traffic to {} would leave by {actual}, and not by {name}: the route is {route}",
        plan.names(&[peer])
    );
    let finding = Error::new(Cause::RouteMismatch, summary)
        .with_local(Party { interface: Some(own.interface.clone()), ..Party::default() })
        .with_likely("two NICs are on one subnet, or the subnet's route names another NIC")
        .with_advice(format!("route that network by {name}, or set NCCL_NET_PLUGIN=rankwire"));
    Some(finding)
}
