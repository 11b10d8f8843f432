-- The kinds of request that the user has allowed for the rest of the session, as JSON.
ALTER TABLE sessions ADD COLUMN standing_approvals TEXT;
CREATE INDEX sessions_by_workspace ON sessions (owner, workspace, sorted_at);

-- Where each user is notified. `sealed` is JSON, encrypted because a webhook's address is a secret.
CREATE TABLE notify_targets (
    owner       TEXT NOT NULL PRIMARY KEY,
    sealed      TEXT NOT NULL,
    description TEXT NOT NULL,
    last_error  TEXT
);

-- The notifications that have not been delivered yet. `event` is the number of the session's last
-- event when it was made.
CREATE TABLE outbox (
    session  TEXT   NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    event    BIGINT NOT NULL,
    owner    TEXT   NOT NULL,
    status   TEXT   NOT NULL,
    attempts BIGINT NOT NULL,
    due_at   BIGINT NOT NULL,
    PRIMARY KEY (session, event)
);

-- The number of days for which a user keeps a session after its last event.
CREATE TABLE retention (
    owner TEXT   NOT NULL PRIMARY KEY,
    days  BIGINT NOT NULL
);

-- The number of queued turns whose prompts have been withdrawn.
ALTER TABLE sessions ADD COLUMN turns_withdrawn BIGINT NOT NULL DEFAULT 0;
