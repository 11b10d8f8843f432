//! Tests the `FROM scratch` container image. Buildah builds it from the signed tarball, and Podman
//! runs it.

use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use rig::{McpClient, RunExt, RunOutput, World, eventually};
use serde_json::json;

use crate::fixtures::create_untrusted_key;
use crate::{VERSION, bare_world, dist, key_file, public_key};

/// The conventional exit code after SIGTERM, which is 128 plus the signal's number.
const SIGTERM_EXIT_CODE: i32 = 143;

/// A machine that builds and runs images, with container storage of its own.
struct ContainerHost {
    world: World,
    /// The storage for images and containers. It is outside the world's root, because that path
    /// contains a space, which overlay mounts do not allow.
    storage: tempfile::TempDir,
}

impl ContainerHost {
    /// Prepares the build context, and imports a base image as `localhost/base`.
    ///
    /// The Debian image cannot be pulled without a network, so the base image is made from BusyBox
    /// and this machine's minisign.
    fn new() -> Self {
        let host = Self { world: bare_world(), storage: tempfile::tempdir().unwrap() };
        let script = r#"mkdir -p base/bin base/tmp base/root context; cp "$(command -v busybox)" base/bin/
            for name in $(busybox --list | grep -vx busybox); do ln -s busybox base/bin/$name; done
            cp --parents -L /usr/bin/minisign $(ldd /usr/bin/minisign | grep -o '/[^ ]*') base; tar -C base -cf base.tar .
            cp -a "$1/Dockerfile" "$1/.dockerignore" "$1/packaging" context; cp -a "$2" context/dist"#;
        let mut shell = host.world.command("sh");
        shell.args(["-ec", script, "sh"]).arg(rig::repo_path("")).arg(dist());
        shell.run().assert_success();
        host.run_podman(&["import", "base.tar", "localhost/base"]);
        host
    }

    /// Returns a command for `podman` or `buildah` that uses this host's storage.
    fn tool_command(&self, program: &str) -> Command {
        let storage = self.storage.path();
        let mut command = self.world.command(program);
        command.arg("--root").arg(storage.join("root"));
        command.arg("--runroot").arg(storage.join("run"));
        command.args(["--storage-driver", "vfs"]);
        command.env("TMPDIR", storage);
        command
    }

    /// Runs a `podman` command that must succeed.
    fn run_podman(&self, args: &[&str]) -> RunOutput {
        self.tool_command("podman").args(args).run().assert_success()
    }

    /// Builds the image as `localhost/cyborgy`. The build verifies the release with `public_key`.
    fn build_image(&self, public_key: &str) -> RunOutput {
        let mut build = self.tool_command("buildah");
        build.args(["bud", "--pull-never", "--isolation", "chroot", "--tag", "localhost/cyborgy"]);
        build.args(["--build-arg", "BINARY=release"]);
        build.args(["--build-arg", "TOOLS_IMAGE=localhost/base"]);
        build.args(["--build-arg", &format!("RELEASE_KEY={public_key}")]);
        build.arg("context").run()
    }

    /// Returns a command that runs the image, and passes the words of `args` to its entry point.
    ///
    /// The container is read-only except for its home and `/work`, which persist between runs.
    fn container_command(&self, podman_options: &[&str], args: &str) -> Command {
        let mut podman = self.tool_command("podman");
        podman.args(["--runtime", "runc", "run", "--rm", "--interactive", "--pull=never"]);
        podman.args(["--cgroups", "no-conmon", "--cgroup-parent", "cyborgy-test"]);
        podman.args(["--ulimit", "nofile=1024:1024", "--ulimit", "nproc=1024:1024"]);
        podman.args(["--network", "host", "--read-only", "--cap-drop", "all"]);
        podman.args(["--volume", "home:/home/cyborgy", "--volume", "work:/work"]);
        podman.args(podman_options);
        podman.arg("localhost/cyborgy").args(args.split(' '));
        podman
    }

    /// Runs [`Self::container_command`] until it exits.
    fn run_container(&self, podman_options: &[&str], args: &str) -> RunOutput {
        self.container_command(podman_options, args).run()
    }
}

#[test]
fn the_scratch_image_verifies_itself_and_runs_the_cli_the_mcp_server_and_a_pipeline() {
    let host = ContainerHost::new();
    let untrusted_key = public_key(&create_untrusted_key(&host.world).with_extension("pub"));
    host.build_image(&untrusted_key).assert_failure(1, "is not signed by the key");
    host.build_image(&public_key(&key_file("pub"))).assert_success();

    let user = host.run_podman(&["inspect", "--format", "{{.Config.User}}", "localhost/cyborgy"]);
    assert_eq!(user.stdout, "65532:65532\n");
    let verification = host.run_container(&[], "self verify").assert_success();
    assert!(verification.stdout.contains("signed by RW"));
    host.run_container(&[], "self update").assert_failure(1, "pull a newer image");

    // A note that one container adds is found by an MCP server in another.
    host.run_container(&[], "memory add Redis").assert_success();
    let mcp_options = ["--entrypoint", "cyborgy-mcp", "--name", "server"];
    let mut mcp = McpClient::spawn(host.container_command(&mcp_options, "--agent=claude"));
    mcp.initialize("2025-11-25");
    let response =
        mcp.request("tools/call", json!({"name": "recall", "arguments": {"query": "redis"}}));
    assert!(response.to_string().contains("Redis"));
    host.run_podman(&["--runtime", "runc", "kill", "--signal", "TERM", "server"]);
    assert_eq!(mcp.process.wait().unwrap().code(), Some(SIGTERM_EXIT_CODE));

    let run_cybervisor =
        |args: &str| host.run_container(&["--entrypoint", "cybervisor"], args).assert_success();
    run_cybervisor("init");
    let run = run_cybervisor("run task --agent mock --json");
    assert!(run.stdout.contains("\"ending\": \"completed\""));

    assert_tls_works_without_system_roots(&host);
}

/// Asserts that the TLS client works although the image has no root certificates on disk. It must
/// refuse an unknown certificate, and accept it once `SSL_CERT_FILE` names it.
fn assert_tls_works_without_system_roots(host: &ContainerHost) {
    let world = &host.world;
    world.run_ok(
        "openssl req -x509 -newkey ed25519 -noenc -subj /CN=localhost \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false \
         -keyout tls.key -out tls.pem",
    );
    let certificate = world.path("app/tls.pem");

    // OpenSSL serves the release's files over HTTPS, on a port that was free a moment ago.
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut openssl =
        world.command_line(&format!("openssl s_server -quiet -WWW -accept {address}"));
    openssl.arg("-cert").arg(&certificate).arg("-key").arg(world.path("app/tls.key"));
    let mut server = openssl.current_dir(dist()).stderr(Stdio::null()).spawn().unwrap();
    assert!(eventually(|| TcpStream::connect(address).is_ok()));

    let check_for_update = format!("self update --check --from https://{address}");
    let volume = format!("{}:/root.pem:ro", certificate.display());
    let trust_options = ["--volume", &volume, "--env", "SSL_CERT_FILE=/root.pem"];
    let untrusted_output = host.run_container(&[], &check_for_update);
    let trusted_output = host.run_container(&trust_options, &check_for_update);

    // The server is stopped before the assertions, so that a failure does not leave it running.
    server.kill().unwrap();
    server.wait().unwrap();
    untrusted_output.assert_failure(1, "UnknownIssuer");
    assert!(trusted_output.assert_success().stdout.contains(&format!("offered    {VERSION}")));
}

#[test]
fn as_pid_1_the_wrapper_reaps_orphans_and_forwards_signals() {
    let mut world = World::new();
    world.append_to_path("/usr/bin:/bin");
    // This agent leaves an orphan, lists any zombies in `~/zombies`, and exits with 7 on SIGTERM.
    world.install_script(
        "claude",
        "(true &); sleep 0.5; grep -l '^State:.Z' /proc/*/status >~/zombies; \
         trap 'exit 7' TERM; touch ~/ready; while :; do sleep 0.1; done",
    );
    let mut unshare =
        world.command_line("unshare --pid --fork --mount-proc cyborgy claude").spawn().unwrap();
    assert!(eventually(|| world.path("home/ready").exists()));

    // The only child of `unshare` is the wrapper, which is PID 1 in the new namespace.
    let wrapper_pid = world.read(format!("/proc/{0}/task/{0}/children", unshare.id()));
    world.command("sh").args(["-c", &format!("kill -TERM {wrapper_pid}")]).run().assert_success();
    assert_eq!(unshare.wait().unwrap().code(), Some(7));
    assert_eq!(world.read("home/zombies"), "");
}

#[test]
fn the_release_stage_passes_without_a_release_for_a_builder_that_runs_every_stage() {
    let host = ContainerHost::new();
    host.world.run_ok("rm -r context/dist");
    let mut build = host.tool_command("buildah");
    build.args(["bud", "--pull-never", "--isolation", "chroot", "--target", "release"]);
    build.args(["--build-arg", "TOOLS_IMAGE=localhost/base"]);
    build.arg("context").run().assert_success();
}
