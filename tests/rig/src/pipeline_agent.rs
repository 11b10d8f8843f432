//! Provides a stand-in for Claude Code that runs a test's shell code in each turn of a pipeline.

use std::process::{Child, Stdio};

use serde_json::Value;

use crate::{World, eventually};

/// Shell code that reports a usage limit in the way that Claude Code does, and then exits. The
/// limit resets at the Unix time in `$resets_at`, or else in the year 2030.
pub const USAGE_LIMIT_SCRIPT: &str = concat!(
    r#"echo '{"type":"rate_limit_event","#,
    r#""rate_limit_info":{"status":"rejected","resetsAt":'"${resets_at:-1900000000}"'}}'"#,
    "\n",
    r#"echo '{"type":"assistant","error":"rate_limit"}'; "#,
    r#"echo '{"type":"result","is_error":true,"result":"Limit reached"}'; exit"#,
);

/// The stand-in. It records its arguments in `~/launches`. For each prompt, it records the prompt
/// in `~/prompts`, runs `~/turn`, and reports a successful turn.
const STAND_IN_SCRIPT: &str = r#"say() { printf '{"type":"assistant","message":{"content":[{"type":"text","text":"%s"}]}}\n' "$1"; }
        verdict() { printf 'status: %s\n%s\n' "$2" "${3:-}" >".cybervisor/contracts/artifacts/$1.yaml"; }
        echo "$*" >>"$HOME/launches"
        while read -r prompt; do
            case $prompt in *'"type":"control_request"'*) continue;; esac
            printf '%s\n' "$prompt" >>"$HOME/prompts"; n=$(wc -l <"$HOME/prompts")
            . "$HOME/turn" </dev/null
            echo '{"type":"result","subtype":"success","is_error":false,"usage":{"input_tokens":10,"output_tokens":2},"total_cost_usd":0.25}'
        done"#;

/// Shell code that sets `$stage` to the default stage that the conversation is for, and reports
/// that the stage has gone well.
const PASS_DEFAULT_STAGE_SCRIPT: &str = r#"
for name in Spec 'Review Spec' Implement 'Review Code' Verify; do
    case $prompt in *"artifacts/$name.yaml"*) stage=$name;; esac
done
case $stage in
Spec) verdict Spec specified 'Specification: THE_SPECIFICATION';;
Implement) verdict Implement implemented 'Summary: 82 passed';;
Verify) verdict Verify verified 'Evidence: THE_EVIDENCE';;
*) verdict "$stage" approved;;
esac"#;

/// Returns a turn script that claims success in each of the default stages, and then runs the
/// matching branch of `cases`. Those are the branches of a `case` on the stage's name.
pub fn default_stages_script(cases: &str) -> String {
    format!("{PASS_DEFAULT_STAGE_SCRIPT}\ncase $stage in\n{cases}\nesac")
}

impl World {
    /// Installs a `claude` that runs the shell code `turn_script` for each prompt.
    ///
    /// The script can use:
    /// - `$n`, the number of the turn, counted from 1 across all launches;
    /// - `$prompt`, the line of JSON that holds the prompt;
    /// - `say TEXT`, which sends a reply;
    /// - `verdict STAGE STATUS [YAML]`, which writes the contract artifact of a stage.
    pub fn install_pipeline_agent(&self, turn_script: &str) {
        self.write("home/turn", turn_script);
        self.write("home/prompts", "");
        self.install_script("claude", STAND_IN_SCRIPT);
    }

    /// Does the same as [`Self::install_pipeline_agent`], and enables the sandbox. The stand-in's
    /// records are then kept in Claude Code's own folder, which it may write to.
    pub fn install_sandboxed_agent(&mut self, turn_script: &str) {
        self.enable_sandbox();
        for name in ["launches", "prompts"] {
            let record = self.write(&format!("home/.claude/{name}"), "");
            self.symlink(&format!("home/{name}"), record);
        }
        self.install_pipeline_agent(turn_script);
    }

    /// Returns the prompts that the pipeline's agent has received, one for each turn.
    pub fn prompts(&self) -> Vec<String> {
        let parse_prompt = |line| {
            let message: Value = serde_json::from_str(line).unwrap();
            message["message"]["content"].as_str().unwrap().to_owned()
        };
        self.read("home/prompts").lines().map(parse_prompt).collect()
    }

    /// Spawns a command line, and waits until something has run `touch ~/busy`. Removes that file,
    /// so that a later call waits again.
    pub fn spawn_until_busy(&self, line: &str) -> Child {
        let mut command = self.command_line(line);
        let child = command.stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let busy_marker = self.path("home/busy");
        assert!(eventually(|| std::fs::remove_file(&busy_marker).is_ok()));
        child
    }

    /// Runs a command line with `--json` that must exit with `exit_code`, and parses its stdout.
    #[track_caller]
    pub fn run_report(&self, line: &str, exit_code: i32) -> Value {
        let output = self.run(&format!("{line} --json")).assert_failure(exit_code, "");
        serde_json::from_str(&output.stdout).unwrap()
    }
}
