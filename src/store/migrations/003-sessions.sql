-- Sessions, and the workers that run them. Times here are by the database's own clock.

CREATE TABLE workers (
    owner      TEXT   NOT NULL,
    id         TEXT   NOT NULL,
    generation BIGINT NOT NULL,
    instance   TEXT   NOT NULL, -- minted by the process that registered last
    manager    TEXT   NOT NULL, -- and by its manager
    lease      BIGINT NOT NULL, -- how long its leases last
    seen_at    BIGINT NOT NULL,
    live_until BIGINT NOT NULL,
    place      TEXT   NOT NULL, -- JSON
    facts      TEXT   NOT NULL, -- JSON
    PRIMARY KEY (owner, id)
);

CREATE TABLE sessions (
    id          TEXT   NOT NULL PRIMARY KEY,
    owner       TEXT   NOT NULL,
    session     TEXT   NOT NULL, -- JSON, with the counter that numbers its events
    turns       TEXT   NOT NULL, -- JSON, with the lease
    agent_token TEXT,            -- a digest; good for as long as the lease
    -- These repeat what is in the JSON, for the indexes.
    kind        TEXT   NOT NULL,
    busy_worker TEXT,            -- the worker, while a turn runs or waits
    due_at      BIGINT,          -- when the lease lapses
    updated_at  BIGINT NOT NULL
);
CREATE INDEX sessions_by_time ON sessions (owner, updated_at);
CREATE INDEX sessions_by_worker ON sessions (owner, busy_worker) WHERE busy_worker IS NOT NULL;
CREATE INDEX sessions_by_lapse ON sessions (owner, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX sessions_by_token ON sessions (agent_token) WHERE agent_token IS NOT NULL;

-- The prompt of a session's cybo, as it was at the start.
CREATE TABLE personas (
    session TEXT NOT NULL PRIMARY KEY REFERENCES sessions (id) ON DELETE CASCADE,
    prompt  TEXT NOT NULL
);

CREATE TABLE turns (
    session TEXT   NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    number  BIGINT NOT NULL,
    id      TEXT   NOT NULL, -- minted by its sender
    task    TEXT,            -- JSON, until the turn ends
    change  TEXT   NOT NULL, -- JSON: what the session's plan becomes with this turn
    PRIMARY KEY (session, number),
    UNIQUE (session, id)
);

CREATE TABLE events (
    session TEXT   NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    number  BIGINT NOT NULL,
    turn    BIGINT NOT NULL,
    time    BIGINT NOT NULL,
    event   TEXT   NOT NULL, -- JSON
    PRIMARY KEY (session, number)
);

CREATE TABLE files (
    id      TEXT   NOT NULL PRIMARY KEY,
    session TEXT   NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    name    TEXT   NOT NULL,
    size    BIGINT NOT NULL,
    sent_at BIGINT NOT NULL,
    content BYTEA  NOT NULL
);
CREATE INDEX files_by_session ON files (session, sent_at);

-- The last Git diff of each session's folder.
CREATE TABLE diffs (
    session  TEXT   NOT NULL PRIMARY KEY REFERENCES sessions (id) ON DELETE CASCADE,
    taken_at BIGINT NOT NULL,
    diff     TEXT   NOT NULL
);
