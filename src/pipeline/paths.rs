//! Locates a project's pipeline file and its stages' contract artifacts (their YAML result files).

use std::path::Path;

use crate::sys::fs;

/// The directory for the artifacts that the stages' contracts require.
pub const CONTRACT_ARTIFACTS_DIR: &str = ".cybervisor/contracts/artifacts";

/// The standard name of a project's pipeline file.
pub const PIPELINE_FILE: &str = "cybervisor.yaml";

/// Returns the name of the pipeline file in `dir`. The name may be in any letter case, and may end
/// in `.yaml` or `.yml`.
pub fn find_pipeline_file(dir: &Path) -> Option<String> {
    let names: Vec<_> = fs::list_dir(dir)
        .iter()
        .filter_map(|path| path.file_name()?.to_str())
        .map(str::to_owned)
        .collect();
    // Lowercase letters sort last, so `max` prefers the lowercase name if several names match.
    let find_ignoring_case =
        |wanted: &str| names.iter().filter(|name| name.eq_ignore_ascii_case(wanted)).max().cloned();
    find_ignoring_case(PIPELINE_FILE).or_else(|| find_ignoring_case("cybervisor.yml"))
}

/// Returns the path of the contract artifact of `stage`, relative to the project.
pub fn artifact_path(stage: &str) -> String {
    format!("{CONTRACT_ARTIFACTS_DIR}/{stage}.yaml")
}
