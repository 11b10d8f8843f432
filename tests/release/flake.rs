//! What can be checked of the flake with no network: its syntax, its lock, and its own logic on
//! stubs. Nothing here builds it.

use std::path::{Path, PathBuf};
use std::process::Command;

use rig::{Run, World};
use serde_json::Value;

use crate::{VERSION, bare_world, dist, tree_name};

/// The files that Git would hand to Nix, in `flake/`.
fn checkout() -> World {
    let mut world = bare_world();
    // Nix takes no space in a flake's path or in its store's.
    let folder = tempfile::tempdir().unwrap().keep();
    world.set(
        "NIX_CONFIG",
        format!(
            "experimental-features = nix-command flakes\nsubstituters =\nuse-registries = false\nbuild-users-group =\nstore = {}/store",
            folder.display(),
        ),
    );
    world.cwd = folder;
    let copy = r#"mkdir flake; cd "$1"; git -c safe.directory='*' ls-files -z --cached --others --exclude-standard | tar --null --ignore-failed-read -cT - | tar -xC "$OLDPWD/flake""#;
    world.command("sh").args(["-ec", copy, "sh"]).arg(rig::project("")).run().succeeded();
    world
}

fn nix(world: &World, line: &str) -> Command {
    world.line(&format!(
        "nix --offline {}",
        line.replace("FLAKE", &format!("path:{}/flake", world.cwd.display()))
    ))
}

fn evaluate(world: &World, attribute: &str, function: &str) -> Value {
    let mut eval = nix(world, &format!("eval --json --no-write-lock-file FLAKE#{attribute}"));
    for input in ["nixpkgs", "crane", "rust-overlay"] {
        eval.args([
            "--override-input",
            input,
            &format!("path:{}/flake/tests/nix-stubs/{input}", world.cwd.display()),
        ]);
    }
    serde_json::from_str(&eval.args(["--apply", function]).run().succeeded().stdout).unwrap()
}

fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap().keys().map(String::as_str).collect()
}

#[test]
fn the_flake_parses_agrees_with_its_lock_and_evaluates() {
    let world = checkout();
    world.ok("nix-instantiate --parse flake/flake.nix");
    nix(&world, "flake metadata --no-update-lock-file FLAKE").run().succeeded();

    let each = |field: &str| format!("builtins.mapAttrs (_: output: output.{field})");
    let mut entry_points = Vec::from_iter(
        rig::snapshot_tree(&dist().join(tree_name(VERSION)).join("bin")).into_keys(),
    );
    entry_points.push("default".into());
    for system in ["x86_64-linux", "aarch64-linux"] {
        let packages = evaluate(&world, &format!("packages.{system}"), &each("drvPath"));
        assert_eq!(keys(&packages), ["cyborgy", "default", "image"]);
        assert_eq!(
            keys(&evaluate(&world, &format!("checks.{system}"), &each("drvPath"))),
            ["clippy", "format", "smoke", "unit"]
        );
        assert_eq!(
            keys(&evaluate(&world, &format!("devShells.{system}"), &each("drvPath"))),
            ["default"]
        );
        assert_eq!(
            Vec::from_iter(
                keys(&evaluate(&world, &format!("apps.{system}"), &each("program")))
                    .into_iter()
                    .map(PathBuf::from)
            ),
            entry_points
        );
        let overlaid = format!(
            "overlay: (overlay {{ stdenv.hostPlatform.system = \"{system}\"; }} {{ }}).cyborgy.drvPath"
        );
        assert_eq!(evaluate(&world, "overlays.default", &overlaid), packages["default"]);
        let given =
            evaluate(&world, &format!("packages.{system}.default"), "package: package.given");
        assert!(
            given.as_str().unwrap().contains(&system.replace("-linux", "_unknown_linux_musl")),
            "{given}"
        );
    }

    let service = r#"module: let
        lib = { mkDefault = value: value; mkIf = is: value: if is then value else null; escapeShellArgs = toString; };
        outer = module { inherit lib; pkgs.stdenv.hostPlatform.system = "x86_64-linux"; };
        config.services.cyborgy = outer.services.cyborgy // { enable = true; listen = "L"; publicUrl = "U"; environmentFile = null; };
    in (import (builtins.head outer.imports) { inherit config lib; }).config.systemd.services.cyborgy"#;
    let command =
        evaluate(&world, "nixosModules.default", service)["serviceConfig"]["ExecStart"].take();
    assert!(
        command.as_str().unwrap().ends_with("/bin/cyborgy serve --listen L --public-url U"),
        "{command}"
    );

    let worker = service
        .replace("builtins.head outer.imports", "builtins.elemAt outer.imports 1")
        .replace(
            "{ enable = true;",
            r#"{ worker = { enable = true; name = "N"; user = "U"; root = "~"; path = []; environmentFile = null; };"#,
        );
    let unit = evaluate(&world, "nixosModules.default", &format!("{worker}-worker"));
    let command = unit["serviceConfig"]["ExecStart"].as_str().unwrap();
    assert!(command.ends_with("/bin/cyborgy worker start --foreground --name N"), "{command}");

    let flake = world.cwd.join("flake/flake.nix");
    std::fs::write(&flake, world.read(&flake).replace("nixpkgs-unstable", "nixos-25.05")).unwrap();
    assert!(!nix(&world, "flake metadata --no-update-lock-file FLAKE").run().status.success());
    std::fs::remove_dir_all(&world.cwd).unwrap();
}

#[test]
fn the_filtered_source_holds_every_file_that_the_build_includes() {
    let world = checkout();
    let source =
        world.ok("nix-instantiate --eval --read-write-mode --json flake/packaging/source.nix");
    let source = world.cwd.join(format!("store{}", source.trim_matches('"')));

    // Cargo lists the files that the compiler read, with the path of the checkout that it built in.
    let read = world.read(rig::binary().with_extension("d")).replace("\\ ", "\0");
    let files: Vec<_> = read
        .split_whitespace()
        .skip(1)
        .map(|file| PathBuf::from(file.replace('\0', " ")))
        .collect();
    let top = files
        .iter()
        .find(|file| file.ends_with("src/main.rs"))
        .unwrap()
        .ancestors()
        .nth(2)
        .unwrap();
    let included: Vec<_> = files.iter().filter_map(|file| file.strip_prefix(top).ok()).collect();
    assert!(["sql", "yaml", "md", "mjs"].iter().all(|kind| {
        included.iter().any(|file| file.extension().is_some_and(|found| found == *kind))
    }));
    for file in included.into_iter().chain([".cargo/config.toml", "Cargo.lock"].map(Path::new)) {
        assert!(source.join(file).is_file(), "packaging/source.nix drops {}", file.display());
    }
    Command::new(env!("CARGO"))
        .args(["metadata", "--frozen", "--no-deps", "--format-version=1"])
        .current_dir(&source)
        .run()
        .succeeded();
    assert!(!source.join("docs").exists());
    std::fs::remove_dir_all(&world.cwd).unwrap();
}
