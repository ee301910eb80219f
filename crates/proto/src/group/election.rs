//! Finds out who leads this host: the first rank to bind its Unix name.

use super::context::Context;
use super::fault::CallFault;
use super::ids::{GroupId, LinkId, PeerId};
use super::machine::{Action, Claim, DialState, Report};
use super::timer::Timer;
use super::timer::timeouts::{ELECTION_RETRY, FULL_HOLDER, REFUSAL_GAP, REFUSING_HOLDER};
use crate::clock::Stopwatch;
use crate::{Cause, Error};

pub(super) struct Election {
    /// Counts the names that strangers hold.
    number: u32,
    has_root: bool,
    state: State,
    /// How long the holder has refused every dial.
    refusing: Option<Stopwatch>,
}

#[derive(Clone, Copy)]
enum State {
    Binding,
    /// With `is_overdue`, the dial has had its time.
    Dialling {
        link: LinkId,
        is_overdue: bool,
    },
}

pub(super) enum Elected {
    Leader { has_rival: bool },
    Follower { link: LinkId, leader: PeerId, pid: u32 },
}

impl Election {
    pub(super) fn start(cx: &mut Context, has_root: bool) -> Self {
        cx.net_mut().act(Action::BindHostName(0));
        Self { number: 0, has_root, state: State::Binding, refusing: None }
    }

    pub(super) fn stop(&mut self, cx: &mut Context) {
        cx.timers().stop(Timer::Election);
        if let State::Dialling { link, .. } = std::mem::replace(&mut self.state, State::Binding) {
            cx.net_mut().close_link(link);
        }
    }

    pub(super) fn handle_timer(&mut self, cx: &mut Context) {
        let action = match &mut self.state {
            State::Binding => Action::BindHostName(self.number),
            State::Dialling { link, is_overdue } => {
                *is_overdue = true;
                Action::InspectDial(*link)
            }
        };
        cx.net_mut().act(action);
    }

    pub(super) fn handle_report(&mut self, cx: &mut Context, report: Report) -> Option<Elected> {
        match report {
            Report::HostName(Ok(Claim::Won { has_rival })) => {
                return Some(Elected::Leader { has_rival });
            }
            Report::HostName(Ok(Claim::Taken)) => {
                self.state = State::Dialling {
                    link: cx.net_mut().dial_host_name(self.number),
                    is_overdue: false,
                };
                cx.timers().set_after(Timer::Election, FULL_HOLDER);
            }
            Report::Connected { link, peer, party, .. } => {
                cx.timers().stop(Timer::Election);
                return Some(Elected::Follower { link, leader: peer, pid: party.pid.unwrap_or(0) });
            }
            Report::Dialling(_, state) => self.handle_dial(cx, &state),
            Report::HostName(Err(error)) | Report::Ended(_, Some(error)) => fail(cx, error),
            _ => {}
        }
        None
    }

    fn handle_dial(&mut self, cx: &mut Context, dial: &DialState) {
        if !dial.is_over {
            let State::Dialling { is_overdue: true, .. } = self.state else { return };
            // A holder that says nothing may be a leader that is stopped, for however long. A root
            // would take a second leader for a second host. With no root, that join just fails.
            if self.has_root || dial.awaits_reply {
                return cx.timers().set_after(Timer::Election, FULL_HOLDER);
            }
            return self.try_again(cx, true);
        }
        let error = dial.evidence.judge();
        let is_strangers = match error.cause {
            Cause::FdsExhausted | Cause::WrongVersion | Cause::System => return fail(cx, error),
            Cause::WrongJob => {
                cx.net_mut()
                    .act(Action::Finding(error.with_note("this job's ranks meet at another name")));
                true
            }
            Cause::Refused | Cause::NotAPeer => {
                let refusing = self.refusing.get_or_insert(Stopwatch::start(cx.now()));
                refusing.read(cx.now(), REFUSAL_GAP) >= REFUSING_HOLDER
            }
            _ => {
                self.refusing = None;
                false
            }
        };
        self.try_again(cx, is_strangers);
    }

    fn try_again(&mut self, cx: &mut Context, takes_next_name: bool) {
        self.stop(cx);
        if takes_next_name {
            self.number += 1;
            self.refusing = None;
        }
        cx.timers().set_after(Timer::Election, ELECTION_RETRY);
    }
}

fn fail(cx: &mut Context, error: Error) {
    cx.fail(GroupId::WORLD, cx.error(CallFault::Own(error)));
}
