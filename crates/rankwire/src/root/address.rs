//! Taking a fixed root's address, which an earlier join or a second rank 0 may hold.

use std::time::{Duration, Instant};

use rankwire_proto::clock::Stopwatch;
use rankwire_proto::group::PeerId;
use rankwire_proto::{Cause, Result, SocketType};
use rankwire_socket::{
    ANY_ID, Cancel, Credentials, Deadline, Dial, DialOptions, ListenOptions, Listener, Retry,
    random_bytes,
};

use crate::Settings;
use crate::config::RootAddress;

/// How long whoever holds a fixed root's port gets to show that it is this job's root.
const HOLDER_PATIENCE: Duration = Duration::from_millis(300);
/// How often a named join asks whether the address is free yet.
const TURN_CHECK: Duration = Duration::from_millis(20);

/// The options of a root that answers as `rank`.
pub(super) fn listen_options(
    settings: &Settings,
    credentials: Credentials,
    rank: u32,
) -> ListenOptions {
    let id = PeerId { rank, nonce: u32::from_le_bytes(random_bytes()) }.into();
    ListenOptions { id, ..settings.listen_options(credentials, SocketType::BOOTSTRAP) }
}

/// Listens at a fixed root's address, unless this join's root is there already.
pub(super) fn take_address(
    settings: &Settings,
    address: &RootAddress,
    options: &ListenOptions,
) -> Result<Option<Listener>> {
    let (bind, credentials) = (address.bind(), &options.credentials);
    let mut stopwatch = Stopwatch::start(Instant::now());
    let mut has_time = || {
        let waited = stopwatch.read(Instant::now(), HOLDER_PATIENCE + TURN_CHECK);
        settings.timeout().is_none_or(|timeout| waited < timeout)
    };
    let mut may_wait = settings.is_named();
    loop {
        let error = match Listener::bind(&bind, options) {
            Ok(listener) => return Ok(Some(listener)),
            Err(error) => error,
        };
        let is_held = error.cause == Cause::PortInUse;
        match is_held.then(|| holders_answer(settings, address, credentials)).flatten() {
            Some(Cause::WrongType) => return Ok(None),
            // Joins with names may overlap, and then take turns. The holder may just have left.
            Some(cause) if may_wait && has_time() => {
                may_wait = cause == Cause::WrongJob;
                settings.cancel().map_or(Ok(()), Cancel::check)?;
                std::thread::sleep(TURN_CHECK);
            }
            _ => return Err(error.with_note(address.note())),
        }
    }
}

/// How the holder of the root's port refuses a dial. Only a holder of the key can refuse us for our
/// type, and a refused caller disturbs no join.
fn holders_answer(
    settings: &Settings,
    address: &RootAddress,
    credentials: &Credentials,
) -> Option<Cause> {
    let options = settings.dial_options(credentials.clone(), SocketType::UNKNOWN);
    let options = DialOptions { wanted: ANY_ID, retry: Retry::Never, ..options };
    let refusal = Dial::new(address.targets(), &options).connect(&Deadline::after(HOLDER_PATIENCE));
    refusal.err().map(|error| error.cause)
}
