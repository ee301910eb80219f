//! Where a store that has no group is served.

use rankwire_iface::Node;
use rankwire_proto::error::{Party, Phase};
use rankwire_proxy::ClientOptions;
use rankwire_socket::{Credentials, Dial, DialOptions, ListenOptions, Listener, Target};

use crate::config::{Meeting, RootAddress, Setting, unix_name};
use crate::{Cause, Error, Result, Settings, SocketType};

pub(super) struct Address {
    settings: Settings,
    meeting: Meeting,
    credentials: Credentials,
}

impl Address {
    pub(super) fn new(settings: Settings) -> Result<Self> {
        let meeting = settings.store_meeting()?;
        let credentials =
            settings.meeting_credentials(meeting.key.clone(), meeting.root.is_some())?;
        Ok(Self { settings, meeting, credentials })
    }

    /// The Unix names come first. They keep a second server from taking the next derived port,
    /// however it spells this host.
    pub(super) fn listen(&self) -> Result<Vec<Listener>> {
        let options = self.settings.listen_options(self.credentials.clone(), SocketType::PROXY);
        let options = ListenOptions { same_user: self.meeting.keyless, ..options };
        let root = self.meeting.root.as_ref();
        let ports = root.filter(|root| root.target.port.is_none()).map(|root| &root.ports);
        let lock = ports.map(|ports| unix_name(&self.meeting.key, &format!("ports {ports:?}")));
        let unix = [self.unix_name()].into_iter().chain(lock).map(|name| {
            Listener::try_bind_unix(&name, &options)?.ok_or_else(|| {
                Error::new(Cause::PortInUse, "a process on this host serves that store already")
                    .with_phase(Phase::Listen)
                    .with_advice(
                        "serve it once and connect from the others, or give this one a name",
                    )
            })
        });
        unix.chain(root.iter().map(|root| Listener::bind(&root.bind(), &options))).collect()
    }

    /// On the server's own host, the root may be a NAT's address or a name that does not resolve.
    pub(super) fn dial(&self) -> Dial {
        self.dial_after(self.meeting.root.iter().flat_map(RootAddress::targets))
    }

    /// The server's dial to itself.
    pub(super) fn dial_at_home(&self) -> Dial {
        self.dial_after([])
    }

    pub(super) fn client_options(&self) -> ClientOptions {
        let local = Party { pid: Some(std::process::id()), ..Party::default() };
        let host = match self.meeting.root.as_ref().map(|root| &root.target.node) {
            Some(Node::Ip { ip, .. }) => ip.to_string(),
            Some(Node::Name(name)) => name.clone(),
            None => "this host".into(),
        };
        let peer = Party { host: Some(host), ..Party::default() };
        ClientOptions { local, peer, ..self.settings.client_options() }
    }

    /// Adds to the error of a dial what the socket cannot know.
    pub(super) fn explain(&self, mut error: Error) -> Error {
        if !matches!(error.cause, Cause::Refused | Cause::WrongJob) {
            return error;
        }
        let root = self.meeting.root.as_ref();
        let key = match self.settings.given(Setting::JobKey) {
            Some(given) => format!("the key is {given}"),
            None if self.meeting.keyless => "there is no key, so only this host was tried".into(),
            None => "the key is the launcher's job id, which other launches do not have".into(),
        };
        error.evidence.notes.extend(root.map(|root| format!("the root is {}", root.given)));
        let has_port = self.settings.written_root().is_some_and(|root| root.port.is_some());
        let alike = if has_port { "root, key and name" } else { "root, key, name and MASTER_PORT" };
        error
            .with_note(key)
            .with_likely(format!("no process serves a store with the same {alike}"))
            .with_advice(
                "read the server's log; across hosts it needs this key too, or it opens no port",
            )
    }

    /// A dial that tries the Unix name when `targets` have failed or had their head start.
    fn dial_after(&self, targets: impl IntoIterator<Item = Target>) -> Dial {
        let options = self.settings.dial_options(self.credentials.clone(), SocketType::PROXY);
        let targets = targets.into_iter().chain([Target::unix(&self.unix_name())]);
        Dial::new(targets, &DialOptions { same_user: self.meeting.keyless, ..options })
    }

    fn unix_name(&self) -> Vec<u8> {
        unix_name(&self.meeting.key, &self.meeting.label)
    }
}
