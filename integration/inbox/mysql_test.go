package inbox_test

import (
	"bytes"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/inbox"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
)

// A mysqlShop is a shop on MariaDB or MySQL. Its inbox goes through the proxy, and its admin does not.
type mysqlShop struct {
	*inbox.Inbox[*sql.Tx]
	db, admin *sql.DB
	proxy     *testserver.Proxy
	params    string
}

func mysqlAt(t *testing.T, dsn string) *sql.DB {
	db, err := sql.Open("mysql", testserver.InMySQLDialect(dsn))
	must(t, err)
	db.SetMaxIdleConns(16)
	t.Cleanup(func() { must(t, db.Close()) })
	return db
}

// newMySQLShop drops the tables of the shop before it.
func newMySQLShop(t *testing.T, addr, params string) mysqlShop {
	s := mysqlShop{admin: mysqlAt(t, testserver.MySQLDSN(addr)+"?multiStatements=true"), proxy: testserver.NewProxy(t, addr), params: params}
	s.db = mysqlAt(t, testserver.MySQLDSN(s.proxy.Addr)+"?innodb_lock_wait_timeout=20&"+params)
	s.Inbox = inbox.MySQL(s.db)
	s.run(t, `DROP TABLE IF EXISTS dedup_inbox, orders, accounts; CREATE TABLE orders (item TEXT)`)
	together(t, func() error { return s.CreateTable(t.Context()) })
	return s
}

func (s mysqlShop) run(t *testing.T, statements string) {
	t.Helper()
	must(t, errOf(s.admin.ExecContext(t.Context(), testserver.InMySQLDialect(statements))))
}

func (s mysqlShop) order(ctx context.Context) error {
	return errOf(s.Tx(ctx).Exec(`INSERT INTO orders VALUES ('tea')`))
}

func (s mysqlShop) orderAll(ctx context.Context, b dedup.Batch) error {
	return errOf(s.Tx(ctx).Exec(`INSERT INTO orders VALUES ('tea')` + strings.Repeat(`, ('tea')`, len(b.First)-1)))
}

// wantOrders also empties the table.
func (s mysqlShop) wantOrders(t *testing.T, want int64) {
	t.Helper()
	result, err := s.admin.Exec(`DELETE FROM orders`)
	must(t, err)
	if got, _ := result.RowsAffected(); got != want {
		t.Errorf("there are %d orders, want %d", got, want)
	}
}

// hold claims keys in a transaction, and leaves that open.
func (s mysqlShop) hold(t *testing.T, keys ...string) *sql.Tx {
	tx, err := s.db.Begin()
	must(t, err)
	t.Cleanup(func() { _ = tx.Rollback() })
	must(t, errOf(s.ClaimBatch(t.Context(), tx, keys)))
	return tx
}

func (s mysqlShop) awaitWaiters(t *testing.T, count int) {
	schema := "information_schema"
	if testserver.OracleMySQL {
		schema = "performance_schema"
	}
	testserver.Eventually(t, "transactions to wait", func() error {
		return s.admin.QueryRow(`SELECT 1 FROM `+schema+`.global_status
			WHERE variable_name = 'INNODB_ROW_LOCK_CURRENT_WAITS' AND variable_value = ?`, count).Scan(new(int))
	})
}

func TestMySQL(t *testing.T) {
	t.Parallel()
	addr := testserver.StartMySQL(t, testserver.Options{}).Addr
	// Each server has a mode that the other lacks.
	ownMode := "sql_mode=ORACLE"
	if testserver.OracleMySQL {
		ownMode = "optimizer_switch=%27hypergraph_optimizer=on%27"
	}
	for _, params := range []string{
		"",
		"tx_isolation=%27READ-COMMITTED%27&clientFoundRows=true&interpolateParams=true&sql_mode=%27%27&time_zone=%27-11:00%27",
		"tx_isolation=%27SERIALIZABLE%27&autocommit=0&sql_mode=%27ANSI,TRADITIONAL,NO_BACKSLASH_ESCAPES%27&time_zone=%27%2B11:00%27",
		ownMode,
		"multiStatements=true&clientFoundRows=true",
	} {
		for name, test := range map[string]func(mysqlShop, *testing.T){
			"singles": mysqlShop.singles, "batches": mysqlShop.batches, "results": mysqlShop.results, "purge": mysqlShop.purge,
			"bindings":                mysqlShop.bindings,
			"a holder rolls back":     mysqlShop.holderRollsBack,
			"work ignores a deadlock": mysqlShop.workIgnoresADeadlock,
			"other keys do not wait":  mysqlShop.otherKeysDoNotWait,
		} {
			t.Run(name+" "+params[:min(30, len(params))], func(t *testing.T) { test(newMySQLShop(t, addr, params), t) })
		}
	}
	for name, test := range map[string]func(mysqlShop, *testing.T){
		"a lost reply to the commit":        mysqlShop.lostCommit,
		"a caller that hangs up":            mysqlShop.hangUp,
		"duplicates that give up":           mysqlShop.duplicatesGiveUp,
		"work that commits":                 mysqlShop.workCommits,
		"work that misuses its transaction": mysqlShop.workMisusesItsTransaction,
		"a claim after a read":              mysqlShop.claimAfterARead,
		"a table that refuses marks":        mysqlShop.refusingTable,
		"few rights, and then readonly":     mysqlShop.fewRights,
		"inbox.SQL by mistake":              mysqlShop.wrongConstructor,
		"the hypergraph optimizer is off":   mysqlShop.hypergraphIsOff,
		"GORM and sqlx":                     mysqlShop.otherLibraries,
	} {
		t.Run(name, func(t *testing.T) { test(newMySQLShop(t, addr, ""), t) })
	}
	for name, test := range map[string]func(mysqlShop, *testing.T){
		"round trips":                       mysqlShop.roundTrips,
		"a claim from another pool":         mysqlShop.claimFromAnotherPool,
		"a caller that hangs up":            mysqlShop.hangUp,
		"duplicates that give up":           mysqlShop.duplicatesGiveUp,
		"work that commits":                 mysqlShop.workCommits,
		"work that misuses its transaction": mysqlShop.workMisusesItsTransaction,
		"a table that refuses marks":        mysqlShop.refusingTable,
	} {
		t.Run(name+" with multiStatements", func(t *testing.T) { test(newMySQLShop(t, addr, "multiStatements=true"), t) })
	}
}

func (s mysqlShop) roundTrips(t *testing.T) {
	var requests, shows atomic.Int32
	s.proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
		requests.Add(1)
		shows.Add(int32(bytes.Count(request, []byte("SHOW"))))
		return request
	})
	// The first call and the first duplicate ask what the server can do.
	must(t, errors.Join(errOf(s.Once(t.Context(), "first", s.order)), errOf(s.Once(t.Context(), "first", s.order))))
	for _, want := range []int32{6, 5} {
		requests.Store(0)
		must(t, errOf(s.Once(t.Context(), "k", s.order)))
		if got := requests.Load(); got != want {
			t.Errorf("Once took %d round trips, want %d", got, want)
		}
	}
	if got := shows.Load(); got != 1 && !testserver.OracleMySQL { // which has no plugin here, and so no name to remember
		t.Errorf("two duplicates have listed the server's variables %d times", got)
	}
}

// Unlike the inbox's pool, this one takes one statement at a time.
func (s mysqlShop) claimFromAnotherPool(t *testing.T) {
	must(t, errOf(s.Once(t.Context(), "first", s.order)))
	s.db = mysqlAt(t, testserver.MySQLDSN(s.proxy.Addr))
	must(t, s.hold(t, "k").Commit())
}

func (s mysqlShop) singles(t *testing.T) {
	ctx := t.Context()
	must(t, s.Ping(ctx))
	if err := s.admin.QueryRow(`SELECT 1 FROM dedup_inbox`).Scan(new(int)); !errors.Is(err, sql.ErrNoRows) {
		t.Errorf("Ping left a mark: %v", err)
	}
	long := strings.Repeat("k", dedup.MaxKey-1)
	keys := []string{"key", "KEY", "key ", "any bytes \x00\xff'\\?", long + "a", long + "b"}
	for _, key := range keys {
		storetest.PanicOf(func() { _, _ = s.Once(ctx, key, func(ctx context.Context) error { panic(s.order(ctx)) }) })
		together(t, func() error { return errOf(s.Once(ctx, key, s.order)) })
	}
	s.wantOrders(t, int64(len(keys)))

	// The pool's other users must find their connection as they set it up.
	const session = `SELECT CONCAT_WS(' ', @@autocommit, @@innodb_lock_wait_timeout, @dedup_autocommit)`
	var before, after string
	s.db.SetMaxIdleConns(0)
	s.db.SetMaxIdleConns(1)
	must(t, s.db.QueryRow(session).Scan(&before))
	must(t, errOf(s.Once(ctx, "with no deadline", storetest.Nothing)))
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	must(t, errOf(s.Once(ctx, "last", storetest.Nothing)))
	if must(t, s.db.QueryRow(session).Scan(&after)); after != before {
		t.Errorf("the session had %s, and now has %s", before, after)
	}
}

func (s mysqlShop) batches(t *testing.T) {
	ctx := t.Context()
	must(t, errOf(s.Once(ctx, "b", storetest.Nothing)))
	if b, err := s.OnceBatch(ctx, strings.Split("abcad", ""), s.orderAll); err != nil || !slices.Equal(b.First, []int{0, 2, 4}) {
		t.Errorf("OnceBatch = %v, %v", b, err)
	}
	must(t, errOf(s.Once(ctx, "c", s.order)))
	s.wantOrders(t, 3)

	var seed atomic.Uint64
	together(t, func() error {
		dice, keys := rand.New(rand.NewPCG(seed.Add(1), 0)), numbered("", 200)
		dice.Shuffle(len(keys), func(i, j int) { keys[i], keys[j] = keys[j], keys[i] })
		if _, err := s.OnceBatch(ctx, keys[:100], func(context.Context, dedup.Batch) error { return io.EOF }); err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		return errOf(s.OnceBatch(ctx, keys, s.orderAll))
	})
	s.wantOrders(t, 200)
	must(t, errOf(s.OnceBatch(ctx, numbered("", dedup.MaxBatch), s.orderAll)))
	s.wantOrders(t, dedup.MaxBatch-200)
}

func (s mysqlShop) results(t *testing.T) {
	ctx, body := t.Context(), dedup.Fingerprint([]byte("body"))
	// The row is format version 1. Never change it to make a test pass.
	s.run(t, `INSERT INTO dedup_inbox (key_hash, claimed_at, claim_id, fingerprint, result)
		VALUES (UNHEX(SHA2('planted', 256)), UTC_TIMESTAMP(), '', x'230d8358dc8e8890b4c58deeb62912ee', x'01226f6b22')`)
	if r, err := inbox.Do(ctx, s.Inbox, "planted", func(context.Context, *sql.Tx) (string, error) { return "", io.EOF }, body); r.Value != "ok" {
		t.Errorf("Do = %+v, %v", r, err)
	}

	largest := bytes.Repeat([]byte("\x00\xff'\\"), dedup.MaxResult/4)
	work := func(ctx context.Context, _ *sql.Tx) ([]byte, error) {
		if p, err := inbox.Peek[[]byte](ctx, s.Inbox, "k"); p.Status != dedup.StatusAbsent {
			t.Errorf("while the work runs, Peek = %v, %v", p.Status, err)
		}
		return largest, s.order(ctx)
	}
	together(t, func() error {
		r, err := inbox.Do(ctx, s.Inbox, "k", work, body)
		if !bytes.Equal(r.Value, largest) {
			return fmt.Errorf("Do gave %d bytes, %w", len(r.Value), err)
		}
		return err
	})
	if p, err := inbox.Peek[[]byte](ctx, s.Inbox, "k"); !bytes.Equal(p.Value, largest) {
		t.Errorf("Peek = %v, %v", p.Status, err)
	}
	wantError(t, errOf(inbox.Do(ctx, s.Inbox, "k", work)), dedup.ErrMismatch, "")
	must(t, errOf(s.Once(ctx, "plain", storetest.Nothing)))
	wantError(t, errOf(inbox.Do(ctx, s.Inbox, "plain", work)), dedup.ErrNoResult, "Once or Claim")
	s.wantOrders(t, 1)
}

func (s mysqlShop) purge(t *testing.T) {
	ctx := t.Context()
	s.run(t, `INSERT INTO dedup_inbox (key_hash, claimed_at, claim_id)
		SELECT UNHEX(SHA2(seq, 256)), UTC_TIMESTAMP() - INTERVAL seq HOUR, '' FROM `+testserver.MySQLSeries(2500))
	must(t, errOf(s.Once(ctx, "fresh", storetest.Nothing)))
	running := s.hold(t, "3", "running")
	var purged atomic.Int64
	together(t, func() error {
		count, err := s.Purge(ctx, 90*time.Minute)
		purged.Add(count)
		return err
	})
	if must(t, running.Commit()); purged.Load() != 2498 {
		t.Errorf("%d marks were purged", purged.Load())
	}
	for key, orders := range map[string]int64{"fresh": 0, "1": 0, "2": 1} {
		must(t, errOf(s.Once(ctx, key, s.order)))
		s.wantOrders(t, orders)
	}
}

// The server gives all but one of the waiters a deadlock error.
func (s mysqlShop) holderRollsBack(t *testing.T) {
	for key, call := range map[string]func(key string) error{
		"single": func(key string) error { return errOf(s.Once(t.Context(), key, s.order)) },
		"batch":  func(key string) error { return errOf(s.OnceBatch(t.Context(), []string{key}, s.orderAll)) },
	} {
		holder := s.hold(t, key)
		var waiters sync.WaitGroup
		waiters.Go(func() { together(t, func() error { return call(key) }) })
		s.awaitWaiters(t, 16)
		must(t, holder.Rollback())
		waiters.Wait()
		s.wantOrders(t, 1)
	}
}

// A batch handler that names its failures with mq.Partial goes on after an error like this.
func (s mysqlShop) workIgnoresADeadlock(t *testing.T) {
	s.run(t, `CREATE TABLE accounts (id INT PRIMARY KEY, cents INT); INSERT INTO accounts SELECT seq, 0 FROM `+testserver.MySQLSeries(100))
	rival, err := s.admin.Begin()
	must(t, err)
	defer func() { _ = rival.Rollback() }()
	// The server rolls back the transaction that has written less.
	must(t, errOf(rival.Exec(`UPDATE accounts SET cents = 1 WHERE id > 50`)))
	_, err = s.Once(t.Context(), "k", func(ctx context.Context) error {
		must(t, errOf(s.Tx(ctx).Exec(`UPDATE accounts SET cents = 2 WHERE id = 1`)))
		crossed := make(chan error, 1)
		go func() { crossed <- errOf(rival.Exec(`UPDATE accounts SET cents = 1 WHERE id = 1`)) }()
		s.awaitWaiters(t, 1)
		if _, err := s.Tx(ctx).Exec(`UPDATE accounts SET cents = 2 WHERE id = 100`); !errors.Is(err, &mysql.MySQLError{Number: 1213}) {
			t.Errorf("the work's statement = %v", err)
		}
		// The mark that stands from here on is a duplicate's, which must not pass for this call's own.
		return errors.Join(<-crossed, errOf(s.Once(t.Context(), "k", s.order)), s.order(ctx))
	})
	wantError(t, err, dedup.ErrUnknownOutcome, "rolled back during the work")
	must(t, errOf(s.Once(t.Context(), "k", s.order)))
	s.wantOrders(t, 1)
}

// Each claim here would time out if the holder had locked more than its own rows.
func (s mysqlShop) otherKeysDoNotWait(t *testing.T) {
	for _, size := range []int{3, 2500} {
		keys := numbered(fmt.Sprint("of ", size, " "), size)
		must(t, errOf(s.OnceBatch(t.Context(), keys[1:], succeed)))
		holder := s.hold(t, keys...)
		must(t, errOf(s.OnceBatch(t.Context(), append(numbered(fmt.Sprint("beside ", size, " "), 50), keys[1]), succeed)))
		must(t, holder.Commit())
	}
}

// MariaDB has no such optimizer, so this looks at the statements. On MySQL, otherKeysDoNotWait shows the harm.
func (s mysqlShop) hypergraphIsOff(t *testing.T) {
	locksWhatItReads := regexp.MustCompile(`LOCK IN SHARE MODE|UPDATE|DELETE`)
	var locking atomic.Int64
	s.proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
		if locksWhatItReads.Match(request) {
			locking.Add(1)
			if !bytes.Contains(request, []byte("hypergraph_optimizer=off")) {
				t.Errorf("the server may plan this as it likes: %q", request)
			}
		}
		return request
	})
	ctx := t.Context()
	must(t, errors.Join(s.Ping(ctx), errOf(inbox.Do(ctx, s.Inbox, "k", one)), errOf(s.Purge(ctx, time.Microsecond))))
	if locking.Load() == 0 {
		t.Error("no statement has locked a row")
	}
}

func (s mysqlShop) lostCommit(t *testing.T) {
	var committing, lost atomic.Bool
	s.proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
		committing.Store(bytes.HasSuffix(chunk, []byte("COMMIT")))
		return chunk
	})
	s.proxy.FilterReplies(func(c *testserver.Conn, chunk []byte) []byte {
		if committing.Load() && !lost.Swap(true) {
			c.Cut()
			return nil
		}
		return chunk
	})
	wantError(t, errOf(s.Once(t.Context(), "k", s.order)), dedup.ErrUnknownOutcome, "")
	if ran, err := s.Once(t.Context(), "k", s.order); ran || err != nil {
		t.Errorf("Once = %v, %v", ran, err)
	}
	s.wantOrders(t, 1)
}

// database/sql rolls back in the background then, and to turn autocommit on before that would commit.
func (s mysqlShop) hangUp(t *testing.T) {
	for range 100 {
		ctx, hangUp := context.WithCancel(t.Context())
		ran, err := s.Once(ctx, "k", func(ctx context.Context) error {
			defer hangUp()
			return s.order(ctx)
		})
		if !ran || err == nil {
			t.Fatalf("Once = %v, %v", ran, err)
		}
	}
	s.wantOrders(t, 0)
	var autocommit bool
	if must(t, s.db.QueryRow(`SELECT @@autocommit`).Scan(&autocommit)); !autocommit {
		t.Error("a connection was left without autocommit")
	}
}

func (s mysqlShop) duplicatesGiveUp(t *testing.T) {
	s.hold(t, "k")
	s.Inbox = inbox.MySQL(mysqlAt(t, testserver.MySQLDSN(s.proxy.Addr)+"?"+s.params+"&innodb_lock_wait_timeout=3600"))
	together(t, func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		defer cancel()
		if _, err := s.Once(ctx, "k", s.order); err == nil {
			return errors.New("a duplicate did not wait")
		}
		return nil
	})
	s.awaitWaiters(t, 0)
}

func (s mysqlShop) workCommits(t *testing.T) {
	work := func(ctx context.Context) error {
		return errors.Join(s.order(ctx), errOf(s.Tx(ctx).Exec(`CREATE TABLE IF NOT EXISTS orders (item TEXT)`)), s.order(ctx))
	}
	wantError(t, errOf(s.Once(t.Context(), "k", work)), dedup.ErrUnknownOutcome, "has committed the transaction")
	wantError(t, errOf(s.OnceBatch(t.Context(), []string{"k", "l"}, func(ctx context.Context, _ dedup.Batch) error { return work(ctx) })),
		dedup.ErrUnknownOutcome, "has committed the transaction")
	must(t, errOf(s.Once(t.Context(), "l", work)))
	s.wantOrders(t, 4)
}

// However the work ends, its order and its mark must stay together, and the pool must get no changed session.
func (s mysqlShop) workMisusesItsTransaction(t *testing.T) {
	for key, misuse := range map[string]func(*sql.Tx) error{
		"commits":    (*sql.Tx).Commit,
		"rolls back": (*sql.Tx).Rollback,
		"leaves rows open": func(tx *sql.Tx) error {
			return errOf(tx.Query(`SELECT item FROM orders`))
		},
	} {
		_, err := s.Once(t.Context(), key, func(ctx context.Context) error { return errors.Join(s.order(ctx), misuse(s.Tx(ctx))) })
		wantError(t, err, dedup.ErrUnknownOutcome, "")
		var autocommit bool
		if must(t, s.db.QueryRow(`SELECT @@autocommit`).Scan(&autocommit)); !autocommit {
			t.Errorf("after work that %s, a connection was left without autocommit", key)
		}
		must(t, errOf(s.Once(t.Context(), key, s.order)))
		s.wantOrders(t, 1)
	}
}

// The mark is newer than the transaction's snapshot.
func (s mysqlShop) claimAfterARead(t *testing.T) {
	tx := s.hold(t)
	must(t, tx.QueryRow(`SELECT COUNT(*) FROM orders`).Scan(new(int)))
	must(t, errOf(s.Once(t.Context(), "k", s.order)))
	if first, err := s.Claim(t.Context(), tx, "k"); first || err != nil {
		t.Errorf("Claim = %v, %v", first, err)
	}
}

func (s mysqlShop) refusingTable(t *testing.T) {
	// IGNORE cuts the id to fit, so only the count of the INSERT shows that the mark is new.
	s.run(t, `ALTER TABLE dedup_inbox MODIFY claim_id BINARY(8) NOT NULL`)
	if ran, err := s.Once(t.Context(), "cut", s.order); ran || !errors.Is(err, dedup.ErrUnavailable) {
		t.Errorf("with a narrower claim_id, Once = %v, %v", ran, err)
	}
	s.run(t, `ALTER TABLE dedup_inbox MODIFY claim_id BINARY(16) NOT NULL`)
	s.run(t, `ALTER TABLE dedup_inbox DROP PRIMARY KEY, ADD PRIMARY KEY (key_hash, claim_id)`)
	must(t, errOf(s.Once(t.Context(), "repeated", s.order)))
	if ran, err := s.Once(t.Context(), "repeated", s.order); ran || !errors.Is(err, dedup.ErrUnavailable) {
		t.Errorf("with a wider primary key, Once = %v, %v", ran, err)
	}
	s.run(t, `DELETE FROM dedup_inbox`)
	for _, change := range []string{
		`ALTER TABLE dedup_inbox PARTITION BY LIST COLUMNS (key_hash) (PARTITION few VALUES IN ('a'))`, // which IGNORE passes over
		`DROP TABLE dedup_inbox`,
	} {
		s.run(t, change)
		for _, err := range []error{errOf(s.Once(t.Context(), "k", s.order)), s.Ping(t.Context())} {
			if !errors.Is(err, dedup.ErrUnavailable) || !strings.Contains(err.Error(), "dedup_inbox") {
				t.Errorf("after %s: %v", change, err)
			}
		}
	}
}

func (s mysqlShop) fewRights(t *testing.T) {
	ctx := t.Context()
	s.run(t, `CREATE USER app IDENTIFIED BY 'app'; GRANT SELECT, INSERT ON dedup_inbox TO app`)
	db := mysqlAt(t, strings.Replace(testserver.MySQLDSN(s.proxy.Addr), "dedup:secret", "app:app", 1))
	box := inbox.MySQL(db)
	must(t, errors.Join(box.CreateTable(ctx), errOf(box.Once(ctx, "k", storetest.Nothing)), errOf(box.Once(ctx, "k", storetest.Nothing))))

	s.run(t, `SET GLOBAL read_only = 1`)
	defer s.run(t, `SET GLOBAL read_only = 0`)
	for _, call := range []func() error{func() error { return errOf(box.Once(ctx, "new", storetest.Nothing)) }, func() error { return box.Ping(ctx) }} {
		if err := call(); !errors.Is(err, dedup.ErrUnavailable) || db.Stats().OpenConnections > 0 {
			t.Errorf("on a former primary, %d connections are kept after %v", db.Stats().OpenConnections, err)
		}
	}
}

// A traced connector hides its driver's type, as those of tracing libraries do.
type traced struct{ driver.Connector }

func (w traced) Driver() driver.Driver { return struct{ driver.Driver }{w.Connector.Driver()} }

func (s mysqlShop) wrongConstructor(t *testing.T) {
	connector, err := mysql.MySQLDriver{}.OpenConnector(testserver.MySQLDSN(s.proxy.Addr))
	must(t, err)
	hidden := sql.OpenDB(traced{connector})
	defer hidden.Close()
	wantRefused(t, inbox.SQL(hidden), inbox.SQL(s.db), "use inbox.MySQL")
}

func TestMySQLsInboxOnPostgres(t *testing.T) {
	t.Parallel()
	box := inbox.MySQL(dbAt(t, testserver.PostgresAt(testserver.StartPostgres(t, testserver.Options{}).Addr)))
	wantRefused(t, box, box, "use inbox.SQL")
}

func wantRefused(t *testing.T, called, consumed *inbox.Inbox[*sql.Tx], remedy string) {
	ctx := t.Context()
	for _, err := range []error{
		errOf(called.Once(ctx, "k", storetest.Nothing)), errOf(called.OnceBatch(ctx, []string{"k"}, succeed)),
		errOf(inbox.Peek[int](ctx, called, "k")), called.Ping(ctx), called.CreateTable(ctx), errOf(called.Purge(ctx, time.Hour)),
		errOf(mq.New(consumed, func(context.Context, int) error { return nil }, mq.Config[int]{Name: "billing"})),
	} {
		wantError(t, err, dedup.ErrInvalid, remedy)
	}
}
