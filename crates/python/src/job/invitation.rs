//! A unique id that can pass through PyTorch's store, which has no key.

use std::net::{IpAddr, SocketAddr};

use rankwire::config::Setting;
use rankwire::iface::is_link_local;
use rankwire::socket::Endpoint;
use rankwire::{Config, Error, JobKey, Result, UniqueId};

/// Starts a root, and gives the invitation to it. `store` is the addresses of the store that the
/// ranks have reached, or `None` if they are all on this host.
pub(super) fn invite(config: Config, store: Option<&[SocketAddr]>) -> Result<UniqueId> {
    let config = match store {
        Some(store) => advertise_like(like_the_store(config)?, store)?,
        None => on_loopback(like_the_store(config)?),
    };
    let id = UniqueId::new(&config)?;
    Ok(toggle_mask(&config, &id)?.0)
}

/// The id in `invitation`, and the config to join it with.
pub(super) fn accept(config: Config, invitation: &UniqueId) -> Result<(Config, UniqueId)> {
    let config = like_the_store(config)?;
    let (id, root) = toggle_mask(&config, invitation)?;
    match root.iter().all(|address| address.ip().is_loopback()) {
        true => Ok((on_loopback(config), id)),
        false => Ok((config, id)),
    }
}

/// Like PyTorch's store, the group ignores where NCCL and Gloo are told to meet and send. It has to
/// form even if those settings are wrong, to say so.
fn like_the_store(config: Config) -> Result<Config> {
    let config = config.root("");
    Ok(match config.load()?.given(Setting::Interfaces) {
        Some(given) if given.name() != Setting::Interfaces.name() => config.interfaces(""),
        _ => config,
    })
}

fn on_loopback(config: Config) -> Config {
    config.interfaces("=lo").advertise("")
}

/// An id has room for few addresses, so those on the way to the store come first.
fn advertise_like(config: Config, store: &[SocketAddr]) -> Result<Config> {
    let settings = config.load()?;
    if settings.given(Setting::Advertise).is_some() {
        return Ok(config);
    }
    let is_fe80 = |ip: IpAddr| ip.is_ipv6() && is_link_local(ip);
    let mut ips = settings.addresses(store)?.advertised;
    match store.first() {
        // Ranks advertise link-local addresses only to a root that has no others.
        Some(first) if is_fe80(first.ip()) => ips.retain(|&ip| is_fe80(ip)),
        _ => ips.extend(settings.addresses(&[])?.advertised),
    }
    ips.retain(|ip| !ip.is_loopback());
    let literal = |ip: &IpAddr| if ip.is_ipv6() { format!("[{ip}]") } else { ip.to_string() };
    Ok(config.advertise(&ips.iter().map(literal).collect::<Vec<_>>().join(",")))
}

/// With `RANKWIRE_JOB_KEY` set, reading the store must not be enough to join. So the id's own key
/// travels under a mask that only holders of the job's key can make. Also gives the root's addresses.
fn toggle_mask(config: &Config, id: &UniqueId) -> Result<(UniqueId, Vec<SocketAddr>)> {
    let mut bytes = *id.as_bytes();
    let packed = bytes.first_chunk_mut().ok_or_else(|| Error::invalid("the id is too short"))?;
    let mut endpoint = Endpoint::from_bytes(packed)?;
    if let Some(job_key) = config.load()?.given_key() {
        let mask = job_key.tag(format!("invitation {}", endpoint.id).as_bytes());
        let masked = std::array::from_fn(|i| endpoint.key.as_bytes()[i] ^ mask[i]);
        endpoint.key = JobKey::from_parts(masked, job_key.is_strong());
        *packed = endpoint.to_bytes();
    }
    Ok((UniqueId::from_bytes(bytes), endpoint.addresses))
}
