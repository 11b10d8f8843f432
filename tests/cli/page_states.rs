//! Tests that each state which a page shows is the true one.

use rig::{Server, USAGE_LIMIT_SCRIPT};

use crate::pages::add_member;

const REVIEWED_PIPELINE: &str = "
stages:
  - {name: Review, contract: {routes: {changes_requested: {next_stage: Fix}, approved: }}}
  - {name: Fix, command: 'true'}
";

#[test]
fn a_runs_page_tells_a_pause_a_limit_and_a_rejection_from_a_success() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    world.write("app/cybervisor.yaml", REVIEWED_PIPELINE);
    let run = |turn_script: &str, options: &str| {
        world.install_pipeline_agent(turn_script);
        world.run(&format!("cybervisor run Task {options}"));
        let id = world.json_column("cyborgy sessions list", "id").remove(0);
        browser.page(&server, &format!("/sessions/{id}"))
    };

    let page = run("verdict Review changes_requested", "--end-before Fix");
    assert!(page.contains(">paused</span>") && page.contains("Review: not approved"), "{page}");
    assert!(page.contains("card report") && page.contains("cybervisor resume"), "{page}");
    world.write(
        "app/cybervisor.yaml",
        REVIEWED_PIPELINE.replace(", approved: ", "").replace("changes_requested", "specified"),
    );
    assert!(run("verdict Review specified", "").contains("Review: passed"));
    let page = run(USAGE_LIMIT_SCRIPT, "");
    assert!(page.contains(">usage limit</span>"), "{page}");
}

#[test]
fn a_long_output_keeps_its_end_and_loses_its_colour_codes() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    world.write("app/noisy", "/usr/bin/seq 200000; printf '\\033[31mTHE_END\\033[0m\\n'");
    world.write("app/cybervisor.yaml", "stages: [{name: A, command: '. ./noisy'}]");
    world.run_ok("cybervisor run Task");
    let id = world.json_column("cyborgy sessions list", "id").remove(0);
    let page = browser.page(&server, &format!("/sessions/{id}"));
    assert!(page.contains("200000\nTHE_END\n") && page.contains("the middle of this output"));
}

#[test]
fn a_queued_prompt_is_shown_as_queued_and_a_waiting_session_is_counted() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude ASK");
    world.wait_for_session(&id, |session| session["status"] == "waiting");
    assert_eq!(browser.page(&server, "/waiting"), "1");

    world.run_ok(&format!("cyborgy sessions send {id} LATER"));
    let path = format!("/sessions/{id}");
    assert!(browser.page(&server, &path).contains("queued\">LATER"));
    for form in ["do=withdraw&turn=2", "do=withdraw&turn=2"] {
        assert_eq!(browser.post(&server, &path, form).status, 303);
    }
    assert!(!browser.page(&server, &path).contains("queued\">LATER"));
}

#[test]
fn long_lists_are_paged_and_searched_with_nothing_left_out() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    let _worker = world.start_worker("");
    for number in 0..55 {
        world.run_ok(&format!("cyborgy sessions start --agent mock --wait Task{number}."));
    }
    let titles = |path: &str| browser.page(&server, path).matches("<bdi>Task").count();
    assert!(browser.page(&server, "/").contains("skip=50"));
    assert_eq!(["/", "/?skip=50", "/?q=task5", "/?status=running"].map(titles), [50, 5, 6, 0]);

    for number in 0..105 {
        world.write_skill(&format!("skills/skill-{number}"), "Does things.");
    }
    world.write_skill("skills/deploy", "Deploys to Kubernetes.");
    world.run_ok("cyborgy skills install ../skills");
    let skills = |path: &str| browser.page(&server, path).matches("href=\"/skills/").count();
    assert_eq!(["/skills", "/skills?page=1", "/skills?q=kube"].map(skills), [100, 6, 1]);
}
