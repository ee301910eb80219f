//! Who has reached whom, host by host.

use std::collections::BTreeSet;

use rankwire::survey::preflight::{Dial, Outcome, Preflight};

/// A matrix of more hosts than this is wider than a terminal.
const MOST_HOSTS: usize = 32;

/// A matrix for each rail on which a probe has failed, or else one for all rails.
pub(super) fn lines(preflight: &Preflight) -> Vec<String> {
    let (hosts, rails) = (&preflight.hosts, &preflight.rails);
    if !(2..=MOST_HOSTS).contains(&hosts.len()) || rails.is_empty() {
        return Vec::new();
    }
    let failing = rails.iter().filter(|rail| rail.dials.iter().any(Dial::has_failed));
    let lines: Vec<_> =
        failing.flat_map(|rail| matrix(&rail.name, hosts, rail.dials.iter())).collect();
    match lines.is_empty() {
        true => matrix("every rail", hosts, rails.iter().flat_map(|rail| &rail.dials)),
        false => lines,
    }
}

fn matrix<'a>(rail: &str, hosts: &[String], dials: impl Iterator<Item = &'a Dial>) -> Vec<String> {
    let mut cells = vec![vec![None; hosts.len()]; hosts.len()];
    for dial in dials {
        let cell = &mut cells[dial.from][dial.to.host];
        if matches!(cell, None | Some(Outcome::Reached)) {
            *cell = Some(dial.outcome);
        }
    }
    let seen: BTreeSet<_> =
        cells.iter().flatten().flatten().map(|&outcome| sign(outcome)).collect();
    let legend: Vec<_> = seen.iter().map(|(sign, meaning)| format!("{sign} {meaning}")).collect();
    let mut lines = vec![format!("on {rail}, from each row to each column: {}", legend.join(", "))];

    let width = hosts.iter().map(|name| name.chars().count()).max().unwrap_or(0);
    let mut row = |label: String, cells: &mut dyn Iterator<Item = char>| {
        let cells: String = cells.flat_map(|cell| [' ', cell]).collect();
        lines.push(format!("{label:0$} {cells}", width + 3).trim_end().to_owned());
    };
    let digit = |number: usize| char::from(b'0' + (number % 10) as u8);
    if hosts.len() > 10 {
        row(String::new(), &mut (0..hosts.len()).map(|n| if n < 10 { ' ' } else { digit(n / 10) }));
    }
    row(String::new(), &mut (0..hosts.len()).map(digit));
    for (number, (name, cells)) in hosts.iter().zip(cells).enumerate() {
        let mut signs = cells.into_iter().map(|cell| cell.map_or(' ', |outcome| sign(outcome).0));
        row(format!("{number:2} {name}"), &mut signs);
    }
    lines.push(String::new());
    lines
}

fn sign(outcome: Outcome) -> (char, &'static str) {
    let sign = match outcome {
        Outcome::Reached => return ('.', "connects"),
        Outcome::Silent | Outcome::Outrun => 'X',
        Outcome::Refused => 'R',
        Outcome::Rejected => 'J',
        Outcome::Absent => 'A',
        Outcome::NoRoute => 'N',
        Outcome::Stranger => 'S',
        Outcome::Stalled => 'M',
    };
    (sign, outcome.cause().name())
}
