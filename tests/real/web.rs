//! Tests the web app in Chromium.
//!
//! If `CYBORGY_TEST_SCREENSHOTS` names a folder, the test that visits every page saves screenshots
//! of each page there.

use std::path::Path;

use rig::{
    Chromium, MockModel, ModelReply, PASSWORD, RunExt, Server, StoreSize, WebSession, World,
    eventually,
};
use serde_json::json;

use crate::commit_all;
use crate::driver::shell_tool_call;
use crate::sessions::world_with_agents;

/// HTML that blanks the page if the app fails to escape it.
const XSS_PAYLOAD: &str =
    "<img src=x onerror=document.body.remove()><script>document.body.remove()</script>";

/// The character that WebDriver sends as the Control key.
const CONTROL_KEY: char = '\u{e009}';
/// The character that WebDriver sends as the Enter key.
const ENTER_KEY: char = '\u{e007}';

pub const DESKTOP_WIDTH_PX: u32 = 1280;
pub const PHONE_WIDTH_PX: u32 = 390;

/// Starts Chromium, and signs it in to `server` as the owner.
pub fn signed_in_browser(server: &mut Server) -> Chromium {
    server.join_as_owner();
    let chromium = Chromium::start();
    chromium.open(&server.url);
    chromium.fill("name", "owner");
    chromium.fill("password", PASSWORD);
    chromium.click("Sign in");
    chromium.wait_for_text("h1", "Sessions");
    chromium
}

/// Returns a machine that uses `server`, and has `tests/rig/scripted-claude` as its Claude Code.
fn world_with_scripted_claude(server: &Server) -> World {
    let token = server.create_token("laptop --full");
    let (world, _model) = world_with_agents(&[], Some((server, &token)));
    world.with_scripted_claude()
}

/// Returns a machine that uses `server` and has the real Claude Code, together with its model.
fn world_with_real_claude(server: &Server) -> (World, MockModel) {
    let token = server.create_token("desk --full");
    world_with_agents(&["claude"], Some((server, &token)))
}

#[test]
fn a_user_starts_claude_approves_a_command_reads_the_answer_and_downloads_a_file() {
    let mut server = Server::start();
    let (world, model) = world_with_real_claude(&server);
    let chromium = signed_in_browser(&mut server);
    chromium.wait_for_text(".empty", "cyborgy worker start");
    let _worker = world.start_worker("--name desk");
    let has_reported_models =
        || world.run_json("cyborgy worker list")[0]["agents"][0]["models"].is_object();
    assert!(eventually(has_reported_models));

    let file_bytes: Vec<u8> = (0..300_000u32).map(|index| (index * 31 % 257) as u8).collect();
    let file_path = world.write("tmp/données 1.bin", &file_bytes);
    model.set_script([
        shell_tool_call("claude", "echo changed >>README.md"),
        ModelReply::tool_call("mcp__cyborgy__send_file_to_user", json!({"path": file_path})),
        ModelReply::Text("It is **done**.".into()),
    ]);
    chromium.click("New session");
    chromium.fill("prompt", "Change it");
    chromium.fill("model", "Haiku");
    chromium.click("Start session");
    chromium.wait_for_text(".request", "echo changed >>README.md");
    // A reload would clear this flag, so it later shows that the page was updated in place.
    chromium.eval("window.isSamePage = true");
    assert_eq!(world.read("app/README.md"), "An app.\n");

    chromium.click("Allow");
    chromium.wait_for_text(".markdown strong", "done");
    chromium.wait_for_text("#vitals", "idle");
    assert!(model.received("haiku"));
    assert!(chromium.text("#vitals").contains("context"));
    assert!(chromium.text("#vitals").contains('$'));

    chromium.wait_for_text("#files", "données 1.bin");
    assert_eq!(chromium.eval("window.isSamePage"), true);
    chromium.click("Download");
    let download_path = chromium.world.path("home/Downloads/données 1.bin");
    assert!(eventually(|| std::fs::read(&download_path).is_ok_and(|bytes| bytes == file_bytes)));

    // The second turn is sent from the keyboard, and is stopped while the model hangs.
    model.set_script([ModelReply::Hang]);
    chromium.fill("prompt", "Go on");
    chromium.type_keys(&format!("{CONTROL_KEY}{ENTER_KEY}"));
    assert!(eventually(|| model.received("Go on")));
    chromium.click("Stop");
    chromium.wait_for_text("#transcript", "The turn was cancelled");

    // The third turn switches to another agent.
    chromium.fill("agent", "mock");
    chromium.fill("prompt", "Review it");
    chromium.click("Send");
    chromium.wait_for_text("#transcript", "mock carries on in a fresh conversation");

    chromium.click("Changes");
    chromium.wait_for_text(".diff pre ins", "+changed");
    assert_eq!(chromium.take_console_errors(), json!([]));
}

#[test]
fn a_streamed_answer_arrives_complete_across_a_server_restart() {
    let mut server = Server::start();
    let world = world_with_scripted_claude(&server);
    let chromium = signed_in_browser(&mut server);
    let _worker = world.start_worker("");
    // The prompt `COUNT` makes the scripted Claude count to 100. It pauses after 10 until the file
    // `home/more` exists, and after 60 until `home/rest` exists.
    let id = world.run_ok("cyborgy sessions start --agent claude COUNT");
    chromium.open(&format!("{}/sessions/{id}", server.url));
    chromium.wait_for_text("#transcript", "9,10,");
    chromium.fill("prompt", "a draft");

    server.kill();
    world.write("home/more", "");
    chromium.wait_for_text("#offline:not([hidden])", "The connection is lost");
    assert!(is_in_plain_sight(&chromium, "#offline"));
    chromium.click("Send");
    chromium.wait_for_text(".composer .error", "The server did not answer");

    server.restart();
    chromium.wait_for_text("#transcript", "59,60,");
    assert!(eventually(|| chromium.eval("document.getElementById('offline').hidden") == true));
    world.write("home/rest", "");
    chromium.wait_for_text("#vitals", "idle");
    let expected_answer: String = (1..=100).map(|number| format!("{number},")).collect();
    assert_eq!(chromium.text(".markdown"), expected_answer);

    // The prompt that could not be sent is still in the form.
    chromium.click("Send");
    chromium.wait_for_text(".prompt", "a draft");
}

/// Returns whether the middle of an element is on the screen, with nothing in front of it.
fn is_in_plain_sight(chromium: &Chromium, selector: &str) -> bool {
    let script = format!(
        "(element => {{
            const box = element.getBoundingClientRect();
            const top = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
            return element.contains(top);
        }})(document.querySelector({}))",
        json!(selector)
    );
    chromium.eval(&script) == true
}

#[test]
fn a_phone_shows_the_conversation_first_and_follows_the_changes() {
    let mut server = Server::start();
    let (world, model) = world_with_real_claude(&server);
    world.write("app/README.md", "An app.\n");
    commit_all(&world);
    let chromium = signed_in_browser(&mut server);
    chromium.emulate(PHONE_WIDTH_PX, "light");
    let _worker = world.start_worker("");
    let table = format!("|{}\n|{}\n", " Configuration |".repeat(8), "-|".repeat(8));
    model.set_script([
        ModelReply::Text(table),
        shell_tool_call("claude", "seq 50000 >a-large.txt; echo SMALL >z.txt"),
        ModelReply::Text("Done.".to_owned()),
    ]);
    let id = world.run_ok("cyborgy sessions start --agent claude Compare");
    chromium.open(&format!("{}/sessions/{id}", server.url));
    chromium.wait_for_text(".markdown th", "Configuration");
    chromium.eval("scrollTo(0, 0)");
    assert!(is_in_plain_sight(&chromium, ".prompt"));
    let count_lines = "(range => (range.selectNodeContents(document.querySelector('.markdown th')), \
                       range.getClientRects().length))(new Range())";
    assert_eq!(chromium.eval(count_lines), 1);

    world.wait_for_session(&id, |session| session["status"] == "idle");
    world.run_ok(&format!("cyborgy sessions send {id} Write"));
    world.wait_for_session(&id, |session| session["status"] == "waiting");
    chromium.open(&format!("{}/sessions/{id}/changes", server.url));
    assert!(!chromium.text("#vitals").contains("idle"));
    world.run_ok(&format!("cyborgy sessions approve {id}"));
    chromium.wait_for_text("#vitals", "idle");
    chromium.wait_for_text("#fresh", "SMALL");
    chromium.wait_for_text("a.diff", "+50000");
    chromium.eval("document.querySelector('a.diff').click()");
    chromium.wait_for_text("main", "All files");

    // In the list, a path that is too long loses its start, and keeps the end that tells it apart.
    let folder = format!("{}the-end", "a-long-folder/".repeat(8));
    world.write(&format!("app/{folder}/file"), "");
    world.run_ok(&format!("cyborgy sessions start --agent mock --dir {folder} Hello"));
    chromium.open(&server.url);
    let is_end_shown = "(clip => {
        const [box, path] = [clip, clip.firstChild].map(node => node.getBoundingClientRect());
        return path.left < box.left && path.right <= box.right + 1;
    })([...document.querySelectorAll('.place .clip')].find(clip => clip.textContent.endsWith('the-end')))";
    assert_eq!(chromium.eval(is_end_shown), true);
}

/// Asserts that `selector` shows [`XSS_PAYLOAD`] as text, and that no tag became an element.
fn assert_payload_is_escaped(chromium: &Chromium, selector: &str) {
    chromium.wait_for_text(selector, XSS_PAYLOAD);
    assert_eq!(chromium.eval("document.querySelectorAll('main img, body script').length"), 0);
}

/// Imports a cybo whose soul contains HTML, and edits it in the browser. The edit must change the
/// stored cybo, and not the local file.
fn check_editing_a_cybo(world: &World, chromium: &Chromium) {
    let original_soul = format!("</textarea>{XSS_PAYLOAD}");
    world.run_ok("cybo init --name Atlas --engine mock");
    world.write("app/soul.md", &original_soul);
    world.run_ok("cyborgy cybo import");

    chromium.click("Cybos");
    chromium.click("Atlas");
    chromium.wait_for_text("h1", "Atlas");
    let soul_in_form = chromium.eval("document.querySelector('[name=soul]').value");
    assert_eq!(soul_in_form, world.read("app/soul.md"));

    chromium.fill("soul", "A new\nsoul");
    chromium.click("Save");
    chromium.wait_for_text("h1", "Cybos");
    assert_eq!(world.json_column("cyborgy cybo list", "soul"), ["A new\nsoul"]);
    assert_eq!(world.read("app/soul.md"), original_soul);
}

/// Spawns the cybo with HTML as its prompt, and checks that the session's page escapes it. The
/// browser must be on the list of cybos, and the worker must be named [`XSS_PAYLOAD`].
fn check_session_page_escapes_html(chromium: &Chromium) {
    chromium.click("Spawn");
    chromium.fill("prompt", XSS_PAYLOAD);
    chromium.click("Start session");
    chromium.wait_for_text("#facts", "atlas");
    for selector in [".prompt", ".markdown", "#facts"] {
        assert_payload_is_escaped(chromium, selector);
    }
    // The title is only the start of the prompt.
    chromium.wait_for_text("h1", &XSS_PAYLOAD[..70]);
}

/// Checks that HTML is escaped in both the name and the content of a file that an agent shows.
fn check_file_page_escapes_html(server: &Server, world: &World, chromium: &Chromium) {
    let file_name = "<img src=x onerror=alert(1)>\".html";
    world.write(&format!("app/{file_name}"), XSS_PAYLOAD);
    let result = world.connect_mcp().call("show_file", json!({"path": file_name}));
    let session_id = result["session"].as_str().unwrap();
    chromium.open(&format!("{}/sessions/{session_id}", server.url));
    chromium.click(file_name);
    assert_payload_is_escaped(chromium, "pre.card");
}

/// Adds a note that contains HTML, and then pins, edits, searches, forgets and restores it.
fn check_editing_a_note(world: &World, chromium: &Chromium) {
    world.run_ok(&format!("cyborgy memory add '{XSS_PAYLOAD}'"));
    chromium.click("Memory");
    assert_payload_is_escaped(chromium, ".note");
    chromium.click("Pin");
    chromium.wait_for_text(".note", "pinned");

    chromium.click("Edit");
    chromium.fill("text", " ");
    chromium.click("Save");
    chromium.wait_for_text(".note .error", "he note is empty");
    chromium.fill("text", "Tests need Redis");
    chromium.click("Save");
    chromium.wait_for_text(".note .text", "Tests need Redis");

    chromium.fill("q", &format!("postgres{ENTER_KEY}"));
    chromium.wait_for_text(".empty", "Nothing matches");
    chromium.fill("q", &format!("redis{ENTER_KEY}"));
    chromium.wait_for_text(".note", "Redis");

    chromium.click("Forget");
    chromium.wait_for_text("main", "The note is forgotten");
    assert!(world.json_column("cyborgy memory list", "text").is_empty());
    chromium.click("Undo");
    chromium.wait_for_text(".note", "pinned");
}

/// Installs the skill `ship`, and enables it for all workspaces from its page.
fn check_making_a_skill_global(world: &World, chromium: &Chromium) {
    world.write_skill("ship", "Ships it.");
    world.run_ok("cyborgy skills install ../ship");
    chromium.click("Skills");
    chromium.click("ship");
    chromium.click("Use in all my workspaces");
    chromium.wait_for_text("main", "Stop using everywhere");
}

/// Creates a role, a token and a user, each named `new`, and then removes the user.
fn check_creating_a_role_a_token_and_a_user(chromium: &Chromium) {
    for (page, form_title, submit_button, expected_text) in [
        ("Roles", "Add a role", "Create role", "Last changed by"),
        ("Tokens", "Create a token", "Create token", "cyb_"),
        ("Users", "Invite someone", "Make a link", "/join/"),
    ] {
        chromium.click(page);
        chromium.click(form_title);
        chromium.fill("name", "new");
        chromium.click(submit_button);
        chromium.wait_for_text("main", expected_text);
    }
    let invite_link = chromium.text(".secret");
    WebSession::accept_invite(&invite_link);
    chromium.click("Remove");
    chromium.wait_for_text(".rows", "removed");
}

/// Adds the skill `ship` to the role `new`. The first save must be refused, because the role was
/// changed elsewhere after its page was opened.
fn check_role_edit_conflict(server: &Server, world: &World, chromium: &Chromium) {
    let role_url = format!("{}/roles/new", server.url);
    chromium.open(&role_url);
    chromium.click("ship");
    world.run_ok("cyborgy roles edit new --instructions Theirs");
    chromium.click("Save");
    chromium.wait_for_text(".error", "has changed this since you opened it");

    chromium.open(&role_url);
    chromium.click("ship");
    chromium.click("Save");
    chromium.wait_for_text(".rows", "1 skill");
}

#[test]
fn the_library_and_the_notes_are_edited_and_all_text_stays_text() {
    let mut server = Server::start();
    let world = world_with_scripted_claude(&server);
    let chromium = signed_in_browser(&mut server);
    let _worker = world.start_worker(&format!("--name '{XSS_PAYLOAD}'"));

    // The order matters, because later steps use what earlier ones created.
    check_editing_a_cybo(&world, &chromium);
    check_session_page_escapes_html(&chromium);
    check_file_page_escapes_html(&server, &world, &chromium);
    check_editing_a_note(&world, &chromium);
    check_making_a_skill_global(&world, &chromium);
    check_creating_a_role_a_token_and_a_user(&chromium);
    check_role_edit_conflict(&server, &world, &chromium);
    assert_eq!(chromium.take_console_errors(), json!([]));
}

/// Gives every page something to show. Returns a name and a path for each page that shows one
/// particular item or search, as opposed to a plain list.
fn seed_all_pages(
    server: &Server,
    world: &World,
    model: &MockModel,
    chromium: &Chromium,
) -> Vec<(&'static str, String)> {
    seed_library(world);
    let run_id = seed_pipeline_run(world, model);

    // A screenshot of the run's page serves as the image that the agent sends to the user.
    chromium.open(&format!("{}/sessions/{run_id}", server.url));
    save_screenshot(world, chromium, &world.path("tmp/route.png"));
    let session_id = seed_waiting_session(world, model);
    chromium.open(&format!("{}/sessions/{session_id}", server.url));
    let transcript = chromium.text("#transcript");
    assert!(
        transcript.find("200 runs").unwrap() < transcript.find("Push it.").unwrap(),
        "a prompt that had to wait follows the answer before it"
    );

    world.run_ok("cyborgy sessions start --agent mock --wait Summarise last week");
    let file_ids = world.json_column("cyborgy files list", "id");
    for day in 1..=9 {
        let date = format!("2026-03-0{day}");
        let answer = "The test raced with the limiter's clock, which it now gets as an argument.";
        server.world.save_claude_turn(&date, &date, "Why is the rate limit test flaky?", answer);
    }
    let conversation_ids = server.world.json_column("cyborgy history list --all", "id");
    vec![
        ("session", format!("/sessions/{session_id}")),
        ("changes", format!("/sessions/{session_id}/changes")),
        ("comment", format!("/sessions/{session_id}/changes?file=src/limit.rs&line=2")),
        ("details", format!("/sessions/{session_id}#about")),
        ("select", "/?select=true".to_owned()),
        ("project", "/project?id=github.com/acme/api".to_owned()),
        ("api", "/apis/billing".to_owned()),
        ("run-changes", format!("/sessions/{run_id}/changes")),
        ("run", format!("/sessions/{run_id}")),
        ("image", format!("/files/{}", file_ids[0])),
        ("text", format!("/files/{}", file_ids[1])),
        ("operations", "/apis?q=invoice".to_owned()),
        ("forgotten", "/memory?forgotten=true".to_owned()),
        ("skill", "/skills/release".to_owned()),
        ("skill-editor", "/skills/release/edit?file=SKILL.md".to_owned()),
        ("add-skills", "/add-skills".to_owned()),
        ("new-run", "/pipelines/new".to_owned()),
        ("trust", "/trust".to_owned()),
        ("merge", "/project/merge?id=github.com/acme/other".to_owned()),
        ("usage", "/usage".to_owned()),
        ("history", "/history?q=flaky".to_owned()),
        ("conversation", format!("/history/{}", conversation_ids[0])),
        ("role", "/roles/reviewer".to_owned()),
        ("cybo", "/cybos/atlas".to_owned()),
    ]
}

/// Adds a cybo, a skill, a role, two notes, a user and an API, and commits a source file.
fn seed_library(world: &World) {
    world.write_skill("release", "Cut a release: bump the version, write the notes, tag and sign.");
    world.write("app/src/limit.rs", "pub fn allow(hits: u32) -> bool {\n    hits < 100\n}\n");
    world.write(
        "billing.yaml",
        "openapi: 3.1.0\ninfo: {title: Billing}\n\
         paths:\n  /invoices/{id}: {get: {summary: Look up an invoice}}",
    );
    for line in [
        "cybo init --name Atlas --role Planner --engine claude",
        "cyborgy cybo import",
        "cyborgy skills install ../release --global",
        "cyborgy roles create reviewer --skill release \
         --instructions 'Review only. Never edit files.'",
        "cyborgy memory add 'Tests need Redis on port 6380' --pin --tag tests",
        "cyborgy memory add 'Keep commits small, with an imperative subject' --scope user",
        "cyborgy users invite ci",
        "cyborgy apis add billing --spec ../billing.yaml --base-url https://billing.example",
    ] {
        world.run_ok(line);
    }
    world.run("cyborgy apis call billing get_invoices_by_id").assert_failure(1, "`id` is missing");
    commit_all(world);
}

/// Runs a pipeline in which one stage is retried and the review sends the work back once. Returns
/// the id of the run's session.
fn seed_pipeline_run(world: &World, model: &MockModel) -> String {
    world.write(
        "app/loop.yaml",
        r#"stages:
  - {name: Plan, command: "true"}
  - {name: Implement, command: "test -e tried || ! touch tried"}
  - name: Review
    prompt_template: Review it.
    contract: {routes: {approved: {next_stage: Verify}, changes: {next_stage: Implement}}}
  - {name: Verify, command: "echo 12 tests passed"}
"#,
    );
    let report_status = |status: &str| {
        let command =
            format!("echo 'status: {status}' >.cybervisor/contracts/artifacts/Review.yaml");
        shell_tool_call("claude", &command)
    };
    model.set_script([
        report_status("changes"),
        ModelReply::Text("The limit is not reset after a minute.".into()),
        report_status("approved"),
        ModelReply::Text("It is reset now.".into()),
    ]);
    world.run_ok("cybervisor 'Add rate limiting to the API' --config loop.yaml --agent claude");
    commit_all(world);
    world.json_column("cyborgy sessions list", "id").remove(0)
}

/// Starts a session whose first turn edits the source file and sends the user a report and
/// `tmp/route.png`. Its second turn is left waiting for approval. Returns the session's id.
fn seed_waiting_session(world: &World, model: &MockModel) -> String {
    world.write("tmp/report.md", "# Flaky test\n\n200 runs, no failure.\n");
    let send_file = |name: &str| {
        let input = json!({"path": format!("../tmp/{name}")});
        ModelReply::tool_call("mcp__cyborgy__send_file_to_user", input)
    };
    let answer = "The test raced with the limiter's clock. I changed two things:\n\n\
        - `allow` now takes the time as an argument\n\
        - the test passes a fixed one\n\n\
        ```rust\npub fn allow(hits: u32, now: Instant) -> bool\n```\n\n\
        It has passed **200 runs** in a row.";
    model.set_script([
        ModelReply::tool_call("Read", json!({"file_path": world.path("app/src/limit.rs")})),
        shell_tool_call("claude", "sed -i 's/u32/u32, now: Instant/' src/limit.rs"),
        send_file("report.md"),
        send_file("route.png"),
        ModelReply::Text(answer.into()),
        shell_tool_call("claude", "git push origin fix-flaky-test"),
    ]);
    let id = world.run_ok(
        "cyborgy sessions start --agent claude --fallback mock Fix the flaky rate limit test",
    );
    let wait_for_approval_request =
        || world.wait_for_session(&id, |session| session["status"] == "waiting");
    wait_for_approval_request();
    world.run_ok(&format!("cyborgy sessions approve {id}"));
    world.run_ok(&format!("cyborgy sessions send {id} Good. Push it."));
    wait_for_approval_request();
    id
}

/// Saves a PNG of the open page at `path`.
fn save_screenshot(world: &World, chromium: &Chromium, path: &Path) {
    // The test's temporary folder should not appear in a screenshot, so it is shown as `~/`.
    let root = json!(world.path("").to_str().unwrap());
    chromium.eval(&format!(
        "[...document.querySelectorAll('main *')]\
         .flatMap(e => [...e.childNodes])\
         .forEach(n => n.nodeValue &&= n.nodeValue.replace({root}, '~/'))"
    ));
    let mut decode = world.command("sh");
    decode.args(["-c", "base64 --decode >\"$0\""]).arg(path);
    decode.run_with_input(chromium.screenshot().as_bytes()).assert_success();
}

/// Returns the source of the accessibility checker axe-core, which is installed beside the agents.
fn read_axe_source(world: &World) -> String {
    let test_path = std::env::var("CYBORGY_TEST_PATH").unwrap();
    let npm_bin_dir = test_path.split(':').next().unwrap();
    world.read(format!("{npm_bin_dir}/../axe-core/axe.min.js"))
}

/// Asserts that the open page has no serious accessibility violation and does not scroll sideways,
/// in both themes and at both widths. axe-core must already be loaded into the page.
fn assert_accessible_and_fits(world: &World, chromium: &Chromium, page_name: &str) {
    for width in [DESKTOP_WIDTH_PX, PHONE_WIDTH_PX] {
        for theme in ["light", "dark"] {
            chromium.emulate(width, theme);
            if let Some(screenshot_dir) = std::env::var_os("CYBORGY_TEST_SCREENSHOTS") {
                // Only a session's page has a Stop button, and its newest content is at the bottom.
                chromium.eval("document.getElementById('stop') && scrollTo(0, 1e6)");
                let file_name = format!("{page_name}-{width}-{theme}.png");
                save_screenshot(world, chromium, &Path::new(&screenshot_dir).join(file_name));
            }
            let violations = chromium.eval(
                "axe.run({preload: false}).then(r => r.violations\
                 .filter(v => ['serious', 'critical'].includes(v.impact))\
                 .map(v => [v.id, v.nodes[0].html, v.nodes[0].failureSummary]))",
            );
            assert_eq!(violations, json!([]), "{page_name} at {width}, {theme}");
            let content_width = chromium.eval("document.documentElement.scrollWidth");
            assert_eq!(content_width, width, "{page_name} is too wide");
        }
    }
}

/// Asserts that the open page loaded resources only from `server`, and that its CSS and JavaScript
/// total between 10 and 60 kB.
fn assert_assets_are_local_and_small(server: &Server, chromium: &Chromium) {
    // Each entry is a URL and a size. The size is 0 for anything but CSS and JavaScript.
    let resources = chromium.eval(
        "performance.getEntriesByType('resource')\
         .map(r => [r.name, /\\.(css|js)\\?/.test(r.name) ? r.decodedBodySize : 0])",
    );
    let resources = resources.as_array().unwrap();
    for resource in resources {
        assert!(resource[0].as_str().unwrap().starts_with(&server.url));
    }
    let total_bytes: u64 = resources.iter().map(|resource| resource[1].as_u64().unwrap()).sum();
    assert!((10_000..60_000).contains(&total_bytes), "{resources:?}");
}

/// Registers a worker named `farm` that reports a quota and a fallback model list. No process is
/// behind it: the tests have no account with a quota, so the report is made up.
fn register_fake_worker(server: &Server, world: &World) {
    let quota_window = |name: &str, used_percent: u32| {
        json!({
            "name": name,
            "used_percent": used_percent,
            "remaining_percent": 100 - used_percent,
            "resets": "on Monday",
        })
    };
    let now = world.run_json("cyborgy worker list")[0]["seen_at"].take();
    let agent = json!({
        "name": "codex",
        "models": {
            "tool": "codex",
            "status": "fallback",
            "fetched_at": now,
            "models": [{"id": "m", "display_name": "Guessed"}],
        },
        "usage": {
            "name": "codex",
            "status": "known",
            "fetched_at": now,
            "windows": [quota_window("5 hours", 34), quota_window("weekly", 92)],
        },
    });
    let info = json!({
        "id": "f".repeat(16),
        "name": "farm",
        "device": "farm",
        "root": "/srv/builds",
        "home": "/",
    });
    let op = json!({
        "info": info,
        "capabilities": {"version": "0.1.0", "agents": [agent]},
        "instance": "f".repeat(16),
        "lease_seconds": 600,
    });
    let token = server.create_token("farm --full");
    assert_eq!(server.post_op(&token, "workers/register", op).status, 200);
}

/// Asserts that the pages show the quota and the models from [`register_fake_worker`].
fn assert_fake_worker_is_shown(server: &Server, chromium: &Chromium) {
    chromium.open(&format!("{}/workers", server.url));
    let quota_bars =
        chromium.eval("[...document.querySelectorAll('progress')].map(bar => bar.value)");
    assert_eq!(quota_bars, json!([34, 92]));

    chromium.open(&format!("{}/sessions/new", server.url));
    chromium.fill("worker", "farm");
    let options = chromium.eval(
        "[...document.querySelectorAll(':is([name=agent], [name=model]) option')].map(o => o.text)",
    );
    assert_eq!(options, json!(["Codex", "Default", "Guessed (fallback)"]));
}

/// Returns the name that screenshots and failure messages use for the page at `/{path}`.
fn page_name(path: &str) -> String {
    if path.is_empty() { "sessions".to_owned() } else { path.replace('/', "-") }
}

#[test]
fn every_page_is_accessible_lightweight_and_fits_in_both_themes_and_widths() {
    let mut server = Server::start();
    let (mut world, model) = world_with_real_claude(&server);
    world.set_env("CYBORGY_WORKSPACE", "github.com/acme/api");
    let chromium = signed_in_browser(&mut server);
    let axe_source = read_axe_source(&world);
    let check_page = |name: &str, path: &str| {
        chromium.open(&format!("{}{path}", server.url));
        // An indirect `eval` runs the source in the page's global scope.
        chromium.eval(&format!("void (0, eval)({})", json!(axe_source)));
        assert_accessible_and_fits(&world, &chromium, name);
        assert_assets_are_local_and_small(&server, &chromium);
        chromium.emulate(DESKTOP_WIDTH_PX, "light");
    };

    // While there is no data, each of these pages suggests a command to run.
    let list_paths = [
        "",
        "sessions/new",
        "projects",
        "pipelines",
        "workers",
        "memory",
        "skills",
        "roles",
        "cybos",
        "apis",
    ];
    for path in list_paths {
        check_page(&format!("empty-{}", page_name(path)), &format!("/{path}"));
        chromium.wait_for_text(".empty pre", "cyborgy ");
    }

    let worker = world.start_worker("--name desk");
    server.fill_store(&world, &StoreSize::LARGE);
    for (name, path) in seed_all_pages(&server, &world, &model, &chromium) {
        check_page(name, &path);
    }

    let session_id = &world.json_column("cyborgy sessions list", "id")[0];
    check_page("session", &format!("/sessions/{session_id}"));
    chromium.click("⋯");
    assert_accessible_and_fits(&world, &chromium, "message-options");

    register_fake_worker(&server, &world);
    for path in list_paths.iter().chain(&["tokens", "users", "account", "device", "missing"]) {
        check_page(&page_name(path), &format!("/{path}"));
    }
    assert_fake_worker_is_shown(&server, &chromium);

    drop(worker);
    chromium.click("Sign out");
    chromium.wait_for_text("h1", "Sign in");
    check_page("sign-in", "/");
    let join_link = server.world.run_ok("cyborgy users reset ci");
    check_page("join", join_link.strip_prefix(&server.url).unwrap());
    assert_eq!(chromium.take_console_errors(), json!([]));
}

#[test]
fn a_double_click_cannot_approve_the_next_request_and_a_draft_survives_navigation() {
    let mut server = Server::start();
    let world = world_with_scripted_claude(&server);
    let chromium = signed_in_browser(&mut server);
    let _worker = world.start_worker("");
    // The prompt `ASK` makes the scripted Claude request approval to run `make`.
    let id = world.run_ok("cyborgy sessions start --agent claude ASK");
    world.run_ok(&format!("cyborgy sessions send {id} ASK"));
    chromium.open(&format!("{}/sessions/{id}", server.url));
    chromium.wait_for_text(".request", "make");

    // The page ignores clicks for only a moment after a request appears. Polling could miss that
    // moment, so an observer records it.
    chromium.eval(
        "void new MutationObserver(() => \
         window.wasHeld ||= requests.inert && !!document.querySelector('.request'))\
         .observe(requests, {attributes: true})",
    );
    chromium.click("Allow");
    assert!(eventually(|| chromium.eval("window.wasHeld") == true));

    chromium.fill("prompt", "a draft");
    chromium.click("Changes");
    chromium.click("Conversation");
    assert!(eventually(|| chromium.eval("document.querySelector('textarea')?.value") == "a draft"));

    world.run_ok(&format!("cyborgy sessions remove {id} --force"));
    chromium.wait_for_text("h1", "Not found");
}

#[test]
fn a_held_prompt_is_run_or_dropped_from_its_page() {
    let mut server = Server::start();
    let world = world_with_scripted_claude(&server);
    let chromium = signed_in_browser(&mut server);
    let _worker = world.start_worker("");
    for (button, expected_outcome) in [("Run", "completed"), ("Drop", "cancelled")] {
        // The prompt `CRASH` makes the scripted Claude fail once the file `home/more` exists. The
        // prompt that is queued behind the failed turn is then held.
        let id = world.run_ok("cyborgy sessions start --agent claude CRASH");
        world.run_ok(&format!("cyborgy sessions send {id} queued"));
        world.write("home/more", "");
        chromium.open(&format!("{}/sessions/{id}", server.url));
        chromium.wait_for_text("#held", "1 prompt is held");

        chromium.click(button);
        assert!(eventually(|| world.session(&id)["held_turns"] == 0), "{button}");
        let outcomes = world.event_values(&id, "turn_ended", "/outcome/status");
        assert_eq!(outcomes, ["failed", expected_outcome]);
        std::fs::remove_file(world.path("home/more")).unwrap();
    }
}
