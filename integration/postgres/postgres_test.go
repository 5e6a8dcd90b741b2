package postgres_test

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/postgres"
	"github.com/dedup/dedup/conformance"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/storefaults"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/storetest"
)

func TestMain(m *testing.M) { storetest.Main(m) }

// slack is for the TTL, which is rounded up.
const slack = 10 * time.Millisecond

var must, errOf = storetest.Must, storetest.ErrOf

func start(t *testing.T) (url string, pool *pgxpool.Pool) {
	url = testserver.PostgresAt(testserver.StartPostgres(t, testserver.Options{}).Addr)
	pool, err := pgxpool.New(t.Context(), url)
	must(t, err)
	t.Cleanup(pool.Close)
	return url, pool
}

// patient is for tests that connect in bursts, with no Guard to try again. Each call that the
// suite cancels costs the server two forks, which on a busy machine outlast the default of 3 s.
func patient(url string) string {
	switch {
	case strings.Contains(url, "connect_timeout="):
		return url
	case strings.Contains(url, "?"):
		return url + "&connect_timeout=60"
	}
	return url + "?connect_timeout=60"
}

func TestConformance(t *testing.T) {
	for name, start := range map[string]func(testing.TB) (url string){
		"default": testserver.PostgresURL,
		"repeatable read and the simple protocol": func(t testing.TB) string {
			server := testserver.StartPostgres(t, testserver.Options{Config: []string{"default_transaction_isolation=repeatable read"}})
			return testserver.PostgresAt(server.Addr) + "?default_query_exec_mode=simple_protocol"
		},
		"serializable, TLS and no prepared statements": func(t testing.TB) string {
			certs := testserver.NewCerts(t)
			server := testserver.StartPostgres(t, testserver.Options{Certs: certs, Config: []string{"default_transaction_isolation=serializable"}})
			return testserver.PostgresAt(server.Addr) + "?default_query_exec_mode=exec&sslmode=verify-full&" + strings.Replace(certs.TrustParam(), "tls_ca", "sslrootcert", 1)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			conformance.Run(t, storefaults.Config(patient(start(t)), slack))
		})
	}
}

func TestManyStartAtOnce(t *testing.T) {
	t.Parallel()
	url, pool := start(t)
	for round := range 5 {
		must(t, errOf(pool.Exec(t.Context(), fmt.Sprint("CREATE SCHEMA s", round))))
		var wg sync.WaitGroup
		for range 16 {
			wg.Go(func() {
				g, err := dedup.Open(t.Context(), fmt.Sprint(url, "?timeout=1m&connect_timeout=60&search_path=s", round))
				if err == nil {
					err = errors.Join(errOf(g.Issue(t.Context(), "ann")), g.Close())
				}
				if err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
	}
}

// This is format version 1 as docs/internals/storage-format.md gives it. Never change it to make a test pass.
func TestGoldenTableWithoutTheRightToCreate(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	url, pool := start(t)
	must(t, errOf(pool.Exec(ctx, `CREATE USER app PASSWORD 'it''s \ @'`)))
	url = strings.Replace(url, "dedup:secret", "app:it's%20%5C%20%40", 1)
	storetest.OpenFails(t, dedup.ErrUnavailable, map[string]string{url: "creating the table dedup_records: ERROR: permission denied"})

	must(t, errOf(pool.Exec(ctx, `
		CREATE TABLE dedup_records (key text COLLATE "C" PRIMARY KEY, value bytea NOT NULL, expires_at timestamptz NOT NULL);
		CREATE SEQUENCE dedup_fences START 41;
		INSERT INTO dedup_records VALUES ('k', 'v', now() + interval '1 hour');
		GRANT SELECT, INSERT, UPDATE, DELETE ON dedup_records TO app;
		GRANT USAGE ON dedup_fences TO app`)))
	store := storetest.OpenStore(t, url)
	if current, err := store.Swap(ctx, "k", []byte("v"), []byte("w"), time.Hour); string(current) != "w" {
		t.Errorf("Swap = %q, %v", current, err)
	}
	if fence, err := store.Fence(ctx, "k", []byte("w")); fence != 41 {
		t.Errorf("Fence = %d, %v", fence, err)
	}
}

func TestPurgesAllButLiveRecordsOnABorrowedPool(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	_, pool := start(t)
	store := postgres.New(pool, postgres.Options{})
	defer store.Close()
	must(t, errOf(store.Create(ctx, "lasting", []byte("v"), time.Hour)))
	must(t, errOf(pool.Exec(ctx, `INSERT INTO dedup_records SELECT n, 'v', now() FROM generate_series(1, 50000) AS n`)))
	testserver.Eventually(t, "the purger", func() error {
		var left int
		if must(t, pool.QueryRow(ctx, `SELECT count(*) FROM dedup_records`).Scan(&left)); left != 1 {
			return fmt.Errorf("%d rows are left", left)
		}
		return nil
	})
	if current, err := store.Get(ctx, "lasting"); current == nil {
		t.Errorf("the live record is gone: %v", err)
	}
	must(t, errors.Join(store.Close(), pool.Ping(ctx)))
}

func TestPurgeSparesARowThatIsBeingRenewed(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	url, pool := start(t)
	must(t, storetest.OpenStore(t, url).Close()) // creates the table
	must(t, errOf(pool.Exec(ctx, `INSERT INTO dedup_records VALUES ('renewed', 'old', now()), ('expired', 'v', now())`)))
	swap, err := pool.Begin(ctx)
	must(t, err)
	defer func() { _ = swap.Rollback(ctx) }()
	must(t, errOf(swap.Exec(ctx, `UPDATE dedup_records SET value = 'new', expires_at = now() + interval '1 hour' WHERE key = 'renewed'`)))

	store := storetest.OpenStore(t, url)
	testserver.Eventually(t, "the purger to pass the row or to wait for it", func() error {
		return pool.QueryRow(ctx, `SELECT WHERE NOT EXISTS (SELECT FROM dedup_records WHERE key = 'expired')
			OR EXISTS (SELECT FROM pg_locks WHERE locktype = 'transactionid' AND NOT granted)`).Scan()
	})
	must(t, swap.Commit(ctx))
	must(t, errOf(pool.Exec(ctx, `DO $$ BEGIN LOCK dedup_records; END $$`))) // waits for the purge to end
	if current, err := store.Get(ctx, "renewed"); string(current) != "new" {
		t.Errorf("Get = %q, %v", current, err)
	}
}

func TestGetWaitsForASwapThatWasJustInTime(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	url, pool := start(t)
	store := storetest.OpenStore(t, url)
	must(t, errOf(pool.Exec(ctx, `INSERT INTO dedup_records VALUES ('k', 'old', now())`)))
	swap, err := pool.Begin(ctx)
	must(t, err)
	must(t, errOf(swap.Exec(ctx, `UPDATE dedup_records SET value = 'new', expires_at = now() + interval '1 hour'`)))
	time.AfterFunc(200*time.Millisecond, func() { _ = swap.Commit(ctx) })
	if current, err := store.Get(ctx, "k"); string(current) != "new" {
		t.Errorf("Get = %q, %v", current, err)
	}
}

func TestABatchActsInOrder(t *testing.T) {
	t.Parallel()
	send := batchtest.To(storetest.OpenStore(t, patient(testserver.PostgresURL(t))))
	batchtest.ActsInOrder(t, send)
	batchtest.PatchesActInOrder(t, send)
}

func TestALockedRowFailsNoOtherCallOfItsBatch(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	url, pool := start(t)
	send := batchtest.To(storetest.OpenStore(t, patient(url)))
	rival, err := pool.Begin(ctx)
	must(t, err)
	defer func() { _ = rival.Rollback(ctx) }()
	must(t, errOf(rival.Exec(ctx, `INSERT INTO dedup_records VALUES ('b', 'v', now() + interval '1 hour')`)))
	calls := send(ctx, batchtest.Op(dispatch.Create, "a"), batchtest.Op(dispatch.Create, "b"), batchtest.Op(dispatch.Create, "c"))
	if got := fmt.Sprint(batchtest.Outcomes(calls)); got != "[new failed new]" {
		t.Errorf("the batch gave %s", got)
	}
}

func TestStatisticsOfASmallTableCauseNoScans(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	url, pool := start(t)
	store := storetest.OpenStore(t, url+"?pool_max_conns=1")
	must(t, errOf(pool.Exec(ctx, `ALTER TABLE dedup_records SET (autovacuum_enabled = off);
		INSERT INTO dedup_records SELECT n, 'v', now() + interval '1 hour' FROM generate_series(1, 10) AS n; ANALYZE dedup_records`)))
	const rows, batches = 20_000, 20
	for i := range 2 * batches {
		if i == batches { // the plans are cached by now
			must(t, errOf(pool.Exec(ctx, `INSERT INTO dedup_records SELECT -n, 'v', now() + interval '1 hour' FROM generate_series(1, $1::int) AS n`, rows)))
		}
		var ops []dispatch.Op
		for kind := dispatch.Create; kind <= dispatch.Fence; kind++ {
			ops = append(ops, batchtest.Op(kind, fmt.Sprint("k", i, "-", kind)))
		}
		ops[len(ops)-1].Old = []byte("old")
		calls := batchtest.To(store)(ctx, ops...)
		for _, lone := range ops { // A lone call has statements of its own.
			calls = append(calls, batchtest.To(store)(ctx, lone)...)
		}
		for _, call := range calls {
			must(t, call.Err)
		}
	}
	must(t, store.Close()) // a session reports its counts when it ends
	var inserted, read int
	testserver.Eventually(t, "the counts", func() error {
		must(t, pool.QueryRow(ctx, `SELECT n_tup_ins, seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables`).Scan(&inserted, &read))
		return batchtest.Want(inserted == 10+rows+2*batches)
	})
	if read >= rows*batches/2 { // the purger may have scanned a few times
		t.Errorf("%d rows were read", read)
	}
}

func TestLostReplies(t *testing.T) {
	t.Parallel()
	storefaults.LostReplies(t, testserver.StartPostgres(t, testserver.Options{}).Addr, func(t *testing.T, addr string) backend.Store {
		return storetest.OpenStore(t, testserver.PostgresAt(addr))
	})
}

func TestOutages(t *testing.T) {
	t.Parallel()
	server := testserver.StartPostgres(t, testserver.Options{Network: testserver.NewNetwork(t, 0)})
	storefaults.Outages(t, server, storetest.OpenStore(t, testserver.PostgresAt(server.Addr)))
}

func TestOpenNamesWhatIsWrong(t *testing.T) {
	t.Parallel()
	addr, dead := testserver.StartPostgres(t, testserver.Options{Config: []string{"synchronous_commit=off", "fsync=off"}}).Addr, testserver.DeadAddr(t)
	store := storetest.OpenStore(t, "postgresql://dedup:secret@"+dead+","+addr+"/postgres") // one server is enough
	if findings, err := store.(backend.Auditor).Audit(t.Context()); !regexp.MustCompile(`^\[{fsync is off.* true} {synchronous_standby_names.* false}]$`).MatchString(fmt.Sprint(findings)) {
		t.Errorf("Audit = %v, %v", findings, err)
	}
	storetest.OpenFails(t, dedup.ErrInvalid, map[string]string{
		"postgres://": "needs a host",
		"postgres://app:SECRET@" + dead + "?sslmode=yes": "sslmode is invalid",
		"postgres://app:SECRET@" + dead + "?table=t":     `unknown parameter "table"`,
	})
	storetest.OpenFails(t, dedup.ErrUnavailable, map[string]string{
		"postgres://dedup:SECRET@" + dead:                "connection refused",
		"postgres://dedup:SECRET@" + addr:                "password authentication failed",
		"postgres://dedup:secret@" + addr + "/none":      `database "none" does not exist`,
		testserver.PostgresAt(addr) + "?sslmode=require": "server refused TLS",
	})
}
