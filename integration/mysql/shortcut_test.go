package mysql_test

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

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/patch"
	"github.com/dedup/dedup/internal/storetest"
)

// A store stops trying a shortcut for a while after it has missed. So these tests open a store for each miss.

// anyBytes is no valid text in any character set, and has all that would need an escape.
var anyBytes = []byte("\x00\xff'\\?\xf0\x9f\x92\xb0\x81")

// shortcutCalls has a call for each form of shortcut. All write, if plantOldRecord has run and none has been called since.
var shortcutCalls = map[string][]dispatch.Op{
	"Create":  {{Kind: dispatch.Create, Key: "fresh", Value: anyBytes, TTL: time.Hour}},
	"Creates": {create("fresh1"), create("fresh2")},
	"Swap":    {{Kind: dispatch.Swap, Key: "k", Old: []byte("old"), Value: anyBytes, TTL: time.Hour}},
	"Delete":  {batchtest.Op(dispatch.Delete, "k")},
	"Patch":   {patchOfOld},
}

// patchOfOld has values that are all head, so its answer is the whole record.
var patchOfOld = dispatch.Op{
	Kind: dispatch.Swap, Key: "k", Old: []byte("old"), Value: []byte("new"), TTL: time.Hour,
	Patch: patch.Between(patch.Pieces{[]byte("old")}, patch.Pieces{[]byte("new")}),
}

func (s *site) plantOldRecord() {
	s.exec(`DELETE FROM dedup_records; INSERT INTO dedup_records VALUES ('k', 'old', '2999-01-01')`)
}

// A counted store counts the requests that have a key with "mine" in it.
type counted struct {
	backend.Store
	requests, transactions atomic.Int32
}

func (s *site) openCounted() *counted {
	c, proxy := &counted{}, testserver.NewProxy(s.T, s.addr)
	proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
		if bytes.Contains(request, []byte("mine")) && !bytes.Contains(request, []byte("DELETE dedup_records")) {
			c.requests.Add(1)
			c.transactions.Add(int32(bytes.Count(request, []byte("START TRANSACTION"))))
		}
		return request
	})
	c.Store = s.via(proxy.Addr).open()
	return c
}

// want checks the counts since it was last called.
func (c *counted) want(s *site, what string, requests, transactions int32) {
	s.Helper()
	gotRequests, gotTransactions := c.requests.Swap(0), c.transactions.Swap(0)
	if gotRequests != requests || gotTransactions != transactions {
		s.Errorf("%s took %d requests with %d transactions, want %d with %d", what, gotRequests, gotTransactions, requests, transactions)
	}
}

func writesNeedNoTransaction(s *site) {
	ctx, store := s.Context(), s.openCounted()
	for key, ttl := range map[string]time.Duration{"mine": time.Hour, "list/mine": backend.Forever} {
		must(s.T, errOf(store.Create(ctx, key, anyBytes, ttl)))
		must(s.T, errOf(store.Swap(ctx, key, anyBytes, value, ttl)))
		must(s.T, errOf(store.Delete(ctx, key, value)))
		store.want(s, "the life of "+key, 3, 0)
		s.wantRecord(store, key, "")
		store.want(s, "a Get", 1, 1)
	}
	batchtest.To(store.Store)(ctx, create("mine1"), create("mine2"))
	store.want(s, "a batch of Creates", 1, 0)

	// This writes nothing if the expiry stays too, and must wait for the replica all the same.
	must(s.T, errOf(store.Swap(ctx, "mine1", []byte("new"), []byte("new"), time.Hour)))
	store.want(s, "a Swap for the same value", 1, 1)
}

func shortcutsYieldToOneStatementAtATime(s *site) {
	s.wantShortcutsToWrite(func() backend.Store { return storetest.OpenStore(s.T, s.url()+"&multiStatements=false") })
}

func duplicatesSeldomPayForAMiss(s *site) {
	ctx, store := s.Context(), s.openCounted()
	must(s.T, errOf(store.Create(ctx, "mine", value, time.Hour)))
	for range 50 {
		must(s.T, errOf(store.Create(ctx, "mine", anyBytes, time.Hour)))
	}
	store.want(s, "a Create and 50 duplicates", 52, 50)
	must(s.T, errOf(store.Swap(ctx, "mine", value, anyBytes, time.Hour)))
	store.want(s, "a Swap among duplicates", 1, 0)
	for i := range 40 {
		must(s.T, errOf(store.Create(ctx, fmt.Sprint("mine", i), value, time.Hour)))
	}
	store.want(s, "40 fresh keys", 40, 32)
}

func missesAreAnswered(s *site) {
	s.open()
	const live, expired = `'2999-01-01'`, `UTC_TIMESTAMP()`
	swap, remove := batchtest.Op(dispatch.Swap, "k"), batchtest.Op(dispatch.Delete, "k")
	for _, c := range []struct {
		value, expiry string
		ops           []dispatch.Op
		want          string
	}{
		{`'rival'`, live, []dispatch.Op{create("a"), create("k"), create("z")}, "[new rival new]"},
		{`'rival'`, live, []dispatch.Op{create("k")}, "[rival]"},
		{`'rival'`, expired, []dispatch.Op{create("k")}, "[new]"},
		{`NULL`, expired, []dispatch.Op{create("k")}, "[new]"},
		{`'old'`, expired, []dispatch.Op{swap}, "[]"},
		{`'old '`, live, []dispatch.Op{swap}, "[old ]"},
		{`'OLD'`, live, []dispatch.Op{remove}, "[OLD]"},
		{`'new'`, live, []dispatch.Op{swap}, "[new]"},
		{`'old'`, expired, []dispatch.Op{patchOfOld}, "[]"},
		{`'ol'`, live, []dispatch.Op{patchOfOld}, "[ol]"},
		{`'rival'`, live, []dispatch.Op{patchOfOld}, "[rival]"},
	} {
		store := s.open()
		s.exec(`REPLACE INTO dedup_records VALUES ('k', ` + c.value + `, ` + c.expiry + `)`)
		calls := batchtest.To(store)(s.Context(), c.ops...)
		if got := fmt.Sprint(batchtest.Outcomes(calls)); got != c.want {
			s.Errorf("over %s until %s, the calls gave %s, want %s", c.value, c.expiry, got, c.want)
		}
		for _, call := range calls {
			s.wantRecord(store, call.Key, string(call.Current))
		}
		must(s.T, store.Close())
	}
}

// wantShortcutsToWrite reads through another store, which sees only what has been committed.
func (s *site) wantShortcutsToWrite(open func() backend.Store) {
	s.Helper()
	reader := s.open()
	for name, ops := range shortcutCalls {
		store := open()
		s.plantOldRecord()
		for _, call := range batchtest.To(store)(s.Context(), ops...) {
			if call.Err != nil || !bytes.Equal(call.Current, call.Value) {
				s.Errorf("%s = %q, %v", name, call.Current, call.Err)
			}
			ctx, cancel := context.WithTimeout(s.Context(), 20*time.Second)
			if current, err := reader.Get(ctx, call.Key); err != nil || !bytes.Equal(current, call.Value) {
				s.Errorf("after %s, another store reads %q, %v", name, current, err)
			}
			cancel()
		}
		must(s.T, store.Close())
	}
}

// The proxy stands for one that gives its clients any of its sessions, and forgets their settings.
func sessionWithoutAutocommitIsNoAnswer(s *site) {
	proxy := testserver.NewProxy(s.T, s.addr)
	proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
		return bytes.Replace(request, []byte("SESSION autocommit = 1"), []byte("SESSION autocommit = 0"), 1)
	})
	s.open()
	for _, ops := range shortcutCalls {
		store := s.via(proxy.Addr).open()
		s.plantOldRecord()
		calls := batchtest.To(store)(s.Context(), ops...)
		must(s.T, store.Close()) // which rolls back what is open
		if call := calls[0]; call.Err == nil {
			s.wantRecord(s.open(), call.Key, string(call.Value))
		}
	}
}

func TestShortcutsDependOnNoSettingOfTheServer(t *testing.T) {
	t.Parallel()
	s := startSite(t, "autocommit=0", "transaction-isolation=SERIALIZABLE", "completion-type=CHAIN",
		"sql-mode=ANSI,NO_BACKSLASH_ESCAPES"+byServer(",EMPTY_STRING_IS_NULL,SIMULTANEOUS_ASSIGNMENT", ",HIGH_NOT_PRECEDENCE"), "default-time-zone=-11:00")
	s.admin = s.pool("multiStatements=true&autocommit=1&completion_type=0")
	// The server skips init_connect for a superuser.
	s.exec(`CREATE USER app IDENTIFIED BY 'secret'; GRANT ALL ON ` + s.database + `.* TO app;
		SET GLOBAL init_connect = 'SET character_set_connection = latin1, sql_safe_updates = 1'`)
	asApp := func() backend.Store { return storetest.OpenStore(t, strings.Replace(s.url(), "dedup:", "app:", 1)) }
	s.wantShortcutsToWrite(asApp)
	writesNeedNoTransaction(s)

	if !testserver.OracleMySQL {
		s.exec(`SET GLOBAL sql_mode = ORACLE`)
		s.wantShortcutsToWrite(asApp)
	}
	s.exec(`SET GLOBAL max_prepared_stmt_count = 0`)
	s.wantShortcutsToWrite(asApp)
}

// A trigger sees the session in which a shortcut runs.
func shortcutsRunInAFitSession(s *site) {
	store := s.open()
	s.exec(`CREATE TABLE seen (settings TEXT); CREATE TRIGGER see BEFORE INSERT ON dedup_records FOR EACH ROW
		INSERT INTO seen SELECT CONCAT_WS(' ', @@tx_isolation, @@innodb_lock_wait_timeout) FROM DUAL WHERE NEW.record_key = 'k'`)
	must(s.T, errOf(store.Create(s.Context(), "k", value, time.Hour)))
	var settings string
	must(s.T, s.admin.QueryRow(`SELECT settings FROM seen`).Scan(&settings))
	if settings != "READ-COMMITTED 1" {
		s.Errorf("the isolation level and the lock timeout are %s", settings)
	}
}

// A server may word its errors in any language, and the store sets its sessions' character set.
func errorsKeepTheirText(s *site) {
	const text = "geschlossen für Änderungen, закрыто"
	store := s.open()
	s.exec(`CREATE TRIGGER refuse BEFORE INSERT ON dedup_records FOR EACH ROW SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = '` + text + `'`)
	if _, err := store.Create(s.Context(), "k", value, time.Hour); !strings.Contains(fmt.Sprint(err), text) {
		s.Errorf("Create = %q", err)
	}
}

// A server has room for only so many statements, which the store shares with the application.
func statementsArePreparedOnce(s *site) {
	needsMariaDB(s.T, "shortcuts that are prepared")
	const prepareCommand = 0x16 // it follows a packet's header of four bytes
	var prepared atomic.Int32
	proxy := testserver.NewProxy(s.T, s.addr)
	proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
		if len(request) > 4 && request[4] == prepareCommand && bytes.Contains(request, []byte("dedup_records")) {
			prepared.Add(1)
		}
		return request
	})
	ctx, store := s.Context(), storetest.OpenStore(s.T, s.via(proxy.Addr).url()+"&pool_max_conns=1")
	for i := range 10 {
		for key, ttl := range map[string]time.Duration{fmt.Sprint(i): time.Hour + time.Duration(i), fmt.Sprint("list/", i): backend.Forever} {
			must(s.T, errOf(store.Create(ctx, key, anyBytes, ttl)))
			must(s.T, errOf(store.Swap(ctx, key, anyBytes, value, ttl)))
			must(s.T, errOf(store.Delete(ctx, key, value)))
		}
	}
	if got := prepared.Load(); got != 5 {
		s.Errorf("one connection has prepared %d statements, want 5", got)
	}
}

// The store's user is privileged, so the server would let it write.
func TestShortcutsWriteNothingOnAReadOnlyServer(t *testing.T) {
	t.Parallel()
	s := startSite(t)
	for name, ops := range shortcutCalls {
		store := storetest.OpenStore(t, s.url()+"&pool_max_conns=1")
		// The statements are prepared while the server takes writes.
		must(t, errOf(store.Create(t.Context(), "earlier", value, time.Hour)))
		must(t, errOf(store.Swap(t.Context(), "earlier", value, anyBytes, time.Hour)))
		must(t, errOf(store.Delete(t.Context(), "earlier", anyBytes)))
		s.plantOldRecord()
		s.exec(`SET GLOBAL read_only = ON`)
		if err := batchtest.To(store)(t.Context(), ops...)[0].Err; err == nil || !strings.Contains(err.Error(), "read-only") {
			t.Errorf("%s = %v", name, err)
		}
		var values string
		must(t, s.admin.QueryRow(`SELECT CONCAT_WS('', GROUP_CONCAT(value)) FROM dedup_records WHERE record_key NOT LIKE '-%'`).Scan(&values))
		if values != "old" {
			t.Errorf("after %s, the values are %q", name, values)
		}
		s.exec(`SET GLOBAL read_only = OFF`)
		must(t, store.Close())
	}
}

// The server commits a write whose wait is killed. So the retry finds its own value, which the replica lacks.
func TestShortcutsAndTheirRetriesWaitForTheReplica(t *testing.T) {
	t.Parallel()
	s := startSite(t, slices.Concat(testserver.SemiSync, []string{"rpl-semi-sync-master-enabled=OFF"})...)
	must(t, s.open().Close()) // which creates the tables
	for name, ops := range shortcutCalls {
		s.plantOldRecord()
		// The tag is how the store would find the statement if it gave up on it.
		s.wantToWaitUntilKilled(name, ops, `(info LIKE '/* dedup % */ INSERT%' OR info LIKE '/* dedup % */ UPDATE%')`)
		reader := s.open()
		s.wantRecord(reader, ops[0].Key, string(ops[0].Value))
		must(t, reader.Close())
		s.wantToWaitUntilKilled("the retry of "+name, ops, `info LIKE '/* dedup % */ COMMIT%'`)
	}
}

// wantToWaitUntilKilled sends ops while there is no replica. isStatement is the condition for the statement that must wait.
func (s *site) wantToWaitUntilKilled(name string, ops []dispatch.Op, isStatement string) {
	s.Helper()
	store := s.open()
	s.exec(`SET GLOBAL rpl_semi_sync_master_enabled = ON`)
	outcome := make(chan error, 1)
	go func() { outcome <- batchtest.To(store)(s.Context(), ops...)[0].Err }()
	testserver.Eventually(s.T, name+" to wait", func() error {
		return batchtest.Want(len(outcome) > 0 || s.sessions(isStatement+` AND `+waitsForReplica) > 0)
	})
	testserver.Eventually(s.T, "the call to end", func() error {
		s.killWaitingCommits()
		return batchtest.Want(len(outcome) > 0)
	})
	if err := <-outcome; err == nil {
		s.Errorf("%s got an answer that the replica lacks", name)
	}
	must(s.T, store.Close())
	s.stopWaiting()
}

// A failover begins like this. MySQL ends the wait, and reports the commit as a success.
func TestAShutdownGivesAWaitingCallNoAnswer(t *testing.T) {
	t.Parallel()
	s := startSite(t, slices.Concat(testserver.SemiSync, []string{"rpl-semi-sync-master-enabled=OFF"})...)
	var calls []func()
	var running sync.WaitGroup
	for name, ops := range map[string][]dispatch.Op{
		"Create": shortcutCalls["Create"], "Creates": shortcutCalls["Creates"], "Swap": shortcutCalls["Swap"], "Get": {batchtest.Op(dispatch.Get, "other")},
	} {
		send := batchtest.To(s.open())
		calls = append(calls, func() {
			if send(t.Context(), ops...)[0].Err == nil {
				t.Errorf("%s got an answer that the replica lacks", name)
			}
		})
	}
	s.plantOldRecord()
	s.exec(`SET GLOBAL rpl_semi_sync_master_enabled = ON`) // and there is no replica
	for _, call := range calls {
		running.Go(call)
	}
	s.await("the calls to wait", fmt.Sprint(`SELECT COUNT(*) >= `, len(calls), ` FROM information_schema.processlist WHERE `, isCommitting))
	s.await("a commit to wait", `SELECT COUNT(*) > 0 FROM information_schema.processlist WHERE `+waitsForReplica)
	_, _ = s.admin.Exec(`SHUTDOWN`) // the server may be gone before it answers
	running.Wait()
}
