//! Lists, finds and reads the conversations in the index.
//!
//! A thread is what a user thinks of as one conversation: a transcript with those of its subagents,
//! or all the transcripts of one of Cyborgy's sessions.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use rusqlite::{OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};

use super::{Filter, History, block, encoding};
use crate::agent;
use crate::agent::transcript::TimedEvent;
use crate::error::{Error, Result};
use crate::model::event::Event;
use crate::model::session::StoredEvent;
use crate::model::text;
use crate::model::time::duration_to_micros;
use crate::prompt::handover::HandoverBuilder;

/// The name that stands for a workspace's most recent conversation outside a pipeline run.
const LAST: &str = "last";
const MIN_ID_PREFIX_CHARS: usize = 4;
/// How long after a launch with `--from` its conversation may begin.
const MAX_HANDOVER_DELAY: Duration = Duration::from_secs(60 * 60);

const COLUMNS: &str = "number, id, agent, title, folder, home_workspace, started_at, updated_at, \
                       native_id, session, parent_id, forked_from_id, is_subagent, path, \
                       has_content, thread, is_run";

/// One transcript in the index.
#[derive(Debug, Clone, Serialize)]
pub struct Conversation {
    #[serde(skip)]
    pub(super) number: i64,
    pub id: String,
    pub agent: String,
    /// The start of its first prompt.
    pub title: String,
    pub folder: Option<String>,
    pub workspace: Option<String>,
    pub started_at: Timestamp,
    pub updated_at: Timestamp,
    /// The id by which its agent knows it.
    pub native_id: Option<String>,
    /// The id of the session of Cyborgy's for which it was held.
    pub session: Option<String>,
    #[serde(skip)]
    parent_id: Option<String>,
    #[serde(skip)]
    forked_from_id: Option<String>,
    #[serde(skip)]
    pub(super) is_subagent: bool,
    #[serde(skip)]
    path: String,
    #[serde(skip)]
    has_content: bool,
    #[serde(skip)]
    thread: String,
    /// Whether a stage of a pipeline has held it, and not the user.
    #[serde(skip)]
    is_run: bool,
    /// The shell command that continues it. It is empty until [`Self::with_resume_command`] is called.
    pub resume: String,
}

/// One prompt, answer, tool call or error, as it is shown.
#[derive(Debug, Serialize, Deserialize)]
pub struct Message {
    pub at: Timestamp,
    /// `user`, `agent`, `tool`, `error` or `notice`.
    pub from: String,
    pub text: String,
}

impl Conversation {
    fn from_row(row: &Row<'_>) -> rusqlite::Result<Self> {
        let text = |index| row.get::<_, Option<String>>(index).map(Option::unwrap_or_default);
        let time = |index| {
            let micros: Option<i64> = row.get(index)?;
            Ok::<_, rusqlite::Error>(
                Timestamp::from_microsecond(micros.unwrap_or(0)).unwrap_or_default(),
            )
        };
        Ok(Self {
            number: row.get(0)?,
            id: row.get(1)?,
            agent: text(2)?,
            title: text(3)?,
            folder: row.get(4)?,
            workspace: row.get(5)?,
            started_at: time(6)?,
            updated_at: time(7)?,
            native_id: row.get(8)?,
            session: row.get(9)?,
            parent_id: row.get(10)?,
            forked_from_id: row.get(11)?,
            is_subagent: row.get(12)?,
            path: text(13)?,
            has_content: row.get(14)?,
            thread: row.get(15)?,
            is_run: row.get(16)?,
            resume: String::new(),
        })
    }

    /// Returns a key that is the same for all the conversations of one thread.
    pub(super) fn thread_key(&self) -> &str {
        &self.thread
    }

    /// Returns a key that is the same for a conversation and for those of its subagents.
    pub(super) fn family_key(&self) -> (&str, &str) {
        (&self.agent, self.parent_id.as_ref().or(self.native_id.as_ref()).unwrap_or(&self.id))
    }

    /// Returns whether a user would count this as a conversation.
    pub(super) fn is_listed(&self) -> bool {
        !self.is_subagent && self.has_content
    }

    /// Returns the id with which its agent can resume it, if that still has the transcript.
    pub fn resumable_id(&self) -> Option<&str> {
        // The id comes from a file that an agent has written, and must not pass for an option.
        let is_plain = |id: &&str| id.starts_with(char::is_alphanumeric);
        let is_available = !self.is_subagent && Path::new(&self.path).exists();
        self.native_id.as_deref().filter(is_plain).filter(|_| is_available)
    }

    pub(super) fn with_resume_command(mut self) -> Self {
        let format = agent::find_by_name(&self.agent).and_then(|agent| agent.transcripts.as_ref());
        let command = match (format, self.resumable_id()) {
            (Some(format), Some(native_id)) => {
                format!(
                    "cyborgy {} {} {}",
                    self.agent,
                    format.resume_arg,
                    text::shell_quote(native_id)
                )
            }
            _ => format!("cyborgy --from {} {}", self.id, self.agent),
        };
        self.resume =
            match (&self.session, self.folder.as_ref().filter(|dir| Path::new(dir).is_dir())) {
                (Some(session), _) => format!("cyborgy sessions attach {session}"),
                (None, Some(folder)) => format!("cd {} && {command}", text::shell_quote(folder)),
                (None, None) => command,
            };
        self
    }
}

impl Message {
    pub fn new(TimedEvent { at, event }: &TimedEvent) -> Self {
        let (from, text) = match event {
            Event::Prompt { text } => ("user", text.clone()),
            Event::Text { text } => ("agent", text.clone()),
            Event::ToolCall { name, .. } => {
                ("tool", format!("{name}: {}", block::searchable_text(event)))
            }
            Event::TurnEnded { outcome } => ("error", format!("The turn {outcome}")),
            Event::Notice { text } => ("notice", text.clone()),
            _ => ("notice", String::new()),
        };
        Self { at: *at, from: from.to_owned(), text }
    }
}

impl History {
    /// Returns up to `limit` threads, the most recent first, each as its latest conversation.
    pub fn list(&self, filter: &Filter, limit: usize) -> Result<Vec<Conversation>> {
        let mut seen_threads = HashSet::new();
        let conversations = self.load_conversations(filter)?;
        let listed = conversations.iter().filter(|found| found.is_listed());
        let latest = listed.filter(|found| seen_threads.insert(found.thread_key()));
        Ok(latest.take(limit).map(|found| found.clone().with_resume_command()).collect())
    }

    /// Returns the other conversations that begin as `conversation` does: its forks, or its parent.
    pub fn copies_of(&self, conversation: &Conversation) -> Result<Vec<Conversation>> {
        let mut others = self.list(&Filter::default(), usize::MAX)?;
        others.retain(|other| {
            let beginning =
                |one: &Conversation| (one.agent.clone(), one.started_at, one.title.clone());
            other.id != conversation.id && beginning(other) == beginning(conversation)
        });
        Ok(others)
    }

    /// Returns the user's latest conversation in `workspace` if `name` is `last`. Otherwise returns the
    /// one, among those that `scope` selects, whose id starts with `name`, or whose agent or session
    /// knows it by that id.
    pub fn find(&self, name: &str, workspace: &Filter, scope: &Filter) -> Result<Conversation> {
        let name = name.trim();
        if name.eq_ignore_ascii_case(LAST) {
            let mut conversations = self.load_conversations(workspace)?.into_iter();
            let last = conversations.find(|found| found.is_listed() && !found.is_run);
            return last.map(Conversation::with_resume_command).ok_or_else(|| {
                Error::not_found("no agent has saved a conversation with you in this workspace")
                    .hint("run this in the project's folder, or see `cyborgy history list --all`")
            });
        }
        // The start of an agent's id is not taken, as that is often a time, which many ids share.
        let prefix = name.to_lowercase();
        let mut matches = self.load_conversations(scope)?;
        matches.retain(|found| {
            let is_named =
                [&found.native_id, &found.session].iter().any(|id| id.as_deref() == Some(name));
            (is_named && found.is_listed())
                || (prefix.len() >= MIN_ID_PREFIX_CHARS && found.id.starts_with(&prefix))
        });
        let hint = "`cyborgy history list` and `cyborgy history search` show the ids; give at \
                    least four characters of one, or all of the agent's own id";
        let Some(first) = matches.first() else {
            return Err(Error::not_found(format!("no conversation has the id `{name}`")).hint(hint));
        };
        if matches.iter().any(|other| other.thread_key() != first.thread_key()) {
            return Err(Error::invalid(format!("several conversations' ids start with `{name}`"))
                .hint(hint));
        }
        Ok(matches.swap_remove(0).with_resume_command())
    }

    /// Calls `visit` with each event of the thread of `conversation`, oldest first, until it breaks.
    /// That includes what the thread continues, as far as `scope` selects it.
    pub fn read(
        &self,
        conversation: &Conversation,
        scope: &Filter,
        mut visit: impl FnMut(TimedEvent) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut query = self
            .db
            .prepare("SELECT events FROM blocks WHERE conversation = ? ORDER BY first_passage")?;
        for (number, end) in self.parts_of_thread(conversation, scope)? {
            let mut blocks = query.query([number])?;
            while let Some(row) = blocks.next()? {
                let events = encoding::decode(&row.get::<_, Vec<u8>>(0)?)?;
                let mut events = events.into_iter().filter(|timed| timed.at <= end);
                if events.try_for_each(&mut visit).is_break() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Returns the text with which `agent` carries on `conversation` in `folder`. Also notes that the
    /// agent's next conversation there continues this one, as its transcript will not say so.
    pub fn hand_over(
        &self,
        conversation: &Conversation,
        agent: &str,
        folder: &Path,
    ) -> Result<String> {
        let context_limit = None;
        let mut builder = HandoverBuilder::new(u32::MAX, context_limit);
        let mut turn = 0;
        self.read(conversation, &Filter::default(), |TimedEvent { at, mut event }| {
            match &mut event {
                Event::Prompt { .. } => turn += 1,
                // The builder joins texts as if they were the pieces of one.
                Event::Text { text } => text.push('\n'),
                _ => {}
            }
            builder.push(StoredEvent { number: 0, turn: turn.max(1), time: at, event });
            ControlFlow::Continue(())
        })?;
        let now = Timestamp::now().as_microsecond();
        let values = params![agent, folder.to_string_lossy(), now, conversation.id];
        self.db.execute("INSERT INTO handovers VALUES (?, ?, ?, ?)", values)?;
        Ok(builder.finish_from_history(&conversation.id))
    }

    /// Returns the conversations that `filter` selects, also those of subagents, the most recent first.
    pub(super) fn load_conversations(&self, filter: &Filter) -> Result<Vec<Conversation>> {
        let mut query = self.db.prepare_cached(&format!("SELECT {COLUMNS} FROM kept"))?;
        let mut conversations: Vec<_> =
            query.query_map([], Conversation::from_row)?.collect::<Result<_, _>>()?;
        conversations
            .retain(|one| filter.selects(&one.agent, one.workspace.as_deref(), one.updated_at));
        conversations
            .sort_by_cached_key(|found| std::cmp::Reverse((found.updated_at, found.number)));
        Ok(conversations)
    }

    pub(super) fn load_conversation(&self, number: i64) -> Result<Conversation> {
        let sql = format!("SELECT {COLUMNS} FROM kept WHERE number = ?");
        Ok(self.db.prepare_cached(&sql)?.query_one([number], Conversation::from_row)?)
    }

    /// Returns the numbers of the conversations that lead up to `conversation` and that one, oldest
    /// first. Each has the time until which its events count.
    fn parts_of_thread(
        &self,
        conversation: &Conversation,
        scope: &Filter,
    ) -> Result<Vec<(i64, Timestamp)>> {
        let all = self.load_conversations(scope)?;
        let mut parts: Vec<(i64, Timestamp)> = Vec::new();
        let mut next = Some((conversation, Timestamp::MAX));
        while let Some((current, end)) = next.take() {
            let is_same_session = |other: &&Conversation| {
                current.session.is_some() && other.session == current.session && other.is_listed()
            };
            let mut members: Vec<_> = all.iter().filter(is_same_session).collect();
            if members.is_empty() {
                members.push(current);
            }
            members.sort_by_key(|member| member.started_at);
            let first = members[0];
            if parts.iter().any(|(number, _)| *number == first.number) {
                break;
            }
            parts.splice(..0, members.iter().map(|member| (member.number, end)));

            let source_id = self.handover_source(first)?;
            let is_earlier_part = |other: &&Conversation| {
                let is_forks_parent =
                    first.forked_from_id.is_some() && other.native_id == first.forked_from_id;
                is_forks_parent || Some(&other.id) == source_id.as_ref()
            };
            next = all.iter().find(is_earlier_part).map(|earlier| (earlier, first.started_at));
        }
        Ok(parts)
    }

    /// Returns the id of the conversation from which `conversation` was started with `--from`.
    fn handover_source(&self, conversation: &Conversation) -> Result<Option<String>> {
        let sql = "SELECT source FROM handovers AS h
                   WHERE agent = ?1 AND folder = ?2 AND at BETWEEN ?3 - ?4 AND ?3
                       AND NOT EXISTS (
                           SELECT 1 FROM kept WHERE agent = ?1 AND folder = ?2 AND NOT is_subagent
                               AND started_at >= h.at AND started_at < ?3
                       )
                   ORDER BY at DESC LIMIT 1";
        let Conversation { agent, folder, started_at, .. } = conversation;
        let values = params![
            agent,
            folder,
            started_at.as_microsecond(),
            duration_to_micros(MAX_HANDOVER_DELAY)
        ];
        Ok(self.db.query_one(sql, values, |row| row.get(0)).optional()?)
    }
}
