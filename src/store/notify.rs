//! Wakes the tasks that wait for a change, whether it was made by this process or by another one
//! that has the store open.
//!
//! A notification carries only a topic, and the woken task reads the store to learn what changed.
//! An extra notification is therefore harmless, and one that is lost in a crash only causes a
//! delay.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::error::Result;
use crate::sys;

/// The shortest timeout of [`Listener::wait_with_jitter`], as a share of the time to its deadline.
const MIN_WAIT_PERCENT: u32 = 50;

/// The registry of this process's listeners.
#[derive(Debug)]
pub struct Waiters {
    /// A random word that starts each notification which this process sends to the others. The
    /// database sends those back too, after their listeners here have been woken.
    sender_id: String,
    state: Mutex<WaitersState>,
}

#[derive(Debug, Default)]
struct WaitersState {
    /// The channel of each topic that has at least one listener.
    topics: HashMap<String, watch::Sender<()>>,
    is_closed: bool,
}

/// A subscription to one topic.
///
/// It sees every notification from the moment it is created. Create it before reading the store,
/// so that no change falls between the read and the wait.
pub struct Listener {
    waiters: Arc<Waiters>,
    topic: String,
    receiver: watch::Receiver<()>,
}

impl Waiters {
    pub fn new() -> Result<Self> {
        Ok(Self { sender_id: sys::new_id()?, state: Mutex::default() })
    }

    /// Returns the notifications that tell other processes of `topics`, each of up to `max_words`.
    pub fn notifications(&self, topics: &[String], max_words: usize) -> Vec<String> {
        let to_text = |chunk: &[String]| format!("{} {}", self.sender_id, chunk.join(" "));
        topics.chunks(max_words - 1).map(to_text).collect()
    }

    /// Wakes the listeners for the topics in a notification, unless this process has sent it.
    pub fn receive(&self, notification: &str) {
        if !notification.starts_with(&self.sender_id) {
            self.wake(notification.split(' '));
        }
    }

    /// Creates a listener for `topic`.
    pub fn listen(self: &Arc<Self>, topic: &str) -> Listener {
        let receiver = self.lock().topics.entry(topic.to_owned()).or_default().subscribe();
        Listener { waiters: self.clone(), topic: topic.to_owned(), receiver }
    }

    /// Wakes the listeners for `topics`.
    pub fn wake<'a>(&self, topics: impl Iterator<Item = &'a str>) {
        let state = self.lock();
        for topic in topics {
            if let Some(sender) = state.topics.get(topic) {
                let _ = sender.send(());
            }
        }
    }

    /// Wakes every listener. Call this when notifications may have been lost.
    pub fn wake_all(&self) {
        let state = self.lock();
        for sender in state.topics.values() {
            let _ = sender.send(());
        }
    }

    /// Ends all current waits, and makes all later waits return immediately.
    pub fn close(&self) {
        self.lock().is_closed = true;
        self.wake_all();
    }

    fn is_closed(&self) -> bool {
        self.lock().is_closed
    }

    fn lock(&self) -> MutexGuard<'_, WaitersState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Listener {
    /// Waits until a notification arrives or `timeout` passes. Returns `false` if the listeners
    /// have been closed, in which case the caller should stop waiting.
    pub async fn wait(&mut self, timeout: Duration) -> bool {
        if self.waiters.is_closed() {
            return false;
        }
        let _ = tokio::time::timeout(timeout, self.receiver.changed()).await;
        !self.waiters.is_closed()
    }

    /// Waits for a notification, and returns whether one arrived while the listeners were open.
    ///
    /// The wait ends at a random point in the second half of the time until `deadline`, so that
    /// workers that connected at the same moment do not keep polling at the same moment.
    pub async fn wait_with_jitter(&mut self, deadline: Instant) -> bool {
        let jitter_percent = sys::random_u32().unwrap_or(0) % (100 - MIN_WAIT_PERCENT);
        let start = Instant::now();
        let remaining = deadline.saturating_duration_since(Instant::now());
        let timeout = remaining * (MIN_WAIT_PERCENT + jitter_percent) / 100;
        let is_open = self.wait(timeout).await;
        is_open && start.elapsed() < timeout
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut state = self.waiters.lock();
        // The count still includes this listener's own receiver.
        let is_last_listener =
            state.topics.get(&self.topic).is_some_and(|sender| sender.receiver_count() == 1);
        if is_last_listener {
            state.topics.remove(&self.topic);
        }
    }
}
