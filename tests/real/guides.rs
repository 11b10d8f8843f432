//! Follows the guides that need a server or a long run. Each test takes every command from its guide,
//! in order, so a guide cannot gain one that is not run. `manual.rs` runs the other pages' commands.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use rig::http::proxy;
use rig::{MockHttpServer, ModelReply, RunExt, Server, WebSession, World, eventually, repo_path};

use crate::checks::{IMPLEMENT_WELL, make_project};
use crate::driver::shell_tool_call;
use crate::manual::shell_lines;
use crate::{git_world, real_world};

/// The guides that are followed here.
pub const FOLLOWED_GUIDES: [&str; 3] = ["guides/team.md", "guides/phone.md", "guides/overnight.md"];

/// The address at which `serve` listens by default. Only one test can use it at a time.
static DEFAULT_ADDRESS: Mutex<&str> = Mutex::new("http://127.0.0.1:7420");

/// The commands of a guide that have not been run yet.
struct Guide(VecDeque<String>);

impl Guide {
    /// Reads a guide, and replaces the texts that it tells its reader to replace.
    fn read(name: &str, replacements: &[(&str, &str)]) -> Self {
        let mut markdown =
            std::fs::read_to_string(repo_path(&format!("docs/guides/{name}"))).unwrap();
        for (placeholder, value) in replacements {
            markdown = markdown.replace(placeholder, value);
        }
        Self(shell_lines(&markdown).into_iter().map(str::to_owned).collect())
    }

    /// Returns the next command, which must start with `start`.
    #[track_caller]
    fn take(&mut self, start: &str) -> String {
        let command = self.0.pop_front().unwrap();
        assert!(command.starts_with(start), "the guide's next command is `{command}`");
        command
    }

    /// Runs the next command in a shell. It must start with `start`, and succeed. Returns its output.
    #[track_caller]
    fn run(&mut self, world: &World, start: &str) -> String {
        let output =
            world.command("/bin/bash").args(["-c", &self.take(start)]).run().assert_success();
        (output.stdout + &output.stderr).trim().to_owned()
    }

    /// Runs the next command, which starts a server, in `world`.
    fn serve(&mut self, world: World) -> Server {
        Server::start_in(world, &self.take("cyborgy serve ")["cyborgy serve ".len()..])
    }

    #[track_caller]
    fn assert_finished(self) {
        assert!(self.0.is_empty(), "these commands were not run: {:?}", self.0);
    }
}

fn clone_of_project() -> World {
    let world = git_world();
    world.run_ok("git remote add origin https://example.com/acme/app");
    world
}

#[test]
fn the_team_guide_shares_a_note_and_a_role() {
    let address = DEFAULT_ADDRESS.lock().unwrap_or_else(PoisonError::into_inner);
    let public_url = proxy(&[&address], "");
    let mut guide = Guide::read("team.md", &[("https://cyborgy.example.com", &public_url)]);
    let mut server = guide.serve(World::with_local_store());
    let owners_browser = server.join_as_owner();

    let owner = clone_of_project();
    let login = guide.take("cyborgy login");
    assert!(owners_browser.run_device_login(&owner, &login, "approve").0);
    assert!(guide.run(&owner, "cyborgy whoami").contains(&public_url));

    let invitation = guide.run(&owner, "cyborgy users invite");
    let teammates_browser = WebSession::accept_invite(invitation.lines().next().unwrap());
    let teammate = clone_of_project();
    assert!(teammates_browser.run_device_login(&teammate, &login, "approve").0);

    guide.run(&owner, "cyborgy workspace share");
    guide.run(&owner, "cyborgy memory add");
    let found = guide.run(&teammate, "cyborgy memory search");
    assert!(found.contains("owner  Staging is reset"), "{found}");
    guide.run(&owner, "cyborgy roles create");
    assert!(guide.run(&teammate, "cyborgy roles list").contains("reviewer"));
    guide.assert_finished();
}

#[test]
fn the_phone_guide_leads_to_a_request_on_the_sessions_page() {
    let address = DEFAULT_ADDRESS.lock().unwrap_or_else(PoisonError::into_inner);
    let public_url = proxy(&[&address], "");
    let ntfy = MockHttpServer::start(|_, stream| MockHttpServer::reply(stream, "200 OK", "{}"));
    let replacements =
        [("https://cyborgy.example.com", &*public_url), ("https://ntfy.sh", &ntfy.url())];
    let mut guide = Guide::read("phone.md", &replacements);
    let (world, model) = real_world();
    let mut server = guide.serve(world);
    let phone = server.join_as_owner();
    let world = &server.world;

    // The guard stops the guide's worker if the test fails.
    guide.run(world, "cyborgy worker start");
    let _worker = world.start_worker("--name laptop");
    assert!(phone.page(&server, "/workers").contains("laptop"));
    guide.run(world, "cyborgy notify set");
    guide.run(world, "cyborgy notify test");
    assert_eq!(ntfy.take_requests().len(), 1);

    let command = "echo fixed >fix.txt";
    model.set_script([shell_tool_call("claude", command), ModelReply::Text("Fixed.".into())]);
    let output = guide.run(world, "cyborgy sessions start");
    let id = output.lines().next().unwrap();
    let is_notified = |request: &String| request.contains("needs+you") && request.contains(id);
    assert!(eventually(|| ntfy.take_requests().iter().any(is_notified)));
    assert!(phone.page(&server, &format!("/sessions/{id}")).contains("echo fixed &gt;fix.txt"));
    guide.assert_finished();
}

#[test]
fn the_overnight_guide_ends_with_the_verified_work_merged() {
    let world = make_project(IMPLEMENT_WELL);
    let mut guide = Guide::read("overnight.md", &[]);
    assert!(guide.run(&world, "cybervisor").contains("the mock does no work"));

    guide.run(&world, "nohup cybervisor");
    assert!(eventually(|| world.processes().is_empty()));
    assert!(world.read("home/overnight.log").contains("cybervisor/add-rate-limiting"));
    let status = guide.run(&world, "cybervisor status");
    assert!(status.starts_with("The pipeline succeeded, and its checks passed"), "{status}");

    assert!(guide.run(&world, "cybervisor report").contains("make test"));
    assert!(guide.run(&world, "cybervisor diff").contains("+echo feature"));
    guide.run(&world, "git merge");
    assert_eq!(world.read("app/feature.sh"), "echo feature\n");
    let status = world.run_ok("cybervisor status");
    assert!(status.contains("has been merged") && !status.contains("git merge"), "{status}");
    world.run("cybervisor undo").assert_failure(1, "git revert");
    guide.assert_finished();
}
