//! What a check comes to: a verdict for each library, the bad hosts, and the exit status.

use rankwire::survey::preflight::{Fault, Preflight, Verdict};
use rankwire::{Cause, Error, Group, Result, survey};

use super::record::Record;
use super::roll_call::Absence;

/// A summary names this many outliers.
const PLACES_SHOWN: usize = 6;

/// A library whose start is judged.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Library {
    Rankwire,
    Nccl,
    Gloo,
}

/// All that is known so far.
pub(super) struct Judgement {
    /// The job that rankwire's own calls have worked in, in words.
    pub(super) rankwire: Result<String>,
    /// `None` if the hosts never got as far as to survey.
    pub(super) preflight: Option<Preflight>,
    /// The Slurm nodes whose ranks did not join.
    pub(super) absences: Vec<Absence>,
    /// What `--strict` fails on.
    finding: Option<Error>,
    needs_rankwire: bool,
    is_under_slurm: bool,
}

impl Library {
    pub(super) const ALL: [Self; 3] = [Self::Rankwire, Self::Nccl, Self::Gloo];

    /// Its name on the command line and in JSON.
    pub(super) fn key(self) -> String {
        self.name().to_lowercase()
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Rankwire => "rankwire",
            Self::Nccl => "NCCL",
            Self::Gloo => "Gloo",
        }
    }

    fn surveyed(self) -> Option<survey::Library> {
        match self {
            Self::Rankwire => None,
            Self::Nccl => Some(survey::Library::Nccl),
            Self::Gloo => Some(survey::Library::Gloo),
        }
    }
}

impl Judgement {
    pub(super) fn new(needs_rankwire: bool, is_under_slurm: bool) -> Self {
        Self {
            rankwire: Err(Error::new(Cause::MissingRanks, "the ranks have not met")),
            preflight: None,
            absences: Vec::new(),
            finding: None,
            needs_rankwire,
            is_under_slurm,
        }
    }

    /// With `strict`, the first finding of the survey's or of any rank's fails the check.
    pub(super) fn set_findings(&mut self, records: &[Record], strict: bool) {
        let of_survey = self.preflight.iter().flat_map(|preflight| &preflight.findings);
        let mut findings = of_survey.chain(records.iter().flat_map(|record| &record.findings));
        if strict && let Some(first) = findings.next() {
            let summary = format!("--strict allows no finding: {}", first.summary);
            let mut error = Error::new(first.cause, summary);
            error.advice.clone_from(&first.advice);
            self.finding = Some(error);
        }
    }

    /// Whether the exit status depends on `library`.
    pub(super) fn needs(&self, library: Library) -> bool {
        match (library.surveyed(), &self.preflight) {
            (None, _) => self.needs_rankwire,
            (Some(library), preflight) => {
                preflight.as_ref().is_none_or(|p| p.options.needs(library))
            }
        }
    }

    /// The survey's verdict on `library`, if it has one.
    pub(super) fn forecast(&self, library: Library) -> Option<&Verdict> {
        let library = library.surveyed()?;
        self.preflight.as_ref()?.verdicts.iter().find(|verdict| verdict.library == library)
    }

    /// What `library` would start on, or why it would not.
    pub(super) fn verdict(&self, library: Library) -> Result<String> {
        match (self.forecast(library), &self.rankwire) {
            (Some(Verdict { failure: Some(failure), .. }), _) => Err(failure.clone()),
            (Some(verdict), _) if self.has_met() => Ok(verdict.forecast.choice.clone()),
            (_, Err(error)) if library != Library::Rankwire => {
                let summary = format!("{} cannot be judged: {}", library.name(), error.summary);
                Err(Error::new(error.cause, summary))
            }
            _ => self.rankwire.clone(),
        }
    }

    pub(super) fn bad_hosts(&self) -> Vec<&str> {
        let mut hosts: Vec<_> = self.absences.iter().map(|absence| &*absence.node).collect();
        let surveyed = self.preflight.iter().flat_map(Preflight::bad_hosts);
        hosts.extend(surveyed.filter(|host| self.absences.iter().all(|a| a.node != *host)));
        hosts
    }

    /// How to run without the bad hosts, if there are any.
    pub(super) fn exclusion(&self) -> Option<String> {
        let hosts = self.bad_hosts();
        match self.is_under_slurm {
            _ if hosts.is_empty() => None,
            true => Some(format!("leave out the bad hosts: --exclude={}", hosts.join(","))),
            false => Some(format!("leave out the bad hosts: {}", hosts.join(","))),
        }
    }

    /// Whether every rank has come to this judgement, so that one can speak for all.
    pub(super) fn is_common(&self) -> bool {
        self.rankwire.is_ok() || (self.preflight.is_some() && !self.has_met())
    }

    /// Why the check fails, if it does.
    pub(super) fn failure(&self) -> Option<Error> {
        let own = self.rankwire.clone().err().filter(|_| self.needs_rankwire || !self.has_met());
        let mut failure = own.or_else(|| self.networks_failure()).or(self.finding.clone())?;
        failure.evidence.notes.extend(self.absences.iter().map(Absence::to_string));
        let mut faults = self.preflight.iter().flat_map(Preflight::faults);
        let link = if faults.all(|fault| fault.bad_host().is_some()) { "or" } else { "and" };
        failure.advice = match (failure.advice.take(), self.exclusion()) {
            (Some(advice), Some(exclusion)) => Some(format!("{advice}; {link} {exclusion}")),
            (advice, exclusion) => advice.or(exclusion),
        };
        Some(failure)
    }

    /// Whether all ranks have joined, and taken the survey.
    fn has_met(&self) -> bool {
        let are_missing = self.rankwire.as_ref().is_err_and(|e| e.cause == Cause::MissingRanks);
        self.preflight.is_some() && !are_missing
    }

    fn networks_failure(&self) -> Option<Error> {
        let preflight = self.preflight.as_ref()?;
        let needed = preflight.verdicts.iter().filter(|v| preflight.options.needs(v.library));
        let mut failures = needed.filter_map(|verdict| verdict.failure.clone());
        let Some(mut first) = failures.next() else {
            let faults: Vec<_> = preflight.faults().into_iter().cloned().collect();
            let mut places: Vec<_> = faults.iter().map(|fault| &*fault.place).collect();
            places.dedup();
            let rest = places.split_off(places.len().min(PLACES_SHOWN));
            let more =
                if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            return Fault::summarise(
                &faults,
                format!("the network is poor at {}{more}", places.join(", ")),
            );
        };
        for other in failures {
            first.summary += &format!("; {}", other.summary);
            let mut advice: Vec<_> =
                [&first.advice, &other.advice].into_iter().flatten().cloned().collect();
            advice.dedup();
            first.advice = (!advice.is_empty()).then(|| advice.join("; "));
        }
        Some(first)
    }
}

/// Such as `16 ranks on 2 hosts`.
pub(super) fn describe(group: &Group) -> String {
    let counted = |n, noun| format!("{n} {noun}{}", if n == 1 { "" } else { "s" });
    format!("{} on {}", counted(group.size() as usize, "rank"), counted(group.host_count(), "host"))
}
