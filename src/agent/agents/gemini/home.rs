//! Creates a substitute home directory for each launch of Gemini, and syncs it back afterwards.
//!
//! A substitute home holds symlinks to everything in the real home, plus our extension. Most writes
//! follow those links into the real home. But Gemini also creates new files, replaces links by
//! renaming files over them, and removes links, for example when the user logs in or out.
//!
//! [`sync_to_real_home`] repeats such changes in the real home. A substitute is removed only once
//! its sync has succeeded and the launch that used it is over.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use walkdir::WalkDir;

use crate::agent::PLUGIN_NAME;
use crate::error::{IoContext, Result};
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;
use crate::sys::fs::{
    create_private_dir, list_dir, lock_dir, modified_at, remove, write_atomic_with,
};
use crate::sys::process::ProcessId;

/// The variable that tells Gemini which directory to use as the user's home.
pub const HOME_ENV_VAR: &str = "GEMINI_CLI_HOME";

/// The directory that holds the substitute homes, relative to our data directory.
const SUBSTITUTE_HOMES_DIR: &str = "gemini/homes";
/// The directory that keeps each file that lost a conflict or that Gemini deleted, relative to our
/// data directory.
const BACKUP_DIR: &str = "gemini/superseded";

/// The directory that holds Gemini's extensions, relative to a home.
const EXTENSIONS_DIR: &str = ".gemini/extensions";
/// The directories of a substitute that are real directories instead of links, so that it can hold
/// one more extension than the real home. The empty path is the substitute itself.
const MIRRORED_DIRS: [&str; 3] = ["", ".gemini", EXTENSIONS_DIR];
/// The directories that Gemini writes its sessions to. They are created in the real home first, so
/// that the substitute links to them and sessions go straight there.
const SESSION_DIRS: [&str; 2] = [".gemini/tmp", ".gemini/history"];

/// A link in a substitute that points to the real home. It is created last and removed first, so
/// a substitute that has it is complete.
const REAL_HOME_LINK: &str = ".cyborgy-real-home";
/// A file in a substitute that lists the paths whose removal must be repeated in the real home. Its
/// modification time is the time of the last sync.
const SYNC_RECORD_FILE: &str = ".cyborgy-shared";
/// A file that the driver creates in a substitute once Gemini has exited. It tells
/// [`sync_to_real_home`] that the launch is over even if the process that started Gemini lives on.
pub const EXIT_MARKER_FILE: &str = ".cyborgy-over";

/// A file in a substitute whose Gemini is in the sandbox. Only new state is synced from there, as
/// the sync would otherwise write settings, or follow links, on behalf of a confined process.
const SANDBOX_MARKER_FILE: &str = ".cyborgy-sandboxed";

/// The entries of `.gemini` that say what Gemini runs, or what it is told.
pub const USER_SETTINGS: [&str; 11] = [
    ".env",
    "GEMINI.md",
    "agents",
    "commands",
    "extensions",
    "hooks",
    "policies",
    "settings.json",
    "skills",
    "trustedFolders.json",
    "trusted_hooks.json",
];

/// The allowance for file timestamps, which lag the system clock by up to one kernel tick.
const MAX_FILE_TIME_LAG: Duration = Duration::from_millis(20);

/// Returns the home that Gemini would use if the user ran it directly. This also works when we run
/// inside a launch of Gemini, where the environment points to a substitute.
pub fn real_home(env: &Env) -> Result<PathBuf> {
    let home = env.var_dir_or_home(HOME_ENV_VAR, "")?;
    Ok(home.join(REAL_HOME_LINK).read_link().unwrap_or(home))
}

/// Creates a substitute for `real_home` that also has the extension in `extension_dir`, and returns
/// its path.
pub fn create_substitute(dirs: &Dirs, real_home: &Path, extension_dir: &Path) -> Result<PathBuf> {
    let homes_dir = dirs.data.join(SUBSTITUTE_HOMES_DIR);
    let _lock = lock_dir(&homes_dir)?;
    // The name starts with this process's id, so that a sync can tell whether the launch is over.
    let name_prefix = format!("{}.", ProcessId::current()?);
    let substitute = tempfile::TempDir::with_prefix_in(name_prefix, &homes_dir)
        .io_context("write in", &homes_dir)?
        .keep();
    for session_dir in SESSION_DIRS {
        create_private_dir(&real_home.join(session_dir))?;
    }
    create_private_dir(&substitute.join(EXTENSIONS_DIR))?;

    let create_link = |target: &Path, relative_path: &Path| {
        let link = substitute.join(relative_path);
        symlink(target, &link).io_context("create", &link)
    };
    let own_extension = own_extension_path();
    for mirrored_dir in MIRRORED_DIRS {
        for real_path in list_dir(&real_home.join(mirrored_dir)) {
            let relative_path = real_path.strip_prefix(real_home).unwrap_or(&real_path);
            let is_mirrored = MIRRORED_DIRS.iter().any(|dir| relative_path == Path::new(dir));
            if relative_path != own_extension && !is_mirrored {
                create_link(&real_path, relative_path)?;
            }
        }
    }
    create_link(extension_dir, &own_extension)?;
    write_sync_record(&substitute, SystemTime::now())?;
    create_link(real_home, Path::new(REAL_HOME_LINK))?;
    Ok(substitute)
}

/// Notes that the Gemini which uses `substitute` is in the sandbox.
pub fn mark_as_sandboxed(substitute: &Path) -> Result<()> {
    let marker = substitute.join(SANDBOX_MARKER_FILE);
    fs::write(&marker, "").io_context("create", &marker)
}

/// Copies the changes in every substitute to its real home, and removes the substitutes whose
/// launch is over. Returns warnings for the user.
pub fn sync_to_real_home(dirs: &Dirs) -> Vec<String> {
    let homes_dir = dirs.data.join(SUBSTITUTE_HOMES_DIR);
    let mut warnings = Vec::new();
    if !homes_dir.is_dir() {
        return warnings;
    }
    let Ok(_lock) = lock_dir(&homes_dir) else { return warnings };
    let Ok(current_process) = ProcessId::current() else { return warnings };

    for substitute in list_dir(&homes_dir) {
        let is_launch_over = !current_process.owner_may_be_alive(&substitute)
            || substitute.join(EXIT_MARKER_FILE).exists();
        if !is_launch_over && substitute.join(SANDBOX_MARKER_FILE).exists() {
            // A running agent could turn a file into a link while it is being copied.
            continue;
        }
        let mut result = sync_substitute(dirs, &substitute, &mut warnings);
        if !is_launch_over {
            // An error is not reported here, because files come and go while we read a home that
            // is in use.
            continue;
        }
        if result.is_ok() {
            let _ = fs::remove_file(substitute.join(REAL_HOME_LINK));
            result = remove(&substitute);
        }
        if let Err(error) = result {
            warnings.push(format!(
                "what Gemini wrote stays in {} for now: {}",
                substitute.display(),
                error.message
            ));
        }
    }
    warnings
}

/// Copies the changes in one substitute to its real home.
fn sync_substitute(dirs: &Dirs, substitute: &Path, warnings: &mut Vec<String>) -> Result<()> {
    // A substitute without this link was only partly created or removed, and has nothing to sync.
    let Ok(real_home) = substitute.join(REAL_HOME_LINK).read_link() else { return Ok(()) };

    let record_path = substitute.join(SYNC_RECORD_FILE);
    let last_synced_at = modified_at(&record_path);
    let started_at = SystemTime::now();
    let tracked_paths = fs::read_to_string(&record_path).unwrap_or_default();
    let mut sync = HomeSync {
        substitute,
        real_home,
        backup_dir: dirs.data.join(BACKUP_DIR),
        last_synced_at,
        tracked_paths,
        warnings,
    };
    if substitute.join(SANDBOX_MARKER_FILE).exists() {
        return sync.copy_state_files();
    }
    sync.copy_changes()?;
    sync.repeat_removals()?;
    write_sync_record(substitute, started_at)
}

/// The state of one sync from a substitute to its real home.
struct HomeSync<'a> {
    substitute: &'a Path,
    real_home: PathBuf,
    backup_dir: PathBuf,
    last_synced_at: SystemTime,
    /// The logins and extensions that the substitute had at the last sync, as one relative path on
    /// each line.
    tracked_paths: String,
    warnings: &'a mut Vec<String>,
}

impl HomeSync<'_> {
    /// Copies the files, directories and links that were created or changed in the substitute.
    fn copy_changes(&mut self) -> Result<()> {
        let gemini_dir = self.substitute.join(".gemini");
        let is_skipped = |path: &Path| path.parent() == Some(&gemini_dir) && is_temporary(path);
        let entries = WalkDir::new(self.substitute)
            .min_depth(1)
            .into_iter()
            .filter_entry(|entry| !is_skipped(entry.path()));
        for entry in entries {
            let entry = entry.io_context("read", self.substitute)?;
            self.sync_entry(entry.path())?;
        }
        Ok(())
    }

    /// Copies the regular files at the top of `.gemini` that are not settings, such as a login.
    fn copy_state_files(&mut self) -> Result<()> {
        for path in list_dir(&self.substitute.join(".gemini")) {
            let is_setting = USER_SETTINGS.iter().any(|name| path.ends_with(name));
            let real_path =
                self.real_home.join(path.strip_prefix(self.substitute).unwrap_or(&path));
            // The agent could have put a link into the real folder too.
            let has_link = path.is_symlink() || real_path.is_symlink();
            if path.is_file() && !has_link && !is_setting && !is_temporary(&path) {
                self.sync_entry(&path)?;
            }
        }
        Ok(())
    }

    /// Moves each tracked path that Gemini removed from the substitute out of the real home and
    /// into the backup directory, unless the real home's copy has changed since the last sync.
    fn repeat_removals(&self) -> Result<()> {
        for relative_path in self.tracked_paths.lines() {
            let is_still_present = self.substitute.join(relative_path).symlink_metadata().is_ok();
            if is_still_present {
                continue;
            }
            let real_path = self.real_home.join(relative_path);
            if !real_path.exists() || modified_at(&real_path) > self.last_synced_at {
                continue;
            }
            let backup_path = self.prepare_backup_path(&real_path)?;
            // A rename fails between file systems, but a login must be removed even then.
            if fs::rename(&real_path, backup_path).is_err() && real_path.is_file() {
                remove(&real_path)?;
            }
        }
        Ok(())
    }

    /// Copies one file, directory or link from the substitute to the real home, unless the entry is
    /// one of our own or is already in sync.
    fn sync_entry(&mut self, source: &Path) -> Result<()> {
        let relative_path = source.strip_prefix(self.substitute).unwrap_or(source);
        let real_path = self.real_home.join(relative_path);
        let metadata = source.symlink_metadata().io_context("read", source)?;
        if is_own_entry(relative_path) {
            return Ok(());
        }

        let is_unchanged = status_changed_at(&metadata) + MAX_FILE_TIME_LAG < self.last_synced_at;
        // A tracked path counts as synced even if it is gone from the real home. Otherwise a login
        // that was removed there would come back.
        let was_synced = real_path.exists()
            || self.tracked_paths.lines().any(|tracked| relative_path == Path::new(tracked));
        if is_unchanged && was_synced {
            return Ok(());
        }

        if let Ok(link_target) = source.read_link() {
            if link_target != real_path && real_path.symlink_metadata().is_err() {
                symlink(link_target, &real_path).io_context("create", &real_path)?;
            }
        } else if metadata.is_dir() {
            create_private_dir(&real_path)?;
        } else if metadata.is_file() && fs::read(source).ok() != fs::read(&real_path).ok() {
            self.sync_file(source, &real_path)?;
        }
        Ok(())
    }

    /// Copies `source` over `real_path`, whose contents differ. If both have changed, the newer one
    /// wins and the other is backed up.
    fn sync_file(&mut self, source: &Path, real_path: &Path) -> Result<()> {
        if modified_at(source) < modified_at(real_path) {
            return self.back_up(source);
        }
        if modified_at(real_path) > self.last_synced_at {
            self.back_up(real_path)?;
        }
        // The copy fails if the real file is read-only, for example because Nix manages it.
        if copy_with_metadata(source, real_path).is_err() {
            self.back_up(source)?;
        }
        Ok(())
    }

    /// Copies a file that lost a conflict to the backup directory, and warns the user.
    fn back_up(&mut self, file: &Path) -> Result<()> {
        let backup_path = self.prepare_backup_path(file)?;
        copy_with_metadata(file, &backup_path)?;
        // Gemini's index of projects needs no warning. Gemini rebuilds it, and parallel launches
        // often both rewrite it.
        if !file.ends_with("projects.json") {
            self.warnings.push(format!(
                "Gemini's home had two versions of a file; the other is kept as {}",
                backup_path.display()
            ));
        }
        Ok(())
    }

    /// Creates the backup directory, and returns the path in it for this version of `file`. The
    /// name ends with the file's modification time.
    fn prepare_backup_path(&self, file: &Path) -> Result<PathBuf> {
        let since_epoch =
            modified_at(file).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        create_private_dir(&self.backup_dir)?;
        let file_name = file.file_name().unwrap_or_default();
        let backup_name = format!("{}.{}", file_name.display(), since_epoch.as_nanos());
        Ok(self.backup_dir.join(backup_name))
    }
}

/// Returns whether the name of a file shows that Gemini needs it only while it runs.
fn is_temporary(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "lock" || extension == "tmp")
}

/// Returns the path of our extension, relative to a substitute.
fn own_extension_path() -> PathBuf {
    Path::new(EXTENSIONS_DIR).join(PLUGIN_NAME)
}

/// Returns whether a path in a substitute is our extension or one of our bookkeeping files, which
/// do not belong in the real home.
fn is_own_entry(relative_path: &Path) -> bool {
    let bookkeeping_files = [REAL_HOME_LINK, SYNC_RECORD_FILE, EXIT_MARKER_FILE];
    bookkeeping_files.iter().any(|name| relative_path == Path::new(name))
        || relative_path == own_extension_path()
}

/// Returns a file's `ctime`, which is when its contents or its metadata last changed.
fn status_changed_at(metadata: &fs::Metadata) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(metadata.ctime() as u64, metadata.ctime_nsec() as u32)
}

/// Writes the substitute's [`SYNC_RECORD_FILE`], with `synced_at` as its modification time.
///
/// Only logins and extensions are tracked. Anything else that goes missing from a substitute may
/// have been removed by accident, so it stays in the real home and is back at the next launch.
fn write_sync_record(substitute: &Path, synced_at: SystemTime) -> Result<()> {
    let logins = list_dir(&substitute.join(".gemini")).into_iter().filter(|path| is_login(path));
    let extensions = list_dir(&substitute.join(EXTENSIONS_DIR));
    let mut lines = BTreeSet::new();
    for path in logins.chain(extensions) {
        if let Ok(relative_path) = path.strip_prefix(substitute)
            && let Some(relative_path) = relative_path.to_str()
        {
            lines.insert(format!("{relative_path}\n"));
        }
    }

    let record_path = substitute.join(SYNC_RECORD_FILE);
    fs::write(&record_path, String::from_iter(lines)).io_context("write", &record_path)?;
    let record = fs::File::open(&record_path).io_context("write", &record_path)?;
    record.set_modified(synced_at).io_context("write", &record_path)
}

/// Returns whether the name of a file suggests that it holds credentials.
fn is_login(path: &Path) -> bool {
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    file_name.contains("cred") || file_name.contains("token")
}

/// Copies a file atomically. The copy keeps the mode, which protects a login, and the modification
/// time, by which versions are compared. If `to` already exists, it keeps its own mode.
fn copy_with_metadata(from: &Path, to: &Path) -> Result<()> {
    let mut source = fs::File::open(from).io_context("read", from)?;
    let metadata = source.metadata().io_context("read", from)?;
    create_private_dir(to.parent().unwrap_or(to))?;
    write_atomic_with(to, metadata.mode(), |destination| {
        std::io::copy(&mut source, destination)?;
        destination.set_modified(metadata.modified()?)
    })
}
