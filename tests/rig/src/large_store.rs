//! Fills a server with as many sessions, skills and notes as a busy team has.

use serde_json::json;

use crate::{Server, World};

const TASKS: [&str; 5] = [
    "Fix the flaky test of",
    "Add rate limiting to",
    "Upgrade the dependencies of",
    "Find out why the nightly build fails, and write up what has to change in",
    "Review",
];
const SERVICES: [&str; 7] =
    ["checkout", "search", "billing", "notifications", "kubernetes-operator", "auth", "reports"];

/// The number of each kind of item to add.
pub struct StoreSize {
    pub sessions: usize,
    pub skills: usize,
    pub notes: usize,
}

impl StoreSize {
    pub const LARGE: Self = Self { sessions: 1000, skills: 500, notes: 10_000 };
}

impl Server {
    /// Adds items for the first owner. `world` has to be theirs, and to have a running worker.
    pub fn fill_store(&self, world: &World, size: &StoreSize) {
        let service = |number: usize| SERVICES[number % SERVICES.len()];
        let task = |number: usize| format!("{} {}", TASKS[number % TASKS.len()], service(number));
        let token = self.create_token("filler --full");
        for number in 0..size.sessions {
            let op = json!({
                "id": format!("{:016x}", number + 1),
                "masked_prompt": format!("{} (#{number})", task(number)),
                "overrides": {"agent": "mock", "folder": {"path": format!("services/{}", service(number))}},
                "has_worktree": false,
                "approve": "ask",
                "fallbacks": [],
            });
            let response = self.post_op(&token, "sessions/start", op);
            assert_eq!(response.status, 200, "{}", response.body);
        }

        for number in 0..size.skills {
            let description = format!("{}, with the checks and the usual traps.", task(number));
            world.write_skill(&format!("library/{}-{number}", service(number)), &description);
        }
        world.run_ok("cyborgy skills install ../library");

        let note = |number: usize| {
            let text = format!(
                "The {} service reads setting_{number} from config/{}.toml, and needs a restart \
                 after it changes",
                service(number),
                number % 211,
            );
            json!({"text": text, "tags": [service(number)]}).to_string() + "\n"
        };
        world.write("many-notes.jsonl", (0..size.notes).map(note).collect::<String>());
        world.run_ok("cyborgy memory import ../many-notes.jsonl");
    }
}
