//! Writes transcripts as Claude Code saves them, for the tests of the history.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::World;

impl World {
    /// Adds a turn to the conversation `id`, which is held in the current folder. The turn is on
    /// the day `date`, and uses 100 input, 10 output and 1,000 cached tokens. Returns the file.
    pub fn save_claude_turn(&self, id: &str, date: &str, prompt: &str, answer: &str) -> PathBuf {
        let usage =
            json!({"input_tokens": 100, "output_tokens": 10, "cache_read_input_tokens": 1000});
        let message = json!({
            "id": format!("{date} {prompt}"),
            "model": "opus",
            "content": [{"type": "text", "text": answer}],
            "usage": usage,
        });
        let line = |kind: &str, message: Value| {
            let timestamp = format!("{date}T12:00:00Z");
            json!({"type": kind, "cwd": self.cwd, "timestamp": timestamp, "message": message})
        };
        let lines = [line("user", json!({"content": prompt})), line("assistant", message)];
        self.append_json_lines(&format!("home/.claude/projects/p/{id}.jsonl"), &lines)
    }

    /// Appends JSON Lines to a file, creating it and its folder, and returns its absolute path.
    pub fn append_json_lines(&self, relative: &str, lines: &[Value]) -> PathBuf {
        let path = self.path(relative);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
        let mut file = OpenOptions::new().append(true).create(true).open(&path).unwrap();
        file.write_all(text.as_bytes()).unwrap();
        path
    }
}
