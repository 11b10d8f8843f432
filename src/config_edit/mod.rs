//! Edits one entry in another program's JSON or TOML config, and leaves the rest of the text alone.

#[cfg(test)]
mod fuzz;
mod json_text;
pub mod toml_text;

use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::model::limits::{self, Limit};

const BYTE_ORDER_MARK: char = '\u{feff}';

/// The keys and values of one object or table in a config.
pub type ConfigEntry = Map<String, Value>;

/// The syntax of a config file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConfigFormat {
    /// JSON that may have comments and trailing commas, which several agents allow.
    Json,
    Toml,
}

impl ConfigFormat {
    /// Returns TOML for a `.toml` file, and JSON for any other file.
    pub fn from_path(path: &Path) -> Self {
        let is_toml = path.extension().is_some_and(|extension| extension == "toml");
        if is_toml { Self::Toml } else { Self::Json }
    }

    /// Returns the limit on the size of a file in this format. The limit for TOML is lower, because
    /// editing a TOML file takes eighty times its size in memory.
    pub fn size_limit(self) -> Limit {
        match self {
            Self::Json => limits::AGENT_CONFIG_BYTES,
            Self::Toml => limits::CONFIG_FILE_BYTES,
        }
    }

    /// Parses a config, and returns its top-level fields. An error gives the line number but does
    /// not quote the line, because it may hold a secret.
    pub fn parse(self, text: &str) -> Result<Map<String, Value>> {
        let text = text.trim_start_matches(BYTE_ORDER_MARK);
        let value = match self {
            Self::Json => json_text::parse(text)?.unwrap_or(Value::Object(Map::new())),
            Self::Toml => toml_text::parse(text)?,
        };
        match value {
            Value::Object(fields) => Ok(fields),
            _ => Err(Error::invalid("the file does not hold an object")),
        }
    }

    /// Returns `text` with the keys of `entry` set in `table.name`. Any other keys that
    /// `table.name` already has are kept.
    pub fn set(self, text: &str, table: &str, name: &str, entry: &ConfigEntry) -> Result<String> {
        let original = Value::Object(self.parse(text)?);
        let old_entry = &original[table][name];
        let is_table_or_absent = |value: &Value| value.is_object() || value.is_null();
        if !is_table_or_absent(&original[table]) || !is_table_or_absent(old_entry) {
            return Err(Error::invalid(format!(
                "`{table}.{name}` cannot be set, as a key in that path is not a table"
            )));
        }
        let mut new_entry = old_entry.as_object().cloned().unwrap_or_default();
        new_entry.extend(entry.clone());
        if old_entry.as_object() == Some(&new_entry) {
            return Ok(text.to_owned());
        }

        let edited = edit_preserving_file_style(text, |text| match self {
            Self::Json => {
                let mut edited = text.to_owned();
                for (key, value) in entry {
                    edited = json_text::set(&edited, &[table, name, key], value)?;
                }
                Ok(edited)
            }
            Self::Toml => {
                let without_entry = toml_text::remove(text, table, name)?;
                toml_text::append(&without_entry, table, name, &new_entry)
            }
        })?;
        self.verify_edit(&edited, original, table, name, Some(Value::Object(new_entry)))?;
        Ok(edited)
    }

    /// Returns `text` without `table.name`. With `remove_table`, the table is removed too, in which
    /// case it must have no other entries.
    pub fn remove(self, text: &str, table: &str, name: &str, remove_table: bool) -> Result<String> {
        let edited = edit_preserving_file_style(text, |text| match self {
            Self::Json if remove_table => json_text::remove(text, &[table]),
            Self::Json => json_text::remove(text, &[table, name]),
            // `remove_table` needs no handling here. A TOML table that `set` created has no header
            // of its own, so it disappears with its last entry.
            Self::Toml => toml_text::remove(text, table, name),
        })?;
        let original = Value::Object(self.parse(text)?);
        self.verify_edit(&edited, original, table, name, None)?;
        Ok(edited)
    }

    /// Fails unless `edited` has `expected_entry` at `table.name`, and otherwise has the same data
    /// as `original`. The file belongs to another program, so an edit must change nothing else.
    fn verify_edit(
        self,
        edited: &str,
        original: Value,
        table: &str,
        name: &str,
        expected_entry: Option<Value>,
    ) -> Result<()> {
        let mut expected = ConfigParts::split(original, table, name);
        expected.entry = expected_entry;
        if let Ok(fields) = self.parse(edited)
            && ConfigParts::split(Value::Object(fields), table, name) == expected
        {
            return Ok(());
        }
        Err(Error::invalid(format!("`{table}.{name}` is written in a form that we cannot edit")))
    }
}

/// A parsed config, split around the entry `table.name` for comparison. A missing table and an
/// empty table compare as equal.
#[derive(PartialEq)]
struct ConfigParts {
    entry: Option<Value>,
    /// The other entries in the same table.
    siblings: ConfigEntry,
    /// Everything outside the table.
    rest: Value,
}

impl ConfigParts {
    fn split(mut config: Value, table: &str, name: &str) -> Self {
        let mut siblings = ConfigEntry::new();
        if let Some(fields) = config.as_object_mut()
            && let Some(Value::Object(entries)) = fields.remove(table)
        {
            siblings = entries;
        }
        let entry = siblings.remove(name);
        Self { entry, siblings, rest: config }
    }
}

/// Returns JSON `text` with a top-level key set to `value`, or removed if `value` is `None`.
pub fn set_json_field(text: &str, key: &str, value: Option<&str>) -> Result<String> {
    let edited = edit_preserving_file_style(text, |text| match value {
        Some(value) => json_text::set(text, &[key], &value.into()),
        None => json_text::remove(text, &[key]),
    })?;
    if let Ok(fields) = ConfigFormat::Json.parse(&edited)
        && fields.get(key).and_then(Value::as_str) == value
    {
        return Ok(edited);
    }
    Err(Error::invalid(format!("`{key}` is written in a form that we cannot edit"))
        .hint("change it by hand"))
}

/// Runs `edit` on the text without its byte order mark and with LF line endings, and then restores
/// both. A file with mixed line endings is edited as it is. A file that does not end in a newline
/// does not gain one.
fn edit_preserving_file_style(
    text: &str,
    edit: impl FnOnce(&str) -> Result<String>,
) -> Result<String> {
    let body = text.trim_start_matches(BYTE_ORDER_MARK);
    let byte_order_mark = &text[..text.len() - body.len()];
    let crlf_count = body.matches("\r\n").count();
    let uses_crlf = crlf_count > 0 && crlf_count == body.matches('\n').count();
    let lacks_final_newline = !body.is_empty() && !body.ends_with('\n');

    let mut edited = if uses_crlf { edit(&body.replace("\r\n", "\n"))? } else { edit(body)? };
    if lacks_final_newline && edited.ends_with('\n') {
        edited.pop();
    }
    if uses_crlf {
        edited = edited.replace('\n', "\r\n");
    }
    Ok(byte_order_mark.to_owned() + &edited)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::subsequence;
    use serde_json::json;

    use super::*;

    /// Asserts that `set` adds only the entry, that a second `set` changes nothing, and that
    /// `remove` restores the original bytes.
    fn assert_round_trip(format: ConfigFormat, text: &str) {
        let entry = json!({"command": "a \"b\" \\ é", "args": ["x"]});
        let set_entry =
            |text: &str| format.set(text, "servers", "ours", entry.as_object().unwrap()).unwrap();
        let mut expected = Value::Object(format.parse(text).unwrap());
        let had_table = expected.get("servers").is_some();
        expected["servers"]["ours"] = entry.clone();

        let edited = set_entry(text);
        assert_eq!(Value::Object(format.parse(&edited).unwrap()), expected);
        assert_eq!(set_entry(&edited), edited);
        let restored = format.remove(&edited, "servers", "ours", !had_table).unwrap();
        assert_eq!(restored, text, "from:\n{edited}");
    }

    /// Returns `text` as an editor with these settings would save it.
    fn apply_file_style(mut text: String, style: (bool, bool, bool)) -> String {
        let (has_byte_order_mark, uses_crlf, has_final_newline) = style;
        if has_final_newline {
            text.push('\n');
        }
        if uses_crlf {
            text = text.replace('\n', "\r\n");
        }
        if has_byte_order_mark {
            text.insert(0, BYTE_ORDER_MARK);
        }
        text
    }

    #[test]
    fn small_and_one_line_files_survive_a_round_trip() {
        for text in [
            "{}",
            "{}\n",
            r#"{"a":1}"#,
            r#"{ "servers": {} }"#,
            r#"{"servers":{"a":{"b":[1, 2]}},"c":1}"#,
        ] {
            assert_round_trip(ConfigFormat::Json, text);
        }
        for text in [
            "",
            "# only a comment\n",
            "servers = { a = { b = 1 } }\n",
            "servers.a.b = 1\n",
            "[servers]\n",
            "servers = {}\n",
            "a.x = 1\nb = 2\r\na.y = 3\n",
        ] {
            assert_round_trip(ConfigFormat::Toml, text);
        }
    }

    #[test]
    fn removing_an_entry_keeps_the_comments_around_it() {
        let text = "a = 1\n# b = 2\n[servers.ours]\n# mine\nx = [\n1]\ny.z = \
                    2\n[other]\n[servers.ours.env]\nK = 'v'\n# end\n";
        assert_eq!(
            ConfigFormat::Toml.remove(text, "servers", "ours", true).unwrap(),
            "a = 1\n# b = 2\n# mine\n[other]\n# end\n"
        );
    }

    #[test]
    fn an_invalid_file_is_rejected_without_quoting_its_text() {
        let json_error = ConfigFormat::Json.parse("{\n\"key\": \"hunter2\" \"b\": 1}").unwrap_err();
        assert_eq!(json_error.message, "line 2: Expected comma");
        let toml_error = ConfigFormat::Toml.parse("key = 'hunter2").unwrap_err();
        assert!(!toml_error.message.contains("hunter2"));

        assert!(ConfigFormat::Json.parse("[]").is_err());
        let entry = ConfigEntry::from_iter([("a".to_owned(), json!(1))]);
        assert!(ConfigFormat::Json.set(r#"{"servers": []}"#, "servers", "ours", &entry).is_err());
    }

    const JSON_FIELDS: [&str; 4] = [
        "\"big\": 1.50e+2",
        "// why\n  \"list\": [1,\n    2]",
        "/* c */ \"text\": \"\\u00e9\"",
        "\"servers\": {\n    // mine\n    \"a\": {\"x\": 1}\n  }",
    ];

    const TOML_SECTIONS: [&str; 4] = [
        "[servers.a]  # mine\ntimeout = 30\nlist = [ 1,2 ]",
        "\n# about b\n[servers.b.env]\nK = 'v'",
        "[other]\ntext = \"\"\"\nx\"\"\"",
        "[[many]]\nn = 0x10",
    ];

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn json_survives_a_round_trip(
            fields in subsequence(JSON_FIELDS.to_vec(), 1..=4).prop_shuffle(),
            trailer in "|,| // last|, // last",
            indent in "  |\t|    ",
            style in any::<(bool, bool, bool)>(),
        ) {
            let body = fields.join(",\n  ");
            let text = format!("{{\n  {body}{trailer}\n}}").replace("  ", &indent);
            assert_round_trip(ConfigFormat::Json, &apply_file_style(text, style));
        }

        #[test]
        fn toml_survives_a_round_trip(
            sections in subsequence(TOML_SECTIONS.to_vec(), 0..=4).prop_shuffle(),
            trailer in "|\n# the end",
            style in any::<(bool, bool, bool)>(),
        ) {
            let text = format!("top = 1 # c\n{}{trailer}", sections.join("\n"));
            assert_round_trip(ConfigFormat::Toml, &apply_file_style(text, style));
        }
    }
}
