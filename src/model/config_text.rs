//! Edits one entry of someone else's JSON or TOML config, and leaves the rest of its text alone.

use std::path::Path;

use serde::Serialize;
use serde_json::{Map, Value};
use toml_edit::{DocumentMut, Item, Table};

use super::json_text;
use crate::error::{Error, Result};

const BOM: char = '\u{feff}';

pub type Entry = Map<String, Value>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    /// With comments and trailing commas, as several agents allow.
    Json,
    Toml,
}

impl Syntax {
    pub fn of(path: &Path) -> Self {
        if path.extension().is_some_and(|end| end == "toml") { Self::Toml } else { Self::Json }
    }

    /// The file as data. An error gives the line but does not quote it, as it may hold a key.
    pub fn parse(self, text: &str) -> Result<Map<String, Value>> {
        let text = text.trim_start_matches(BOM);
        let value = match self {
            Self::Json => json_text::parse(text)?.unwrap_or(Value::Object(Map::new())),
            Self::Toml => toml_edit::de::from_document(toml_tree(text)?)
                .map_err(|error| Error::invalid(error.message()))?,
        };
        match value {
            Value::Object(fields) => Ok(fields),
            _ => Err(Error::invalid("it does not hold an object")),
        }
    }

    /// Sets the given keys of `table.name`. Other keys of that entry stay.
    pub fn set(self, text: &str, table: &str, name: &str, entry: &Entry) -> Result<String> {
        let misshapen = || {
            Error::invalid(format!(
                "`{table}.{name}` cannot be set, as something on the way is not a table"
            ))
        };
        keeping_conventions(text, |text| match self {
            Self::Json => entry.iter().try_fold(text.to_owned(), |text, (key, value)| {
                json_text::set(&text, &[table, name, key], value)
            }),
            Self::Toml => {
                let mut document = toml_tree(text)?;
                let mut headless = Table::new();
                headless.set_implicit(true);
                let outer = document.entry(table).or_insert(headless.into());
                let empty = if outer.is_inline_table() {
                    toml_edit::value(toml_edit::InlineTable::new())
                } else {
                    toml_edit::table()
                };
                let target = outer
                    .as_table_like_mut()
                    .and_then(|outer| outer.entry(name).or_insert(empty).as_table_like_mut());
                let target = target.ok_or_else(misshapen)?;
                for (key, value) in entry {
                    let value = value.serialize(toml_edit::ser::ValueSerializer::new());
                    *target.entry(key).or_insert(Item::None) =
                        value.map_err(|error| Error::failed(error.to_string()))?.into();
                }
                Ok(document.to_string())
            }
        })
    }

    /// Removes `table.name`, or with no `name` the whole table.
    pub fn remove(self, text: &str, table: &str, name: Option<&str>) -> Result<String> {
        keeping_conventions(text, |text| match self {
            Self::Json => json_text::remove(text, &Vec::from_iter([table].into_iter().chain(name))),
            Self::Toml => {
                let mut document = toml_tree(text)?;
                match name {
                    Some(name) => document
                        .get_mut(table)
                        .and_then(Item::as_table_like_mut)
                        .and_then(|table| table.remove(name)),
                    None => document.remove(table),
                };
                Ok(document.to_string())
            }
        })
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

pub fn toml_tree(text: &str) -> Result<DocumentMut> {
    text.parse().map_err(|error: toml_edit::TomlError| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        Error::invalid(error.message()).within(format!("line {}", before.matches('\n').count() + 1))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::subsequence;
    use serde_json::json;

    use super::*;

    /// Setting adds just the entry, setting again changes nothing, and removing restores the bytes.
    fn check(syntax: Syntax, text: &str) {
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
            syntax.remove(&edited, "servers", had_table.then_some("ours")).unwrap(),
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
            check(Syntax::Json, text);
        }
        for text in [
            "",
            "# only a comment\n",
            "servers = { a = { b = 1 } }\n",
            "servers.a.b = 1\n",
            "[servers]\n",
        ] {
            check(Syntax::Toml, text);
        }
    }

    #[test]
    fn a_broken_or_misshapen_file_is_refused_without_a_quote() {
        assert_eq!(
            Syntax::Json.parse("{\n\"key\": \"hunter2\" \"b\": 1}").unwrap_err().message,
            "line 2: Expected comma"
        );
        assert!(!Syntax::Toml.parse("key = 'hunter2").unwrap_err().message.contains("hunter2"));
        assert!(Syntax::Json.parse("[]").is_err());
        assert!(
            Syntax::Json
                .set(
                    r#"{"servers": []}"#,
                    "servers",
                    "ours",
                    &Entry::from_iter([("a".to_owned(), json!(1))])
                )
                .is_err()
        );
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn json_comes_back_as_it_was(
            fields in subsequence(vec![
                "\"big\": 1.50e+2", "// why\n  \"list\": [1,\n    2]", "/* c */ \"text\": \"\\u00e9\"",
                "\"servers\": {\n    // mine\n    \"a\": {\"x\": 1}\n  }",
            ], 1..=4).prop_shuffle(),
            end in "|,| // last|, // last", indent in "  |\t|    ", style in any::<(bool, bool, bool)>(),
        ) {
            let text = format!("{{\n  {}{end}\n}}", fields.join(",\n  ")).replace("  ", &indent);
            check(Syntax::Json, &as_saved(text, style));
        }

        #[test]
        fn toml_comes_back_as_it_was(
            sections in subsequence(vec![
                "[servers.a]  # mine\ntimeout = 30\nlist = [ 1,2 ]", "\n# about b\n[servers.b.env]\nK = 'v'",
                "[other]\ntext = \"\"\"\nx\"\"\"", "[[many]]\nn = 0x10",
            ], 0..=4).prop_shuffle(),
            end in "|\n# the end", style in any::<(bool, bool, bool)>(),
        ) {
            check(Syntax::Toml, &as_saved(format!("top = 1 # c\n{}{end}", sections.join("\n")), style));
        }
    }
}
