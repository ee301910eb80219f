//! The survey's collectives. Only the first rank of each host has an offer and outcomes to give.

use rankwire_proto::survey::{Offer, Outcome, Plan};
use rankwire_proto::{Cause, Error, RankSet, Result};

use super::{Choices, Library};
use crate::Group;

/// Every host's offer.
pub(super) fn offers(group: &Group, own: Option<Offer>) -> Result<Vec<Offer>> {
    let own = own.map(|offer| postcard::to_stdvec(&offer)).transpose().map_err(unreadable)?;
    let all = group.allgather_each(&own.unwrap_or_default())?;
    let of_host = |host| postcard::from_bytes(&all[first_rank(group, host)?]).map_err(unreadable);
    (0..group.host_count()).map(of_host).collect()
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
/// the diagnosis of the first such rank.
pub(super) fn choices(group: &Group, mut own: Choices) -> Result<Choices> {
    // How many interfaces each rank has for each library. None is a failure.
    let mut counts = vec![[0u8; Library::ALL.len()]; group.size() as usize];
    counts[group.rank() as usize] = own.each_ref().map(|choice| {
        choice.as_ref().map_or(0, |nics| u8::try_from(nics.len()).unwrap_or(u8::MAX))
    });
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
    Ok(own)
}

/// Gives every rank the error that `root` has.
fn share(group: &Group, root: u32, error: Option<&Error>) -> Result<Error> {
    let own = error.map(postcard::to_stdvec).transpose().map_err(unreadable)?;
    let all = group.allgather_each(&own.unwrap_or_default())?;
    postcard::from_bytes(&all[root as usize]).map_err(unreadable)
}

fn first_rank(group: &Group, host: usize) -> Result<usize> {
    Ok(group.host_ranks(host)?[0] as usize)
}

fn unreadable(why: postcard::Error) -> Error {
    Error::new(Cause::CallMismatch, format!("a rank's part of the survey cannot be read: {why}"))
        .with_likely("that rank has another version of rankwire, or is not taking the survey")
}
