//! Tests a signed release, its container image and the Nix flake. `scripts/test` builds the
//! release, signs it with a throwaway key, and runs these tests in a network namespace that has
//! only loopback.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod deployment;
mod fixtures;
mod flake;
mod image;
mod install;
mod update;
mod worker_updates;

use std::path::{Path, PathBuf};

use rig::{RunExt, RunOutput, World};

/// The version of the release under test.
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Returns the directory that holds the release under test.
fn dist() -> PathBuf {
    std::env::var_os("CYBORGY_TEST_DIST").unwrap().into()
}

/// Returns the path of one half of the throwaway signing key. `extension` is `pub` for the public
/// key, or `key` for the secret key.
fn key_file(extension: &str) -> PathBuf {
    let base_path = std::env::var_os("CYBORGY_TEST_KEYS").unwrap();
    Path::new(&base_path).with_extension(extension)
}

/// Reads the key from a minisign public key file, skipping the comment line above it.
fn public_key(file: &Path) -> String {
    let content = std::fs::read_to_string(file).unwrap();
    content.lines().last().unwrap().to_owned()
}

/// Returns the name of the top-level directory in a release's tarball for this architecture. The
/// tarball has the same name, followed by `.tar.gz`.
fn tree_name(version: &str) -> String {
    format!("cyborgy-{version}-{}-unknown-linux-musl", std::env::consts::ARCH)
}

/// Returns a machine that has the system's tools, but no Cyborgy.
fn bare_world() -> World {
    World::assert_offline();
    let mut world = World::new();
    let user_bin_dir = world.path("home/.local/bin");
    world.set_env("PATH", format!("{}:/usr/bin:/bin:/usr/sbin", user_bin_dir.display()));
    world
}

/// Pipes the release's `install.sh` to a shell, as `curl | sh` does. `source` is the URL or the
/// directory that the script installs from.
fn install_from(world: &World, source: &str, options: &[&str]) -> RunOutput {
    let script = std::fs::read(dist().join("install.sh")).unwrap();
    world.command("sh").args(["-s", "--", "--from", source]).args(options).run_with_input(&script)
}

/// Returns a machine on which the release under test is installed.
fn installed_world() -> World {
    let world = bare_world();
    install_from(&world, dist().to_str().unwrap(), &[]).assert_success();
    world
}

/// Returns the SHA-256 of a file, in hexadecimal.
fn sha256(world: &World, file: &Path) -> String {
    const HEX_DIGITS: usize = 64;
    let output = world.command("sha256sum").arg(file).run().assert_success();
    output.stdout[..HEX_DIGITS].to_owned()
}

/// Runs `packaging/smoke.sh`, which checks the main features of the installed binary.
fn run_smoke_test(world: &World) {
    world.command(rig::repo_path("packaging/smoke.sh")).run().assert_success();
}
