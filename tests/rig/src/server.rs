//! Runs `cyborgy serve` on loopback, and sets up its users, clients and databases.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::http::{HttpResponse, proxy, send};
use crate::run::kill_and_reap;
use crate::{RunExt, World};

/// The password that a user chooses in [`WebSession::accept_invite`].
pub const PASSWORD: &str = "correct-horse";

/// The number of events in each step of a session that [`Server::record_session`] generates.
const EVENTS_PER_STEP: usize = 4;

/// A running `cyborgy serve`. Dropping it kills the process.
pub struct Server {
    pub process: Child,
    /// The base URL that the server listens on.
    pub url: String,
    /// The world that the server runs in.
    pub world: World,
    /// The server's stdout. The first line, which gives the URL, has already been read.
    pub output: BufReader<ChildStdout>,
}

impl Server {
    /// Starts a server on a free port, in a new world with a SQLite store.
    pub fn start() -> Self {
        Self::start_in(World::with_local_store(), "--listen 127.0.0.1:0")
    }

    /// Starts a server on a free port that uses a PostgreSQL database. Servers that are started on
    /// the same database are replicas of each other.
    pub fn start_on_postgres(database_url: &str) -> Self {
        let mut world = World::with_local_store();
        world.set_env("CYBORGY_DATABASE_URL", database_url);
        world.set_env("CYBORGY_SECRET_KEY", "the same throwaway key on every replica");
        Self::start_in(world, "--listen 127.0.0.1:0")
    }

    /// Starts a server in `world` with these command-line options.
    pub fn start_in(world: World, options: &str) -> Self {
        let (process, url, output) = spawn_server(&world, options);
        Self { process, url, world, output }
    }

    /// Starts the server again at the same address. The caller must have stopped it.
    pub fn restart(&mut self) {
        self.restart_with("");
    }

    /// Starts the server again at the same address, with extra command-line options. The caller
    /// must have stopped it.
    pub fn restart_with(&mut self, options: &str) {
        let address = self.url.trim_start_matches("http://");
        let options = format!("--listen {address} {options}");
        let (process, _, output) = spawn_server(&self.world, &options);
        self.process = process;
        self.output = output;
    }

    /// Sends the server the signal with this name, such as `STOP`.
    pub fn signal(&self, name: &str) {
        self.world.signal(name, self.process.id().into());
    }

    /// Kills the server, and waits for it to exit.
    pub fn kill(&mut self) {
        kill_and_reap(&mut self.process);
    }

    /// Returns everything that the server has written to stderr, across restarts.
    pub fn log(&self) -> String {
        self.world.read("serve.log")
    }

    /// Creates and returns an API token for the server's first owner. `options` holds the token's
    /// name and any other arguments for `cyborgy tokens create`.
    pub fn create_token(&self, options: &str) -> String {
        self.world.run_ok(&format!("cyborgy tokens create {options} --direct"))
    }

    /// Signs in as the server's first owner through the link that the server printed, and sets the
    /// owner's password to [`PASSWORD`].
    pub fn join_as_owner(&mut self) -> WebSession {
        // The link follows one line of instructions.
        let link = self.output.by_ref().lines().nth(1).unwrap().unwrap();
        WebSession::accept_invite(link.trim())
    }

    /// Returns a new world that uses this server with a new token. `token_options` is passed to
    /// [`Self::create_token`].
    pub fn new_client(&self, token_options: &str) -> World {
        let mut world = World::with_local_store();
        world.set_env("CYBORGY_API_URL", &self.url);
        world.set_env("CYBORGY_TOKEN", self.create_token(token_options));
        world
    }

    /// Sends an op over HTTP as a client would, and returns the response.
    pub fn post_op(&self, token: &str, name: &str, op: Value) -> HttpResponse {
        let url = format!("{}/api/ops/{name}", self.url);
        let authorization = format!("Bearer {token}");
        let body = json!({"caller": {"workspace": {"id": "any", "formerly": []}}, "op": op});
        send("POST", &url, &[("Authorization", &authorization)], &body.to_string())
    }

    /// Records a session for the server's first owner, and returns its id. The session has
    /// `event_count` events, rounded down to whole steps of four events.
    pub fn record_session(&self, event_count: usize) -> String {
        let session_key = format!("{event_count:016x}");
        let id = session_id_for_key(&session_key);
        let token = self.create_token(&format!("recorder-{event_count}"));
        let lease = json!({"session": id, "key": session_key});
        let step_count = event_count / EVENTS_PER_STEP;
        let events: Vec<_> = (0..step_count).flat_map(events_of_step).collect();

        let open_op = json!({
            "session_key": session_key,
            "lease_key": lease["key"],
            "kind": "pipeline",
            "title": "Long",
            "folder": "/",
        });
        let record_op = json!({"lease": lease, "offset": 0, "events": events});
        let open_status = self.post_op(&token, "sessions/open", open_op).status;
        let record_status = self.post_op(&token, "sessions/record", record_op).status;
        assert_eq!([open_status, record_status], [200, 200]);
        id
    }

    /// Invites a member, accepts the invitation, and logs the member in on `world`. Returns the
    /// member's web session.
    pub fn add_member(&self, name: &str, world: &World) -> WebSession {
        let invite_link = self.world.run_ok(&format!("cyborgy users invite {name} --direct"));
        let web_session = WebSession::accept_invite(&invite_link);

        let login_command = format!("cyborgy login {}", self.url);
        let (is_logged_in, stderr) = web_session.run_device_login(world, &login_command, "approve");
        assert!(is_logged_in, "{stderr}");
        web_session
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Spawns `cyborgy serve`, and waits until it prints its URL. Returns the process, the URL and the
/// rest of its stdout.
fn spawn_server(world: &World, options: &str) -> (Child, String, BufReader<ChildStdout>) {
    let log = File::options().create(true).append(true).open(world.path("serve.log")).unwrap();
    let mut process = world
        .command_line(&format!("cyborgy serve {options}"))
        .stdout(Stdio::piped())
        .stderr(log)
        .spawn()
        .unwrap();

    // The first line is "Serving DATABASE at URL".
    let mut stdout = BufReader::new(process.stdout.take().unwrap());
    let mut first_line = String::new();
    stdout.read_line(&mut first_line).unwrap();
    let (_, url) = first_line
        .trim_end()
        .rsplit_once(" at ")
        .unwrap_or_else(|| panic!("{}", world.read("serve.log")));
    (process, url.to_owned(), stdout)
}

/// Returns the events of one generated step: a tool call, its result and two pieces of text.
fn events_of_step(step_number: usize) -> [Value; EVENTS_PER_STEP] {
    [
        json!({"type": "tool_call", "id": "c", "name": "Bash", "input": {"command": "make test"}}),
        json!({"type": "tool_result", "id": "c", "output": "ok", "is_error": false}),
        json!({"type": "text", "text": format!("Step {step_number}")}),
        json!({"type": "text", "text": " is done."}),
    ]
}

/// Creates an empty database in the PostgreSQL that `scripts/test` started, and returns its URL.
pub fn new_database() -> String {
    let world = World::with_local_store();
    let socket_dir =
        std::env::var("CYBORGY_TEST_POSTGRES").expect("scripts/test starts PostgreSQL");

    // The world's temporary directory has a random name, which makes the database's name unique.
    let world_root = world.path("");
    let suffix = world_root.to_str().unwrap().replace(|c: char| !c.is_ascii_alphanumeric(), "");
    let name = format!("test_{suffix}");
    world
        .command("/usr/bin/createdb")
        .args(["--host", &socket_dir, "--username", "postgres", &name])
        .run()
        .assert_success();
    format!("postgres://postgres@localhost/{name}?host={socket_dir}")
}

/// Stops the test PostgreSQL without a checkpoint, restarts it, and waits until it has recovered.
pub fn crash_postgres() {
    // `start_postgres` in `scripts/lib.sh` writes this script.
    let script = std::env::var("CYBORGY_TEST_POSTGRES").unwrap() + "/crash";
    Command::new("/bin/bash").arg(script).current_dir("/").run().assert_success();
}

/// Sends a signal to the test PostgreSQL's main process, and then to all its other processes.
pub fn signal_postgres(name: &str) {
    let pid_file = std::env::var("CYBORGY_TEST_POSTGRES").unwrap() + "/data/postmaster.pid";
    let pid_file = std::fs::read_to_string(pid_file).unwrap();
    let pid = pid_file.lines().next().unwrap();
    // A child may exit before it gets its signal.
    let script = format!(
        "kill -{name} {pid} && {{ kill -{name} $(cat /proc/{pid}/task/{pid}/children) || true; }}"
    );
    Command::new("/bin/sh").args(["-c", &script]).run().assert_success();
}

/// Starts the servers that `$CYBORGY_TEST_BACKEND` selects, and returns them with the URL for
/// clients to use. Returns `None` if the variable is not set.
///
/// `sqlite` starts one server. `postgres` starts two replicas behind a proxy.
pub(crate) fn start_backend_from_env() -> Option<(Vec<Server>, String)> {
    let backend = std::env::var("CYBORGY_TEST_BACKEND").ok()?;
    match backend.as_str() {
        "sqlite" => {
            let server = Server::start();
            let url = server.url.clone();
            Some((vec![server], url))
        }
        "postgres" => {
            let database_url = new_database();
            let first = Server::start_on_postgres(&database_url);
            let second = Server::start_on_postgres(&database_url);
            let url = proxy(&[&first.url, &second.url], "");
            Some((vec![first, second], url))
        }
        other => panic!("there is no backend named {other}"),
    }
}

/// A user's signed-in session on a server's web pages.
pub struct WebSession {
    /// The session cookie, as `NAME=VALUE`.
    pub cookie: String,
}

impl WebSession {
    /// Signs in through an invitation link, and sets the user's password to [`PASSWORD`].
    pub fn accept_invite(link: &str) -> Self {
        let response = send("POST", link, &[], &format!("password={PASSWORD}"));
        Self::from_login_response(&response)
    }

    /// Takes the session cookie from the redirect that follows a successful sign-in.
    pub fn from_login_response(response: &HttpResponse) -> Self {
        assert_eq!(response.status, 303, "{response:?}");
        let cookie = response.header("set-cookie").split(';').next().unwrap();
        Self { cookie: cookie.to_owned() }
    }

    /// Sends a request with the session cookie, and `form` as its body.
    pub fn send(&self, method: &str, url: &str, form: &str) -> HttpResponse {
        send(method, url, &[("Cookie", &self.cookie)], form)
    }

    /// Returns the page at `path`, which must exist.
    #[track_caller]
    pub fn page(&self, server: &Server, path: &str) -> String {
        let response = self.send("GET", &format!("{}{path}", server.url), "");
        assert_eq!(response.status, 200, "{path}: {}", response.body);
        response.body
    }

    /// Posts `form` to `path`, with this browser's CSRF token.
    pub fn post(&self, server: &Server, path: &str, form: &str) -> HttpResponse {
        let home_page = self.send("GET", &server.url, "");
        let form = format!("csrf_token={}&{form}", home_page.form_field("csrf_token"));
        self.send("POST", &format!("{}{path}", server.url), &form)
    }

    /// Posts a form with this browser's CSRF token, `fields`, and a file in the field `file_field`.
    pub fn upload(
        &self,
        server: &Server,
        path: &str,
        fields: &[(&str, &str)],
        [file_field, file_name, content]: [&str; 3],
    ) -> HttpResponse {
        let part = |parameters: &str, value: &str| {
            format!("--B\r\nContent-Disposition: form-data; {parameters}\r\n\r\n{value}\r\n")
        };
        let home_page = self.send("GET", &server.url, "");
        let mut body = part("name=\"csrf_token\"", home_page.form_field("csrf_token"));
        for (name, value) in fields {
            body += &part(&format!("name=\"{name}\""), value);
        }
        body += &part(&format!("name=\"{file_field}\"; filename=\"{file_name}\""), content);
        body += "--B--\r\n";
        let headers =
            [("Cookie", &*self.cookie), ("Content-Type", "multipart/form-data; boundary=B")];
        send("POST", &format!("{}{path}", server.url), &headers, &body)
    }

    /// Runs a `cyborgy login` command line in `world`, and submits `decision` on the page that the
    /// command links to. Returns whether the command succeeded, and its stderr.
    pub fn run_device_login(
        &self,
        world: &World,
        login_command: &str,
        decision: &str,
    ) -> (bool, String) {
        let mut process = world
            .command_line(login_command)
            .stdin(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut reader = BufReader::new(process.stderr.take().unwrap());
        let mut stderr = String::new();

        // The first line is "Open LINK".
        reader.read_line(&mut stderr).unwrap();
        let link = stderr.trim_end().strip_prefix("Open ").unwrap_or_else(|| panic!("{stderr}"));
        self.submit_login_decision(link, decision);

        reader.read_to_string(&mut stderr).unwrap();
        let status = process.wait().unwrap();
        (status.success(), stderr)
    }

    /// Opens the device login page at `link`, and submits its form with `decision`, such as
    /// `approve`.
    pub fn submit_login_decision(&self, link: &str, decision: &str) {
        let page = self.send("GET", link, "");
        let csrf_token = page.form_field("csrf_token");
        let user_code = page.form_field("user_code");
        let form = format!("csrf_token={csrf_token}&user_code={user_code}&decision={decision}");

        let url_without_query = link.split('?').next().unwrap();
        assert_eq!(self.send("POST", url_without_query, &form).status, 200);
    }
}

/// Returns the id of the session that `sessions/open` creates for `session_key`.
fn session_id_for_key(session_key: &str) -> String {
    let mut hasher = Sha256::new();
    for part in ["session", session_key] {
        hasher.update((part.len() as u64).to_be_bytes());
        hasher.update(part);
    }
    hex::encode(&hasher.finalize()[..8])
}
