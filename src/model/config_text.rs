//! Edits one entry of someone else's JSON or TOML config, and leaves the rest of its text alone.

use std::path::Path;

use serde_json::{Map, Value};

use super::limits::{self, Limit};
use super::{json_text, toml_text};
use crate::error::{Error, Result};

const BOM: char = '\u{feff}';

pub type ConfigEntry = Map<String, Value>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConfigFormat {
    /// With comments and trailing commas, as several agents allow.
    Json,
    Toml,
}

impl ConfigFormat {
    pub fn from_path(path: &Path) -> Self {
        if path.extension().is_some_and(|end| end == "toml") { Self::Toml } else { Self::Json }
    }

    /// The file as data. An error gives the line but does not quote it, as it may hold a key.
    /// A TOML file takes eighty times its size to edit.
    pub fn size_limit(self) -> Limit {
        match self {
            Self::Json => limits::AGENT_CONFIG_BYTES,
            Self::Toml => limits::CONFIG_FILE_BYTES,
        }
    }

    pub fn parse(self, text: &str) -> Result<Map<String, Value>> {
        let text = text.trim_start_matches(BOM);
        let value = match self {
            Self::Json => json_text::parse(text)?.unwrap_or(Value::Object(Map::new())),
            Self::Toml => toml_text::parse(text)?,
        };
        match value {
            Value::Object(fields) => Ok(fields),
            _ => Err(Error::invalid("it does not hold an object")),
        }
    }

    /// Sets the given keys of `table.name`. Other keys of that entry stay.
    pub fn set(self, text: &str, table: &str, name: &str, entry: &ConfigEntry) -> Result<String> {
        let before = Value::Object(self.parse(text)?);
        if ![&before[table], &before[table][name]]
            .iter()
            .all(|value| value.is_object() || value.is_null())
        {
            return Err(Error::invalid(format!(
                "`{table}.{name}` cannot be set, as something on the way is not a table"
            )));
        }
        let mut merged = before[table][name].as_object().cloned().unwrap_or_default();
        merged.extend(entry.clone());
        if before[table][name].as_object() == Some(&merged) {
            return Ok(text.to_owned());
        }

        let edited = keeping_conventions(text, |text| match self {
            Self::Json => entry.iter().try_fold(text.to_owned(), |text, (key, value)| {
                json_text::set(&text, &[table, name, key], value)
            }),
            Self::Toml => {
                toml_text::append(&toml_text::remove(text, table, name)?, table, name, &merged)
            }
        })?;
        self.checked(edited, before, table, name, Some(&Value::Object(merged)))
    }

    /// Removes `table.name`, and with `also_table` the table, which then has to be empty.
    pub fn remove(self, text: &str, table: &str, name: &str, also_table: bool) -> Result<String> {
        let edited = keeping_conventions(text, |text| match self {
            Self::Json => json_text::remove(text, &[table, name][..if also_table { 1 } else { 2 }]),
            // A table that we made has no header of its own.
            Self::Toml => toml_text::remove(text, table, name),
        })?;
        self.checked(edited, Value::Object(self.parse(text)?), table, name, None)
    }

    /// The file is someone else's, so we prove that the splice changed our entry and nothing more.
    fn checked(
        self,
        edited: String,
        before: Value,
        table: &str,
        name: &str,
        entry: Option<&Value>,
    ) -> Result<String> {
        let split = |mut config: Value| {
            let mut others = config
                .as_object_mut()
                .and_then(|config| config.remove(table))
                .and_then(|others| others.as_object().cloned())
                .unwrap_or_default();
            (others.remove(name), others, config)
        };
        let (_, others, rest) = split(before);
        match self.parse(&edited).map(Value::Object).map(split) {
            Ok(after) if after == (entry.cloned(), others, rest) => Ok(edited),
            _ => Err(Error::invalid(format!(
                "`{table}.{name}` is written in a form that we cannot edit"
            ))),
        }
    }
}

/// Sets a top-level key of a JSON file, or with no value removes it.
pub fn set_json_field(text: &str, key: &str, value: Option<&str>) -> Result<String> {
    let edited = keeping_conventions(text, |text| match value {
        Some(value) => json_text::set(text, &[key], &value.into()),
        None => json_text::remove(text, &[key]),
    })?;
    match ConfigFormat::Json.parse(&edited) {
        Ok(after) if after.get(key).and_then(Value::as_str) == value => Ok(edited),
        _ => Err(Error::invalid(format!("`{key}` is written in a form that we cannot edit"))
            .hint("change it by hand")),
    }
}

/// Runs `edit` on plain text, and then puts back the file's byte-order mark and line endings.
fn keeping_conventions(text: &str, edit: impl FnOnce(&str) -> Result<String>) -> Result<String> {
    let body = text.trim_start_matches(BOM);
    let is_crlf =
        body.contains("\r\n") && body.matches("\r\n").count() == body.matches('\n').count();
    let mut edited = if is_crlf { edit(&body.replace("\r\n", "\n"))? } else { edit(body)? };
    if !body.is_empty() && !body.ends_with('\n') && edited.ends_with('\n') {
        edited.pop();
    }
    let mark = &text[..text.len() - body.len()];
    Ok(mark.to_owned() + &if is_crlf { edited.replace('\n', "\r\n") } else { edited })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::subsequence;
    use serde_json::json;

    use super::*;

    /// Setting adds just the entry, setting again changes nothing, and removing restores the bytes.
    fn check(syntax: ConfigFormat, text: &str) {
        let entry = json!({"command": "a \"b\" \\ é", "args": ["x"]});
        let set =
            |text: &str| syntax.set(text, "servers", "ours", entry.as_object().unwrap()).unwrap();
        let mut expected = Value::Object(syntax.parse(text).unwrap());
        let had_table = expected.get("servers").is_some();
        expected["servers"]["ours"] = entry.clone();

        let edited = set(text);
        assert_eq!(Value::Object(syntax.parse(&edited).unwrap()), expected);
        assert_eq!(set(&edited), edited);
        assert_eq!(
            syntax.remove(&edited, "servers", "ours", !had_table).unwrap(),
            text,
            "from:\n{edited}"
        );
    }

    fn as_saved(text: String, (bom, crlf, final_newline): (bool, bool, bool)) -> String {
        let text = if final_newline { text + "\n" } else { text };
        let text = if crlf { text.replace('\n', "\r\n") } else { text };
        if bom { format!("{BOM}{text}") } else { text }
    }

    #[test]
    fn small_and_one_line_files_come_back_as_they_were() {
        for text in [
            "{}",
            "{}\n",
            r#"{"a":1}"#,
            r#"{ "servers": {} }"#,
            r#"{"servers":{"a":{"b":[1, 2]}},"c":1}"#,
        ] {
            check(ConfigFormat::Json, text);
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
            check(ConfigFormat::Toml, text);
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
    fn a_broken_or_misshapen_file_is_refused_without_a_quote() {
        assert_eq!(
            ConfigFormat::Json.parse("{\n\"key\": \"hunter2\" \"b\": 1}").unwrap_err().message,
            "line 2: Expected comma"
        );
        assert!(
            !ConfigFormat::Toml.parse("key = 'hunter2").unwrap_err().message.contains("hunter2")
        );
        assert!(ConfigFormat::Json.parse("[]").is_err());
        assert!(
            ConfigFormat::Json
                .set(
                    r#"{"servers": []}"#,
                    "servers",
                    "ours",
                    &ConfigEntry::from_iter([("a".to_owned(), json!(1))])
                )
                .is_err()
        );
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn json_comes_back_as_it_was(
            fields in subsequence(vec![
                "\"big\": 1.50e+2", "// why\n  \"list\": [1,\n    2]", "/* c */ \"text\": \"\\u00e9\"",
                "\"servers\": {\n    // mine\n    \"a\": {\"x\": 1}\n  }",
            ], 1..=4).prop_shuffle(),
            end in "|,| // last|, // last", indent in "  |\t|    ", style in any::<(bool, bool, bool)>(),
        ) {
            let text = format!("{{\n  {}{end}\n}}", fields.join(",\n  ")).replace("  ", &indent);
            check(ConfigFormat::Json, &as_saved(text, style));
        }

        #[test]
        fn toml_comes_back_as_it_was(
            sections in subsequence(vec![
                "[servers.a]  # mine\ntimeout = 30\nlist = [ 1,2 ]", "\n# about b\n[servers.b.env]\nK = 'v'",
                "[other]\ntext = \"\"\"\nx\"\"\"", "[[many]]\nn = 0x10",
            ], 0..=4).prop_shuffle(),
            end in "|\n# the end", style in any::<(bool, bool, bool)>(),
        ) {
            check(ConfigFormat::Toml, &as_saved(format!("top = 1 # c\n{}{end}", sections.join("\n")), style));
        }
    }
}
