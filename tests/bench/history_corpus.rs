//! Generates transcripts of Claude Code and Codex, of many sizes and with a large vocabulary.

use fastrand::Rng;
use rig::World;
use serde_json::{Value, json};

const SEED: u64 = 2207;
const PROJECT_COUNT: u64 = 20;
const VOCABULARY_WORDS: f64 = 200_000.0;
const COMMON_WORDS: [&str; 12] =
    ["the", "to", "and", "a", "is", "of", "in", "that", "it", "for", "test", "file"];
const SYLLABLES: [&str; 20] = [
    "ba", "con", "de", "ex", "fi", "gra", "hu", "in", "jo", "ker", "lo", "mi", "nor", "op", "pre",
    "ra", "sto", "tion", "un", "ver",
];

/// Returns the word that has this rank. The lower its rank is, the more often a word occurs.
pub fn word(rank: usize) -> String {
    if let Some(word) = COMMON_WORDS.get(rank) {
        return (*word).to_owned();
    }
    let digits = std::iter::successors(Some(rank), |rest| Some(rest / SYLLABLES.len()));
    digits.take_while(|rest| *rest > 0).map(|rest| SYLLABLES[rest % SYLLABLES.len()]).collect()
}

/// Writes about `total_bytes` of transcripts. Returns the share of that which is prompts, answers
/// and commands.
pub fn generate(world: &World, total_bytes: u64) -> f64 {
    let mut generator = Generator { rng: Rng::with_seed(SEED), kept_bytes: 0, seconds: 0 };
    let mut written_bytes = 0;
    while written_bytes < total_bytes {
        let id = generator.uuid();
        let folder = world.path(format!("project{}", generator.rng.u64(..PROJECT_COUNT)));
        std::fs::create_dir_all(&folder).unwrap();
        let folder = folder.to_str().unwrap();
        let (path, lines) = if generator.rng.u8(..4) == 0 {
            let path =
                format!("home/.codex/sessions/2026/06/01/rollout-2026-06-01T00-00-00-{id}.jsonl");
            (path, generator.codex_lines(&id, folder))
        } else {
            let project = folder.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
            (
                format!("home/.claude/projects/{project}/{id}.jsonl"),
                generator.claude_lines(&id, folder),
            )
        };
        written_bytes += world.append_json_lines(&path, &lines).metadata().unwrap().len();
    }
    generator.kept_bytes as f64 / written_bytes as f64
}

struct Generator {
    rng: Rng,
    kept_bytes: usize,
    seconds: i64,
}

/// One call to the model, with the prompt before it if a turn begins there.
struct Step {
    prompt: Option<String>,
    answer: String,
    command: String,
    output: String,
}

impl Generator {
    /// Returns a number up to `max`, which is as likely to have one number of digits as another.
    fn log_uniform(&mut self, min: f64, max: f64) -> usize {
        (min * (max / min).powf(self.rng.f64())) as usize
    }

    fn any_word(&mut self) -> String {
        word(self.log_uniform(1.0, VOCABULARY_WORDS) - 1)
    }

    /// Returns prose that has identifiers, paths, hashes and other scripts in it.
    fn text(&mut self, min_words: f64, max_words: f64) -> String {
        let mut text = String::new();
        for _ in 0..self.log_uniform(min_words, max_words) {
            let word = self.any_word();
            text += &match self.rng.u16(..1000) {
                0..30 => format!("`{word}_{}()` ", self.any_word()),
                30..45 => format!("src/{word}/{}.rs:{} ", self.any_word(), self.rng.u16(..900)),
                45..48 => format!("{:x} ", self.rng.u32(..)),
                48..50 => format!("{word}の設定 "),
                50..130 => format!("{word}.\n"),
                _ => word + " ",
            };
        }
        text
    }

    fn uuid(&mut self) -> String {
        let hex = format!("{:032x}", self.rng.u128(..));
        [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
    }

    fn timestamp(&mut self) -> String {
        self.seconds += 20;
        jiff::Timestamp::from_second(1_767_225_600 + self.seconds).unwrap().to_string()
    }

    fn steps(&mut self) -> Vec<Step> {
        let step_count = self.log_uniform(2.0, 600.0);
        let new_step = |index| {
            let step = Step {
                prompt: (index == 0 || self.rng.u8(..6) == 0).then(|| self.text(5.0, 400.0)),
                answer: self.text(5.0, 300.0),
                command: format!("cargo test {}", self.text(1.0, 12.0)),
                output: self.text(10.0, 1000.0),
            };
            self.kept_bytes += step.prompt.as_ref().map_or(0, String::len);
            self.kept_bytes += step.answer.len() + step.command.len();
            step
        };
        (0..step_count).map(new_step).collect()
    }

    fn claude_lines(&mut self, id: &str, folder: &str) -> Vec<Value> {
        let mut lines = Vec::new();
        let mut parent = Value::Null;
        for Step { prompt, answer, command, output } in self.steps() {
            let call_id = format!("toolu_{:x}", self.rng.u64(..));
            let usage = json!({
                "input_tokens": self.rng.u32(..100),
                "cache_creation_input_tokens": self.rng.u32(..5000),
                "cache_read_input_tokens": self.rng.u32(..150_000),
                "output_tokens": self.rng.u32(..2000),
            });
            let assistant = |part: Value| {
                let id = format!("msg_{call_id}");
                json!({"id": id, "role": "assistant", "model": "claude-opus-4-5", "content": [part], "usage": usage})
            };
            let call = json!({"type": "tool_use", "id": call_id, "name": "Bash", "input": {"command": command}});
            let result = json!({"tool_use_id": call_id, "type": "tool_result", "content": output});
            let mut messages =
                Vec::from_iter(prompt.map(|text| json!({"role": "user", "content": text})));
            messages.extend([assistant(json!({"type": "text", "text": answer})), assistant(call)]);
            messages.push(json!({"role": "user", "content": [result]}));
            for message in messages {
                let uuid = Value::from(self.uuid());
                lines.push(json!({
                    "parentUuid": std::mem::replace(&mut parent, uuid.clone()),
                    "isSidechain": false,
                    "userType": "external",
                    "cwd": folder,
                    "sessionId": id,
                    "version": "2.1.0",
                    "gitBranch": "main",
                    "type": message["role"],
                    "message": message,
                    "uuid": uuid,
                    "timestamp": self.timestamp(),
                }));
            }
            lines.last_mut().unwrap()["toolUseResult"] = json!({"stdout": output, "stderr": ""});
        }
        lines
    }

    fn codex_lines(&mut self, id: &str, folder: &str) -> Vec<Value> {
        let mut records = vec![
            ("session_meta", json!({"id": id, "cwd": folder, "source": "cli"})),
            ("turn_context", json!({"cwd": folder, "model": "gpt-5.5"})),
        ];
        let mut total_tokens = 0;
        for Step { prompt, answer, command, output } in self.steps() {
            let message = |role: &str, kind: &str, text: &str| {
                let content = json!([{"type": kind, "text": text}]);
                ("response_item", json!({"type": "message", "role": role, "content": content}))
            };
            let call_id = self.uuid();
            let arguments = json!({"cmd": command}).to_string();
            let last =
                json!({"input_tokens": 9000, "cached_input_tokens": 8000, "output_tokens": 300});
            total_tokens += 9300;
            let info = json!({"total_token_usage": {"total_tokens": total_tokens}, "last_token_usage": last});
            let call = json!({"type": "function_call", "name": "exec_command", "arguments": arguments, "call_id": call_id});
            records.extend(prompt.map(|text| message("user", "input_text", &text)));
            records.extend([
                ("event_msg", json!({"type": "agent_message", "message": answer})),
                message("assistant", "output_text", &answer),
                ("response_item", call),
                (
                    "response_item",
                    json!({"type": "function_call_output", "call_id": call_id, "output": output}),
                ),
                ("event_msg", json!({"type": "token_count", "info": info})),
            ]);
        }
        let to_line = |(kind, payload)| json!({"timestamp": self.timestamp(), "type": kind, "payload": payload});
        records.into_iter().map(to_line).collect()
    }
}
