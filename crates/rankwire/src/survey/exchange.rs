//! The survey's collectives. Only the first rank of each host has an offer and outcomes to give.

use rankwire_proto::survey::{Outcome, Plan};
use rankwire_proto::{Cause, Error, RankSet, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Choices, Library};
use crate::Group;

/// What ranks can exchange.
pub(super) trait Message: Serialize + DeserializeOwned {}

impl<T: Serialize + DeserializeOwned> Message for T {}

/// What the first rank of each host has, in the order of hosts.
pub(super) fn of_hosts<T: Message>(group: &Group, own: Option<T>) -> Result<Vec<T>> {
    let all = gather(group, own.as_ref())?;
    (0..group.host_count()).map(|host| parse(&all[first_rank(group, host)?])).collect()
}

/// What each of `ranks` has. Every rank gives its own, and may ask for different ones.
pub(super) fn of_ranks<T: Message>(group: &Group, own: &T, ranks: &[u32]) -> Result<Vec<T>> {
    let all = gather(group, Some(own))?;
    ranks.iter().map(|&rank| parse(&all[rank as usize])).collect()
}

/// Every host's outcomes. Hosts are numbered in the order of their first ranks, so they come in turn.
pub(super) fn outcomes(group: &Group, plan: &Plan, own: &[Outcome]) -> Result<Vec<Outcome>> {
    let mut sizes = vec![0; group.size() as usize];
    for host in 0..group.host_count() {
        sizes[first_rank(group, host)?] = plan.probes(host).count();
    }
    let mut all = vec![0; sizes.iter().sum()];
    let start = sizes[..group.rank() as usize].iter().sum();
    for (byte, &outcome) in all[start..].iter_mut().zip(own) {
        *byte = outcome as u8;
    }
    group.allgatherv(&mut all, &sizes)?;
    Ok(all.into_iter().map(Outcome::from_byte).collect())
}

/// Makes this rank's choices fit the others'. A library that fails on any rank fails on all, with
/// the diagnosis of the first such rank. It also tells whether any rank `has_findings`, which spares
/// a healthy job a collective.
pub(super) fn choices(
    group: &Group,
    mut own: Choices,
    has_findings: bool,
) -> Result<(Choices, bool)> {
    // How many interfaces each rank has for each library, where none is a failure. The flag follows.
    const FLAG: usize = Library::ALL.len();
    let mut counts = vec![[0u8; FLAG + 1]; group.size() as usize];
    let own_counts = &mut counts[group.rank() as usize];
    for (count, choice) in own_counts.iter_mut().zip(&own) {
        *count = choice.as_ref().map_or(0, |nics| u8::try_from(nics.len()).unwrap_or(u8::MAX));
    }
    own_counts[FLAG] = has_findings.into();
    group.allgather(counts.as_flattened_mut())?;

    for (library, choice) in Library::ALL.into_iter().zip(&mut own) {
        let counts = || counts.iter().map(|counts| counts[library as usize]);
        let failed: RankSet =
            (0..).zip(counts()).filter(|&(_, n)| n == 0).map(|(r, _)| r).collect();
        if let Some(first) = failed.iter().next() {
            let error = choice.as_ref().err().filter(|_| first == group.rank());
            let mut error = share(group, first, error)?;
            if failed.len() > 1 {
                error =
                    error.with_note(format!("{library} has no interface on {}", failed.named()));
            }
            *choice = Err(error.with_ranks(failed.clone()));
        } else if let (Library::Gloo, Ok(nics)) = (library, choice) {
            // Gloo pairs each rank's n-th interface with the others', and waits for one that is missing.
            nics.truncate(counts().min().unwrap_or(1).into());
        }
    }
    Ok((own, counts.iter().any(|counts| counts[FLAG] != 0)))
}

/// Gives every rank the error that `root` has.
fn share(group: &Group, root: u32, error: Option<&Error>) -> Result<Error> {
    parse(&gather(group, error)?[root as usize])
}

fn gather(group: &Group, own: Option<&impl Message>) -> Result<Vec<Vec<u8>>> {
    let own = own.map(postcard::to_stdvec).transpose().map_err(unreadable)?;
    group.allgather_each(&own.unwrap_or_default())
}

fn parse<T: Message>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(unreadable)
}

fn first_rank(group: &Group, host: usize) -> Result<usize> {
    Ok(group.host_ranks(host)?[0] as usize)
}

fn unreadable(why: postcard::Error) -> Error {
    Error::new(Cause::CallMismatch, format!("a rank's part of the survey cannot be read: {why}"))
        .with_likely("that rank has another version of rankwire, or is not taking the survey")
}
