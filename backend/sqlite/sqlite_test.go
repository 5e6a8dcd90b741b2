package sqlite

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ncruces/go-sqlite3"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/conformance"
	"github.com/dedup/dedup/internal/storetest"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	url := storetest.SQLiteURL(t)
	conformance.Run(t, conformance.Config{
		Open:  func(ctx context.Context) (backend.Store, error) { return backend.Open(ctx, url) },
		Slack: 10 * time.Millisecond,
	})
}

// Like the golden records, this is never changed to make a test pass.
func TestFormatVersion1(t *testing.T) {
	path, ctx := newPath(t), t.Context()
	s := openWith(t, path, new(testClock).now)
	must(t, errOf(s.Create(ctx, "plain", mine, time.Second)))
	must(t, errOf(s.Create(ctx, "list/open", theirs, backend.Forever)))
	must(t, errOf(s.Fence(ctx, "plain", mine)))

	file := outsider(t, path, "")
	for query, want := range map[string]string{
		`SELECT * FROM pragma_application_id, pragma_user_version, pragma_journal_mode`: "1684305264|1|wal",
		`SELECT key, quote(expires_at), quote(value) FROM dedup_records ORDER BY key`: "list/open|NULL|X'746865697273'\n" +
			"plain|1800000001000002|X'6D696E65'",
		`SELECT * FROM dedup_fences`: "1800000000000000",
		`SELECT sql FROM sqlite_schema WHERE sql NOT NULL`: `
			CREATE TABLE dedup_records ( key TEXT NOT NULL UNIQUE, expires_at INTEGER, value BLOB NOT NULL ) STRICT
			CREATE INDEX dedup_records_expiring ON dedup_records (expires_at) WHERE expires_at IS NOT NULL
			CREATE INDEX dedup_records_listed ON dedup_records (key) WHERE expires_at IS NULL
			CREATE TABLE dedup_fences (latest INTEGER NOT NULL) STRICT`,
	} {
		got := dump(t, file, query)
		if fmt.Sprint(strings.Fields(got)) != fmt.Sprint(strings.Fields(want)) {
			t.Errorf("%s gives\n%s\nwant\n%s", query, got, want)
		}
	}
}

// No kill of a process can show that a commit is synced, so this reads the settings.
func TestCommitsWaitForTheDisk(t *testing.T) {
	s := openAt(t, newPath(t))
	must(t, s.db.use(t.Context(), func() error {
		if got := dump(t, s.db.conn, `SELECT * FROM pragma_synchronous, pragma_fullfsync`); got != "2|1" {
			t.Errorf("synchronous and fullfsync are %s", got)
		}
		return nil
	}))
}

func TestNoQueryReadsAllRecords(t *testing.T) {
	path := newPath(t)
	openAt(t, path)
	file := outsider(t, path, "")
	for query, index := range map[string]string{
		selectPage: "dedup_records_listed", selectExpired: "dedup_records_expiring",
		selectRecord: "(key=?)", swapRecord: "(key=?)", deleteRecord: "(key=?)", raiseFence: "(key=?)",
	} {
		if plan := dump(t, file, "EXPLAIN QUERY PLAN "+query); !strings.Contains(plan, index) || strings.Contains(plan, "TEMP") {
			t.Errorf("%s has the plan %s", query, plan)
		}
	}
}

// Both traps are here: a change to WAL that fails at once, and a transaction that reads before it writes.
func TestStoresThatStartTogetherHaveOneWinner(t *testing.T) {
	t.Parallel()
	for range 15 {
		url := storetest.SQLiteAt(t.TempDir() + "/new/dedup.db")
		winners := make([][]byte, 8)
		var wg sync.WaitGroup
		for i := range winners {
			wg.Go(func() {
				s, err := backend.Open(t.Context(), url)
				if err == nil {
					_, readErr := s.Get(t.Context(), "k")
					winners[i], err = s.Create(t.Context(), "k", []byte{byte(i)}, time.Hour)
					err = errors.Join(readErr, err, s.Close())
				}
				if err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
		for _, winner := range winners {
			if string(winner) != string(winners[0]) {
				t.Fatalf("the winners are %v", winners)
			}
		}
	}
}

func TestWhileAnotherProgramHoldsTheLock(t *testing.T) {
	t.Parallel()
	path := newPath(t)
	s := openAt(t, path)
	holder := outsider(t, path, "BEGIN IMMEDIATE")

	hurried, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if _, err := s.Create(hurried, "hurried", mine, time.Hour); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("at its deadline, Create = %v", err)
	}
	err := s.db.transact(hurried, func(int64) error { return nil })
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("after its deadline, transact = %v", err)
	}

	g := storetest.New(t, s, dedup.WithTimeout(3*time.Second))
	_, err = g.Acquire(t.Context(), "k")
	if !errors.Is(err, dedup.ErrUnavailable) || !errors.Is(err, errLocked) {
		t.Errorf("Acquire = %v", err)
	}

	waiting := openAt(t, path)
	ended := make(chan error)
	go func() { ended <- errOf(waiting.Get(t.Context(), "k")) }()
	must(t, waiting.Close())
	if err := <-ended; !errors.Is(err, backend.ErrClosed) {
		t.Errorf("at Close, Get = %v", err)
	}

	must(t, holder.Exec("ROLLBACK"))
	must(t, errOf(s.Create(t.Context(), "later", mine, time.Hour)))
}

// With POSIX locks, to close any descriptor of a file drops all that the process holds on it.
func TestABackupInTheSameProcessDropsNoLock(t *testing.T) {
	path := newPath(t)
	s := openAt(t, path)
	rival := outsider(t, path, "PRAGMA busy_timeout = 0")
	must(t, s.db.transact(t.Context(), func(int64) error {
		for _, file := range s.db.files {
			_, _ = os.ReadFile(file.path) // Windows refuses to read what is locked
		}
		if err := rival.Exec("BEGIN IMMEDIATE"); !errors.Is(err, sqlite3.BUSY) {
			t.Errorf("a second writer got %v", err)
		}
		return nil
	}))
}

func TestABusyStoreLeavesGapsForOthers(t *testing.T) {
	s := openAt(t, newPath(t))
	var lastEnd time.Time
	must(t, s.db.transact(t.Context(), func(int64) error {
		time.Sleep(maxStreak)
		lastEnd = time.Now()
		return s.db.conn.run(`SELECT 1`)
	}))
	must(t, s.db.transact(t.Context(), func(int64) error {
		if free := time.Since(lastEnd); free < gap {
			t.Errorf("the lock was free for %v", free)
		}
		return nil
	}))
}

func TestTheClockIsReadUnderTheLock(t *testing.T) {
	path := newPath(t)
	var mu sync.Mutex // the background purge reads the clock too
	var rival *conn
	s := openWith(t, path, func() time.Time {
		mu.Lock()
		defer mu.Unlock()
		if err := rival.Exec("BEGIN IMMEDIATE; ROLLBACK"); !errors.Is(err, sqlite3.BUSY) {
			t.Errorf("another writer got %v", err)
		}
		return time.Now()
	})
	mu.Lock()
	rival = outsider(t, path, "PRAGMA busy_timeout = 0")
	mu.Unlock()
	wantValue(t, s, "k", nil)
	must(t, s.Close())
}

func TestWhenTheClockSteps(t *testing.T) {
	var clock testClock
	s, ctx := openWith(t, newPath(t), clock.now), t.Context()
	must(t, errOf(s.Create(ctx, "lease", mine, time.Minute)))
	must(t, errOf(s.Create(ctx, "tasks/1", mine, backend.Forever)))
	var latest uint64
	wantHigherFence := func(holder []byte) {
		t.Helper()
		fence, err := s.Fence(ctx, "lease", holder)
		if err != nil || fence <= latest {
			t.Errorf("after the fence %d comes %d, %v", latest, fence, err)
		}
		latest = fence
	}
	wantHigherFence(mine)

	clock.step(-time.Hour)
	wantHigherFence(mine)
	clock.step(time.Hour + time.Minute)
	wantValue(t, s, "lease", mine)

	// A step forward ends the lease. Its holder can then change nothing, even if the clock comes back.
	const century = 100 * 365 * 24 * time.Hour
	clock.step(century)
	must(t, errOf(s.Create(ctx, "lease", theirs, time.Minute)))
	wantValue(t, s, "tasks/1", mine)
	clock.step(-century)
	must(t, errOf(s.Swap(ctx, "lease", mine, []byte("stale"), time.Minute)))
	wantValue(t, s, "lease", theirs)
	wantHigherFence(theirs)
}
