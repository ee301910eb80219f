//! The settings that every rank of an NCCL job must share.

use rankwire_proto::Result;

use crate::Config;

/// Each rank reads these by itself, and NCCL never reconciles them: the two ends of a connection
/// then use different transports, algorithms or buffers. With each, the value that it has when unset.
///
/// `NCCL_NET` and `NCCL_NET_PLUGIN` are left out, as different values can select the same transport.
const MUST_AGREE: &[(&str, &str)] = &[
    ("NCCL_ALGO", ""),
    ("NCCL_BUFFSIZE", "4194304"),
    ("NCCL_IB_DISABLE", "0"),
    ("NCCL_IB_QPS_PER_CONNECTION", "1"),
    ("NCCL_OOB_NET_ENABLE", "0"),
    ("NCCL_PROTO", ""),
];

/// Makes a join with `config` fail with `settings-mismatch` if ranks differ in a setting that would
/// break NCCL. Values that NCCL reads alike count as the same.
pub fn must_agree(mut config: Config) -> Result<Config> {
    for given in config.load()?.variables() {
        if let Some(&(name, default)) = MUST_AGREE.iter().find(|(name, _)| *name == given.name()) {
            let value = normalise(given.value(), default);
            if value != default {
                config = config.must_agree(name, value);
            }
        }
    }
    Ok(config)
}

/// Whether [`must_agree`] compares the variable `name`.
pub fn is_agreed(name: &str) -> bool {
    MUST_AGREE.iter().any(|(agreed, _)| *agreed == name)
}

fn normalise(value: &str, default: &str) -> String {
    let value = value.to_ascii_lowercase();
    if default.is_empty() {
        // The order of a plain list means nothing. One with "^" or a function's name is left alone.
        let mut names: Vec<_> = value.split(',').collect();
        if !value.contains(['^', ':', ';']) {
            names.sort_unstable();
        }
        return names.join(",");
    }
    // NCCL reads the digits at the front, and takes the default if there are none.
    let (digits, radix) = value.strip_prefix("0x").map_or((&*value, 10), |hex| (hex, 16));
    let end = digits.find(|c: char| !c.is_digit(radix)).unwrap_or(digits.len());
    match u64::from_str_radix(&digits[..end], radix) {
        Ok(1..) if default == "0" => "1".into(),
        Ok(number) => number.to_string(),
        Err(_) => default.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agreed(name: &str, value: &str) -> Vec<(String, String)> {
        must_agree(Config::isolated([(name, value)])).unwrap().load().unwrap().agreed().to_vec()
    }

    #[test]
    fn values_that_nccl_reads_alike_agree() {
        for (name, one, same, other) in [
            ("NCCL_IB_DISABLE", "", "0", "1"),
            ("NCCL_IB_DISABLE", "", "true", "1"),
            ("NCCL_IB_DISABLE", "1", "0x2", "0"),
            ("NCCL_BUFFSIZE", "", "0x400000", "8388608"),
            ("NCCL_PROTO", "LL,Simple", "simple,ll", "^LL,Simple"),
        ] {
            assert_eq!(agreed(name, one), agreed(name, same), "{name}={same}");
            assert_ne!(agreed(name, one), agreed(name, other), "{name}={other}");
        }
        assert_eq!(agreed("NCCL_NET_PLUGIN", "/home/a/plugin.so"), []);
    }
}
