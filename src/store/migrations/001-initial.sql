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
    length    BIGINT NOT NULL  -- of all its documents, in terms
);

CREATE TABLE search_documents (
    shelf    BIGINT NOT NULL,
    document TEXT   NOT NULL,
    terms    TEXT   NOT NULL,  -- the distinct ones, with a space between them
    length   BIGINT NOT NULL,
    PRIMARY KEY (shelf, document)
) /* clustered */;

CREATE TABLE search_postings (
    shelf       BIGINT NOT NULL,
    term        TEXT   NOT NULL,
    document    TEXT   NOT NULL,
    occurrences BIGINT NOT NULL,
    length      BIGINT NOT NULL, -- of the document, repeated here to spare ranking a join
    PRIMARY KEY (shelf, term, document)
) /* clustered */;
