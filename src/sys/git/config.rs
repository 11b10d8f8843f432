//! Reads one Git config file, without running Git and without following its includes.

use std::path::Path;

/// One `key = value` line of a config file.
#[derive(Debug, PartialEq)]
pub struct ConfigSetting {
    /// The section and the name in lowercase, as in `remote.url`.
    pub key: String,
    /// The subsection, such as the name of a remote.
    subsection: Option<Vec<u8>>,
    /// Every value that the key has in its section.
    values: Vec<Vec<u8>>,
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
                subsection: header.subsection_name().map(|name| name.to_vec()),
                values: section.values(&name).iter().map(|value| value.to_vec()).collect(),
            });
        }
    }
    Some(settings)
}

/// Returns the parsed file. The parser's error is discarded, as it would quote any credentials.
pub(super) fn parse(file: &Path) -> Option<gix_config::File> {
    // Reading something like a named pipe would block forever.
    if !file.is_file() {
        return None;
    }
    gix_config::File::from_path_no_includes(file.to_owned(), gix_config::Source::Local).ok()
}
