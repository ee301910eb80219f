//! The words for a refused handshake, which are the same at both ends.

use crate::Error;
use crate::error::{Party, Phase};
use crate::handshake::{Caller, Refusal, VERSION};

/// What a listener reports about a caller that it turned away.
pub fn judge_refused_caller(
    refusal: Refusal,
    caller: Option<Caller>,
    listener: &str,
    peer: Party,
) -> Error {
    let what = caller.map_or("a".into(), |caller| format!("a {}", caller.socket_type));
    let summary = format!("the listener at {listener} refused {what} connection from {peer}");
    let (likely, advice) = explanation(refusal);
    Error::new(refusal.cause(), summary)
        .with_phase(Phase::Handshake)
        .with_peer(peer)
        .with_note(observation(refusal, "the caller"))
        .with_likely(likely)
        .with_advice(advice)
}

/// `other` names the other end.
pub(super) fn observation(refusal: Refusal, other: &str) -> String {
    match refusal {
        Refusal::Version(theirs) => {
            format!("{other} speaks wire version {theirs}, and this process speaks {VERSION}")
        }
        Refusal::Magic => format!("{other} has another magic"),
        Refusal::Key => format!("{other} speaks rankwire, but has another job key"),
        Refusal::Id => {
            "the key is right, but the listener is not the one that was asked for".into()
        }
        Refusal::Type(taken) => format!("the listener takes {taken} connections"),
        Refusal::Encryption(true) => "the listener encrypts, and the caller does not".into(),
        Refusal::Encryption(false) => "the caller encrypts, and the listener does not".into(),
        Refusal::User(uid) => format!("{other} belongs to another user (uid {uid})"),
    }
}

/// The likely reason, and what to try.
pub(super) fn explanation(refusal: Refusal) -> (&'static str, &'static str) {
    match refusal {
        Refusal::Version(_) => (
            "the hosts have different releases of rankwire",
            "run the same rankwire release on every host",
        ),
        Refusal::Magic => (
            "another job uses this address, or NCCL_SOCKET_MAGIC differs between the two ends",
            "give each job its own port, and every rank of one job the same magic",
        ),
        Refusal::Key => (
            "another job, or an earlier run of this one, uses this address; or the ranks' keys differ, as when hosts share no home",
            "give each job its own port, and every rank of one job the same key: copy ~/.config/rankwire/key to every host, or set RANKWIRE_JOB_KEY",
        ),
        Refusal::Id => (
            "the address leads to another listener of this job: hosts share it, or NAT redirects it",
            "name an interface whose address is unique with RANKWIRE_IFNAME, or set RANKWIRE_ADVERTISE",
        ),
        Refusal::Type(_) => (
            "the two ends chose different transports, as when NCCL_IB_DISABLE or NCCL_NET reaches only some hosts",
            "give every rank the same settings (mpirun passes one on only with -x NAME); `rankwire check` compares them",
        ),
        Refusal::Encryption(_) => (
            "RANKWIRE_ENCRYPT reached only some ranks",
            "set RANKWIRE_ENCRYPT on every rank or on none (mpirun passes it on only with -x)",
        ),
        Refusal::User(_) => (
            "another user's process has taken this job's name on this host",
            "run all ranks as one user, or give them all the same RANKWIRE_JOB_KEY",
        ),
    }
}
