//! What has to hold afterwards.

use std::collections::{BTreeMap, BTreeSet};

use rig::World;
use serde_json::Value;

/// How many pieces the scripted agent says in a turn.
const PIECES: usize = 20;

/// Each acknowledged note is there, and in the index.
pub fn assert_notes_kept(user: &World, acknowledged: &[String]) {
    let stored = BTreeSet::from_iter(user.column("cyborgy memory list", "text"));
    let mut mcp = user.mcp();
    for text in acknowledged {
        assert!(stored.contains(text), "the note `{text}` is lost");
        let query = serde_json::json!({"query": text.trim_start_matches("note "), "limit": 1});
        assert_eq!(mcp.call("recall", query)["memories"][0]["text"], **text);
    }
}

/// Its events count up, its prompts are in order, and each turn has one beginning, one end and its own words.
pub fn assert_session_consistent(events: &[Value], acknowledged: &[String]) {
    let numbers = events.iter().map(|event| event["number"].as_u64().unwrap());
    assert!(numbers.eq(1..=events.len() as u64), "the events have a gap, or one twice");
    let prompts = of_type(events, "prompt", "/text");
    let kept = prompts.iter().filter(|prompt| acknowledged.iter().any(|sent| sent == **prompt));
    assert!(kept.eq(acknowledged), "a prompt is lost, doubled or out of order: {prompts:?}");

    for (turn, prompt) in (1..).zip(prompts) {
        let own = Vec::from_iter(events.iter().filter(|event| event["turn"] == turn).cloned());
        let ends = of_type(&own, "turn_ended", "/outcome/status");
        let starts = of_type(&own, "turn_started", "/agent").len();
        let is_last = own.last().unwrap()["type"] == "turn_ended";
        assert!(starts == 1 && ends.len() == 1 && is_last, "turn {turn} is not one run: {own:?}");
        let Some(tag) = tag(prompt) else { continue };
        let all: String = (1..=PIECES).map(|piece| format!("{tag}:{piece},")).collect();
        let said = of_type(&own, "text", "/text").concat();
        let is_right = if ends[0] == "completed" { all == said } else { all.starts_with(&said) };
        assert!(is_right, "turn {turn} has the wrong words: {own:?}");
    }
}

/// By the agents' own records, no turn ran twice.
pub fn assert_no_duplicate_turns(hosts: &[World], events: &[Value]) {
    let records = Vec::from_iter(hosts.iter().map(|host| host.read("home/ran")));
    let mut ran = BTreeSet::new();
    for tag in records.iter().flat_map(|record| record.lines()) {
        assert!(ran.insert(tag), "the turn {tag} ran twice");
    }
    let mut ends = BTreeMap::<_, usize>::new();
    for end in of_type(events, "turn_ended", "/outcome/status") {
        *ends.entry(end).or_default() += 1;
    }
    println!("Turns: {ends:?}, and none ran twice");
    assert!(ends.keys().eq(&["completed", "interrupted"]), "a turn failed, or none met a fault");
    let last_piece = format!(":{PIECES},");
    assert!(of_type(events, "text", "/text").concat().contains(&last_piece), "no turn got far");
}

fn tag(prompt: &str) -> Option<&str> {
    prompt.strip_prefix("Do #")?.strip_suffix(" SOAK")
}

fn of_type<'a>(events: &'a [Value], kind: &str, pointer: &str) -> Vec<&'a str> {
    let events = events.iter().filter(|event| event["type"] == kind);
    events.map(|event| event.pointer(pointer).unwrap().as_str().unwrap()).collect()
}
