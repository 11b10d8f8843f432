//! Every limit on input, in one table.

use std::fmt;

use crate::error::{Error, ErrorKind, Result};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

pub const NOTE_BYTES: Limit = Limit::bytes("a note", 64 * KIB, "split it into shorter notes");
pub const TAGS_PER_NOTE: Limit = Limit::count("a note", 32, "tags", "use fewer tags");
pub const TAG_CHARS: Limit = Limit::count("a tag", 64, "characters", "shorten the tag");
pub const QUERY_BYTES: Limit = Limit::bytes("a query", 8 * KIB, "search for a few key words");
pub const SEARCH_RESULTS: Limit = Limit::count("a search", 1000, "results", "ask for fewer");
pub const IMPORT_FILE_BYTES: Limit = Limit::bytes("a file of notes", 64 * MIB, "split the file");
pub const IMPORT_MARKDOWN_BYTES: Limit =
    Limit::bytes("a Markdown file of notes", 8 * MIB, "split the file");
pub const IMPORT_EXPANDED_BYTES: Limit = Limit::bytes(
    "what a file's notes come to, each with its headings,",
    128 * MIB,
    "split the file",
);
pub const SKILL_FILES: Limit = Limit::count("a skill", 5000, "files", SLIM_THE_SKILL);
pub const SKILL_BYTES: Limit = Limit::bytes("a skill", 50 * MIB, SLIM_THE_SKILL);
pub const FRONT_MATTER_BYTES: Limit =
    Limit::bytes("a skill's front matter", 64 * KIB, "move the detail into the body");
pub const PROMPT_BYTES: Limit = Limit::bytes("a prompt", MIB, "move the detail into a skill");
/// A longer text is split, and a tool's input or output is abridged.
pub const EVENT_BYTES: Limit = Limit::bytes("an event", 2 * MIB, "send it in pieces");
pub const APPROVAL_REQUEST_BYTES: Limit =
    Limit::bytes("a request for approval", MIB, "ask in smaller steps");
pub const SENT_FILE_BYTES: Limit = Limit::bytes(
    "a file for the user",
    25 * MIB,
    "reduce or convert it, and send the part that matters",
);
pub const OPENAPI_BYTES: Limit =
    Limit::bytes("an OpenAPI document", 32 * MIB, "leave out the paths that you do not need");
pub const OPERATIONS_PER_API: Limit =
    Limit::count("an API", 20_000, "operations", "leave out the paths that you do not need");
/// References and variables can multiply a document.
pub const OPENAPI_EXPANDED_BYTES: Limit = Limit::bytes(
    "an API, with its references filled in,",
    100 * MIB,
    "leave out the paths that you do not need",
);
pub const API_INPUT_BYTES: Limit = Limit::bytes("a call's inputs", MIB, "send less at once");
pub const CREDENTIAL_BYTES: Limit = Limit::bytes("a credential", 8 * KIB, "pipe in just the key");
pub const TUNNEL_MINUTES: Limit =
    Limit::count("a tunnel", 60, "minutes", "open another when it has expired");
pub const TUNNELS_PER_USER: Limit = Limit::count("a user", 20, "open tunnels", "close one first");
pub const FALLBACKS_PER_SESSION: Limit =
    Limit::count("a session", 16, "fallback agents", "name fewer");
pub const PATH_BYTES: Limit = Limit::bytes("a folder's path", 4 * KIB, "check the path");
pub const CONFIG_FILE_BYTES: Limit =
    Limit::bytes("a config file", 4 * MIB, "check that it is the right file");
pub const STAGES_PER_PIPELINE: Limit =
    Limit::count("a pipeline", 1000, "stages", "use a loop, or several pipelines");
/// Linux starts no program with an argument or a variable of 128 KiB.
pub const COMMAND_BYTES: Limit =
    Limit::bytes("a command, and each text put into it,", 120 * KIB, "pass it through a file");
pub const VERIFIER_RESPONSE_BYTES: Limit =
    Limit::bytes("the verifier's answer", 4 * MIB, "check its address");
pub const RELEASE_BYTES: Limit = Limit::bytes("a release", 256 * MIB, "check its address");
/// The largest skill, in hex, fits.
pub const REQUEST_BYTES: Limit =
    Limit::bytes("a request, an answer or a dump's line", 128 * MIB, "ask for less at once");
/// PostgreSQL indexes no longer key.
pub const WORKSPACE_ID_BYTES: Limit =
    Limit::bytes("a workspace's id", 2 * KIB, "name it with CYBORGY_WORKSPACE");
pub const FORMER_IDS_PER_WORKSPACE: Limit =
    Limit::count("a workspace", 16, "former ids", "name it with CYBORGY_WORKSPACE");
pub const LABEL_BYTES: Limit = Limit::bytes("a name", KIB, "shorten it");
pub const PASSWORD_BYTES: Limit = Limit::bytes("a password", KIB, "choose a shorter one");
pub const RUN_RECORD_BYTES: Limit = Limit::bytes("a run's record", 1024 * MIB, "remove it");

/// Claude Code keeps its servers in a file that also grows with its history.
pub const AGENT_CONFIG_BYTES: Limit =
    Limit::bytes("an agent's config file", 32 * MIB, "check that it is the right file");
pub const AGENT_OUTPUT_BYTES: Limit =
    Limit::bytes("an agent's answer", 64 * MIB, "have it write large output to a file");

const SLIM_THE_SKILL: &str = "remove build output and data from its folder";

#[derive(Debug, Clone, Copy)]
pub struct Limit {
    subject: &'static str,
    pub max: usize,
    /// What is counted, if not bytes.
    unit: Option<&'static str>,
    remedy: &'static str,
}

impl Limit {
    const fn bytes(subject: &'static str, max: usize, remedy: &'static str) -> Self {
        Self { subject, max, unit: None, remedy }
    }

    const fn count(
        subject: &'static str,
        max: usize,
        unit: &'static str,
        remedy: &'static str,
    ) -> Self {
        Self { subject, max, unit: Some(unit), remedy }
    }

    pub fn check(&self, amount: usize) -> Result<()> {
        if amount <= self.max {
            return Ok(());
        }
        Err(Error::new(ErrorKind::TooLarge, self.to_string()).hint(self.remedy))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (amount, unit) = match self.unit {
            Some(unit) => (self.max, unit),
            None if self.max >= MIB => (self.max / MIB, "MiB"),
            None => (self.max / KIB, "KiB"),
        };
        write!(f, "{} is limited to {amount} {unit}", self.subject)
    }
}
