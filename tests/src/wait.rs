use std::thread;
use std::time::{Duration, Instant};

/// How long the kit waits for anything before it calls it a hang. Generous, as tests share cores.
pub const TIME_LIMIT: Duration = Duration::from_secs(60);

/// Sleeps until `holds`, and panics with `what` after [`TIME_LIMIT`].
#[track_caller]
pub fn wait_until(what: &str, holds: impl FnMut() -> bool) {
    assert!(holds_in_time(holds), "waited {TIME_LIMIT:?} until {what}");
}

pub(crate) fn holds_in_time(mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + TIME_LIMIT;
    let mut pause = Duration::from_millis(1);
    while !holds() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(20));
    }
    true
}
