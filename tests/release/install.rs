//! Tests the release tarball, `install.sh`, `self verify`, and pinning the binary to a SHA-256.

use std::os::unix::fs::FileExt;
use std::path::Path;

use rig::{RunExt, World, snapshot_tree};

use crate::fixtures::{DownloadBehavior, TestRelease, create_untrusted_key, serve};
use crate::{
    VERSION, bare_world, dist, install_from, installed_world, key_file, public_key, run_smoke_test,
    sha256, tree_name,
};

/// Asserts that the man pages, the shell completions and the third-party licences are installed.
fn assert_support_files_are_installed(world: &World) {
    assert!(world.run_ok("man cybervisor-resume").contains("--max-visits"));
    assert!(world.run_ok("man cyborgy-self-update").contains("--allow-downgrade"));
    for completion_file in [
        "bash-completion/completions/cybo",
        "zsh/site-functions/_cyborgy-dev",
        "fish/vendor_completions.d/cybervisor.fish",
    ] {
        assert!(world.read(format!("home/.local/share/{completion_file}")).contains("help"));
    }
    let licences = world.read("home/.local/lib/cyborgy/current/share/cyborgy/THIRD-PARTY-LICENSES");
    for text in ["==> musl", "==> aws-lc-sys", "==> tokio", "Permission is hereby granted"] {
        assert!(licences.contains(text));
    }
}

#[test]
fn a_release_installs_from_a_server_passes_the_smoke_test_and_uninstalls() {
    let world = bare_world();
    let url = serve(&dist(), DownloadBehavior::Complete);
    install_from(&world, &url, &[]).assert_success();
    run_smoke_test(&world);
    let verification = world.run_json("cyborgy self verify");
    assert_eq!(verification["version"], VERSION);
    assert_eq!(verification["signed_by"], public_key(&key_file("pub")));
    assert_support_files_are_installed(&world);

    // Uninstalling keeps the user's notes, and the files of other programs.
    world.run_ok("cyborgy memory add kept");
    world.write("home/.local/bin/other", "");
    world.run_ok("cyborgy self uninstall");
    let prefix = world.path("home/.local");
    let remaining_files: Vec<_> =
        snapshot_tree(&prefix).into_keys().filter(|path| !prefix.join(path).is_dir()).collect();
    assert_eq!(remaining_files, [Path::new("bin/other")]);
    install_from(&world, dist().to_str().unwrap(), &[]).assert_success();
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["kept"]);
}

/// Overwrites the last byte of `binary`. The binary still runs afterwards, because that byte is in
/// the ELF section table, which is not needed at run time.
fn corrupt_last_byte(world: &World, binary: &Path) {
    // A binary that is being executed cannot be opened for writing, so a copy is changed and then
    // installed over it.
    world.command("cp").arg(binary).arg("../changed").run().assert_success();
    let copy = std::fs::File::options().write(true).open(world.path("changed")).unwrap();
    let last_offset = copy.metadata().unwrap().len() - 1;
    copy.write_all_at(b"x", last_offset).unwrap();
    world.command("install").arg("../changed").arg(binary).run().assert_success();
}

#[test]
fn one_changed_byte_is_found() {
    let world = installed_world();
    let binary = world.path("home/.local/bin/cyborgy").canonicalize().unwrap();
    let pin = sha256(&world, &binary);
    world.run_ok(&format!("cyborgy self verify --sha256 {}", pin.to_uppercase()));
    world.command_line("cybo --version").env("CYBORGY_PIN_SHA256", &pin).run().assert_success();

    corrupt_last_byte(&world, &binary);
    world.run("cyborgy self verify").assert_failure(1, "has been changed since its release");
    world.run(&format!("cyborgy self verify --sha256 {pin}")).assert_failure(1, "but the pin says");
    world
        .run("cyborgy self install --prefix elsewhere")
        .assert_failure(1, "but its signed digest says");
    for entry_point in
        ["cybervisor", "cybo", "cyborgy", "cyborgy-dev", "cyborgy-mcp", "cyborgy-mcp-dev"]
    {
        let mut command = world.command(entry_point);
        command.arg("--version").env("CYBORGY_PIN_SHA256", &pin);
        command.run().assert_failure(1, "but CYBORGY_PIN_SHA256 says");
    }

    // Rewriting the digest to match the changed binary breaks the digest's signature.
    world.write(
        "home/.local/lib/cyborgy/current/share/cyborgy/cyborgy.sha256",
        format!("{}  bin/cyborgy\n", sha256(&world, &binary)),
    );
    world
        .run("cyborgy self verify")
        .assert_failure(1, "is not from a trusted key, or the file was changed");

    // A copy outside the installation has no digest to be verified against.
    world.command("cp").arg(&binary).arg("../alone").run().assert_success();
    let output = world.command(world.path("alone")).args(["self", "verify"]).run();
    output.assert_failure(1, "was copied without the signed digest");
}

#[test]
fn the_script_installs_nothing_that_it_could_not_verify() {
    let world = bare_world();
    let assert_refused = |source: &str, options: &[&str], expected_error: &str| {
        install_from(&world, source, options).assert_failure(1, expected_error);
        assert!(snapshot_tree(&world.path("home")).is_empty());
        assert!(snapshot_tree(&world.path("tmp")).is_empty());
    };
    let dist_dir = dist().into_os_string().into_string().unwrap();
    let untrusted_secret_key = create_untrusted_key(&world);
    let untrusted_public_key = public_key(&untrusted_secret_key.with_extension("pub"));
    assert_refused(&dist_dir, &["--key", &untrusted_public_key], "is not signed by the key");
    assert_refused(&dist_dir, &["--sha256", &"0".repeat(64)], "has the SHA-256");
    assert_refused(&serve(&dist(), DownloadBehavior::Truncated), &[], "cannot fetch");

    let release = TestRelease::unsigned(&world, "bad", "9.0.0").signed();
    // Signing leaves a cache directory in the home, which `assert_refused` expects to be empty.
    std::fs::remove_dir_all(world.path("home/.cache")).unwrap();
    let release = release.edited("echo >>$TREE.tar.gz");
    assert_refused(release.folder.to_str().unwrap(), &[], "has the SHA-256");
    let release =
        release.edited("touch escaped; tar -Pczf $TREE.tar.gz $TREE $TREE/../escaped; index");
    assert_refused(release.folder.to_str().unwrap(), &[], "leaves its folder");

    // The script does install with the right pin, even to a prefix that contains a space.
    let pin = sha256(&world, &dist().join(format!("{}.tar.gz", tree_name(VERSION))));
    let options = [&format!("--sha256={pin}"), "--prefix", "my tools"];
    let output = install_from(&world, &dist_dir, &options).assert_success();
    assert!(output.stderr.contains("is not on PATH"));
    assert!(world.path("app/my tools/bin/cybo").exists());

    // It also installs a release that another key signed if `--key` names that key, but it warns.
    let mut mirror = TestRelease::unsigned(&world, "mirror", VERSION);
    mirror.secret_key = untrusted_secret_key;
    let mirror = mirror.signed();
    let options = ["--key", &untrusted_public_key];
    let output = install_from(&world, mirror.folder.to_str().unwrap(), &options).assert_success();
    assert!(output.stderr.contains("no key that this machine trusts"));
}

#[test]
fn the_tarball_is_reproducible_and_the_signed_index_lists_images() {
    let world = bare_world();
    // The second tree has other timestamps and permissions, which must not affect the tarball.
    let first = TestRelease::unsigned(&world, "a", VERSION).signed();
    let second = TestRelease::unsigned(&world, "b", VERSION)
        .edited("find $TREE -exec touch -h {} +; chmod -R go-rwx $TREE")
        .signed();
    assert_eq!(sha256(&world, &first.tarball()), sha256(&world, &second.tarball()));

    let image = format!("example.com/cyborgy:1@sha256:{}", "a".repeat(64));
    let mut sign = world.command(rig::repo_path("scripts/release"));
    sign.args(["sign", &image]);
    sign.env("SOURCE_DATE_EPOCH", "1");
    sign.env("CYBORGY_DIST", &first.folder);
    sign.env("CYBORGY_SIGNING_KEY", key_file("key"));
    sign.run().assert_success();

    // The index, `SHA256SUMS`, has a line for the image. It must still work with the standard
    // tools and with `install.sh`.
    let verify_index = format!(
        "minisign -VQ -P {} -m SHA256SUMS | grep -x \"cyborgy $VERSION SHA256SUMS\"; \
         grep -x 'a*  oci:example.com/cyborgy:1' SHA256SUMS; \
         sha256sum -c --ignore-missing SHA256SUMS",
        public_key(&key_file("pub"))
    );
    let first = first.edited(&verify_index);
    install_from(&world, first.folder.to_str().unwrap(), &[]).assert_success();
}
