package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// A postgresField has a server of its own and a Guard. The peer gets the same table, and as many connections.
type postgresField struct {
	field
	guard *dedup.Guard
	pool  *pgxpool.Pool
}

// onPostgres has each turn start with empty tables.
func onPostgres(b *testing.B, delay time.Duration) *postgresField {
	url := testserver.PostgresAt(testserver.Away(b, testserver.StartPostgres(b, testserver.Options{}).Addr, delay))
	pool, err := pgxpool.New(b.Context(), url+"?pool_max_conns=10")
	must(b, err)
	b.Cleanup(pool.Close)
	f := &postgresField{field: field{b: b}, guard: storetest.Open(b, url), pool: pool}
	f.exec(`CREATE TABLE locks (LIKE dedup_records INCLUDING ALL)`)
	f.reset = func() { f.exec(`TRUNCATE locks, dedup_records`) }
	return f
}

func (f *postgresField) exec(statements string) {
	must(f.b, errOf(f.pool.Exec(f.b.Context(), statements)))
}

func (f *postgresField) insert(ctx context.Context, key string, value []byte) (won bool, err error) {
	tag, err := f.pool.Exec(ctx, `INSERT INTO locks VALUES ($1, $2, now() + interval '1 minute') ON CONFLICT DO NOTHING`, key, value)
	return tag.RowsAffected() == 1, err
}

// do is the hand-written Do: an INSERT, and then an UPDATE with the result or a SELECT of it.
func (f *postgresField) do(ctx context.Context, key string, result []byte) (ran bool, value []byte, err error) {
	me := []byte(owner())
	won, err := f.insert(ctx, key, me)
	if err != nil {
		return false, nil, err
	}
	if !won {
		err = f.pool.QueryRow(ctx, `SELECT value FROM locks WHERE key = $1`, key).Scan(&value)
		return false, value, err
	}
	tag, err := f.pool.Exec(ctx, `UPDATE locks SET value = $3, expires_at = now() + interval '1 day' WHERE key = $1 AND value = $2`, key, me, result)
	return true, result, expect(tag.RowsAffected() == 1, err)
}

func BenchmarkPostgresAcquire(b *testing.B) {
	compare := func(f *postgresField) {
		f.add("INSERT ... ON CONFLICT", func(ctx context.Context, key string) error { return expect(f.insert(ctx, key, []byte(owner()))) })
		f.add("Acquire", acquire(f.guard))
		f.compare()
	}
	b.Run("direct", func(b *testing.B) { compare(onPostgres(b, 0)) })
	b.Run("5ms", func(b *testing.B) { compare(onPostgres(b, 5*time.Millisecond)) })
	// Statistics from a quiet hour tempt the planner to scan the table, and the plan is then cached.
	b.Run("analyzed", func(b *testing.B) {
		f := onPostgres(b, 0)
		f.reset = func() {
			f.exec(`TRUNCATE locks, dedup_records;
				INSERT INTO dedup_records SELECT n, 'v', now() + interval '1 hour' FROM generate_series(1, 10) AS n; ANALYZE dedup_records`)
		}
		compare(f)
	})
}

func BenchmarkPostgresDo(b *testing.B) {
	large := []byte(incompressible(100_000))
	for _, c := range []struct {
		name        string
		delay       time.Duration
		result      []byte
		replays     float64 // the share of the calls whose key is done
		mostCallers int
	}{
		{name: "first", result: result},
		{name: "replay", result: result, replays: 1},
		{name: "mixed", result: result, replays: 0.5},
		{name: "5ms", result: result, delay: 5 * time.Millisecond},
		{name: "100KB", result: large, mostCallers: 8},
		{name: "100KB-replay", result: large, replays: 1, mostCallers: 8},
	} {
		b.Run(c.name, func(b *testing.B) {
			f := onPostgres(b, c.delay)
			f.mostCallers = c.mostCallers
			var done []string
			if c.replays > 0 {
				f.reset = nil
				for i := range min(5000, 10_000_000/len(c.result)) {
					done = append(done, fmt.Sprint("done-", i))
				}
			}
			add := func(name string, do func(ctx context.Context, key string) (ran bool, value []byte, err error)) {
				storetest.InBulk(b, len(done), func(i int) error {
					ran, _, err := do(b.Context(), done[i])
					return expect(ran, err)
				})
				f.add(name, func(ctx context.Context, key string) error {
					isReplay := rand.Float64() < c.replays
					if isReplay {
						key = done[rand.N(len(done))]
					}
					ran, value, err := do(ctx, key)
					return expect(ran != isReplay && len(value) == len(c.result), err)
				})
			}
			add("INSERT, then UPDATE or SELECT", func(ctx context.Context, key string) (bool, []byte, error) { return f.do(ctx, key, c.result) })
			add("Do", func(ctx context.Context, key string) (bool, []byte, error) {
				r, err := dedup.Do(ctx, f.guard, key, func(context.Context) ([]byte, error) { return c.result, nil })
				return r.Ran, r.Value, expect(r.RecordErr == nil, err)
			})
			f.compare()
		})
	}
}
