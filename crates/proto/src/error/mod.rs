//! The one error type: a cause, who was involved, the evidence, and what to try.

mod cause;
mod evidence;
mod wire;

use std::fmt;
use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Serialize};

pub use self::cause::Cause;
pub use self::evidence::{Evidence, Icmp, Party, Phase};
use crate::{RankSet, printable};

/// The result of anything in rankwire that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, or a finding that was worked around. Its fields are those of [`Diagnosis`].
///
/// `Display` gives the whole diagnosis over several lines, with all foreign text escaped.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Diagnosis>);

/// Everything that is known about an [`Error`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// Why it failed.
    pub cause: Cause,
    /// What failed, in one line.
    pub summary: String,
    /// What was going on.
    pub phase: Option<Phase>,
    /// The ranks that are at fault, missing or out of reach.
    pub ranks: RankSet,
    /// The end that saw it first-hand.
    pub local: Party,
    /// The other end.
    pub peer: Party,
    /// What was observed.
    pub evidence: Evidence,
    /// The explanations that fit the evidence.
    pub likely: Option<String>,
    /// What to try next.
    pub advice: Option<String>,
}

impl Error {
    /// An error with a cause and a one-line summary. The `with_` methods add the rest.
    pub fn new(cause: Cause, summary: impl Into<String>) -> Self {
        Self(Box::new(Diagnosis {
            cause,
            summary: summary.into(),
            phase: None,
            ranks: RankSet::default(),
            local: Party::default(),
            peer: Party::default(),
            evidence: Evidence::default(),
            likely: None,
            advice: None,
        }))
    }

    /// An [`Cause::InvalidArgument`] error.
    pub fn invalid(summary: impl Into<String>) -> Self {
        Self::new(Cause::InvalidArgument, summary)
    }

    /// Sets the phase.
    #[must_use]
    pub fn with_phase(mut self, phase: Phase) -> Self {
        self.phase = Some(phase);
        self
    }

    /// Sets the ranks named.
    #[must_use]
    pub fn with_ranks(mut self, ranks: RankSet) -> Self {
        self.ranks = ranks;
        self
    }

    /// Sets the end that saw it.
    #[must_use]
    pub fn with_local(mut self, local: Party) -> Self {
        self.local = local;
        self
    }

    /// Sets the other end, and names its rank if it has one.
    #[must_use]
    pub fn with_peer(mut self, peer: Party) -> Self {
        if let Some(rank) = peer.rank {
            self.ranks.insert(rank);
        }
        self.peer = peer;
        self
    }

    /// Adds a line of evidence.
    #[must_use]
    pub fn with_note(mut self, note: impl Into<String>) -> Self {
        self.evidence.notes.push(note.into());
        self
    }

    /// Sets the likely explanation.
    #[must_use]
    pub fn with_likely(mut self, likely: impl Into<String>) -> Self {
        self.likely = Some(likely.into());
        self
    }

    /// Sets what to try next.
    #[must_use]
    pub fn with_advice(mut self, advice: impl Into<String>) -> Self {
        self.advice = Some(advice.into());
        self
    }
}

impl Deref for Error {
    type Target = Diagnosis;

    fn deref(&self) -> &Diagnosis {
        &self.0
    }
}

impl DerefMut for Error {
    fn deref_mut(&mut self) -> &mut Diagnosis {
        &mut self.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}]", printable(&self.summary), self.cause)?;
        let notes = self.evidence.notes.iter().enumerate();
        let lines = notes
            .map(|(i, note)| (if i == 0 { "evidence:" } else { "" }, note))
            .chain(self.likely.iter().map(|likely| ("likely:", likely)))
            .chain(self.advice.iter().map(|advice| ("try:", advice)));
        for (label, text) in lines {
            write!(f, "\n  {label:<9} {}", printable(text))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Error {
    /// The same as `Display`, because this is what `?` in `main` and `unwrap` print.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
