//! PyTorch's variables, for a command whose launcher has not set them.

use std::env;
use std::ffi::{OsStr, OsString};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::path::Path;

use rankwire::config::Launcher;
use rankwire::iface::Host;
use rankwire::socket::os_error;
use rankwire::survey::Survey;
use rankwire::{Group, Result};

pub(super) type Variables = Vec<(OsString, OsString)>;

/// Programs that start ranks of their own, and would hand our rank variables to all of them.
/// torchrun is not one: it overwrites them.
const LAUNCHERS: &[&str] = &["mpirun", "mpiexec", "srun", "ray", "vllm"];

/// The variables that are unset or wrong, with their values. Every rank calls it, as a collective.
pub(super) fn of_rank(group: &Group, survey: &Survey, program: &OsStr) -> Result<Variables> {
    let mut port = if group.rank() == 0 { master_port()?.to_le_bytes() } else { [0; 2] };
    group.broadcast(0, &mut port)?;
    let mut variables = vec![("MASTER_PORT", u16::from_le_bytes(port).to_string())];
    variables.extend(master_address(group, survey).map(|address| ("MASTER_ADDR", address)));
    variables.retain(|(name, _)| !is_set(name));

    let name = Path::new(program).file_prefix().and_then(OsStr::to_str);
    if !name.is_some_and(|name| LAUNCHERS.contains(&name)) {
        let place = [
            ("RANK", group.rank().to_string()),
            ("WORLD_SIZE", group.size().to_string()),
            ("LOCAL_RANK", group.local_rank().to_string()),
            ("LOCAL_WORLD_SIZE", group.local_ranks().len().to_string()),
        ];
        let is_leaked = has_leaked_place(group);
        variables.extend(place.into_iter().filter(|(name, _)| is_leaked || !is_set(name)));
    }
    Ok(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
}

fn is_set(name: &str) -> bool {
    env::var_os(name).is_some_and(|value| !value.is_empty())
}

/// Whether `RANK` and `WORLD_SIZE` have lost to the launcher that gave this wrapper its place, as a
/// container's do under mpirun. PyTorch would believe them, and train as separate jobs.
fn has_leaked_place(group: &Group) -> bool {
    let Ok(Some(launch)) = group.settings().launcher() else { return false };
    let is_ours = (launch.rank, launch.nranks) == (group.rank(), group.size());
    is_ours && launch.launcher != Launcher::Torch && is_set("RANK") && is_set("WORLD_SIZE")
}

/// The user's, or one from the kernel: the survey has shown that such ports are open, and two jobs
/// that start together on one host get different ones.
fn master_port() -> Result<u16> {
    if let Some(port) = env::var("MASTER_PORT").ok().and_then(|port| port.trim().parse().ok()) {
        return Ok(port);
    }
    let anywhere = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    let listener = TcpListener::bind(&anywhere.map(|ip| (ip, 0).into())[..]);
    let address = listener.and_then(|listener| listener.local_addr());
    address.map(|address| address.port()).map_err(|e| os_error("find a port for MASTER_PORT", e))
}

fn master_address(group: &Group, survey: &Survey) -> Option<String> {
    match survey.address(0)? {
        // The zone is this host's own name for the link.
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            let (host, own) = (Host::read().ok()?, survey.address(group.rank())?);
            Some(format!("{ip}%{}", host.interface_of(own)?.name))
        }
        ip => Some(ip.to_string()),
    }
}
