-- The name of the Markdown file from which a note was imported.
ALTER TABLE memories ADD COLUMN source TEXT;

-- A server belongs to a user, in one workspace or in all, or else to a role. The columns that do not
-- apply are empty.
CREATE TABLE mcp_servers (
    owner      TEXT NOT NULL,
    workspace  TEXT NOT NULL,
    role       TEXT NOT NULL,
    name       TEXT NOT NULL,
    author     TEXT NOT NULL,
    definition TEXT NOT NULL, -- JSON
    PRIMARY KEY (owner, workspace, role, name)
) /* clustered */;

CREATE TABLE instructions (
    owner TEXT NOT NULL,
    name  TEXT NOT NULL,
    text  TEXT NOT NULL,
    PRIMARY KEY (owner, name)
) /* clustered */;
