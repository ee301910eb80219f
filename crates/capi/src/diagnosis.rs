//! Causes and evidence as data.

use std::ffi::{CString, c_char, c_int, c_void};

use rankwire::error::{Party, Phase};
use rankwire::{Error, Result, printable};

use crate::argument::{inline_text, required};

/// One end of a connection or of a failure. What is not known is -1 or "".
#[repr(C)]
pub struct rankwire_party {
    /// Its rank in the group that it joined.
    pub rank: c_int,
    /// Its process id.
    pub pid: c_int,
    /// Its host's name, which is only a label.
    pub host: [c_char; 80],
    /// Such as "192.0.2.7:30080" or `"[2001:db8::7]:30080"`.
    pub address: [c_char; 64],
    /// The interface that its traffic uses.
    pub interface: [c_char; 32],
}

/// The ranks from `first` to `last`, both included.
#[repr(C)]
pub struct rankwire_rank_range {
    /// The lowest.
    pub first: c_int,
    /// The highest.
    pub last: c_int,
}

/// A failure, or a finding that was worked around. A number that does not apply is -1, and such a
/// text is "". Text from peers is escaped.
#[repr(C)]
pub struct rankwire_diagnosis {
    /// One of `rankwire_cause`.
    pub cause: c_int,
    /// All of it, for people.
    pub message: *const c_char,
    /// What failed, in one line.
    pub summary: *const c_char,
    /// "setup", "listen", "dial", "handshake", "join", "call", "proxy" or "close".
    pub phase: *const c_char,
    /// The explanations that fit the evidence.
    pub likely: *const c_char,
    /// What to try next.
    pub advice: *const c_char,
    /// The observations, in words.
    pub notes: *const *const c_char,
    /// How many `notes` there are.
    pub nnotes: usize,
    /// The ranks that are at fault, missing or out of reach, in ascending order.
    pub ranks: *const rankwire_rank_range,
    /// How many ranges `ranks` has.
    pub nranges: usize,
    /// The end that saw it first-hand, which may be another rank.
    pub local: rankwire_party,
    /// The other end.
    pub peer: rankwire_party,
    /// The kernel's errno.
    pub os_error: c_int,
    /// The poll(2) events seen on the socket.
    pub poll_events: c_int,
    /// The type of the most telling ICMP or ICMPv6 error.
    pub icmp_type: c_int,
    /// Its code.
    pub icmp_code: c_int,
    /// The address that sent it.
    pub icmp_sender: *const c_char,
    /// How many times it was tried.
    pub attempts: i64,
    /// For how many seconds it was tried or waited for.
    pub elapsed: f64,
    /// The length of a message that did not fit.
    pub length: i64,
}

/// Is shown one finding, which lasts until it returns.
pub type rankwire_finding_callback =
    Option<unsafe extern "C" fn(context: *mut c_void, finding: *const rankwire_diagnosis)>;

/// A diagnosis, with the memory that it points to.
pub(crate) struct Exported {
    pub(crate) view: rankwire_diagnosis,
    _memory: (Vec<CString>, Vec<*const c_char>, Vec<rankwire_rank_range>),
}

impl Exported {
    pub(crate) fn new(error: &Error) -> Self {
        let evidence = &error.evidence;
        let mut texts = vec![c_text(&error.to_string())];
        let message = texts[0].as_ptr();
        let mut keep = |text: Option<&str>| {
            texts.push(c_text(&printable(text.unwrap_or_default())));
            texts[texts.len() - 1].as_ptr()
        };
        let notes: Vec<_> = evidence.notes.iter().map(|note| keep(Some(note))).collect();
        let ranks: Vec<_> = (error.ranks.ranges())
            .map(|run| rankwire_rank_range {
                first: *run.start() as c_int,
                last: *run.end() as c_int,
            })
            .collect();
        let phase = error.phase.map(|phase: Phase| format!("{phase:?}").to_lowercase());
        let icmp_sender = evidence.icmp.and_then(|icmp| Some(icmp.sender?.to_string()));
        let view = rankwire_diagnosis {
            cause: error.cause.code(),
            message,
            summary: keep(Some(&error.summary)),
            phase: keep(phase.as_deref()),
            likely: keep(error.likely.as_deref()),
            advice: keep(error.advice.as_deref()),
            notes: notes.as_ptr(),
            nnotes: notes.len(),
            ranks: ranks.as_ptr(),
            nranges: ranks.len(),
            local: (&error.local).into(),
            peer: (&error.peer).into(),
            os_error: evidence.errno.unwrap_or(-1),
            poll_events: evidence.poll_events.map_or(-1, c_int::from),
            icmp_type: evidence.icmp.map_or(-1, |icmp| icmp.kind.into()),
            icmp_code: evidence.icmp.map_or(-1, |icmp| icmp.code.into()),
            icmp_sender: keep(icmp_sender.as_deref()),
            attempts: evidence.attempts.map_or(-1, i64::from),
            elapsed: evidence.elapsed.map_or(-1.0, |elapsed| elapsed.as_secs_f64()),
            length: evidence.length.map_or(-1, |length| length as i64),
        };
        Self { view, _memory: (texts, notes, ranks) }
    }
}

impl From<&Party> for rankwire_party {
    fn from(party: &Party) -> Self {
        Self {
            rank: party.rank.map_or(-1, |rank| rank as c_int),
            pid: party.pid.map_or(-1, |pid| pid as c_int),
            host: inline_text(party.host.as_ref()),
            address: inline_text(party.address),
            interface: inline_text(party.interface.as_ref()),
        }
    }
}

/// Shows each of `findings` to the caller.
///
/// # Safety
/// `callback` may be called with `context`.
pub(crate) unsafe fn show(
    findings: impl IntoIterator<Item = Error>,
    callback: rankwire_finding_callback,
    context: *mut c_void,
) -> Result<()> {
    let callback = required(callback, "callback")?;
    for finding in findings {
        // SAFETY: this function's contract.
        unsafe { callback(context, &Exported::new(&finding).view) };
    }
    Ok(())
}

pub(crate) fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}
