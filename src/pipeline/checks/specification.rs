//! Reads the commands that a specification names as its checks.

use std::collections::BTreeMap;
use std::path::Path;

use pulldown_cmark::{Event, Parser, Tag, TagEnd};

use super::read_file;

/// The ends of the names of the placeholders that hold a specification, and a Spec Kit feature.
const SPECIFICATION_SUFFIX: &str = "_contract_specification";
const FEATURE_SUFFIX: &str = "_contract_feature";
const SECTION_TITLES: [&str; 4] = ["checks", "check", "test commands", "test command"];
/// The programs that pass whatever the project does.
const EMPTY_PROGRAMS: [&str; 5] = ["true", ":", "echo", "exit", "printf"];
const MAX_COMMANDS: usize = 20;

/// Returns the commands under the heading `Checks` of the run's specification. `placeholders` has
/// the fields of the stages' results, one of which is the specification or names its folder.
pub fn find_commands(placeholders: &BTreeMap<String, String>, project: &Path) -> Vec<String> {
    let specification = placeholders.iter().find_map(|(name, value)| {
        if name.starts_with("latest_") {
            return None;
        }
        if name.ends_with(FEATURE_SUFFIX) {
            return read_file(&project.join(value.trim()).join("spec.md"));
        }
        name.ends_with(SPECIFICATION_SUFFIX).then(|| value.clone())
    });
    parse_commands(&specification.unwrap_or_default())
}

/// Returns the commands in the section for checks. They are the lines of its code blocks or, if it
/// has none, its code spans.
fn parse_commands(markdown: &str) -> Vec<String> {
    let mut code_blocks = String::new();
    let mut code_spans = Vec::new();
    let mut is_in_section = false;
    let mut is_in_code_block = false;
    for event in Parser::new(markdown) {
        match event {
            Event::Start(Tag::Heading { .. }) => is_in_section = false,
            Event::Start(Tag::CodeBlock(_)) => is_in_code_block = true,
            Event::End(TagEnd::CodeBlock) => is_in_code_block = false,
            Event::Text(text) if is_in_code_block && is_in_section => code_blocks += &text,
            Event::Text(text) if !is_in_code_block && is_section_title(&text) => {
                is_in_section = true
            }
            Event::Code(code) if is_in_section => code_spans.push(code.into_string()),
            _ => {}
        }
    }

    let code_blocks = code_blocks.replace("\\\n", " ");
    let lines: Vec<&str> = if code_blocks.is_empty() {
        code_spans.iter().map(String::as_str).collect()
    } else {
        code_blocks.lines().collect()
    };
    let commands = lines.into_iter().map(|line| line.trim().trim_start_matches("$ "));
    commands.filter(|command| can_fail(command)).take(MAX_COMMANDS).map(str::to_owned).collect()
}

fn is_section_title(text: &str) -> bool {
    let title = text.trim_matches(|c: char| !c.is_alphabetic()).to_lowercase();
    SECTION_TITLES.contains(&title.as_str())
}

/// Returns whether `command` could show a fault. Blank lines and comments are no commands at all.
fn can_fail(command: &str) -> bool {
    let Some(program) = command.split_whitespace().next() else { return false };
    let is_empty = EMPTY_PROGRAMS.contains(&program) && !command.contains(['|', '&']);
    !program.starts_with('#') && !is_empty && !command.ends_with("|| true")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_commands_in_the_section_for_checks_are_taken() {
        for (markdown, expected) in [
            (
                "Run `rm x`.\n## Checks\n```sh\n# All\n$ sh t.sh\n\nmake a \\\nb\n```\n## More\n`ls`",
                "sh t.sh;make a  b",
            ),
            ("**Checks:**\n- `sh t.sh`\n- `echo 1 | ./app`", "sh t.sh;echo 1 | ./app"),
            ("### 5. Checks\nSee `t.sh`:\n\n    sh t.sh\n", "sh t.sh"),
            ("## Checks\n```\ntrue\necho ok\nmake || true\n```", ""),
            ("It checks `a`.\n```\nChecks\nb\n```", ""),
        ] {
            assert_eq!(parse_commands(markdown).join(";"), expected, "{markdown}");
        }
    }
}
