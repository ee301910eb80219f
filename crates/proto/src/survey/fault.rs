//! One thing that a preflight has found wrong, and where.

use std::collections::BTreeSet;
use std::fmt;

use super::Plan;
use crate::error::Phase;
use crate::{Cause, Error};

/// An error lists this many faults as its evidence.
const FAULTS_SHOWN: usize = 8;

/// One line of a preflight's report.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// Where it is.
    pub subject: Subject,
    /// The hosts of `subject`, in words.
    pub place: String,
    /// The rail that it is on, if it is on one.
    pub rail: Option<String>,
    /// Its cause.
    pub cause: Cause,
    /// What was seen.
    pub what: String,
    /// The explanations that fit.
    pub likely: Option<String>,
    /// What mends it.
    pub advice: Option<String>,
}

/// Where a fault is. Hosts are given by their numbers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// In a setting or a network that so many hosts share that leaving them out is no cure.
    Widespread(Vec<usize>),
    /// On this host, which is a bad host.
    Host(usize),
    /// Between two hosts, either of which may be at fault.
    Pair([usize; 2]),
}

impl Subject {
    fn in_words(&self, plan: &Plan) -> String {
        let all = plan.offers().len();
        match self {
            Self::Widespread(hosts) if hosts.len() == all && all > 1 => "all hosts".into(),
            Self::Widespread(hosts) => plan.names(hosts),
            Self::Host(host) => plan.names(&[*host]),
            Self::Pair(pair) => pair.map(|host| plan.names(&[host])).join(" and "),
        }
    }
}

impl Fault {
    /// A fault with no rail, explanation or advice.
    pub fn new(plan: &Plan, subject: Subject, cause: Cause, what: impl Into<String>) -> Self {
        let place = subject.in_words(plan);
        Self { subject, place, rail: None, cause, what: what.into(), likely: None, advice: None }
    }

    /// Sets the rail.
    #[must_use]
    pub fn on_rail(mut self, rail: &str) -> Self {
        self.rail = Some(rail.into());
        self
    }

    /// The fault that `host` has found in itself.
    pub fn of_host(plan: &Plan, host: usize, found: &Error) -> Self {
        let fault = Self::new(plan, Subject::Host(host), found.cause, &found.summary);
        let rail = found.local.interface.clone();
        Self { rail, likely: found.likely.clone(), advice: found.advice.clone(), ..fault }
    }

    /// The host that it makes a bad host.
    pub fn bad_host(&self) -> Option<usize> {
        match self.subject {
            Subject::Host(host) => Some(host),
            _ => None,
        }
    }

    /// One error for all of `faults`, if there are any. It has the cause of the first.
    pub fn summarise(faults: &[Self], summary: impl Into<String>) -> Option<Error> {
        let first = faults.first()?;
        let shown = &faults[..faults.len().min(FAULTS_SHOWN)];
        let mut error = Error::new(first.cause, summary).with_phase(Phase::Setup);
        error.evidence.notes = shown.iter().map(Self::to_string).collect();
        if faults.len() > shown.len() {
            error.evidence.notes.push(format!("and {} more", faults.len() - shown.len()));
        }
        let distinct = |text: fn(&Self) -> Option<&str>| {
            let mut seen = BTreeSet::new();
            let texts: Vec<_> = shown.iter().filter_map(text).filter(|t| seen.insert(*t)).collect();
            (!texts.is_empty()).then(|| texts.join("; "))
        };
        error.likely = distinct(|fault| fault.likely.as_deref());
        error.advice = distinct(|fault| fault.advice.as_deref());
        Some(error)
    }

    /// One finding for each cause among what hosts have `found` in themselves, host after host.
    pub fn findings<'a>(plan: &Plan, found: impl Iterator<Item = &'a [Error]>) -> Vec<Error> {
        let own = found.enumerate().flat_map(|(host, found)| {
            found.iter().map(move |finding| Self::of_host(plan, host, finding))
        });
        let faults = Self::fold(plan, own.collect());
        let finding = |alike: &[Self]| {
            let mut finding = Self::summarise(alike, alike[0].to_string())?;
            finding.evidence.notes.remove(0);
            Some(finding)
        };
        faults.chunk_by(|one, other| one.cause == other.cause).filter_map(finding).collect()
    }

    /// Takes faults that single hosts have found in themselves. Those of one cause that more than
    /// half of all hosts have become one widespread fault, in the first host's words.
    pub fn fold(plan: &Plan, mut faults: Vec<Self>) -> Vec<Self> {
        faults.sort_by_key(|fault| (fault.cause.code(), fault.bad_host()));
        let mut folded = Vec::new();
        for alike in faults.chunk_by(|one, other| one.cause == other.cause) {
            let mut hosts: Vec<_> = alike.iter().filter_map(Self::bad_host).collect();
            hosts.dedup();
            if hosts.len() * 2 <= plan.offers().len() {
                folded.extend_from_slice(alike);
                continue;
            }
            for first in alike.iter().take_while(|fault| fault.subject == alike[0].subject) {
                let what = match alike.iter().filter(|f| f.what == first.what).count() {
                    same if same == hosts.len() => first.what.clone(),
                    _ => format!("on {} for one, {}", first.place, first.what),
                };
                let subject = Subject::Widespread(hosts.clone());
                let place = subject.in_words(plan);
                folded.push(Self { subject, place, what, ..first.clone() });
            }
        }
        folded
    }
}

impl fmt::Display for Fault {
    /// Reads like `node3, on ib1: …`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.rail {
            Some(rail) => write!(f, "{}, on {rail}: {}", self.place, self.what),
            None => write!(f, "{}: {}", self.place, self.what),
        }
    }
}
