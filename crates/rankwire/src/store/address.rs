//! Where a store that has no group is served.

use rankwire_iface::Node;
use rankwire_proto::error::{Party, Phase};
use rankwire_proxy::ClientOptions;
use rankwire_socket::{Credentials, Dial, DialOptions, ListenOptions, Listener, Target};

use crate::config::{Meeting, unix_name};
use crate::{Cause, Error, Result, Settings, SocketType};

pub(super) struct Address {
    settings: Settings,
    meeting: Meeting,
    credentials: Credentials,
}

impl Address {
    pub(super) fn new(settings: Settings) -> Result<Self> {
        let meeting = settings.store_meeting()?;
        let credentials = match meeting.root {
            Some(_) => settings.credentials(meeting.key.clone())?,
            // Encryption is for TCP links, and there will be none.
            None => Credentials::keyed(meeting.key.clone()),
        };
        Ok(Self { settings, meeting, credentials })
    }

    /// The Unix name comes first: a second server must not move on to the next derived port.
    pub(super) fn listen(&self) -> Result<Vec<Listener>> {
        let options = self.settings.listen_options(self.credentials.clone(), SocketType::PROXY);
        let options = ListenOptions { same_user: self.meeting.keyless, ..options };
        let unix = Listener::try_bind_unix(&self.unix_name(), &options)?.ok_or_else(|| {
            Error::new(Cause::PortInUse, "a process on this host serves that store already")
                .with_phase(Phase::Listen)
                .with_advice("serve it once and connect from the others, or give this one a name")
        })?;
        let tcp = self.meeting.root.iter().map(|root| Listener::bind(&root.bind(), &options));
        std::iter::once(Ok(unix)).chain(tcp).collect()
    }

    pub(super) fn dial(&self) -> Dial {
        let root = self.meeting.root.as_ref();
        root.map_or_else(|| self.dial_at_home(), |root| self.dial_to(root.targets()))
    }

    /// A dial from the server's host. The root may be a NAT's address, which fails from behind it.
    pub(super) fn dial_at_home(&self) -> Dial {
        self.dial_to(vec![Target::unix(&self.unix_name())])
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
    pub(super) fn explain(&self, error: Error) -> Error {
        match (&self.meeting.root, &self.meeting.advice) {
            _ if error.cause == Cause::Cancelled => error,
            (Some(root), _) => error.with_note(format!("the store should be at {}", root.given)),
            (None, advice) => advice.iter().fold(error, Error::with_advice).with_likely(
                "no process on this host serves a store with this root, job key and name",
            ),
        }
    }

    fn dial_to(&self, targets: Vec<Target>) -> Dial {
        let options = self.settings.dial_options(self.credentials.clone(), SocketType::PROXY);
        Dial::new(targets, &DialOptions { same_user: self.meeting.keyless, ..options })
    }

    fn unix_name(&self) -> Vec<u8> {
        unix_name(&self.meeting.key, &self.meeting.label)
    }
}
