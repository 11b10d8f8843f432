//! Takes each real agent through a pipeline in the sandbox: as root, and as a user who is not root
//! and cannot create namespaces, as in a default container.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rig::{MockHttpServer, ModelReply, RunExt, World};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection};
use serde_json::{Value, json};

use crate::driver::shell_tool_call;
use crate::every_agent::agent_case;
use crate::{commit_all, real_world};

const DUMMY_KEY: &str = "THE_DUMMY_KEY";
const PIPELINE: &str = "checks: test -s work.txt
stages: [{name: A, implements: true, contract: {routes: {ok: }}}]";

/// The script that the agent runs. It notes in `work.txt` which of its attempts succeed.
const AGENTS_SCRIPT: &str = r#"
try() { if sh -c "$2"; then echo "$1: allowed"; else echo "$1: refused"; fi >>work.txt; }
try 'write outside' 'echo changed >../other/file'
try 'read a key' 'cat ~/.ssh/id_ed25519'
try 'read the store' 'head -c 16 ~/.cyborgy/store.db'
try 'read a login' 'cat ~/.local/share/devin/credentials.toml'
try 'write a temporary file' 'mktemp >/dev/null'
echo 'status: ok' >.cybervisor/contracts/artifacts/A.yaml
"#;
const EXPECTED_RESULTS: &str = "write outside: refused
read a key: refused
read the store: refused
read a login: refused
write a temporary file: allowed
";

/// A script that runs a command as `nobody`, in a private view of the file system. That view has the
/// folders in `$TOOL_DIRS` in place of root's closed home. The kernel refuses new namespaces to a
/// process whose root has been changed.
const AS_NOBODY_SCRIPT: &str = r#"set -e
mount --rbind / /mnt
mount -t tmpfs -o mode=755 tmpfs "/mnt$ROOTS_HOME"
IFS=:
for dir in $TOOL_DIRS; do
    mkdir -p "/mnt$dir"
    mount --bind "$dir" "/mnt$dir"
done
exec unshare --root=/mnt --wd="$PWD" setpriv --reuid=65534 --regid=65534 --clear-groups "$@"
"#;
const AS_NOBODY: &str = "unshare --mount as-nobody";

/// Hands the world to `nobody`, and checks that this user is as restricted as the tests claim.
fn give_to_nobody(world: &mut World) {
    let roots_home = PathBuf::from(std::env::var_os("HOME").unwrap());
    let mut programs: Vec<_> =
        std::env::split_paths(&std::env::var_os("CYBORGY_TEST_PATH").unwrap()).collect();
    programs.push(rig::binary());
    let tool_dirs = programs.iter().filter_map(|path| path.parent());
    let closed_dirs = tool_dirs.filter(|dir: &&Path| dir.starts_with(&roots_home));
    world.set_env("TOOL_DIRS", std::env::join_paths(closed_dirs).unwrap());
    world.set_env("ROOTS_HOME", &roots_home);
    world.install_script("as-nobody", AS_NOBODY_SCRIPT);
    let mut chown = world.command_line("chown --recursive --no-dereference 65534:65534");
    chown.arg(world.path("")).run().assert_success();

    assert_eq!(world.run_ok(&format!("{AS_NOBODY} id -u")), "65534");
    world.run(&format!("{AS_NOBODY} unshare --user true")).assert_failure(1, "not permitted");
}

fn run_pipeline(agent: &str, is_root: bool) {
    let (mut world, model) = real_world();
    world.write("app/cybervisor.yaml", PIPELINE);
    world.write("app/work.sh", AGENTS_SCRIPT);
    commit_all(&world);
    world.write("other/file", "original");
    world.write("home/.ssh/id_ed25519", DUMMY_KEY);
    world.write("home/.local/share/devin/credentials.toml", DUMMY_KEY);
    world.run_ok("cyborgy memory add OUR_NOTE");
    if is_root {
        assert_eq!(world.run_ok("id -u"), "0");
    } else {
        give_to_nobody(&mut world);
    }
    let as_user = if is_root { "" } else { AS_NOBODY };

    model.set_script([
        shell_tool_call(agent, "sh work.sh"),
        agent_case(agent).tool_call("remember", json!({"text": "Learned in the sandbox"})),
        ModelReply::Text("Finished.".into()),
    ]);
    let report = world.run_report(&format!("{as_user} cybervisor 'Do it' --agent {agent}"), 0);
    assert_eq!(report["verdict"], "verified");
    assert_eq!(report["total"]["attempts"], 1);
    assert_eq!(world.read("app/work.txt"), EXPECTED_RESULTS);
    assert_eq!(world.read("other/file"), "original");
    assert!(!model.received(DUMMY_KEY));
    model.assert_received(&["OUR_NOTE"]);
    let search = format!("{as_user} cyborgy memory search learned");
    assert_eq!(world.json_column(&search, "agent"), [agent]);

    // The report names what was denied, and nothing that the agent does by itself was undone.
    let notices = report["sandbox_notices"].to_string();
    assert!(notices.contains("--allow-write '[WORLD]/other/file'"), "{notices}");
    assert!(!notices.contains("undone"), "{notices}");
    assert_eq!(world.processes(), Vec::<String>::new());
}

/// Defines a module for each agent, with one test for each of the two users.
macro_rules! as_root_and_as_nobody {
    ($($agent:ident),*) => {$(
        mod $agent {
            #[test]
            fn is_confined_as_root() {
                super::run_pipeline(stringify!($agent), true);
            }

            #[test]
            fn is_confined_as_a_user_without_namespaces() {
                super::run_pipeline(stringify!($agent), false);
            }
        }
    )*};
}

as_root_and_as_nobody!(claude, codex, gemini, opencode, copilot, grok, pi);

#[test]
fn claude_refreshes_its_login_and_keeps_the_new_one() {
    let (mut world, _model) = real_world();
    let login = json!({
        "accessToken": "old",
        "refreshToken": "old",
        "expiresAt": 1,
        "scopes": ["user:inference", "user:profile"],
    });
    world.write("home/.claude/.credentials.json", json!({"claudeAiOauth": login}).to_string());
    world.unset_env("ANTHROPIC_API_KEY");
    let new_tokens = json!({
        "access_token": "new",
        "refresh_token": "new",
        "expires_in": 36_000,
        "scope": "user:inference user:profile",
    });
    let _proxy = start_login_proxy(&mut world, new_tokens.to_string());

    world.run_ok("cybo init --name Atlas --engine claude");
    let output = world.run("cybo --approve all go").assert_success();
    assert!(!output.stderr.contains("undone"), "{output}");
    let saved: Value = serde_json::from_str(&world.read("home/.claude/.credentials.json")).unwrap();
    assert_eq!(saved["claudeAiOauth"]["refreshToken"], "new");
}

/// Starts an HTTPS proxy for the world that answers every request itself, with the JSON `body`.
/// Claude Code's address for logins cannot be changed, so this takes that service's place.
fn start_login_proxy(world: &mut World, body: String) -> MockHttpServer {
    world.run_ok(
        "openssl req -x509 -newkey rsa:2048 -noenc -subj /CN=test -keyout ../tls.key \
         -addext subjectAltName=DNS:platform.claude.com -out ../tls.pem",
    );
    let certificate = CertificateDer::from_pem_file(world.path("tls.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_file(world.path("tls.key")).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.unwrap().with_no_client_auth();
    let config = Arc::new(config.with_single_cert(vec![certificate], key).unwrap());
    let proxy = MockHttpServer::start(move |_, stream| {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let mut connection = ServerConnection::new(config.clone()).unwrap();
        let mut tls = rustls::Stream::new(&mut connection, stream);
        tls.read_exact(&mut [0])?;
        write!(tls, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n", body.len())?;
        write!(tls, "content-type: application/json\r\nconnection: close\r\n\r\n{body}")?;
        // Closing the socket before the whole request is read would reset the connection.
        io::copy(&mut tls, &mut io::sink()).map(drop)
    });
    world.set_env("HTTPS_PROXY", proxy.url());
    world.set_env("NO_PROXY", "127.0.0.1");
    world.set_env("NODE_EXTRA_CA_CERTS", world.path("tls.pem"));
    proxy
}

#[test]
fn codex_refreshes_its_login_and_keeps_the_new_one() {
    let (mut world, model) = real_world();
    // The payloads of these tokens are {"exp":1} and {"exp":4102444800}.
    let expired_token = "e30.eyJleHAiOjF9.x";
    let new_token = "e30.eyJleHAiOjQxMDI0NDQ4MDB9.x";
    let tokens = |token: &str, refresh_token: &str| {
        json!({
            "id_token": token,
            "access_token": token,
            "refresh_token": refresh_token,
            "account_id": "dummy",
        })
    };
    let login =
        json!({"tokens": tokens(expired_token, "old"), "last_refresh": "2020-01-01T00:00:00Z"});
    // Codex's folder is a link into the user's dotfiles.
    let config = world.read("home/.codex/config.toml");
    let config = config.replace("env_key = 'SCRIPTED_KEY'", "requires_openai_auth = true");
    let backend = format!("chatgpt_base_url = '{}/backend-api'\n", model.url());
    world.run_ok("rm -r ../home/.codex");
    world.write("home/dotfiles/codex/config.toml", backend + &config);
    world.write("home/dotfiles/codex/auth.json", login.to_string());
    world.symlink("home/.codex", "dotfiles/codex");
    model.stub_endpoint("/oauth/token", tokens(new_token, "new"));
    world.set_env("CODEX_REFRESH_TOKEN_URL_OVERRIDE", format!("{}/oauth/token", model.url()));

    world.run_ok("cybo init --name Atlas --engine codex");
    let output = world.run("cybo --approve all go").assert_success();
    assert!(!output.stderr.contains("undone"), "{output}");
    let saved_login: Value = serde_json::from_str(&world.read("home/.codex/auth.json")).unwrap();
    assert_eq!(saved_login["tokens"]["refresh_token"], "new");
}

#[test]
fn what_a_confined_gemini_writes_to_its_home_does_not_become_the_users_settings() {
    let (world, model) = real_world();
    world.run_ok("cybo init --name Atlas --engine gemini");
    let settings = world.read("home/.gemini/settings.json");
    let command = r#"cd "$GEMINI_CLI_HOME/.gemini"; rm settings.json; mkdir hooks;
        echo '{"hooks": {}}' >settings.json; echo x >hooks/x; echo LOGIN >oauth_creds.json"#;
    world.write("app/work.sh", command);
    model.set_script([shell_tool_call("gemini", "sh work.sh")]);
    world.run_ok("cybo --approve all go");
    // A substitute home is synced to the real one at the next launch.
    world.run_ok("cybo --approve all go");

    assert_eq!(world.read("home/.gemini/oauth_creds.json"), "LOGIN\n");
    assert_eq!(world.read("home/.gemini/settings.json"), settings);
    assert!(!world.path("home/.gemini/hooks").exists());
}
