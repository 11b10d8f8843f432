-- Format 1 of the history's index. Times are Unix times in microseconds.

-- One row for each transcript that has been seen. A conversation that is excluded or forgotten keeps
-- only its ids, so that neither it nor a subagent of it comes back.
CREATE TABLE conversations (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    state TEXT NOT NULL DEFAULT 'kept' CHECK (state IN ('kept', 'excluded', 'forgotten')),
    agent TEXT,
    path TEXT,
    -- The version of the transcript that has been read to its end, and the place to read on from.
    version TEXT,
    cursor TEXT,
    -- Why the transcript could not be read, and how many of its records were passed over.
    problem TEXT,
    skipped_count INTEGER NOT NULL DEFAULT 0,
    -- The next three are the agent's own ids.
    native_id TEXT,
    parent_id TEXT,
    forked_from_id TEXT,
    is_subagent INTEGER NOT NULL DEFAULT 0,
    folder TEXT,
    workspace TEXT,
    title TEXT,
    started_at INTEGER,
    updated_at INTEGER,
    -- Whether it has anything but commands to the agent itself, such as `/clear`.
    has_content INTEGER NOT NULL DEFAULT 0,
    passage_count INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX conversations_by_native_id ON conversations (agent, native_id);
-- Every search reads this in place of the whole table.
CREATE INDEX conversations_with_problems ON conversations (path)
WHERE problem IS NOT NULL OR skipped_count > 0;

-- A conversation's events, as `encoding.rs` packs them, in the order of `first_passage`. A block's
-- passages have the numbers from `first_passage` up to `end_passage`, which is not one of them.
CREATE TABLE blocks (
    first_passage INTEGER PRIMARY KEY,
    end_passage INTEGER NOT NULL,
    conversation INTEGER NOT NULL,
    events BLOB NOT NULL
);
CREATE INDEX blocks_by_conversation ON blocks (conversation);

-- The inverted index, which says which passages have each term. `segment.rs` describes its layout.
CREATE TABLE segments (
    first_passage INTEGER PRIMARY KEY,
    last_passage INTEGER NOT NULL,
    term_count INTEGER NOT NULL,
    posting_count INTEGER NOT NULL
);
CREATE TABLE postings (segment INTEGER NOT NULL, last_term BLOB NOT NULL, entries BLOB NOT NULL);
CREATE INDEX postings_by_term ON postings (segment, last_term);

-- One row for each call to a model, under a digest of what identifies that call.
CREATE TABLE usage (
    key INTEGER PRIMARY KEY,
    conversation INTEGER NOT NULL,
    at INTEGER NOT NULL,
    model TEXT NOT NULL,
    input INTEGER NOT NULL,
    output INTEGER NOT NULL,
    cache_read INTEGER NOT NULL,
    cache_write INTEGER NOT NULL,
    cost REAL,
    -- If this is set, the row has no tokens, and its cost is the running total of this series.
    cost_series TEXT
);

-- The conversations that were held for Cyborgy's own sessions, and the sessions that were removed.
CREATE TABLE session_links (
    agent TEXT NOT NULL,
    native_id TEXT NOT NULL,
    session TEXT NOT NULL,
    workspace TEXT NOT NULL,
    -- Whether the session is a pipeline run.
    is_run INTEGER NOT NULL,
    PRIMARY KEY (agent, native_id)
) WITHOUT ROWID;
CREATE TABLE removed_sessions (session TEXT PRIMARY KEY) WITHOUT ROWID;

-- The launches with `--from`. The next conversation of that agent in that folder continues `source`.
CREATE TABLE handovers (
    agent TEXT NOT NULL,
    folder TEXT NOT NULL,
    at INTEGER NOT NULL,
    source TEXT NOT NULL
);

-- What the last sync has taken into account. `listing` is a hash of the transcripts' paths and
-- versions, and is set only while none of those is left to read.
CREATE TABLE progress (
    excluded_folders TEXT NOT NULL,
    session_log_bytes INTEGER NOT NULL,
    listing INTEGER,
    next_passage INTEGER NOT NULL
);
INSERT INTO progress VALUES ('', 0, NULL, 0);

-- One row with what a search needs of `kept` and `blocks`, or none while those are being changed.
CREATE TABLE summary (data BLOB NOT NULL);

-- The conversations that are kept. A subagent's belongs to the session of its parent.
CREATE VIEW kept AS
SELECT c.*, link.session, coalesce(link.is_run, 0) AS is_run,
    coalesce(link.workspace, c.workspace) AS home_workspace,
    coalesce(link.session, c.agent || ' ' || coalesce(c.parent_id, c.native_id, c.id)) AS thread
FROM conversations AS c
LEFT JOIN session_links AS link
    ON link.agent = c.agent AND link.native_id = coalesce(c.parent_id, c.native_id)
WHERE c.state = 'kept';

PRAGMA user_version = 1;
