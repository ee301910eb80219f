//! `rankwire dial`: open one typed connection, send four bytes, and expect them back.

use std::time::Instant;

use rankwire::socket::{Connection, Deadline, Dial};
use rankwire::{Cause, Error, Result};

use crate::link::{self, Args, WORD};
use crate::output::Output;

pub(crate) fn run(args: &Args, output: &mut Output) -> Result<()> {
    let settings = args.settings()?;
    let options = settings.dial_options(args.credentials(&settings)?, args.socket_type);
    let (started, deadline) = (Instant::now(), link::deadline(&settings));
    let mut dial = Dial::new(settings.targets_at(&args.address)?, &options);
    let mut connection = connect(&mut dial, &deadline)?;
    let connected = Instant::now();
    dial.take_finding().into_iter().for_each(|finding| output.finding(finding));
    let link = link::describe(&connection, output);

    let (sent, mut echo) = (Instant::now(), [0; WORD.len()]);
    connection.send_recv(&WORD, &mut echo, &deadline).map_err(|error| match error.cause {
        Cause::PeerExited if args.nccl => error
            .with_likely("the magic or the type is not the listener's: NCCL's dialect drops such a caller with no word; or the listener exited")
            .with_advice("look at the listener's log (NCCL_DEBUG=WARN), and check --magic and --type"),
        _ => error,
    })?;
    if echo != WORD {
        let summary =
            format!("{} sent \"{}\" in place of the echo", args.address, echo.escape_ascii());
        return Err(Error::new(Cause::NotAPeer, summary).with_peer(connection.peer_party()));
    }
    let (connect, round_trip) = (connected - started, sent.elapsed());
    output.field("connect_seconds", connect.as_secs_f64());
    output.field("round_trip_seconds", round_trip.as_secs_f64());
    output.success(format!("{link}; connected in {connect:.1?}, round trip {round_trip:.1?}"));
    Ok(())
}

fn connect(dial: &mut Dial, deadline: &Deadline) -> Result<Connection> {
    for pause in link::warning_times(deadline) {
        if let Some(connection) = dial.progress(&pause)? {
            return Ok(connection);
        }
        tracing::warn!("still trying: {}", dial.diagnosis(Instant::now()));
    }
    dial.connect(deadline)
}
