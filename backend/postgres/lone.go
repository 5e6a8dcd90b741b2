package postgres

import (
	"github.com/jackc/pgx/v5"

	"github.com/dedup/dedup/backend/storekit"
)

// This file has the short form of a round, for the first round of a call that has no company. Its statements do what those of
// batch.go do, without arrays, whose set-up would be most of one call's cost.

// isLone reports whether the round has the short form. That leaves out a Fence, which few calls ask for.
func (r *round) isLone() bool {
	return len(r.ops) == 1 && !r.readsAll && r.ops[0].Kind != storekit.Fence
}

func (r *round) queueLone(b *pgx.Batch, op *storekit.Op) {
	if r.readsApart(op) {
		b.Queue(readOne, op.Key).Query(r.scanRows)
	}
	if op.Patch != nil {
		r.queuePatch(b, op)
		return
	}
	switch op.Kind {
	case storekit.Create:
		b.Queue(createOne, op.Key, op.Value, millis(op.TTL), positionOf(op.Key, op.TTL)).Query(r.scanCreates)
	case storekit.Swap:
		b.Queue(swapOne, op.Key, op.Value, millis(op.TTL), positionOf(op.Key, op.TTL), op.Old).Query(r.scanActions)
	case storekit.Delete:
		b.Queue(removeOne, op.Key, op.Old).Query(r.scanActions)
	default: // A Get only reads.
	}
}

const removeOne = `DELETE FROM dedup_records WHERE key = $1 AND value = $2::bytea AND expires_at > clock_timestamp() RETURNING key, 0, ''`

var (
	expiryOfOne = expiryOf("$3::bigint", "$4::timestamptz")

	readOne   = readWhere + `key = $1`
	createOne = createStatement(`key = $1::text`, `SELECT $1::text, $2::bytea, `+expiryOfOne+` WHERE NOT EXISTS (TABLE live)`)
	swapOne   = `UPDATE dedup_records AS r SET value = $2::bytea, expires_at = ` + expiryOfOne + `
		WHERE key = $1 AND value = $5::bytea AND expires_at > clock_timestamp()` + swapped
)
