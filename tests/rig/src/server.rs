//! A `cyborgy serve` on loopback, and the people who use it.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::http::{HttpResponse, proxy, send};
use crate::{RunExt, World};

pub const PASSWORD: &str = "correct-horse";

pub struct Server {
    pub process: Child,
    pub url: String,
    /// The machine that it runs on.
    pub world: World,
    /// What it prints after its first line.
    pub output: BufReader<std::process::ChildStdout>,
}

impl Server {
    pub fn start() -> Self {
        Self::start_in(World::with_local_store(), "--listen 127.0.0.1:0")
    }

    pub fn start_on_postgres(database: &str) -> Self {
        let mut world = World::with_local_store();
        world.set_env("CYBORGY_DATABASE_URL", database);
        world.set_env("CYBORGY_SECRET_KEY", "the same throwaway key on every replica");
        Self::start_in(world, "--listen 127.0.0.1:0")
    }

    pub fn start_in(world: World, options: &str) -> Self {
        let (process, url, output) = launch(&world, options);
        Self { process, url, world, output }
    }

    /// Starts it again at the same address, once it has been stopped.
    pub fn restart(&mut self) {
        self.restart_with("");
    }

    pub fn restart_with(&mut self, options: &str) {
        let address = self.url.trim_start_matches("http://");
        (self.process, _, self.output) =
            launch(&self.world, &format!("--listen {address} {options}"));
    }

    pub fn signal(&self, name: &str) {
        self.world
            .command("/bin/sh")
            .args(["-c", &format!("kill -{name} {}", self.process.id())])
            .run()
            .assert_success();
    }

    pub fn kill(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }

    pub fn log(&self) -> String {
        self.world.read("serve.log")
    }

    /// A token of its first owner.
    pub fn create_token(&self, options: &str) -> String {
        self.world.run_ok(&format!("cyborgy tokens create {options} --direct"))
    }

    /// Gives its first owner the `PASSWORD`, through the link that it has printed.
    pub fn join_as_owner(&mut self) -> WebSession {
        let link = self.output.by_ref().lines().nth(1).unwrap().unwrap();
        WebSession::accept_invite(link.trim())
    }

    /// Another machine, which uses this server with a new token.
    pub fn new_client(&self, token_options: &str) -> World {
        let mut world = World::with_local_store();
        world.set_env("CYBORGY_API_URL", &self.url);
        world.set_env("CYBORGY_TOKEN", self.create_token(token_options));
        world
    }

    /// Sends an op as a client would.
    pub fn post_op(&self, token: &str, name: &str, op: Value) -> HttpResponse {
        let body = json!({"caller": {"workspace": {"id": "any", "formerly": []}}, "op": op});
        send(
            "POST",
            &format!("{}/api/ops/{name}", self.url),
            &[("Authorization", &format!("Bearer {token}"))],
            &body.to_string(),
        )
    }

    /// Gives its first owner a session of this many events, four to a step, and answers its id.
    pub fn record_session(&self, events: usize) -> String {
        let (id, token) =
            (format!("{events:016x}"), self.create_token(&format!("recorder-{events}")));
        let lease = json!({"session": id, "epoch": 1, "key": "k"});
        let step = |number: usize| {
            [
                json!({
                    "type": "tool_call",
                    "id": "c",
                    "name": "Bash",
                    "input": {"command": "make test"},
                }),
                json!({"type": "tool_result", "id": "c", "output": "ok", "is_error": false}),
                json!({"type": "text", "text": format!("Step {number}")}),
                json!({"type": "text", "text": " is done."}),
            ]
        };
        let open = json!({"lease": lease, "kind": "pipeline", "title": "Long", "folder": "/"});
        let record = json!({
            "lease": lease,
            "offset": 0,
            "events": Vec::from_iter((0..events / 4).flat_map(step)),
        });
        assert_eq!(
            [
                self.post_op(&token, "sessions/open", open).status,
                self.post_op(&token, "sessions/record", record).status
            ],
            [200; 2]
        );
        id
    }

    /// Invites a member, who then logs in on `world`.
    pub fn add_member(&self, name: &str, world: &World) -> WebSession {
        let browser = WebSession::accept_invite(
            &self.world.run_ok(&format!("cyborgy users invite {name} --direct")),
        );
        let (is_logged_in, said) =
            browser.run_device_login(world, &format!("cyborgy login {}", self.url), "approve");
        assert!(is_logged_in, "{said}");
        browser
    }
}

fn launch(world: &World, options: &str) -> (Child, String, BufReader<std::process::ChildStdout>) {
    let log = File::options().create(true).append(true).open(world.path("serve.log")).unwrap();
    let mut process = world
        .command_line(&format!("cyborgy serve {options}"))
        .stdout(Stdio::piped())
        .stderr(log)
        .spawn()
        .unwrap();
    let (mut output, mut line) = (BufReader::new(process.stdout.take().unwrap()), String::new());
    output.read_line(&mut line).unwrap();
    let (_, url) = line
        .trim_end()
        .rsplit_once(" at ")
        .unwrap_or_else(|| panic!("{}", world.read("serve.log")));
    (process, url.to_owned(), output)
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Makes an empty database in the PostgreSQL that `scripts/test` has started, and answers its URL.
pub fn new_database() -> String {
    let (world, folder) = (
        World::with_local_store(),
        std::env::var("CYBORGY_TEST_POSTGRES").expect("scripts/test starts PostgreSQL"),
    );
    let name = format!(
        "test_{}",
        world.path("").to_str().unwrap().replace(|c: char| !c.is_ascii_alphanumeric(), "")
    );
    world
        .command("/usr/bin/createdb")
        .args(["--host", &folder, "--username", "postgres", &name])
        .run()
        .assert_success();
    format!("postgres://postgres@localhost/{name}?host={folder}")
}

/// Stops that PostgreSQL with no checkpoint, and waits until it has recovered.
pub fn crash_postgres() {
    let script = std::env::var("CYBORGY_TEST_POSTGRES").unwrap() + "/crash";
    std::process::Command::new("/bin/bash").arg(script).current_dir("/").run().assert_success();
}

/// The servers that `$CYBORGY_TEST_BACKEND` asks every world to use, and their one address.
pub(crate) fn start_backend_from_env() -> Option<(Vec<Server>, String)> {
    let servers = match &*std::env::var("CYBORGY_TEST_BACKEND").ok()? {
        "sqlite" => vec![Server::start()],
        "postgres" => {
            Vec::from([&new_database(); 2].map(|database| Server::start_on_postgres(database)))
        }
        other => panic!("there is no backend named {other}"),
    };
    let url = match &servers[..] {
        [only] => only.url.clone(),
        replicas => proxy(&Vec::from_iter(replicas.iter().map(|server| &*server.url)), ""),
    };
    Some((servers, url))
}

/// Someone who is signed in to a server's pages.
pub struct WebSession {
    pub cookie: String,
}

impl WebSession {
    pub fn accept_invite(link: &str) -> Self {
        Self::from_login_response(&send("POST", link, &[], &format!("password={PASSWORD}")))
    }

    pub fn from_login_response(signed_in: &HttpResponse) -> Self {
        assert_eq!(signed_in.status, 303, "{signed_in:?}");
        Self { cookie: signed_in.header("set-cookie").split(';').next().unwrap().to_owned() }
    }

    pub fn send(&self, method: &str, url: &str, form: &str) -> HttpResponse {
        send(method, url, &[("Cookie", &self.cookie)], form)
    }

    /// Runs a `cyborgy login`, and presses a button on its page. Answers whether it succeeded, and what it said.
    pub fn run_device_login(&self, world: &World, login: &str, decision: &str) -> (bool, String) {
        let mut login =
            world.command_line(login).stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut stderr, mut said) = (BufReader::new(login.stderr.take().unwrap()), String::new());
        stderr.read_line(&mut said).unwrap();
        self.submit_login_decision(
            said.trim_end().strip_prefix("Open ").unwrap_or_else(|| panic!("{said}")),
            decision,
        );
        stderr.read_to_string(&mut said).unwrap();
        (login.wait().unwrap().success(), said)
    }

    pub fn submit_login_decision(&self, link: &str, decision: &str) {
        let page = self.send("GET", link, "");
        let form = format!(
            "proof={}&user_code={}&decision={decision}",
            page.form_field("proof"),
            page.form_field("user_code")
        );
        assert_eq!(self.send("POST", link.split('?').next().unwrap(), &form).status, 200);
    }
}
