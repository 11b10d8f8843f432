//! A substitute home for one launch of Gemini: links to all that the real home has, and our extension.
//!
//! Most writes follow the links. But Gemini also creates files, replaces links by renaming over them,
//! and removes links; logging in and out are among those. [`settle`] repeats that in the real home,
//! and removes a substitute only once that has worked and its launch is gone.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use walkdir::{DirEntry, WalkDir};

use crate::agent::PLUGIN_NAME;
use crate::error::{IoContext, Result};
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;
use crate::sys::fs::{
    create_private_dir, list_dir, lock_dir, modified_at, remove, write_atomic_with,
};
use crate::sys::process::ProcessId;

pub const HOME_ENV_VAR: &str = "GEMINI_CLI_HOME";

const HOMES: &str = "gemini/homes";
/// Where a file goes that lost a conflict, or that Gemini deleted.
const ATTIC: &str = "gemini/superseded";

const EXTENSIONS: &str = ".gemini/extensions";
/// The folders that are the substitute's own, so that it can have one more extension.
const OWN_FOLDERS: [&str; 3] = ["", ".gemini", EXTENSIONS];
/// Made in the real home first, so that sessions go straight there.
const BUSY_FOLDERS: [&str; 2] = [".gemini/tmp", ".gemini/history"];
/// A link to the real home. It is made last and removed first.
const ORIGIN: &str = ".cyborgy-real-home";
/// The names whose removal has to reach the real home. Its time is when the two last agreed.
const SHARED: &str = ".cyborgy-shared";
/// Made once Gemini is gone, where the process that started it lives on.
pub const EXIT_MARKER_FILE: &str = ".cyborgy-over";

/// The home that Gemini would use without us, also when we run inside a launch of it.
pub fn real_home(env: &Env) -> Result<PathBuf> {
    let home = env.var_dir_or_home(HOME_ENV_VAR, "")?;
    Ok(home.join(ORIGIN).read_link().unwrap_or(home))
}

pub fn create_substitute(dirs: &Dirs, real: &Path, extension: &Path) -> Result<PathBuf> {
    let homes = dirs.data.join(HOMES);
    let _lock = lock_dir(&homes)?;
    let home = tempfile::TempDir::with_prefix_in(format!("{}.", ProcessId::current()?), &homes)
        .io_context("write in", &homes)?
        .keep();
    BUSY_FOLDERS.iter().try_for_each(|folder| create_private_dir(&real.join(folder)))?;
    create_private_dir(&home.join(EXTENSIONS))?;

    let link = |target: &Path, name: &Path| {
        symlink(target, home.join(name)).io_context("create", &home.join(name))
    };
    let ours = Path::new(EXTENSIONS).join(PLUGIN_NAME);
    for target in OWN_FOLDERS.iter().flat_map(|folder| list_dir(&real.join(folder))) {
        let name = target.strip_prefix(real).unwrap_or(&target);
        if name != ours && !OWN_FOLDERS.iter().any(|folder| name == Path::new(folder)) {
            link(&target, name)?;
        }
    }
    link(extension, &ours)?;
    record_agreement(&home, SystemTime::now())?;
    link(real, Path::new(ORIGIN)).map(|()| home)
}

/// Brings the real home up to date with every substitute, and answers what the user should know.
pub fn sync_to_real_home(dirs: &Dirs) -> Vec<String> {
    let homes = dirs.data.join(HOMES);
    let mut news = Vec::new();
    if !homes.is_dir() {
        return news;
    }
    let (Ok(_lock), Ok(us)) = (lock_dir(&homes), ProcessId::current()) else { return news };
    for home in list_dir(&homes) {
        let is_over = !us.owner_may_be_alive(&home) || home.join(EXIT_MARKER_FILE).exists();
        let mut settled = match home.join(ORIGIN).read_link() {
            Ok(real) => {
                Return { home: &home, real, attic: dirs.data.join(ATTIC), news: &mut news }.run()
            }
            Err(_) => Ok(()),
        };
        if is_over && settled.is_ok() {
            let _ = fs::remove_file(home.join(ORIGIN));
            settled = remove(&home);
        }
        // In a home that is in use, files come and go as we read them.
        if let (true, Err(error)) = (is_over, settled) {
            news.push(format!(
                "what Gemini wrote stays in {} for now: {}",
                home.display(),
                error.message
            ));
        }
    }
    news
}

/// The way from one substitute back to the real home.
struct Return<'a> {
    home: &'a Path,
    real: PathBuf,
    attic: PathBuf,
    news: &'a mut Vec<String>,
}

impl Return<'_> {
    fn run(mut self) -> Result<()> {
        let (agreed, start) = (modified_at(&self.home.join(SHARED)), SystemTime::now());
        let shared = fs::read_to_string(self.home.join(SHARED)).unwrap_or_default();
        let gemini = self.home.join(".gemini");
        let is_passing = |entry: &DirEntry| {
            entry.path().parent() == Some(&gemini)
                && entry.path().extension().is_some_and(|end| end == "lock" || end == "tmp")
        };
        for entry in WalkDir::new(self.home)
            .min_depth(1)
            .into_iter()
            .filter_entry(|entry| !is_passing(entry))
        {
            self.carry(entry.io_context("read", self.home)?.path(), agreed, &shared)?;
        }

        for name in shared.lines().filter(|name| self.home.join(name).symlink_metadata().is_err()) {
            let deleted = self.real.join(name);
            if deleted.exists() && modified_at(&deleted) <= agreed {
                let shelved = self.shelf(&deleted)?;
                // A rename fails between file systems; a login has to go all the same.
                if fs::rename(&deleted, shelved).is_err() && deleted.is_file() {
                    remove(&deleted)?;
                }
            }
        }
        record_agreement(self.home, start)
    }

    /// Where both sides changed a file the newer wins, and the other is kept.
    fn carry(&mut self, made: &Path, agreed: SystemTime, shared: &str) -> Result<()> {
        let name = made.strip_prefix(self.home).unwrap_or(made);
        let target = self.real.join(name);
        let metadata = made.symlink_metadata().io_context("read", made)?;
        let is_ours = [ORIGIN, SHARED, EXIT_MARKER_FILE].iter().any(|own| name == Path::new(own))
            || name == Path::new(EXTENSIONS).join(PLUGIN_NAME);
        // File times lag the clock by up to a tick.
        let changed = SystemTime::UNIX_EPOCH
            + Duration::new(metadata.ctime() as u64, metadata.ctime_nsec() as u32)
            + Duration::from_millis(20);
        // A login that was carried once and is gone from the real home must not come back.
        let was_carried = target.exists() || shared.lines().any(|login| name == Path::new(login));
        if is_ours || (changed < agreed && was_carried) {
            return Ok(());
        }

        if let Ok(destination) = made.read_link() {
            if destination != target && target.symlink_metadata().is_err() {
                symlink(destination, &target).io_context("create", &target)?;
            }
        } else if metadata.is_dir() {
            create_private_dir(&target)?;
        } else if metadata.is_file() && fs::read(made).ok() != fs::read(&target).ok() {
            let is_newer = modified_at(made) >= modified_at(&target);
            if is_newer && modified_at(&target) > agreed {
                self.shelve(&target)?;
            }
            // The real file may be read-only, as one that Nix manages is.
            if !is_newer || copy(made, &target).is_err() {
                self.shelve(made)?;
            }
        }
        Ok(())
    }

    fn shelve(&mut self, file: &Path) -> Result<()> {
        let shelved = self.shelf(file)?;
        copy(file, &shelved)?;
        // Gemini rebuilds its index of projects, and parallel launches often both rewrite it.
        if !file.ends_with("projects.json") {
            self.news.push(format!(
                "Gemini's home had two versions of a file; the other is kept as {}",
                shelved.display()
            ));
        }
        Ok(())
    }

    fn shelf(&self, file: &Path) -> Result<PathBuf> {
        let time = modified_at(file).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        create_private_dir(&self.attic)?;
        Ok(self.attic.join(format!(
            "{}.{}",
            file.file_name().unwrap_or_default().display(),
            time.as_nanos()
        )))
    }
}

/// Only logins and extensions: anything else that is missing may be an accident, and comes back.
fn record_agreement(home: &Path, time: SystemTime) -> Result<()> {
    let is_login = |path: &PathBuf| {
        ["cred", "token"]
            .iter()
            .any(|word| path.file_name().unwrap_or_default().to_string_lossy().contains(word))
    };
    let shared = list_dir(&home.join(".gemini"))
        .into_iter()
        .filter(is_login)
        .chain(list_dir(&home.join(EXTENSIONS)));
    let names: BTreeSet<_> = shared
        .filter_map(|path| Some(format!("{}\n", path.strip_prefix(home).ok()?.to_str()?)))
        .collect();
    let path = home.join(SHARED);
    let written = fs::write(&path, names.into_iter().collect::<String>())
        .and_then(|()| fs::File::open(&path)?.set_modified(time));
    written.io_context("write", &path)
}

/// Keeps the mode, which guards a login, and the time, by which versions are compared.
fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut source = fs::File::open(from).io_context("read", from)?;
    let original = source.metadata().io_context("read", from)?;
    create_private_dir(to.parent().unwrap_or(to))?;
    write_atomic_with(to, original.mode(), |file| {
        std::io::copy(&mut source, file)?;
        file.set_modified(original.modified()?)
    })
}
