package mysql_test

import (
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/mysql"
	"github.com/dedup/dedup/conformance"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/storefaults"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func TestMain(m *testing.M) { storetest.Main(m) }

// slack is for the TTL, which is rounded up.
const slack = 10 * time.Millisecond

var (
	must, errOf = storetest.Must, storetest.ErrOf
	value       = []byte("v")
)

// A site is an empty database, and the superuser's hand in it.
type site struct {
	*testing.T
	addr, database string
	admin          *sql.DB
}

func newSite(t *testing.T, addr string) *site {
	s := &site{T: t, addr: addr, database: "shop"}
	database := "d" + strings.ToLower(rand.Text())
	must(t, errOf(s.pool("sql_log_bin=0").ExecContext(t.Context(), `CREATE DATABASE `+database)))
	s.database = database
	s.admin = s.pool("multiStatements=true")
	return s
}

func startSite(t *testing.T, config ...string) *site {
	return newSite(t, testserver.StartMySQL(t, testserver.Options{Config: config}).Addr)
}

// via returns the same site at another address, or list of them.
func (s *site) via(addr string) *site { return &site{s.T, addr, s.database, s.admin} }

// url allows for a busy machine, since most tests have no Guard to try again. More parameters can follow an &.
func (s *site) url() string {
	return "mysql://dedup:secret@" + s.addr + "/" + s.database + "?connect_timeout=60"
}

func (s *site) open() backend.Store { return storetest.OpenStore(s.T, s.url()) }

func (s *site) dsn(params string) string {
	return "dedup:secret@tcp(" + s.addr + ")/" + s.database + "?" + testserver.InMySQLDialect(params)
}

func (s *site) pool(params string) *sql.DB { return s.poolAt(s.dsn(params)) }

func (s *site) poolAt(dsn string) *sql.DB {
	db, err := sql.Open("mysql", dsn)
	must(s.T, err)
	s.Cleanup(func() { _ = db.Close() })
	return db
}

func (s *site) borrow(db *sql.DB) *mysql.Store {
	store := mysql.New(db, mysql.Options{})
	s.Cleanup(func() { must(s.T, store.Close()) })
	return store
}

func (s *site) exec(statements string) {
	s.Helper()
	must(s.T, errOf(s.admin.ExecContext(s.Context(), testserver.InMySQLDialect(statements))))
}

// begin runs statements in a transaction that stays open.
func (s *site) begin(statements string) *sql.Tx {
	s.Helper()
	tx, err := s.admin.BeginTx(s.Context(), &sql.TxOptions{Isolation: sql.LevelReadCommitted})
	must(s.T, err)
	must(s.T, errOf(tx.ExecContext(s.Context(), statements)))
	return tx
}

// await waits until the query gives true.
func (s *site) await(what, query string) {
	s.Helper()
	testserver.Eventually(s.T, what, func() error {
		var holds bool
		must(s.T, s.admin.QueryRowContext(s.Context(), query).Scan(&holds))
		return batchtest.Want(holds)
	})
}

func (s *site) wantRecord(store backend.Store, key, want string) {
	s.Helper()
	if current, err := store.Get(s.Context(), key); string(current) != want || err != nil {
		s.Errorf("Get(%q) = %.20q, %v; want %.20q", key, current, err, want)
	}
}

// These disturb no server, and a server takes long to set up, so they share one.
func TestOnOneServer(t *testing.T) {
	t.Parallel()
	addr := testserver.StartMySQL(t, testserver.Options{Config: []string{"max-allowed-packet=4M", "max-connections=500"}}).Addr
	for name, test := range map[string]func(*site){
		"conformance":                                         conformsWithMixedClients,
		"a borrowed session keeps its settings":               borrowedSessionKeepsItsSettings,
		"many start at once":                                  manyStartAtOnce,
		"golden tables without the right to create":           goldenTablesWithoutTheRightToCreate,
		"unsafe tables are refused":                           unsafeTablesAreRefused,
		"tables that have gone are created again":             tablesAreCreatedAgain,
		"keys that a collation would merge stay apart":        similarKeysStayApart,
		"the purge takes all but live records":                purgeTakesAllButLiveRecords,
		"the purge spares a row that gets a new record":       purgeSparesANewRecord,
		"a batch acts in order":                               batchActsInOrder,
		"a batch takes one round trip":                        batchTakesOneRoundTrip,
		"writes need no transaction":                          writesNeedNoTransaction,
		"duplicates seldom pay for a miss":                    duplicatesSeldomPayForAMiss,
		"misses are answered":                                 missesAreAnswered,
		"a session without autocommit is no answer":           sessionWithoutAutocommitIsNoAnswer,
		"shortcuts run in a fit session":                      shortcutsRunInAFitSession,
		"shortcuts yield to one statement at a time":          shortcutsYieldToOneStatementAtATime,
		"errors keep their text":                              errorsKeepTheirText,
		"statements are prepared once":                        statementsArePreparedOnce,
		"the largest batch fits in a packet":                  largestBatchFits,
		"a locked row fails no other call of its batch":       lockedRowFailsNoOtherCall,
		"duplicates outlast the rollback of their rival":      duplicatesOutlastARollback,
		"a swap that comes late revives no expired record":    lateSwapRevivesNothing,
		"a client that freezes loses its locks":               frozenClientLosesItsLocks,
		"renewals pass a jam":                                 renewalsPassAJam,
		"fences rise when the clock or the counter is behind": fencesRise,
		"rows without the commit's reply are no answer":       rowsAloneAreNoAnswer,
		"transactions end with a bare word":                   transactionsEndWithABareWord,
		"tables work in Oracle mode":                          tablesWorkInOracleMode,
		"an abandoned wait counts against the pool":           abandonedWaitCountsAgainstThePool,
		"a golden list outlasts a purge":                      goldenListOutlastsAPurge,
		"a list costs as much as its open records":            listCostFollowsOpenRecords,
		"a list waits for no locked row":                      lockedRowHoldsUpNoList,
		"Ready leaves no row":                                 readyLeavesNoRow,
		"lost replies":                                        lostReplies,
		"pasted URLs work":                                    pastedURLsWork,
		"Open names what is wrong":                            openNamesWhatIsWrong,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(newSite(t, addr))
		})
	}
}

func byServer(onMariaDB, onMySQL string) string {
	if testserver.OracleMySQL {
		return onMySQL
	}
	return onMariaDB
}

func needsMariaDB(t *testing.T, feature string) {
	if testserver.OracleMySQL {
		t.Skip("MySQL has no", feature)
	}
}

// awkward has a session depart from each default that a careless statement would rest on.
var awkward = url.Values{
	"autocommit": {"0"}, "completion_type": {"CHAIN"}, "tx_isolation": {"'SERIALIZABLE'"}, "sql_select_limit": {"1"}, "sql_safe_updates": {"1"},
	"sql_mode": {"'ANSI,NO_BACKSLASH_ESCAPES,PAD_CHAR_TO_FULL_LENGTH" + byServer(",EMPTY_STRING_IS_NULL,SIMULTANEOUS_ASSIGNMENT", ",TRADITIONAL") + "'"},
	"charset":  {"sjis"}, "clientFoundRows": {"true"}, "parseTime": {"true"}, "columnsWithAlias": {"true"},
}.Encode()

// The suite is costly, so one run has clients of every sort. Those on awkward pools also disagree about
// the time of day, as a server would with itself when daylight saving begins.
func conformsWithMixedClients(s *site) {
	borrowing := func(params string) func(context.Context) (backend.Store, error) {
		db := s.pool(awkward + "&" + params)
		db.SetMaxIdleConns(40)
		return func(context.Context) (backend.Store, error) { return mysql.New(db, mysql.Options{}), nil }
	}
	sorts := []func(context.Context) (backend.Store, error){
		storefaults.Config(s.url(), slack).Open,
		borrowing("multiStatements=true&time_zone=" + url.QueryEscape("'-12:00'")),
		borrowing("multiStatements=false&time_zone=" + url.QueryEscape("'+13:00'")),
	}
	var opened atomic.Int32
	conformance.Run(s.T, conformance.Config{Slack: slack, Open: func(ctx context.Context) (backend.Store, error) {
		return sorts[int(opened.Add(1))%len(sorts)](ctx)
	}})
}

func TestConformanceOfAGivenServer(t *testing.T) {
	if os.Getenv("DEDUP_TEST_MYSQL_URL") == "" {
		t.Skip("DEDUP_TEST_MYSQL_URL is not set; TestOnOneServer runs the suite on a server of its own")
	}
	conformance.Run(t, storefaults.Config(testserver.MySQLURL(t), slack))
}

func borrowedSessionKeepsItsSettings(s *site) {
	for _, params := range []string{"multiStatements=true", "multiStatements=false"} {
		db := s.pool(awkward + "&innodb_lock_wait_timeout=77&wait_timeout=777&" + params)
		db.SetMaxOpenConns(1)
		inTransactionAndIsolation := byServer(`@@in_transaction, @@tx_isolation`, `(SELECT count(*) FROM performance_schema.events_transactions_current
			WHERE thread_id = PS_CURRENT_THREAD_ID() AND state = 'ACTIVE'), @@transaction_isolation`)
		describe := func() (session string) {
			must(s.T, db.QueryRow(`SELECT CONCAT_WS(' ', CONNECTION_ID(), `+inTransactionAndIsolation+`, @@innodb_lock_wait_timeout,
				@@wait_timeout, @@sql_select_limit, @@sql_safe_updates, @@completion_type)`).Scan(&session))
			return session
		}
		before, store := describe(), s.borrow(db)
		must(s.T, errOf(store.Create(s.Context(), "k", value, time.Hour)))
		if findings, err := store.Audit(s.Context()); len(findings) != 1 || findings[0].Severe || err != nil {
			s.Errorf("with %s, Audit = %v, %v", params, findings, err)
		}
		rival := s.begin(`SELECT * FROM dedup_records WHERE record_key = 'k' FOR UPDATE`)
		if got := fmt.Sprint(batchtest.Outcomes(batchtest.To(store)(s.Context(), create("k"), create("other")))); got != "[failed new]" {
			s.Errorf("with %s, the batch gave %s", params, got)
		}
		must(s.T, rival.Rollback())
		// Close comes afterwards, since it cuts the connection of a purge that is running.
		if after := describe(); after != before {
			s.Errorf("with %s, the session was %q and is %q", params, before, after)
		}
		must(s.T, store.Close())
	}
}

func lostReplies(s *site) {
	storefaults.LostReplies(s.T, s.addr, func(_ *testing.T, addr string) backend.Store { return s.via(addr).open() })
}

func TestOutages(t *testing.T) {
	t.Parallel()
	server := testserver.StartMySQL(t, testserver.Options{})
	storefaults.Outages(t, server, storetest.OpenStore(t, testserver.MySQLAt(server.Addr)))
}
