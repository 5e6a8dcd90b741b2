package sqlite

import (
	"context"
)

const (
	// purgedPerWrite is how many expired rows a batch deletes for each row that it writes.
	// So under any load, expired rows go faster than new ones come.
	purgedPerWrite = 2
	// idlePurgeRows is how many rows a transaction of the background purge deletes. That purge clears what is left when the load ends.
	idlePurgeRows = 256
	// maxPurgeBytes keeps a purge of large values from holding the write lock for long. It is more than a batch can write.
	maxPurgeBytes = 4 << 20

	selectExpired = `SELECT rowid, length(value) FROM dedup_records WHERE expires_at <= ?1 ORDER BY expires_at`
	deleteRow     = `DELETE FROM dedup_records WHERE rowid = ?1`
)

// purge deletes the rows that expired first, and reports whether it has stopped at a limit. It needs a transaction.
func (db *database) purge(now int64, maxRows int) (more bool, err error) {
	var ids []int64
	bytes := 0
	err = db.conn.queryWhile(selectExpired, func(r row) bool {
		ids = append(ids, r.ColumnInt64(0))
		bytes += r.ColumnInt(1)
		more = len(ids) >= maxRows || bytes >= maxPurgeBytes
		return !more
	}, now)
	if err != nil {
		return false, err
	}
	for _, id := range ids {
		if err := db.conn.run(deleteRow, id); err != nil {
			return false, err
		}
	}
	return more, nil
}

// purgeStep is a [sqlstore.PurgeStep]. It needs no position, since SQLite keeps nothing of a deleted row in an index.
func (db *database) purgeStep(ctx context.Context, _ struct{}, _ int) (_ struct{}, more bool) {
	err := db.transact(ctx, func(now int64) (err error) {
		more, err = db.purge(now, idlePurgeRows)
		return err
	})
	return struct{}{}, more && err == nil
}
