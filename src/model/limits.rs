//! Defines every limit on the size of input, together with the error for exceeding it.

use std::fmt;

use crate::error::{Error, ErrorKind, Result};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The maximum size of a note's text.
pub const NOTE_BYTES: Limit = Limit::bytes("a note", 64 * KIB, "split it into shorter notes");
/// The maximum number of tags on one note.
pub const TAGS_PER_NOTE: Limit = Limit::count("a note", 32, "tags", "use fewer tags");
/// The maximum length of one tag.
pub const TAG_CHARS: Limit = Limit::count("a tag", 64, "characters", "shorten the tag");
/// The maximum size of a search query.
pub const QUERY_BYTES: Limit = Limit::bytes("a query", 8 * KIB, "search for a few key words");
/// The maximum number of results that one search may ask for.
pub const SEARCH_RESULTS: Limit = Limit::count("a search", 1000, "results", "ask for fewer");
/// The maximum size of a file from which notes are imported.
pub const IMPORT_FILE_BYTES: Limit = Limit::bytes("a file of notes", 64 * MIB, "split the file");
/// The maximum size of a Markdown file from which notes are imported.
pub const IMPORT_MARKDOWN_BYTES: Limit =
    Limit::bytes("a Markdown file of notes", 8 * MIB, "split the file");
/// The maximum total size of the notes made from one Markdown file. Each note repeats its headings,
/// so the notes can be much larger than the file.
pub const IMPORT_EXPANDED_BYTES: Limit = Limit::bytes(
    "the total size of a file's notes, each with its headings,",
    128 * MIB,
    "split the file",
);
/// The maximum size of a file that is uploaded through a page.
pub const UPLOAD_BYTES: Limit =
    Limit::bytes("an uploaded file", 32 * MIB, "use the command in a terminal instead");
/// The maximum number of files in one skill.
pub const SKILL_FILES: Limit = Limit::count("a skill", 5000, "files", SKILL_TOO_LARGE_HINT);
/// The maximum total size of the files in one skill.
pub const SKILL_BYTES: Limit = Limit::bytes("a skill", 50 * MIB, SKILL_TOO_LARGE_HINT);
/// The maximum size of the front matter in a skill's `SKILL.md`.
pub const FRONT_MATTER_BYTES: Limit =
    Limit::bytes("a skill's front matter", 64 * KIB, "move the detail into the body");
/// The maximum size of a prompt.
pub const PROMPT_BYTES: Limit = Limit::bytes("a prompt", MIB, "move the detail into a skill");
/// The maximum size of one event. To stay within it, a longer text is split into several events,
/// and a tool's input or output is truncated.
pub const EVENT_BYTES: Limit = Limit::bytes("an event", 2 * MIB, "send it in pieces");
/// The maximum size of the reason or the answers that go with a decision on a request.
pub const REPLY_BYTES: Limit = Limit::bytes("a reply", 16 * KIB, "send the rest as a prompt");
/// The maximum number of kinds of request that are allowed for the rest of one session.
pub const STANDING_APPROVALS: Limit =
    Limit::count("a session", 200, "standing approvals", "allow this request only once");
/// The maximum size of a new file whose lines are counted for a diff.
pub const COUNTED_FILE_BYTES: Limit =
    Limit::bytes("a new file in a diff", 32 * MIB, "look at it in the folder");
/// The maximum size of the stored diff of a session.
pub const DIFF_BYTES: Limit = Limit::bytes("a diff", 8 * MIB, "run `git diff` in the folder");
/// The maximum size of an agent's request for approval.
pub const APPROVAL_REQUEST_BYTES: Limit =
    Limit::bytes("a request for approval", MIB, "ask in smaller steps");
/// The maximum size of a file that an agent sends to the user.
pub const SENT_FILE_BYTES: Limit = Limit::bytes(
    "a file for the user",
    25 * MIB,
    "reduce or convert it, and send the part that matters",
);
/// The maximum size of an OpenAPI document, together with the files that it refers to.
pub const OPENAPI_BYTES: Limit = Limit::bytes("an OpenAPI document", 32 * MIB, SHORTEN_DOCUMENT);
/// The maximum number of files that an OpenAPI document is split into.
pub const OPENAPI_FILES: Limit =
    Limit::count("an OpenAPI document", 10_000, "files", "bundle it into one file");
/// The maximum number of an OpenAPI document's paths, and of the parts that can be referred to.
pub const OPENAPI_ENTRIES: Limit =
    Limit::count("an OpenAPI document", 300_000, "named parts", SHORTEN_DOCUMENT);
/// The maximum number of operations in one API.
pub const OPERATIONS_PER_API: Limit =
    Limit::count("an API", 20_000, "operations", SHORTEN_DOCUMENT);
/// The maximum total size of an API's operations and schemas. Shared parameters and YAML's aliases
/// can make them many times larger than the document.
pub const OPENAPI_EXPANDED_BYTES: Limit =
    Limit::bytes("an API, with its references filled in,", 48 * MIB, SHORTEN_DOCUMENT);
/// The maximum amount of text that is read while the references of a document are followed.
pub const OPENAPI_SCANNED_BYTES: Limit =
    Limit::bytes("what a document's references lead to", 1024 * MIB, SHORTEN_DOCUMENT);
const SHORTEN_DOCUMENT: &str = "leave out the paths that you do not need";
/// The maximum total size of the files in one API call.
pub const API_FILE_BYTES: Limit = Limit::bytes("a call's files", 25 * MIB, "send less at once");
/// The maximum size of the inputs to one API call, as JSON.
pub const API_INPUT_BYTES: Limit = Limit::bytes("a call's inputs", MIB, "send less at once");
/// The maximum size of an API's credential.
pub const CREDENTIAL_BYTES: Limit = Limit::bytes("a credential", 8 * KIB, "pipe in just the key");
/// The maximum lifetime of a tunnel.
pub const TUNNEL_MINUTES: Limit =
    Limit::count("a tunnel", 60, "minutes", "open another when it has expired");
/// The maximum number of tunnels that one user may have open at once.
pub const TUNNELS_PER_USER: Limit = Limit::count("a user", 20, "open tunnels", "close one first");
/// The maximum number of fallback agents that one session may name.
pub const FALLBACKS_PER_SESSION: Limit =
    Limit::count("a session", 16, "fallback agents", "name fewer");
/// The maximum number of paths with which the user may widen the sandbox.
pub const SANDBOX_PATHS: Limit =
    Limit::count("the sandbox", 100, "allowed paths", "name a folder that holds several of them");
/// The maximum size of one line of an agent's transcript, or of one that is a single document.
pub const TRANSCRIPT_RECORD_BYTES: Limit =
    Limit::bytes("a transcript's record", 32 * MIB, "this conversation cannot be indexed");
/// The maximum number of events with which a session starts if it adopts a conversation.
pub const ADOPTED_EVENTS: Limit =
    Limit::count("an adopted conversation", 5000, "events", "send only the latest");
/// The maximum length of a folder's path.
pub const PATH_BYTES: Limit = Limit::bytes("a folder's path", 4 * KIB, "check the path");
/// The maximum size of one MCP server's definition.
pub const MCP_SERVER_BYTES: Limit =
    Limit::bytes("an MCP server's definition", 16 * KIB, "move the detail into a script");
/// The maximum number of MCP servers of one workspace, role or user.
pub const MCP_SERVERS_PER_SCOPE: Limit =
    Limit::count("a workspace, a role or a user", 100, "MCP servers", "remove one first");
/// The maximum size of all of a user's standing instructions. Some agents take them as an argument.
pub const INSTRUCTIONS_BYTES: Limit =
    Limit::bytes("your standing instructions", 96 * KIB, "move the detail into a skill");
/// The maximum size of all the files of team notes in one project.
pub const TEAM_NOTES_BYTES: Limit =
    Limit::bytes("the team's notes", 2 * MIB, "keep the rest with `cyborgy memory import`");
/// The maximum size of a config file.
pub const CONFIG_FILE_BYTES: Limit =
    Limit::bytes("a config file", 4 * MIB, "check that it is the right file");
/// The maximum number of stages in one pipeline.
pub const STAGES_PER_PIPELINE: Limit =
    Limit::count("a pipeline", 1000, "stages", "use a loop, or several pipelines");
/// The maximum size of a command, and of each value that is substituted into it. Linux refuses to
/// start a program if one argument or environment variable reaches 128 KiB.
pub const COMMAND_BYTES: Limit =
    Limit::bytes("a command, and each text put into it,", 120 * KIB, "pass it through a file");
/// The maximum size of an HTTP response from the verifier, the model that judges a pipeline stage.
pub const VERIFIER_RESPONSE_BYTES: Limit =
    Limit::bytes("the verifier's response", 4 * MIB, "check its address");
/// The maximum size of a release archive, both as downloaded and when decompressed.
pub const RELEASE_BYTES: Limit = Limit::bytes("a release", 256 * MIB, "check its address");
/// The maximum size of a request to the server, of its response, and of one line of a dump. It is
/// large enough for the largest skill in hex encoding.
pub const REQUEST_BYTES: Limit =
    Limit::bytes("a request, a response or a dump's line", 128 * MIB, "ask for less at once");
/// The maximum length of a workspace's id. PostgreSQL cannot index a longer key.
pub const WORKSPACE_ID_BYTES: Limit =
    Limit::bytes("a workspace's id", 2 * KIB, "name it with CYBORGY_WORKSPACE");
/// The maximum number of previous ids that a caller may give for one workspace.
pub const FORMER_IDS_PER_WORKSPACE: Limit =
    Limit::count("a workspace", 16, "former ids", "name it with CYBORGY_WORKSPACE");
/// The maximum length of a short label, such as an agent's name or a session's title.
pub const LABEL_BYTES: Limit = Limit::bytes("a name", KIB, "shorten it");
/// The maximum length of an account's password.
pub const PASSWORD_BYTES: Limit = Limit::bytes("a password", KIB, "choose a shorter one");
/// The maximum size of the record of a pipeline run, and of the manifest of a run's snapshot.
pub const RUN_RECORD_BYTES: Limit = Limit::bytes("a run's record", 1024 * MIB, "remove it");

/// The maximum size of an agent's own config file. It is higher than [`CONFIG_FILE_BYTES`] because
/// Claude Code keeps its MCP servers in a file that also grows with its history.
pub const AGENT_CONFIG_BYTES: Limit =
    Limit::bytes("an agent's config file", 32 * MIB, "check that it is the right file");
/// The maximum size of an agent's reply, and of any one line that an agent prints.
pub const AGENT_OUTPUT_BYTES: Limit =
    Limit::bytes("an agent's output", 64 * MIB, "have it write large output to a file");

const SKILL_TOO_LARGE_HINT: &str = "remove build output and data from its folder";

/// An upper bound on a size or a count. It is displayed as a sentence, such as "a note is limited
/// to 64 KiB".
#[derive(Debug, Clone, Copy)]
pub struct Limit {
    /// The thing that is limited, worded as the subject of the error message.
    subject: &'static str,
    /// The largest amount that is allowed.
    pub max: usize,
    /// The plural name of what is counted, or `None` if the limit is in bytes.
    unit: Option<&'static str>,
    /// The advice that is shown to a user who exceeds the limit.
    hint: &'static str,
}

impl Limit {
    /// Creates a limit on a size in bytes.
    const fn bytes(subject: &'static str, max: usize, hint: &'static str) -> Self {
        Self { subject, max, unit: None, hint }
    }

    /// Creates a limit on a number of things, which `unit` names.
    const fn count(
        subject: &'static str,
        max: usize,
        unit: &'static str,
        hint: &'static str,
    ) -> Self {
        Self { subject, max, unit: Some(unit), hint }
    }

    /// Returns an [`ErrorKind::TooLarge`] error if `amount` exceeds the limit.
    pub fn check(&self, amount: usize) -> Result<()> {
        if amount <= self.max {
            return Ok(());
        }
        Err(self.error())
    }

    /// Returns the error for an input that exceeds the limit.
    pub fn error(&self) -> Error {
        Error::new(ErrorKind::TooLarge, self.to_string()).hint(self.hint)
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
