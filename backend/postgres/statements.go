package postgres

import (
	"github.com/dedup/dedup/internal/pgsafe"
	"github.com/dedup/dedup/internal/standby"
)

// Each statement takes arrays, with one element for each call. None of them joins the table: a plan
// that was cached while the table was small would go on scanning it. A subquery with a lock
// or an OFFSET is run for each element instead, and with enable_seqscan off, through the index.
const (
	// A stricter default isolation would fail a whole batch for one rival's write.
	begin = `BEGIN ISOLATION LEVEL READ COMMITTED`

	// These last for the transaction. The server must not keep a cancelled wait for the standby to itself.
	configure = `SELECT set_config('lock_timeout', $1, true), set_config('client_min_messages', 'warning', true),
		set_config('enable_seqscan', 'off', true), set_config('plan_cache_mode', 'force_generic_plan', true), ` + pgsafe.RaiseCommit

	// A key counts as absent only once its expired row is gone. Left standing, the row could be
	// revived by a Swap that saw it just in time.
	expire = `DELETE FROM dedup_records WHERE key = ANY ($1) AND expires_at <= clock_timestamp()`

	insert = `INSERT INTO dedup_records AS r (key, value, expires_at)
		SELECT op.key, op.value, clock_timestamp() + op.ttl * interval '1 millisecond'`
	overwrite = `ON CONFLICT (key) DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at`
	lockOld   = `SELECT FROM dedup_records WHERE key = op.key AND value = op.old AND expires_at > clock_timestamp()`

	remove = `DELETE FROM dedup_records WHERE key = ANY (ARRAY (
		SELECT op.key FROM unnest($1::text[], $2::bytea[]) AS op (key, old) WHERE EXISTS (` + lockOld + ` FOR UPDATE)))
		RETURNING key, 0, ''`

	// The lock keeps a successor from drawing its number first, and has the commit wait for the standby.
	fence = `SELECT op.key, nextval('dedup_fences'), ''
		FROM unnest($1::text[], $2::bytea[]) AS op (key, old) WHERE EXISTS (` + lockOld + ` FOR SHARE)`

	// A commit waits for the standby only if it wrote. So this writes a row that is no key's, and takes it back.
	addScratch    = `INSERT INTO dedup_records (key, value, expires_at) SELECT '-' || pg_backend_pid(), '', now() WHERE ` + standby.IsAwaited
	removeScratch = `DELETE FROM dedup_records WHERE key = '-' || pg_backend_pid()`
)

var (
	read = `SELECT key, value, expires_at <= clock_timestamp(), ` + standby.Select("xmin") + ` FROM dedup_records WHERE key = ANY ($1)`

	// Like remove and fence, these two return a row for each call that acted: its key, fence and evidence.
	acted = ` RETURNING key, 0, ` + standby.Select("xmin")

	// A conflict locks the row, which is a write. The first condition spares an ordinary duplicate that flush.
	create = insert + ` FROM unnest($1::text[], $2::bytea[], $3::bigint[]) AS op (key, value, ttl)
		WHERE NOT EXISTS (SELECT FROM dedup_records WHERE key = op.key AND expires_at > clock_timestamp() OFFSET 0)
		` + overwrite + ` WHERE r.expires_at <= clock_timestamp()` + acted

	// The row is locked, so the insert is sure to conflict with it.
	swap = insert + ` FROM unnest($1::text[], $2::bytea[], $3::bytea[], $4::bigint[]) AS op (key, old, value, ttl)
		WHERE EXISTS (` + lockOld + ` FOR UPDATE) ` + overwrite + acted
)
