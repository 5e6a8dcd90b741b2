package postgres

import (
	"github.com/jackc/pgx/v5"

	"github.com/dedup/dedup/backend/storekit"
)

// This file has the short form of a round, for the first round of a call that has no company. Its statements do what those of
// batch.go do, without arrays, whose set-up would be most of one call's cost.
//
// It also has no BEGIN and COMMIT, since the server runs statements that are sent together as one transaction. That has the
// session's default isolation. A level above read committed changes no answer: where that would see a concurrent write, it
// fails the transaction. The store then repeats the call in the general form, and keeps to that form from there on.
//
// The settings need a statement of their own, since a statement is planned before it runs.

// hasLoneForm leaves out a Fence, which few calls ask for.
func hasLoneForm(ops []*storekit.Op) bool { return len(ops) == 1 && ops[0].Kind != storekit.Fence }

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
