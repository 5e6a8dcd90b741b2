package postgres_test

import (
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// A snapshot keeps the index entries of deleted rows, which each batch could walk over again.
func TestPurgeBesideASnapshotReadsInProportion(t *testing.T) {
	t.Parallel()
	const rows = 50_000
	ctx := t.Context()
	url, pool := start(t)
	must(t, storetest.OpenStore(t, url).Close()) // creates the table
	must(t, errOf(pool.Exec(ctx, `INSERT INTO dedup_records
		SELECT n, 'v', now() - n / 7 * interval '1 ms' FROM generate_series(1, $1::int) AS n`, rows)))
	backup, err := pool.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
	must(t, err)
	defer func() { _ = backup.Rollback(ctx) }()
	must(t, errOf(backup.Exec(ctx, `SELECT FROM dedup_records LIMIT 1`)))

	store := storetest.OpenStore(t, url)
	testserver.Eventually(t, "the purger", func() error {
		return pool.QueryRow(ctx, `SELECT WHERE (SELECT count(value) FROM dedup_records) = 0`).Scan()
	})
	must(t, store.Close()) // a session reports its statistics when it ends
	var deleted, entriesRead int
	testserver.Eventually(t, "the statistics", func() error {
		must(t, pool.QueryRow(ctx, `SELECT pg_stat_get_tuples_deleted('dedup_records'::regclass),
			pg_stat_get_tuples_returned('dedup_records_expires_at'::regclass)`).Scan(&deleted, &entriesRead))
		if deleted < rows {
			return fmt.Errorf("they show %d deleted rows", deleted)
		}
		return nil
	})
	t.Logf("read %d index entries for %d rows", entriesRead, rows)
	// Batches that run at once pass over each other's rows.
	if entriesRead > 10*rows {
		t.Fail()
	}
}
