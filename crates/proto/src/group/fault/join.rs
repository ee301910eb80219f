//! Why a join cannot finish.

use std::time::Duration;

use super::Fault;
use crate::error::{Party, Phase};
use crate::group::directory::Directory;
use crate::judge::counted;
use crate::{Cause, Error, RankSet};

pub(crate) enum JoinFault {
    /// With `has_rival`, ranks of the same launch have met on this host under another key.
    MissingRanks {
        missing: RankSet,
        joined: RankSet,
        hosts: usize,
        waited: Duration,
        has_rival: bool,
    },
    /// A process is known only by its rank if it has not checked in.
    DuplicateRank {
        first: Party,
        second: Party,
    },
    SizeMismatch {
        other: Party,
        nranks: u32,
    },
    /// Each setting that differs, with who has which value, largest camp first.
    SettingsMismatch(Vec<(String, Vec<Camp>)>),
    Unanswered {
        peer: Party,
        waited: Duration,
    },
    /// This rank cannot open a descriptor, as `error` says.
    Starved {
        error: Error,
        links: usize,
    },
}

/// The ranks that have one value of a setting.
pub(crate) struct Camp {
    value: Option<String>,
    ranks: RankSet,
    first_host: String,
}

impl Camp {
    pub(crate) fn new(value: Option<String>, ranks: RankSet, first_host: String) -> Self {
        Self { value, ranks, first_host }
    }

    pub(crate) fn size(&self) -> usize {
        self.ranks.len()
    }

    fn describe(&self, name: &str) -> String {
        let setting =
            self.value.as_ref().map_or(format!("{name} is unset"), |it| format!("{name}={it}"));
        let such_as = if self.size() == 1 { "" } else { "the first on " };
        format!("{setting} on {} ({such_as}{})", self.ranks.named(), self.first_host)
    }
}

impl Fault for JoinFault {
    fn into_error(self, directory: &Directory) -> Error {
        let (local, size) = (directory.local_party(), directory.nranks());
        let error = match self {
            Self::MissingRanks { missing, joined, hosts, waited, has_rival } => {
                let verb = if missing.len() == 1 { "has" } else { "have" };
                let seconds = waited.as_secs_f64();
                let summary =
                    format!("{} of {size} {verb} not joined after {seconds:.1} s", missing.named());
                let mut error = Error::new(if has_rival { Cause::WrongJob } else { Cause::MissingRanks }, summary)
                    .with_note(format!("{} joined, on {}", joined.named(), counted(hosts as u64, "host")))
                    .with_ranks(missing)
                    .with_likely("never started, failed before joining, cannot reach the root, or has another job key")
                    .with_advice("read the missing ranks' own output: a rank that cannot reach the root says why");
                error.evidence.elapsed = Some(waited);
                if has_rival {
                    error = error
                        .with_note(
                            "this host had ranks with the same launch and name, and another key",
                        )
                        .with_likely(
                            "RANKWIRE_JOB_KEY differs between ranks, or those were another job's",
                        );
                }
                error
            }
            Self::DuplicateRank { first, second } => return duplicate_rank(first, second),
            Self::SizeMismatch { other, nranks } => {
                let other = Party { address: None, ..other };
                let summary = format!(
                    "ranks disagree on the job's size: {local} says {size}, and {other} says {nranks}"
                );
                Error::new(Cause::SizeMismatch, summary)
                    .with_ranks(local.rank.into_iter().collect())
                    .with_peer(other)
                    .with_likely("hosts were launched with different sizes, or a rank of an earlier run is still alive")
                    .with_advice("compare the size that the launcher gives these two processes")
            }
            Self::SettingsMismatch(settings) => settings_mismatch(settings),
            Self::Unanswered { peer, waited } => {
                let seconds = waited.as_secs_f64();
                let summary = format!(
                    "{local} has waited {seconds:.1} s to join, and {peer} does not answer"
                );
                let mut error = Error::new(Cause::PeerStalled, summary)
                    .with_peer(peer)
                    .with_likely("that process is stopped, or its host has dropped off the network")
                    .with_advice("check that host, and that process's state in `ps`");
                error.evidence.elapsed = Some(waited);
                error
            }
            Self::Starved { error, links } => {
                let mut starved = Error::new(
                    error.cause,
                    format!("{local} cannot accept the ranks that call it"),
                );
                starved.evidence = error.evidence.clone();
                starved.likely.clone_from(&error.likely);
                starved.advice.clone_from(&error.advice);
                let links = counted(links as u64, "link");
                starved
                    .with_note(format!(
                        "it has {links}; a host's leader needs one to each rank of its host"
                    ))
                    .with_ranks(local.rank.into_iter().collect())
            }
        };
        error.with_phase(Phase::Join).with_local(local)
    }
}

fn duplicate_rank(first: Party, second: Party) -> Error {
    let process = |party: &Party, unknown: &str| match party.pid {
        Some(_) => format!("({})", Party { rank: None, address: None, ..party.clone() }),
        None => unknown.into(),
    };
    let summary = format!(
        "two processes claim rank {}: {} and {}",
        first.rank.unwrap_or_default(),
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

fn settings_mismatch(settings: Vec<(String, Vec<Camp>)>) -> Error {
    let names: Vec<String> = settings.iter().map(|(name, _)| name.clone()).collect();
    let summary = format!("ranks disagree on {}, which must be the same on all", names.join(", "));
    let mut error = Error::new(Cause::SettingsMismatch, summary)
        .with_likely(
            "the setting was made in one shell or one host's files, and did not reach the others",
        )
        .with_advice("set it for every rank, through the launcher");
    for (name, camps) in &settings {
        error.evidence.notes.extend(camps.iter().map(|camp| camp.describe(name)));
        for camp in camps.iter().skip(1) {
            error.ranks.merge(&camp.ranks);
        }
    }
    error.evidence.settings = names;
    error
}
