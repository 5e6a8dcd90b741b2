package postgres

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/sqlstore"
)

// A record in a list has an expiry that no TTL reaches, and that depends only on its key. That expiry is its position:
//
//	the year 3000 + (16 bits of the list's hash, and then 40 bits of the key's hash) microseconds
//
// So a list is a range of the index on expires_at, which has no record that expires, and a position is a cursor.
// A Swap from Forever to Forever changes no indexed column, and can be a heap-only update.
//
// One expiry for all, such as 'infinity', would have each page read and sort the whole list, since the index lacks the
// key. It would also keep the entries of records that have left the list until a vacuum. A scan marks such entries as dead,
// but only an insert into the same page of the index removes them. The hash spreads the inserts over all pages of the range.
//
// Positions are part of the stored format.
const (
	firstPosition = 32_503_680_000_000_000 // 3000-01-01 UTC, in microseconds since 1970
	keyHashBits   = 40
	listHashBits  = 16
)

func hashOf(text string, bits int) int64 {
	sum := sha256.Sum256([]byte(text))
	return int64(binary.BigEndian.Uint64(sum[:]) >> (64 - bits)) //nolint:gosec // the shift clears the sign
}

// rangeOf returns the first and the last position of a list. Lists can share a range.
func rangeOf(list string) (first, last int64) {
	first = firstPosition + hashOf(list, listHashBits)<<keyHashBits
	return first, first + 1<<keyHashBits - 1
}

// positionOf returns the expiry of a record that a write puts in a list, and NULL for any other.
func positionOf(key string, ttl time.Duration) pgtype.Timestamptz {
	if !sqlstore.IsListed(key, ttl) {
		return pgtype.Timestamptz{}
	}
	list, _ := backend.ListOf(key)
	first, _ := rangeOf(list)
	return pgtype.Timestamptz{Time: time.UnixMicro(first + hashOf(key, keyHashBits)), Valid: true}
}

const (
	// These settings leave the planner only a plain scan of the index, whatever its statistics say. A bitmap scan would mark no
	// entries as dead. A plan that is not generic would be made anew for each page, and might read the index to make its estimate.
	configureList = `SELECT set_config('lock_timeout', $1, true), set_config('plan_cache_mode', 'force_generic_plan', true),
		set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true), set_config('enable_sort', 'off', true)`
)

// The query has no condition on the key. That would tempt the planner with the primary key, which also has the finished records.
var selectPage = `SELECT key, expires_at FROM dedup_records WHERE expires_at BETWEEN $1 AND $2
	ORDER BY expires_at LIMIT ` + strconv.Itoa(sqlstore.PageSize)

// List implements [backend.Lister].
func (s *Store) List(ctx context.Context, list, cursor string) (keys []string, next string, err error) {
	return s.lister.List(ctx, list, cursor)
}

// A listedRow is a row of selectPage.
type listedRow struct {
	Key      string
	Position time.Time
}

// queryPage is a [sqlstore.PageQuery]. It need not wait for the standby, since only a read of the record says what a key stands for.
func (s *Store) queryPage(ctx context.Context, list, cursor string) (keys []string, next string, err error) {
	from, last := rangeOf(list)
	if cursor != "" {
		position, err := strconv.ParseInt(cursor, 10, 64)
		if err != nil || position < from || position > last {
			return nil, "", fmt.Errorf("%w: the cursor is not one of this list", backend.ErrInvalid)
		}
		from = position
	}
	var found []listedRow
	err = s.withTable(ctx, func(conn *pgxpool.Conn) error {
		var b pgx.Batch
		b.Queue(begin)
		b.Queue(configureList, strconv.FormatInt(loneLockTimeout(ctx).Milliseconds(), 10))
		b.Queue(requireWritable)
		b.Queue(selectPage, time.UnixMicro(from), time.UnixMicro(last)).Query(func(rows pgx.Rows) (err error) {
			found, err = pgx.CollectRows(rows, pgx.RowToStructByPos[listedRow])
			return err
		})
		b.Queue("COMMIT")
		return sendTransaction(ctx, conn, &b)
	})
	if err != nil {
		return nil, "", err
	}
	prefix := list + "/"
	for _, row := range found {
		if strings.HasPrefix(row.Key, prefix) {
			keys = append(keys, row.Key)
		}
	}
	if len(found) == sqlstore.PageSize {
		// The next page begins at this page's last position and not after it, since two keys can have the same one.
		next = strconv.FormatInt(found[len(found)-1].Position.UnixMicro(), 10)
	}
	return keys, next, nil
}
