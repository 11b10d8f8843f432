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
