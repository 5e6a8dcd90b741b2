package postgres

import (
	"github.com/jackc/pgx/v5"

	"github.com/dedup/dedup/backend/internal/sqlstore"
	"github.com/dedup/dedup/backend/storekit"
)

// queuePatch gives a call that has a patch a statement of its own, in either form of a round. The value is large, so to share one would save little.
func (r *round) queuePatch(b *pgx.Batch, op *storekit.Op) {
	if op.Kind == storekit.Delete {
		b.Queue(removeByHead, op.Key, op.Old).Query(r.scanActions)
		return
	}
	var starts, lengths []int
	var inserts [][]byte
	for _, segment := range sqlstore.SegmentsOf(op) {
		starts = append(starts, segment.Start)
		lengths = append(lengths, segment.Length)
		inserts = append(inserts, segment.Insert)
	}
	b.Queue(patchOne, op.Key, op.Old, millis(op.TTL), positionOf(op.Key, op.TTL), op.Value, starts, lengths, inserts).Query(r.scanActions)
}

const (
	hasHead = `key = $1 AND substring(value FOR length($2::bytea)) = $2::bytea AND expires_at > clock_timestamp()`

	removeByHead = `DELETE FROM dedup_records WHERE ` + hasHead + ` RETURNING key, 0, ''`
)

var patchOne = `UPDATE dedup_records AS r SET expires_at = ` + expiryOfOne + `, value = $5::bytea || (
		SELECT string_agg(substring(r.value FROM s.start FOR s.length) || s.inserted, ''::bytea ORDER BY s.number)
		FROM unnest($6::int[], $7::int[], $8::bytea[]) WITH ORDINALITY AS s (start, length, inserted, number))
	WHERE ` + hasHead + swapped
