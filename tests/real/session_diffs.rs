//! Tests which changes a session shows, and that a refused removal leaves no trace in it.
//!
//! For the prompt `SCRIPT`, `tests/rig/scripted-claude` runs the shell script in `~/script`.

use rig::{Server, World};
use serde_json::json;

use crate::worktrees::shell_in;

/// Commits a new file whose name and content are `$1`.
const COMMIT_FUNCTION: &str =
    "commit() { echo \"$1\" >\"$1\"; git add \"$1\"; git commit -qm \"$1\"; }";

/// A server, and a client whose folder is a Git repository with one commit.
struct Project {
    server: Server,
    token: String,
    world: World,
}

impl Project {
    fn new() -> Self {
        let server = Server::start();
        let token = server.create_token("reader --full");
        let mut world = server.new_client("worker --full").with_scripted_claude();
        world.append_to_path("/usr/bin:/bin");
        world.write("home/.gitconfig", "[user]\nname = Test\nemail = test@example.com");
        world.write("home/.cyborgy/config.toml", "[worker]\nallowed_dirs = [\"/\"]");
        let project = Self { server, token, world };
        project.shell(".", "git init -q -b main; mkdir sub; commit sub/FIRST");
        project
    }

    fn shell(&self, dir: &str, script: &str) -> String {
        shell_in(&self.world, dir, &format!("{COMMIT_FUNCTION}\n{script}"))
    }

    /// Has the agent run `script` in a turn of `command`, which is a `start` or a `send`.
    fn run_turn(&self, command: &str, script: &str) {
        self.world.write("home/script", format!("{COMMIT_FUNCTION}\n{script}"));
        self.world.run_ok(&format!("cyborgy sessions {command} --wait SCRIPT"));
    }

    fn latest_session_id(&self) -> String {
        self.world.json_column("cyborgy sessions list", "id").remove(0)
    }

    /// Returns the names of the files in a session's diff, sorted.
    fn changed_files(&self, id: &str) -> Vec<String> {
        let response = self.server.post_op(&self.token, "sessions/diff", json!({"session": id}));
        let diff = response.json()[0].as_str().unwrap().to_owned();
        let headers = diff.lines().filter_map(|line| line.strip_prefix("diff --git a/"));
        let mut names: Vec<_> =
            headers.map(|paths| paths.split(' ').next().unwrap().to_owned()).collect();
        names.sort();
        names
    }
}

#[test]
fn a_worktrees_diff_is_against_its_base_whatever_the_main_checkout_does() {
    let project = Project::new();
    project.shell(".", "git branch old; commit THEIRS");
    let _worker = project.world.start_worker("");
    project.run_turn("start --agent claude --worktree", "commit AGENTS");
    let id = project.latest_session_id();

    project.shell(".", "git checkout -q old");
    project.run_turn(&format!("send {id}"), "echo new >UNTRACKED");
    assert_eq!(project.changed_files(&id), ["AGENTS", "UNTRACKED"]);

    // Nor does the agent's work vanish when the main checkout has merged it.
    project.shell(".", &format!("git checkout -q main; git merge -q cyborgy/{id}"));
    project.run_turn(&format!("send {id}"), "true");
    assert_eq!(project.changed_files(&id), ["AGENTS", "UNTRACKED"]);
}

#[test]
fn a_session_in_a_linked_worktree_or_a_subfolder_shows_the_agents_work_in_the_whole_tree() {
    let project = Project::new();
    project.shell(".", "git worktree add -q -b feature ../linked; cd ../linked; commit THEIRS");
    let _worker = project.world.start_worker("");
    for (index, worktree_option) in ["--worktree", ""].into_iter().enumerate() {
        let start = format!("start --agent claude --dir ../linked/sub {worktree_option}");
        project.run_turn(&start, &format!("commit IN{index}; cd ..; commit OUT{index}"));
        let expected = [format!("OUT{index}"), format!("sub/IN{index}")];
        assert_eq!(project.changed_files(&project.latest_session_id()), expected);
    }
}

#[test]
fn a_session_in_the_users_checkout_shows_its_own_commits_and_not_those_of_others() {
    let project = Project::new();
    let _worker = project.world.start_worker("");
    project.run_turn("start --agent claude", "commit ONE");
    let id = project.latest_session_id();
    project.run_turn(&format!("send {id}"), "commit TWO");
    assert_eq!(project.changed_files(&id), ["ONE", "TWO"]);

    project.shell(".", "commit PULLED");
    project.run_turn(&format!("send {id}"), "commit THREE");
    assert_eq!(project.changed_files(&id), ["THREE"]);
}

#[test]
fn a_commit_from_an_interrupted_turn_stays_in_the_diff() {
    let project = Project::new();
    let world = &project.world;
    let _worker = world.start_worker("");
    let script = "commit ONE; touch \"$HOME/busy\"; sleep 600";
    world.write("home/script", format!("{COMMIT_FUNCTION}\n{script}"));
    let id = world.run_ok("cyborgy sessions start --agent claude SCRIPT");
    assert!(rig::eventually(|| world.path("home/busy").exists()));

    // Dropping a held prompt makes "cancelled" the session's latest outcome.
    world.run_ok(&format!("cyborgy sessions send {id} queued"));
    world.run_ok("cyborgy worker restart");
    world.run_ok(&format!("cyborgy sessions stop {id}"));
    project.run_turn(&format!("send {id}"), "commit TWO");
    assert_eq!(project.changed_files(&id), ["ONE", "TWO"]);
}

#[test]
fn a_refused_removal_is_no_part_of_the_conversation() {
    let project = Project::new();
    let world = &project.world;
    let _worker = world.start_worker("");
    project.run_turn("start --agent claude --worktree", "echo work >UNSAVED");
    let id = project.latest_session_id();
    let session_before = world.session(&id);

    world.run(&format!("cyborgy sessions remove {id}")).assert_failure(1, "add `--force`");
    assert_eq!(world.session(&id), session_before);

    // The mock repeats its prompt, with the handover that it was given.
    let handover = world.run_ok(&format!("cyborgy sessions send {id} --agent mock --wait next"));
    assert!(handover.contains("SCRIPT") && !handover.contains("--force"), "{handover}");
    assert_eq!(world.session(&id)["turns"], 2);
}
