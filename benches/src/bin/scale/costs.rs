//! Measures what the simulator charges a process, on real sockets over loopback.

use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use rankwire::socket::{
    Bind, Connection, Credentials, Deadline, Dial, DialOptions, ListenOptions, Listener, Result,
    SocketType, random_key,
};
use rankwire_tests::sim::Costs;

/// The hello, the reply and the proof, which the simulator charges as messages.
const HANDSHAKE_MESSAGES: u32 = 3;

/// Both ends sleep between messages, as ranks do, so waking is in the cost.
pub(crate) fn measure() -> Result<Costs> {
    let message = cost_at_each_end(1, 10_000, 64)? / 20_000;
    let mebibyte = cost_at_each_end(1, 200, 1 << 20)? / 400;
    let connection = cost_at_each_end(2_000, 0, 0)? / 2_000;
    let connection = connection.saturating_sub(message * HANDSHAKE_MESSAGES);
    Ok(Costs { message, mebibyte, connection, real_time: false })
}

/// Processor time for so many connections, from dial to close, each with so many round trips.
fn cost_at_each_end(connections: usize, round_trips: usize, len: usize) -> Result<Duration> {
    let credentials = Credentials::keyed(random_key());
    let deadline = Deadline::after(Duration::from_secs(60));
    let options = ListenOptions::new(credentials.clone(), SocketType::BOOTSTRAP);
    let mut listener = Listener::bind(&Bind::at(([127, 0, 0, 1], 0).into()), &options)?;
    let address = listener.local_addr().expect("it listens on TCP");
    let options = DialOptions::new(credentials, SocketType::BOOTSTRAP);
    let talk = |mut connection: Connection, first: usize| {
        let mut bytes = vec![0; len];
        connection.flush()?;
        (first..first + 2 * round_trips).try_for_each(|turn| match turn % 2 {
            0 => connection.send(&bytes, &deadline),
            _ => connection.recv(&mut bytes, &deadline),
        })
    };
    let before = processor_time();
    std::thread::scope(|scope| {
        let answering =
            scope.spawn(|| (0..connections).try_for_each(|_| talk(listener.accept(&deadline)?, 1)));
        for _ in 0..connections {
            talk(Dial::new([address.into()], &options).connect(&deadline)?, 0)?;
        }
        answering.join().expect("the listener's thread does not panic")
    })?;
    Ok((processor_time() - before) / 2)
}

fn processor_time() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_SELF).expect("a process may read its own usage");
    Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64)
}
