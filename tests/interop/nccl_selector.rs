//! On generated hosts and the values that NCCL documents, we select what the real NCCL selects, but
//! for the differences that docs/interfaces.md lists.

use std::collections::BTreeMap;

use fastrand::Rng;
use rankwire::Config;
use rankwire_tests::{Host, Lab, peers};

const HOSTS: u64 = 8;
const VALUES_PER_HOST: usize = 150;
/// NCCL reports at most 16 interfaces.
const MOST_NICS: usize = 12;
const NAMES: &[&str] = &[
    "eth0",
    "eth1",
    "eth10",
    "eno1",
    "ens8",
    "ens9f0",
    "enp3s0",
    "bond0",
    "bond0.7",
    "ib0",
    "ib1",
    "ibp5s0",
    "tailscale0",
    "docker0",
    "docker1",
    "virbr0",
    "cni0",
];

/// Interface names, and the address chosen on each.
type Choice = BTreeMap<String, String>;

struct Case {
    value: String,
    family: &'static str,
}

#[test]
#[ignore = "needs root and NCCL"]
fn only_the_documented_differences_show() {
    let (mut alike, mut different) = (0, 0);
    for seed in 0..HOSTS {
        let mut random = Rng::with_seed(seed);
        let host = generate_host(&mut random);
        let cases: Vec<_> = (0..VALUES_PER_HOST).map(|_| generate_case(&mut random)).collect();
        for (case, theirs) in cases.iter().zip(ask_nccl(&host, &cases)) {
            let ours = host.run(|| select(case));
            let context = || {
                let interfaces = host.sh("ip -brief address");
                format!(
                    "seed {seed}, {}\nours {ours:?}\nNCCL {theirs:?}\n{interfaces}",
                    case.words()
                )
            };
            if ours == theirs {
                alike += usize::from(!ours.is_empty());
            } else {
                assert!(is_documented(case, &ours, &theirs), "{}", context());
                different += 1;
            }
        }
    }
    assert!(alike > 300 && different > 30, "{alike} alike and {different} different");
}

fn is_documented(case: &Case, ours: &Choice, theirs: &Choice) -> bool {
    if case.value.len() == 1 {
        return ours.keys().all(|name| name.starts_with(&case.value));
    }
    let is_last_resort =
        |name: &str| ["lo", "docker", "virbr", "cni"].iter().any(|p| name.starts_with(p));
    let only_ours = ours.iter().filter(|(name, _)| !theirs.contains_key(*name));
    let only_theirs = theirs.keys().filter(|name| !ours.contains_key(*name));
    let may_add = |(name, address): (&String, &String)| {
        let is_ipv6_loopback = address == "::1";
        let is_runner_up = case.value.is_empty() && name != "lo";
        is_ipv6_loopback || is_runner_up
    };
    let may_drop = |name: &String| {
        let is_unnamed = case.value.is_empty() || case.value.starts_with('^');
        is_unnamed && is_last_resort(name) && !ours.is_empty()
    };
    let same_address = |(name, address)| theirs.get(name).is_none_or(|theirs| theirs == address);
    only_ours.into_iter().all(may_add)
        && only_theirs.into_iter().all(may_drop)
        && ours.iter().all(same_address)
}

fn generate_host(random: &mut Rng) -> Host {
    let lab = Lab::new();
    let (host, switch) = (lab.host("node"), lab.switch());
    let count = random.usize(1..=MOST_NICS);
    let mut names = random.choose_multiple(NAMES, count);
    random.shuffle(&mut names);
    for (name, i) in names.into_iter().zip(1..) {
        let all = [format!("10.{i}.0.1/24"), format!("fd00:{i}::1/64"), format!("fe80::{i}/64")];
        let mut addresses: Vec<_> =
            all.iter().map(String::as_str).filter(|_| random.bool()).collect();
        if addresses.contains(&all[1].as_str()) && !addresses.contains(&all[2].as_str()) {
            // The kernel's own link-local address would become usable in the middle of the test.
            addresses.push(&all[2]);
        }
        let nic = host.add_nic(name, &switch, &addresses);
        match random.u8(..8) {
            0 => _ = nic.unplug(),
            1 => _ = host.ip(&format!("link set {name} down")),
            _ => {}
        }
    }
    host
}

fn generate_case(random: &mut Rng) -> Case {
    let marks = random.choice(["", "=", "^", "^="]).unwrap();
    let items: Vec<_> = (0..random.usize(1..=4))
        .map(|_| {
            let name = if random.u8(..8) == 0 { "lo" } else { random.choice(NAMES).unwrap() };
            if random.bool() { name } else { &name[..random.usize(1..=name.len())] }
        })
        .collect();
    let value =
        if random.u8(..20) == 0 { String::new() } else { format!("{marks}{}", items.join(",")) };
    Case { value, family: random.choice(["", "", "AF_INET", "AF_INET6"]).unwrap() }
}

fn select(case: &Case) -> Choice {
    let (_, selection) = Config::isolated(case.variables()).load().unwrap().select(None).unwrap();
    selection.selected.into_iter().map(|c| (c.name, c.address.to_string())).collect()
}

fn ask_nccl(host: &Host, cases: &[Case]) -> Vec<Choice> {
    let lines: String = cases.iter().map(|case| case.words() + "\n").collect();
    let outcome = peers::nccl("survey").on(host).stdin(lines).run();
    let parse = |line: &str| {
        let (name, address) = line.split_once(' ').unwrap();
        (name.to_owned(), address.split('%').next().unwrap().to_owned())
    };
    let answers = outcome.assert_ok().stdout.split_terminator("--\n");
    let answers: Vec<_> = answers.map(|answer| answer.lines().map(parse).collect()).collect();
    assert_eq!(answers.len(), cases.len());
    answers
}

impl Case {
    fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let all =
            [("NCCL_SOCKET_IFNAME", self.value.as_str()), ("NCCL_SOCKET_FAMILY", self.family)];
        all.into_iter().filter(|(_, value)| !value.is_empty())
    }

    fn words(&self) -> String {
        self.variables().map(|(name, value)| format!("{name}={value} ")).collect()
    }
}
