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
