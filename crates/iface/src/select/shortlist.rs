//! Which addresses of a selection a host offers to others, when there is room for only a few.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::role::{Role, Roles};
use super::{Selection, Selector};
use crate::{Host, is_link_local};

impl Selector {
    /// At most `limit` addresses of `selection`, in the order in which to dial them. Loopback is
    /// left out, and the best interface stays first.
    ///
    /// The kinds of interface take turns, so that a host's many InfiniBand ports, which may all be
    /// dead, neither push its one working NIC off the list nor delay it. Interfaces that a user has
    /// named keep the user's order, and take turns only for the room.
    pub fn shortlist(&self, host: &Host, selection: &Selection, limit: usize) -> Vec<IpAddr> {
        let roles = Roles::of(host);
        let mut seen_of_kind = BTreeMap::new();
        let mut entries = Vec::new();
        for (place, candidate) in selection.selected.iter().enumerate() {
            let Some(interface) = host.interface(candidate.index) else { continue };
            let (role, is_link_only) = (roles.role(interface), is_link_local(candidate.address));
            let seen: &mut usize = seen_of_kind.entry((role, is_link_only)).or_default();
            // A tunnel or a bare link is the slower or less likely way, so two NICs of each kind go first.
            let is_last_resort = role >= Role::Virtual || is_link_only;
            let turn = if is_last_resort && place > 0 { 2 * *seen + 3 } else { 2 * *seen };
            *seen += 1;
            // Nearly every NIC has an fe80:: address, which a dialler has to race over all its links.
            let alternate = candidate.alternate.filter(|&ip| !is_link_local(ip));
            for ip in [Some(candidate.address), alternate].into_iter().flatten() {
                if !ip.is_loopback() && entries.iter().all(|&(_, _, other)| other != ip) {
                    entries.push((turn, place, ip));
                }
            }
        }
        entries.sort_by_key(|&(turn, ..)| turn);
        entries.truncate(limit);
        if self.names_interfaces() {
            entries.sort_by_key(|&(_, place, _)| place);
        }
        entries.into_iter().map(|(.., ip)| ip).collect()
    }
}
