//! Loads, creates and edits the folder of a cybo (a saved persona). The folder holds a manifest,
//! `cybo.json`, and usually a `soul.md`.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::agent::Engine;
use crate::config_edit::{self, ConfigFormat};
use crate::error::{Error, IoContext, Result};
use crate::model::cybo::{Cybo, ModelChoice};
use crate::model::skill::SkillFiles;
use crate::model::{limits, text};
use crate::sys::fs::{self, FileAccess};

/// The name of the file that defines a cybo.
pub const MANIFEST_FILE: &str = "cybo.json";
/// The name of the file in which a new cybo keeps its soul, which is its free-form instructions.
const SOUL_FILE: &str = "soul.md";

/// The soul of a new cybo. It does not say who the cybo is, because [`Cybo::prompt`] adds that.
const DEFAULT_SOUL: &str = "\
Be direct, and say so when you are unsure.
Ask before you do anything that is hard to undo.
";

/// A `soul` value with at least this many words is a sentence, unless a file has that name.
const MIN_SENTENCE_WORDS: usize = 3;

/// A cybo that was loaded from a folder.
#[derive(Debug, Clone)]
pub struct CyboFolder {
    /// The canonical path of the folder.
    pub path: PathBuf,
    pub cybo: Cybo,
    /// Whether the manifest sets `isDefault` to `true`.
    pub is_default: bool,
}

impl CyboFolder {
    /// Returns the nearest folder that has a manifest, searching from `start` upward.
    pub fn find_nearest(start: &Path) -> Option<&Path> {
        start.ancestors().find(|folder| folder.join(MANIFEST_FILE).symlink_metadata().is_ok())
    }

    /// Reads and validates the manifest in `folder`, and any soul file that the manifest names.
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.canonicalize().io_context("open", folder)?;
        let manifest = path.join(MANIFEST_FILE);
        let text = fs::read_text(&manifest, limits::CONFIG_FILE_BYTES)?;
        let fields = ConfigFormat::Json
            .parse(&text)
            .map_err(|error| error.hint("correct the file").with_context(manifest.display()))?;
        Self::from_fields(path, &fields).map_err(|error| error.with_context(manifest.display()))
    }

    fn from_fields(path: PathBuf, fields: &Map<String, Value>) -> Result<Self> {
        let cybo = Cybo {
            slug: required_text(fields, "slug")?.parse().map_err(in_field("slug"))?,
            name: required_text(fields, "name")?,
            role: optional_text(fields, "role")?,
            description: optional_text(fields, "description")?,
            avatar: optional_text(fields, "avatar")?,
            model: ModelChoice {
                provider: optional_text(fields, "provider")?,
                model: optional_text(fields, "model")?,
            },
            engine: optional_text(fields, "engine")?,
            soul: optional_soul(&path, fields)?,
            author: None,
        };
        if let Some(engine) = &cybo.engine {
            engine.parse::<Engine>().map_err(in_field("engine"))?;
        }
        limits::PROMPT_BYTES.check(cybo.prompt().len()).map_err(in_field("soul"))?;

        let is_default = fields.get("isDefault") == Some(&Value::Bool(true));
        Ok(Self { path, cybo, is_default })
    }

    /// Writes a `cybo.json` and a `soul.md` into `folder`. An existing `soul.md` is kept, and
    /// becomes the new cybo's soul.
    pub fn create(folder: &Path, cybo: &Cybo) -> Result<()> {
        let cybo = Cybo { soul: Some(SOUL_FILE.to_owned()), ..cybo.clone() };
        let mut manifest = serde_json::to_value(cybo)?;
        if let Some(fields) = manifest.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        let manifest_text = serde_json::to_string_pretty(&manifest)? + "\n";

        let mut files = SkillFiles::default().with_file(MANIFEST_FILE, manifest_text);
        if folder.join(SOUL_FILE).symlink_metadata().is_err() {
            files = files.with_file(SOUL_FILE, DEFAULT_SOUL);
        }
        fs::write_files(folder, &files, FileAccess::Writable)
    }

    /// Changes `provider` and `model` in the manifest, and leaves the rest of its text alone.
    pub fn set_model(&self, choice: &ModelChoice) -> Result<()> {
        let manifest = self.path.join(MANIFEST_FILE);
        let _lock = fs::lock_dir(&self.path)?;
        let bytes = fs::read_if_exists(&manifest, limits::CONFIG_FILE_BYTES)?.unwrap_or_default();
        let mut text = String::from_utf8(bytes).map_err(|_| {
            Error::invalid("not UTF-8 text")
                .with_context(manifest.display())
                .hint("save the file as UTF-8")
        })?;
        text = config_edit::set_json_field(&text, "provider", choice.provider.as_deref())?;
        text = config_edit::set_json_field(&text, "model", choice.model.as_deref())?;
        fs::write_atomic(&manifest, text.as_bytes())
    }
}

/// Returns a function that prefixes an error's message with the name of a manifest field.
fn in_field(key: &'static str) -> impl Fn(Error) -> Error {
    move |error| error.with_context(format!("`{key}`"))
}

/// Returns the text of a manifest field, or `None` if the field is missing, null or blank.
fn optional_text(fields: &Map<String, Value>, key: &'static str) -> Result<Option<String>> {
    match fields.get(key) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(value)) => {
            text::reject_nul(value).map_err(in_field(key))?;
            Ok(non_blank(text::unix_newlines(value)))
        }
        Some(_) => {
            Err(Error::invalid(format!("`{key}` has to be text")).hint("put it in double quotes"))
        }
    }
}

/// Returns the text of a manifest field, and fails if the field is missing, null or blank.
fn required_text(fields: &Map<String, Value>, key: &'static str) -> Result<String> {
    optional_text(fields, key)?.ok_or_else(|| {
        Error::invalid(format!("`{key}` is missing")).hint(format!("add \"{key}\": \"…\""))
    })
}

/// Returns the text of the cybo's soul, or `None` if the soul is missing or blank.
fn optional_soul(folder: &Path, fields: &Map<String, Value>) -> Result<Option<String>> {
    let Some(value) = optional_text(fields, "soul")? else {
        return Ok(None);
    };
    let soul = resolve_soul(folder, value).map_err(in_field("soul"))?;
    Ok(non_blank(soul))
}

fn non_blank(text: String) -> Option<String> {
    if text.trim().is_empty() { None } else { Some(text) }
}

/// Returns the contents of the file that the `soul` field names, or else the field's own text.
///
/// The value is a path if it ends in `.md` or names a file, unless it is a sentence that only
/// mentions a file. A path must not lead out of `folder`.
fn resolve_soul(folder: &Path, value: String) -> Result<String> {
    let path = folder.join(value.trim());
    let is_sentence = value.split_whitespace().count() >= MIN_SENTENCE_WORDS && !path.exists();
    let is_path = value.trim().to_lowercase().ends_with(".md") || path.is_file();
    if !is_path || is_sentence {
        return Ok(value);
    }

    let is_inside_folder = fs::canonicalize_lenient(&path).starts_with(folder);
    let has_parent_component = value.split('/').any(|component| component == "..");
    if !is_inside_folder || has_parent_component {
        return Err(Error::invalid(format!("{value} is outside the cybo's folder"))
            .hint("move the file into it"));
    }
    fs::read_text(&path, limits::PROMPT_BYTES)
}
