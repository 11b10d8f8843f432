//! Finds a path to this program that will still work next month.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::env::Env;
use crate::error::{Error, Result};

/// Beside an installation's releases: the file that names its prefix.
pub const PREFIX_FILE: &str = "prefix";

/// The prefix under which `self install` has put `binary`, which is at `RELEASE/bin/cyborgy`.
pub fn install_prefix(binary: &Path) -> Option<PathBuf> {
    let prefix = std::fs::read(binary.ancestors().nth(3)?.join(PREFIX_FILE)).ok()?;
    Some(OsString::from_vec(prefix).into())
}

/// A `cyborgy` on PATH that leads to this binary, or else the binary's own path.
///
/// A link is better than its target, as upgrades move the target. A Nix profile is such a link.
pub fn find_executable(env: &Env) -> Result<PathBuf> {
    let binary = env.executable()?;
    let on_path = which::which_in_all("cyborgy", env.var("PATH"), env.cwd()?).into_iter().flatten();
    let ours = on_path.filter(|path| {
        path.is_absolute() && path.canonicalize().is_ok_and(|target| target == binary)
    });
    // `self install` keeps each release in a folder that a later update removes.
    let installed = install_prefix(binary).map(|prefix| prefix.join("bin/cyborgy"));
    let installed =
        installed.filter(|link| link.canonicalize().is_ok_and(|target| target == binary));
    ours.chain(installed).chain([binary.to_owned()]).find(|path| is_stable(env, path)).ok_or_else(
        || {
            let hint = if binary.starts_with("/nix/store") {
                "install it with `nix profile install`, and run this again from your profile"
            } else if install_prefix(binary).is_some() {
                "install it elsewhere with `cyborgy self install --prefix DIR`"
            } else {
                "install it with `cyborgy self install`, and run this again from there"
            };
            Error::failed(format!("{} is in a place that does not last", binary.display()))
                .hint(hint)
        },
    )
}

/// Whether a path is outside the Nix store, and leads into no build or temporary folder.
pub fn is_stable(env: &Env, path: &Path) -> bool {
    let temporary = env.temp_dir();
    let is_scratch = |path: &Path| {
        path.starts_with(&temporary)
            || path.ancestors().any(|folder| folder.join("CACHEDIR.TAG").exists())
    };
    path.is_relative()
        || !(path.starts_with("/nix/store")
            || is_scratch(path)
            || is_scratch(&super::fs::canonicalize_lenient(path)))
}
