-- Finds a user's token by its name. A fleet may have one for each of thousands of workers.
CREATE INDEX tokens_by_name ON tokens (owner, name);
