//! The top's list of who has checked in, and its verdicts on that list.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;

use crate::RankSet;
use crate::group::directory::TableBuilder;
use crate::group::fault::{Camp, JoinFault};
use crate::group::ids::Map;
use crate::group::wire::{Arrival, Contact};

/// A message shows this many of the settings that differ, and this many values of each.
const SHOWN: usize = 8;

type Settings = Vec<(String, String)>;

pub(super) struct Roster {
    table: TableBuilder,
    /// Each distinct list of settings, with its number, from 1.
    settings: Map<Settings, u32>,
    /// The number of each rank's settings, or 0 while it is missing.
    settings_of: Vec<u32>,
    count: usize,
}

impl Roster {
    pub(super) fn new(nranks: u32) -> Self {
        Self {
            table: TableBuilder::new(nranks),
            settings: Map::default(),
            settings_of: vec![0; nranks as usize],
            count: 0,
        }
    }

    pub(super) fn add(&mut self, arrival: Arrival) -> Result<(), Box<JoinFault>> {
        let Arrival { contact, place, nranks, agreed } = arrival;
        let rank = contact.id.rank;
        if nranks as usize != self.settings_of.len() || rank >= nranks {
            return Err(JoinFault::SizeMismatch { other: contact.party(), nranks }.into());
        }
        if self.has(rank) {
            return match self.table.contact(rank).filter(|first| first.id != contact.id) {
                Some(first) => {
                    let first = Contact { port: 0, ..first }.party();
                    Err(JoinFault::DuplicateRank { first, second: contact.party() }.into())
                }
                None => Ok(()),
            };
        }
        self.table.add(&contact, place);
        let next = self.settings.len() as u32 + 1;
        self.settings_of[rank as usize] = *self.settings.entry(agreed).or_insert(next);
        self.count += 1;
        Ok(())
    }

    pub(super) fn has(&self, rank: u32) -> bool {
        self.settings_of.get(rank as usize).is_some_and(|&number| number != 0)
    }

    pub(super) fn is_full(&self) -> bool {
        self.count == self.settings_of.len()
    }

    pub(super) fn missing(&self) -> RankSet {
        self.ranks_where(|number| number == 0)
    }

    /// The table, once the roster is full, unless the ranks' settings differ.
    pub(super) fn finish(&mut self) -> Result<Bytes, Box<JoinFault>> {
        if self.settings.len() > 1 {
            Err(self.settings_mismatch().into())
        } else {
            Ok(self.table.finish())
        }
    }

    pub(super) fn missing_ranks(&self, waited: Duration, has_rival: bool) -> JoinFault {
        let (missing, joined) = (self.missing(), self.ranks_where(|number| number != 0));
        JoinFault::MissingRanks {
            missing,
            joined,
            hosts: self.table.host_count(),
            waited,
            has_rival,
        }
    }

    fn settings_mismatch(&self) -> JoinFault {
        let mut variants: Vec<(&Settings, u32)> =
            self.settings.iter().map(|(it, &number)| (it, number)).collect();
        variants.sort_unstable_by_key(|&(_, number)| number);
        let names: BTreeSet<&String> =
            variants.iter().flat_map(|it| it.0).map(|(name, _)| name).collect();
        let differing = names.into_iter().filter_map(|name| {
            let value = |settings: &'_ Settings| {
                settings.iter().find(|it| it.0 == *name).map(|it| it.1.clone())
            };
            let values: Vec<Option<String>> =
                variants.iter().map(|variant| value(variant.0)).collect();
            let distinct: BTreeSet<&Option<String>> = values.iter().collect();
            if distinct.len() == 1 {
                return None;
            }
            let camp = |value: &Option<String>| {
                let ranks = self.ranks_where(|number| values[number as usize - 1] == *value);
                let first = ranks.iter().next().and_then(|rank| self.table.contact(rank));
                Camp::new(value.clone(), ranks, first.unwrap_or_default().host)
            };
            let mut camps: Vec<Camp> = distinct.into_iter().take(SHOWN).map(camp).collect();
            camps.sort_by_key(|camp| std::cmp::Reverse(camp.size()));
            Some((name.clone(), camps))
        });
        JoinFault::SettingsMismatch(differing.take(SHOWN).collect())
    }

    fn ranks_where(&self, wanted: impl Fn(u32) -> bool) -> RankSet {
        (0..)
            .zip(&self.settings_of)
            .filter(|(_, number)| wanted(**number))
            .map(|(rank, _)| rank)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::ids::PeerId;
    use crate::group::wire::Place;

    fn arrival(rank: u32, nonce: u32) -> Arrival {
        let contact = Contact { id: PeerId { rank, nonce }, ..Contact::default() };
        Arrival { contact, place: Place::default(), nranks: 3, agreed: Vec::new() }
    }

    #[test]
    fn a_repeated_check_in_is_harmless_and_a_second_claimant_is_not() {
        let mut roster = Roster::new(3);
        assert!(roster.add(arrival(0, 1)).is_ok() && roster.add(arrival(0, 1)).is_ok());
        assert_eq!(roster.missing().to_string(), "1-2");
        assert!(matches!(
            roster.add(arrival(0, 2)).map_err(|it| *it),
            Err(JoinFault::DuplicateRank { .. })
        ));
        assert!(matches!(
            roster.add(arrival(3, 1)).map_err(|it| *it),
            Err(JoinFault::SizeMismatch { .. })
        ));
    }
}
