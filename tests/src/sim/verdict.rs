//! What the judge can say of an error.

/// What the judge says of one error. A worse verdict is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// A fault explains its cause, and it names only ranks that the fault struck.
    True,
    /// It names a healthy rank or none, or is an echo, for a reason that the simulator saw.
    Excused(Excuse),
    /// It is wrong, and nothing that happened excuses that.
    Untrue(Flaw),
}

impl Verdict {
    /// Whether it fails the trial.
    pub fn is_untrue(&self) -> bool {
        matches!(self, Self::Untrue(_))
    }
}

/// Why an error passes that does not name just the ranks at fault. The witness is the rank that
/// made the error, which others may repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Excuse {
    /// A mismatch names a rank that is right, beside the one that is wrong or as the smaller camp.
    OtherSide,
    /// A rule rejects the witness's dials to the named rank, and after a reset or the loss of a
    /// relay, that looks the same as an exit.
    Rejected,
    /// The named rank went while its link to the witness was reset.
    BrokenLink,
    /// A firewall stands between the named rank and another, and a rank that could have relayed has gone.
    NoRelay,
    /// The named rank left over an error that had not failed the world, so it had none to pass on.
    OwnError,
    /// The named rank exited without closing, out of a subgroup that the first cause had spared.
    SparedSubgroup,
    /// The named rank went while its socket towards the witness was full.
    FullSocket,
    /// The two had no link, and a rank between them left the tree before it heard the cause.
    TreeGap,
    /// The two had no link, and a stop or a cut held up the tree between them.
    TreeBlocked,
    /// The root or a parent went without admitting the witness, which a stop or a cut held up.
    Latecomer,
    /// The root or a parent went without admitting the witness, as a second claimant filled the job.
    SecondClaimant,
    /// The named rank is missing or silent, and its way to the witness passes a fault.
    BehindFault,
    /// The named rank is missing because its own join had ended, out of touch with the witness.
    JoinedApart,
    /// A wait in or behind a receive from anyone names no rank, and a fault kept a message from it.
    UnknownSender,
}

/// What is wrong with an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    /// It names a rank that went over an earlier failure, in place of that failure.
    Echo,
    /// It names a rank that did nothing wrong.
    HealthyRank,
    /// No fault that lasted explains its cause.
    NoSuchFault,
}
