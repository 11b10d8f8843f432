-- A call checks that its path is not that of another operation with the same method.
ALTER TABLE api_operations ADD COLUMN method TEXT NOT NULL DEFAULT '';
ALTER TABLE api_operations ADD COLUMN path TEXT NOT NULL DEFAULT '';
CREATE INDEX api_operations_by_path ON api_operations (api, method);

-- The schemas that an API's operations refer to.
CREATE TABLE api_definitions (
    api        TEXT NOT NULL REFERENCES apis (name) ON DELETE CASCADE,
    name       TEXT NOT NULL,
    definition TEXT NOT NULL, -- JSON
    PRIMARY KEY (api, name)
);

-- The OAuth tokens that were fetched with an API's credential. `scope` is a digest of their scopes.
CREATE TABLE api_tokens (
    api        TEXT   NOT NULL REFERENCES apis (name) ON DELETE CASCADE,
    scope      TEXT   NOT NULL,
    sealed     TEXT   NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (api, scope)
);
