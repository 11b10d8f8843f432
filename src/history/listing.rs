//! Lists the transcripts on this machine, as they are at one moment.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::quality::FixedState;
use serde::Serialize;

use super::job::Job;
use crate::agent::ALL_AGENTS;
use crate::agent::transcript::{Cursor, Transcript, TranscriptFormat};
use crate::model::text;
use crate::sys::env::Env;

/// Every agent's transcripts.
pub(super) struct Listing {
    transcripts: Vec<AgentTranscript>,
    pub scan: Scan,
}

pub(super) struct AgentTranscript {
    agent: &'static str,
    format: &'static TranscriptFormat,
    transcript: Transcript,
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

    /// Returns a job for the latest transcript of each conversation, by its id.
    pub fn jobs(&self) -> HashMap<String, Job> {
        let mut jobs = HashMap::<String, Job>::new();
        for &AgentTranscript { agent, format, ref transcript } in &self.transcripts {
            let id = text::short_digest([agent, &transcript.name]);
            if jobs.get(&id).is_some_and(|job| !transcript.is_later_than(&job.transcript)) {
                continue;
            }
            let transcript = transcript.clone();
            let cursor = Cursor::default();
            let job = Job { id, agent, format, transcript, cursor, folder: None };
            jobs.insert(job.id.clone(), job);
        }
        jobs
    }
}
