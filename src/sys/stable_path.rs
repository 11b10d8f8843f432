//! Finds a path to this program that keeps working after upgrades and cleanups.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::env::Env;
use crate::error::{Error, Result};

/// The name of the file that records the `--prefix` of `self install`: the folder whose `bin` holds
/// the links to this program. The file is next to the release folders.
pub const PREFIX_FILE: &str = "prefix";

const NIX_STORE_DIR: &str = "/nix/store";

/// Returns the prefix under which `self install` has installed `binary`, or `None` if `binary` was
/// installed in another way.
pub fn install_prefix(binary: &Path) -> Option<PathBuf> {
    // An installed binary is at `RELEASES_DIR/RELEASE/bin/cyborgy`.
    let releases_dir = binary.ancestors().nth(3)?;
    let prefix = std::fs::read(releases_dir.join(PREFIX_FILE)).ok()?;
    Some(OsString::from_vec(prefix).into())
}

/// Returns the first stable path to this binary. The candidates are each `cyborgy` on PATH, then
/// the link that `self install` has made, and then the binary's own path.
///
/// A link is preferred to its target, because upgrades move the target. A Nix profile is such a
/// link.
pub fn find_stable_path(env: &Env) -> Result<PathBuf> {
    let binary = env.executable()?;
    let resolves_to_binary = |path: &Path| path.canonicalize().is_ok_and(|target| target == binary);

    let links_on_path = which::which_in_all("cyborgy", env.var("PATH"), env.cwd()?)
        .into_iter()
        .flatten()
        .filter(|path| path.is_absolute() && resolves_to_binary(path));
    // `self install` keeps each release in a folder that a later update removes.
    let installed_link = install_prefix(binary)
        .map(|prefix| prefix.join("bin/cyborgy"))
        .filter(|link| resolves_to_binary(link));

    let mut candidates = links_on_path.chain(installed_link).chain([binary.to_owned()]);
    candidates.find(|path| is_stable(env, path)).ok_or_else(|| unstable_path_error(binary))
}

/// Returns the error for a binary that has no stable path, with a hint on how to install it.
fn unstable_path_error(binary: &Path) -> Error {
    let hint = if binary.starts_with(NIX_STORE_DIR) {
        "install it with `nix profile install`, and run this again from your profile"
    } else if install_prefix(binary).is_some() {
        "install it elsewhere with `cyborgy self install --prefix DIR`"
    } else {
        "install it with `cyborgy self install`, and run this again from there"
    };
    Error::failed(format!(
        "{} is in a location that an upgrade or a cleanup may remove",
        binary.display()
    ))
    .hint(hint)
}

/// Returns whether `path` is likely to keep working after upgrades and cleanups.
///
/// A path in the Nix store is unstable, but a link into that store is stable, because Nix updates
/// its profile links. A path in a build or temporary folder is unstable, and so is a link into one.
/// A relative path, such as a bare command name, has no fixed location and counts as stable.
pub fn is_stable(env: &Env, path: &Path) -> bool {
    if path.is_relative() {
        return true;
    }
    if path.starts_with(NIX_STORE_DIR) {
        return false;
    }
    let temp_dir = env.temp_dir();
    // Build tools such as Cargo mark their output folders with a `CACHEDIR.TAG` file.
    let is_temporary = |path: &Path| {
        path.starts_with(&temp_dir) || path.ancestors().any(|dir| dir.join("CACHEDIR.TAG").exists())
    };
    !is_temporary(path) && !is_temporary(&super::fs::canonicalize_lenient(path))
}
