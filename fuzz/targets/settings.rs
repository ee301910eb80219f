//! Whatever people type or pass: selector values, addresses, variables, `nccl.conf` and unique ids.
//! The first byte picks the parser, and the rest is its text. Nothing here looks a name up.
#![no_main]

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::LazyLock;

use nix::sys::memfd::{MFdFlags, memfd_create};
use rankwire::config::Setting;
use rankwire::iface::{Address, Host, Interface, Kind, Needs, Selector, Target};
use rankwire::{Cause, Config};
use rankwire_fuzz::{assert_inert, assert_readable, peak_memory, pick};
use rankwire_proto::Endpoint;

const KEY: &str = "5e3c1f0ad97b4c62";
const LAUNCHER_VARIABLES: &[&str] = &[
    "RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "PMI_RANK",
    "PMI_SIZE",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_STEP_NODELIST",
];

static HOST: LazyLock<Host> = LazyLock::new(host);
static FILE: LazyLock<OwnedFd> =
    LazyLock::new(|| memfd_create("nccl.conf", MFdFlags::empty()).expect("a descriptor"));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((parser, bytes)) = input.split_first() else { return };
    let text = String::from_utf8_lossy(bytes);
    let peak = peak_memory(|| match parser % 5 {
        0 => select(&text),
        1 => parse_address(&text),
        2 => load_variables(&text),
        3 => load_file(bytes),
        _ => unpack_id(bytes),
    });
    assert!(peak <= (1 << 16) + 512 * input.len(), "{peak} bytes");
});

fn select(value: &str) {
    let Ok(selector) = value.parse::<Selector>() else { return };
    let selection = selector.select(&HOST, &Needs::default());
    let selected = selection.selected.iter().map(|candidate| &candidate.name);
    let mut judged: Vec<_> = selected.chain(selection.skipped.iter().map(|s| &s.name)).collect();
    judged.sort();
    assert!(judged.into_iter().eq(HOST.interfaces.iter().map(|interface| &interface.name)));
    for candidate in &selection.selected {
        let holder = HOST.interface_of(candidate.address).expect("an address of this host");
        assert!(holder.index == candidate.index && holder.carrier, "{candidate:?}");
    }
    if !value.contains(['"', '\'']) && value.is_ascii() {
        for typed in [format!(" \"{value}\" "), format!("{value},")] {
            assert_eq!(typed.parse().ok().as_ref(), Some(&selector), "{typed:?}");
        }
    }
}

fn parse_address(text: &str) {
    for target in [Target::parse_listen(text), Target::parse_host(text)].into_iter().flatten() {
        assert_inert(&target);
        assert_eq!(Target::parse_listen(&target.to_string()).ok(), Some(target));
    }
}

/// The first byte of each line picks a variable, and the rest is its value.
fn load_variables(text: &str) {
    let settings = Setting::ALL.iter().flat_map(|setting| setting.names());
    let names: Vec<&str> = settings.chain(LAUNCHER_VARIABLES).copied().collect();
    let variables = text
        .split('\n')
        .filter_map(|line| Some((*pick(&names, *line.as_bytes().first()?)?, line.get(1..)?)));
    _ = load(Config::isolated(variables), text);
}

fn load_file(bytes: &[u8]) {
    let path = format!("/proc/self/fd/{}", FILE.as_raw_fd());
    let variables = |bytes: &[u8]| {
        std::fs::write(&path, bytes).expect("a file in memory");
        load(Config::isolated([("NCCL_CONF_FILE", &path)]), &String::from_utf8_lossy(bytes))
    };
    let plain = variables(bytes);
    if let Ok(text) = str::from_utf8(bytes) {
        let from_windows = format!("\u{feff}# saved elsewhere\r\n{}", text.replace('\n', "\r\n"));
        assert_eq!(variables(from_windows.as_bytes()), plain);
    }
}

/// Gives the variables that are in force, unless `config` is refused.
fn load(config: Config, typed: &str) -> Option<Vec<(String, String)>> {
    // With a key, working out where to meet resolves no name.
    let loaded = config.job_key(KEY).load().and_then(|settings| {
        settings.meeting(settings.launcher()?.map_or(2, |launch| launch.nranks))?;
        Ok(settings)
    });
    assert!(typed.contains(KEY) || !format!("{loaded:?}").contains(KEY), "the key is shown");
    let settings = loaded.inspect_err(|error| {
        assert_readable(error);
        assert_eq!(error.cause, Cause::BadSetting);
    });
    let settings = settings.ok()?;
    assert_inert(format_args!("{settings:?}"));
    Some(settings.variables().map(|given| (given.name().into(), given.value().into())).collect())
}

fn unpack_id(bytes: &[u8]) {
    let bytes = std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0));
    match Endpoint::from_bytes(&bytes) {
        Ok(mut endpoint) => {
            endpoint.addresses.iter_mut().for_each(|at| at.set_ip(at.ip().to_canonical()));
            assert_eq!(Endpoint::from_bytes(&endpoint.to_bytes()), Ok(endpoint));
        }
        Err(error) => assert!(matches!(error.cause, Cause::InvalidArgument | Cause::WrongVersion)),
    }
}

/// Its interfaces are in the order of their names.
fn host() -> Host {
    let interfaces = [
        ("docker0", Kind::Bridge, "172.17.0.1", true),
        ("eth1", Kind::Ethernet, "192.0.2.7", true),
        ("eth10", Kind::Ethernet, "2001:db8::7", true),
        ("eth2", Kind::Ethernet, "10.0.2.1", false),
        ("ib0", Kind::InfiniBand, "fe80::7", true),
        ("lo", Kind::Loopback, "127.0.0.1", true),
    ];
    let interface = |((name, kind, ip, carrier), index): ((&str, _, &str, _), u32)| Interface {
        index,
        name: name.into(),
        kind,
        up: true,
        carrier,
        addresses: vec![Address::new(ip.parse().expect("an address"), 24)],
        rdma_devices: vec![format!("mlx5_{index}")],
        ..Interface::default()
    };
    let interfaces = interfaces.into_iter().zip(1..).map(interface).collect();
    Host { interfaces, default_route: Some(2) }
}
