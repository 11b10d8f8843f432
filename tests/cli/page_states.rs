//! Tests that each state which a page shows is the true one.

use rig::{Server, USAGE_LIMIT_SCRIPT};
use serde_json::json;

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
    assert!(page.contains("<time class=\"local\"") && page.contains(">TIME</th>"), "{page}");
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

#[test]
fn a_prompt_that_was_queued_before_many_tool_calls_is_still_shown() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    world.install_pipeline_agent(
        r#"until [ -e ~/go ]; do /bin/sleep 0.02; done
        for n in $(/usr/bin/seq 80); do
            echo '{"type":"assistant","message":{"content":[{"type":"tool_use","id":"t'$n'","name":"Read","input":{}}]}}'
        done
        /bin/sleep 600"#,
    );
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude Work");
    world.wait_for_session(&id, |session| session["status"] == "running");
    world.run_ok(&format!("cyborgy sessions send {id} LATER"));
    world.write("home/go", "");
    world.wait_for_session(&id, |session| session["events"].as_u64() > Some(82));
    let page = browser.page(&server, &format!("/sessions/{id}"));
    assert!(page.contains("queued\">LATER") && page.contains(">Earlier<"), "{page}");
}

#[test]
fn a_withdrawn_prompt_does_not_count_as_held() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    world.install_pipeline_agent("until [ -e ~/go ]; do /bin/sleep 0.02; done; echo '{\"type\":\"result\",\"is_error\":true,\"result\":\"No\"}'; exit");
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude Work");
    for prompt in ["Two", "Three", "Four"] {
        world.run_ok(&format!("cyborgy sessions send {id} {prompt}"));
    }
    world.write("home/go", "");
    world.wait_for_session(&id, |session| session["held_turns"] == 3);
    let path = format!("/sessions/{id}");
    for (turn, text) in [(3, "2 prompts are held"), (2, "1 prompt is held")] {
        browser.post(&server, &path, &format!("do=withdraw&turn={turn}"));
        assert!(browser.page(&server, &path).contains(text));
    }
}

#[test]
fn notes_are_paged_with_nothing_left_out() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    let note = |number| {
        format!("{}\n", json!({"text": format!("Fact {number}"), "pinned": number % 2 == 0}))
    };
    world.write("notes.jsonl", (0..250).map(note).collect::<String>());
    world.run_ok("cyborgy memory import ../notes.jsonl");
    for (first_path, link) in [("/memory", "Older"), ("/memory?q=fact", "Next")] {
        let mut path = Some(first_path.to_owned());
        let mut seen = Vec::new();
        while let Some(page) = path.map(|path| browser.page(&server, &path)) {
            let texts = page.split("class=\"text\">Fact ").skip(1);
            seen.extend(texts.map(|rest| rest.split('<').next().unwrap().parse::<u32>().unwrap()));
            let before_link = page.split_once(&format!("\">{link}</a>")).map(|parts| parts.0);
            path = before_link.map(|html| html.rsplit('"').next().unwrap().replace("&amp;", "&"));
        }
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..250), "{first_path}");
    }
}

#[test]
fn a_prompt_is_refused_until_a_spent_budget_is_raised_far_enough() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    world.install_pipeline_agent("say Done");
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude --max-tokens 5 Work");
    world.run(&format!("cyborgy sessions send {id} --wait More"));
    world.run(&format!("cyborgy sessions release {id}"));
    world.wait_for_session(&id, |session| session["status"] == "idle");
    let path = format!("/sessions/{id}");
    let page = browser.page(&server, &path);
    assert!(
        page.contains("The budget is spent") && page.contains("<time class=\"local\""),
        "{page}"
    );
    let send =
        |cap| browser.post(&server, &path, &format!("do=send&prompt=LAST&max_tokens={cap}")).status;
    assert_eq!(["", "6", "1k"].map(send), [409, 409, 303]);
    assert!(rig::eventually(|| world.prompts().concat().contains("LAST")));
}

#[test]
fn a_projects_many_skills_are_searched_on_its_page() {
    let server = Server::start();
    let (mut world, browser) = add_member(&server, "ana");
    world.set_env("CYBORGY_WORKSPACE", "app");
    for number in 0..40 {
        world.write_skill(&format!("library/skill-{number:02}"), "Does a thing.");
    }
    world.run_ok("cyborgy skills install ../library");
    assert_eq!(browser.post(&server, "/project?id=app", "do=disable&skill=skill-38").status, 303);
    let page = browser.page(&server, "/project?id=app");
    assert!(!page.contains("skill-39") && page.contains("the others that are enabled"), "{page}");
    let page = browser.page(&server, "/project?id=app&q=LL-3");
    assert!(
        page.contains("Disable skill-39") && page.contains("<option value=\"skill-38\""),
        "{page}"
    );
}
