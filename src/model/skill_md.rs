//! Parses `SKILL.md` leniently, as people write it, and renders it as the Agent Skills
//! specification requires.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use super::name::Name;
use super::{limits, text};
use crate::error::{Error, Result};

const MAX_DESCRIPTION_CHARS: usize = 1024;
const MAX_COMPATIBILITY_CHARS: usize = 500;
/// The most characters of a faulty line that an error message quotes.
const MAX_QUOTED_LINE_CHARS: usize = 60;
const DISABLE_MODEL_INVOCATION_KEY: &str = "disable-model-invocation";
const FRONT_MATTER_HINT: &str =
    "start the file with `---`, `name: …`, `description: …` and `---`, a line each";

/// A parsed `SKILL.md` file.
#[derive(Debug, Clone, PartialEq)]
pub struct SkillMd {
    /// The name from the front matter, converted to a slug.
    pub name: Option<Name>,
    /// The description from the front matter, or else a summary of the body. It is one line.
    pub description: String,
    /// Whether the skill's author wants it to be used only when the user asks for it.
    pub disable_model_invocation: bool,
    /// The rest of the front matter, with its keys in lowercase.
    other_fields: Map<String, Value>,
    /// The Markdown that follows the front matter.
    pub body: String,
}

/// The front matter as it is written for agents.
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
    /// This key is kept for every agent, although the specification does not define it. Without
    /// it, a model could start a skill that its author reserved for the user.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    disable_model_invocation: bool,
    /// The keys that the agent understands besides.
    #[serde(flatten)]
    agent_fields: Map<String, Value>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
}

impl SkillMd {
    /// Parses the text of a `SKILL.md` file. The front matter is optional, and does not have to be
    /// valid YAML.
    pub fn parse(source: &str) -> Result<Self> {
        let (front_matter, body) = split_front_matter(source)?;
        limits::FRONT_MATTER_BYTES.check(front_matter.len())?;
        let mut fields = parse_fields(front_matter)?;

        let name = take_text(&mut fields, "name").and_then(|name| Name::slugify(&name));
        let disable_model_invocation =
            take_text(&mut fields, DISABLE_MODEL_INVOCATION_KEY).is_some_and(|flag| flag == "true");
        let description = take_text(&mut fields, "description")
            .or_else(|| summarize_body(body))
            .map(|description| text::one_line(&description))
            .unwrap_or_default();
        if !description.chars().any(char::is_alphanumeric) {
            let message = "the skill has no description, and no text to take one from";
            return Err(Error::invalid(message).hint(FRONT_MATTER_HINT));
        }
        text::reject_nul(&description)?;

        Ok(Self {
            name,
            description,
            disable_model_invocation,
            other_fields: fields,
            body: body.to_owned(),
        })
    }

    /// Returns whether the skill has hooks, which are commands that an agent runs without asking.
    pub fn has_hooks(&self) -> bool {
        self.other_fields.get("hooks").is_some_and(|hooks| !hooks.is_null())
    }

    /// Returns whether the skill runs commands, or lets an agent use tools, without asking.
    pub fn runs_unasked(&self) -> bool {
        self.has_hooks() || self.other_fields.contains_key("allowed-tools")
    }

    /// Renders the file for a skill called `name`. Keys that neither the specification defines nor
    /// `agent_keys` lists are moved into `metadata`.
    pub fn render(&self, name: &Name, agent_keys: &[&str]) -> Result<String> {
        let mut fields = self.other_fields.clone();
        fields.retain(|_, value| !value.is_null());
        let agent_fields = agent_keys.iter().filter_map(|key| fields.remove_entry(*key)).collect();
        let license = fields.remove("license").map(into_text);
        let compatibility = fields
            .remove("compatibility")
            .map(|value| text::truncate(&into_text(value), MAX_COMPATIBILITY_CHARS).into_owned());
        let allowed_tools = fields.remove("allowed-tools").map(space_separated_tools);
        if let Some(Value::Object(metadata)) = fields.get("metadata").cloned() {
            fields.remove("metadata");
            fields.extend(metadata);
        }
        let front_matter = FrontMatter {
            name,
            description: &text::truncate(&self.description, MAX_DESCRIPTION_CHARS),
            license,
            compatibility,
            allowed_tools,
            disable_model_invocation: self.disable_model_invocation,
            agent_fields,
            metadata: fields.into_iter().map(|(key, value)| (key, into_text(value))).collect(),
        };

        // Each value stays on one line, because not every agent reads front matter with a full YAML
        // parser.
        let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
        let yaml = serde_saphyr::to_string_with_options(&front_matter, options)
            .map_err(|error| Error::failed(format!("cannot write the front matter: {error}")))?;
        // Claude Code ends the front matter at any `---`, even inside a value.
        let yaml = yaml.replace("---", "—");
        Ok(format!("---\n{yaml}---\n{}", self.body))
    }
}

/// Splits the file into its front matter, which is empty if there is none, and its body.
fn split_front_matter(source: &str) -> Result<(&str, &str)> {
    let start = skip_leading_html_comment(source).trim_start();
    let after_fence = match start.split_once('\n') {
        Some((first_line, rest)) if is_fence(first_line) => rest,
        _ => return Ok(("", source)),
    };
    let mut line_start = 0;
    for line in after_fence.split_inclusive('\n') {
        if is_fence(line) {
            let front_matter = &after_fence[..line_start];
            let body = &after_fence[line_start + line.len()..];
            return Ok((front_matter, body));
        }
        line_start += line.len();
    }
    Err(Error::invalid("the front matter never ends").hint("close it with a `---` line"))
}

/// Skips a comment, such as a licence notice, that stands before the front matter.
fn skip_leading_html_comment(source: &str) -> &str {
    if let Some(in_comment) = source.trim_start().strip_prefix("<!--")
        && let Some((_, after_comment)) = in_comment.split_once("-->")
    {
        return after_comment;
    }
    source
}

/// Returns whether `line` opens or closes the front matter.
fn is_fence(line: &str) -> bool {
    line.trim_end() == "---"
}

/// Parses the value of each top-level key separately, so that a value that is not valid YAML does
/// not affect the others.
fn parse_fields(front_matter: &str) -> Result<Map<String, Value>> {
    let mut fields = Map::new();
    for (key, raw_value) in split_entries(front_matter)? {
        let value = parse_value(&key, &raw_value)?;
        fields.insert(key, value);
    }
    Ok(fields)
}

/// Splits the front matter into pairs of a lowercase key and the unparsed text of its value.
fn split_entries(front_matter: &str) -> Result<Vec<(String, String)>> {
    // The whole front matter may be indented, so the first line shows where top-level keys start.
    let first_line = front_matter.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
    let indent = &first_line[..first_line.len() - first_line.trim_start().len()];

    let mut entries: Vec<(String, String)> = Vec::new();
    for line in front_matter.lines() {
        let line = line.strip_prefix(indent).unwrap_or(line);
        if line.starts_with('#') {
            continue;
        }
        if let Some((key, raw_value)) = split_key_line(line) {
            entries.push((key.to_lowercase(), raw_value.to_owned()));
        } else if let Some((_, raw_value)) = entries.last_mut() {
            // A line without a key continues the previous value.
            raw_value.push('\n');
            raw_value.push_str(line);
        } else if !line.trim().is_empty() {
            let line = text::truncate(line, MAX_QUOTED_LINE_CHARS);
            let message = format!("the front matter has `{line}` where a key should be");
            return Err(Error::invalid(message).hint(FRONT_MATTER_HINT));
        }
    }
    Ok(entries)
}

/// Splits a `key: value` line. Returns `None` if the line does not start a top-level entry.
fn split_key_line(line: &str) -> Option<(&str, &str)> {
    let (key, raw_value) = line.split_once(':')?;
    let key = key.trim_end().trim_matches(['"', '\'']);
    let is_identifier = key.starts_with(char::is_alphanumeric)
        && key.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    let is_url = raw_value.starts_with("//");
    if !is_identifier || is_url {
        return None;
    }
    Some((key, raw_value))
}

/// Parses a value as YAML if it is valid YAML, and otherwise returns the text that its author
/// typed, on one line.
fn parse_value(key: &str, raw_value: &str) -> Result<Value> {
    let parsed = parse_yaml_value(key, raw_value);

    let is_scalar = parsed.as_ref().is_some_and(|value| !value.is_array() && !value.is_object());
    if key == "name" && !is_scalar && raw_value.contains(['[', '{']) {
        return Err(Error::invalid("the skill's `name` is not text").hint(FRONT_MATTER_HINT));
    }

    // YAML takes the ` #12` in an unquoted "Fix bug #12" for a comment, but the author means it as
    // text.
    let is_quoted_or_block = raw_value.trim_start().starts_with(['"', '\'', '|', '>']);
    let is_unquoted_description = key == "description" && !is_quoted_or_block;
    match parsed {
        Some(value) if !is_unquoted_description => Ok(value),
        _ => Ok(text::one_line(raw_value).into()),
    }
}

fn parse_yaml_value(key: &str, raw_value: &str) -> Option<Value> {
    // Words such as `yes` count as booleans only for the one key that is a flag.
    let options = serde_saphyr::options! { strict_booleans: key != DISABLE_MODEL_INVOCATION_KEY };
    let yaml = format!("value: {raw_value}\n");
    let mut document: Value = serde_saphyr::from_str_with_options(&yaml, options).ok()?;
    document.get_mut("value").map(Value::take)
}

/// Removes `key` from `fields`, and returns its value as text unless that is blank.
fn take_text(fields: &mut Map<String, Value>, key: &str) -> Option<String> {
    fields.remove(key).map(into_text).filter(|text| !text.trim().is_empty())
}

/// Returns the first paragraph of the body, or its first heading if it has no paragraph.
fn summarize_body(body: &str) -> Option<String> {
    let is_prose = |line: &&str| line.chars().any(char::is_alphanumeric) && !line.starts_with('#');
    let paragraph: Vec<_> =
        body.lines().skip_while(|line| !is_prose(line)).take_while(is_prose).collect();
    let summary = if paragraph.is_empty() {
        let heading = body.lines().find(|line| line.starts_with('#'))?;
        heading.trim_start_matches('#').to_owned()
    } else {
        paragraph.join(" ")
    };
    Some(text::truncate(&summary, MAX_DESCRIPTION_CHARS).into())
}

/// Converts a value to text. Null becomes empty, and anything but a string is written as JSON.
fn into_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// Converts a list of tools, or text with commas between tools, to tools separated by spaces.
/// A comma inside parentheses, as in `Bash(a, b)`, does not separate tools.
fn space_separated_tools(value: Value) -> String {
    let list = match value {
        Value::Array(tools) => tools.into_iter().map(into_text).collect::<Vec<_>>().join(" "),
        other => into_text(other),
    };
    let mut tools = Vec::new();
    let mut tool_start = 0;
    let mut paren_depth = 0;
    for (index, c) in list.char_indices() {
        match c {
            '(' => paren_depth += 1,
            ')' => paren_depth -= 1,
            ',' if paren_depth == 0 => {
                tools.push(list[tool_start..index].trim());
                tool_start = index + 1;
            }
            _ => {}
        }
    }
    tools.push(list[tool_start..].trim());
    tools.join(" ")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    /// Parses and renders `source`, and returns what a strict YAML parser finds in the rendered
    /// front matter.
    fn rendered_front_matter(source: &str) -> Result<Value> {
        let rendered = SkillMd::parse(source)?.render(&"ship".parse()?, &["hooks"])?;
        let (front_matter, _) = split_front_matter(&rendered)?;
        Ok(serde_saphyr::from_str(front_matter).unwrap())
    }

    #[test]
    fn descriptions_are_rendered_in_full() {
        for (written, expected) in [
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
            assert_eq!(
                rendered_front_matter(&source),
                Ok(json!({"name": "ship", "description": expected}))
            );
        }
    }

    #[test]
    fn other_keys_are_rewritten_to_follow_the_specification() {
        let source = concat!(
            "<!-- Licence -->\n",
            "---\n",
            "Name: Ship It\n",
            "description: d\n",
            "allowed-tools: Bash(a, b), Read\n",
            "version: 2\n",
            "argument-hint: [a] [b]\n",
            "disable-model-invocation: yes\n",
            "metadata:\n",
            "  tags: [x]\n",
            "---\n",
        );
        assert_eq!(SkillMd::parse(source).unwrap().name, Name::slugify("ship-it"));
        let expected = json!({
            "name": "ship",
            "description": "d",
            "allowed-tools": "Bash(a, b) Read",
            "disable-model-invocation": true,
            "metadata": {"argument-hint": "[a] [b]", "tags": "[\"x\"]", "version": "2"},
        });
        assert_eq!(rendered_front_matter(source), Ok(expected));

        let with_tool_list = "---\ndescription: d\nallowed-tools:\n- Read\n- Grep\n---\n";
        let front_matter = rendered_front_matter(with_tool_list).unwrap();
        assert_eq!(front_matter["allowed-tools"], "Read Grep");

        let with_long_description = format!("---\ndescription: {}\n---\n", "é".repeat(2000));
        let front_matter = rendered_front_matter(&with_long_description).unwrap();
        assert_eq!(front_matter["description"].as_str().unwrap().chars().count(), 1024);
    }

    #[test]
    fn a_key_that_the_agent_understands_keeps_its_structure() {
        let source = "---\ndescription: d\nmodel: m\nhooks:\n  Stop:\n    - command: ./a b\n---\n";
        let front_matter = rendered_front_matter(source).unwrap();
        assert_eq!(front_matter["hooks"], json!({"Stop": [{"command": "./a b"}]}));
        assert_eq!(front_matter["metadata"], json!({"model": "m"}));
    }

    #[test]
    fn unusable_files_are_rejected_with_a_reason() {
        for (source, reason) in [
            ("", "the skill has no description, and no text to take one from"),
            ("---\nname: a\n", "the front matter never ends"),
            ("---\n: : [\n---\nText", "the front matter has `: : [` where a key should be"),
            ("---\nname: [a\n---\nText", "the skill's `name` is not text"),
        ] {
            assert_eq!(SkillMd::parse(source).unwrap_err().message, reason);
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn parsed_front_matter_is_rendered_as_valid_yaml(
            description in "[a-z][ -~é用]{0,150}",
            other_value in "[ -~\n]{0,40}",
            body in "[a-z\n-]{0,20}",
        ) {
            let indented = other_value.replace('\n', "\n ");
            let source = format!("---\ndescription: {description}\nother: {indented}\n---\n{body}");

            let front_matter = rendered_front_matter(&source).unwrap();
            let expected = text::one_line(&description).replace("---", "—");
            prop_assert_eq!(&front_matter["description"], &json!(expected));
            prop_assert_eq!(SkillMd::parse(&source).unwrap().body, body);
        }
    }
}
