//! The top's list of who has checked in, and its verdicts on that list.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::error::{Party, Phase};
use crate::group::table::{Place, Site, TableBuilder};
use crate::group::{Contact, Map};
use crate::{Cause, Error, RankSet, Result};

/// A message shows this many of the settings that differ, and this many values of each.
const SHOWN: usize = 8;

type Settings = Vec<(String, String)>;

/// One rank's check-in. A leader's always comes before those of its host.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Arrival {
    pub contact: Contact,
    pub place: Place,
    pub nranks: u32,
    pub agreed: Settings,
}

pub(super) struct Roster {
    table: TableBuilder,
    /// The site of each host's leader, and where the table has it.
    sites: Map<u32, (Site, u32)>,
    /// Each distinct list of settings, with its number, from 1.
    settings: Map<Settings, u32>,
    /// The number of each rank's settings, or 0 while it is missing.
    settings_of: Vec<u32>,
    count: usize,
    top: Party,
}

impl Roster {
    pub(super) fn new(nranks: u32, top: Party) -> Self {
        Self {
            table: TableBuilder::new(nranks),
            sites: Map::default(),
            settings: Map::default(),
            settings_of: vec![0; nranks as usize],
            count: 0,
            top,
        }
    }

    pub(super) fn add(&mut self, arrival: Arrival) -> Result<()> {
        let Arrival { contact, place, nranks, agreed } = arrival;
        let rank = contact.id.rank;
        if nranks as usize != self.settings_of.len() || rank >= nranks {
            return Err(self.size_mismatch(&contact, nranks));
        }
        if self.has(rank) {
            return self.check_repeat(&contact);
        }
        let site = match self.sites.get(&place.leader) {
            Some((site, offset))
                if contact.addresses.is_empty() || contact.addresses == site.addresses =>
            {
                *offset
            }
            // It was given an interface of its own.
            Some((site, _)) => {
                self.table.add_site(&Site { addresses: contact.addresses.clone(), ..site.clone() })
            }
            None => {
                let site = Site {
                    place,
                    host: contact.host.clone(),
                    addresses: contact.addresses.clone(),
                };
                let offset = self.table.add_site(&site);
                self.sites.insert(place.leader, (site, offset));
                offset
            }
        };
        self.table.set_row(&contact, site);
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
    pub(super) fn finish(&mut self) -> Result<Bytes> {
        if self.settings.len() > 1 {
            Err(self.settings_mismatch())
        } else {
            Ok(self.table.finish())
        }
    }

    pub(super) fn missing_ranks(&self, waited: Duration) -> Error {
        let (missing, nranks) = (self.missing(), self.settings_of.len());
        let summary = format!(
            "{} of {nranks} {} not joined after {:.1} s",
            missing.named(),
            if missing.len() == 1 { "has" } else { "have" },
            waited.as_secs_f64(),
        );
        let hosts = self.sites.len();
        let mut error = self
            .verdict(Cause::MissingRanks, summary)
            .with_note(format!(
                "{} joined, on {hosts} host{}",
                self.ranks_where(|number| number != 0).named(),
                if hosts == 1 { "" } else { "s" },
            ))
            .with_ranks(missing)
            .with_likely("never started, failed before joining, cannot reach the root, or has another job key")
            .with_advice("read the missing ranks' own output: a rank that cannot reach the root says why");
        error.evidence.elapsed = Some(waited);
        error
    }

    fn check_repeat(&self, contact: &Contact) -> Result<()> {
        let rank = contact.id.rank;
        let Some((_, pid, site)) = self.table.row(rank).filter(|(id, ..)| *id != contact.id) else {
            return Ok(());
        };
        let first =
            Party { rank: Some(rank), host: Some(site.host), pid: Some(pid), ..Party::default() };
        Err(duplicate_rank(first, contact.party()))
    }

    fn size_mismatch(&self, contact: &Contact, nranks: u32) -> Error {
        let (top, other) = (&self.top, Party { address: None, ..contact.party() });
        let ours = self.settings_of.len();
        let summary = format!(
            "ranks disagree on the job's size: {top} says {ours}, and {other} says {nranks}"
        );
        self.verdict(Cause::SizeMismatch, summary)
            .with_ranks(top.rank.into_iter().collect())
            .with_peer(other)
            .with_likely("hosts were launched with different sizes, or a rank of an earlier run is still alive")
            .with_advice("compare the size that the launcher gives these two processes")
    }

    fn settings_mismatch(&self) -> Error {
        let mut variants: Vec<(&Settings, u32)> =
            self.settings.iter().map(|(s, &n)| (s, n)).collect();
        variants.sort_unstable_by_key(|variant| variant.1);
        let names: BTreeSet<&str> =
            variants.iter().flat_map(|v| v.0).map(|(name, _)| &name[..]).collect();
        let (mut differing, mut notes, mut odd_ranks) =
            (Vec::new(), Vec::new(), RankSet::default());
        for name in names {
            let value =
                |settings: &'_ Settings| settings.iter().find(|s| s.0 == name).map(|s| s.1.clone());
            let values: Vec<Option<String>> =
                variants.iter().map(|variant| value(variant.0)).collect();
            let distinct: BTreeSet<&Option<String>> = values.iter().collect();
            if distinct.len() == 1 || differing.len() == SHOWN {
                continue;
            }
            let holders = |value: &Option<String>| {
                self.ranks_where(|number| values[number as usize - 1] == *value)
            };
            let mut camps: Vec<_> =
                distinct.into_iter().take(SHOWN).map(|v| (v, holders(v))).collect();
            camps.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));
            camps[1..].iter().for_each(|(_, ranks)| odd_ranks.merge(ranks));
            for (value, ranks) in camps {
                let setting =
                    value.as_ref().map_or(format!("{name} is unset"), |v| format!("{name}={v}"));
                let first = ranks.iter().next().and_then(|rank| self.table.row(rank));
                let host = first.map(|(_, _, site)| site.host).unwrap_or_default();
                let such_as = if ranks.len() == 1 { "" } else { "the first on " };
                notes.push(format!("{setting} on {} ({such_as}{host})", ranks.named()));
            }
            differing.push(name.to_owned());
        }
        let summary =
            format!("ranks disagree on {}, which must be the same on all", differing.join(", "));
        let mut error = self
            .verdict(Cause::SettingsMismatch, summary)
            .with_ranks(odd_ranks)
            .with_likely("the setting was made in one shell or one host's files, and did not reach the others")
            .with_advice("set it for every rank, through the launcher");
        (error.evidence.settings, error.evidence.notes) = (differing, notes);
        error
    }

    fn ranks_where(&self, wanted: impl Fn(u32) -> bool) -> RankSet {
        (0..)
            .zip(&self.settings_of)
            .filter(|(_, number)| wanted(**number))
            .map(|(rank, _)| rank)
            .collect()
    }

    fn verdict(&self, cause: Cause, summary: String) -> Error {
        Error::new(cause, summary).with_phase(Phase::Join).with_local(self.top.clone())
    }
}

pub(super) fn duplicate_rank(first: Party, second: Party) -> Error {
    let process = |party: &Party, unknown: &str| match party.pid {
        Some(_) => format!("({})", Party { rank: None, address: None, ..party.clone() }),
        None => unknown.into(),
    };
    let rank = first.rank.unwrap_or_default();
    let summary = format!(
        "two processes claim rank {rank}: {} and {}",
        process(&first, "one that has joined"),
        process(&second, "one that came after the join")
    );
    Error::new(Cause::DuplicateRank, summary)
        .with_phase(Phase::Join)
        .with_local(first)
        .with_peer(second)
        .with_likely(
            "each host numbers its ranks from 0, or a rank of an earlier run is still alive",
        )
        .with_advice(
            "pass the global rank, not the local one, and give each host its own node rank",
        )
}
