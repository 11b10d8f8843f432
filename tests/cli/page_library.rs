//! Tests the pages that edit skills, import notes, merge projects and make backups.

use rig::Server;

use crate::page_forms::post_twice;
use crate::pages::{add_member, sign_in_as_owner};

const WORKSPACE: &str = "example.com/acme/app";

#[test]
fn a_skill_is_written_edited_and_restored_and_a_stale_edit_is_refused() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    let new_skill = "name=ship&description=Ships: \"fast\" %23 1&instructions=One%0D%0ATwo";
    post_twice(&browser, &server, "/skills", new_skill);
    let show = || world.run_json("cyborgy skills show ship");
    assert_eq!(show()["description"], "Ships: \"fast\" # 1");
    let taken = browser.post(&server, "/skills", "name=ship&description=Other");
    assert!(taken.body.contains("already"), "{}", taken.body);

    let version = || show()["version"].as_str().unwrap().to_owned();
    let first_version = version();
    let add_file =
        |path: &str| format!("do=save&base_version={}&new_path={path}&text=%23!/bin/sh", version());
    post_twice(&browser, &server, "/skills/ship/edit", &add_file("bin/run.sh"));
    for (path, status) in [(".env", 400), ("../out", 400), ("bin", 409), ("bin/run.sh/x", 409)] {
        assert_eq!(
            browser.post(&server, "/skills/ship/edit", &add_file(path)).status,
            status,
            "{path}"
        );
    }
    let editor = "/skills/ship/edit?file=SKILL.md";
    assert!(browser.page(&server, editor).contains("One\nTwo"));
    let edit = |base: &str| {
        format!("do=save&base_version={base}&text=---%0Adescription: New%0A---%0AThree")
    };
    let stale = browser.post(&server, editor, &edit(&first_version));
    assert!(stale.body.contains("someone has changed this skill"), "{}", stale.body);
    post_twice(&browser, &server, editor, &edit(&version()));
    world.run_ok("cyborgy skills pull ship");
    assert!(world.read("app/ship/SKILL.md").contains("Three"));
    assert_eq!(world.read("app/ship/bin/run.sh"), "#!/bin/sh");

    let delete = format!("do=delete&base_version={}", version());
    assert_eq!(browser.post(&server, editor, &delete).status, 400);
    post_twice(&browser, &server, "/skills/ship/edit?file=bin/run.sh", &delete);
    assert!(!browser.page(&server, "/skills/ship").contains("run.sh"));
    let restore = format!("do=restore&version={first_version}&base_version={}", version());
    post_twice(&browser, &server, "/skills/ship", &restore);
    assert_eq!(version(), first_version);
}

#[test]
fn an_uploaded_file_of_notes_is_imported_as_the_command_would() {
    let server = Server::start();
    let (mut world, browser) = add_member(&server, "ana");
    world.set_env("CYBORGY_WORKSPACE", WORKSPACE);
    let upload = |name: &str, content: &str, replace: &str| {
        let fields = [("workspace", WORKSPACE), ("tags", ""), ("replace", replace)];
        browser.upload(&server, "/import-notes", &fields, ["file", name, content]).body
    };
    let import = |name, content| upload(name, content, "");
    world.write("app/CLAUDE.md", "- From the project\n");
    world.run_ok("cyborgy memory import CLAUDE.md");
    let saved_on_windows = "\u{feff}- Tests need Redis\r\n- Deploy on Mondays\r\n";
    assert!(import("CLAUDE.md", saved_on_windows).contains("CLAUDE.md: 2 notes, 2 new"));
    assert!(import("CLAUDE.md", saved_on_windows).contains("2 notes, 0 new"));
    assert!(!import("CLAUDE.md", "").contains("no longer there"));
    assert!(upload("CLAUDE.md", "- Tests need Redis\n", "on").contains("1 no longer there"));
    assert!(import("a.jsonl", "{\"text\": \"Lost\"}\n{").contains("a.jsonl: line 2"));
    assert!(import("notes.pdf", "Lost").contains("neither Markdown nor JSON Lines"));
    assert!(import("", "").contains("no file is chosen"));
    assert_eq!(
        world.json_column("cyborgy memory list", "text"),
        ["Tests need Redis", "From the project"]
    );
}

#[test]
fn a_merge_shares_private_notes_only_if_its_page_has_said_so() {
    let server = Server::start();
    let (mut world, browser) = add_member(&server, "ana");
    world.set_env("CYBORGY_WORKSPACE", "example.com/acme/old");
    world.run_ok("cyborgy memory add Private");
    world.run_ok("cyborgy mcp add docs --url https://example.com/old");
    world.set_env("CYBORGY_WORKSPACE", WORKSPACE);
    let path = format!("/project/merge?id={WORKSPACE}");
    assert!(!browser.page(&server, &path).contains("publish"));

    world.run_ok("cyborgy workspace share");
    assert_eq!(browser.post(&server, &path, "old=example.com/acme/old").status, 409);
    assert!(browser.page(&server, &path).contains("Your team can then read its 1 private note."));
    world.run_ok("cyborgy mcp add docs --url https://example.com/new");
    let refused = browser.post(&server, &path, "old=example.com/acme/old&publish=on").body;
    assert!(refused.contains("has its own MCP server"), "{refused}");
    world.run_ok("cyborgy mcp remove docs");
    post_twice(&browser, &server, &path, "old=example.com/acme/old&publish=on");
    assert!(world.run_ok("cyborgy mcp list").contains("example.com/old"));
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["Private"]);
}

#[test]
fn a_downloaded_dump_has_no_other_users_notes_and_restores_on_another_server() {
    let server = Server::start();
    let (ana_world, ana) = add_member(&server, "ana");
    ana_world.run_ok("cyborgy memory add PRIVATE --scope user");
    post_twice(&ana, &server, "/account", "do=add-instructions&name=~/rules.md&text=Be brief");
    assert_eq!(ana.post(&server, "/account", "do=add-instructions&name=~/rules.md").status, 400);
    assert!(!sign_in_as_owner(&server).page(&server, "/export").contains("PRIVATE"));
    let dump = ana.page(&server, "/export");

    let other_server = Server::start();
    let (world, browser) = add_member(&other_server, "ana");
    let import =
        |content: &str| browser.upload(&other_server, "/import", &[], ["file", "a.jsonl", content]);
    assert!(import("{}").body.contains("not a Cyborgy dump"));
    let cut_short = import(dump.trim_end().rsplit_once('\n').unwrap().0).body;
    assert!(cut_short.contains("cut short") && cut_short.contains("1 note"), "{cut_short}");
    assert!(import(&dump).body.contains("Added nothing. Already there:"));
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["PRIVATE"]);
    assert_eq!(world.json_column("cyborgy instructions list", "text"), ["Be brief"]);
    post_twice(&browser, &other_server, "/account", "do=remove-instructions&name=~/rules.md");
    assert!(world.json_column("cyborgy instructions list", "text").is_empty());
}

#[test]
fn an_edit_keeps_a_files_line_endings_and_a_cybo_is_made_on_its_page() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    world.write_skill("ship", "Ships.");
    world.write("ship/run.bat", "one\r\ntwo\r\n");
    let version = world.json_column("cyborgy skills install ../ship", "version").remove(0);
    let edit = format!("do=save&base_version={version}&text=one%0D%0Athree%0D%0A");
    post_twice(&browser, &server, "/skills/ship/edit?file=run.bat", &edit);
    world.run_ok("cyborgy skills pull ship");
    assert_eq!(world.read("app/ship/run.bat"), "one\r\nthree\r\n");

    post_twice(&browser, &server, "/cybos", "name=Atlas Two");
    let page = browser.send("GET", &format!("{}/cybos/atlas-two", server.url), "");
    let digest = page.form_field("base_digest");
    let save = format!("do=save&base_digest={digest}&name=Atlas&agent=codex&model=openai/gpt-5");
    assert_eq!(browser.post(&server, "/cybos/atlas-two", &save).status, 303);
    assert_eq!(world.json_column("cyborgy cybo list", "engine"), ["codex"]);
    assert_eq!(world.json_column("cyborgy cybo list", "model"), ["gpt-5"]);
    assert_eq!(browser.post(&server, "/cybos", "name=Atlas Two").status, 409);
}
