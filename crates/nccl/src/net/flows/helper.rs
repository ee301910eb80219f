//! A thread that drives some flows, for links that one core cannot fill.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use rankwire_proto::Result;
use rankwire_socket::thread::{self, JoinHandle};
use rankwire_socket::{Events, Poller, Waker};

use super::set::FlowSet;
use super::{Check, Flow, Shared};
use crate::stream::MAX_FLOWS;
use crate::sys::without_panic;

/// Dropping it ends the thread, and waits for that.
#[derive(Debug)]
pub(super) struct Helper<F: Flow> {
    orders: Arc<Orders<F>>,
    waker: Waker,
    thread: Option<JoinHandle>,
}

#[derive(Debug)]
struct Orders<F> {
    new_flows: ArrayQueue<F>,
    check: ArrayQueue<Check>,
    stop: AtomicBool,
    is_asleep: AtomicBool,
}

impl<F: Flow> Helper<F> {
    pub(super) fn start(shared: Arc<Shared<F>>) -> Result<Self> {
        let poller = Poller::new()?;
        let waker = Waker::new(&poller, 0)?;
        let orders = Arc::new(Orders {
            new_flows: ArrayQueue::new(MAX_FLOWS),
            check: ArrayQueue::new(1),
            stop: false.into(),
            is_asleep: false.into(),
        });
        let its_orders = orders.clone();
        let thread = thread::spawn("rankwire-net", move || {
            // The flows stay open until the failure is known, or their end might be blamed on the peer.
            let mut flows = FlowSet::new(shared.clone());
            if let Err(error) = without_panic(|| drive(&mut flows, &its_orders, &poller)) {
                let _ = shared.failure.set(error);
            }
        })?;
        Ok(Self { orders, waker, thread: Some(thread) })
    }

    pub(super) fn add(&self, flow: F) {
        self.orders.new_flows.push(flow).expect("a comm has no more flows than the queue holds");
        self.waker.wake();
    }

    pub(super) fn check_links(&self, check: Check) {
        self.orders.check.force_push(check);
        self.waker.wake();
    }

    /// Tells it of new work. That costs no system call while it is awake.
    pub(super) fn wake(&self) {
        // Either it sees the work after it has said that it sleeps, or we see that it has said so.
        fence(SeqCst);
        if self.orders.is_asleep.swap(false, SeqCst) {
            self.waker.wake();
        }
    }
}

impl<F: Flow> Drop for Helper<F> {
    fn drop(&mut self) {
        self.orders.stop.store(true, SeqCst);
        self.waker.wake();
        if let Some(thread) = self.thread.take() {
            thread.join();
        }
    }
}

fn drive<F: Flow>(flows: &mut FlowSet<F>, orders: &Orders<F>, poller: &Poller) -> Result<()> {
    let mut events = Events::with_capacity(1);
    while !orders.stop.load(SeqCst) {
        while let Some(flow) = orders.new_flows.pop() {
            flows.add(flow);
        }
        if let Some(check) = orders.check.pop() {
            flows.check_links(check, Instant::now())?;
        }
        if flows.advance(None)? > 0 {
            continue;
        }
        orders.is_asleep.store(true, SeqCst);
        fence(SeqCst);
        if flows.advance(None)? == 0 {
            flows.advance(Some(poller.as_fd()))?;
            poller.wait(&mut events, Some(Duration::ZERO))?;
        }
        orders.is_asleep.store(false, SeqCst);
    }
    Ok(())
}
