//! Times the web app's lists in a large store, beside the same pages in a small one.

use rig::{Server, StoreSize, WebSession, World};

use crate::Target;
use crate::timing::{medians, time_ms};

/// The smallest store in which each page that is timed is full.
const SMALL: StoreSize = StoreSize { sessions: 100, skills: 200, notes: 1000 };
/// The largest slowdown that counts as flat.
const MAX_SLOWDOWN: f64 = 1.25;

struct FilledStore {
    server: Server,
    browser: WebSession,
    /// The label and the path of each page to time.
    pages: Vec<(&'static str, String)>,
}

pub fn measure() -> Vec<Target> {
    let small = FilledStore::new(&SMALL);
    let large = FilledStore::new(&StoreSize::LARGE);
    let mut targets = Vec::new();
    for ((label, small_path), (_, large_path)) in small.pages.iter().zip(&large.pages) {
        let times = medians(|| vec![small.time_ms(small_path), large.time_ms(large_path)]);
        targets.push(Target {
            description: format!("{label}, in a large store"),
            result: format!("{:.1} ms", times[1]),
            compared_with: format!(
                "in a small one: {:.1} ms ({:.2}×)",
                times[0],
                times[1] / times[0]
            ),
            target: "1.25×",
            is_met: times[1] <= MAX_SLOWDOWN * times[0],
        });
    }
    targets
}

impl FilledStore {
    fn new(size: &StoreSize) -> Self {
        let server = Server::start_in(World::with_local_store(), "--listen 127.0.0.1:0");
        let mut world = server.new_client("desk --full");
        world.set_env("CYBORGY_WORKSPACE", "app");
        let worker = world.start_worker("");
        server.fill_store(&world, size);
        drop(worker);

        let note_ids =
            world.json_column(&format!("cyborgy memory list --limit {}", size.notes), "id");
        let pages = vec![
            ("The first page of sessions", "/".to_owned()),
            ("The last page of sessions", format!("/?skip={}", size.sessions - 50)),
            ("A search of sessions", "/?q=the".to_owned()),
            ("The first page of notes", "/memory".to_owned()),
            ("The last page of notes", format!("/memory?after={}", note_ids[size.notes - 101])),
            ("A search of notes", "/memory?q=billing".to_owned()),
            ("The first page of skills", "/skills".to_owned()),
            ("The last page of skills", format!("/skills?page={}", size.skills / 100 - 1)),
            ("A search of skills", "/skills?q=traps".to_owned()),
            ("A project's page", "/project?id=app".to_owned()),
        ];
        let browser = WebSession::accept_invite(&server.world.run_ok("cyborgy users reset owner"));
        Self { server, browser, pages }
    }

    fn time_ms(&self, path: &str) -> f64 {
        time_ms(|| self.browser.page(&self.server, path))
    }
}
