//! Threads of the host that share a join.

use rankwire::Group;
use rankwire_tests::{JOB_KEY, Lab};

use super::*;

#[test]
#[ignore = "needs root"]
fn a_connect_that_is_parked_ends_with_its_groups_failure() {
    let hosts = Lab::new().cluster(2);
    let config = Config::isolated::<&str, &str>([]).root("10.0.0.1:29500").job_key(JOB_KEY);
    let joins = [0, 1].map(|rank| {
        let config = config.clone();
        hosts[rank as usize].spawn(move || {
            let world = Group::join(&config, rank, 2).unwrap();
            let part = world.split(0, 0).unwrap().unwrap();
            (world, part)
        })
    });
    let [(world, part), (far_world, far_part)] = joins.map(|join| join.join().unwrap());
    hosts[1].filter("input", "tcp flags syn drop");

    // The receive drives the sockets, so the connect parks, and no request of its group is in flight.
    let driver = hosts[0].spawn(move || world.recv(1, 0, &mut []).map(drop));
    thread::sleep(Duration::from_millis(200));
    let connect = hosts[0].spawn(move || part.connect(1, TYPE));
    thread::sleep(Duration::from_millis(200));
    far_part.abort("enough");
    rankwire_tests::wait_until("the connect ends", || connect.is_finished());
    assert_fails(connect.join().unwrap(), Cause::Aborted, "enough");
    far_world.send(0, 0, &[]).unwrap();
    driver.join().unwrap().unwrap();
}
