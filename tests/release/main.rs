//! Tests of a signed release, its image and the flake. `scripts/test` builds the release, with a
//! throwaway key, and runs these where there is nothing but loopback.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod deployment;
mod fixtures;
mod flake;
mod image;
mod install;
mod update;
mod worker_updates;

use std::path::{Path, PathBuf};

use rig::{Ran, Run, World};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The folder of the release that was built.
fn dist() -> PathBuf {
    std::env::var_os("CYBORGY_TEST_DIST").unwrap().into()
}

/// The throwaway key's file with this extension.
fn key_file(extension: &str) -> PathBuf {
    Path::new(&std::env::var_os("CYBORGY_TEST_KEYS").unwrap()).with_extension(extension)
}

fn public_key(file: &Path) -> String {
    std::fs::read_to_string(file).unwrap().lines().last().unwrap().to_owned()
}

fn tree_name(version: &str) -> String {
    format!("cyborgy-{version}-{}-unknown-linux-musl", std::env::consts::ARCH)
}

/// A machine with the usual tools, and no Cyborgy.
fn bare_world() -> World {
    World::assert_offline();
    let mut world = World::new();
    world.set(
        "PATH",
        format!("{}:/usr/bin:/bin:/usr/sbin", world.path("home/.local/bin").display()),
    );
    world
}

/// Runs the release's install.sh as `curl | sh` would.
fn install_from(world: &World, from: &str, options: &[&str]) -> Ran {
    let script = std::fs::read(dist().join("install.sh")).unwrap();
    world.command("sh").args(["-s", "--", "--from", from]).args(options).run_with_input(&script)
}

fn installed_world() -> World {
    let world = bare_world();
    install_from(&world, dist().to_str().unwrap(), &[]).succeeded();
    world
}

fn sha256(world: &World, file: &Path) -> String {
    world.command("sha256sum").arg(file).run().succeeded().stdout[..64].to_owned()
}

fn do_the_main_job(world: &World) {
    world.command(rig::project("packaging/smoke.sh")).run().succeeded();
}
