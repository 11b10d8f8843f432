-- The vectors with which documents are found by meaning. All of them can be made again from the texts.

-- The model that has made a partition's vectors, and the first document that it has yet to read.
ALTER TABLE search_shelves ADD COLUMN vector_model BIGINT NOT NULL DEFAULT 0;
ALTER TABLE search_shelves ADD COLUMN vector_next BIGINT NOT NULL DEFAULT 0;

CREATE TABLE search_vectors (
    shelf  BIGINT NOT NULL,
    number BIGINT NOT NULL,
    vector BYTEA  NOT NULL, -- one byte for each component
    PRIMARY KEY (shelf, number)
) /* clustered */;

-- For each document of a block: its place in the block, and then one bit for each component.
CREATE TABLE search_sketches (
    shelf    BIGINT NOT NULL,
    block    BIGINT NOT NULL,
    sketches BYTEA  NOT NULL,
    PRIMARY KEY (shelf, block)
);
