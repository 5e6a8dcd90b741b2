package inbox_test

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/inbox"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// As in MySQL 8, the log has rows. It then leaves out a statement that has changed none.
const logOfRows = "binlog-format=ROW"

func (s mysqlShop) count(t *testing.T, from string) (rows int) {
	t.Helper()
	must(t, s.admin.QueryRow(`SELECT COUNT(*) FROM `+from).Scan(&rows))
	return rows
}

const runningCommits = `information_schema.processlist WHERE info = 'COMMIT'`

func (s mysqlShop) awaitCommits(t *testing.T, want int) {
	t.Helper()
	testserver.Eventually(t, fmt.Sprint(want, " commits to wait"), func() error {
		return s.admin.QueryRow(`SELECT 1 FROM `+runningCommits+` HAVING COUNT(*) = ?`, want).Scan(new(int))
	})
}

// giveUp ends the context of call when its commit waits for the replica, and returns its error.
func (s mysqlShop) giveUp(t *testing.T, call func(context.Context) error) error {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	before, outcome := s.count(t, runningCommits), make(chan error, 1)
	go func() { outcome <- call(ctx) }()
	testserver.Eventually(t, "the call to end", func() error {
		if len(outcome) > 0 {
			return nil
		}
		if s.count(t, runningCommits) > before {
			cancel()
		}
		return errors.New("it is running")
	})
	return <-outcome
}

func wantUnavailable(t *testing.T, err error) {
	t.Helper()
	if !errors.Is(err, dedup.ErrUnavailable) || !strings.Contains(err.Error(), "standby") {
		t.Errorf("a duplicate of a mark that the replica may lack = %v", err)
	}
}

func TestMySQLsDoneBeforeOutlivesARestartAndAFailover(t *testing.T) {
	t.Parallel()
	pair := testserver.StartMySQLPair(t, testserver.Options{Network: testserver.NewNetwork(t, 0), Config: []string{logOfRows}})
	primary, replica := pair.Servers[0], pair.Servers[1]
	s := newMySQLShop(t, primary.Addr, "")
	must(t, errOf(s.Once(t.Context(), "kept", s.order)))
	must(t, errOf(s.Once(t.Context(), "kept", s.order)))

	replica.Isolate()
	deliver := func(ctx context.Context) error { return errOf(s.Once(ctx, "k", s.order)) }
	wantError(t, s.giveUp(t, deliver), dedup.ErrUnknownOutcome, "")
	testserver.Eventually(t, "the commit to be in the log", func() error {
		return s.admin.QueryRow(`SELECT 1 FROM information_schema.processlist WHERE state LIKE 'Waiting for semi-sync ACK%'`).Scan(new(int))
	})
	primary.Kill()
	primary.Start()
	testserver.Eventually(t, "the restart to show the mark", func() error {
		return s.admin.QueryRow(`SELECT 1 FROM dedup_inbox WHERE key_hash = UNHEX(SHA2('k', 256))`).Scan(new(int))
	})
	s.db.SetMaxIdleConns(0)
	wantUnavailable(t, s.giveUp(t, deliver))

	pair.FailOver()
	s.admin = mysqlAt(t, testserver.MySQLDSN(replica.Addr))
	s.Inbox = inbox.MySQL(s.admin)
	s.run(t, `SET GLOBAL rpl_semi_sync_master_enabled = OFF`) // the new primary has no replica
	for key, lost := range map[string]bool{"kept": false, "k": true} {
		if ran, err := s.Once(t.Context(), key, s.order); ran != lost || err != nil {
			t.Errorf("after the failover, Once(%q) = %v, %v", key, ran, err)
		}
	}
	s.wantOrders(t, 2)
}

func TestMySQLWhileTheReplicaIsAway(t *testing.T) {
	t.Parallel()
	config := slices.Concat(testserver.SemiSync, []string{logOfRows, "rpl-semi-sync-master-enabled=OFF"})
	addr := testserver.StartMySQL(t, testserver.Options{Config: config}).Addr
	for name, test := range map[string]func(mysqlShop, *testing.T){
		"every call waits, until its context ends":      mysqlShop.everyCallWaits,
		"a user who may not delete waits too":           mysqlShop.waitsWithFewRights,
		"a successor has another name for its setting":  mysqlShop.waitsUnderAnotherName,
		"a batch that rolls back confirms no duplicate": mysqlShop.failedBatchConfirmsNothing,
		"calls that give up take no more connections":   mysqlShop.abandonedCommitsDoNotPileUp,
		"a commit that is lost holds up no other":       mysqlShop.lostCommitHoldsNothingUp,
	} {
		t.Run(name, func(t *testing.T) {
			s := newMySQLShop(t, addr, "")
			must(t, errOf(inbox.Do(t.Context(), s.Inbox, "k", one)))
			defer s.stopWaiting(t)
			test(s, t)
		})
	}
}

func one(context.Context, *sql.Tx) (int, error) { return 1, nil }

// startWaiting has commits wait for a replica, which the server does not have.
func (s mysqlShop) startWaiting(t *testing.T) {
	s.run(t, `SET GLOBAL rpl_semi_sync_master_enabled = ON`)
}

func (s mysqlShop) stopWaiting(t *testing.T) {
	if testserver.OracleMySQL { // on which no KILL ends the wait
		s.run(t, `SET GLOBAL rpl_semi_sync_master_enabled = OFF`)
		s.awaitCommits(t, 0)
		return
	}
	testserver.Eventually(t, "the commits to end", func() error {
		var id int
		if s.admin.QueryRow(`SELECT id FROM `+runningCommits).Scan(&id) != nil {
			return nil
		}
		_, _ = s.admin.Exec(fmt.Sprint("KILL QUERY ", id)) // it may have ended by now
		return errors.New("one was waiting")
	})
	s.run(t, `SET GLOBAL rpl_semi_sync_master_enabled = OFF`)
}

func (s mysqlShop) everyCallWaits(t *testing.T) {
	s.run(t, `INSERT INTO dedup_inbox (key_hash, claimed_at, claim_id) VALUES ('old', '2000-01-01', '')`)
	for name, call := range map[string]func(context.Context) error{
		"new work":  func(ctx context.Context) error { return errOf(s.Once(ctx, "new", s.order)) },
		"Once":      func(ctx context.Context) error { return errOf(s.Once(ctx, "k", s.order)) },
		"OnceBatch": func(ctx context.Context) error { return errOf(s.OnceBatch(ctx, []string{"k"}, s.orderAll)) },
		"Do":        func(ctx context.Context) error { return errOf(inbox.Do(ctx, s.Inbox, "k", one)) },
		"Purge":     func(ctx context.Context) error { return errOf(s.Purge(ctx, time.Hour)) },
		"Ping":      s.Ping,
	} {
		s.startWaiting(t)
		if err := s.giveUp(t, call); !errors.Is(err, context.Canceled) {
			t.Errorf("%s = %v", name, err)
		}
		s.stopWaiting(t)
	}

	s.startWaiting(t)
	tx, committed := s.hold(t, "k"), make(chan error, 1)
	go func() { committed <- tx.Commit() }()
	s.awaitCommits(t, 1)
	s.stopWaiting(t)
	<-committed //nolint:errcheck // how a wait that was ended is reported depends on the server
	if marks := s.count(t, `dedup_inbox`); marks != 2 {
		t.Errorf("there are %d marks of 2 keys", marks)
	}
}

func (s mysqlShop) waitsWithFewRights(t *testing.T) {
	s.run(t, `CREATE USER app IDENTIFIED BY 'app'; GRANT SELECT, INSERT ON dedup_inbox TO app`)
	box := inbox.MySQL(mysqlAt(t, strings.Replace(testserver.MySQLDSN(s.proxy.Addr), "dedup:secret", "app:app", 1)))
	deliver := func(ctx context.Context) error { return errOf(box.Once(ctx, "k", storetest.Nothing)) }
	must(t, errors.Join(deliver(t.Context()), box.Ping(t.Context())))
	if marks := s.count(t, `dedup_inbox`); marks != 1 {
		t.Errorf("without replication, there are %d marks of one key", marks)
	}
	s.startWaiting(t)
	wantUnavailable(t, s.giveUp(t, deliver))
}

// The proxy makes the name that the inbox has learned one that the server does not know.
func (s mysqlShop) waitsUnderAnotherName(t *testing.T) {
	deliver := func(ctx context.Context) error { return errOf(s.Once(ctx, "k", s.order)) }
	must(t, deliver(t.Context()))
	s.proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
		return bytes.Replace(request, []byte("@@GLOBAL.rpl_"), []byte("@@GLOBAL.old_"), 1)
	})
	s.startWaiting(t)
	wantUnavailable(t, s.giveUp(t, deliver))
}

func (s mysqlShop) failedBatchConfirmsNothing(t *testing.T) {
	s.startWaiting(t)
	b, _ := s.OnceBatch(t.Context(), []string{"k", "new"}, func(context.Context, dedup.Batch) error { return io.EOF })
	wantUnavailable(t, b.Errs[0])
}

// The pool has no limit.
func (s mysqlShop) abandonedCommitsDoNotPileUp(t *testing.T) {
	s.startWaiting(t)
	wantError(t, s.giveUp(t, s.Ping), context.Canceled, "")
	for _, key := range numbered("", 5) {
		together(t, func() error {
			ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
			defer cancel()
			if ran, err := s.Once(ctx, key, s.order); ran || err == nil || s.Ping(ctx) == nil {
				return fmt.Errorf("Once = %v, %w", ran, err)
			}
			return nil
		})
	}
	if commits := s.count(t, runningCommits); commits != 1 {
		t.Errorf("%d commits are waiting", commits)
	}
	s.stopWaiting(t)
	must(t, errOf(s.Once(t.Context(), "later", s.order)))
	testserver.Eventually(t, "the pool to get its connections back", func() error {
		if inUse := s.db.Stats().InUse; inUse > 0 {
			return fmt.Errorf("%d are in use", inUse)
		}
		return nil
	})
}

// A host that has vanished answers no commit, and its successor does not know of it.
func (s mysqlShop) lostCommitHoldsNothingUp(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var lost atomic.Bool
	s.proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
		if bytes.HasSuffix(chunk, []byte("COMMIT")) && lost.CompareAndSwap(false, true) {
			cancel()
			return nil
		}
		return chunk
	})
	wantError(t, errOf(s.Once(ctx, "lost", s.order)), dedup.ErrUnknownOutcome, "")
	must(t, errOf(s.Once(t.Context(), "next", s.order)))
	if orders := s.count(t, `orders`); orders != 1 {
		t.Errorf("there are %d orders", orders)
	}
}
