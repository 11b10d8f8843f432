//! Feeds the config editor mutated input.

use proptest::prelude::*;
use serde_json::{Map, json};

use super::{ConfigFormat, set_json_field};
use crate::model::fuzz::mutated;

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

/// The samples must be valid, or their mutations would never get past the first check.
#[test]
fn the_unmodified_samples_are_valid() {
    assert!(JSON_CONFIGS.iter().all(|config| ConfigFormat::Json.parse(config).is_ok()));
    assert!(TOML_CONFIGS.iter().all(|config| ConfigFormat::Toml.parse(config).is_ok()));
}

proptest! {
    #![proptest_config(crate::model::proptest_config())]

    #[test]
    fn an_edited_config_still_parses(
        json in mutated(&JSON_CONFIGS),
        toml in mutated(&TOML_CONFIGS),
    ) {
        let entry = Map::from_iter([("command".to_owned(), json!("é"))]);
        for (format, text) in [(ConfigFormat::Json, &json), (ConfigFormat::Toml, &toml)] {
            let results = [
                format.set(text, "servers", "ours", &entry),
                format.remove(text, "servers", "ours", false),
            ];
            // An edit may be refused, so only the successful ones are checked.
            for edited in results.into_iter().flatten() {
                prop_assert!(format.parse(&edited).is_ok(), "{edited}");
            }
        }
        for model in [Some("n"), None] {
            if let Ok(edited) = set_json_field(&json, "model", model) {
                prop_assert!(ConfigFormat::Json.parse(&edited).is_ok(), "{edited}");
            }
        }
    }
}
