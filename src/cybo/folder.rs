//! A folder with a `cybo.json`.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::agent::Engine;
use crate::error::{Error, IoContext, Result};
use crate::model::config_text::{self, ConfigFormat};
use crate::model::cybo::{Cybo, ModelChoice};
use crate::model::skill::SkillFiles;
use crate::model::{limits, text};
use crate::sys::fs::{self, FileAccess};

pub const MANIFEST_FILE: &str = "cybo.json";
const SOUL: &str = "soul.md";

/// The prompt already says who the cybo is, so this does not.
const FIRST_SOUL: &str = "\
Be direct, and say so when you are unsure.
Ask before you do anything that is hard to undo.
";

#[derive(Debug, Clone)]
pub struct CyboFolder {
    pub path: PathBuf,
    pub cybo: Cybo,
    pub is_default: bool,
}

impl CyboFolder {
    /// The nearest folder, from `start` upward, that has a manifest.
    pub fn find_nearest(start: &Path) -> Option<&Path> {
        start.ancestors().find(|folder| folder.join(MANIFEST_FILE).symlink_metadata().is_ok())
    }

    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.canonicalize().io_context("open", folder)?;
        let manifest = path.join(MANIFEST_FILE);
        let text = fs::read_text(&manifest, limits::CONFIG_FILE_BYTES)?;
        let fields =
            ConfigFormat::Json.parse(&text).map_err(|error| error.hint("correct the file"));
        fields
            .and_then(|fields| Self::from_fields(path, &fields))
            .map_err(|error| error.with_context(manifest.display()))
    }

    fn from_fields(path: PathBuf, fields: &Map<String, Value>) -> Result<Self> {
        let in_field =
            |key: &'static str| move |error: Error| error.with_context(format!("`{key}`"));
        let optional = |key: &'static str| match fields.get(key) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::String(text)) => text::reject_nul(text)
                .map(|()| Some(text::unix_newlines(text)).filter(|text| !text.trim().is_empty()))
                .map_err(in_field(key)),
            Some(_) => {
                Err(Error::invalid(format!("`{key}` has to be text"))
                    .hint("put it in double quotes"))
            }
        };
        let required = |key| {
            optional(key)?.ok_or_else(|| {
                Error::invalid(format!("`{key}` is missing")).hint(format!("add \"{key}\": \"…\""))
            })
        };

        let cybo = Cybo {
            slug: required("slug")?.parse().map_err(in_field("slug"))?,
            name: required("name")?,
            role: optional("role")?,
            description: optional("description")?,
            avatar: optional("avatar")?,
            model: ModelChoice { provider: optional("provider")?, model: optional("model")? },
            engine: optional("engine")?,
            soul: optional("soul")?
                .map(|soul| read_soul(&path, soul))
                .transpose()
                .map_err(in_field("soul"))?
                .filter(|soul| !soul.trim().is_empty()),
            author: None,
        };
        cybo.engine.as_deref().map(str::parse::<Engine>).transpose().map_err(in_field("engine"))?;
        limits::PROMPT_BYTES.check(cybo.prompt().len()).map_err(in_field("soul"))?;
        Ok(Self { path, cybo, is_default: fields.get("isDefault") == Some(&json!(true)) })
    }

    /// Writes the two files. A `soul.md` that is already there becomes the soul.
    pub fn create(folder: &Path, cybo: &Cybo) -> Result<()> {
        let mut fields =
            serde_json::to_value(Cybo { soul: Some(SOUL.to_owned()), ..cybo.clone() })?;
        fields
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, value| !value.is_null()));
        let mut files = SkillFiles::default()
            .with_file(MANIFEST_FILE, serde_json::to_string_pretty(&fields)? + "\n");
        if folder.join(SOUL).symlink_metadata().is_err() {
            files = files.with_file(SOUL, FIRST_SOUL);
        }
        fs::write_files(folder, &files, FileAccess::Writable)
    }

    /// Changes `provider` and `model`, and nothing else in the file.
    pub fn set_model(&self, choice: &ModelChoice) -> Result<()> {
        let manifest = self.path.join(MANIFEST_FILE);
        let _lock = fs::lock_dir(&self.path)?;
        let text = String::from_utf8(
            fs::read_if_exists(&manifest, limits::CONFIG_FILE_BYTES)?.unwrap_or_default(),
        );
        let mut text = text.map_err(|_| {
            Error::invalid("not UTF-8 text")
                .with_context(manifest.display())
                .hint("save the file as UTF-8")
        })?;
        for (key, value) in [("provider", &choice.provider), ("model", &choice.model)] {
            text = config_text::set_json_field(&text, key, value.as_deref())?;
        }
        fs::write_atomic(&manifest, text.as_bytes())
    }
}

/// A `soul` that ends in `.md` or names a file is a path, unless it is plainly a sentence that mentions a file.
fn read_soul(folder: &Path, soul: String) -> Result<String> {
    let path = folder.join(soul.trim());
    let is_sentence = soul.split_whitespace().count() > 2 && !path.exists();
    let is_path = soul.trim().to_lowercase().ends_with(".md") || path.is_file();
    if !is_path || is_sentence {
        return Ok(soul);
    }
    if !fs::canonicalize_lenient(&path).starts_with(folder)
        || soul.split('/').any(|part| part == "..")
    {
        return Err(Error::invalid(format!("{soul} is outside the cybo's folder"))
            .hint("move the file into it"));
    }
    fs::read_text(&path, limits::PROMPT_BYTES)
}
