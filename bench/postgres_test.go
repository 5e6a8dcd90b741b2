package bench

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func BenchmarkPostgresAcquire(b *testing.B) {
	b.Run("direct", func(b *testing.B) { onPostgres(b, 0, "") })
	b.Run("5ms", func(b *testing.B) { onPostgres(b, 5*time.Millisecond, "") })
	// Statistics from a quiet hour tempt the planner to scan the table, and the plan is then cached.
	b.Run("analyzed", func(b *testing.B) {
		onPostgres(b, 0, `INSERT INTO dedup_records SELECT n, 'v', now() + interval '1 hour' FROM generate_series(1, 10) AS n; ANALYZE dedup_records`)
	})
}

// onPostgres gives the peer the same table and as many connections. Each turn starts with empty tables, and then prepare.
func onPostgres(b *testing.B, delay time.Duration, prepare string) {
	url := testserver.PostgresAt(testserver.Away(b, testserver.StartPostgres(b, testserver.Options{}).Addr, delay))
	g := storetest.Open(b, url)
	pool, err := pgxpool.New(b.Context(), url+"?pool_max_conns=10")
	must(b, err)
	defer pool.Close()
	must(b, errOf(pool.Exec(b.Context(), `CREATE TABLE locks (LIKE dedup_records INCLUDING ALL)`)))

	f := field{b: b, reset: func() { must(b, errOf(pool.Exec(b.Context(), `TRUNCATE locks, dedup_records;`+prepare))) }}
	f.add("INSERT ... ON CONFLICT", func(ctx context.Context, key string) error {
		tag, err := pool.Exec(ctx, `INSERT INTO locks VALUES ($1, $2, now() + interval '1 minute') ON CONFLICT DO NOTHING`, key, []byte(owner()))
		return expect(tag.RowsAffected() == 1, err)
	})
	f.add("Acquire", acquire(g))
	f.compare()
}
