package postgres

import (
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/standby"
)

// This file has the general form of a round, which serves any number of calls.

// columns holds the arguments of the calls of one kind.
type columns struct {
	keys         []string
	olds, values [][]byte
	ttls         []int64
	positions    []pgtype.Timestamptz
}

func (r *round) queueBatch(b *pgx.Batch) {
	var keys []string // to read
	var patches []*storekit.Op
	var byKind [storekit.Fence + 1]columns
	for _, op := range r.ops {
		if r.readsApart(op) {
			keys = append(keys, op.Key)
		}
		if op.Kind == storekit.Delete {
			// A Delete that finds no row may be the retry of a Delete that the standby lacks. The first round answers no such call.
			r.flush = r.flush || r.readsAll
		}
		if op.Patch != nil {
			patches = append(patches, op)
			continue
		}
		c := &byKind[op.Kind]
		c.keys = append(c.keys, op.Key)
		c.olds = append(c.olds, op.Old)
		c.values = append(c.values, op.Value)
		c.ttls = append(c.ttls, millis(op.TTL))
		c.positions = append(c.positions, positionOf(op.Key, op.TTL))
	}

	if len(keys) > 0 {
		if r.readsAll {
			b.Queue(expire, keys)
		}
		b.Queue(read, keys).Query(r.scanRows)
	}
	// Creates come last, since in a large batch they are the calls that wait for other transactions' locks.
	if c := byKind[storekit.Swap]; c.keys != nil {
		b.Queue(swap, c.keys, c.olds, c.values, c.ttls, c.positions).Query(r.scanActions)
	}
	if c := byKind[storekit.Delete]; c.keys != nil {
		b.Queue(remove, c.keys, c.olds).Query(r.scanActions)
	}
	for _, op := range patches {
		r.queuePatch(b, op)
	}
	if c := byKind[storekit.Fence]; c.keys != nil {
		b.Queue(fence, c.keys, c.olds).Query(r.scanActions)
	}
	if c := byKind[storekit.Create]; c.keys != nil {
		b.Queue(create, c.keys, c.values, c.ttls, c.positions).Query(r.scanCreates)
	}
	if r.flush {
		b.Queue(addScratch)
		b.Queue(removeScratch)
	}
}

// Each statement takes arrays, with one element for each call. None of them joins the arrays to the table, because a plan
// that was cached while the table was small would go on scanning it. They use ANY, or a subquery with a lock.
// The planner must run such a subquery once for each element, and with enable_seqscan off it uses the index.
const (
	// A plan that is not generic would be made anew for each batch.
	configureBatch = configure + `, set_config('plan_cache_mode', 'force_generic_plan', true)`

	// A key counts as absent only once its expired row is gone. If the row stayed, a Swap that
	// saw it just before its expiry could revive it.
	expire = `DELETE FROM dedup_records WHERE key = ANY ($1) AND expires_at <= clock_timestamp()`

	lockOld = `SELECT FROM dedup_records WHERE key = op.key AND value = op.old AND expires_at > clock_timestamp()`

	// ofRow picks the element of an array that belongs to the row's key. width_bucket is a binary search of the sorted keys.
	ofRow = `[width_bucket(key COLLATE "C", $1::text[])]`

	remove = `DELETE FROM dedup_records WHERE key = ANY (ARRAY (
		SELECT op.key FROM unnest($1::text[], $2::bytea[]) AS op (key, old) WHERE EXISTS (` + lockOld + ` FOR UPDATE)))
		RETURNING key, 0, ''`

	// The lock keeps the key's next holder from getting its fence first. It also makes the commit wait for the standby.
	fence = `SELECT op.key, nextval('dedup_fences'), ''
		FROM unnest($1::text[], $2::bytea[]) AS op (key, old) WHERE EXISTS (` + lockOld + ` FOR SHARE)`

	// A commit waits for the standby only if it wrote. So these insert a row whose key is no valid store key, and delete it again.
	addScratch    = `INSERT INTO dedup_records (key, value, expires_at) SELECT '-' || pg_backend_pid(), '', now() WHERE ` + standby.IsAwaited
	removeScratch = `DELETE FROM dedup_records WHERE key = '-' || pg_backend_pid()`
)

var (
	read = readWhere + `key = ANY ($1)`

	create = createStatement(`key = ANY ($1::text[])`, `SELECT op.key, op.value, `+expiryOf("op.ttl", "op.list_position")+`
		FROM unnest($1::text[], $2::bytea[], $3::bigint[], $4::timestamptz[]) AS op (key, value, ttl, list_position)
		WHERE op.key NOT IN (SELECT key FROM live)`)

	// An UPDATE visits each row once, where a lock and then an insert would visit it three times.
	swap = `UPDATE dedup_records AS r SET value = ($3::bytea[])` + ofRow + `,
			expires_at = ` + expiryOf(`($4::bigint[])`+ofRow, `($5::timestamptz[])`+ofRow) + `
		WHERE key = ANY ($1::text[]) AND value = ($2::bytea[])` + ofRow + ` AND expires_at > clock_timestamp()` + swapped
)
