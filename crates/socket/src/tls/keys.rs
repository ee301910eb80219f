//! TLS identities from the job key.
//!
//! rustls has no external pre-shared keys. So each role has an Ed25519 key that is derived from the
//! job key, and each end accepts the other role's raw public key and nothing else.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use rankwire_proto::handshake::Credentials;
use rankwire_proto::{Cause, Error, JobKey, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, ring, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, DistinguishedName,
    ServerConfig, ServerConnection, SignatureScheme,
};

use super::Session;

/// What comes before the 32-byte seed in the PKCS #8 form of an Ed25519 key (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

#[derive(Debug)]
pub(crate) struct Keys {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Keys {
    /// The keys, if `credentials` ask for encryption.
    pub(crate) fn new(credentials: &Credentials) -> Result<Option<Self>> {
        if !credentials.is_encrypted() {
            return Ok(None);
        }
        let keys = credentials.key().map(Self::derive).transpose();
        keys.map_err(|error| Error::new(Cause::System, format!("cannot set up TLS: {error}")))
    }

    pub(crate) fn connect(&self) -> io::Result<Box<Session>> {
        // With an address in place of a name, none is sent.
        let name = ServerName::from(std::net::IpAddr::from(Ipv4Addr::UNSPECIFIED));
        let tls = ClientConnection::new(self.client.clone(), name).map_err(io::Error::other)?;
        Ok(Session::new(tls.into()))
    }

    pub(crate) fn accept(&self) -> io::Result<Box<Session>> {
        let tls = ServerConnection::new(self.server.clone()).map_err(io::Error::other)?;
        Ok(Session::new(tls.into()))
    }

    fn derive(key: &JobKey) -> Result<Self, rustls::Error> {
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds with cc alone"
        )]
        let provider = Arc::new(CryptoProvider {
            // AES-128 matches the length of the job key, and is the fastest.
            cipher_suites: vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256],
            kx_groups: vec![ring::kx_group::X25519],
            ..ring::default_provider()
        });
        let (dialler, listener) = (identity(key, b"tls dialler")?, identity(key, b"tls listener")?);
        let pin = |identity: &CertifiedKey| {
            Arc::new(Pinned { key: identity.cert[0].clone(), provider: provider.clone() })
        };
        let (dialler_pin, listener_pin) = (pin(&dialler), pin(&listener));

        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(listener_pin)
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(dialler)));
        client.resumption = Resumption::disabled();

        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(dialler_pin)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(listener)));
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        Ok(Self { client: client.into(), server: server.into() })
    }
}

fn identity(key: &JobKey, role: &[u8]) -> Result<Arc<CertifiedKey>, rustls::Error> {
    let role = key.derive(role);
    let (low, high) = (role.derive(b"low"), role.derive(b"high"));
    let pkcs8 = zeroize::Zeroizing::new([PKCS8_PREFIX, low.as_bytes(), high.as_bytes()].concat());
    let signer = ring::sign::any_eddsa_type(&pkcs8[..].into())?;
    let public = signer.public_key().ok_or(rustls::Error::General("no public key".into()))?;
    Ok(Arc::new(CertifiedKey::new(vec![public.to_vec().into()], signer)))
}

/// Accepts one raw public key.
#[derive(Debug)]
struct Pinned {
    key: CertificateDer<'static>,
    provider: Arc<CryptoProvider>,
}

impl Pinned {
    fn check(&self, presented: &CertificateDer) -> Result<(), rustls::Error> {
        let is_pinned = presented == &self.key;
        is_pinned.then_some(()).ok_or(CertificateError::ApplicationVerificationFailure.into())
    }
}

/// The methods that the two verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(
                message,
                &self.key[..].into(),
                signature,
                algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.check(presented).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for Pinned {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.check(presented).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn completes(client: &Keys, server: &Keys) -> io::Result<bool> {
        let (near, far) = UnixStream::pair()?;
        let (mut client, mut server) = (client.connect()?, server.accept()?);
        client.shake_hands(near.as_fd(), &[])?;
        server.shake_hands(far.as_fd(), &[])?;
        client.shake_hands(near.as_fd(), &[])?;
        client.send(near.as_fd(), &[])?;
        server.shake_hands(far.as_fd(), &[])
    }

    #[test]
    fn tls_by_itself_admits_only_the_same_key() {
        let keys = |byte| Keys::derive(&JobKey::from_bytes([byte; 16])).unwrap();
        assert!(completes(&keys(1), &keys(1)).unwrap());
        assert!(completes(&keys(1), &keys(2)).is_err());

        // A caller that knows the listener's public key, and has another private one.
        let mut impostor = keys(1);
        let resolver = keys(2).client.client_auth_cert_resolver.clone();
        Arc::make_mut(&mut impostor.client).client_auth_cert_resolver = resolver;
        assert!(completes(&impostor, &keys(1)).is_err());
    }
}
