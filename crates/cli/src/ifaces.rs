//! `rankwire ifaces`: what the selector picks, and why it passes over the rest.

use std::net::IpAddr;

use rankwire::config::Setting;
use rankwire::iface::{Selection, is_link_local, route};
use rankwire::{Cause, Config, Error, Result};
use serde_json::{Value, json};

use crate::output::Output;

/// More interfaces than this that are skipped for one reason share a row.
const SEPARATE_ROWS: usize = 6;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Choose as for a job whose root is at this address or name
    #[arg(long, value_name = "ADDR")]
    peer: Option<String>,
}

pub(crate) fn run(args: &Args, output: &mut Output) -> Result<()> {
    let config = match &args.peer {
        Some(peer) => Config::new().with_flag(Setting::Root, "--peer", peer),
        None => Config::new(),
    };
    let settings = config.load()?;
    let peer = match settings.root_ip() {
        // A root from the environment may simply not be up yet.
        Err(unresolved) if args.peer.is_none() => {
            output.finding(unresolved);
            None
        }
        resolved => resolved?,
    };
    let (host, selection) = settings.select(peer)?;

    let given = [Setting::Interfaces, Setting::Family, Setting::Root].map(|s| settings.given(s));
    if given[0].is_none() {
        output.line("no interface is named, so the choice is automatic");
    }
    given.iter().flatten().for_each(|given| output.line(given.to_string()));
    output.field("settings", given.iter().flatten().map(|g| g.to_string()).collect::<Value>());
    if let Some(peer) = peer.filter(|&peer| peer.is_ipv4() || !is_link_local(peer)) {
        show_route(peer, &selection, given[0].is_some(), output);
    }
    show(&selection, output);
    if selection.selected.is_empty() {
        return Err(settings.no_interface(&host, &selection));
    }
    Ok(())
}

fn show_route(peer: IpAddr, selection: &Selection, is_set: bool, output: &mut Output) {
    let route = match route(peer) {
        Ok(route) => route,
        Err(why) => {
            let summary = format!("this host has no route to {peer}: {why}");
            return output.finding(Error::new(Cause::NoRoute, summary));
        }
    };
    output.line(format!("route: {route}"));
    output.field("route", route.to_string());
    if let Some(best) = selection.selected.first()
        && is_set
        && !route.local
        && best.index != route.interface
    {
        let summary = format!("the route to {peer} does not use {}", best.name);
        output.finding(Error::new(Cause::RouteMismatch, summary).with_note(route.to_string()));
    }
}

fn show(selection: &Selection, output: &mut Output) {
    let selected = selection.selected.iter();
    let selected = selected.map(|c| json!({ "name": c.name, "address": c.address.to_string() }));
    output.field("selected", selected.collect::<Value>());
    let skipped = selection.skipped.iter();
    let skipped = skipped.map(|s| json!({ "name": s.name, "reason": s.reason.to_string() }));
    output.field("skipped", skipped.collect::<Value>());

    let mut rows = Vec::new();
    for (candidate, place) in selection.selected.iter().zip(1..) {
        let addresses = match candidate.alternate {
            Some(alternate) => format!("{}, {alternate}", candidate.address),
            None => candidate.address.to_string(),
        };
        rows.push([place.to_string(), candidate.name.clone(), addresses]);
    }
    let mut skipped: Vec<_> = selection.skipped.iter().collect();
    skipped.sort_by_cached_key(|s| (!s.reason.is_fault(), s.reason.to_string()));
    for alike in skipped.chunk_by(|a, b| a.reason == b.reason) {
        let row = |names| ["-".to_owned(), names, alike[0].reason.to_string()];
        let separate = if alike.len() > SEPARATE_ROWS { SEPARATE_ROWS - 1 } else { alike.len() };
        rows.extend(alike[..separate].iter().map(|s| row(s.name.clone())));
        rows.extend(
            (separate < alike.len()).then(|| row(format!("{} more", alike.len() - separate))),
        );
    }
    output.table(["choice", "interface", "address, or why not"], rows);
}
