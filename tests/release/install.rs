//! The tarball, install.sh, `self verify` and the pin.

use std::os::unix::fs::FileExt;

use rig::{Run, snapshot_tree};

use crate::fixtures::{Delivery, Release, other_key, serve};
use crate::{
    VERSION, bare_world, dist, do_the_main_job, install_from, installed_world, key_file,
    public_key, sha256, tree_name,
};

#[test]
fn a_release_installs_from_a_server_and_does_the_main_job() {
    let world = bare_world();
    install_from(&world, &serve(&dist(), Delivery::Whole), &[]).succeeded();
    do_the_main_job(&world);
    let verified = world.json("cyborgy self verify");
    assert_eq!(
        [&verified["version"], &verified["signed_by"]],
        [VERSION, &public_key(&key_file("pub"))]
    );
    assert!(
        world.ok("man cybervisor-resume").contains("--max-visits")
            && world.ok("man cyborgy-self-update").contains("--allow-downgrade")
    );
    for shell_file in [
        "bash-completion/completions/cybo",
        "zsh/site-functions/_cyborgy-dev",
        "fish/vendor_completions.d/cybervisor.fish",
    ] {
        assert!(world.read(format!("home/.local/share/{shell_file}")).contains("help"));
    }
    let licences = world.read("home/.local/lib/cyborgy/current/share/cyborgy/THIRD-PARTY-LICENSES");
    assert!(
        ["==> musl", "==> aws-lc-sys", "==> tokio", "Permission is hereby granted"]
            .iter()
            .all(|text| licences.contains(text))
    );

    world.ok("cyborgy memory add kept");
    world.write("home/.local/bin/other", "");
    world.ok("cyborgy self uninstall");
    let left = snapshot_tree(&world.path("home/.local"))
        .into_keys()
        .filter(|path| !world.path("home/.local").join(path).is_dir());
    assert_eq!(Vec::from_iter(left), [std::path::Path::new("bin/other")]);
    install_from(&world, dist().to_str().unwrap(), &[]).succeeded();
    assert_eq!(world.column("cyborgy memory list", "text"), ["kept"]);
}

#[test]
fn one_changed_byte_is_found() {
    let world = installed_world();
    let binary = world.path("home/.local/bin/cyborgy").canonicalize().unwrap();
    let pin = sha256(&world, &binary);
    world.ok(&format!("cyborgy self verify --sha256 {}", pin.to_uppercase()));
    world.line("cybo --version").env("CYBORGY_PIN_SHA256", &pin).run().succeeded();

    // The last bytes are of the section table, which running does not need. A copy is not yet busy.
    world.command("cp").arg(&binary).arg("../changed").run().succeeded();
    let changed = std::fs::File::options().write(true).open(world.path("changed")).unwrap();
    changed.write_all_at(b"x", changed.metadata().unwrap().len() - 1).unwrap();
    world.command("install").arg("../changed").arg(&binary).run().succeeded();
    world.run("cyborgy self verify").failed(1, "it has been changed since its release");
    world.run(&format!("cyborgy self verify --sha256 {pin}")).failed(1, "but the pin says");
    world.run("cyborgy self install --prefix elsewhere").failed(1, "but its signed digest says");
    for name in ["cybervisor", "cybo", "cyborgy", "cyborgy-dev", "cyborgy-mcp", "cyborgy-mcp-dev"] {
        world
            .command(name)
            .arg("--version")
            .env("CYBORGY_PIN_SHA256", &pin)
            .run()
            .failed(1, "but CYBORGY_PIN_SHA256 says");
    }

    world.write(
        "home/.local/lib/cyborgy/current/share/cyborgy/cyborgy.sha256",
        format!("{}  bin/cyborgy\n", sha256(&world, &binary)),
    );
    world
        .run("cyborgy self verify")
        .failed(1, "is not from a trusted key, or the file was changed");
    world.command("cp").arg(&binary).arg("../alone").run().succeeded();
    world
        .command(world.path("alone"))
        .args(["self", "verify"])
        .run()
        .failed(1, "was copied without the signed digest");
}

#[test]
fn the_script_installs_nothing_that_it_could_not_verify() {
    let world = bare_world();
    let refused = |from: &str, options: &[&str], message: &str| {
        install_from(&world, from, options).failed(1, message);
        assert!(
            snapshot_tree(&world.path("home")).is_empty()
                && snapshot_tree(&world.path("tmp")).is_empty()
        );
    };
    let from = dist().into_os_string().into_string().unwrap();
    let key = public_key(&other_key(&world).with_extension("pub"));
    refused(&from, &["--key", &key], "is not signed by the key");
    refused(&from, &["--sha256", &"0".repeat(64)], "has the SHA-256");
    refused(&serve(&dist(), Delivery::Cut), &[], "cannot fetch");

    let release = Release::draft(&world, "bad", "9.0.0").signed();
    std::fs::remove_dir_all(world.path("home/.cache")).unwrap();
    let release = release.edited("echo >>$TREE.tar.gz");
    refused(release.folder.to_str().unwrap(), &[], "has the SHA-256");
    let release =
        release.edited("touch escaped; tar -Pczf $TREE.tar.gz $TREE $TREE/../escaped; index");
    refused(release.folder.to_str().unwrap(), &[], "leaves its folder");

    let pin = sha256(&world, &dist().join(format!("{}.tar.gz", tree_name(VERSION))));
    let installed =
        install_from(&world, &from, &[&format!("--sha256={pin}"), "--prefix", "my tools"])
            .succeeded();
    assert!(
        installed.stderr.contains("is not on PATH") && world.path("app/my tools/bin/cybo").exists()
    );

    let mirror = Release {
        secret_key: world.path("other.key"),
        ..Release::draft(&world, "mirror", VERSION)
    }
    .signed();
    assert!(
        install_from(&world, mirror.folder.to_str().unwrap(), &["--key", &key])
            .succeeded()
            .stderr
            .contains("no key that this machine trusts")
    );
}

#[test]
fn signing_again_gives_the_same_tarball_and_the_index_lists_images() {
    let world = bare_world();
    let [first, second] =
        [("a", ":"), ("b", "find $TREE -exec touch -h {} +; chmod -R go-rwx $TREE")]
            .map(|(name, edit)| Release::draft(&world, name, VERSION).edited(edit).signed());
    assert_eq!(sha256(&world, &first.tarball()), sha256(&world, &second.tarball()));

    let mut sign = world.command(rig::project("scripts/release"));
    sign.args(["sign", &format!("example.com/cyborgy:1@sha256:{}", "a".repeat(64))])
        .env("SOURCE_DATE_EPOCH", "1");
    sign.env("CYBORGY_DIST", &first.folder)
        .env("CYBORGY_SIGNING_KEY", key_file("key"))
        .run()
        .succeeded();
    let check = format!(
        "minisign -VQ -P {} -m SHA256SUMS | grep -x \"cyborgy $VERSION SHA256SUMS\"; grep -x 'a*  oci:example.com/cyborgy:1' SHA256SUMS; sha256sum -c --ignore-missing SHA256SUMS",
        public_key(&key_file("pub"))
    );
    install_from(&world, first.edited(&check).folder.to_str().unwrap(), &[]).succeeded();
}
