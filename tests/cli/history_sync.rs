//! Tests that the history's index is right after kills, after syncs at once, and after damage.

use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use rig::World;
use rusqlite::Connection;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::history::{INDEX_DIR, found, index_has, total_input_tokens};

/// The time after which a sync commits what it has read.
const COMMIT_INTERVAL: Duration = Duration::from_secs(1);

/// The conversations that a test has written.
struct Conversations {
    count: usize,
    turn_count: usize,
}

impl Conversations {
    fn save(&self, world: &World) {
        for number in 0..self.count * self.turn_count {
            let words: Vec<_> =
                (0..150).map(|index| format!("word{}", number * index % 5000)).collect();
            let id = format!("c{}", number / self.turn_count);
            let prompt = format!("Prompt {number}");
            world.save_claude_turn(&id, "2026-03-01", &prompt, &words.join(" "));
        }
    }

    /// Asserts that a search finds every conversation, and that these have each message once. Also
    /// asserts that the index has as many postings as one that is built without a pause.
    fn assert_indexed(&self, world: &World) {
        assert_eq!(total_input_tokens(world) as usize, self.count * self.turn_count * 100);
        let ids = found(world, "search prompt --limit 1000");
        assert_eq!(ids.len(), self.count);
        for id in ids.iter().step_by(5) {
            let conversation = world.run_json(&format!("cyborgy history show {id}"));
            assert_eq!(conversation["messages"].as_array().unwrap().len(), 2 * self.turn_count);
        }

        let first_posting_count = posting_count(world);
        std::fs::remove_dir_all(world.path(INDEX_DIR)).unwrap();
        world.run_ok("cyborgy history sync");
        assert_eq!(first_posting_count, posting_count(world));
    }
}

fn start_sync(world: &World) -> Child {
    world.command_line("cyborgy history sync").stderr(Stdio::null()).spawn().unwrap()
}

fn open_index(world: &World) -> Connection {
    Connection::open(world.path(INDEX_DIR).join("index.db")).unwrap()
}

/// Returns the number that `sql` selects from the index.
fn count(world: &World, sql: &str) -> i64 {
    open_index(world).query_one(sql, [], |row| row.get(0)).unwrap()
}

fn posting_count(world: &World) -> i64 {
    count(world, "SELECT coalesce(sum(posting_count), 0) FROM segments")
}

#[test]
fn a_kill_during_a_sync_loses_and_doubles_nothing() {
    let world = World::with_local_store();
    let conversations = Conversations { count: 150, turn_count: 30 };
    conversations.save(&world);
    let mut kill_count = 0;
    for delay_ms in (0..).map(|step| 2.0 * 1.5_f64.powi(step)) {
        let mut sync = start_sync(&world);
        sleep(Duration::from_secs_f64(delay_ms / 1000.0));
        sync.kill().unwrap();
        if sync.wait().unwrap().success() {
            break;
        }
        kill_count += 1;
    }
    assert!(kill_count > 2);
    conversations.assert_indexed(&world);
}

#[test]
fn a_sync_that_is_killed_in_the_middle_of_a_transcript_is_carried_on_from_there() {
    let world = World::with_local_store();
    world.run_ok("cyborgy history sync");
    let conversations = Conversations { count: 1, turn_count: 15_000 };
    conversations.save(&world);
    let index = open_index(&world);
    let is_partly_saved = || {
        let sql = "SELECT count(*) FROM conversations WHERE passage_count > 0 AND version IS NULL";
        index.query_one(sql, [], |row| row.get::<_, bool>(0)).unwrap()
    };

    // A sync commits at intervals, so each pause makes it commit what it reads next.
    let mut sync = start_sync(&world);
    while !is_partly_saved() {
        assert!(sync.try_wait().unwrap().is_none(), "the sync has ended too soon");
        kill_process(Pid::from_child(&sync), Signal::STOP).unwrap();
        sleep(COMMIT_INTERVAL);
        kill_process(Pid::from_child(&sync), Signal::CONT).unwrap();
        sleep(Duration::from_millis(40));
    }
    sync.kill().unwrap();
    sync.wait().unwrap();
    assert!(is_partly_saved());
    conversations.assert_indexed(&world);
}

#[test]
fn ten_syncs_at_once_agree() {
    let world = World::with_local_store();
    let conversations = Conversations { count: 20, turn_count: 30 };
    conversations.save(&world);
    let reports: Vec<Value> = std::thread::scope(|scope| {
        let syncs = [(); 10].map(|()| scope.spawn(|| world.run_json("cyborgy history sync")));
        syncs.map(|sync| sync.join().unwrap()).into()
    });
    assert!(reports.iter().all(|report| report["conversations"] == 20), "{reports:?}");
    assert_eq!(reports.iter().map(|report| report["read"].as_u64().unwrap()).sum::<u64>(), 20);
    conversations.assert_indexed(&world);
}

#[test]
fn a_search_finds_the_same_if_the_stored_summary_is_damaged_or_missing() {
    let world = World::with_local_store();
    world.save_claude_turn("one", "2026-03-01", "A zebra", "Done.");
    world.save_claude_turn("two", "2026-03-02", "Another zebra", "Done.");
    assert_eq!(found(&world, "search zebra"), ["two", "one"]);
    for damage in ["UPDATE summary SET data = x'ff'", "DELETE FROM summary"] {
        assert_eq!(open_index(&world).execute(damage, []).unwrap(), 1);
        assert_eq!(found(&world, "search zebra"), ["two", "one"]);
    }
}

#[test]
fn an_earlier_copy_of_a_transcript_takes_nothing_out_of_the_index() {
    let world = World::with_local_store();
    let original = world.save_claude_turn("one", "2026-03-01", "A zebra", "Done.");
    let earlier_text = std::fs::read(&original).unwrap();
    world.save_claude_turn("one", "2026-03-02", "A walrus", "Done.");
    world.write("home/.claude/projects/backup/one.jsonl", earlier_text);
    assert_eq!(found(&world, "search walrus"), ["one"]);

    std::fs::remove_file(original).unwrap();
    assert_eq!(found(&world, "search walrus"), ["one"]);
}

#[test]
fn an_edit_that_keeps_the_length_of_a_transcript_replaces_its_text_even_if_it_then_grows() {
    for grows in [false, true] {
        let world = World::with_local_store();
        let file = world.save_claude_turn("one", "2026-03-01", "zebra", &"words ".repeat(200));
        assert_eq!(found(&world, "search zebra"), ["one"]);
        assert!(index_has(&world, "zebra"));

        let edited_text = std::fs::read_to_string(&file).unwrap().replace("zebra", "llama");
        std::fs::write(file, edited_text).unwrap();
        if grows {
            world.save_claude_turn("one", "2026-03-02", "walrus", "otter");
        }
        assert_eq!(found(&world, "search llama"), ["one"]);
        assert!(found(&world, "search zebra").is_empty());
        assert!(!index_has(&world, "zebra"));
        // The answer is two passages.
        assert_eq!(posting_count(&world), if grows { 5 } else { 3 });
    }
}

#[test]
fn a_transcript_that_is_moved_can_still_be_resumed_and_can_then_be_shortened() {
    let world = World::with_local_store();
    let file = world.save_claude_turn("one", "2026-03-01", "zebra", "Done.");
    let shorter_text = std::fs::read(&file).unwrap();
    world.save_claude_turn("one", "2026-03-02", "walrus", "Done.");
    assert_eq!(found(&world, "search walrus"), ["one"]);

    let new_place = world.write("home/.claude/projects/moved/one.jsonl", "");
    std::fs::rename(file, &new_place).unwrap();
    assert!(world.json_column("cyborgy history list", "resume")[0].ends_with("--resume one"));
    std::fs::write(new_place, shorter_text).unwrap();
    assert!(found(&world, "search walrus").is_empty());
    assert_eq!(found(&world, "search zebra"), ["one"]);
}

#[test]
fn a_sync_is_not_repeated_unless_a_transcript_could_not_be_read() {
    let world = World::with_local_store();
    let is_settled = || count(&world, "SELECT listing IS NOT NULL FROM progress") == 1;
    world.save_claude_turn("one", "2026-03-01", "zebra", "Done.");
    world.write("home/.gemini/tmp/app/chats/session-damaged.json", "{");
    world.run_ok("cyborgy history sync");
    assert!(is_settled());

    // This session can be listed, but its messages cannot be read yet.
    let database = world.write("home/.local/share/opencode/opencode.db", "");
    let opencode = Connection::open(database).unwrap();
    let session = "CREATE TABLE session AS
        SELECT 's' AS id, '/app' AS directory, NULL AS parent_id, 1 AS time_updated";
    opencode.execute_batch(session).unwrap();
    assert_eq!(world.run_json("cyborgy history sync")["problems"].as_array().unwrap().len(), 2);
    assert!(!is_settled());

    let messages = "
        CREATE TABLE message (id TEXT, session_id TEXT, time_created INTEGER, data TEXT);
        CREATE TABLE part (id TEXT, message_id TEXT, data TEXT);";
    opencode.execute_batch(messages).unwrap();
    assert_eq!(world.run_json("cyborgy history sync")["problems"].as_array().unwrap().len(), 1);
    assert!(is_settled());
}

#[test]
fn a_transcript_that_is_restored_as_it_was_is_not_indexed_again() {
    let world = World::with_local_store();
    let passage_count = || count(&world, "SELECT max(end_passage) FROM blocks");
    let file = world.save_claude_turn("one", "2026-03-01", "zebra", "walrus");
    world.run_ok("cyborgy history sync");
    assert_eq!(passage_count(), 2);

    let copy = world.write("copy", std::fs::read(&file).unwrap());
    std::fs::rename(copy, file).unwrap();
    assert_eq!(world.run_json("cyborgy history sync")["read"], 1);
    assert_eq!(passage_count(), 2);
}

#[test]
fn erasing_conversations_removes_their_postings_and_no_others() {
    let mut world = World::with_local_store();
    world.save_claude_turn("one", "2026-03-01", "zebra", "walrus");
    world.save_claude_turn("two", "2026-03-02", "zebra otter", "llama");
    world.enter_dir("home/private");
    world.save_claude_turn("three", "2026-03-03", "zebra", "badger");
    world.run_ok("cyborgy history sync");
    assert_eq!(posting_count(&world), 7);

    world.run_ok("cyborgy history forget two");
    assert_eq!(posting_count(&world), 4);
    world.write("home/.cyborgy/config.toml", "[history]\nexclude = ['~/private']");
    assert_eq!(found(&world, "search --all zebra"), ["one"]);
    assert_eq!(posting_count(&world), 2);
    world.run_ok("cyborgy history forget --all");
    assert_eq!(posting_count(&world), 0);
    assert_eq!(count(&world, "SELECT count(*) FROM postings"), 0);
}

#[test]
fn a_hit_has_the_latest_of_its_equal_passages_across_segments() {
    let world = World::with_local_store();
    for day in 1..=5 {
        let date = format!("2026-03-0{day}");
        world.save_claude_turn("one", &date, &format!("zebra {day}"), "Done.");
        // The first segment gets too large to be merged with the last turn's.
        if day == 4 {
            world.save_claude_turn(
                "two",
                &date,
                "one two three four five six seven eight nine ten",
                "Done.",
            );
            world.run_ok("cyborgy history sync");
        }
    }
    let hits = world.run_json("cyborgy history search zebra");
    let passages = hits[0]["passages"].as_array().unwrap();
    let texts: Vec<_> = passages.iter().map(|passage| &passage["text"]).collect();
    assert_eq!(texts, ["zebra 3", "zebra 4", "zebra 5"]);
    assert_eq!(count(&world, "SELECT count(*) FROM segments"), 2);
}
