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

#[derive(Default)]
pub(super) struct Listing {
    /// The name of each agent, with its format and its transcripts.
    agents: Vec<(&'static str, &'static TranscriptFormat, Vec<Transcript>)>,
    /// The agents whose transcripts could not be listed.
    pub problems: Vec<Problem>,
    /// A number that changes whenever a transcript is added, changed or removed. If another release
    /// hashes differently, that only makes it compare each transcript once.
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

impl Listing {
    pub fn new(env: &Env) -> Self {
        let mut listing = Self::default();
        for agent in ALL_AGENTS {
            let Some(format) = &agent.transcripts else { continue };
            match (format.list)(env) {
                Ok(transcripts) => listing.agents.push((agent.name, format, transcripts)),
                Err(error) => listing.problems.push(Problem {
                    agent: agent.name.to_owned(),
                    message: error.message,
                    is_unreadable: true,
                }),
            }
        }
        listing.fingerprint = listing.compute_fingerprint();
        listing
    }

    fn compute_fingerprint(&self) -> i64 {
        let mut hasher = FixedState::default().build_hasher();
        for (agent, _, transcripts) in &self.agents {
            for Transcript { name, size, modified_at, .. } in transcripts {
                (agent, name, size, modified_at).hash(&mut hasher);
            }
        }
        hasher.finish().cast_signed()
    }

    /// Returns a job for the latest transcript of each conversation, by its id.
    pub fn jobs(&self) -> HashMap<String, Job> {
        let mut jobs = HashMap::<String, Job>::new();
        for &(agent, format, ref transcripts) in &self.agents {
            for transcript in transcripts {
                let id = text::short_digest([agent, &transcript.name]);
                if jobs.get(&id).is_some_and(|job| !transcript.is_later_than(&job.transcript)) {
                    continue;
                }
                let transcript = transcript.clone();
                let cursor = Cursor::default();
                let job = Job { id, agent, format, transcript, cursor, folder: None };
                jobs.insert(job.id.clone(), job);
            }
        }
        jobs
    }
}
