//! Wakes those who wait for a change, in this process and in any other that has the store open.
//!
//! A wake-up carries only a topic, and the woken read the store. So one too many is harmless, and
//! one that a crash loses costs only the wait.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::sys;

#[derive(Debug, Default)]
pub struct Waiters(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    topics: HashMap<String, watch::Sender<()>>,
    is_closed: bool,
}

/// It misses nothing from when it is made, so make it before looking.
pub struct Listener {
    waiters: Arc<Waiters>,
    topic: String,
    receiver: watch::Receiver<()>,
}

impl Waiters {
    pub fn listen(self: &Arc<Self>, topic: &str) -> Listener {
        let receiver = self.state().topics.entry(topic.to_owned()).or_default().subscribe();
        Listener { waiters: self.clone(), topic: topic.to_owned(), receiver }
    }

    /// The topics have spaces between them.
    pub fn wake(&self, topics: &str) {
        let state = self.state();
        let senders = topics.split(' ').filter_map(|topic| state.topics.get(topic));
        senders.for_each(|sender| _ = sender.send(()));
    }

    /// For when wake-ups may have been missed.
    pub fn wake_all(&self) {
        self.state().topics.values().for_each(|sender| _ = sender.send(()));
    }

    /// Ends every wait, now and from now on.
    pub fn close(&self) {
        self.state().is_closed = true;
        self.wake_all();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Listener {
    /// Waits for a wake-up, or for `at_most`. Answers whether it is worth waiting again.
    pub async fn wait(&mut self, at_most: Duration) -> bool {
        let is_open = |waiters: &Waiters| !waiters.state().is_closed;
        if is_open(&self.waiters) {
            let _ = tokio::time::timeout(at_most, self.receiver.changed()).await;
        }
        is_open(&self.waiters)
    }

    /// Answers whether there may be news. It gives up early by chance, so that a fleet which has
    /// come all at once does not go on asking all at once.
    pub async fn wait_with_jitter(&mut self, deadline: Instant) -> bool {
        let percent = 50 + sys::random_u32().unwrap_or(0) % 50;
        let (start, left) = (Instant::now(), deadline.saturating_duration_since(Instant::now()));
        let patience = left * percent / 100;
        self.wait(patience).await && start.elapsed() < patience
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut state = self.waiters.state();
        if state.topics.get(&self.topic).is_some_and(|sender| sender.receiver_count() == 1) {
            state.topics.remove(&self.topic);
        }
    }
}
