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
