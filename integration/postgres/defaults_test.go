package postgres_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/inbox"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// These tests are about the settings that a server may have before we come.

// One durable commit flushes all earlier ones, so each kind of call needs a crash of its own.
func TestWorkStaysDoneThroughACrashWithAsynchronousCommits(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	// With these, the server does not flush by itself while the test runs.
	server := testserver.StartPostgres(t, testserver.Options{Config: []string{"synchronous_commit=off", "wal_writer_delay=10s", "autovacuum=off"}})
	url := patient(testserver.PostgresAt(server.Addr))
	pool, err := pgxpool.New(ctx, url)
	must(t, err)
	t.Cleanup(pool.Close)
	g, box := storetest.Open(t, url+"&timeout=1m"), inbox.Pgx(pool)
	must(t, box.CreateTable(ctx))
	must(t, errOf(pool.Exec(ctx, `CHECKPOINT`)))

	for name, once := range map[string]func(key string) (ran bool, err error){
		"the store": func(key string) (bool, error) { return g.Once(ctx, key, storetest.Nothing) },
		"Once":      func(key string) (bool, error) { return box.Once(ctx, key, storetest.Nothing) },
		"Do": func(key string) (bool, error) {
			result, err := inbox.Do(ctx, box, key, func(context.Context, pgx.Tx) (int, error) { return 7, nil })
			return result.Ran, err
		},
		"OnceBatch": func(key string) (ran bool, err error) {
			_, err = box.OnceBatch(ctx, []string{key}, func(context.Context, dedup.Batch) error {
				ran = true
				return nil
			})
			return ran, err
		},
		"Claim": func(key string) (first bool, err error) {
			err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) (err error) {
				first, err = box.Claim(ctx, tx, key)
				return err
			})
			return first, err
		},
	} {
		const keys = 20
		countRuns := func() (runs int) {
			for i := range keys {
				ran, err := once(fmt.Sprint(name, i))
				must(t, err)
				if ran {
					runs++
				}
			}
			return runs
		}
		first := countRuns()
		server.Kill()
		server.Start()
		testserver.Eventually(t, "PostgreSQL", func() error { return pool.Ping(ctx) })
		pool.Reset()
		if again := countRuns(); first != keys || again != 0 {
			t.Errorf("%s: %d of %d ran, and %d ran again after the crash", name, first, keys, again)
		}
	}
	var setting string
	must(t, pool.QueryRow(ctx, `SHOW synchronous_commit`).Scan(&setting))
	if setting != "off" {
		t.Errorf("the user's session has synchronous_commit = %s", setting)
	}
}

// Supabase grants each new table in "public" to the roles under which its API serves any visitor.
func TestOurTablesAreNotOpenToAPublicAPI(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	url, pool := start(t)
	must(t, errOf(pool.Exec(ctx, `CREATE ROLE anon; CREATE ROLE authenticated; CREATE ROLE app;
		ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO anon, authenticated, app;
		ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON SEQUENCES TO anon, authenticated, app`)))
	wantClosed := func(how string) {
		for role, want := range map[string]int{"anon": 0, "authenticated": 0, "app": 3} {
			var granted int
			must(t, pool.QueryRow(ctx, `SELECT count(DISTINCT relname) FROM pg_class, aclexplode(relacl)
				WHERE relname LIKE 'dedup%' AND grantee = $1::text::regrole`, role).Scan(&granted))
			if granted != want {
				t.Errorf("%s has rights to %d of the tables and sequences made %s, want %d", role, granted, how, want)
			}
		}
	}
	schema, err := os.ReadFile("../../backend/postgres/schema.sql")
	must(t, err)
	// Migration tools, such as goose, end a statement at each line that ends with a semicolon.
	for statement := range strings.SplitSeq(string(schema)+inbox.Schema(), ";\n") {
		must(t, errOf(pool.Exec(ctx, statement)))
	}
	wantClosed("by hand")
	must(t, errOf(pool.Exec(ctx, `DROP TABLE dedup_records, dedup_inbox; DROP SEQUENCE dedup_fences`)))

	store := storetest.OpenStore(t, patient(url))
	must(t, inbox.Pgx(pool).CreateTable(ctx))
	wantClosed("by the library")

	warnsOfAnon := func() bool {
		findings, err := store.(backend.Auditor).Audit(ctx)
		must(t, err)
		return slices.ContainsFunc(findings, func(f backend.Finding) bool { return f.Severe && strings.Contains(f.Risk, "anon") })
	}
	before := warnsOfAnon()
	must(t, errOf(pool.Exec(ctx, `GRANT SELECT ON dedup_records TO anon`)))
	if after := warnsOfAnon(); before || !after {
		t.Errorf("the audit warns of anon before the grant: %t, and after it: %t", before, after)
	}
}
