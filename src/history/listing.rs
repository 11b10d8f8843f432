//! Lists the transcripts on this machine, as they are at one moment.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::quality::FixedState;
use foldhash::{HashMap, HashMapExt};
use serde::Serialize;

use crate::agent::ALL_AGENTS;
use crate::agent::transcript::{Transcript, TranscriptFormat};
use crate::model::text;
use crate::sys::env::Env;

/// Every agent's transcripts.
pub(super) struct Listing {
    transcripts: Vec<AgentTranscript>,
    pub scan: Scan,
}

pub(super) struct AgentTranscript {
    pub agent: &'static str,
    pub format: &'static TranscriptFormat,
    pub transcript: Transcript,
}

/// The fingerprint of all transcripts, and the agents that could not be listed.
pub(super) struct Scan {
    /// The agents whose transcripts could not be listed.
    pub problems: Vec<Problem>,
    /// A number that changes whenever a transcript is added, changed, moved or removed. If another
    /// release hashes differently, that only makes it compare each transcript once.
    pub fingerprint: i64,
}

/// Something that keeps a transcript, or a part of one, out of the index.
#[derive(Debug, Serialize)]
pub struct Problem {
    pub agent: String,
    pub message: String,
    /// Whether the whole transcript is missing from the index, and not only some records.
    pub is_unreadable: bool,
}

/// Calls `visit` with each transcript. It keeps none, as most commands need only the fingerprint.
pub(super) fn scan(env: &Env, visit: &mut dyn FnMut(AgentTranscript)) -> Scan {
    let mut hasher = FixedState::default().build_hasher();
    let mut problems = Vec::new();
    for agent in ALL_AGENTS {
        let Some(format) = &agent.transcripts else { continue };
        let result = (format.list)(env, &mut |transcript| {
            let Transcript { name, path, size, modified_at } = &transcript;
            (agent.name, name, path.as_os_str(), size, modified_at).hash(&mut hasher);
            visit(AgentTranscript { agent: agent.name, format, transcript });
        });
        if let Err(error) = result {
            let agent = agent.name.to_owned();
            problems.push(Problem { agent, message: error.message, is_unreadable: true });
        }
    }
    Scan { problems, fingerprint: hasher.finish().cast_signed() }
}

/// Returns the number of transcripts on this machine. This opens no index.
pub fn count_transcripts(env: &Env) -> usize {
    let mut count = 0;
    scan(env, &mut |_| count += 1);
    count
}

impl Listing {
    pub fn new(env: &Env) -> Self {
        let mut transcripts = Vec::new();
        let scan = scan(env, &mut |found| transcripts.push(found));
        Self { transcripts, scan }
    }

    /// Returns the latest transcript of each conversation, by its id.
    pub fn latest_by_id(&self) -> HashMap<String, &AgentTranscript> {
        let mut latest = HashMap::with_capacity(self.transcripts.len());
        for found in &self.transcripts {
            let id = text::short_digest([found.agent, &found.transcript.name]);
            let so_far = latest.entry(id).or_insert(found);
            if found.transcript.is_later_than(&so_far.transcript) {
                *so_far = found;
            }
        }
        latest
    }
}
