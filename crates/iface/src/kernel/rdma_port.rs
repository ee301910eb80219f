//! Whether NCCL, left to itself, would send its data over RDMA.

use std::fs;
use std::path::Path;

/// The first RDMA port that NCCL could use, such as `mlx5_0:1`. `variable` gives NCCL's variables,
/// and nothing for one that is unset.
///
/// NCCL also needs libibverbs and the device's file, which are not looked for.
pub fn nccl_rdma_port(variable: impl Fn(&str) -> String) -> Option<String> {
    if is_set(&variable("NCCL_IB_DISABLE")) {
        return None;
    }
    active_port(Path::new("/sys/class/infiniband"), &variable("NCCL_IB_HCA"))
}

/// NCCL reads the digits that a value starts with, so `true` is 0 to it.
fn is_set(value: &str) -> bool {
    let mut digits = value.trim_start().chars().take_while(char::is_ascii_digit);
    digits.any(|digit| digit != '0')
}

fn active_port(class: &Path, filter: &str) -> Option<String> {
    names_in(class).into_iter().find_map(|device| {
        let ports = class.join(&device).join("ports");
        let is_active = |port: &str| {
            let state = fs::read_to_string(ports.join(port).join("state"));
            state.is_ok_and(|state| state.trim_end().ends_with(": ACTIVE"))
        };
        let mut usable = names_in(&ports).into_iter();
        let port = usable.find(|port| is_active(port) && is_allowed(&device, port, filter))?;
        Some(format!("{device}:{port}"))
    })
}

/// `filter` has the syntax of `NCCL_IB_HCA`: `[^][=]NAME[:PORT],...`.
fn is_allowed(device: &str, port: &str, filter: &str) -> bool {
    let (excludes, filter) = filter.strip_prefix('^').map_or((false, filter), |rest| (true, rest));
    let (exact, filter) = filter.strip_prefix('=').map_or((false, filter), |rest| (true, rest));
    let matches = |item: &str| {
        let mut fields = item.split(':');
        let name = fields.next().unwrap_or_default();
        let is_port = fields.next().is_none_or(|wanted| wanted.is_empty() || wanted == port);
        is_port && if exact { device == name } else { device.starts_with(name) }
    };
    let mut items = filter.split(',').filter(|item| !item.is_empty()).peekable();
    (items.peek().is_none() || items.any(matches)) != excludes
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|it| it.file_name().into_string().ok()).collect();
    names.sort();
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_active_port_that_the_filter_allows_counts() {
        let class = tempfile::tempdir().unwrap();
        let ports =
            [("mlx5_0", 1, "1: DOWN"), ("mlx5_1", 2, "4: ACTIVE"), ("mlx5_10", 1, "4: ACTIVE")];
        for (device, port, state) in ports {
            let folder = class.path().join(format!("{device}/ports/{port}"));
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("state"), format!("{state}\n")).unwrap();
        }
        for (filter, expected) in [
            ("", Some("mlx5_1:2")),
            ("mlx5", Some("mlx5_1:2")),
            ("mlx5_0", None),
            ("mlx5_1:1", Some("mlx5_10:1")),
            ("=mlx5_1:1", None),
            ("^mlx5_1", None),
            ("^=mlx5_1", Some("mlx5_10:1")),
        ] {
            assert_eq!(active_port(class.path(), filter).as_deref(), expected, "{filter}");
        }
    }

    #[test]
    fn the_switch_is_read_as_nccl_reads_it() {
        assert!(["1", " 1", "2", "1 # why"].into_iter().all(is_set));
        assert!(!["", "0", "00", "true", "\"1\""].into_iter().any(is_set));
    }
}
