//! Damaged input for our parsers, which have to answer without a panic and keep their promises.
//!
//! `PROPTEST_CASES=100000 cargo test --lib fuzz` goes on for longer.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Map, Value, json};

use super::config_text::{self, ConfigFormat};
use super::skill_md::SkillMd;
use super::source::{SkillSource, without_credentials};
use super::{address, note_file, openapi, workspace, yaml};

/// What parsers give meaning to, and characters of every width.
const SPLINTERS: [&str; 44] = [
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

/// One of `samples`, with some pieces put in, cut out or repeated.
pub fn mutated(samples: &[&'static str]) -> impl Strategy<Value = String> + use<> {
    let edit = (any::<Index>(), 0..12_usize, select(&SPLINTERS[..]), 0..3_u8);
    (select(samples.to_vec()), prop::collection::vec(edit, 0..6)).prop_map(|(sample, edits)| {
        let mut text = sample.to_owned();
        for (place, length, splinter, kind) in edits {
            let start = text.floor_char_boundary(place.index(text.len() + 1));
            let span = start..text.floor_char_boundary(start + length);
            match kind {
                0 => text.insert_str(start, splinter),
                1 => text.replace_range(span, ""),
                _ => text.insert_str(start, &text.clone()[span]),
            }
        }
        text
    })
}

/// An object whose keys and texts are the string literals in a parser's own `source`.
pub fn json_from_literals(source: &'static str) -> impl Strategy<Value = Value> + use<> {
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
    let object = move |value: BoxedStrategy<Value>| {
        let fields = prop::collection::vec((word.clone(), value), 0..24);
        (fields, word.clone()).prop_map(|(fields, kind)| {
            let fields = fields.into_iter().map(|(key, value)| (key.to_owned(), value));
            Value::from_iter(fields.chain([("type".to_owned(), kind.into())]))
        })
    };
    let inner = object.clone();
    let value = leaf.prop_recursive(3, 200, 8, move |value| {
        prop_oneof![
            3 => inner(value.clone()),
            1 => prop::collection::vec(value, 0..3).prop_map(Value::from),
        ]
    });
    object(value.boxed())
}

const SKILLS: [&str; 3] = [
    "---\nname: PDF Tools\ndescription: Ship it. Use when: tests pass\nallowed-tools: [Read, \
     Bash(git:*)]\n---\nSteps.\n",
    "---\ndescription: >-\n  Long\n  text\nmetadata:\n  a: [1, {b: c}]\nlicense: MIT\n---\n# \
     Title\n---\n",
    "# Title\n\nThe first paragraph.\n",
];
const ADDRESSES: [&str; 5] = [
    "https://user:hunter2@example.com:443/acme/app.git#v2",
    "git@example.com:acme/app",
    "ssh://git@ssh.github.com/acme/app.git",
    "https://github.com/acme/app/tree/main/skills/pdf",
    "acme/app/skills#main",
];
const JSON_CONFIGS: [&str; 2] = [
    "{\n  // theirs {\n  \"servers\": {\"a\": {\"command\": \"x\"}, \"ours\": {}},\n  \"model\": \
     \"m\", /* end */\n}\n",
    "{\"model\": \"m\"}",
];
const TOML_CONFIGS: [&str; 2] = [
    "# theirs\nmodel = 'm'\n[servers.a]\ncommand = \"x\" # why\n[servers.ours]\nargs = [1,\n \
     2]\n[servers.ours.env]\nA = 'b'\n",
    "servers = { a = { command = 'x' }, ours = { b = 1 } }\n",
];
const DOCUMENT: &str = "openapi: 3.0.3\nservers: [{url: 'https://{h}/v1', variables: {h: {default: \
     a.example}}}]\npaths:\n  /pets/{id}:\n    parameters: [{name: id, in: path}, {name: q, in: \
     query, style: deepObject}]\n    put: {requestBody: {content: {application/json: {schema: \
     {$ref: '#/components/schemas/Pet'}}}}}\ncomponents:\n  schemas:\n    Pet: &a {allOf: [{$ref: \
     '#/components/schemas/Pet'}], properties: {id: {enum: [1]}}}\n";

/// Otherwise the damage would never get past the first check.
#[test]
fn the_samples_are_sound() {
    assert!(SKILLS.iter().all(|skill| SkillMd::parse(skill).is_ok()));
    assert!(ADDRESSES.iter().all(|address| SkillSource::parse_git(address).is_some()));
    assert!(JSON_CONFIGS.iter().all(|config| ConfigFormat::Json.parse(config).is_ok()));
    assert!(TOML_CONFIGS.iter().all(|config| ConfigFormat::Toml.parse(config).is_ok()));
    let document = openapi::parse_spec(DOCUMENT, None, None, "authorization").unwrap();
    assert_eq!(document.operations[0].inputs.len(), 3);
}

proptest! {
    #![proptest_config(super::proptest_config())]

    #[test]
    fn front_matter_that_is_read_comes_out_as_valid_yaml(source in mutated(&SKILLS)) {
        let name = "pdf".parse()?;
        if let Ok(rendered) = SkillMd::parse(&source).and_then(|skill| skill.render(&name)) {
            let front_matter = rendered.split("---").nth(1).unwrap();
            let fields: Value = serde_saphyr::from_str(front_matter)?;
            prop_assert!(fields["name"] == "pdf" && fields["description"].is_string(), "{rendered}");
        }
    }

    #[test]
    fn a_git_address_stays_inside_its_repository(text in mutated(&ADDRESSES)) {
        let _ = (text.parse::<address::ServerAddress>(), workspace::normalize_id(&text), without_credentials(&text));
        if let Some(source) = SkillSource::parse_git(&text) {
            prop_assert!(source.path.is_relative() && source.path.iter().all(|part| part != ".."));
        }
        prop_assert!(!address::safe_redirect_path(&text).starts_with("//"));
    }

    #[test]
    fn no_password_gets_into_an_id_or_a_message(password in mutated(&["p4ss"])) {
        let address = format!("https://user:{password}hunter2@example.com/acme/app");
        // A URL that parses with no password has its secret in the path, where nobody could know it.
        if url::Url::parse(&address).is_ok_and(|url| url.host_str() != Some("example.com")) {
            return Ok(());
        }
        for shown in [workspace::normalize_id(&address), without_credentials(&address)] {
            prop_assert!(!shown.contains("hunter2"), "{shown}");
        }
    }

    #[test]
    fn an_edited_config_still_parses(json in mutated(&JSON_CONFIGS), toml in mutated(&TOML_CONFIGS)) {
        let entry = Map::from_iter([("command".to_owned(), json!("é"))]);
        for (syntax, text) in [(ConfigFormat::Json, &json), (ConfigFormat::Toml, &toml)] {
            let edits = [
                syntax.set(text, "servers", "ours", &entry),
                syntax.remove(text, "servers", "ours", false),
            ];
            for edited in edits.into_iter().flatten() {
                prop_assert!(syntax.parse(&edited).is_ok(), "{edited}");
            }
        }
        for edited in [Some("n"), None].map(|model| config_text::set_json_field(
            &json,
            "model",
            model,
        )).into_iter().flatten() {
            prop_assert!(ConfigFormat::Json.parse(&edited).is_ok(), "{edited}");
        }
    }

    #[test]
    fn no_note_is_empty(source in mutated(&[
        "# A\nNever:\n- one\n  two\n\n```\ncode\n```\n<!-- c -->\n",
        "{\"text\": \"a\", \"tags\": [\"b\"]}\n",
    ])) {
        let notes = [note_file::from_markdown(&source), note_file::from_json_lines(&source)];
        prop_assert!(notes.iter().flatten().flatten().all(|note| !note.text.trim().is_empty()));
    }

    #[test]
    fn no_request_leaves_the_api(
        source in mutated(&[DOCUMENT]),
        value in json_from_literals(include_str!("openapi/request.rs")),
    ) {
        let _ = yaml::parse(&source).map(|root| root.to_outline());
        let Ok(document) = openapi::parse_spec(&source, None, None, "authorization") else { return Ok(()) };
        for operation in &document.operations {
            let inputs = operation.inputs.iter().map(|input| (input.key.clone(), value.clone()));
            if let Ok(request) = operation.build_request(&document.base_url, &inputs.collect()) {
                prop_assert_eq!(request.url.origin(), document.base_url.origin());
            }
        }
    }
}
