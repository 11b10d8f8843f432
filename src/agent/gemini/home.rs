//! A substitute home for one launch of Gemini: links to all that the real home has, and our extension.
//!
//! Most writes follow the links. But Gemini also creates files, and replaces links by renaming over
//! them; a login is such a file. Each launch copies those to the real home before it builds its own,
//! and a substitute is removed only once that has worked and its launch is gone.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use walkdir::WalkDir;

use crate::agent::PLUGIN_NAME;
use crate::error::{IoContext, Result};
use crate::sys::env::Env;
use crate::sys::fs::{create_private_dir, entries, lock_dir, modified, remove, replace_with};
use crate::sys::process::ProcessId;

pub const VARIABLE: &str = "GEMINI_CLI_HOME";

/// The folders that are the substitute's own, so that it can have one more extension.
const OWN_FOLDERS: [&str; 3] = ["", ".gemini", ".gemini/extensions"];
/// Made in the real home first, so that sessions go straight there.
const BUSY_FOLDERS: [&str; 2] = [".gemini/tmp", ".gemini/history"];
/// A link to the real home. It is made last and removed first, and its time is the launch's.
const ORIGIN: &str = ".cyborgy-real-home";
/// Logging out removes the link to this file, and has to reach the real one.
const LOGIN: &str = ".gemini/oauth_creds.json";
const HAD_LOGIN: &str = ".cyborgy-had-login";

/// The home that Gemini would use without us, also when we run inside a launch of it.
pub fn real(env: &Env) -> Result<PathBuf> {
    let home = env.folder(VARIABLE, "")?;
    Ok(home.join(ORIGIN).read_link().unwrap_or(home))
}

pub struct SubstituteHome {
    pub path: PathBuf,
}

impl SubstituteHome {
    pub fn create(data: &Path, real: &Path, extension: &Path) -> Result<Self> {
        let (homes, attic) = (data.join("gemini/homes"), data.join("gemini/superseded"));
        let _lock = lock_dir(&homes)?;
        let us = ProcessId::current()?;
        let path = homes.join(us.to_string());
        for home in entries(&homes).into_iter().map(|path| Self { path }) {
            // One with our own name is from before an exec.
            let is_over = home.path == path || !us.believes_alive(&home.path);
            // A home that could not be emptied stays, and the next launch tries again.
            match home.carry_back(&attic) {
                Ok(()) if is_over => {
                    let _ = fs::remove_file(home.path.join(ORIGIN));
                    remove(&home.path)?;
                }
                Ok(()) => {}
                Err(error) if is_over => return Err(error),
                // Its files come and go as we read them.
                Err(error) => tracing::warn!(%error, "cannot copy from a running Gemini's home"),
            }
        }

        BUSY_FOLDERS.iter().try_for_each(|folder| create_private_dir(&real.join(folder)))?;
        create_private_dir(&path.join(".gemini/extensions"))?;
        let link = |target: &Path, name: &Path| {
            symlink(target, path.join(name)).cannot("create", &path.join(name))
        };
        let ours = Path::new(".gemini/extensions").join(PLUGIN_NAME);
        for target in OWN_FOLDERS.iter().flat_map(|folder| entries(&real.join(folder))) {
            let name = target.strip_prefix(real).unwrap_or(&target);
            if name != ours && !OWN_FOLDERS.iter().any(|folder| name == Path::new(folder)) {
                link(&target, name)?;
            }
        }
        link(extension, &ours)?;
        if real.join(LOGIN).exists() {
            link(Path::new(LOGIN), Path::new(HAD_LOGIN))?;
        }
        link(real, Path::new(ORIGIN))?;
        Ok(Self { path })
    }

    /// Copies what Gemini made here to the real home. Where both changed the newer file wins, and
    /// the other is kept in `attic`.
    fn carry_back(&self, attic: &Path) -> Result<()> {
        let origin = self.path.join(ORIGIN);
        let (Ok(real), Ok(launched)) =
            (origin.read_link(), origin.symlink_metadata().and_then(|link| link.modified()))
        else {
            return Ok(());
        };

        let is_passing =
            |name: &Path| name.extension().is_some_and(|end| end == "lock" || end == "tmp");
        for entry in
            WalkDir::new(&self.path).into_iter().filter_entry(|entry| !is_passing(entry.path()))
        {
            let entry = entry.cannot("read", &self.path)?;
            let (made, name) =
                (entry.path(), entry.path().strip_prefix(&self.path).unwrap_or(entry.path()));
            let target = real.join(name);
            if !entry.file_type().is_file() || fs::read(made).ok() == fs::read(&target).ok() {
                continue;
            }
            if !target.exists() || modified(made) >= modified(&target) {
                if target.exists() && modified(&target) > launched {
                    copy(&target, &shelved(attic, &target))?;
                }
                // The real file may be read-only, as one that Nix manages is.
                copy(made, &target).or_else(|_| copy(made, &shelved(attic, made)))?;
            } else {
                copy(made, &shelved(attic, made))?;
            }
        }

        let (had_login, login) = (self.path.join(HAD_LOGIN), real.join(LOGIN));
        if had_login.is_symlink() && self.path.join(LOGIN).symlink_metadata().is_err() {
            if login.exists() && modified(&login) <= launched {
                remove(&login)?;
            }
            remove(&had_login)?;
        }
        Ok(())
    }
}

/// Keeps the mode, which guards a login, and the time, by which versions are compared.
fn copy(from: &Path, to: &Path) -> Result<()> {
    create_private_dir(to.parent().unwrap_or(to))?;
    let mut source = fs::File::open(from).cannot("read", from)?;
    let original = source.metadata().cannot("read", from)?;
    replace_with(to, original.mode(), |file| {
        std::io::copy(&mut source, file)?;
        file.set_modified(original.modified()?)
    })
}

fn shelved(attic: &Path, file: &Path) -> PathBuf {
    let time = modified(file).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    attic.join(format!("{}.{}", file.file_name().unwrap_or_default().display(), time.as_millis()))
}
