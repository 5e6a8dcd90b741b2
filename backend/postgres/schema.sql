CREATE TABLE IF NOT EXISTS dedup_records (
	key        text COLLATE "C" PRIMARY KEY,
	value      bytea NOT NULL,
	expires_at timestamptz NOT NULL
);
CREATE INDEX IF NOT EXISTS dedup_records_expires_at ON dedup_records (expires_at);
CREATE SEQUENCE IF NOT EXISTS dedup_fences;
