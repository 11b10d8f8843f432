//! The scratch image, built by buildah from the signed tarball and run by podman.

use std::process::{Command, Stdio};

use rig::{Mcp, Run, World, eventually};
use serde_json::json;

use crate::fixtures::other_key;
use crate::{VERSION, bare_world, dist, key_file, public_key};

struct Images {
    world: World,
    /// Overlay mounts take no space in a path.
    storage: tempfile::TempDir,
}

impl Images {
    fn tool(&self, name: &str) -> Command {
        let mut command = self.world.command(name);
        command
            .arg("--root")
            .arg(self.storage.path().join("root"))
            .arg("--runroot")
            .arg(self.storage.path().join("run"));
        command.args(["--storage-driver", "vfs"]).env("TMPDIR", self.storage.path());
        command
    }

    /// A base with BusyBox and this machine's minisign stands in for Debian, which cannot be pulled here.
    fn new() -> Self {
        let images = Self { world: bare_world(), storage: tempfile::tempdir().unwrap() };
        let script = r#"mkdir -p base/bin base/tmp base/root context; cp "$(command -v busybox)" base/bin/
            for name in $(busybox --list | grep -vx busybox); do ln -s busybox base/bin/$name; done
            cp --parents -L /usr/bin/minisign $(ldd /usr/bin/minisign | grep -o '/[^ ]*') base; tar -C base -cf base.tar .
            cp -a "$1/Dockerfile" "$1/.dockerignore" "$1/packaging" context; cp -a "$2" context/dist"#;
        images
            .world
            .command("sh")
            .args(["-ec", script, "sh"])
            .arg(rig::project(""))
            .arg(dist())
            .run()
            .succeeded();
        images.tool("podman").args(["import", "base.tar", "localhost/base"]).run().succeeded();
        images
    }

    fn build(&self, key: &str) -> rig::Ran {
        let mut build = self.tool("buildah");
        build.args(["bud", "--pull-never", "--isolation", "chroot", "--tag", "localhost/cyborgy"]);
        for argument in
            ["BINARY=release", "TOOLS_IMAGE=localhost/base", &format!("RELEASE_KEY={key}")]
        {
            build.args(["--build-arg", argument]);
        }
        build.arg("context").run()
    }

    /// Read-only but for its home and /work, which last between runs.
    fn run(&self, options: &[&str], line: &str) -> Command {
        let mut run = self.tool("podman");
        run.args("--runtime runc run --rm --interactive --pull=never --cgroups no-conmon --cgroup-parent cyborgy-test".split(
            ' '
        ));
        run.args("--ulimit nofile=1024:1024 --ulimit nproc=1024:1024 --network host --read-only --cap-drop all".split(
            ' '
        ));
        run.args(["--volume", "home:/home/cyborgy", "--volume", "work:/work"])
            .args(options)
            .arg("localhost/cyborgy")
            .args(line.split(' '));
        run
    }
}

#[test]
fn the_scratch_image_verifies_itself_and_does_its_jobs() {
    let images = Images::new();
    images
        .build(&public_key(&other_key(&images.world).with_extension("pub")))
        .failed(1, "is not signed by the key");
    images.build(&public_key(&key_file("pub"))).succeeded();
    let user = images
        .tool("podman")
        .args(["inspect", "--format", "{{.Config.User}}", "localhost/cyborgy"])
        .run()
        .succeeded();
    assert_eq!(user.stdout, "65532:65532\n");
    assert!(images.run(&[], "self verify").run().succeeded().stdout.contains("signed by RW"));
    images.run(&[], "self update").run().failed(1, "pull a newer image");

    images.run(&[], "memory add Redis").run().succeeded();
    let mut server = Mcp::spawn(
        images.run(&["--entrypoint", "cyborgy-mcp", "--name", "server"], "--agent=claude"),
    );
    server.initialize("2025-11-25");
    assert!(
        server
            .request("tools/call", json!({"name": "recall", "arguments": {"query": "redis"}}))
            .to_string()
            .contains("Redis")
    );
    images
        .tool("podman")
        .args(["--runtime", "runc", "kill", "--signal", "TERM", "server"])
        .run()
        .succeeded();
    assert_eq!(server.process.wait().unwrap().code(), Some(143));

    let cybervisor =
        |line: &str| images.run(&["--entrypoint", "cybervisor"], line).run().succeeded();
    cybervisor("init");
    assert!(
        cybervisor("run task --agent mock --json").stdout.contains("\"ending\": \"completed\"")
    );
    speaks_tls(&images);
}

/// With no roots on disk the client still works, refuses a stranger, and takes a named root.
fn speaks_tls(images: &Images) {
    let world = &images.world;
    let certificate = "openssl req -x509 -newkey ed25519 -noenc -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false";
    world.ok(&format!("{certificate} -keyout tls.key -out tls.pem"));
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut server = world.line(&format!("openssl s_server -quiet -WWW -accept {address}"));
    server.arg("-cert").arg(world.path("app/tls.pem")).arg("-key").arg(world.path("app/tls.key"));
    let mut server = server.current_dir(dist()).stderr(Stdio::null()).spawn().unwrap();
    assert!(eventually(|| std::net::TcpStream::connect(address).is_ok()));

    let (line, root) = (
        format!("self update --check --from https://{address}"),
        format!("{}:/root.pem:ro", world.path("app/tls.pem").display()),
    );
    let (stranger, named) = (
        images.run(&[], &line).run(),
        images.run(&["--volume", &root, "--env", "SSL_CERT_FILE=/root.pem"], &line).run(),
    );
    server.kill().and_then(|()| server.wait()).unwrap();
    stranger.failed(1, "UnknownIssuer");
    assert!(named.succeeded().stdout.contains(&format!("offered    {VERSION}")));
}

#[test]
fn as_the_first_process_it_reaps_orphans_and_passes_signals_on() {
    let mut world = World::new();
    world.append_to_path("/usr/bin:/bin");
    world.script(
        "claude",
        "(true &); sleep 0.5; grep -l '^State:.Z' /proc/*/status >~/zombies; trap 'exit 7' TERM; touch ~/ready; while :; do sleep 0.1; done",
    );
    let mut namespace =
        world.line("unshare --pid --fork --mount-proc cyborgy claude").spawn().unwrap();
    assert!(eventually(|| world.path("home/ready").exists()));
    let first = world.read(format!("/proc/{0}/task/{0}/children", namespace.id()));
    world.command("sh").args(["-c", &format!("kill -TERM {first}")]).run().succeeded();
    assert_eq!((namespace.wait().unwrap().code(), &*world.read("home/zombies")), (Some(7), ""));
}
