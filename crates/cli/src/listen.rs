//! `rankwire listen`: accept one typed connection, and echo four bytes.

use std::time::Instant;

use rankwire::socket::{Bind, Deadline, Listener};
use rankwire::{Cause, Result};

use crate::link::{self, Args, WORD};
use crate::output::Output;

pub(crate) fn run(args: &Args, output: &mut Output) -> Result<()> {
    let settings = args.settings()?;
    let bind = settings.bind_at(&args.address)?;
    let options = settings.listen_options(args.credentials(&settings)?, args.socket_type);

    // As for a root: a name may resolve differently elsewhere, and NAT may lead another address here.
    let mut listener = match Listener::bind(&bind, &options) {
        Err(error) if error.cause == Cause::NoInterface => {
            output
                .line(format!("{} is not an address of this host, so all are used", args.address));
            Listener::bind(&Bind::everywhere(bind.port), &options)
        }
        result => result,
    }?;
    output.line(format!("listening on {listener} for a {} connection", args.socket_type));
    output.field("address", listener.to_string());
    if let Some(address) = listener.local_addr().filter(|address| !address.ip().is_unspecified()) {
        listener.probe(address.ip(), Instant::now()).unwrap_or_else(|error| output.finding(error));
    }

    let result = echo(&mut listener, &link::deadline(&settings), output);
    let failure = result.as_ref().err().map(|error| error.cause);
    let findings = std::iter::from_fn(|| listener.take_finding());
    findings.filter(|finding| Some(finding.cause) != failure).for_each(|f| output.finding(f));
    result
}

fn echo(listener: &mut Listener, deadline: &Deadline, output: &mut Output) -> Result<()> {
    let started = Instant::now();
    let mut times = link::warning_times(deadline);
    let mut connection = loop {
        let pause = times.next();
        match (listener.progress(pause.as_ref().unwrap_or(deadline))?, pause) {
            (Some(connection), _) => break connection,
            (None, Some(_)) => tracing::warn!("still waiting: {}", listener.diagnosis(started)),
            (None, None) => return Err(listener.diagnosis(started)),
        }
    };
    let link = link::describe(&connection, output);
    let mut word = [0; WORD.len()];
    connection.recv(&mut word, deadline)?;
    connection.send(&word, deadline)?;
    output.success(format!("{link}; echoed \"{}\"", word.escape_ascii()));
    Ok(())
}
