//! Finds the interfaces behind RDMA devices, for people who name `mlx5_0` where `ib0` is wanted.

use std::fs;
use std::path::Path;

use crate::Host;

impl Host {
    /// Fills in each interface's `rdma_devices` from sysfs. A host with no RDMA has none.
    pub fn read_rdma_devices(&mut self) {
        let class = Path::new("/sys/class/infiniband");
        for device in entries(class) {
            for name in interfaces_behind(&class.join(&device)) {
                let mut at = self.interfaces.iter().position(|interface| interface.name == name);
                // A bonded port's addresses are on the bond.
                while let Some(interface) = at.map(|at| &mut self.interfaces[at]) {
                    if interface.rdma_devices.contains(&device) {
                        break;
                    }
                    interface.rdma_devices.push(device.clone());
                    at = interface.master.and_then(|master| self.position(master));
                }
            }
        }
    }
}

fn interfaces_behind(device: &Path) -> impl Iterator<Item = String> {
    // Software and bonded RoCE devices name their interface only in the GID table.
    let ports = device.join("ports");
    let by_gid = entries(&ports).filter_map(move |port| {
        fs::read_to_string(ports.join(port).join("gid_attrs/ndevs/0")).ok()
    });
    entries(&device.join("device/net")).chain(by_gid.map(|name| name.trim_end().to_owned()))
}

fn entries(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}
