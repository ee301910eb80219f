//! What choosing an interface costs, from an ordinary host to a Kubernetes node with many pods.

use std::fmt::Write;
use std::hint::black_box;

use rankwire::Config;
use rankwire_benches::{Cell, Report, Table, ratio, time_in_turn};
use rankwire_tests::Lab;

const PODS: [u64; 5] = [0, 125, 250, 500, 1000];

fn main() {
    let lab = Lab::new();
    let (host, pods) = (lab.cluster(1).remove(0), lab.host("pods"));
    host.add_bridge("docker0", &["172.17.0.1/16"]);
    host.add_nic("ib0", &lab.switch(), &["10.1.0.1/16"]);

    let headers = ["veths", "getifaddrs", "root known", "automatic", "named", "a veth", "growth"];
    let mut table = Table::new("Loading the settings and choosing addresses", headers);
    let (mut made, mut bare, mut first_step) = (0, None, None);
    for veths in PODS {
        let mut commands = String::new();
        let far_end = pods.network_namespace();
        for i in made..veths {
            let _ = writeln!(
                commands,
                "link add cali{i} up type veth peer pod{i} netns {}",
                far_end.display()
            );
            let _ = writeln!(commands, "address add fe80::1/64 dev cali{i} nodad");
        }
        host.ip(&commands);
        pods.ip(&(made..veths).map(|i| format!("link set pod{i} up\n")).collect::<String>());
        made = veths;

        let root = [([10, 0, 0, 9], 29500).into()];
        let choose = |value, root| {
            let settings = Config::new().interfaces(value).load().expect("the value is valid");
            black_box(settings.addresses(root).expect("the host has such an interface"));
        };
        let [libc, known, automatic, named] = host.run(|| {
            time_in_turn([
                &mut || _ = black_box(nix::ifaddrs::getifaddrs()),
                &mut || choose("", &root),
                &mut || choose("", &[]),
                &mut || choose("eth", &root),
            ])
        });
        let bare = *bare.get_or_insert(automatic);
        let each = automatic.saturating_sub(bare).checked_div(veths as u32);
        let growth = each.map(|each| Cell::Ratio(ratio(each, *first_step.get_or_insert(each))));
        let times = [libc, known, automatic, named].map(Cell::from);
        let scaling = [each.map(Cell::from), growth].map(|cell| cell.unwrap_or(Cell::Empty));
        table.row([Cell::Count(veths)].into_iter().chain(times).chain(scaling));
    }
    Report::new("selection").add(table);
}
