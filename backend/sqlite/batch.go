package sqlite

import (
	"context"
	"time"

	"github.com/dedup/dedup/backend/internal/sqlstore"
	"github.com/dedup/dedup/backend/storekit"
)

// A record is a row of dedup_records. Its expiry is in Unix microseconds, or NULL while the record is in a list.
//
// In these statements ?1 is the key, ?2 the time, ?3 the old value, ?4 the new value and ?5 its expiry.
// With OR ROLLBACK, SQLite need not copy each page that it changes so as to undo one statement alone.
const (
	isLive    = `key = ?1 AND (expires_at > ?2 OR expires_at IS NULL)`
	oldStands = isLive + ` AND value = ?3`

	selectRecord = `SELECT value FROM dedup_records WHERE ` + isLive
	createRecord = `INSERT OR ROLLBACK INTO dedup_records (key, value, expires_at) VALUES (?1, ?4, ?5)
		ON CONFLICT (key) DO UPDATE SET value = ?4, expires_at = ?5 WHERE expires_at <= ?2`
	swapRecord   = `UPDATE OR ROLLBACK dedup_records SET value = ?4, expires_at = ?5 WHERE ` + oldStands
	deleteRecord = `DELETE FROM dedup_records WHERE ` + oldStands

	// The counter keeps fences rising when the clock steps back. The time does so when an older copy of the file is restored.
	raiseFence = `UPDATE dedup_fences SET latest = max(latest + 1, ?2)
		WHERE EXISTS (SELECT 1 FROM dedup_records WHERE ` + oldStands + `) RETURNING latest`
)

// answer applies ops in one transaction. If it fails, the answers that it has set are void.
func (db *database) answer(ctx context.Context, ops []*storekit.Op) error {
	return db.transact(ctx, func(now int64) error {
		changesBefore := db.conn.TotalChanges()
		for _, op := range ops {
			op.Err = db.apply(op, now)
			if op.Err != nil {
				return op.Err
			}
		}
		// A batch that has written nothing purges nothing. It then need not wait for the disk, and works on a full one.
		written := db.conn.TotalChanges() - changesBefore
		if written == 0 {
			return nil
		}
		_, err := db.purge(now, purgedPerWrite*int(written))
		return err
	})
}

func (db *database) apply(op *storekit.Op, now int64) error {
	switch op.Kind {
	case storekit.Create:
		return db.write(op, now, createRecord, op.Key, now, nil, op.Value, expiryOf(op, now))
	case storekit.Swap:
		return db.write(op, now, swapRecord, op.Key, now, op.Old, op.Value, expiryOf(op, now))
	case storekit.Delete:
		return db.write(op, now, deleteRecord, op.Key, now, op.Old)
	case storekit.Fence:
		return db.conn.query(raiseFence, func(r row) { op.Fence = uint64(r.ColumnInt64(0)) }, op.Key, now, op.Old)
	default:
		return db.read(op, now)
	}
}

// write runs a conditional statement, and answers op with the value that stands afterwards.
func (db *database) write(op *storekit.Op, now int64, statement string, args ...any) error {
	if err := db.conn.run(statement, args...); err != nil {
		return err
	}
	if db.conn.Changes() == 0 {
		return db.read(op, now)
	}
	op.Current = op.Value
	return nil
}

func (db *database) read(op *storekit.Op, now int64) error {
	op.Current = nil
	return db.conn.query(selectRecord, func(r row) { op.Current = r.ColumnBlob(0, nil) }, op.Key, now)
}

// expiryOf returns nil for a record in a list.
func expiryOf(op *storekit.Op, now int64) any {
	if sqlstore.IsListed(op.Key, op.TTL) {
		return nil
	}
	// The time and the TTL have each been rounded down, and a record must never expire early.
	const rounding = 2
	return now + int64(op.TTL/time.Microsecond) + rounding
}

// Without the hint, SQLite may take the index of all keys, whose range also has the list's finished records.
const selectPage = `SELECT key FROM dedup_records INDEXED BY dedup_records_listed
	WHERE expires_at IS NULL AND key > ?1 AND key < ?2 ORDER BY key LIMIT ?3`

// queryPage is a [sqlstore.PageQuery], whose cursor is the last key of the page before.
// It needs no write lock, since the time does not matter to a record in a list.
func (db *database) queryPage(ctx context.Context, list, cursor string) (keys []string, next string, err error) {
	after, before := max(list+"/", cursor), list+"0" // 0 is the character that follows the slash
	err = db.use(ctx, func() error {
		return db.whenFree(ctx, func() error {
			keys = nil
			return db.conn.query(selectPage, func(r row) { keys = append(keys, r.ColumnText(0)) }, after, before, int64(sqlstore.PageSize))
		})
	})
	if len(keys) == sqlstore.PageSize {
		next = keys[len(keys)-1]
	}
	return keys, next, err
}
