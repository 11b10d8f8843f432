//! Finds the sentence model that is installed on this machine, and loads it on first use.
//!
//! The models' folder has one folder for each model, named by its id, and a file that names the one in
//! use. That file is read for each search, so a running server notices a change.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sentence_model::SentenceModel;
use tokio::sync::Mutex;

use crate::error::{Error, Result};
use crate::sys::fs;

/// The file that has the id of the model in use.
pub const CURRENT_FILE: &str = "current";
const REINSTALL_HINT: &str = "run `cyborgy memory model install` again";

/// The place of a store's model. The default has none.
#[derive(Default)]
pub struct ModelSlot {
    dir: Option<PathBuf>,
    loaded: Mutex<Option<Arc<Model>>>,
    /// The lock that a task of this process holds while it fills in vectors.
    pub fill_lock: Arc<Mutex<()>>,
}

pub struct Model {
    /// A digest of the model's files, in 16 hexadecimal digits.
    pub name: String,
    /// The same digest, as the store keeps it.
    pub id: i64,
    inner: SentenceModel,
}

impl ModelSlot {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir: Some(dir), ..Self::default() }
    }

    /// Returns the name and the stored id of the installed model, without loading it.
    pub fn installed(&self) -> Result<Option<(String, i64)>> {
        let Some(dir) = &self.dir else { return Ok(None) };
        let path = dir.join(CURRENT_FILE);
        let Some(name) = fs::read_state_file(&path, REINSTALL_HINT)? else { return Ok(None) };
        let id = u64::from_str_radix(&name, 16)
            .map_err(|_| fs::corrupt_file_error(&path, REINSTALL_HINT))?;
        Ok(Some((name, id.cast_signed())))
    }

    /// Returns the installed model, if there is one.
    pub async fn get(&self) -> Result<Option<Arc<Model>>> {
        let installed = self.installed()?;
        let mut loaded = self.loaded.lock().await;
        loaded.take_if(|model| installed.as_ref().is_none_or(|(_, id)| *id != model.id));
        if loaded.is_none()
            && let Some(dir) = &self.dir
            && let Some((name, id)) = installed
        {
            let model_dir = dir.join(&name);
            let inner = on_blocking_thread(move || load(&model_dir))
                .await
                .map_err(|error| error.hint(REINSTALL_HINT))?;
            *loaded = Some(Arc::new(Model { name, id, inner }));
        }
        Ok(loaded.clone())
    }
}

impl fmt::Debug for ModelSlot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ModelSlot").field(&self.dir).finish()
    }
}

impl Model {
    /// Returns a vector for each text.
    pub async fn embed(self: &Arc<Self>, texts: Vec<String>) -> Result<Vec<Vec<f32>>> {
        let model = self.clone();
        let to_error = |error| {
            Error::failed(format!("the sentence model failed: {error}")).hint(REINSTALL_HINT)
        };
        on_blocking_thread(move || model.inner.embed(&texts).map_err(to_error)).await
    }
}

/// Loads the model whose files are in `dir`.
pub fn load(dir: &Path) -> Result<SentenceModel> {
    SentenceModel::load(dir).map_err(|error| {
        Error::invalid(format!("cannot use the model in {}: {error}", dir.display()))
    })
}

async fn on_blocking_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let result = tokio::task::spawn_blocking(work).await;
    result.map_err(|error| Error::failed("the sentence model was cut off").with_source(error))?
}
