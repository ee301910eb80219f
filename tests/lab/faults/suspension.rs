//! Time for which a whole job is stopped counts against nobody.

use super::*;

#[test]
#[ignore = "needs root"]
fn a_job_that_is_suspended_past_its_timeout_goes_on() {
    let cluster = Cluster::new(2);
    let ranks = holding(&cluster.check(2, "--timeout 4 --hold 2"));
    // The first goes first and comes back last, so that the others are waiting for it.
    ranks[0].signal(Signal::SIGSTOP);
    sleep(seconds(0.3));
    ranks[1..].iter().for_each(|rank| rank.signal(Signal::SIGSTOP));
    sleep(seconds(5.0));
    ranks[1..].iter().for_each(|rank| rank.signal(Signal::SIGCONT));
    sleep(seconds(1.5));
    ranks[0].signal(Signal::SIGCONT);
    ranks.wait().iter().for_each(|rank| _ = rank.assert_ok());
}
