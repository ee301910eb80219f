//! Reads one value of each type. An error is the reason, which the caller puts after the value.

use std::ops::RangeInclusive;
use std::time::Duration;

use rankwire_iface::{Family, Target};

type Parsed<T> = Result<T, String>;

/// About 30 years. A longer wait is for ever, and adding this to a clock cannot overflow.
const LONGEST_WAIT: f64 = 1e9;

/// An integer as NCCL reads it: decimal, or hexadecimal with 0x.
pub fn integer<T: TryFrom<u64>>(text: &str) -> Parsed<T> {
    let number = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16),
        None if text.starts_with('0') && text.parse().is_ok_and(|n: u64| n > 7) => {
            return Err("NCCL reads a leading 0 as octal: leave it out".into());
        }
        None => text.parse(),
    };
    let number = number.map_err(|_| "it is not a whole number from 0 up, in decimal or 0x hex")?;
    T::try_from(number).map_err(|_| "it is too large".into())
}

/// `None` leaves the size to the kernel.
pub(super) fn buffer_size(text: &str) -> Parsed<Option<usize>> {
    match text {
        "-1" | "0" => Ok(None),
        _ => integer::<i32>(text).map(|bytes| Some(bytes as usize)),
    }
}

pub(super) fn timeout(text: &str) -> Parsed<Option<Duration>> {
    let text = text.to_ascii_lowercase();
    if matches!(text.as_str(), "none" | "never" | "inf" | "infinite" | "infinity") {
        return Ok(None);
    }
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = match &text[number.len()..] {
        "ms" => 0.001,
        "" | "s" | "sec" | "secs" | "seconds" => 1.0,
        "m" | "min" | "minutes" => 60.0,
        "h" | "hours" => 3600.0,
        _ => f64::NAN,
    };
    match number.trim_end().parse::<f64>().map(|number| number * unit) {
        Ok(seconds) if seconds > LONGEST_WAIT => Ok(None),
        Ok(seconds) if seconds > 0.0 => Ok(Some(Duration::from_secs_f64(seconds))),
        _ => Err("it must be a number of seconds above 0, or \"none\" for no limit".into()),
    }
}

/// A timeout as its variable would hold it.
pub fn show_timeout(timeout: Option<Duration>) -> String {
    timeout.map_or_else(|| "none".into(), |timeout| timeout.as_secs_f64().to_string())
}

pub(super) fn switch(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("it must be 1 or 0".into()),
    }
}

pub(super) fn family(text: &str) -> Parsed<Family> {
    match text.to_ascii_uppercase().trim_start_matches("AF_") {
        "INET" | "INET4" | "IPV4" => Ok(Family::V4),
        "INET6" | "IPV6" => Ok(Family::V6),
        _ => Err("it must be AF_INET or AF_INET6".into()),
    }
}

/// `LOW-HIGH`, also as iptables and sysctl write a range, or one port.
pub(super) fn port_range(text: &str) -> Parsed<RangeInclusive<u16>> {
    let parts = text.split_once(['-', '–', ':']).or_else(|| text.split_once(char::is_whitespace));
    let (low, high) = parts.unwrap_or((text, text));
    match (low.trim().parse(), high.trim().parse()) {
        (Ok(low), Ok(high)) if 0 < low && low <= high => Ok(low..=high),
        _ => Err("it must be LOW-HIGH, with 1 <= LOW <= HIGH <= 65535".into()),
    }
}

/// One address or name, or several with commas.
pub fn advertised(text: &str) -> Parsed<Vec<Target>> {
    let parse = |item| {
        let target = Target::parse_host(item).map_err(|error| error.to_string())?;
        if target.port.is_some() {
            return Err("it takes no port: forward RANKWIRE_PORT_RANGE to the same ports".into());
        }
        if target.ip().is_some_and(|ip| ip.is_loopback() || ip.is_unspecified()) {
            return Err("no other host can dial that address".into());
        }
        Ok(target)
    };
    text.split_terminator(',').map(parse).collect()
}
