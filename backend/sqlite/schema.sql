CREATE TABLE dedup_records (
	key        TEXT NOT NULL UNIQUE,
	expires_at INTEGER,
	value      BLOB NOT NULL
) STRICT;
CREATE INDEX dedup_records_expiring ON dedup_records (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX dedup_records_listed ON dedup_records (key) WHERE expires_at IS NULL;
CREATE TABLE dedup_fences (latest INTEGER NOT NULL) STRICT;
INSERT INTO dedup_fences VALUES (0);
