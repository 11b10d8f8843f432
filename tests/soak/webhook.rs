//! Receives the server's notifications, and checks that none is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rig::{MockHttpServer, World};
use serde_json::Value;

/// The time for which a notification may be late. One that a killed replica had claimed waits for a
/// minute, and one that has failed a few times for two.
const MAX_DELAY: Duration = Duration::from_secs(200);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// A webhook that fails the first delivery of about one notification in five.
pub struct Webhook {
    /// The number of times that each notification has been accepted, by its id.
    accepted: Arc<Mutex<BTreeMap<String, usize>>>,
}

impl Webhook {
    /// Starts the webhook, and makes it the destination of the user's notifications.
    pub fn start(user: &World) -> Self {
        let accepted = Arc::<Mutex<BTreeMap<String, usize>>>::default();
        let counts = accepted.clone();
        let server = MockHttpServer::start(move |request, stream| {
            let body = request.split_once("\r\n\r\n").map_or("", |(_head, body)| body);
            // A replica may be killed while it sends.
            let notification: Value = serde_json::from_str(body)?;
            let id = notification["id"].as_str().unwrap();
            let mut counts = counts.lock().unwrap();
            let should_fail = !counts.contains_key(id) && id.ends_with(['0', '5']);
            *counts.entry(id.to_owned()).or_default() += usize::from(!should_fail);
            MockHttpServer::reply(stream, if should_fail { "500 Error" } else { "200 OK" }, "")
        });
        user.run_ok(&format!("cyborgy notify set --webhook {}", server.url()));
        Self { accepted }
    }

    /// Asserts that the user is told each time that one of `sessions` has run out of turns.
    pub fn assert_all_delivered(&self, sessions: &BTreeMap<String, Vec<Value>>) {
        let mut missing: BTreeSet<_> =
            sessions.iter().flat_map(|(id, events)| expected_ids(id, events)).collect();
        let expected_count = missing.len();
        let deadline = Instant::now() + MAX_DELAY;
        while !missing.is_empty() {
            assert!(Instant::now() < deadline, "these notifications are lost: {missing:?}");
            std::thread::sleep(POLL_INTERVAL);
            let accepted = self.accepted.lock().unwrap();
            missing.retain(|id| accepted.get(id).is_none_or(|count| *count == 0));
        }
        assert!(expected_count > 0, "no notification was due");
        let repeat_count =
            self.accepted.lock().unwrap().values().filter(|count| **count > 1).count();
        println!(
            "Notifications: {expected_count} delivered, {repeat_count} more than once under the same id"
        );
    }
}

/// Returns the id of a notification for each turn that has ended with no other behind it.
fn expected_ids(session_id: &str, events: &[Value]) -> Vec<String> {
    let mut ids = Vec::new();
    let mut open_turn_count = 0;
    for (index, event) in events.iter().enumerate() {
        if event["type"] == "prompt" {
            open_turn_count += 1;
        } else if event["type"] == "turn_ended" {
            open_turn_count -= 1;
            // The request that ends an expired turn may be the one that sends the next prompt.
            let is_followed_at_once =
                events.get(index + 1).is_some_and(|next| next["time"] == event["time"]);
            if open_turn_count == 0 && !is_followed_at_once {
                ids.push(format!("{session_id}-{}", event["number"]));
            }
        }
    }
    ids
}
