//! Compares a store of typical size with one that holds ten times as much.
//!
//! Launching an agent and loading a page should take about the same time in both. Bulk jobs, such
//! as an import, should grow linearly.

use rig::{Server, WebSession, World};
use serde_json::{Map, Value, json};

use crate::Target;
use crate::speed::{seed_data, with_no_op_agents};
use crate::timing::{medians, time_ms, time_to_exit_ms};

/// The largest slowdown allowed for work that should not depend on the size of the store.
const MAX_CONSTANT_SLOWDOWN: f64 = 1.25;
/// The largest slowdown allowed for a bulk job. It is the tenfold increase in work, plus a margin
/// for deeper indexes and for noise.
const MAX_LINEAR_SLOWDOWN: f64 = 15.0;

/// The number of operations in the API, at the typical size.
const BASE_API_OPERATIONS: usize = 2000;
/// The number of stages in the pipeline, at the typical size.
const BASE_PIPELINE_STAGES: usize = 10;
/// The number of events in the recorded session, at the typical size.
const BASE_SESSION_EVENTS: usize = 5000;

/// The label and path of each page that is timed. `ID` stands for the recorded session's id.
const PAGES: [(&str, &str); 5] = [
    ("The page of a session", "/sessions/ID"),
    ("The list of sessions", "/"),
    ("The page of notes", "/memory"),
    ("The page of skills", "/skills"),
    ("The page of APIs", "/apis"),
];

/// A store that is filled to one of the two sizes, and a server that uses it.
struct SeededStore {
    server: Server,
    browser: WebSession,
    session_id: String,
    /// The label of each bulk job that ran on the store, and how many milliseconds it took.
    job_times: Vec<(&'static str, f64)>,
}

/// Times a launch, the pages and the bulk jobs at both sizes.
pub fn measure() -> Vec<Target> {
    let base = SeededStore::new(1);
    let tenfold = SeededStore::new(10);

    let launch_ms = medians(|| vec![base.time_launch_ms(), tenfold.time_launch_ms()]);
    let mut targets = vec![constant_time_target("`cyborgy claude`", launch_ms[0], launch_ms[1])];
    for (label, path) in PAGES {
        let page_ms = medians(|| vec![base.time_page_ms(path), tenfold.time_page_ms(path)]);
        targets.push(constant_time_target(label, page_ms[0], page_ms[1]));
    }
    for (&(label, base_ms), &(_, tenfold_ms)) in base.job_times.iter().zip(&tenfold.job_times) {
        targets.push(linear_time_target(label, base_ms, tenfold_ms));
    }
    targets
}

fn constant_time_target(label: &str, base_ms: f64, tenfold_ms: f64) -> Target {
    Target {
        description: format!("{label}, at ten times the size"),
        result: format!("{tenfold_ms:.1} ms"),
        compared_with: format!("usual size: {base_ms:.1} ms ({:.2}×)", tenfold_ms / base_ms),
        target: "1.25×",
        is_met: tenfold_ms <= MAX_CONSTANT_SLOWDOWN * base_ms,
    }
}

fn linear_time_target(label: &str, base_ms: f64, tenfold_ms: f64) -> Target {
    Target {
        description: format!("{label}, at ten times the size"),
        result: format!("{tenfold_ms:.0} ms"),
        compared_with: format!("usual size: {base_ms:.0} ms ({:.1}×)", tenfold_ms / base_ms),
        target: "15×",
        is_met: tenfold_ms <= MAX_LINEAR_SLOWDOWN * base_ms,
    }
}

impl SeededStore {
    /// Starts a server, and times the jobs that fill its store to `scale` times the typical size.
    fn new(scale: usize) -> Self {
        let world = with_no_op_agents(World::with_local_store());
        let server = Server::start_in(world, "--listen 127.0.0.1:0");
        let world = &server.world;
        world.write("api.json", openapi_document(scale * BASE_API_OPERATIONS).to_string());
        let pipeline = pipeline_config(scale * BASE_PIPELINE_STAGES);
        world.write("app/cybervisor.yaml", pipeline.to_string());

        let mut job_times = Vec::from(seed_data(world, scale));
        let time_command = |line| time_to_exit_ms(world.command_line(line));
        job_times.push(("`apis add`", time_command("cyborgy apis add reports --spec ../api.json")));
        job_times.push(("A pipeline on `mock`", time_command("cybervisor run it --agent mock")));
        let mut session_id = String::new();
        let recording_ms = time_ms(|| {
            session_id = server.record_session(scale * BASE_SESSION_EVENTS);
        });
        job_times.push(("Recording events", recording_ms));
        job_times.push(("`export`", time_command("cyborgy export")));

        let browser = WebSession::accept_invite(&world.run_ok("cyborgy users reset owner"));
        Self { server, browser, session_id, job_times }
    }

    fn time_launch_ms(&self) -> f64 {
        let world = &self.server.world;
        let mut command = world.command(world.path("bin/cyborgy"));
        command.arg("claude");
        time_to_exit_ms(command)
    }

    fn time_page_ms(&self, path: &str) -> f64 {
        let url = format!("{}{}", self.server.url, path.replace("ID", &self.session_id));
        time_ms(|| assert_eq!(self.browser.send("GET", &url, "").status, 200))
    }
}

fn openapi_document(operation_count: usize) -> Value {
    let mut paths = Map::new();
    for number in 0..operation_count {
        let region = number % 97;
        let product = number % 211;
        let summary = format!("Fetch the report of region {region} for product {product}");
        paths.insert(format!("/reports{number}/{{id}}"), json!({"get": {"summary": summary}}));
    }
    json!({"openapi": "3.0.3", "servers": [{"url": "https://api.example"}], "paths": paths})
}

fn pipeline_config(stage_count: usize) -> Value {
    let stage =
        |number| json!({"name": format!("Stage {number}"), "prompt_template": "Do {objective}"});
    let stages: Vec<_> = (0..stage_count).map(stage).collect();
    json!({"stages": stages})
}
