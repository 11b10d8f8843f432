//! The web app, in Chromium. With `CYBORGY_TEST_SCREENSHOTS` set to a folder, the tour saves a picture of each page there.

use rig::{Browser, Chromium, PASSWORD, Run, Server, Step, World, eventually};
use serde_json::json;

use crate::driver::shell;
use crate::sessions::machine;

const MARKUP: &str =
    "<img src=x onerror=document.body.remove()><script>document.body.remove()</script>";

pub fn signed_in_browser(server: &mut Server) -> Chromium {
    server.join_as_owner();
    let chromium = Chromium::start();
    chromium.open(&server.url);
    chromium.fill("name", "owner");
    chromium.fill("password", PASSWORD);
    chromium.press("Sign in");
    chromium.sees("h1", "Sessions");
    chromium
}

fn scripted(server: &Server) -> World {
    machine(&[], Some((server, &server.token("laptop --full")))).0.with_scripted_claude()
}

#[test]
fn a_user_starts_claude_approves_a_command_reads_the_answer_and_downloads_a_file() {
    let mut server = Server::start();
    let (world, model) = machine(&["claude"], Some((&server, &server.token("desk --full"))));
    let chromium = signed_in(&mut server);
    chromium.sees(".empty", "cyborgy worker start");
    let _worker = world.worker("--name desk");
    assert!(eventually(|| world.json("cyborgy worker list")[0]["agents"][0]["models"].is_object()));

    let bytes = Vec::from_iter((0..300_000u32).map(|n| (n * 31 % 257) as u8));
    world.write("tmp/données 1.bin", &bytes);
    model.script([
        shell("claude", "echo changed >>README.md"),
        Step::call(
            "mcp__cyborgy__send_file_to_user",
            json!({"path": world.path("tmp/données 1.bin")}),
        ),
        Step::Say("It is **done**.".into()),
    ]);
    chromium.press("New session");
    chromium.fill("prompt", "Change it");
    chromium.fill("model", "Haiku");
    chromium.press("Start session");
    chromium.sees(".request", "echo changed >>README.md");
    chromium.eval("window.isSamePage = true");
    assert_eq!(world.read("app/README.md"), "An app.\n");
    chromium.press("Allow");
    chromium.sees(".markdown strong", "done");
    chromium.sees("#vitals", "idle");
    assert!(
        model.received("haiku")
            && chromium.text("#vitals").contains("context")
            && chromium.text("#vitals").contains('$')
    );

    chromium.sees("#files", "données 1.bin");
    assert_eq!(chromium.eval("window.isSamePage"), true);
    chromium.press("Download");
    assert!(eventually(|| std::fs::read(chromium.world.path("home/Downloads/données 1.bin"))
        .is_ok_and(|got| got == bytes)));

    model.script([Step::Hang]);
    chromium.fill("prompt", "Go on");
    chromium.type_keys("\u{e009}\u{e007}");
    assert!(eventually(|| model.received("Go on")));
    chromium.press("Stop");
    chromium.sees("#transcript", "The turn was cancelled");
    chromium.fill("agent", "mock");
    chromium.fill("prompt", "Review it");
    chromium.press("Send");
    chromium.sees("#transcript", "mock carries on in a fresh conversation");
    chromium.press("Changes");
    chromium.sees(".diff pre ins", "+changed");
    assert_eq!(chromium.complaints(), json!([]));
}

#[test]
fn an_answer_streams_in_whole_across_a_restart_of_the_server() {
    let mut server = Server::start();
    let world = scripted(&server);
    let chromium = signed_in(&mut server);
    let _worker = world.worker("");
    chromium.open(&format!(
        "{}/sessions/{}",
        server.url,
        world.ok("cyborgy sessions start --agent claude COUNT")
    ));
    chromium.sees("#transcript", "9,10,");
    chromium.fill("prompt", "a draft");
    server.kill();
    world.write("home/more", "");
    chromium.sees("#offline:not([hidden])", "The connection is lost");
    chromium.press("Send");
    chromium.sees(".composer .error", "The server did not answer");
    server.restart();
    chromium.sees("#transcript", "59,60,");
    world.write("home/rest", "");
    chromium.sees("#vitals", "idle");
    assert_eq!(
        chromium.text(".markdown"),
        (1..=100).map(|number| format!("{number},")).collect::<String>()
    );
    chromium.press("Send");
    chromium.sees(".prompt", "a draft");
}

#[test]
fn the_library_and_the_notes_are_edited_and_all_text_stays_text() {
    let mut server = Server::start();
    let world = scripted(&server);
    let chromium = signed_in(&mut server);
    let _worker = world.worker(&format!("--name '{MARKUP}'"));
    let shows_markup = |selector: &str| {
        chromium.sees(selector, MARKUP);
        assert_eq!(chromium.eval("document.querySelectorAll('main img, body script').length"), 0);
    };
    world.ok("cybo init --name Atlas --engine mock");
    world.write("app/soul.md", format!("</textarea>{MARKUP}"));
    world.ok("cyborgy cybo import");
    chromium.press("Cybos");
    chromium.press("Atlas");
    chromium.sees("h1", "Atlas");
    assert_eq!(
        chromium.eval("document.querySelector('[name=soul]').value"),
        world.read("app/soul.md")
    );
    chromium.fill("soul", "A new\nsoul");
    chromium.press("Save");
    chromium.sees("h1", "Cybos");
    assert_eq!(
        (world.column("cyborgy cybo list", "soul"), world.read("app/soul.md")),
        (vec!["A new\nsoul".to_owned()], format!("</textarea>{MARKUP}"))
    );

    chromium.press("Spawn");
    chromium.fill("prompt", MARKUP);
    chromium.press("Start session");
    chromium.sees("#facts", "atlas");
    [".prompt", ".markdown", "#facts"].into_iter().for_each(shows_markup);
    chromium.sees("h1", &MARKUP[..70]);
    let name = "<img src=x onerror=alert(1)>\".html";
    world.write(&format!("app/{name}"), MARKUP);
    let session = world.mcp().call("show_file", json!({"path": name}))["session"].take();
    chromium.open(&format!("{}/sessions/{}", server.url, session.as_str().unwrap()));
    chromium.press(name);
    shows_markup("pre.card");

    world.ok(&format!("cyborgy memory add '{MARKUP}'"));
    chromium.press("Memory");
    shows_markup(".note");
    chromium.press("Pin");
    chromium.sees(".note", "pinned");
    chromium.press("Edit");
    chromium.fill("text", " ");
    chromium.press("Save");
    chromium.sees(".note .error", "he note is empty");
    chromium.fill("text", "Tests need Redis");
    chromium.press("Save");
    chromium.sees(".note .text", "Tests need Redis");
    chromium.fill("q", "postgres\u{e007}");
    chromium.sees(".empty", "Nothing matches");
    chromium.fill("q", "redis\u{e007}");
    chromium.sees(".note", "Redis");
    chromium.press("Forget");
    chromium.sees("main", "The note is forgotten");
    assert!(world.column("cyborgy memory list", "text").is_empty());
    chromium.press("Undo");
    chromium.sees(".note", "pinned");

    world.write_skill("ship", "Ships it.");
    world.ok("cyborgy skills install ../ship");
    for step in ["Skills", "ship", "Use in all my workspaces"] {
        chromium.press(step);
    }
    chromium.sees("main", "Stop using everywhere");
    for (page, form, submit, shown) in [
        ("Roles", "Add a role", "Create role", "Last changed by"),
        ("Tokens", "Create a token", "Create token", "cyb_"),
        ("Users", "Invite someone", "Make a link", "/join/"),
    ] {
        chromium.press(page);
        chromium.press(form);
        chromium.fill("name", "new");
        chromium.press(submit);
        chromium.sees("main", shown);
    }
    Browser::join(&chromium.text(".secret"));
    chromium.press("Remove");
    chromium.sees(".rows", "removed");
    chromium.open(&format!("{}/roles/new", server.url));
    chromium.press("ship");
    world.ok("cyborgy roles edit new --instructions Theirs");
    chromium.press("Save");
    chromium.sees(".error", "has changed this since you opened it");
    chromium.open(&format!("{}/roles/new", server.url));
    chromium.press("ship");
    chromium.press("Save");
    chromium.sees(".rows", "1 skill");
    assert_eq!(chromium.complaints(), json!([]));
}

/// Gives every page something to show, and answers the paths of those that have an id.
fn furnish(
    server: &Server,
    world: &World,
    model: &rig::Model,
    chromium: &Chromium,
) -> Vec<(&'static str, String)> {
    world.write_skill("release", "Cut a release: bump the version, write the notes, tag and sign.");
    world.write("app/src/limit.rs", "pub fn allow(hits: u32) -> bool {\n    hits < 100\n}\n");
    world.write(
        "billing.yaml",
        "openapi: 3.1.0\ninfo: {title: Billing}\npaths:\n  /invoices/{id}: {get: {summary: Look up an invoice}}",
    );
    for line in [
        "cybo init --name Atlas --role Planner --engine claude",
        "cyborgy cybo import",
        "cyborgy skills install ../release --global",
        "cyborgy roles create reviewer --skill release --instructions 'Review only. Never edit files.'",
        "cyborgy memory add 'Tests need Redis on port 6380' --pin --tag tests",
        "cyborgy memory add 'Keep commits small, with an imperative subject' --scope user",
        "cyborgy users invite ci",
        "cyborgy apis add billing --spec ../billing.yaml --base-url https://billing.example",
    ] {
        world.ok(line);
    }
    world.run("cyborgy apis call billing get_invoices_by_id").failed(1, "`id` is missing");
    crate::commit_all(world);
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
    let review = |status: &str, said: &str| {
        [
            shell(
                "claude",
                &format!("echo 'status: {status}' >.cybervisor/contracts/artifacts/Review.yaml"),
            ),
            Step::Say(said.into()),
        ]
    };
    model.script(
        [
            review("changes", "The limit is not reset after a minute."),
            review("approved", "It is reset now."),
        ]
        .concat(),
    );
    world.ok("cybervisor 'Add rate limiting to the API' --config loop.yaml --agent claude");
    crate::commit_all(world);
    let run = world.column("cyborgy sessions list", "id").remove(0);

    chromium.open(&format!("{}/sessions/{run}", server.url));
    save_screenshot(world, chromium, &world.path("tmp/route.png"));
    world.write("tmp/report.md", "# Flaky test\n\n200 runs, no failure.\n");
    let send = |name: &str| {
        Step::call("mcp__cyborgy__send_file_to_user", json!({"path": format!("../tmp/{name}")}))
    };
    let answer = "The test raced with the limiter's clock. I changed two things:\n\n- `allow` now takes the time as an argument\n- the test passes a fixed one\n\n\
        ```rust\npub fn allow(hits: u32, now: Instant) -> bool\n```\n\nIt has passed **200 runs** in a row.";
    model.script([
        Step::call("Read", json!({"file_path": world.path("app/src/limit.rs")})),
        shell("claude", "sed -i 's/u32/u32, now: Instant/' src/limit.rs"),
        send("report.md"),
        send("route.png"),
        Step::Say(answer.into()),
        shell("claude", "git push origin fix-flaky-test"),
    ]);
    let id = world
        .ok("cyborgy sessions start --agent claude --fallback mock Fix the flaky rate limit test");
    let waits = || world.session_once(&id, |session| session["status"] == "waiting");
    waits();
    world.ok(&format!("cyborgy sessions approve {id}"));
    world.ok(&format!("cyborgy sessions send {id} Good. Push it."));
    waits();
    chromium.open(&format!("{}/sessions/{id}", server.url));
    let talk = chromium.text("#transcript");
    assert!(
        talk.find("200 runs").unwrap() < talk.find("Push it.").unwrap(),
        "a prompt that had to wait follows the answer before it"
    );
    world.ok("cyborgy sessions start --agent mock --wait Summarise last week");
    let files = world.column("cyborgy files list", "id");
    vec![
        ("session", format!("/sessions/{id}")),
        ("changes", format!("/sessions/{id}/changes")),
        ("run", format!("/sessions/{run}")),
        ("image", format!("/files/{}", files[0])),
        ("text", format!("/files/{}", files[1])),
        ("operations", "/apis?q=invoice".to_owned()),
        ("skill", "/skills/release".to_owned()),
        ("role", "/roles/reviewer".to_owned()),
        ("cybo", "/cybos/atlas".to_owned()),
    ]
}

fn save_screenshot(world: &World, chromium: &Chromium, path: &std::path::Path) {
    // A picture has no business with the test's own folder.
    let root = json!(world.path("").to_str().unwrap());
    chromium.eval(&format!(
        "[...document.querySelectorAll('main *')].flatMap(e => [...e.childNodes]).forEach(n => n.nodeValue &&= n.nodeValue.replace({root}, '~/'))"
    ));
    world
        .command("sh")
        .args(["-c", "base64 --decode >\"$0\""])
        .arg(path)
        .run_with_input(chromium.screenshot().as_bytes())
        .succeeded();
}

#[test]
fn every_page_is_accessible_light_and_fits_in_both_themes_and_widths() {
    let mut server = Server::start();
    let (mut world, model) = machine(&["claude"], Some((&server, &server.token("desk --full"))));
    world.set("CYBORGY_WORKSPACE", "github.com/acme/api");
    let chromium = signed_in(&mut server);
    let modules = std::env::var("CYBORGY_TEST_PATH").unwrap().split(':').next().unwrap().to_owned();
    let axe = world.read(format!("{modules}/../axe-core/axe.min.js"));
    let inspect = |name: &str, path: &str| {
        chromium.open(&format!("{}{path}", server.url));
        chromium.eval(&format!("void (0, eval)({})", json!(axe)));
        for (width, theme) in [(1280, "light"), (1280, "dark"), (390, "light"), (390, "dark")] {
            chromium.emulate(width, theme);
            if let Some(folder) = std::env::var_os("CYBORGY_TEST_SCREENSHOTS") {
                chromium.eval("document.getElementById('stop') && scrollTo(0, 1e6)");
                save_screenshot(
                    &world,
                    &chromium,
                    &std::path::Path::new(&folder).join(format!("{name}-{width}-{theme}.png")),
                );
            }
            let violations = chromium.eval(
                "axe.run({preload: false}).then(r => r.violations.filter(v => ['serious', 'critical'].includes(v.impact)).map(v => [v.id, v.nodes[0].html, v.nodes[0].failureSummary]))",
            );
            assert_eq!(violations, json!([]), "{name} at {width}, {theme}");
            assert_eq!(
                chromium.eval("document.documentElement.scrollWidth"),
                width,
                "{name} is too wide"
            );
        }
        let loaded = chromium.eval(
            "performance.getEntriesByType('resource').map(r => [r.name, /\\.(css|js)\\?/.test(r.name) ? r.decodedBodySize : 0])"
        );
        let loaded = loaded.as_array().unwrap();
        assert!(
            loaded.iter().all(|resource| resource[0].as_str().unwrap().starts_with(&server.url))
        );
        assert!(
            (10_000..60_000).contains(
                &loaded.iter().map(|resource| resource[1].as_u64().unwrap()).sum::<u64>()
            ),
            "{loaded:?}"
        );
        chromium.emulate(1280, "light");
    };

    let lists =
        ["", "sessions/new", "pipelines", "workers", "memory", "skills", "roles", "cybos", "apis"];
    let name =
        |path: &str| if path.is_empty() { "sessions".to_owned() } else { path.replace('/', "-") };
    for path in lists {
        inspect(&format!("empty-{}", name(path)), &format!("/{path}"));
        chromium.sees(".empty pre", "cyborgy ");
    }
    let worker = world.worker("--name desk");
    furnish(&server, &world, &model, &chromium).iter().for_each(|(name, path)| inspect(name, path));

    // No account is at hand that has a quota, so a second worker only claims one.
    let window = |name: &str, used: u32| {
        json!({
            "name": name,
            "used_percent": used,
            "remaining_percent": 100 - used,
            "resets": "on Monday",
        })
    };
    let now = world.json("cyborgy worker list")[0]["seen_at"].take();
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
            "windows": [window("5 hours", 34), window("weekly", 92)],
        },
    });
    let place = json!({
        "id": "f".repeat(16),
        "name": "farm",
        "device": "farm",
        "root": "/srv/builds",
        "home": "/",
    });
    let op = json!({
        "info": place,
        "capabilities": {"version": "0.1.0", "agents": [agent]},
        "instance": "f".repeat(16),
        "lease_seconds": 600,
    });
    assert_eq!(server.post(&server.token("farm --full"), "workers/register", op).status, 200);
    for path in lists.iter().chain(&["tokens", "users", "device", "missing"]) {
        inspect(&name(path), &format!("/{path}"));
    }
    chromium.open(&format!("{}/workers", server.url));
    assert_eq!(
        chromium.eval("[...document.querySelectorAll('progress')].map(bar => bar.value)"),
        json!([34, 92])
    );
    chromium.open(&format!("{}/sessions/new", server.url));
    chromium.fill("worker", "farm");
    assert_eq!(
        chromium.eval(
            "[...document.querySelectorAll(':is([name=agent], [name=model]) option')].map(o => o.text)"
        ),
        json!(["Codex", "Default", "Guessed (fallback)"]),
    );

    drop(worker);
    chromium.press("Sign out");
    chromium.sees("h1", "Sign in");
    inspect("sign-in", "/");
    inspect("join", server.world.ok("cyborgy users reset ci").strip_prefix(&server.url).unwrap());
    assert_eq!(chromium.complaints(), json!([]));
}

#[test]
fn a_second_click_allows_nothing_unread_and_a_draft_outlasts_the_page() {
    let mut server = Server::start();
    let world = scripted(&server);
    let chromium = signed_in(&mut server);
    let _worker = world.worker("");
    let id = world.ok("cyborgy sessions start --agent claude ASK");
    world.ok(&format!("cyborgy sessions send {id} ASK"));
    chromium.open(&format!("{}/sessions/{id}", server.url));
    chromium.sees(".request", "make");
    chromium.eval(
        "void new MutationObserver(() => window.wasHeld ||= requests.inert && !!document.querySelector('.request')).observe(requests, {attributes: true})"
    );
    chromium.press("Allow");
    assert!(eventually(|| chromium.eval("window.wasHeld") == true));

    chromium.fill("prompt", "a draft");
    chromium.press("Changes");
    chromium.press("Conversation");
    assert!(eventually(|| chromium.eval("document.querySelector('textarea')?.value") == "a draft"));
    world.ok(&format!("cyborgy sessions remove {id} --force"));
    chromium.sees("h1", "Not found");
}

#[test]
fn a_held_prompt_is_run_or_dropped_from_its_page() {
    let mut server = Server::start();
    let world = scripted(&server);
    let chromium = signed_in(&mut server);
    let _worker = world.worker("");
    for (button, ending) in [("Run", "completed"), ("Drop", "cancelled")] {
        let id = world.ok("cyborgy sessions start --agent claude CRASH");
        world.ok(&format!("cyborgy sessions send {id} queued"));
        world.write("home/more", "");
        chromium.open(&format!("{}/sessions/{id}", server.url));
        chromium.sees("#held", "1 prompt is held");
        chromium.press(button);
        assert!(rig::eventually(|| world.session(&id)["held_turns"] == 0), "{button}");
        assert_eq!(world.of_events(&id, "turn_ended", "/outcome/status"), ["failed", ending]);
        std::fs::remove_file(world.path("home/more")).unwrap();
    }
}
