CREATE TABLE IF NOT EXISTS dedup_records (
	key        text COLLATE "C" PRIMARY KEY,
	value      bytea NOT NULL,
	expires_at timestamptz NOT NULL
);
CREATE INDEX IF NOT EXISTS dedup_records_expires_at ON dedup_records (expires_at);
CREATE SEQUENCE IF NOT EXISTS dedup_fences;
-- Supabase grants new tables to the roles of its public API. This is on one line for migration tools that split a file at line ends.
DO $close$ DECLARE api name; BEGIN FOR api IN SELECT rolname FROM pg_roles WHERE rolname IN ('anon', 'authenticated') AND rolname <> current_user LOOP EXECUTE format('REVOKE ALL ON dedup_records, dedup_fences FROM %I', api); END LOOP; END $close$;
