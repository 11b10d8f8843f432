//! Tests what happens to the results and the record of a pipeline run when the next run starts.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use rig::{World, snapshot_tree};

use crate::pipelines::pipeline_world;

/// A pipeline with a command stage, followed by an agent stage that cleans up `.cybervisor`.
const TWO_STAGES: &str = "stages: [{name: Z, command: 'true'}, \
    {name: A, cleanup: [.cybervisor], contract: {routes: {ok: }}}]";

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// Returns the contents of all files in the project's backup folder as one string.
fn read_all_backups(world: &World) -> String {
    let files = snapshot_tree(&world.path("app/.cybervisor/backups"));
    files.into_values().map(|content| String::from_utf8(content).unwrap()).collect()
}

#[test]
fn the_previous_results_are_backed_up_however_the_next_run_starts() {
    let turn_script =
        "echo REPORT_$n >.cybervisor/artifacts/report.md; verdict A ok \"Summary: RESULT_$n\"";
    for next_run_args in [
        "'another task'",
        "'a try' --agent mock",
        "--start-stage Z",
        "--start-stage A --agent mock",
    ] {
        let world = pipeline_world(TWO_STAGES, turn_script);
        world.run_ok("cybervisor 'do it'");

        let output = world.run(&format!("cybervisor {next_run_args}")).assert_success();
        assert!(output.stderr.contains("are kept in .cybervisor/backups/"), "{output}");
        let backups = read_all_backups(&world);
        assert!(backups.contains("REPORT_1"), "{next_run_args}");
        assert!(backups.contains("RESULT_1"), "{next_run_args}");
    }
}

#[test]
fn results_are_backed_up_even_if_the_run_record_is_damaged() {
    let world = pipeline_world(TWO_STAGES, "verdict A ok");
    world.write("app/.cybervisor/artifacts/report.md", "THE_REPORT");
    world.write("app/.cybervisor/run.json", "{\"cut");
    world.run_ok("cybervisor 'do it'");
    assert!(read_all_backups(&world).contains("THE_REPORT"));
}

#[test]
fn only_runs_that_are_old_and_not_among_the_newest_are_pruned() {
    let world = pipeline_world("stages: [{name: A, command: 'true'}]", "");
    let parent_dirs = ["logs/stages", "backups"].map(|dir| format!("app/.cybervisor/{dir}"));
    let run_dir = |parent: &str, number: usize| format!("{parent}/20260101-000000-{number:04x}");

    // Pruning keeps the newest 20 runs, and any run that is at most 30 days old. Runs 0 to 21 are
    // up to three weeks old, and runs 22 and 23 are over a month old.
    for parent in &parent_dirs {
        let ages_in_days = (0..22).chain([31, 32]);
        for (number, age_in_days) in ages_in_days.enumerate() {
            let dir = run_dir(parent, number);
            world.write(&format!("{dir}/file"), "");
            let modified_at = SystemTime::now() - DAY * age_in_days;
            File::open(world.path(dir)).unwrap().set_modified(modified_at).unwrap();
        }
    }

    world.run_ok("cybervisor 'do it'");
    for parent in &parent_dirs {
        assert!(world.path(run_dir(parent, 21)).exists());
        assert!(!world.path(run_dir(parent, 22)).exists());
        assert!(!world.path(run_dir(parent, 23)).exists());
    }
}

#[test]
fn a_resumed_run_gets_the_unredacted_task_or_asks_for_it() {
    let task = "set DB_PASSWORD=hunter2hunter2";
    let pipeline =
        "stages: [{name: A, command: 'true'}, {name: B, command: 'echo {objective} >seen'}]";
    let world = pipeline_world(pipeline, "");
    let pause_command = format!("cybervisor '{task}' --end-before B");
    for resume_args in ["resume", "--start-stage B"] {
        world.run_ok(&pause_command);
        assert!(!world.read("app/.cybervisor/run.json").contains("hunter2"));
        world.run_ok(&format!("cybervisor {resume_args}"));
        assert_eq!(world.read("app/seen").trim(), task);
    }

    // The record holds the unredacted task only in encrypted form, so it is lost with the key.
    world.run_ok(&pause_command);
    std::fs::remove_file(world.path("home/.local/share/cyborgy/prod/pipeline.key")).unwrap();
    world.run("cybervisor resume").assert_failure(1, "give the task again");
}

#[test]
fn a_runs_record_holds_no_secret_and_its_logs_are_private() {
    let mut world = pipeline_world(TWO_STAGES, "verdict A ok \"Summary: used $DEPLOY_TOKEN\"");
    world.set_env("DEPLOY_TOKEN", "hunter2hunter2");
    world.run_ok("cybervisor 'deploy with hunter2hunter2'");

    let record = world.read("app/.cybervisor/run.json");
    assert!(!record.contains("hunter2"), "{record}");
    assert!(record.contains("used [hidden:DEPLOY_TOKEN]"), "{record}");

    let log_metadata = world.path("app/.cybervisor/logs/cybervisor.log.jsonl").metadata().unwrap();
    assert_eq!(log_metadata.permissions().mode() & 0o777, 0o600);
}
