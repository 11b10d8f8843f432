//! Gives a meaning to the paths with which the user widens the sandbox.

use std::path::{Component, Path, PathBuf};

use crate::error::Result;
use crate::model::sandbox::SandboxSettings;
use crate::sys::env::Env;

/// Makes the paths that lead out of the project, such as `../lib`, absolute from `source_dir`. In a
/// worktree they would lead elsewhere, whereas a path within the project should follow the work.
pub fn anchor_outside_paths(settings: &mut SandboxSettings, source_dir: &Path) {
    for path in settings.write.iter_mut().chain(&mut settings.read) {
        if Path::new(path).components().any(|part| part == Component::ParentDir) {
            *path = source_dir.join(&*path).to_string_lossy().into_owned();
        }
    }
}

/// Returns `paths` as absolute paths, from the user's home or from the current folder of `env`.
pub(super) fn to_absolute(env: &Env, paths: &[String]) -> Result<Vec<PathBuf>> {
    let mut absolute_paths = Vec::new();
    for path in paths {
        let absolute_path = env.cwd()?.join(env.expand_home(path)?);
        // Rebuilding the path from its components removes redundant slashes and `.` segments.
        absolute_paths.push(absolute_path.components().collect());
    }
    Ok(absolute_paths)
}
