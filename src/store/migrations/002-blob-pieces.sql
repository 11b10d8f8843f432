-- A blob's content moves into pieces of 256 KiB, so that reading or writing one takes little memory.

CREATE TABLE blob_pieces (
    digest  TEXT   NOT NULL REFERENCES blobs (digest) ON DELETE CASCADE,
    number  BIGINT NOT NULL, -- from 0; an empty blob has one empty piece
    content BYTEA  NOT NULL,
    PRIMARY KEY (digest, number)
);

INSERT INTO blob_pieces (digest, number, content)
SELECT digest, 0, content FROM blobs WHERE length(content) <= 262144;

WITH RECURSIVE pieces (digest, number, size) AS (
    SELECT digest, 0, length(content) FROM blobs WHERE length(content) > 262144
    UNION ALL
    SELECT digest, number + 1, size FROM pieces WHERE (number + 1) * 262144 < size
)
INSERT INTO blob_pieces (digest, number, content)
SELECT digest, number, substr(content, number * 262144 + 1, 262144)
FROM pieces JOIN blobs USING (digest);

ALTER TABLE blobs DROP COLUMN content;

-- Sessions are read through this view. As text, one that is cut inside a character would fail the
-- whole query, and hide all the others.
CREATE VIEW session_rows AS
SELECT id, owner, busy_worker, CAST(session AS BLOB) AS session, CAST(turns AS BLOB) AS turns
FROM sessions;
