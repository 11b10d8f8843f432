-- A session's state moves from two JSON blobs into columns. This file adds the columns,
-- `session_columns.rs` fills them, and `003-drop-session-json.sql` removes the blobs.

-- The index by time uses a copy of `updated_at` that may lag while a turn runs, so that storing an
-- event seldom has to update an index.
ALTER TABLE sessions RENAME COLUMN updated_at TO sorted_at;

ALTER TABLE sessions ADD COLUMN title TEXT NOT NULL DEFAULT '';
ALTER TABLE sessions ADD COLUMN status TEXT NOT NULL DEFAULT '';
ALTER TABLE sessions ADD COLUMN parent TEXT;
ALTER TABLE sessions ADD COLUMN created_at BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN updated_at BIGINT NOT NULL DEFAULT 0;

-- This counts the changes to anything but the counters, so that a reader knows when to read again.
ALTER TABLE sessions ADD COLUMN revision BIGINT NOT NULL DEFAULT 0;

-- The settings for the next turn. `worker`, `fallbacks`, `sandbox` and `settings_before_turn` hold
-- JSON.
ALTER TABLE sessions ADD COLUMN agent TEXT NOT NULL DEFAULT '';
ALTER TABLE sessions ADD COLUMN provider TEXT;
ALTER TABLE sessions ADD COLUMN model TEXT;
ALTER TABLE sessions ADD COLUMN worker_id TEXT;
ALTER TABLE sessions ADD COLUMN worker TEXT;
ALTER TABLE sessions ADD COLUMN folder TEXT NOT NULL DEFAULT '';
ALTER TABLE sessions ADD COLUMN role TEXT;
ALTER TABLE sessions ADD COLUMN cybo TEXT;
ALTER TABLE sessions ADD COLUMN has_worktree BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN approval_policy TEXT NOT NULL DEFAULT '';
ALTER TABLE sessions ADD COLUMN fallbacks TEXT NOT NULL DEFAULT '';
ALTER TABLE sessions ADD COLUMN context_limit BIGINT;
ALTER TABLE sessions ADD COLUMN max_cost_usd DOUBLE PRECISION;
ALTER TABLE sessions ADD COLUMN max_tokens BIGINT;
ALTER TABLE sessions ADD COLUMN sandbox TEXT NOT NULL DEFAULT '{}';
ALTER TABLE sessions ADD COLUMN settings_before_turn TEXT;

-- Where the agent last worked.
ALTER TABLE sessions ADD COLUMN workspace TEXT;
ALTER TABLE sessions ADD COLUMN work_folder TEXT;
ALTER TABLE sessions ADD COLUMN base_commit TEXT;
ALTER TABLE sessions ADD COLUMN head_commit TEXT;
ALTER TABLE sessions ADD COLUMN sandbox_status TEXT;

-- What the events add up to. `outcome` and `pipeline_trace` hold JSON.
ALTER TABLE sessions ADD COLUMN event_count BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN outcome TEXT;
ALTER TABLE sessions ADD COLUMN cost_usd DOUBLE PRECISION;
ALTER TABLE sessions ADD COLUMN token_count BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN pipeline_trace TEXT;
ALTER TABLE sessions ADD COLUMN last_prompt_bytes BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN has_approvals BIGINT NOT NULL DEFAULT 0;

-- The agent's own conversation, if `conversation_id` is set.
ALTER TABLE sessions ADD COLUMN conversation_id TEXT;
ALTER TABLE sessions ADD COLUMN conversation_agent TEXT NOT NULL DEFAULT '';
ALTER TABLE sessions ADD COLUMN conversation_worker TEXT;
ALTER TABLE sessions ADD COLUMN conversation_folder TEXT NOT NULL DEFAULT '';
ALTER TABLE sessions ADD COLUMN conversation_bytes BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN conversation_cost_usd DOUBLE PRECISION NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN context_used BIGINT;
ALTER TABLE sessions ADD COLUMN context_size BIGINT;

-- The queue of turns, and the lease. A lease with a key and no expiry has expired.
ALTER TABLE sessions ADD COLUMN turns_sent BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN turns_ended BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN turns_stopped BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN is_paused BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN lease_key TEXT;
ALTER TABLE sessions ADD COLUMN lease_length BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN lease_expires_at BIGINT;
ALTER TABLE sessions ADD COLUMN lease_written BIGINT NOT NULL DEFAULT 0;

-- The approval requests of the turn that is running.
CREATE TABLE approvals (
    session    TEXT   NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    position   BIGINT NOT NULL,
    id         TEXT   NOT NULL,
    tool       TEXT,            -- until the user has decided
    input      TEXT,            -- JSON, likewise
    is_allowed BIGINT,          -- once the user has decided
    PRIMARY KEY (session, position)
);

-- What a worker is to do for a session outside its turns. A task outlives its session, because the
-- worker has to end a removed session's agent.
CREATE TABLE maintenance (
    owner      TEXT   NOT NULL,
    worker     TEXT   NOT NULL,
    session    TEXT   NOT NULL,
    kind       TEXT   NOT NULL,
    id         TEXT   NOT NULL, -- new with each request
    task       TEXT   NOT NULL, -- JSON
    expires_at BIGINT NOT NULL,
    result     TEXT,            -- JSON, once the worker has finished
    PRIMARY KEY (owner, worker, session, kind)
) /* clustered */;
CREATE INDEX maintenance_by_session ON maintenance (session);
