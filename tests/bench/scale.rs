//! The usual size beside ten times as much: launches and pages stay flat, and the rest is linear.

use rig::{Browser, Server, World};
use serde_json::{Map, json};

use crate::Target;
use crate::speed::{furnish, with_no_op_agents};
use crate::timing::{medians, milliseconds, time_to_exit};

const FLAT: f64 = 1.25;
/// Ten times the time, and room for an index's depth and for noise.
const LINEAR: f64 = 15.0;
const OPERATIONS: usize = 2000;
const STAGES: usize = 10;
const EVENTS: usize = 5000;

/// A store of one size, with a server on it.
struct Stocked {
    server: Server,
    browser: Browser,
    session: String,
    /// What it took to fill it, in milliseconds.
    jobs: Vec<(&'static str, f64)>,
}

pub fn measure() -> Vec<Target> {
    let [usual, tenfold] = [1, 10].map(stock);
    let both = |time: &dyn Fn(&Stocked) -> f64| medians(|| vec![time(&usual), time(&tenfold)]);
    let launch = both(&|store| {
        let mut launch = store.server.world.command(store.server.world.path("bin/cyborgy"));
        launch.arg("claude");
        time_to_exit(launch)
    });
    let mut targets = vec![flat("`cyborgy claude`", launch)];
    for (name, path) in [
        ("The page of a session", "/sessions/ID"),
        ("The list of sessions", "/"),
        ("The page of notes", "/memory"),
        ("The page of skills", "/skills"),
        ("The page of APIs", "/apis"),
    ] {
        let times = both(&|Stocked { server, browser, session, .. }| {
            let url = server.url.clone() + &path.replace("ID", session);
            milliseconds(|| assert_eq!(browser.send("GET", &url, "").status, 200))
        });
        targets.push(flat(name, times));
    }
    let jobs = usual.jobs.iter().zip(&tenfold.jobs);
    targets.extend(jobs.map(|((job, usual), (_, tenfold))| Target {
        measure: format!("{job}, at ten times the size"),
        ours: format!("{tenfold:.0} ms"),
        peer: format!("usual size: {usual:.0} ms ({:.1}×)", tenfold / usual),
        target: "15×",
        is_met: *tenfold <= LINEAR * usual,
    }));
    targets
}

fn flat(measure: &str, times: Vec<f64>) -> Target {
    Target {
        measure: format!("{measure}, at ten times the size"),
        ours: format!("{:.1} ms", times[1]),
        peer: format!("usual size: {:.1} ms ({:.2}×)", times[0], times[1] / times[0]),
        target: "1.25×",
        is_met: times[1] <= FLAT * times[0],
    }
}

fn stock(scale: usize) -> Stocked {
    let server = Server::on(with_no_op_agents(World::embedded()), "--listen 127.0.0.1:0");
    let world = &server.world;
    let operation = |n| {
        let summary = format!("Fetch the report of region {} for product {}", n % 97, n % 211);
        (format!("/reports{n}/{{id}}"), json!({"get": {"summary": summary}}))
    };
    let paths = Map::from_iter((0..scale * OPERATIONS).map(operation));
    let api =
        json!({"openapi": "3.0.3", "servers": [{"url": "https://api.example"}], "paths": paths});
    world.write("api.json", api.to_string());
    let stage = |n| json!({"name": format!("Stage {n}"), "prompt_template": "Do {objective}"});
    let stages = Vec::from_iter((0..scale * STAGES).map(stage));
    world.write("app/cybervisor.yaml", json!({"stages": stages}).to_string());

    let (mut jobs, mut session) = (Vec::from(furnish(world, scale)), String::new());
    let run = |line| time_to_exit(world.line(line));
    jobs.extend([
        ("`apis add`", run("cyborgy apis add reports --spec ../api.json")),
        ("A pipeline on `mock`", run("cybervisor run it --agent mock")),
        ("Recording events", milliseconds(|| session = server.record_session(scale * EVENTS))),
        ("`export`", run("cyborgy export")),
    ]);
    let browser = Browser::join(&world.ok("cyborgy users reset owner"));
    Stocked { server, browser, session, jobs }
}
