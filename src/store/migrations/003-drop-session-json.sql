DROP VIEW session_rows;
ALTER TABLE sessions DROP COLUMN session;
ALTER TABLE sessions DROP COLUMN turns;

-- A driven agent reaches the store through its runner, and has no token.
DROP INDEX sessions_by_token;
ALTER TABLE sessions DROP COLUMN agent_token;
