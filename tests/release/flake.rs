//! Tests what can be checked of the Nix flake without a network: its syntax, its lock file, and its
//! own logic, evaluated against stubs of its inputs. No test here builds the flake.

use std::path::{Path, PathBuf};
use std::process::Command;

use rig::{RunExt, World};
use serde_json::Value;

use crate::{VERSION, bare_world, dist, tree_name};

/// A Nix expression for a function that takes the flake's NixOS module, enables the server, and
/// returns its systemd service. It supplies stubs for the parts of `lib` that the module uses.
const SERVER_SERVICE_FUNCTION: &str = r#"module: let
        lib = { mkDefault = value: value; mkIf = is: value: if is then value else null; escapeShellArgs = toString; };
        outer = module { inherit lib; pkgs.stdenv.hostPlatform.system = "x86_64-linux"; };
        config.services.cyborgy = outer.services.cyborgy // { enable = true; listen = "L"; publicUrl = "U"; environmentFile = null; };
    in (import (builtins.head outer.imports) { inherit config lib; pkgs.bash = "BASH"; }).config.systemd.services.cyborgy"#;

/// Returns a machine whose working directory has a private Nix store in `store/`, and a copy of the
/// repository in `flake/`. The copy leaves out the files that Git ignores, as Nix does.
///
/// The caller must remove the working directory, because it is outside the world's root.
fn world_with_flake() -> World {
    let mut world = bare_world();
    // The world's root has a space in its path, which Nix does not allow for a flake or a store.
    let work_dir = tempfile::tempdir().unwrap().keep();
    let nix_config = format!(
        "experimental-features = nix-command flakes\n\
         substituters =\n\
         use-registries = false\n\
         build-users-group =\n\
         store = {}/store",
        work_dir.display(),
    );
    world.set_env("NIX_CONFIG", nix_config);
    world.cwd = work_dir;

    let copy_repository = concat!(
        r#"mkdir flake; cd "$1"; "#,
        "git -c safe.directory='*' ls-files -z --cached --others --exclude-standard",
        " | tar --null --ignore-failed-read -cT -",
        r#" | tar -xC "$OLDPWD/flake""#,
    );
    let mut shell = world.command("sh");
    shell.args(["-ec", copy_repository, "sh"]).arg(rig::repo_path(""));
    shell.run().assert_success();
    world
}

/// Builds an offline `nix` command. The word `FLAKE` in `args` stands for the copied flake.
fn nix_command(world: &World, args: &str) -> Command {
    let flake_ref = format!("path:{}/flake", world.cwd.display());
    let args = args.replace("FLAKE", &flake_ref);
    world.command_line(&format!("nix --offline {args}"))
}

/// Applies the Nix expression `function` to an output of the flake, and returns the result as JSON.
/// The flake's inputs are replaced with the stubs in `tests/nix-stubs`.
fn evaluate(world: &World, attribute: &str, function: &str) -> Value {
    let args = format!("eval --json --no-write-lock-file FLAKE#{attribute}");
    let mut eval = nix_command(world, &args);
    for input in ["nixpkgs", "crane", "rust-overlay"] {
        let stub = format!("path:{}/flake/tests/nix-stubs/{input}", world.cwd.display());
        eval.args(["--override-input", input, &stub]);
    }
    let output = eval.args(["--apply", function]).run().assert_success();
    serde_json::from_str(&output.stdout).unwrap()
}

/// Evaluates `field` of every output under `attribute`, and returns the values by output name.
fn evaluate_each(world: &World, attribute: &str, field: &str) -> Value {
    evaluate(world, attribute, &format!("builtins.mapAttrs (_: output: output.{field})"))
}

fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap().keys().map(String::as_str).collect()
}

/// Asserts that the flake has the expected packages, checks, development shells, apps and overlay
/// for `system`.
fn assert_outputs_for_system(world: &World, system: &str, expected_apps: &[PathBuf]) {
    let packages = evaluate_each(world, &format!("packages.{system}"), "drvPath");
    assert_eq!(keys(&packages), ["cyborgy", "default", "image"]);

    let checks = evaluate_each(world, &format!("checks.{system}"), "drvPath");
    assert_eq!(keys(&checks), ["clippy", "format", "smoke", "unit"]);

    let dev_shells = evaluate_each(world, &format!("devShells.{system}"), "drvPath");
    assert_eq!(keys(&dev_shells), ["default"]);

    let apps = evaluate_each(world, &format!("apps.{system}"), "program");
    let app_names: Vec<_> = keys(&apps).into_iter().map(PathBuf::from).collect();
    assert_eq!(app_names, expected_apps);

    let apply_overlay = format!(
        "overlay: (overlay {{ stdenv.hostPlatform.system = \"{system}\"; }} {{ }}).cyborgy.drvPath"
    );
    assert_eq!(evaluate(world, "overlays.default", &apply_overlay), packages["default"]);

    // A stub derivation records all its arguments in the attribute `given`.
    let build_args =
        evaluate(world, &format!("packages.{system}.default"), "package: package.given");
    let musl_target = system.replace("-linux", "_unknown_linux_musl");
    assert!(build_args.as_str().unwrap().contains(&musl_target), "{build_args}");
}

/// Checks the commands that the NixOS module's server service and worker service run.
fn assert_nixos_service_commands(world: &World) {
    let server_service = evaluate(world, "nixosModules.default", SERVER_SERVICE_FUNCTION);
    let command = server_service["serviceConfig"]["ExecStart"].as_str().unwrap();
    assert!(command.ends_with("/bin/cyborgy serve --listen L --public-url U"), "{command}");

    // The worker's function is derived from the server's. It takes the module's second import,
    // enables the worker instead of the server, and selects the service `cyborgy-worker`.
    let worker_options = concat!(
        r#"{ worker = { enable = true; name = "N"; user = "U"; root = "~"; "#,
        "path = []; environmentFile = null; };",
    );
    let mut worker_service_function = SERVER_SERVICE_FUNCTION
        .replace("builtins.head outer.imports", "builtins.elemAt outer.imports 1")
        .replace("{ enable = true;", worker_options);
    worker_service_function.push_str("-worker");
    let worker_service = evaluate(world, "nixosModules.default", &worker_service_function);
    let command = worker_service["serviceConfig"]["ExecStart"].as_str().unwrap();
    assert!(command.ends_with("/bin/cyborgy worker start --foreground --name N"), "{command}");
    assert_eq!(worker_service["path"][0], "BASH");
}

#[test]
fn the_flake_parses_matches_its_lock_file_and_evaluates() {
    let world = world_with_flake();
    let check_lock_file =
        || nix_command(&world, "flake metadata --no-update-lock-file FLAKE").run();
    world.run_ok("nix-instantiate --parse flake/flake.nix");
    check_lock_file().assert_success();

    // The flake has an app for each entry point of the release, and a default app.
    let release_bin_dir = dist().join(tree_name(VERSION)).join("bin");
    let mut expected_apps: Vec<_> = rig::snapshot_tree(&release_bin_dir).into_keys().collect();
    expected_apps.push("default".into());
    for system in ["x86_64-linux", "aarch64-linux"] {
        assert_outputs_for_system(&world, system, &expected_apps);
    }
    assert_nixos_service_commands(&world);

    // Changing an input proves that the check of the lock file can fail.
    let flake_file = world.cwd.join("flake/flake.nix");
    let changed_flake = world.read(&flake_file).replace("nixpkgs-unstable", "nixos-25.05");
    std::fs::write(&flake_file, changed_flake).unwrap();
    assert!(!check_lock_file().status.success());
    std::fs::remove_dir_all(&world.cwd).unwrap();
}

/// Returns the repository's files that the compiler read to build the binary under test, relative
/// to the repository's root.
fn compiled_files(world: &World) -> Vec<PathBuf> {
    // Cargo's `.d` file is a Makefile rule: the target, and then its inputs, separated by spaces.
    // An escaped space within a path is replaced with NUL while the rule is split.
    let rule = world.read(rig::binary().with_extension("d")).replace("\\ ", "\0");
    let inputs: Vec<_> = rule
        .split_whitespace()
        .skip(1)
        .map(|path| PathBuf::from(path.replace('\0', " ")))
        .collect();

    // The paths start with the checkout that Cargo built in, which may not be this one.
    let main_file = inputs.iter().find(|path| path.ends_with("src/main.rs")).unwrap();
    let checkout_root = main_file.ancestors().nth(2).unwrap();
    inputs
        .iter()
        .filter_map(|path| path.strip_prefix(checkout_root).ok())
        .map(Path::to_owned)
        .collect()
}

#[test]
fn the_filtered_source_has_every_file_that_the_build_needs() {
    let world = world_with_flake();
    let quoted_store_path =
        world.run_ok("nix-instantiate --eval --read-write-mode --json flake/packaging/source.nix");
    let source_dir = world.cwd.join(format!("store{}", quoted_store_path.trim_matches('"')));

    // The list must cover the files that are embedded in the binary, and not only the Rust code.
    let mut needed_files = compiled_files(&world);
    for extension in ["sql", "yaml", "md", "mjs"] {
        assert!(needed_files.iter().any(|file| file.extension() == Some(extension.as_ref())));
    }
    needed_files.push(".cargo/config.toml".into());
    needed_files.push("Cargo.lock".into());
    for file in &needed_files {
        assert!(source_dir.join(file).is_file(), "packaging/source.nix drops {}", file.display());
    }

    Command::new(env!("CARGO"))
        .args(["metadata", "--frozen", "--no-deps", "--format-version=1"])
        .current_dir(&source_dir)
        .run()
        .assert_success();
    assert!(!source_dir.join("docs").exists());
    std::fs::remove_dir_all(&world.cwd).unwrap();
}
