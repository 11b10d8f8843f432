//! Asserts the invariants that must hold once the faults have stopped.

use std::collections::{BTreeMap, BTreeSet};

use rig::World;
use serde_json::{Value, json};

/// The number of text pieces that `tests/rig/scripted-claude` streams in a `SOAK` turn.
const PIECES_PER_TURN: usize = 20;
/// The number of tokens that it uses in a `SPEND` turn.
const TOKENS_PER_SPEND_TURN: u64 = 300;

/// Asserts that every acknowledged note is stored, and that a search finds it.
pub fn assert_notes_kept(user: &World, acknowledged: &[String]) {
    let stored: BTreeSet<_> = user.json_column("cyborgy memory list", "text").into_iter().collect();
    let mut mcp = user.connect_mcp();
    for text in acknowledged {
        assert!(stored.contains(text), "the note `{text}` is lost");
        let query = json!({"query": text.trim_start_matches("note "), "limit": 1});
        let search_result = mcp.call("recall", query);
        assert_eq!(search_result["memories"][0]["text"], text.as_str());
    }
}

/// Asserts that a session's events are numbered consecutively, that each acknowledged prompt is
/// there once and in order, and that each turn is consistent.
pub fn assert_session_consistent(events: &[Value], acknowledged: &[String]) {
    let numbers = events.iter().map(|event| event["number"].as_u64().unwrap());
    assert!(numbers.eq(1..=events.len() as u64), "the events have a gap, or one twice");

    // A client that was killed may have stored a prompt without seeing it acknowledged.
    let prompts = event_values(events, "prompt", "/text");
    let is_acknowledged = |prompt: &str| acknowledged.iter().any(|sent| sent == prompt);
    let kept_prompts = prompts.iter().filter(|prompt| is_acknowledged(prompt));
    assert!(
        kept_prompts.eq(acknowledged),
        "a prompt is lost, doubled or out of order: {prompts:?}"
    );

    for (index, prompt) in prompts.into_iter().enumerate() {
        assert_turn_consistent(events, index + 1, prompt);
    }
}

/// Asserts that a turn started once, ended once, and holds only the reply to its own prompt.
fn assert_turn_consistent(session_events: &[Value], turn: usize, prompt: &str) {
    let events: Vec<_> =
        session_events.iter().filter(|event| event["turn"] == turn).cloned().collect();
    let outcomes = event_values(&events, "turn_ended", "/outcome/status");
    let start_count = event_values(&events, "turn_started", "/agent").len();
    let has_end_as_last_event = events.last().unwrap()["type"] == "turn_ended";
    assert!(
        start_count == 1 && outcomes.len() == 1 && has_end_as_last_event,
        "turn {turn} is not one run: {events:?}"
    );

    let Some(tag) = parse_prompt_tag(prompt) else {
        return;
    };
    let full_text: String = (1..=PIECES_PER_TURN).map(|piece| format!("{tag}:{piece},")).collect();
    let text = event_values(&events, "text", "/text").concat();
    // A turn that was interrupted may have recorded only the beginning of its text.
    let is_expected_text =
        if outcomes[0] == "completed" { text == full_text } else { full_text.starts_with(&text) };
    assert!(is_expected_text, "turn {turn} has the wrong words: {events:?}");
}

/// Asserts that no turn ran twice, according to the logs that the agents themselves wrote.
///
/// It also asserts that no turn failed, and that the run was a meaningful test: some turns
/// completed and some were interrupted.
pub fn assert_no_duplicate_turns(hosts: &[World], events: &[Value]) {
    let agent_logs: Vec<_> = hosts.iter().map(|host| host.read("home/ran")).collect();
    let mut seen_tags = BTreeSet::new();
    let mut warm_turn_count = 0;
    let mut last_process_of_session = BTreeMap::new();
    for line in agent_logs.iter().flat_map(|log| log.lines()) {
        let (tag, process_id) = line.split_once(' ').unwrap();
        assert!(seen_tags.insert(tag), "the turn {tag} ran twice");
        let (session, _number) = tag.split_once('-').unwrap();
        let last_process = last_process_of_session.insert(session, process_id);
        warm_turn_count += usize::from(last_process == Some(process_id));
    }
    assert!(warm_turn_count > 0, "no turn ran on a warm agent");

    let mut outcome_counts = BTreeMap::<_, usize>::new();
    for outcome in event_values(events, "turn_ended", "/outcome/status") {
        *outcome_counts.entry(outcome).or_default() += 1;
    }
    println!(
        "Turns: {outcome_counts:?}. {warm_turn_count} ran on a warm agent, and none ran twice"
    );
    assert!(
        outcome_counts.keys().eq(&["completed", "interrupted"]),
        "a turn failed, or none met a fault"
    );

    let all_text = event_values(events, "text", "/text").concat();
    let last_piece = format!(":{PIECES_PER_TURN},");
    assert!(all_text.contains(&last_piece), "no turn got far");
}

/// Asserts that each acknowledged prompt has started one session, that each of those has counted its
/// tokens once, and that its budget or a fault has ended it.
pub fn assert_budgets_held(
    user: &World,
    sessions: &BTreeMap<String, Vec<Value>>,
    acknowledged: &[String],
) {
    let mut prompts = BTreeSet::new();
    let mut stopped_count = 0;
    for (id, events) in sessions {
        assert_session_consistent(events, &[]);
        let prompt = event_values(events, "prompt", "/text")[0];
        assert!(prompts.insert(prompt), "`{prompt}` has started two sessions");

        let usage = events.iter().filter(|event| event["type"] == "tokens");
        let token_count: u64 = usage.filter_map(|event| event["input"].as_u64()).sum();
        assert_eq!(user.session(id)["tokens"], token_count, "{events:?}");
        match event_values(events, "turn_ended", "/outcome/status")[..] {
            ["over_budget"] if token_count == TOKENS_PER_SPEND_TURN => stopped_count += 1,
            ["interrupted"] if token_count <= TOKENS_PER_SPEND_TURN => {}
            _ => unreachable!("the budget has not held: {events:?}"),
        }
    }
    for prompt in acknowledged {
        assert!(prompts.contains(prompt.as_str()), "the session for `{prompt}` is lost");
    }
    assert!(stopped_count > 0, "no session reached its budget");
    println!("Budgets: {stopped_count} of {} sessions reached theirs, and stopped", sessions.len());
}

/// Returns the tag in a prompt of the form `Do #TAG SOAK`. Each turn has a tag of its own.
fn parse_prompt_tag(prompt: &str) -> Option<&str> {
    prompt.strip_prefix("Do #")?.strip_suffix(" SOAK")
}

/// Returns the string at a JSON pointer in each event of this type.
fn event_values<'a>(events: &'a [Value], event_type: &str, pointer: &str) -> Vec<&'a str> {
    events
        .iter()
        .filter(|event| event["type"] == event_type)
        .map(|event| event.pointer(pointer).unwrap().as_str().unwrap())
        .collect()
}
