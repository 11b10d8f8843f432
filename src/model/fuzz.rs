//! Feeds malformed input to the parsers, which must not panic and must keep their guarantees.
//!
//! To run more cases, use `PROPTEST_CASES=100000 cargo test --lib fuzz`.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use super::skill_md::SkillMd;
use super::source::{SkillSource, without_credentials};
use super::{address, workspace_id};

/// The strings that [`mutated`] inserts into a sample. They are tokens that mean something to a
/// parser, and characters of every UTF-8 length.
const FRAGMENTS: [&str; 44] = [
    "\n",
    "\r\n",
    "\t",
    " ",
    "  ",
    "---",
    "...",
    ":",
    ": ",
    "- ",
    "#",
    "//",
    "/*",
    "*/",
    "'",
    "\"",
    "`",
    "```",
    "\\",
    "{",
    "}",
    "[",
    "]",
    ",",
    "=",
    "|",
    ">",
    "&a ",
    "*a",
    "!",
    "$",
    "(",
    ")",
    "%",
    "@",
    "/",
    "..",
    "?",
    "\0",
    "\u{feff}",
    "é",
    "用",
    "🦀",
    "99999999999999999999",
];

/// Returns a strategy that picks one of `samples` and makes a few random edits to it.
pub fn mutated(samples: &[&'static str]) -> impl Strategy<Value = String> + use<> {
    let edit = (any::<Index>(), 0..12_usize, select(&FRAGMENTS[..]), 0..3_u8);
    let edits = prop::collection::vec(edit, 0..6);
    (select(samples.to_vec()), edits).prop_map(|(sample, edits)| {
        let mut text = sample.to_owned();
        for (position, length, fragment, edit_kind) in edits {
            let start = text.floor_char_boundary(position.index(text.len() + 1));
            let span = start..text.floor_char_boundary(start + length);
            // An edit either inserts a fragment, deletes the span or duplicates the span.
            match edit_kind {
                0 => text.insert_str(start, fragment),
                1 => text.replace_range(span, ""),
                _ => {
                    let duplicate = text[span].to_owned();
                    text.insert_str(start, &duplicate);
                }
            }
        }
        text
    })
}

/// Returns a strategy for JSON objects whose keys and strings are the string literals in `source`.
///
/// `source` is the Rust code of the parser under test, so the objects use the field names and
/// values that the parser looks for. Every object has a `type` field.
pub fn json_from_literals(source: &'static str) -> impl Strategy<Value = Value> + use<> {
    // Every second piece between double quotes is the inside of a string literal.
    let literals = source.split('"').skip(1).step_by(2).filter(|word| !word.contains(' '));
    let word = select(Vec::from_iter(literals));
    let leaf = prop_oneof![
        6 => word.clone().prop_map(Value::from),
        2 => (0..5).prop_map(Value::from),
        1 => select(vec![
            json!(null),
            json!(true),
            json!(false),
            json!(-1),
            json!(u64::MAX),
            json!(1e300),
            json!("é"),
        ]),
    ];
    let object_of = move |field_value: BoxedStrategy<Value>| {
        let fields = prop::collection::vec((word.clone(), field_value), 0..24);
        (fields, word.clone()).prop_map(|(fields, type_name)| {
            let fields = fields.into_iter().map(|(key, value)| (key.to_owned(), value));
            let type_field = ("type".to_owned(), type_name.into());
            Value::from_iter(fields.chain([type_field]))
        })
    };
    let nested_object_of = object_of.clone();
    let max_depth = 3;
    let target_nodes = 200;
    let branch_size = 8;
    let value = leaf.prop_recursive(max_depth, target_nodes, branch_size, move |value| {
        prop_oneof![
            3 => nested_object_of(value.clone()),
            1 => prop::collection::vec(value, 0..3).prop_map(Value::from),
        ]
    });
    object_of(value.boxed())
}

// These are the valid samples that the tests below mutate.
const SKILLS: [&str; 3] = [
    "---\nname: PDF Tools\ndescription: Ship it. Use when: tests pass\nallowed-tools: [Read, \
     Bash(git:*)]\n---\nSteps.\n",
    "---\ndescription: >-\n  Long\n  text\nmetadata:\n  a: [1, {b: c}]\nlicense: MIT\n---\n# \
     Title\n---\n",
    "# Title\n\nThe first paragraph.\n",
];
const GIT_ADDRESSES: [&str; 5] = [
    "https://user:hunter2@example.com:443/acme/app.git#v2",
    "git@example.com:acme/app",
    "ssh://git@ssh.github.com/acme/app.git",
    "https://github.com/acme/app/tree/main/skills/pdf",
    "acme/app/skills#main",
];

/// The samples must be valid, or their mutations would never get past a parser's first check.
#[test]
fn the_unmodified_samples_are_valid() {
    assert!(SKILLS.iter().all(|skill| SkillMd::parse(skill).is_ok()));
    assert!(GIT_ADDRESSES.iter().all(|address| SkillSource::parse_git(address).is_some()));
}

proptest! {
    #![proptest_config(super::proptest_config())]

    #[test]
    fn parsed_front_matter_is_rendered_as_valid_yaml(source in mutated(&SKILLS)) {
        let name = "pdf".parse()?;
        if let Ok(skill) = SkillMd::parse(&source)
            && let Ok(rendered) = skill.render(&name, &[])
        {
            let front_matter = rendered.split("---").nth(1).unwrap();
            let fields: Value = serde_saphyr::from_str(front_matter)?;
            prop_assert!(fields["name"] == "pdf", "{rendered}");
            prop_assert!(fields["description"].is_string(), "{rendered}");
        }
    }

    #[test]
    fn a_git_address_stays_inside_its_repository(text in mutated(&GIT_ADDRESSES)) {
        // These three calls only have to return without a panic.
        let _ = text.parse::<address::ServerAddress>();
        let _ = workspace_id::normalize_id(&text);
        let _ = without_credentials(&text);

        if let Some(source) = SkillSource::parse_git(&text) {
            prop_assert!(source.path.is_relative());
            prop_assert!(source.path.iter().all(|part| part != ".."));
        }
        prop_assert!(!address::safe_redirect_path(&text).starts_with("//"));
    }

    #[test]
    fn no_password_gets_into_an_id_or_a_message(password in mutated(&["p4ss"])) {
        let address = format!("https://user:{password}hunter2@example.com/acme/app");
        // If a mutation makes this a valid URL for another host, the secret is part of the path.
        // No code could recognize it as a password there.
        if url::Url::parse(&address).is_ok_and(|url| url.host_str() != Some("example.com")) {
            return Ok(());
        }
        for shown in [workspace_id::normalize_id(&address), without_credentials(&address)] {
            prop_assert!(!shown.contains("hunter2"), "{shown}");
        }
    }
}
