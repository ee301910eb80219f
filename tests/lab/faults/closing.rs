//! A close that succeeds has delivered what its group sent, on the real kernel.

use super::*;

#[test]
#[ignore = "needs root"]
fn a_close_outlasts_an_outage_though_a_failed_group_is_closed_last() {
    let cluster = Cluster::new(2);
    let ranks = cluster.join(1, &cluster.config(30.0));
    let parts = on_all(&ranks, |world| {
        world.abort("it starts afresh");
        world.shrink(&[]).unwrap()
    });
    let nic = cluster.hosts[1].nic("eth0");
    nic.cut();
    scope(|scope| {
        let sender = scope.spawn(|| {
            ranks[0].run(|world| {
                (0..20).for_each(|number| parts[0].send(1, 0, &[number; 2000]).unwrap());
                parts[0].close().unwrap();
                world.close().unwrap();
            })
        });
        sleep(seconds(1.5));
        assert!(!sender.is_finished(), "the messages are still on their way");
        nic.restore();
    });
    for number in 0..20 {
        assert_eq!(ranks[1].run(|_| parts[1].recv_vec(0, 0)).unwrap().1, [number; 2000]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_close_that_cannot_deliver_says_so() {
    let cluster = Cluster::new(2);
    let ranks = cluster.join(1, &cluster.config(30.0).link_timeout(Some(seconds(2.0))));
    let parts = on_all(&ranks, |world| world.split(0, 0).unwrap().unwrap());
    cluster.hosts[1].nic("eth0").cut();
    let closed = ranks[0].run(|_| parts[0].send(1, 0, b"lost").and_then(|()| parts[0].close()));
    assert_error(&closed.unwrap_err(), Cause::LinkLost, "1", &["not taken the last bytes"]);
    ranks[1].run(|_| parts[1].abort("it is cut off"));
    ranks[1].run(|world| world.abort("it is cut off"));
}

#[test]
#[ignore = "needs root"]
fn a_receive_from_anyone_names_a_lost_link() {
    let cluster = Cluster::new(3);
    let ranks = cluster.join(1, &cluster.config(30.0).link_timeout(Some(seconds(2.0))));
    cluster.hosts[2].nic("eth0").cut();
    // Rank 1 has no link to rank 2, and rank 0 is in no call.
    assert_error(
        &ranks[1].run(|world| world.recv_vec(None, 0)).unwrap_err(),
        Cause::LinkLost,
        "2",
        &[],
    );
}
