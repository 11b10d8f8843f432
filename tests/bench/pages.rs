//! How long a session's page takes, by the length of the session.

use std::time::Instant;

use rig::{Browser, Server};

use crate::Target;
use crate::speed::medians;

pub fn measure() -> Target {
    let server = Server::start();
    let browser = Browser::join(&server.world.ok("cyborgy users reset owner"));
    let pages = [500, 50_000]
        .map(|events| format!("{}/sessions/{}", server.url, server.record_session(events)));
    let time = |url: &String| {
        let started = Instant::now();
        assert_eq!(browser.send("GET", url, "").status, 200);
        started.elapsed().as_secs_f64() * 1000.0
    };
    let times = medians(|| pages.iter().map(time).collect());
    Target {
        measure: "The page of a session of 50,000 events".to_owned(),
        ours: format!("{:.1} ms", times[1]),
        peer: format!("that of 500 events: {:.1} ms", times[0]),
        target: "1.2×",
        is_met: times[1] <= 1.2 * times[0],
    }
}
