// Package pgbouncer_test runs the PostgreSQL store and the inbox behind a real pooler.
package pgbouncer_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/postgres"
	"github.com/dedup/dedup/conformance"
	"github.com/dedup/dedup/inbox"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/storefaults"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

var wanted = flag.Bool("pgbouncer", false, "run these tests, which need the PgBouncer of make compat")

func TestMain(m *testing.M) { storetest.Main(m) }

var must, errOf = storetest.Must, storetest.ErrOf

// start returns a server's URL, and the one through its pooler. More parameters can follow an &.
func start(t *testing.T, config ...string) (direct, pooled string) {
	if !*wanted {
		t.Skip("make compat runs this, with -pgbouncer")
	}
	t.Parallel()
	server := testserver.StartPostgres(t, testserver.Options{Config: []string{"autovacuum=off"}})
	pooler := testserver.StartPgBouncer(t, server.Addr, config...)
	return testserver.PostgresAt(server.Addr) + "?connect_timeout=60", testserver.PostgresAt(pooler.Addr) + "?connect_timeout=60"
}

func connect(t *testing.T, url string) *pgxpool.Pool {
	pool, err := pgxpool.New(t.Context(), url)
	must(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func TestConformance(t *testing.T) {
	for name, c := range map[string]struct {
		config []string
		params string
	}{
		"sessions":                            {[]string{"pool_mode=session", "default_pool_size=150"}, ""},
		"transactions":                        {[]string{"pool_mode=transaction", "default_pool_size=5"}, ""},
		"transactions, with nothing prepared": {[]string{"pool_mode=transaction", "default_pool_size=5", "max_prepared_statements=0"}, "&pgbouncer=true"},
	} {
		t.Run(name, func(t *testing.T) {
			_, pooled := start(t, c.config...)
			conformance.Run(t, storefaults.Config(pooled+c.params, 10*time.Millisecond))
		})
	}
}

func TestASettingThatThePoolerRefusesIsInvalid(t *testing.T) {
	_, pooled := start(t, "pool_mode=transaction")
	storetest.OpenFails(t, dedup.ErrInvalid, map[string]string{pooled + "&statement_timeout=9000": "unsupported startup parameter"})
	storetest.OpenFails(t, dedup.ErrUnavailable, map[string]string{strings.Replace(pooled, "secret", "SECRET", 1): "authentication failed"})
}

// The pooler has one session, which the next client gets as the store has left it.
func TestTheStoreLeavesNoSettingBehind(t *testing.T) {
	direct, pooled := start(t, "pool_mode=transaction", "default_pool_size=1")
	must(t, errOf(connect(t, direct).Exec(t.Context(), `ALTER USER dedup SET synchronous_commit = off`)))
	stranger := connect(t, pooled)
	describe := func() (session string) {
		must(t, stranger.QueryRow(t.Context(), `SELECT pg_backend_pid() || string_agg(name || setting, ' ' ORDER BY name)
			FROM pg_settings WHERE source <> 'default'`).Scan(&session))
		return session
	}
	before := describe()
	must(t, errOf(storetest.Open(t, pooled+"&timeout=1m").Once(t.Context(), "k", storetest.Nothing)))
	if describe() != before {
		t.Error("the session has changed")
	}
}

// The server reports such a commit as done, with a warning that the pooler must pass on.
func TestACancelledWaitForTheStandbyIsNoSuccess(t *testing.T) {
	direct, pooled := start(t, "pool_mode=transaction")
	store, admin := storetest.OpenStore(t, pooled), connect(t, direct)
	must(t, errOf(admin.Exec(t.Context(), `ALTER SYSTEM SET synchronous_standby_names = absent`)))
	must(t, errOf(admin.Exec(t.Context(), `SELECT pg_reload_conf()`)))

	// Commits succeed until the server has read the setting.
	var refusal error
	for i := 0; refusal == nil && i < 1000; i++ {
		outcome := make(chan error, 1)
		go func() { outcome <- errOf(store.Create(t.Context(), fmt.Sprint("k", i), []byte("v"), time.Hour)) }()
		testserver.Eventually(t, "the call to end", func() error {
			must(t, errOf(admin.Exec(t.Context(), `SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'`)))
			return batchtest.Want(len(outcome) > 0)
		})
		refusal = <-outcome
	}
	if refusal == nil || !strings.Contains(refusal.Error(), "standby") {
		t.Errorf("Create = %v", refusal)
	}
}

func TestTheInboxRunsEachKeyOnce(t *testing.T) {
	_, pooled := start(t, "pool_mode=transaction", "default_pool_size=4")
	ctx, pool := t.Context(), connect(t, pooled+"&pool_max_conns=16")
	box := inbox.Pgx(pool)
	must(t, errors.Join(box.CreateTable(ctx), box.Ping(ctx), errOf(pool.Exec(ctx, `CREATE TABLE orders (item int)`))))
	const keys = 50
	var wg sync.WaitGroup
	for range 16 {
		wg.Go(func() {
			for key := range keys {
				result, err := inbox.Do(ctx, box, fmt.Sprint(key), func(ctx context.Context, tx pgx.Tx) (int, error) {
					return key, errOf(tx.Exec(ctx, `INSERT INTO orders VALUES ($1)`, key))
				})
				if result.Value != key || err != nil {
					t.Errorf("Do(%d) = %d, %v", key, result.Value, err)
				}
			}
		})
	}
	wg.Wait()
	var orders int
	must(t, pool.QueryRow(ctx, `SELECT count(*) FROM orders`).Scan(&orders))
	if orders != keys {
		t.Errorf("there are %d orders of %d keys", orders, keys)
	}
}
