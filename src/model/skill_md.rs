//! Reads `SKILL.md` as people write it, and writes it as the specification wants it.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use super::name::Name;
use super::{limits, text};
use crate::error::{Error, Result};

const MAX_DESCRIPTION_CHARS: usize = 1024;
const MAX_COMPATIBILITY_CHARS: usize = 500;
const ON_REQUEST_KEY: &str = "disable-model-invocation";
const EXAMPLE: &str =
    "start the file with `---`, `name: …`, `description: …` and `---`, a line each";

#[derive(Debug, Clone, PartialEq)]
pub struct SkillMd {
    pub name: Option<Name>,
    pub description: String,
    /// Its author wants it used only when the user asks for it.
    pub disable_model_invocation: bool,
    other_fields: Map<String, Value>,
    pub body: String,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct FrontMatter<'a> {
    name: &'a Name,
    description: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    license: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    compatibility: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    allowed_tools: Option<String>,
    /// The one key that we pass on although the specification lacks it: without it, a model
    /// could start a skill that its author reserved for the user.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    disable_model_invocation: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
}

impl SkillMd {
    pub fn parse(source: &str) -> Result<Self> {
        let (front_matter, body) = split(source)?;
        limits::FRONT_MATTER_BYTES.check(front_matter.len())?;
        let mut fields = fields(front_matter)?;
        let mut take = |key| fields.remove(key).map(as_text).filter(|text| !text.trim().is_empty());

        let name = take("name").and_then(|name| Name::slugify(&name));
        let on_request = take(ON_REQUEST_KEY).is_some_and(|flag| flag == "true");
        let description =
            take("description").or_else(|| summary(body)).map(|text| text::one_line(&text));
        let description = description.filter(|text| text.chars().any(char::is_alphanumeric));
        let description = description.ok_or_else(|| {
            Error::invalid("it has no description, and no text to take one from").hint(EXAMPLE)
        })?;
        text::reject_nul(&description)?;
        Ok(Self {
            name,
            description,
            disable_model_invocation: on_request,
            other_fields: fields,
            body: body.to_owned(),
        })
    }

    /// Keys that the specification lacks move into `metadata`.
    pub fn render(&self, name: &Name) -> Result<String> {
        let mut fields = self.other_fields.clone();
        fields.retain(|_, value| !value.is_null());
        let license = fields.remove("license").map(as_text);
        let compatibility = fields.remove("compatibility").map(as_text);
        let allowed_tools = fields.remove("allowed-tools").map(tool_list);
        if let Some(Value::Object(metadata)) = fields.get("metadata").cloned() {
            fields.remove("metadata");
            fields.extend(metadata);
        }
        let front_matter = FrontMatter {
            name,
            description: &text::truncate(&self.description, MAX_DESCRIPTION_CHARS),
            license,
            compatibility: compatibility
                .map(|text| text::truncate(&text, MAX_COMPATIBILITY_CHARS).into()),
            allowed_tools,
            disable_model_invocation: self.disable_model_invocation,
            metadata: fields.into_iter().map(|(key, value)| (key, as_text(value))).collect(),
        };
        // One line for each value: not every agent reads front matter with a full YAML parser.
        let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
        let yaml = serde_saphyr::to_string_with_options(&front_matter, options)
            .map_err(|error| Error::failed(format!("cannot write the front matter: {error}")))?;
        // Claude Code ends the front matter at any `---`, even inside a value.
        Ok(format!("---\n{}---\n{}", yaml.replace("---", "—"), self.body))
    }
}

/// Splits the file into its front matter, which may be empty, and its body.
fn split(source: &str) -> Result<(&str, &str)> {
    let is_fence = |line: &str| line.trim_end() == "---";
    let comment = source.trim_start().strip_prefix("<!--").and_then(|rest| rest.split_once("-->"));
    let after_comment = comment.map_or(source, |(_, after)| after);
    let Some((_, rest)) =
        after_comment.trim_start().split_once('\n').filter(|(line, _)| is_fence(line))
    else {
        return Ok(("", source));
    };
    let mut end = 0;
    for line in rest.split_inclusive('\n') {
        if is_fence(line) {
            return Ok((&rest[..end], &rest[end + line.len()..]));
        }
        end += line.len();
    }
    Err(Error::invalid("its front matter never ends").hint("close it with a `---` line"))
}

/// Reads each top-level key by itself, so that one value that is not YAML spoils no other.
fn fields(front_matter: &str) -> Result<Map<String, Value>> {
    let mut entries: Vec<(String, String)> = Vec::new();
    let margin = front_matter.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
    let margin = &margin[..margin.len() - margin.trim_start().len()];
    for line in front_matter.lines().map(|line| line.strip_prefix(margin).unwrap_or(line)) {
        match (key_and_value(line), entries.last_mut()) {
            (Some((key, value)), _) => entries.push((key.to_lowercase(), value.to_owned())),
            (None, _) if line.starts_with('#') => {}
            (None, Some((_, value))) => value.extend(["\n", line]),
            (None, None) if line.trim().is_empty() => {}
            (None, None) => {
                let line = text::truncate(line, 60);
                let message = format!("its front matter has `{line}` where a key should be");
                return Err(Error::invalid(message).hint(EXAMPLE));
            }
        }
    }
    entries.into_iter().map(|(key, source)| Ok((key.clone(), value(&key, &source)?))).collect()
}

fn key_and_value(line: &str) -> Option<(&str, &str)> {
    let (key, value) = line.split_once(':')?;
    let key = key.trim_end().trim_matches(['"', '\'']);
    let is_key = key.starts_with(char::is_alphanumeric)
        && key.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
        && !value.starts_with("//");
    is_key.then_some((key, value))
}

/// The value as YAML where it is YAML, and otherwise as the text that its author typed.
fn value(key: &str, source: &str) -> Result<Value> {
    let options = serde_saphyr::options! { strict_booleans: key != ON_REQUEST_KEY };
    let yaml = serde_saphyr::from_str_with_options::<Value>(&format!("value: {source}\n"), options);
    let yaml = yaml.ok().and_then(|mut document| document.get_mut("value").map(Value::take));
    let is_marked_up = source.trim_start().starts_with(['"', '\'', '|', '>']);
    Ok(match (key, yaml) {
        ("name", None | Some(Value::Array(_) | Value::Object(_)))
            if source.contains(['[', '{']) =>
        {
            return Err(Error::invalid("its `name` is not text").hint(EXAMPLE));
        }
        // To YAML, the ` #12` of an unquoted "Fix bug #12" is a comment; not so to the author.
        ("description", Some(_)) if !is_marked_up => text::one_line(source).into(),
        (_, Some(value)) => value,
        (_, None) => text::one_line(source).into(),
    })
}

/// The first paragraph of the body, or else its heading.
fn summary(body: &str) -> Option<String> {
    let is_prose = |line: &&str| line.chars().any(char::is_alphanumeric) && !line.starts_with('#');
    let paragraph: Vec<_> =
        body.lines().skip_while(|line| !is_prose(line)).take_while(is_prose).collect();
    let summary = if paragraph.is_empty() {
        body.lines().find(|line| line.starts_with('#'))?.trim_start_matches('#').to_owned()
    } else {
        paragraph.join(" ")
    };
    Some(text::truncate(&summary, MAX_DESCRIPTION_CHARS).into())
}

fn as_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// Tools separated by spaces, from a list or from text with commas outside parentheses.
fn tool_list(value: Value) -> String {
    let tools = match value {
        Value::Array(tools) => tools.into_iter().map(as_text).collect::<Vec<_>>().join(" "),
        other => as_text(other),
    };
    let mut depth = 0;
    let parts = tools.split(|c| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        c == ',' && depth == 0
    });
    parts.map(str::trim).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    /// What a strict YAML parser finds in the front matter that we hand to agents.
    fn handed_on(source: &str) -> Result<Value> {
        let rendered = SkillMd::parse(source)?.render(&"ship".parse()?)?;
        Ok(serde_saphyr::from_str(split(&rendered)?.0).unwrap())
    }

    #[test]
    fn descriptions_arrive_whole() {
        for (written, meant) in [
            ("Ship it. Use when: tests pass", "Ship it. Use when: tests pass"),
            ("Fix bug #12 first", "Fix bug #12 first"),
            ("[Beta] Ship it", "[Beta] Ship it"),
            ("\"Ship\" means deploy", "\"Ship\" means deploy"),
            ("\"Ship: now\" # why", "Ship: now"),
            (">-\n  Ship it\n  today", "Ship it today"),
            ("|\n  Use when: ready\n\n  # Really", "Use when: ready # Really"),
            ("Ship it\n  Use when: ready", "Ship it Use when: ready"),
            ("Ship it.\nUse it when: ready", "Ship it. Use it when: ready"),
            ("Ship --- now", "Ship — now"),
            ("", "The body's first paragraph."),
        ] {
            let source = format!(
                "---\ndescription: {written}\n---\n# Ship\n\nThe body's first\nparagraph.\n\n---\n"
            );
            assert_eq!(handed_on(&source), Ok(json!({"name": "ship", "description": meant})));
        }
    }

    #[test]
    fn other_keys_are_made_to_conform() {
        let source = "<!-- Licence -->\n---\nName: Ship It\ndescription: d\nallowed-tools: \
                      Bash(a, b), Read\nversion: 2\nargument-hint: [a] \
                      [b]\ndisable-model-invocation: yes\nmetadata:\n  tags: [x]\n---\n";
        assert_eq!(SkillMd::parse(source).unwrap().name, Name::slugify("ship-it"));
        let expected = json!({
            "name": "ship", "description": "d", "allowed-tools": "Bash(a, b) Read",
            "disable-model-invocation": true,
            "metadata": {"argument-hint": "[a] [b]", "tags": "[\"x\"]", "version": "2"},
        });
        assert_eq!(handed_on(source), Ok(expected));

        let list = handed_on("---\ndescription: d\nallowed-tools:\n- Read\n- Grep\n---\n").unwrap();
        assert_eq!(list["allowed-tools"], "Read Grep");
        let long = handed_on(&format!("---\ndescription: {}\n---\n", "é".repeat(2000))).unwrap();
        assert_eq!(long["description"].as_str().unwrap().chars().count(), 1024);
    }

    #[test]
    fn hopeless_files_give_their_reason() {
        for (source, reason) in [
            ("", "it has no description, and no text to take one from"),
            ("---\nname: a\n", "its front matter never ends"),
            ("---\n: : [\n---\nText", "its front matter has `: : [` where a key should be"),
            ("---\nname: [a\n---\nText", "its `name` is not text"),
        ] {
            assert_eq!(SkillMd::parse(source).unwrap_err().message, reason);
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn what_is_read_is_handed_on_as_valid_yaml(
            description in "[a-z][ -~é用]{0,150}", other in "[ -~\n]{0,40}", body in "[a-z\n-]{0,20}",
        ) {
            let other = other.replace('\n', "\n ");
            let source = format!("---\ndescription: {description}\nother: {other}\n---\n{body}");
            prop_assert_eq!(
                &handed_on(&source).unwrap()["description"],
                &json!(text::one_line(&description).replace("---", "—")),
            );
            prop_assert_eq!(SkillMd::parse(&source).unwrap().body, body);
        }
    }
}
