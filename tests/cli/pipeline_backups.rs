//! What becomes of a run's results when the next run starts.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use rig::{World, snapshot_tree};

use crate::pipelines::pipeline_world;

const TWO_STAGES: &str = "stages: [{name: Z, command: 'true'}, {name: A, cleanup: [.cybervisor], contract: {routes: {ok: }}}]";

fn backups(world: &World) -> String {
    let files = snapshot_tree(&world.path("app/.cybervisor/backups")).into_values();
    files.map(|content| String::from_utf8(content).unwrap()).collect()
}

#[test]
fn the_last_runs_results_are_kept_however_the_next_one_starts() {
    for next in [
        "'another task'",
        "'a try' --agent mock",
        "--start-stage Z",
        "--start-stage A --agent mock",
    ] {
        let world = pipeline_world(
            TWO_STAGES,
            "echo REPORT_$n >.cybervisor/artifacts/report.md; verdict A ok \"Summary: RESULT_$n\"",
        );
        world.run_ok("cybervisor 'do it'");
        let ran = world.run(&format!("cybervisor {next}")).assert_success();
        assert!(ran.stderr.contains("are kept in .cybervisor/backups/"), "{ran}");
        assert!(
            backups(&world).contains("REPORT_1") && backups(&world).contains("RESULT_1"),
            "{next}"
        );
    }
}

#[test]
fn results_are_kept_also_when_their_record_is_damaged() {
    let world = pipeline_world(TWO_STAGES, "verdict A ok");
    world.write("app/.cybervisor/artifacts/report.md", "THE_REPORT");
    world.write("app/.cybervisor/run.json", "{\"cut");
    world.run_ok("cybervisor 'do it'");
    assert!(backups(&world).contains("THE_REPORT"));
}

#[test]
fn only_runs_that_are_old_and_not_among_the_newest_are_pruned() {
    let world = pipeline_world("stages: [{name: A, command: 'true'}]", "");
    let folders = ["logs/stages", "backups"].map(|folder| format!("app/.cybervisor/{folder}"));
    // The first 22 are up to three weeks old, and the other two over a month.
    for folder in &folders {
        for (number, days) in (0..22).chain([31, 32]).enumerate() {
            let run = format!("{folder}/20260101-000000-{number:04x}");
            world.write(&format!("{run}/file"), "");
            let time = SystemTime::now() - Duration::from_secs(days * 24 * 60 * 60);
            File::open(world.path(run)).unwrap().set_modified(time).unwrap();
        }
    }
    world.run_ok("cybervisor 'do it'");
    for folder in &folders {
        let exists =
            |number: usize| world.path(format!("{folder}/20260101-000000-{number:04x}")).exists();
        assert_eq!([21, 22, 23].map(exists), [true, false, false]);
    }
}

#[test]
fn a_resumed_run_gets_the_exact_task_or_asks_for_it() {
    let task = "set DB_PASSWORD=hunter2hunter2";
    let pipeline =
        "stages: [{name: A, command: 'true'}, {name: B, command: 'echo {objective} >seen'}]";
    let world = pipeline_world(pipeline, "");
    let pause = format!("cybervisor '{task}' --end-before B");
    for again in ["resume", "--start-stage B"] {
        world.run_ok(&pause);
        assert!(!world.read("app/.cybervisor/run.json").contains("hunter2"));
        world.run_ok(&format!("cybervisor {again}"));
        assert_eq!(world.read("app/seen").trim(), task);
    }
    world.run_ok(&pause);
    std::fs::remove_file(world.path("home/.local/share/cyborgy/prod/pipeline.key")).unwrap();
    world.run("cybervisor resume").assert_failure(1, "give the task again");
}

#[test]
fn a_runs_record_holds_no_secret_and_its_logs_are_private() {
    let mut world = pipeline_world(TWO_STAGES, "verdict A ok \"Summary: used $DEPLOY_TOKEN\"");
    world.set_env("DEPLOY_TOKEN", "hunter2hunter2");
    world.run_ok("cybervisor 'deploy with hunter2hunter2'");
    let record = world.read("app/.cybervisor/run.json");
    assert!(
        !record.contains("hunter2") && record.contains("used [hidden:DEPLOY_TOKEN]"),
        "{record}"
    );
    let log = world.path("app/.cybervisor/logs/cybervisor.log.jsonl").metadata().unwrap();
    assert_eq!(log.permissions().mode() & 0o777, 0o600);
}
