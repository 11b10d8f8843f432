//! Looks at the files that Git ignores. No checkpoint holds them, so only their names are known.

use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::Inspection;
use super::file_kinds::is_source_code;
use crate::checkpoint::is_cache_dir;

/// The names of the folders that builds and package managers fill with code.
const OUTPUT_DIRS: [&str; 12] = [
    "_build",
    "bin",
    "build",
    "coverage",
    "deps",
    "dist",
    "generated",
    "obj",
    "out",
    "target",
    "tmp",
    "vendor",
];
/// The extensions of the ignored files that a user keeps, and that no build makes again.
const PRIVATE_EXTENSIONS: [&str; 5] = ["db", "key", "pem", "sqlite", "sqlite3"];

/// Returns a source file from each new ignored folder, and each new ignored source file. The checks
/// may depend on them, but neither the run's patch nor its commit has them.
pub fn find_new_sources(inspection: &Inspection<'_>) -> Vec<PathBuf> {
    let root = inspection.store.root();
    let mut sources = Vec::new();
    for path in inspection.store.newly_ignored(inspection.end) {
        if inspection.by_products.contains(path) {
            continue;
        }
        let walk = WalkDir::new(root.join(path)).follow_root_links(false).into_iter();
        let mut entries = walk.filter_entry(|entry| !is_tool_output(entry.path())).flatten();
        if let Some(entry) = entries.find(|entry| is_handwritten_source(entry.path())) {
            sources.extend(entry.path().strip_prefix(root).map(Path::to_owned));
        }
    }
    sources
}

/// Returns the user's own ignored files, such as `.env`, that have been deleted.
pub fn find_deleted(inspection: &Inspection<'_>) -> Vec<PathBuf> {
    let root = inspection.store.root();
    let private_files = inspection.store.ignored_at_start().iter().filter(|path| is_private(path));
    let deleted = private_files.filter(|path| root.join(path).symlink_metadata().is_err());
    deleted.map(|path| path.to_path_buf()).collect()
}

fn is_tool_output(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with('.') || OUTPUT_DIRS.contains(&&*name) || is_cache_dir(path)
}

/// A compiler for TypeScript puts a source map or a declaration beside each file that it writes.
fn is_handwritten_source(path: &Path) -> bool {
    let is_compiled = path.with_added_extension("map").exists()
        || path.with_extension("d.ts").exists()
        || path.to_string_lossy().ends_with(".d.ts");
    is_source_code(path) && !is_compiled
}

fn is_private(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let extension = path.extension().unwrap_or_default().to_string_lossy();
    name.starts_with(".env") || name.contains(".local") || PRIVATE_EXTENSIONS.contains(&&*extension)
}
