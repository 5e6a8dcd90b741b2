CREATE TABLE IF NOT EXISTS dedup_inbox (
	key_hash   bytea PRIMARY KEY,
	claimed_at timestamptz NOT NULL DEFAULT now()
);
ALTER TABLE dedup_inbox
	ADD COLUMN IF NOT EXISTS fingerprint bytea,
	ADD COLUMN IF NOT EXISTS result      bytea;
CREATE INDEX IF NOT EXISTS dedup_inbox_claimed_at ON dedup_inbox (claimed_at);
-- Supabase grants new tables to the roles of its public API. This is on one line for migration tools that split a file at line ends.
DO $close$ DECLARE api name; BEGIN FOR api IN SELECT rolname FROM pg_roles WHERE rolname IN ('anon', 'authenticated') AND rolname <> current_user LOOP EXECUTE format('REVOKE ALL ON dedup_inbox FROM %I', api); END LOOP; END $close$;
