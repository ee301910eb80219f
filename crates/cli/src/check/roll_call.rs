//! When ranks are missing, those that did come join again without them, and check their own hosts.
//!
//! That also finds the missing ranks' nodes. Slurm does not tell a task where the others are, and its
//! order of tasks cannot be guessed, so each rank that has come says which node it is on.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use rankwire::survey::preflight::{Options, Preflight};
use rankwire::{Group, RankSet, Result};
use serde::{Deserialize, Serialize};

use super::Rank;
use super::record::gather;
use super::slurm::Step;

/// All of them have just been told of the failure, so none is late.
const TIMEOUT: Duration = Duration::from_secs(10);

/// What the ranks that did join have found.
pub(super) struct RollCall {
    pub(super) absences: Vec<Absence>,
    /// Of their own hosts.
    pub(super) preflight: Preflight,
}

/// A node on which ranks are missing.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Absence {
    pub(super) node: String,
    /// Which ranks. Empty if that cannot be told.
    pub(super) ranks: RankSet,
}

/// What a rank that has joined knows of its node.
#[derive(Serialize, Deserialize)]
struct Presence {
    rank: u32,
    node: String,
    /// The missing ranks that Slurm has put there.
    missing: RankSet,
    /// How many ranks belong there.
    expected: Option<usize>,
}

impl RollCall {
    pub(super) fn take(
        own: &Rank,
        step: Option<&Step>,
        missing: &RankSet,
        options: &Options,
    ) -> Result<Self> {
        let settings = own.config.load()?;
        let timeout = settings.timeout().map_or(TIMEOUT, |timeout| timeout.min(TIMEOUT));
        let mut config = own.config.clone().name("roll call").timeout(Some(timeout));
        let root = settings.meeting(own.nranks)?.root;
        config = match &root {
            Some(root) => config.root(&root.target.to_string()),
            None => config.one_host(),
        };
        let present_below = |end| (0..end).filter(|&rank| !missing.contains(rank)).count() as u32;
        let (index, count) = (present_below(own.rank), present_below(own.nranks));

        // Rank 0 starts this root, and must be on its host. Only the process that started the first
        // root knows that it is, so it joins a second time as a stand-in.
        let is_starter = root.map_or(index == 0, |root| root.is_started_by(own.rank));
        let stand_in = is_starter.then(|| Group::ijoin(&config, 0, count + 1)).transpose()?;
        let with_stand_in = Group::join(&config, index + 1, count + 1)?;
        let _stand_in = stand_in.map(|mut request| request.wait()).transpose()?;
        let group = with_stand_in.shrink(&[0])?;

        let presence = step.map(|step| Presence::of(own, step, missing));
        let present: Vec<_> = gather(&group, &presence, true)?.into_iter().flatten().collect();
        let absences = match step {
            Some(step) if present.len() == count as usize => {
                absences(&step.nodes, &present, missing)
            }
            _ => Vec::new(),
        };
        let preflight = Preflight::take(&group, options, &mut |_| {})?;
        group.barrier()?;
        Ok(Self { absences, preflight })
    }
}

impl Presence {
    fn of(own: &Rank, step: &Step, missing: &RankSet) -> Self {
        let tasks_are_ranks = step.tasks == Some(own.nranks);
        let own_tasks = if tasks_are_ranks { &step.own_tasks[..] } else { &[] };
        Self {
            rank: own.rank,
            node: step.own_node.clone(),
            missing: own_tasks.iter().copied().filter(|&task| missing.contains(task)).collect(),
            expected: if tasks_are_ranks { step.own_task_count } else { None },
        }
    }
}

/// The nodes from which no rank has come, or too few.
fn absences(nodes: &[String], present: &[Presence], missing: &RankSet) -> Vec<Absence> {
    let mut by_node = BTreeMap::<&str, Vec<&Presence>>::new();
    for presence in present {
        by_node.entry(&presence.node).or_default().push(presence);
    }
    let mut absences = Vec::new();
    for node in nodes {
        let ranks = match by_node.get(&**node).map(Vec::as_slice) {
            Some([first, ..]) if !first.missing.is_empty() => first.missing.clone(),
            Some(here) if here[0].expected.is_none_or(|expected| expected <= here.len()) => {
                continue;
            }
            _ => RankSet::default(),
        };
        absences.push(Absence { node: node.clone(), ranks });
    }

    let is_placed = |rank: &u32| absences.iter().any(|absence| absence.ranks.contains(*rank));
    let unplaced: Vec<_> = missing.iter().filter(|rank| !is_placed(rank)).collect();
    let mut vague: Vec<_> =
        absences.iter_mut().filter(|absence| absence.ranks.is_empty()).collect();
    if let [only] = &mut vague[..] {
        only.ranks = unplaced.into_iter().collect();
    } else if let Some(node_of) = layout(nodes, present, present.len() + missing.len()) {
        for absence in vague {
            absence.ranks =
                unplaced.iter().copied().filter(|&r| node_of(r) == absence.node).collect();
        }
    }
    absences
}

/// Each rank's node, if equal blocks or a round robin agree with where all `present` ranks are.
fn layout<'a>(
    nodes: &'a [String],
    present: &[Presence],
    nranks: usize,
) -> Option<impl Fn(u32) -> &'a str> {
    let by_runs_of = |run: usize| move |rank: u32| &*nodes[rank as usize / run % nodes.len()];
    let layouts = [nranks.div_ceil(nodes.len()), 1].map(by_runs_of);
    layouts.into_iter().find(|node_of| present.iter().all(|it| node_of(it.rank) == it.node))
}

impl Absence {
    pub(super) fn what(&self) -> String {
        match self.ranks.is_empty() {
            true => "has ranks that did not join".into(),
            false => format!("{} did not join", self.ranks.named()),
        }
    }
}

impl fmt::Display for Absence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.node, self.what())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `places` has each rank's node, and a capital for a rank that is missing.
    fn named(places: &str) -> Vec<String> {
        let places = || (0..).zip(places.chars());
        let missing =
            places().filter(|(_, node)| node.is_uppercase()).map(|(rank, _)| rank).collect();
        let present = places().filter(|(_, node)| node.is_lowercase()).map(|(rank, node)| {
            Presence { rank, node: node.into(), missing: RankSet::default(), expected: Some(2) }
        });
        let nodes = ["a", "b", "c", "d"].map(String::from);
        absences(&nodes, &present.collect::<Vec<_>>(), &missing)
            .iter()
            .map(Absence::to_string)
            .collect()
    }

    #[test]
    fn a_rank_is_put_on_a_node_only_where_the_evidence_allows() {
        assert_eq!(named("ddaaBBcc"), ["b: ranks 4-5 did not join"]);
        assert_eq!(named("aabBccDD"), ["b: rank 3 did not join", "d: ranks 6-7 did not join"]);
        assert_eq!(named("aBCdaBCd"), ["b: ranks 1,5 did not join", "c: ranks 2,6 did not join"]);
        assert_eq!(
            named("ddCCBBaa"),
            ["b", "c"].map(|n| format!("{n}: has ranks that did not join"))
        );
    }
}
