//! Reads and extends one Git config file, without running Git and without following its includes.

use std::path::Path;

use crate::error::{Error, Result};

/// One key of a config file, in one of its sections.
#[derive(Debug, PartialEq)]
pub struct ConfigSetting {
    /// The section and the name in lowercase, as in `remote.url`.
    pub key: String,
    /// The subsection, such as the name of a remote.
    pub subsection: Option<String>,
    /// Every value that the key has in its section.
    pub values: Vec<String>,
}

/// Returns the last value of `key`, such as `core.hooksPath`, if the file can be read and has one.
pub fn config_value(file: &Path, key: &str) -> Option<String> {
    Some(parse(file)?.string(key)?.to_string())
}

/// Returns all the settings of a file in their order, or `None` if it is not valid. A missing file
/// has no settings.
pub fn config_settings(file: &Path) -> Option<Vec<ConfigSetting>> {
    let mut settings = Vec::new();
    if !file.exists() {
        return Some(settings);
    }
    for section in parse(file)?.sections() {
        let header = section.header();
        for name in section.value_names() {
            let name = name.to_string();
            settings.push(ConfigSetting {
                key: format!("{}.{name}", header.name()).to_lowercase(),
                subsection: header.subsection_name().map(ToString::to_string),
                values: section.values(&name).iter().map(ToString::to_string).collect(),
            });
        }
    }
    // A key with several values is listed once for each.
    settings.dedup();
    Some(settings)
}

/// Returns the text of the config file `file`, which may be missing, with `settings` added.
pub fn config_text_with(file: &Path, settings: &[ConfigSetting]) -> Result<Vec<u8>> {
    let unwritable = |_| Error::failed(format!("cannot add settings to {}", file.display()));
    let mut config = parse(file).unwrap_or_default();
    for ConfigSetting { key, subsection, values } in settings {
        let (section_name, name) = key.split_once('.').unwrap_or_default();
        let subsection = subsection.as_deref().map(Into::into);
        let mut section =
            config.section_mut_or_create_new(section_name, subsection).map_err(unwritable)?;
        for value in values {
            section.push(name, value.as_str()).map_err(unwritable)?;
        }
    }
    Ok(config.to_bstring().into())
}

/// Returns the parsed file. The parser's error is discarded, as it would quote any credentials.
pub(super) fn parse(file: &Path) -> Option<gix_config::File> {
    // Reading something like a named pipe would block forever.
    if !file.is_file() {
        return None;
    }
    gix_config::File::from_path_no_includes(file.to_owned(), gix_config::Source::Local).ok()
}
