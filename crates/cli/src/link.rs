//! What `rankwire listen` and `rankwire dial` have in common.

use std::time::{Duration, Instant};

use rankwire::config::Setting;
use rankwire::socket::{Connection, Credentials, Deadline, SocketType};
use rankwire::{Config, Error, JobKey, Result, Settings};

use crate::output::Output;

/// What the dialler sends, and the listener echoes.
pub(crate) const WORD: [u8; 4] = *b"ping";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_WARNING: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// HOST:PORT, such as 192.0.2.1:29500, [fe80::1]:29500 or node0:29500
    #[arg(value_name = "ADDR")]
    pub(crate) address: String,
    /// bootstrap, proxy, net-socket, net-ib, ras, or a number
    #[arg(long = "type", value_name = "NAME", default_value = "bootstrap", value_parser = parse_type)]
    pub(crate) socket_type: SocketType,
    /// The number that the handshake starts with, in decimal or as 0x...
    #[arg(long, value_name = "N")]
    magic: Option<String>,
    /// Speak NCCL's bare handshake, to talk to a real NCCL socket
    #[arg(long)]
    pub(crate) nccl: bool,
    /// Seconds to wait, or `none` [default: 60]
    #[arg(long, value_name = "S")]
    timeout: Option<String>,
}

impl Args {
    pub(crate) fn settings(&self) -> Result<Settings> {
        let flags = [
            (Setting::Magic, "--magic", &self.magic),
            (Setting::Timeout, "--timeout", &self.timeout),
        ];
        let config =
            flags.into_iter().fold(Config::new(), |config, (setting, flag, value)| match value {
                Some(value) => config.with_flag(setting, flag, value),
                None => config,
            });
        config.load()
    }

    /// The two ends are started apart, perhaps on hosts that share no key file. With no key set
    /// the magic alone admits a caller, who gets nothing but its own four bytes.
    pub(crate) fn credentials(&self, settings: &Settings) -> Result<Credentials> {
        match settings.given(Setting::JobKey) {
            _ if self.nccl => settings.nccl_credentials(),
            Some(key) => settings.credentials(JobKey::from_text(key.value())),
            None => settings.magic_credentials(),
        }
    }
}

pub(crate) fn deadline(settings: &Settings) -> Deadline {
    match settings.given(Setting::Timeout) {
        Some(_) => settings.deadline(),
        None => Deadline::after(DEFAULT_TIMEOUT),
    }
}

/// The moments before `deadline` at which to say that we are still waiting: ever more rarely.
pub(crate) fn warning_times(deadline: &Deadline) -> impl Iterator<Item = Deadline> {
    let started = Instant::now();
    let waits = std::iter::successors(Some(FIRST_WARNING), |wait| wait.checked_mul(3));
    let times = waits.map_while(move |wait| started.checked_add(wait));
    times.take_while(|at| !deadline.has_passed(*at + FIRST_WARNING / 10)).map(Deadline::at)
}

/// Reports the addresses and the interface that `connection` really uses, and gives them as text.
pub(crate) fn describe(connection: &Connection, output: &mut Output) -> String {
    let text =
        |address: Option<std::net::SocketAddr>| address.map(|a| a.to_string()).unwrap_or_default();
    let (local, peer) = (text(connection.local_addr()), text(connection.peer_addr()));
    let interface = connection.interface();
    let on = interface.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
    let encrypted = if connection.is_encrypted() { ", encrypted" } else { "" };
    let line =
        format!("{} connection with {peer}, from {local}{on}{encrypted}", connection.socket_type());
    output.field("type", connection.socket_type().to_string());
    output.field("local", local);
    output.field("peer", peer);
    output.field("interface", interface);
    output.field("encrypted", connection.is_encrypted());
    line
}

fn parse_type(text: &str) -> Result<SocketType, String> {
    text.parse().map_err(|error: Error| rankwire::printable(&error.summary).into_owned())
}
