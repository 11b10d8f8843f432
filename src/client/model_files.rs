//! Installs and removes this machine's sentence model.
//!
//! The files are gathered in a temporary folder and tried there, so a failure leaves the earlier model
//! in use.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use reqwest::redirect::Policy;
use sentence_model::FILES;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::error::{Error, IoContext, Result};
use crate::model::text;
use crate::store::search::model::{self, CURRENT_FILE};
use crate::sys::dirs::Dirs;
use crate::sys::env::{self, Env};
use crate::sys::{fs, http};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// The default model, which has the Apache 2.0 licence, at a fixed commit.
const MODEL_PATH: &str =
    "sentence-transformers/all-MiniLM-L6-v2/resolve/1110a243fdf4706b3f48f1d95db1a4f5529b4d41";
/// The SHA-256 of each of the [`FILES`] of that model, in their order.
const DIGESTS: [&str; FILES.len()] = [
    "953f9c0d463486b10a6871cc2fd59f223b2c70184f49815e7efbcab5d8908b41",
    "fc1993fde0a95c24ec6c022539d41cf6e2f7c9721e5415d6fb6897472a9cd4b7",
    "4be450dde3b0273bb9787637cfbd28fe04a7ba6ab9d36ac48e92b11e350ffc23",
    "be50c3628f2bf5bb5e3a7f17b1f74611b2561a3a27eeab05e5aa30f411572037",
    "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db",
];
/// The size of those files together.
pub const DOWNLOAD_BYTES: u64 = 91_335_478;
const DRAFT_DIR: &str = "draft";
const FROM_FOLDER_HINT: &str =
    "without a connection, copy the model's folder here, and give it with `--from DIR`";

/// Returns the name by which a user knows the model with this id.
pub fn display_name(id: &str) -> String {
    let is_default = id == text::short_digest(DIGESTS);
    if is_default { "all-MiniLM-L6-v2".to_owned() } else { format!("your own model {id}") }
}

/// Downloads and installs the default model. `on_progress` gets the size of each piece that arrives.
pub async fn download(env: &Env, dirs: &Dirs, on_progress: impl Fn(u64)) -> Result<()> {
    let endpoint = env.var_string(env::HF_ENDPOINT).unwrap_or(DEFAULT_ENDPOINT.to_owned());
    let client = http::client(Policy::default())?;
    let draft = Draft::new(dirs)?;
    for (name, expected_digest) in FILES.into_iter().zip(DIGESTS) {
        let to_error = |error| {
            http::request_error(error)
                .with_context(format!("cannot download {name}"))
                .hint(FROM_FOLDER_HINT)
        };
        let url = format!("{}/{MODEL_PATH}/{name}", endpoint.trim_end_matches('/'));
        let mut response = client
            .get(url)
            .send()
            .await
            .and_then(reqwest::Response::error_for_status)
            .map_err(to_error)?;
        let mut file = draft.create(name)?;
        let mut size = 0;
        while size <= DOWNLOAD_BYTES
            && let Some(chunk) = response.chunk().await.map_err(to_error)?
        {
            file.write_all(&chunk).io_context("write", draft.dir.path())?;
            size += chunk.len() as u64;
            on_progress(chunk.len() as u64);
        }
        if draft.digest(name)? != expected_digest {
            let message =
                format!("the downloaded {name} does not have the SHA-256 {expected_digest}");
            return Err(Error::invalid(message)
                .hint("nothing was installed; try again, or check your proxy"));
        }
    }
    draft.install(dirs)
}

/// Installs a copy of the model in `source`.
pub fn install_from(dirs: &Dirs, source: &Path) -> Result<()> {
    let hint = format!(
        "give the folder of a BERT model for sentence-transformers, with {}",
        FILES.join(", ")
    );
    if !source.is_dir() {
        return Err(Error::not_found(format!("{} is not a folder", source.display())).hint(hint));
    }
    model::load(source).map_err(|error| error.hint(hint))?;
    let draft = Draft::new(dirs)?;
    for name in FILES {
        let path = source.join(name);
        let mut original = File::open(&path).io_context("read", &path)?;
        io::copy(&mut original, &mut draft.create(name)?).io_context("copy", &path)?;
    }
    draft.install(dirs)
}

/// Deletes the model. Returns whether there was one.
pub fn remove(dirs: &Dirs) -> Result<bool> {
    let dir = dirs.models_dir();
    let was_installed = dir.join(CURRENT_FILE).exists();
    if was_installed {
        fs::remove(&dir.join(CURRENT_FILE))?;
    }
    if dir.exists() {
        fs::remove(&dir)?;
    }
    Ok(was_installed)
}

/// A model whose files are being gathered.
struct Draft {
    dir: TempDir,
    /// The lock under which only one model is installed at a time.
    _lock: File,
}

impl Draft {
    fn new(dirs: &Dirs) -> Result<Self> {
        let parent = dirs.models_dir();
        fs::create_private_dir(&parent)?;
        let lock = fs::lock_dir(&parent)?;
        // An installation that was interrupted has left its draft.
        let dir = parent.join(DRAFT_DIR);
        if dir.exists() {
            fs::remove(&dir)?;
        }
        let mut builder = tempfile::Builder::new();
        let dir = builder.prefix(DRAFT_DIR).rand_bytes(0).tempdir_in(&parent);
        Ok(Self { dir: dir.io_context("write", &parent)?, _lock: lock })
    }

    fn create(&self, name: &str) -> Result<File> {
        let path = self.dir.path().join(name);
        fs::create_private_dir(&path.with_file_name(""))?;
        File::create(&path).io_context("write", &path)
    }

    fn digest(&self, name: &str) -> Result<String> {
        let path = self.dir.path().join(name);
        Ok(hex::encode(Sha256::digest(std::fs::read(&path).io_context("read", &path)?)))
    }

    /// Makes this the model in use, and deletes any other.
    fn install(self, dirs: &Dirs) -> Result<()> {
        model::load(self.dir.path())?;
        let digests: Vec<_> = FILES.iter().map(|name| self.digest(name)).collect::<Result<_>>()?;
        let id = text::short_digest(digests);
        let parent = dirs.models_dir();
        let target = parent.join(&id);
        if target.exists() {
            fs::remove(&target)?;
        }
        fs::sync_file_system(&parent)?;
        fs::move_path(self.dir.path(), &target)?;
        let current_file = parent.join(CURRENT_FILE);
        fs::write_atomic(&current_file, id.as_bytes())?;
        for other in
            fs::list_dir(&parent).iter().filter(|path| ![&target, &current_file].contains(path))
        {
            fs::remove(other)?;
        }
        Ok(())
    }
}
