package postgres_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/postgres"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/internal/dispatch"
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
	// Three of the statements are BEGIN, the settings and COMMIT.
	want("v", 4)(store.Create(ctx, "expired", v, time.Hour))
	want("v", 4)(store.Create(ctx, "k", v, time.Hour))
	want("v", 4)(store.Create(ctx, "k", w, time.Hour))
	want("w", 4)(store.Swap(ctx, "k", v, w, time.Hour))
	want("w", 4)(store.Get(ctx, "k"))
	want("", 4)(store.Delete(ctx, "k", w))
}

// Each serializable read takes an entry in a table that the whole server shares, and keeps it while an older transaction
// is open. Once that table is full, the user's own queries fail too.
func TestNoCallIsSerializableByDefault(t *testing.T) {
	t.Parallel()
	url, _ := start(t)
	url += "?default_transaction_isolation=serializable"
	ctx, store, _ := countRounds(t, url)
	older, err := connect(t, url).Begin(ctx)
	must(t, err)
	defer func() { _ = older.Rollback(ctx) }()
	must(t, errOf(older.Exec(ctx, `SELECT 1`)))

	send := batchtest.To(store)
	for kind := dispatch.Create; kind <= dispatch.Get; kind++ {
		lone := send(ctx, batchtest.Op(kind, "lone"))
		for _, call := range append(lone, send(ctx, batchtest.Op(kind, "a"), batchtest.Op(kind, "b"))...) {
			must(t, call.Err)
		}
	}
	// The purger reads by the other index.
	var entries int
	must(t, older.QueryRow(ctx, `SELECT count(*) FROM pg_locks WHERE mode = 'SIReadLock' AND relation = 'dedup_records_pkey'::regclass`).Scan(&entries))
	if entries > 0 {
		t.Errorf("the calls have left %d predicate locks", entries)
	}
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

// Some modes take the type of an argument from the server, and others from Go.
func TestBothFormsOfARoundWorkInEachModeOfABorrowedPool(t *testing.T) {
	t.Parallel()
	url, pool := start(t)
	for _, mode := range []string{"cache_statement", "cache_describe", "describe_exec", "exec", "simple_protocol"} {
		must(t, errOf(pool.Exec(t.Context(), `DROP TABLE IF EXISTS dedup_records`)))
		ctx, store, _ := countRounds(t, url+"?default_query_exec_mode="+mode)
		send := batchtest.To(store)
		batchtest.ActsInOrder(t, send)
		batchtest.PatchesActInOrder(t, send)

		var calls []*dispatch.Op
		for _, kind := range []dispatch.Kind{dispatch.Create, dispatch.Create, dispatch.Get} {
			calls = append(calls, send(ctx, batchtest.Op(kind, "lone"))...)
		}
		swapped, err := store.Swap(ctx, "lone", []byte("new"), []byte("next"), backend.Forever)
		must(t, err)
		left, err := store.Delete(ctx, "lone", swapped)
		must(t, err)
		if got := batchtest.Outcomes(calls); !slices.Equal(got, []string{"new", "new", "new"}) || string(swapped) != "next" || left != nil {
			t.Errorf("in mode %s, lone calls gave %q, %q and %q", mode, got, swapped, left)
		}
		must(t, store.Close())
	}
}

func TestNoLoneCallActsOnAnExpiredRow(t *testing.T) {
	t.Parallel()
	url, pool := start(t)
	ctx, store, _ := countRounds(t, url)
	for kind, want := range map[dispatch.Kind]string{dispatch.Create: "new", dispatch.Swap: "", dispatch.Get: ""} {
		op := batchtest.Op(kind, fmt.Sprint("k", kind))
		must(t, errOf(pool.Exec(ctx, `INSERT INTO dedup_records VALUES ($1, 'old', now())`, op.Key)))
		if call := batchtest.To(store)(ctx, op)[0]; string(call.Current) != want || call.Err != nil {
			t.Errorf("a call of kind %v = %q, %v", kind, call.Current, call.Err)
		}
	}
}
