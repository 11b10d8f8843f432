-- Times are microseconds since 1970, and flags are 0 or 1.
-- An empty `workspace` means every workspace of that owner.

CREATE TABLE memories (
    id           TEXT   NOT NULL PRIMARY KEY,
    owner        TEXT   NOT NULL,
    workspace    TEXT   NOT NULL,
    text         TEXT   NOT NULL,
    digest       TEXT   NOT NULL, -- of the text
    tags         TEXT   NOT NULL, -- a JSON array
    pinned       BIGINT NOT NULL,
    agent        TEXT,
    created_at   BIGINT NOT NULL,
    forgotten_at BIGINT,
    replaced_by  TEXT
);
CREATE UNIQUE INDEX memories_by_digest ON memories (owner, workspace, digest) WHERE forgotten_at IS NULL;
CREATE INDEX memories_forgotten ON memories (owner, workspace, digest) WHERE forgotten_at IS NOT NULL;
CREATE INDEX memories_by_prominence ON memories (owner, workspace, pinned, id);
CREATE INDEX memories_by_expiry ON memories (forgotten_at) WHERE forgotten_at IS NOT NULL;

CREATE TABLE skills (
    name           TEXT   NOT NULL PRIMARY KEY,
    version        TEXT   NOT NULL,
    description    TEXT   NOT NULL,
    on_request     BIGINT NOT NULL,
    source         TEXT,            -- JSON
    source_version TEXT,            -- the version last fetched; `version` differs after a push
    updated_at     BIGINT NOT NULL
);
CREATE INDEX skills_on_request ON skills (name) WHERE on_request = 1;

CREATE TABLE skill_versions (
    skill      TEXT   NOT NULL REFERENCES skills (name) ON DELETE CASCADE,
    version    TEXT   NOT NULL,
    author     TEXT   NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (skill, version)
);

CREATE TABLE blobs (
    digest  TEXT  NOT NULL PRIMARY KEY,
    content BYTEA NOT NULL
);

CREATE TABLE skill_files (
    skill      TEXT   NOT NULL,
    version    TEXT   NOT NULL,
    path       TEXT   NOT NULL,
    digest     TEXT   NOT NULL REFERENCES blobs (digest),
    executable BIGINT NOT NULL,
    PRIMARY KEY (skill, version, path),
    FOREIGN KEY (skill, version) REFERENCES skill_versions (skill, version) ON DELETE CASCADE
);
CREATE INDEX skill_files_by_digest ON skill_files (digest);

CREATE TABLE enabled_skills (
    owner     TEXT NOT NULL,
    workspace TEXT NOT NULL,
    skill     TEXT NOT NULL REFERENCES skills (name) ON DELETE CASCADE,
    PRIMARY KEY (owner, workspace, skill)
);

CREATE TABLE roles (
    name         TEXT   NOT NULL PRIMARY KEY,
    instructions TEXT   NOT NULL,
    author       TEXT   NOT NULL,
    updated_at   BIGINT NOT NULL
);

CREATE TABLE role_skills (
    role  TEXT NOT NULL REFERENCES roles (name) ON DELETE CASCADE,
    skill TEXT NOT NULL REFERENCES skills (name),
    PRIMARY KEY (role, skill)
);

CREATE TABLE assigned_roles (
    owner     TEXT NOT NULL,
    workspace TEXT NOT NULL,
    role      TEXT NOT NULL REFERENCES roles (name) ON DELETE CASCADE,
    PRIMARY KEY (owner, workspace)
);

CREATE TABLE cybos (
    slug        TEXT   NOT NULL PRIMARY KEY,
    name        TEXT   NOT NULL,
    role        TEXT,
    description TEXT,
    avatar      TEXT,
    provider    TEXT,
    model       TEXT,
    engine      TEXT,
    soul        TEXT,
    author      TEXT   NOT NULL,
    updated_at  BIGINT NOT NULL
);

-- The search index, which `search.rs` describes.

CREATE TABLE search_shelves (
    shelf     BIGINT NOT NULL PRIMARY KEY,
    documents BIGINT NOT NULL,
    length    BIGINT NOT NULL, -- of all its documents, in terms
    next      BIGINT NOT NULL  -- the number of the next document
);

CREATE TABLE search_documents (
    shelf  BIGINT NOT NULL,
    number BIGINT NOT NULL,
    id     TEXT   NOT NULL,
    terms  TEXT   NOT NULL, -- with a space between them
    PRIMARY KEY (shelf, number),
    UNIQUE (shelf, id)
) /* clustered */;

CREATE TABLE search_postings (
    shelf    BIGINT NOT NULL,
    term     TEXT   NOT NULL,
    block    BIGINT NOT NULL,
    postings TEXT   NOT NULL,
    PRIMARY KEY (shelf, term, block)
) /* clustered */;

-- What a server needs. Secrets are stored only as digests, and passwords as Argon2 hashes.

CREATE TABLE users (
    name       TEXT   NOT NULL PRIMARY KEY,
    is_owner   BIGINT NOT NULL,
    password   TEXT,
    removed_at BIGINT -- the row stays, so that nobody inherits the name's private notes
);
INSERT INTO users (name, is_owner) VALUES ('owner', 1);

CREATE TABLE tokens (
    digest     TEXT   NOT NULL PRIMARY KEY,
    owner      TEXT   NOT NULL REFERENCES users (name),
    kind       TEXT   NOT NULL,
    name       TEXT   NOT NULL,
    is_full    BIGINT NOT NULL,
    workspace  TEXT,
    role       TEXT,
    created_at BIGINT NOT NULL,
    expires_at BIGINT
);

CREATE TABLE shared_workspaces (
    workspace TEXT NOT NULL,
    owner     TEXT NOT NULL,
    PRIMARY KEY (workspace, owner)
) /* clustered */;

-- Revoked tokens by their digest, and workspaces that were unshared.
CREATE TABLE withdrawn (
    owner TEXT NOT NULL,
    thing TEXT NOT NULL,
    PRIMARY KEY (owner, thing)
) /* clustered */;

-- Logins that wait for their user's approval.
CREATE TABLE devices (
    digest      TEXT   NOT NULL PRIMARY KEY,
    user_code   TEXT   NOT NULL UNIQUE,
    name        TEXT   NOT NULL,
    expires_at  BIGINT NOT NULL,
    polled_at   BIGINT NOT NULL,
    decided_by  TEXT,
    is_approved BIGINT NOT NULL
);

-- Guesses at something secret, counted here so that all replicas share the count.
CREATE TABLE attempts (
    subject    TEXT   NOT NULL PRIMARY KEY,
    count      BIGINT NOT NULL,
    expires_at BIGINT NOT NULL
);

CREATE TABLE server_facts (
    name  TEXT NOT NULL PRIMARY KEY,
    value TEXT NOT NULL
);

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

-- Extension APIs, and tunnels.

CREATE TABLE apis (
    name       TEXT   NOT NULL PRIMARY KEY,
    title      TEXT   NOT NULL,
    base_url   TEXT   NOT NULL,
    header     TEXT,            -- that of the credential, if it is no bearer token
    sealed     TEXT,            -- the credential, which `vault.rs` describes
    operations BIGINT NOT NULL,
    updated_at BIGINT NOT NULL
);

CREATE TABLE api_operations (
    api       TEXT NOT NULL REFERENCES apis (name) ON DELETE CASCADE,
    id        TEXT NOT NULL,
    operation TEXT NOT NULL, -- JSON
    PRIMARY KEY (api, id)
);

CREATE TABLE role_apis (
    role TEXT NOT NULL REFERENCES roles (name) ON DELETE CASCADE,
    api  TEXT NOT NULL REFERENCES apis (name) ON DELETE CASCADE,
    PRIMARY KEY (role, api)
);

CREATE TABLE api_calls (
    id        TEXT   NOT NULL PRIMARY KEY,
    owner     TEXT   NOT NULL,
    called_at BIGINT NOT NULL,
    record    TEXT   NOT NULL -- JSON
);
CREATE INDEX api_calls_by_time ON api_calls (called_at);

CREATE TABLE tunnels (
    id         TEXT   NOT NULL PRIMARY KEY,
    owner      TEXT   NOT NULL,
    session    TEXT   REFERENCES sessions (id) ON DELETE CASCADE,
    label      TEXT   NOT NULL UNIQUE, -- its subdomain
    url        TEXT   NOT NULL,
    port       BIGINT NOT NULL,
    is_public  BIGINT NOT NULL,
    key        TEXT   NOT NULL,        -- the digest of what its opener connects with
    expires_at BIGINT NOT NULL,
    seen_at    BIGINT NOT NULL,        -- when its opener was last known to be there
    connection TEXT,                   -- minted by the replica that holds it
    replica    TEXT                    -- where other replicas reach that one
);

-- What lets a browser into a private tunnel: first a ticket in an address, and then a cookie.
CREATE TABLE tunnel_passes (
    digest    TEXT   NOT NULL PRIMARY KEY,
    tunnel    TEXT   NOT NULL REFERENCES tunnels (id) ON DELETE CASCADE,
    sign_in   TEXT   NOT NULL REFERENCES tokens (digest) ON DELETE CASCADE,
    is_ticket BIGINT NOT NULL
);
