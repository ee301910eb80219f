//! Every fixed time in the protocol, and the order that must hold between them.
//!
//! The user's own two, the timeout of a call and that of a silent link, are in `Setup`.

use std::time::Duration;

const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

// The election of a host's leader.

/// How soon a rank tries the host's name again.
pub const ELECTION_RETRY: Duration = ms(2);
/// A leader refuses dials between its bind and its listen, and drops them as it closes the name. A
/// holder that does so for this long is no rank. Giving up too soon would count one host as two.
pub const REFUSING_HOLDER: Duration = ms(2000);
/// The most that counts of the time between two refusals, since either side may have been stopped.
pub const REFUSAL_GAP: Duration = ms(100);
/// How long a join with no root waits for a holder whose queue is full, so that the kernel does not
/// tell whose it is.
pub const FULL_HOLDER: Duration = ms(5000);

// Dials.

/// How long a dial gives way to one in the other direction. The proof that it waits for is one hop
/// away, unless the caller is starved or stopped.
pub const GIVE_WAY: Duration = ms(1000);
/// How often a dial that has not connected is inspected.
pub const DIAL_CHECK: Duration = ms(1000);
/// How often that is while a verdict on its peer may be near.
pub const QUICK_DIAL_CHECK: Duration = ms(50);
/// A burst of resets that is this short makes no rank look for another way.
pub const RESET_BURST: Duration = ms(400);
/// How long each other way gets before the next is tried: a new port, and then a dial back.
pub const DETOUR: Duration = ms(300);
/// A dial whose channel is relayed ends at this age.
pub const DIAL_BEHIND_RELAY: Duration = ms(5000);
/// How long its host is then left undialled.
pub const GIVEN_UP: Duration = ms(60_000);
/// A peer that has taken the connection and says nothing is taken for slow this long, or for a
/// third of the timeout.
pub const SLOW_PEER: Duration = ms(5000);
/// How long callers get to try a port that a rank has moved to, before it opens another.
pub const PORT_MOVE: Duration = ms(3000);
/// How long a join may lack descriptors, which the application may be about to free.
pub const STARVED: Duration = ms(1000);

// When a link has ended with no goodbye: how long until its peer counts as dead.

/// The peer's kernel closed the link and refuses a new one, as it does when a process exits.
pub const CLOSED_AND_REFUSED: Duration = ms(20);
/// The same, on a link outside the tree. The peer may have failed and exited with the cause stuck
/// behind a large message, and the tree gets this long to bring that cause.
pub const AWAIT_CAUSE: Duration = ms(200);
/// How long the tree gets if it is held up, and the peer may never have seen the link.
pub const AWAIT_TREE: Duration = ms(5000);
/// The link was reset and new ones are refused, which something on the path can do too.
pub const RESET_AND_REFUSED: Duration = ms(650);
/// The link was closed, we cannot dial the peer, and it has not dialled us.
pub const AWAIT_REDIAL: Duration = ms(800);
/// The same after a reset during the join. The peer learns of a reset only when it next sends.
pub const AWAIT_LATE_REDIAL: Duration = ms(2500);

// Links that a wait depends on.

/// How long a wait lasts before its links are checked, and how often they are from then on.
pub const LINK_CHECK: Duration = ms(1000);
/// However many waits depend on a link, it is checked this seldom.
pub const LEAST_CHECK_GAP: Duration = ms(900);
/// A run of checks has ended when none has come for this long.
pub const LONGEST_CHECK_GAP: Duration = ms(3000);
/// A link that was silent for this long is a finding when it comes back.
pub const NOTABLE_SILENCE: Duration = ms(3000);
/// A new connection that is through in this time shows that small packets pass.
pub const PROMPT_CONNECT: Duration = ms(200);
/// How long relayed bytes may go unacknowledged before the route is probed.
pub const RELAY_PROBE: Duration = ms(500);
/// How often each end of a relaying root's link writes to it, so that both soon learn of a reset.
pub const KEEPALIVE: Duration = ms(250);

// Long waits.

/// A wait this long makes sure that it will hear if its peers have left.
pub const FIRST_CHECK: Duration = ms(250);
/// A caller that has not looked at a request for this long has stopped polling it.
pub const POLL_GAP: Duration = ms(3000);
/// When a wait is first warned of.
pub const FIRST_WARNING: Duration = ms(10_000);
/// However many calls are long, a rank warns this seldom.
pub const WARNING_GAP: Duration = ms(5000);
/// A peer that runs acknowledges a question, or a request for the join's verdict, within this time.
pub const ACKNOWLEDGE: Duration = ms(1000);
/// The answer may need a chain of others, one of which ends in silence.
pub const ANSWER: Duration = ms(3000);
/// An answer is reused for this long.
pub const FRESH_ANSWER: Duration = ms(200);
/// How long the top waits for the leaders to answer a roll call.
pub const ROLL_CALL: Duration = ms(1800);
/// Each level waits this much less, so that its answer is in time for the level above.
pub const ROLL_CALL_STEP: Duration = ms(150);
/// When the root is in a rank's process, that rank's neighbours can say more about its death.
pub const FIRST_HAND: Duration = ms(200);

// Closing.

/// How long the close of a failed group waits. It is longer than a delayed acknowledgement, and the
/// peers that take longer may be stopped for good.
pub const CLOSE_AFTER_FAILURE: Duration = ms(250);
/// No event tells of a kernel's acknowledgement, so it is asked: at first this soon.
pub const FIRST_DELIVERY_CHECK: Duration = ms(10);
/// The longest gap between two such checks.
pub const LAST_DELIVERY_CHECK: Duration = ms(1000);
/// How long to wait for peers to answer a goodbye.
pub const DRAIN: Duration = ms(1000);
/// How long each step of leaving may take after a failure, when the peers may be dead or stopped.
pub const HURRY: Duration = ms(30);
/// How long a rank that is going waits for callers that are mid-handshake, to tell them why.
pub const PENDING_CALLERS: Duration = ms(50);

// The root.

/// How long a rank's root repeats an early verdict, for ranks that start a little later.
pub const LATECOMERS: Duration = ms(500);
/// How long the root of a unique id waits for its first rank. An id may wait in a queue.
pub const UNUSED_ROOT: Duration = ms(3_600_000);

const _: () = {
    const fn is_before(sooner: Duration, later: Duration) -> bool {
        sooner.as_millis() < later.as_millis()
    }
    // A burst of resets kills nobody, and a killed rank is still named within a second.
    assert!(is_before(RESET_BURST, RESET_AND_REFUSED));
    assert!(is_before(RESET_AND_REFUSED, AWAIT_REDIAL) && is_before(AWAIT_REDIAL, ms(1000)));
    // A break in the tree explains the ends of other links, so its verdict comes first.
    assert!(is_before(CLOSED_AND_REFUSED, AWAIT_CAUSE));
    // A joining rank sends on each link at each check, and so finds a reset in time to dial again.
    assert!(is_before(LINK_CHECK.saturating_mul(2), AWAIT_LATE_REDIAL));
    assert!(is_before(LEAST_CHECK_GAP, LINK_CHECK) && is_before(LINK_CHECK, LONGEST_CHECK_GAP));
    // A rank at its deadline waits for the verdict for longer than the roll call takes.
    assert!(is_before(ROLL_CALL, ANSWER));
    // A goodbye that a burst of resets has held up still gets through.
    assert!(is_before(RESET_AND_REFUSED, DRAIN));
};
