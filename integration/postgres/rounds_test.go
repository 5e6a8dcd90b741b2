package postgres_test

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/postgres"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/storetest"
)

// A roundCounter notes how many statements each transaction has that is sent under its context. That leaves out the purger's.
type roundCounter struct {
	mu    sync.Mutex
	sizes []int
}

type countedKey struct{}

func (c *roundCounter) TraceBatchStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	if ctx.Value(countedKey{}) != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.sizes = append(c.sizes, data.Batch.Len())
	}
	return ctx
}

func (*roundCounter) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}
func (*roundCounter) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData)     {}
func (*roundCounter) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData)     {}
func (*roundCounter) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}

func (c *roundCounter) take() (sizes []int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	sizes, c.sizes = c.sizes, nil
	return sizes
}

func countRounds(t *testing.T, url string) (context.Context, backend.Store, *roundCounter) {
	config, err := pgxpool.ParseConfig(url)
	must(t, err)
	counter := &roundCounter{}
	config.ConnConfig.Tracer = counter
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	must(t, err)
	t.Cleanup(pool.Close)
	store := postgres.New(pool, postgres.Options{})
	t.Cleanup(func() { must(t, store.Close()) })
	must(t, errOf(store.Get(t.Context(), "k"))) // creates the table
	return context.WithValue(t.Context(), countedKey{}, true), store, counter
}

func TestACommonLoneCallIsOneShortTransaction(t *testing.T) {
	t.Parallel()
	url, pool := start(t)
	ctx, store, counter := countRounds(t, url)
	must(t, errOf(pool.Exec(ctx, `INSERT INTO dedup_records VALUES ('expired', 'old', now())`)))
	v, w := []byte("v"), []byte("w")
	want := func(current string, statements int) func([]byte, error) {
		return func(got []byte, err error) {
			t.Helper()
			if sizes := counter.take(); string(got) != current || err != nil || !slices.Equal(sizes, []int{statements}) {
				t.Errorf("the call gave %q and %v after transactions of %v statements, want %q after one of %d", got, err, sizes, current, statements)
			}
		}
	}
	want("v", 2)(store.Create(ctx, "expired", v, time.Hour))
	want("v", 2)(store.Create(ctx, "k", v, time.Hour))
	want("v", 2)(store.Create(ctx, "k", w, time.Hour))
	want("w", 2)(store.Swap(ctx, "k", v, w, time.Hour))
	want("w", 2)(store.Get(ctx, "k"))
	want("", 2)(store.Delete(ctx, "k", w))
}

func TestAStrictDefaultIsolationFailsNoLoneCall(t *testing.T) {
	t.Parallel()
	url, pool := start(t)
	v, w := []byte("v"), []byte("w")
	calls := map[string]func(context.Context, backend.Store, string) ([]byte, error){
		"Create": func(ctx context.Context, s backend.Store, key string) ([]byte, error) {
			return s.Create(ctx, key, w, time.Hour)
		},
		"Swap": func(ctx context.Context, s backend.Store, key string) ([]byte, error) {
			return s.Swap(ctx, key, v, w, time.Hour)
		},
		"Delete": func(ctx context.Context, s backend.Store, key string) ([]byte, error) { return s.Delete(ctx, key, v) },
	}
	for _, level := range []string{"serializable", "repeatable%20read"} {
		for name, call := range calls {
			ctx, store, counter := countRounds(t, url+"?default_transaction_isolation="+level)
			key := name + level[:1]
			// A Create waits only for a row that seems to have expired.
			lifetime := time.Hour
			if name == "Create" {
				lifetime = 0
			}
			rival := rivalFor(t, pool, key, lifetime)
			var wg sync.WaitGroup
			wg.Go(func() {
				if current, err := call(ctx, store, key); string(current) != "rival" {
					t.Errorf("under %s, %s = %q, %v", level, name, current, err)
				}
			})
			testserver.Eventually(t, "the call to wait", func() error {
				return pool.QueryRow(ctx, `SELECT FROM pg_locks WHERE locktype = 'transactionid' AND NOT granted`).Scan()
			})
			must(t, rival.Commit(ctx))
			wg.Wait()

			counter.take()
			must(t, errOf(store.Create(ctx, key, v, time.Hour)))
			if sizes := counter.take(); !slices.Equal(sizes, []int{4}) {
				t.Errorf("after that, a Create had transactions of %v statements, want one with BEGIN and COMMIT", sizes)
			}
		}
	}
}

// rivalFor stores "v" under key, and returns an open transaction that has replaced it. No purger can come in between.
func rivalFor(t *testing.T, pool *pgxpool.Pool, key string, lifetime time.Duration) pgx.Tx {
	ctx := t.Context()
	rival, err := pool.Begin(ctx)
	must(t, err)
	t.Cleanup(func() { _ = rival.Rollback(context.Background()) })
	testserver.Eventually(t, "the row to be replaced", func() error {
		must(t, errOf(pool.Exec(ctx, `INSERT INTO dedup_records VALUES ($1, 'v', now() + $2)`, key, lifetime)))
		return rival.QueryRow(ctx, `UPDATE dedup_records SET value = 'rival', expires_at = now() + interval '1 hour' WHERE key = $1 RETURNING 1`, key).Scan(new(int))
	})
	return rival
}

// The keys of a batch are searched by halves, so the client and the server must agree on their order.
func TestEachSwapOfABatchGetsItsOwnValue(t *testing.T) {
	t.Parallel()
	url, pool := start(t)
	// A table that was made by hand may sort as a dictionary does.
	must(t, errOf(pool.Exec(t.Context(), `CREATE TABLE dedup_records (key text COLLATE "en-x-icu" PRIMARY KEY, value bytea NOT NULL, expires_at timestamptz NOT NULL)`)))
	ctx, store, counter := countRounds(t, url)
	var creates, swaps []dispatch.Op
	for _, key := range strings.Fields("b B a_ a- a. a: a A Z z 9 10 aB Ab ab") {
		creates = append(creates, dispatch.Op{Kind: dispatch.Create, Key: key, Value: []byte("v"), TTL: time.Hour})
		swaps = append(swaps, dispatch.Op{Kind: dispatch.Swap, Key: key, Old: []byte("v"), Value: []byte(key), TTL: time.Hour})
	}
	send := batchtest.To(store)
	for _, call := range append(send(ctx, creates...), send(ctx, swaps...)...) {
		must(t, call.Err)
	}
	var right int
	must(t, pool.QueryRow(ctx, `SELECT count(*) FROM dedup_records WHERE value = key::bytea`).Scan(&right))
	if rounds := len(counter.take()); right != len(swaps) || rounds != 2 {
		t.Errorf("%d of %d records have their values, after %d transactions", right, len(swaps), rounds)
	}
}

func TestLargeValuesUseLZ4WhereTheServerHasIt(t *testing.T) {
	t.Parallel()
	addr := testserver.StartPostgres(t, testserver.Options{}).Addr
	admin := connect(t, testserver.PostgresAt(addr))
	var hasLZ4 bool
	must(t, admin.QueryRow(t.Context(), `SELECT EXISTS (SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals))`).Scan(&hasLZ4))
	if !hasLZ4 {
		t.Skip("this server has no LZ4")
	}
	large := bytes.Repeat([]byte("large "), 1000)
	// The proxy has the server see a method or a setting that it does not know.
	for i, c := range []struct{ asked, seen, want string }{
		{"'lz4'", "'lz4'", "lz4"},
		{"'lz4'", "'lz0'", "pglz"},
		{"default_toast", "default_roast", "pglz"},
	} {
		proxy := testserver.NewProxy(t, addr)
		var requests atomic.Int32
		proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
			requests.Add(int32(bytes.Count(request, []byte(c.asked))))
			return bytes.ReplaceAll(request, []byte(c.asked), []byte(c.seen))
		})
		store := storetest.OpenStore(t, patient(testserver.PostgresAt(proxy.Addr)+"?sslmode=disable&default_query_exec_mode=exec"))
		for j := range 3 {
			key := fmt.Sprint("k", i, "-", j)
			must(t, errOf(store.Create(t.Context(), key, large, time.Hour)))
			var method string
			must(t, admin.QueryRow(t.Context(), `SELECT pg_column_compression(value) FROM dedup_records WHERE key = $1`, key).Scan(&method))
			if method != c.want {
				t.Errorf("with %s, the server used %s", c.seen, method)
			}
		}
		if c.want != "lz4" && requests.Load() != 1 {
			t.Errorf("the store asked %d times for %s", requests.Load(), c.seen)
		}
	}
}
