//! The interface selector.

use std::ffi::{c_char, c_int, c_uint};

use rankwire::iface::{Candidate, Skipped};

use crate::argument::{inline_text, items_mut, optional_text, required, write_list};
use crate::config::{config_of, rankwire_config};
use crate::error::boundary;

/// An interface of this host, as the selector judged it.
#[repr(C)]
pub struct rankwire_interface {
    /// 1 if it can be used, and 0 if it was passed over.
    pub selected: c_int,
    /// If selected, its index, which is also the zone of a link-local address.
    pub index: c_uint,
    /// Its name.
    pub name: [c_char; 32],
    /// If selected, its best address, as inet_pton(3) reads it.
    pub address: [c_char; 48],
    /// If selected, its best address of the other family, or "".
    pub alternate: [c_char; 48],
    /// If passed over, why.
    pub reason: [c_char; 96],
}

/// Lists this host's interfaces: the selected ones, best first, and then the rest. They are judged
/// as for a job whose root is `peer`, an address or a name, or with NULL as the settings say. It
/// fails with RANKWIRE_NO_INTERFACE if none is selected, so the first is always one to use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_select(
    config: *const rankwire_config,
    peer: *const c_char,
    interfaces: *mut rankwire_interface,
    capacity: usize,
    count: Option<&mut usize>,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller passes a C string, and room for `capacity` interfaces.
        let (peer, room) = unsafe {
            (optional_text(peer, "peer")?, items_mut(interfaces, capacity, "interfaces")?)
        };
        let count = required(count, "count")?;
        let settings =
            peer.into_iter().fold(config_of(config)?, |config, peer| config.root(peer)).load()?;
        let (host, selection) = settings.select(settings.root_ip()?)?;
        if selection.selected.is_empty() {
            return Err(settings.no_interface(&host, &selection));
        }
        *count = write_list(
            room,
            selection.selected.iter().map(selected).chain(selection.skipped.iter().map(skipped)),
        );
        Ok(())
    })
}

fn selected(candidate: &Candidate) -> rankwire_interface {
    rankwire_interface {
        selected: 1,
        index: candidate.index,
        name: inline_text(Some(&candidate.name)),
        address: inline_text(Some(candidate.address)),
        alternate: inline_text(candidate.alternate),
        reason: [0; _],
    }
}

fn skipped(skipped: &Skipped) -> rankwire_interface {
    rankwire_interface {
        selected: 0,
        index: 0,
        name: inline_text(Some(&skipped.name)),
        address: [0; _],
        alternate: [0; _],
        reason: inline_text(Some(&skipped.reason)),
    }
}
