//! `rankwire status`.

use serde_json::{Value, json};

use super::*;

fn jobs(host: &Host) -> Value {
    host.rankwire("status").run().assert_ok().json()["jobs"].take()
}

fn text(host: &Host) -> String {
    let text = host.program(built::command()).arg("status").run().assert_ok().stdout.clone();
    println!("{text}");
    text
}

#[test]
#[ignore = "needs root"]
fn it_shows_who_waits_for_whom_and_who_is_stopped() {
    let cluster = Cluster::new(2);
    let host = &cluster.hosts[1];
    assert_eq!(jobs(host), json!([]));
    let job = cluster.check(3, "--hold 30");
    let ranks: Vec<_> = (0..6).map(|rank| start_linked(&job, rank)).collect();
    wait_until("all ranks show", || !jobs(host)[0]["ranks"][2].is_null());
    ranks.iter().for_each(|rank| drop(rank.wait_for_line("holding")));
    ranks[5].signal(Signal::SIGSTOP);
    sleep(seconds(0.3));

    let job = &jobs(host)[0];
    let [leader, waiter, stopped] = [0, 1, 2].map(|index| &job["ranks"][index]);
    assert_eq!((&job["nranks"], &leader["pid"]), (&json!(6), &json!(ranks[3].pid())));
    assert!(leader["waits"][0]["call"].as_str().unwrap().contains("barrier"), "{job}");
    assert_eq!(
        (&leader["waits"][0]["for"], &waiter["waits"][0]["for"]),
        (&json!("5"), &json!("3"))
    );
    assert_eq!((&stopped["rank"], &stopped["state"]), (&json!(5), &json!("stopped")));
    assert!(text(host).contains("stopped"));
}

#[test]
#[ignore = "needs root"]
fn it_shows_what_holds_up_a_join_and_only_to_the_jobs_user() {
    let cluster = Cluster::new(2);
    let job = cluster.check(2, "");
    cluster.hosts[1].filter("output", &format!("tcp dport {ROOT_PORT} reject"));
    let _ranks = [start_linked(&job, 0), job.ranks[2].spawn()];
    wait_until("the dial is diagnosed", || text(&cluster.hosts[1]).contains("[rejected]"));
    assert!(text(&cluster.hosts[0]).contains("ranks 1-3"));

    // A copy, because another user may be unable to reach the build.
    let host = &cluster.hosts[0];
    host.sh(&format!("install -m 755 {} /run/rankwire", built::command().display()));
    let other = host.program("/run/rankwire").words("status --json").under("setpriv --reuid=65534");
    assert_eq!(other.run().assert_ok().json()["jobs"], json!([]));
}

#[test]
#[ignore = "needs root"]
fn it_shows_a_failure_with_the_peers_text_escaped() {
    let cluster = Cluster::new(2);
    let ranks = cluster.join(1, &cluster.config(20.0));
    assert!(text(&cluster.hosts[0]).contains("between calls"));
    ranks[1].run(|group| group.abort("\x1b[2Jgone\nerror: forged"));
    ranks[0].failure();
    let shown = text(&cluster.hosts[0]);
    assert!(shown.contains("2Jgone") && !shown.contains('\x1b') && !shown.contains("\nerror"));
    drop(ranks);
    assert_eq!(jobs(&cluster.hosts[0]), json!([]));
}
