//! Runs the `cybervisor` and `git` commands of the jobs in the guide to CI, as they are written.

use rig::{RunExt, World, repo_path};

use crate::checks::{IMPLEMENT_WELL, make_project};

/// A task that would do harm, or be taken for an option, if a job did not keep it text.
const TASK: &str = "--fix $(touch ran) \"it\"";

/// Returns a project with the variables of a CI job.
fn ci_world() -> World {
    let mut world = make_project(IMPLEMENT_WELL);
    world.set_env("TASK", TASK);
    world.set_env("RUNNER_TEMP", world.path("tmp"));
    world.set_env("GITHUB_RUN_ID", "7");
    world
}

/// Runs the commands of one of the guide's jobs that start with `program`.
fn run_job_commands(world: &World, job_index: usize, program: &str) {
    let guide = std::fs::read_to_string(repo_path("docs/guides/ci.md")).unwrap();
    let job = guide.split("```yaml").nth(job_index + 1).unwrap().split("```").next().unwrap();
    let lines = job.lines().map(|line| line.trim_start_matches([' ', '-']));
    let commands: Vec<_> = lines.filter(|line| line.starts_with(&format!("{program} "))).collect();
    assert!(commands.len() > 1, "{job}");
    world.command("bash").args(["-ec", &commands.join("\n")]).run().assert_success();
}

#[test]
fn the_github_jobs_push_the_verified_work() {
    let mut world = ci_world();
    world.run_ok("git clone --quiet . ../second-job");
    run_job_commands(&world, 0, "cybervisor");
    assert!(world.prompts()[0].contains(TASK));

    world.enter_dir("second-job");
    run_job_commands(&world, 0, "git");
    world.enter_dir("app");
    assert_eq!(world.run_ok("git diff --name-only main cybervisor/7"), "feature.sh");
}

#[test]
fn the_gitlab_job_leaves_a_patch_and_a_report() {
    let world = ci_world();
    run_job_commands(&world, 1, "cybervisor");
    assert!(world.read("app/work.patch").contains("+echo feature"));
    assert!(world.read("app/report.md").contains("its checks passed"));
}
