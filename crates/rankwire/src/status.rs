//! Asks this user's running jobs on this host what they wait for.
//!
//! Ranks answer on abstract Unix sockets, so "this host" is this network namespace. Both ends check
//! that the other is the same user, and no key is involved.

use std::time::Duration;

use nix::unistd::geteuid;
use rankwire_proto::group::PeerId;
pub use rankwire_proto::group::Wait;
use rankwire_proto::{Error, Result, SocketType};
use rankwire_socket::{
    Connection, Credentials, DEFAULT_MAGIC, Deadline, Dial, DialOptions, ListenOptions, Listener,
    Retry, SocketSettings, Target, os_error,
};
use serde::{Deserialize, Serialize};

/// How many ranks are asked at once.
const BATCH: usize = 256;
const MAX_REPORT: usize = 1 << 20;

/// One rank that runs on this host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rank {
    /// The same for all ranks of a job. It tells nothing of the key.
    pub job: u32,
    /// How many ranks the job has.
    pub nranks: u32,
    /// Its rank.
    pub rank: u32,
    /// Its process id, as it sees that itself.
    pub pid: u32,
    /// What it says, or `None` if it did not answer in time.
    pub report: Option<Report>,
}

/// What a rank says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// Its calls in flight, oldest first.
    pub waits: Vec<Wait>,
    /// What it knows to hold them up.
    pub troubles: Vec<Error>,
    /// Why its group has failed, if it has.
    pub failure: Option<Error>,
}

/// What the name of a status socket holds, so that a rank that is stopped can be named too.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub job: u32,
    pub nranks: u32,
    pub id: PeerId,
    pub pid: u32,
}

/// This user's ranks on this host, by job and rank. Each gets `patience` to answer.
///
/// The rank that leads a host is always among them. Another is once it has waited, or has sent or
/// received anything, a quarter of a second or more after it started to join.
pub fn ranks(patience: Duration) -> Result<Vec<Rank>> {
    let table = std::fs::read("/proc/thread-self/net/unix")
        .map_err(|error| os_error("list this host's Unix sockets", error))?;
    let addresses = Address::all_in(&table);
    Ok(addresses.chunks(BATCH).flat_map(|batch| ask(batch, patience)).collect())
}

/// Leaves out those that have just gone, or are another user's.
fn ask(addresses: &[Address], patience: Duration) -> Vec<Rank> {
    let options = SocketSettings::default().dial_options(credentials(), SocketType::RAS);
    let options = DialOptions { same_user: true, retry: Retry::Never, ..options };
    let start = |address: &Address| {
        let mut dial = Dial::new([Target::unix(address.name().as_bytes())], &options);
        (dial.progress(&Deadline::now()), dial)
    };
    let dials: Vec<_> = addresses.iter().map(start).collect();
    let deadline = Deadline::after(patience);
    let finish = |(address, (started, mut dial)): (&Address, (Result<_>, Dial))| {
        let connection = match started.ok()? {
            None => dial.progress(&deadline).ok()?,
            connection => connection,
        };
        let report = connection.and_then(|connection| read_report(connection, patience));
        let &Address { job, nranks, id, pid } = address;
        Some(Rank { job, nranks, rank: id.rank, pid, report })
    };
    addresses.iter().zip(dials).filter_map(finish).collect()
}

fn read_report(mut connection: Connection, patience: Duration) -> Option<Report> {
    let (mut len, deadline) = ([0; 4], Deadline::after(patience));
    connection.recv(&mut len, &deadline).ok()?;
    let mut bytes = vec![0; (u32::from_le_bytes(len) as usize).min(MAX_REPORT)];
    connection.recv(&mut bytes, &deadline).ok()?;
    Report::decode(&bytes)
}

pub(crate) fn listen(address: &Address) -> Result<Listener> {
    let options = SocketSettings::default().listen_options(credentials(), SocketType::RAS);
    Listener::bind_unix(address.name().as_bytes(), &ListenOptions { same_user: true, ..options })
}

fn credentials() -> Credentials {
    Credentials::magic_only(DEFAULT_MAGIC)
}

fn prefix() -> String {
    format!("rankwire-status/{}/", geteuid())
}

// These are public only for the fuzzer.
#[doc(hidden)]
impl Report {
    /// Reads what follows the length.
    pub fn decode(body: &[u8]) -> Option<Self> {
        postcard::from_bytes(body).ok()
    }

    /// Its length in four bytes, and then its body.
    pub fn encode(&self) -> Vec<u8> {
        let body = postcard::to_stdvec(self).unwrap_or_default();
        [&(body.len() as u32).to_le_bytes()[..], &body].concat()
    }
}

impl Address {
    /// This user's status sockets in the text of `/proc/net/unix`, by job and rank.
    pub fn all_in(table: &[u8]) -> Vec<Self> {
        let (table, prefix) = (String::from_utf8_lossy(table), format!(" @{}", prefix()));
        let parse = |line: &str| Self::parse(line.split_once(&prefix)?.1);
        let mut addresses: Vec<_> = table.lines().filter_map(parse).collect();
        addresses.sort_by_key(|it| (it.job, it.nranks, it.id.rank, it.id.nonce, it.pid));
        // An accepted socket is listed under its listener's name. Only equal names are merged, since
        // any user can bind one that is nearly a rank's, and that must not hide the rank.
        addresses.dedup();
        addresses
    }

    pub fn name(&self) -> String {
        let Self { job, nranks, id: PeerId { rank, nonce }, pid } = self;
        format!("{}{job}/{nranks}/{rank}/{nonce}/{pid}", prefix())
    }

    fn parse(after_prefix: &str) -> Option<Self> {
        let numbers: Option<Vec<u32>> = after_prefix.split('/').map(|n| n.parse().ok()).collect();
        let [job, nranks, rank, nonce, pid] = numbers?.try_into().ok()?;
        Some(Self { job, nranks, id: PeerId { rank, nonce }, pid })
    }
}
