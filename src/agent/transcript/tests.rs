//! Checks what holds for the readers of all agents, on generated transcripts.

use std::io::Write;

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::agent;
use crate::prompt::{brief, handover};

/// The agents that append to a file, each with the name of such a file.
const FILES: [(&str, &str); 7] = [
    ("claude", "id.jsonl"),
    ("codex", "id.jsonl"),
    ("copilot", "events.jsonl"),
    ("cursor-agent", "id.jsonl"),
    ("gemini", "id.jsonl"),
    ("grok", "updates.jsonl"),
    ("pi", "id.jsonl"),
];

/// Returns the lines in which `agent` saves a prompt and its answer.
fn turn_lines(agent: &str, number: usize, prompt: &str, answer: &str) -> Vec<Value> {
    let parts = |text: &str| json!([{"type": "text", "text": text}]);
    let line = |role: &str, text: &str| match agent {
        "claude" | "cursor-agent" => {
            json!({"type": role, "role": role, "message": {"content": parts(text)}})
        }
        "codex" => {
            json!({"type": "response_item", "payload": {"type": "message", "role": role, "content": parts(text)}})
        }
        "copilot" => json!({"type": format!("{role}.message"), "data": {"content": text}}),
        "gemini" => {
            let kind = role.replace("assistant", "gemini");
            json!({"id": format!("{role}{number}"), "type": kind, "content": text})
        }
        "grok" => {
            let kind = format!("{}_message_chunk", role.replace("assistant", "agent"));
            json!({"params": {"update": {"sessionUpdate": kind, "content": {"text": text}}}})
        }
        _ => json!({"type": "message", "message": {"role": role, "content": parts(text)}}),
    };
    let mut lines = vec![line("user", prompt)];
    match agent {
        "gemini" => lines.extend([line("assistant", answer), line("assistant", answer)]),
        "grok" => lines.extend(answer.chars().map(|c| line("assistant", &c.to_string()))),
        _ => lines.push(line("assistant", answer)),
    }
    lines.push(json!({"type": "from-a-later-release"}));
    lines
}

/// Appends the pieces to a file one by one, and reads on after each. Returns all that was read.
fn read_in_pieces(agent: &str, file_name: &str, pieces: &[&[u8]]) -> (Vec<Event>, u64) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join(file_name);
    let mut file = std::fs::File::create(&path).unwrap();
    let format = agent::find_by_name(agent).unwrap().transcripts.as_ref().unwrap();
    let transcript =
        Transcript { name: "id".into(), path, modified_at: Timestamp::UNIX_EPOCH, size: 0 };
    let mut cursor = Cursor::default();
    let mut events = Vec::new();
    let mut skipped_count = 0;
    for piece in pieces {
        file.write_all(piece).unwrap();
        let mut has_more = true;
        while has_more {
            let excerpt = (format.read)(&transcript, &cursor).unwrap();
            assert_eq!(excerpt.is_start, cursor.offset == 0);
            events.extend(excerpt.events.into_iter().map(|timed| timed.event));
            skipped_count += excerpt.skipped_count;
            has_more = excerpt.has_more;
            cursor = serde_json::from_value(json!(excerpt.cursor)).unwrap();
        }
    }
    (events, skipped_count)
}

/// Adds the messages to an OpenCode database one by one, each with its one part, and reads on after
/// each. Returns all that was read.
fn read_opencode_messages(messages: &[(Value, Value)]) -> Vec<Event> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("opencode.db");
    let db = rusqlite::Connection::open(&path).unwrap();
    db.pragma_update(None, "synchronous", "OFF").unwrap();
    let schema = "
        CREATE TABLE session AS SELECT 'id' AS id, '/app' AS directory, NULL AS parent_id;
        CREATE TABLE message (id TEXT, session_id TEXT, time_created INTEGER, data TEXT);
        CREATE TABLE part (id TEXT, message_id TEXT, data TEXT);";
    db.execute_batch(schema).unwrap();
    let format = agent::find_by_name("opencode").unwrap().transcripts.as_ref().unwrap();
    let transcript =
        Transcript { name: "id".into(), path, modified_at: Timestamp::UNIX_EPOCH, size: 0 };
    let mut cursor = Cursor::default();
    let mut events = Vec::new();
    for (number, (message, part)) in (0_i64..).zip(messages) {
        let add_message = "INSERT INTO message VALUES (?1, 'id', ?1, ?2)";
        db.execute(add_message, (number, message.to_string())).unwrap();
        db.execute("INSERT INTO part VALUES (?1, ?1, ?2)", (number, part.to_string())).unwrap();
        let excerpt = (format.read)(&transcript, &cursor).unwrap();
        events.extend(excerpt.events.into_iter().map(|timed| timed.event));
        cursor = excerpt.cursor;
    }
    events
}

/// Generates JSON with the keys and the values that the readers look for, in any arrangement.
fn any_record() -> impl Strategy<Value = Value> {
    let word = || {
        let words = "type role message content text payload data usage tokens params update \
            sessionUpdate timestamp messages toolCalls modelUsage id input user assistant gemini \
            session_meta response_item event_msg token_count tool_use user.message cost-state \
            turn_completed agent_message_chunk time completed tool state error cache \
            <system-reminder> <user_query>";
        prop::sample::select(words.split_whitespace().collect::<Vec<_>>())
    };
    let leaf = prop_oneof![
        word().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 40, 6, move |inner| {
        let object =
            prop::collection::vec((word(), inner.clone()), 0..6).prop_map(Value::from_iter);
        prop_oneof![3 => object, 1 => prop::collection::vec(inner, 0..3).prop_map(Value::from)]
    })
}

#[test]
fn a_huge_line_is_passed_over() {
    let huge_line = format!("{{\"a\": \"{}\"}}\n", "x".repeat(limits::TRANSCRIPT_RECORD_BYTES.max));
    let rest: String =
        turn_lines("pi", 0, "a", "b").iter().map(|line| format!("{line}\n")).collect();
    let (events, skipped_count) =
        read_in_pieces("pi", "id.jsonl", &[(huge_line + &rest).as_bytes()]);
    assert_eq!((events.len(), skipped_count), (2, 1));
}

#[test]
fn half_of_an_emoji_does_not_cost_its_line() {
    let line = br#"{"type": "user", "message": {"content": "cut \ud83d"}}"#;
    let prompt = Event::Prompt { text: "cut \u{fffd}".into() };
    assert_eq!(read_in_pieces("claude", "id.jsonl", &[line]), (vec![prompt], 0));
}

#[test]
fn only_the_users_own_text_is_left_of_a_prompt() {
    for (prompt, written) in [
        (
            "<system-reminder>a</system-reminder>\nFix it\n<system-reminder>b</system-reminder>",
            "Fix it",
        ),
        ("<timestamp>now</timestamp><user_query>\nFix it\n</user_query>", "Fix it"),
        (
            "<command-message>m</command-message><command-name>/fix</command-name><command-args>it</command-args>",
            "/fix it",
        ),
        (&format!("<instructions>\n{}</instructions>\n\nFix it", brief::MEMORY_GUIDE), "Fix it"),
        ("<instructions>Mine</instructions>", "<instructions>Mine</instructions>"),
        (handover::CONTINUE_PROMPT, ""),
        ("# AGENTS.md instructions for /app\n\nRules", ""),
        (
            "Why is <system-reminder>a</system-reminder> here?",
            "Why is <system-reminder>a</system-reminder> here?",
        ),
        ("<task>Fix it</task>", "<task>Fix it</task>"),
    ] {
        assert_eq!(content::without_injected_text(prompt), written);
    }
}

proptest! {
    #![proptest_config(crate::model::proptest_config())]

    #[test]
    fn a_file_gives_each_event_once_wherever_its_writing_is_torn(
        (agent, file_name) in prop::sample::select(&FILES[..]),
        turns in prop::collection::vec(("[a-zé\"]{1,8}", "[a-z字\\\\]{1,8}"), 1..4),
        line_ending in "\r?\n",
        cuts in prop::collection::vec(any::<prop::sample::Index>(), 0..5),
    ) {
        let mut text = format!("\u{feff}{{}}{line_ending}{{damaged{line_ending}");
        let mut expected = Vec::new();
        for (number, (prompt, answer)) in turns.into_iter().enumerate() {
            for line in turn_lines(agent, number, &prompt, &answer) {
                text += &format!("{line}{line_ending}");
            }
            expected.extend([Event::Prompt { text: prompt }, Event::Text { text: answer }]);
        }
        let mut offsets: Vec<_> = cuts.iter().map(|cut| cut.index(text.len())).collect();
        offsets.extend([0, text.len()]);
        offsets.sort_unstable();
        let pieces: Vec<_> = offsets.windows(2).map(|pair| &text.as_bytes()[pair[0]..pair[1]]).collect();
        prop_assert_eq!(read_in_pieces(agent, file_name, &pieces), (expected, 1));
    }

    #[test]
    fn fuzz_no_record_keeps_a_later_turn_from_being_read(
        (agent, file_name) in prop::sample::select(&FILES[..]),
        records in prop::collection::vec(any_record(), 0..6),
    ) {
        let lines = [records, vec![json!({})], turn_lines(agent, 0, "a", "b")].concat();
        let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
        let (events, _) = read_in_pieces(agent, file_name, &[text.as_bytes()]);
        let last_turn = [Event::Prompt { text: "a".into() }, Event::Text { text: "b".into() }];
        prop_assert!(events.ends_with(&last_turn));
    }

    #[test]
    fn opencodes_rows_give_each_later_turn_once_whatever_came_before(
        mut messages in prop::collection::vec((any_record(), any_record()), 0..4),
        turns in prop::collection::vec(("[A-Zé\"]{1,8}", "[A-Z字\\\\]{1,8}"), 1..4),
    ) {
        let mut expected = Vec::new();
        for (prompt, answer) in turns {
            let complete_answer = json!({"role": "assistant", "time": {"completed": 1}});
            messages.push((json!({"role": "user"}), json!({"type": "text", "text": prompt})));
            messages.push((complete_answer, json!({"type": "text", "text": answer})));
            expected.extend([Event::Prompt { text: prompt }, Event::Text { text: answer }]);
        }
        prop_assert!(read_opencode_messages(&messages).ends_with(&expected));
    }
}
