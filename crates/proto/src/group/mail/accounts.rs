//! How much each sender has made this rank hold.

use crate::group::context::cost;
use crate::group::ids::Map;
use crate::group::limits::{CREDIT_WINDOW, MAX_MESSAGE, MAX_UNCLAIMED};
use crate::group::wire::Violation;

#[derive(Default)]
pub(super) struct Accounts(Map<u32, Account>);

#[derive(Default)]
struct Account {
    /// What its pushed messages cost, less the credit that has gone back.
    held: usize,
    /// The part of `held` that we have consumed.
    owed: usize,
    /// Its offers that we have not taken.
    unclaimed: usize,
}

impl Accounts {
    /// Returns what a pushed message of `len` bytes costs.
    pub(super) fn charge_push(&mut self, from: u32, len: usize) -> Result<usize, Violation> {
        let account = self.0.entry(from).or_default();
        account.held += cost(len);
        if account.held > CREDIT_WINDOW {
            Err(Violation("more than its credit allows"))
        } else {
            Ok(cost(len))
        }
    }

    /// Notes that a pushed message is gone. Returns the credit to send back, once that is worth it.
    pub(super) fn refund_push(&mut self, from: u32, cost: usize) -> Option<u32> {
        let account = self.0.entry(from).or_default();
        account.owed += cost;
        if account.owed < CREDIT_WINDOW / 4 {
            return None;
        }
        account.held -= account.owed;
        Some(std::mem::take(&mut account.owed) as u32)
    }

    pub(super) fn charge_offer(&mut self, from: u32, len: u64) -> Result<(), Violation> {
        let account = self.0.entry(from).or_default();
        account.unclaimed += 1;
        if account.unclaimed > MAX_UNCLAIMED || len > MAX_MESSAGE {
            return Err(Violation("an offer past the limits"));
        }
        Ok(())
    }

    pub(super) fn refund_offer(&mut self, from: u32) {
        self.0.entry(from).or_default().unclaimed -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credit_goes_back_in_quarters_of_the_window() {
        let mut accounts = Accounts::default();
        let len = CREDIT_WINDOW / 8 - cost(0);
        let costs: Vec<usize> = (0..8).map(|_| accounts.charge_push(1, len).unwrap()).collect();
        assert!(accounts.charge_push(1, 0).is_err() && accounts.charge_push(2, 0).is_ok());
        let refunds: Vec<u32> =
            costs.into_iter().filter_map(|cost| accounts.refund_push(1, cost)).collect();
        assert_eq!(refunds, [CREDIT_WINDOW as u32 / 4; 4]);
    }
}
