package inbox_test

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/inbox"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/mq"
)

// firstSchema is the table of the first release. Users have it: never change this to make a test pass.
const firstSchema = `CREATE TABLE IF NOT EXISTS dedup_inbox (
	key_hash   bytea PRIMARY KEY,
	claimed_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX IF NOT EXISTS dedup_inbox_claimed_at ON dedup_inbox (claimed_at);`

// orderFor returns work that writes an order, and ends as it is told.
func orderFor[T, Tx any](s shop[Tx], value T, err error) func(context.Context, Tx) (T, error) {
	return func(_ context.Context, tx Tx) (T, error) {
		return value, errors.Join(s.exec(tx, `INSERT INTO orders VALUES ('tea')`), err)
	}
}

func wantError(t *testing.T, err, want error, cause string) {
	t.Helper()
	if !errors.Is(err, want) || !strings.Contains(err.Error(), cause) || errors.Is(err, dedup.ErrUnavailable) {
		t.Errorf("error = %v, want %v with %q", err, want, cause)
	}
}

func TestDo(t *testing.T) {
	t.Run("pgx", func(t *testing.T) {
		pool, proxy := connect(t)
		shop[pgx.Tx]{Inbox: inbox.Pgx(pool), pool: pool, proxy: proxy, exec: func(tx pgx.Tx, statement string) error {
			return errOf(tx.Exec(t.Context(), statement))
		}}.testDo(t)
	})
	t.Run("sql", func(t *testing.T) {
		pool, proxy := connect(t)
		shop[*sql.Tx]{Inbox: inbox.SQL(dbAt(t, testserver.PostgresAt(proxy.Addr))), pool: pool, proxy: proxy, exec: func(tx *sql.Tx, statement string) error {
			return errOf(tx.Exec(statement))
		}}.testDo(t)
	})
}

func (s shop[Tx]) testDo(t *testing.T) {
	ctx, body := t.Context(), dedup.Fingerprint([]byte("body"))
	t.Run("a table of the first release serves on, and is migrated with its rows", func(t *testing.T) {
		must(t, errOf(s.pool.Exec(ctx, firstSchema+`INSERT INTO dedup_inbox VALUES (sha256('old'))`)))
		must(t, s.CreateTable(ctx))
		must(t, errOf(s.Once(ctx, "before", s.order)))
		wantError(t, errOf(inbox.Do(ctx, s.Inbox, "new", orderFor(s, 1, nil))), dedup.ErrInvalid, "inbox.Schema()")
		wantError(t, errOf(inbox.Peek[int](ctx, s.Inbox, "new")), dedup.ErrInvalid, "inbox.Schema()")
		must(t, errOf(s.pool.Exec(ctx, `ALTER TABLE dedup_inbox ADD fingerprint bytea`))) // half is not enough
		wantError(t, errOf(inbox.Do(ctx, s.Inbox, "new", orderFor(s, 1, nil))), dedup.ErrInvalid, "inbox.Schema()")
		s.wantOrders(t, 1)

		// Two processes migrate at once, and both wait for work that is running.
		migrated := make(chan error, 2)
		must(t, errOf(s.Once(ctx, "during", func(context.Context) error {
			for range 2 {
				go func() { migrated <- errOf(s.pool.Exec(ctx, inbox.Schema())) }()
			}
			testserver.Eventually(t, "both to wait", func() error {
				return s.pool.QueryRow(ctx, `SELECT FROM pg_locks WHERE NOT granted HAVING count(*) = 2`).Scan()
			})
			return nil
		})))
		must(t, errors.Join(<-migrated, <-migrated))
		for _, key := range []string{"old", "before"} {
			must(t, errOf(s.Once(ctx, key, s.order)))
			wantError(t, errOf(inbox.Do(ctx, s.Inbox, key, orderFor(s, 1, nil), body)), dedup.ErrNoResult, "Once or Claim")
		}
		must(t, errOf(inbox.Do(ctx, s.Inbox, "new", orderFor(s, 1, nil))))
		must(t, errOf(s.Once(ctx, "new", s.order)))
		s.wantOrders(t, 1)
	})
	t.Run("the format", func(t *testing.T) {
		const row = `decode('230d8358dc8e8890b4c58deeb62912ee', 'hex'), decode('01226f6b22', 'hex')`
		must(t, errOf(s.pool.Exec(ctx, `INSERT INTO dedup_inbox (key_hash, fingerprint, result) VALUES (sha256('planted'), `+row+`)`)))
		if r, err := inbox.Do(ctx, s.Inbox, "planted", orderFor(s, "", nil), body); r != (dedup.Result[string]{Value: "ok", Replayed: true}) {
			t.Errorf("Do = %+v, %v", r, err)
		}
		must(t, errOf(inbox.Do(ctx, s.Inbox, "order-42", func(ctx context.Context, _ Tx) (string, error) {
			if key, err := dedup.StepKey(ctx, "charge"); key != "hBjtSuOnqoySvf5lgy0mO0axhWcJ4lxE" {
				t.Errorf("StepKey = %q, %v", key, err)
			}
			return "ok", nil
		}, body)))
		must(t, s.pool.QueryRow(ctx, `SELECT FROM dedup_inbox WHERE key_hash = sha256('order-42') AND (fingerprint, result) = (`+row+`)`).Scan())
	})
	t.Run("one of many runs, and all get its result", func(t *testing.T) {
		var callers, winner, sum atomic.Int64
		together(t, func() error {
			r, err := inbox.Do(ctx, s.Inbox, "race", orderFor(s, callers.Add(1), nil), body)
			if sum.Add(r.Value); r.Ran {
				winner.Store(r.Value)
			}
			return err
		})
		if p, err := inbox.Peek[int64](ctx, s.Inbox, "race"); sum.Load() != 16*winner.Load() || p.Status != dedup.StatusDone || p.Value != winner.Load() {
			t.Errorf("run %d won, the results add up to %d, and Peek = %+v, %v", winner.Load(), sum.Load(), p, err)
		}
		wantError(t, errOf(inbox.Do(ctx, s.Inbox, "race", orderFor(s, 0, nil))), dedup.ErrMismatch, "")
		s.wantOrders(t, 1)
	})
	t.Run("no bytes are a result too", func(t *testing.T) {
		for range 2 {
			must(t, errOf(inbox.Do(ctx, s.Inbox, "empty", orderFor(s, []byte(nil), nil))))
		}
		s.wantOrders(t, 1)
	})
	t.Run("a replay is equal or an error", func(t *testing.T) {
		type unkept struct{ cents int }
		r, err := inbox.Do(ctx, s.Inbox, "lossy", orderFor(s, unkept{5}, nil))
		if wantError(t, err, dedup.ErrInvalid, "keeps no field"); r.Ran {
			t.Error("the work ran")
		}
		type halfKept struct{ ID, cents int }
		wantError(t, errOf(inbox.Do(ctx, s.Inbox, "lossy", orderFor(s, halfKept{1, 5}, nil))), dedup.ErrInvalid, "result.cents")

		type old struct{ Amount int64 }
		type renamed struct{ Cents int64 }
		must(t, errOf(inbox.Do(ctx, s.Inbox, "renamed", func(context.Context, Tx) (old, error) { return old{1<<53 + 1}, nil })))
		wantError(t, errOf(inbox.Do(ctx, s.Inbox, "renamed", orderFor(s, renamed{}, nil))), dedup.ErrNoResult, "result.Cents")
		wantError(t, errOf(inbox.Peek[renamed](ctx, s.Inbox, "renamed")), dedup.ErrNoResult, "result.Cents")
		wantError(t, errOf(inbox.Peek[any](ctx, s.Inbox, "renamed")), dedup.ErrNoResult, "float64")
	})
	t.Run("what cannot be replayed rolls back", func(t *testing.T) {
		declined := dedup.Final("declined", errors.New("no funds"))
		wantError(t, errOf(inbox.Do(ctx, s.Inbox, "bad", orderFor(s, 1, declined))), declined, "")
		wantError(t, errOf(inbox.Do(ctx, s.Inbox, "bad", orderFor(s, make([]byte, dedup.MaxResult+1), nil))), dedup.ErrInvalid, "the limit is 524288")
		wantError(t, errOf(inbox.Do(ctx, s.Inbox, "bad", orderFor(s, make(chan int), nil))), dedup.ErrInvalid, "chan int")
		err := errOf(inbox.Do(ctx, s.Inbox, "bad", orderFor(s, struct{ Name string }{"\xff"}, nil)))
		if wantError(t, err, dedup.ErrInvalid, "Name"); errors.Is(err, dedup.ErrNoResult) {
			t.Errorf("%v says that the work is done", err)
		}
		if p, err := inbox.Peek[int](ctx, s.Inbox, "bad"); p.Status != dedup.StatusAbsent || err != nil {
			t.Errorf("Peek = %+v, %v", p, err)
		}
		s.wantOrders(t, 0)
	})
	t.Run("the reply to the commit is lost", func(t *testing.T) {
		var lost atomic.Bool
		s.proxy.FilterReplies(func(c *testserver.Conn, chunk []byte) []byte {
			if bytes.Contains(chunk, []byte("COMMIT")) && !lost.Swap(true) {
				c.Cut()
				return nil
			}
			return chunk
		})
		wantError(t, errOf(inbox.Do(ctx, s.Inbox, "unconfirmed", orderFor(s, 1, nil))), dedup.ErrUnknownOutcome, "")
		if r, err := inbox.Do(ctx, s.Inbox, "unconfirmed", orderFor(s, 2, nil)); r.Value != 1 {
			t.Errorf("Do = %+v, %v", r, err)
		}
		s.wantOrders(t, 1)
	})
	t.Run("a result that the table refuses, or of a later format", func(t *testing.T) {
		must(t, errOf(s.pool.Exec(ctx, `ALTER TABLE dedup_inbox ADD CHECK (result <> '\x013133');
			INSERT INTO dedup_inbox (key_hash, result) VALUES (sha256('later'), '\x0237')`)))
		if _, err := inbox.Do(ctx, s.Inbox, "refused", orderFor(s, 13, nil)); !strings.Contains(fmt.Sprint(err), "rolled back") {
			t.Errorf("Do = %v", err)
		}
		wantError(t, errOf(inbox.Do(ctx, s.Inbox, "later", orderFor(s, 1, nil))), dedup.ErrNoResult, "format version")
		s.wantOrders(t, 0)
	})
	t.Run("a mark is purged between its claim and its read", func(t *testing.T) {
		must(t, errOf(inbox.Do(ctx, s.Inbox, "purged", orderFor(s, 1, nil))))
		var purged atomic.Bool
		s.proxy.FilterReplies(func(_ *testserver.Conn, chunk []byte) []byte {
			if bytes.Contains(chunk, []byte("SELECT 1")) && !purged.Swap(true) { // the answer to the claim
				_, _ = s.pool.Exec(ctx, `DELETE FROM dedup_inbox WHERE key_hash = sha256('purged')`) // the next check tells
			}
			return chunk
		})
		if r, err := inbox.Do(ctx, s.Inbox, "purged", orderFor(s, 2, nil)); !r.Ran || err != nil {
			t.Errorf("Do = %+v, %v", r, err)
		}
		s.wantOrders(t, 2)
	})
	t.Run("wrong arguments", func(t *testing.T) {
		wantError(t, errOf(inbox.Do(ctx, s.Inbox, "k", orderFor(s, 1, nil), dedup.Resumable())), dedup.ErrInvalid, "Resumable")
		wantError(t, errOf(inbox.Do(ctx, s.Inbox, "", orderFor(s, 1, nil))), dedup.ErrInvalid, "key")
		wantError(t, errOf(inbox.Do[int](ctx, s.Inbox, "k", nil)), dedup.ErrInvalid, "nil")
	})
}

func TestDoUnderStrictIsolation(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	pool, err := pgxpool.New(ctx, testserver.PostgresAt(testserver.StartPostgres(t, testserver.Options{}).Addr)+"?pool_max_conns=16&default_transaction_isolation=serializable")
	must(t, err)
	defer pool.Close()
	box := inbox.Pgx(pool)
	must(t, box.CreateTable(ctx))
	var calls atomic.Int64
	together(t, func() error {
		for range 20 {
			want := calls.Add(1) / 2 // each key gets two calls
			if r, err := inbox.Do(ctx, box, fmt.Sprint(want), func(context.Context, pgx.Tx) (int64, error) { return want, nil }); err != nil || r.Value != want {
				return fmt.Errorf("Do = %+v, %w", r, err)
			}
		}
		return nil
	})
}

func TestAReplayWaitsForTheStandby(t *testing.T) {
	primary := withAMarkThatTheStandbyLacks(t, inbox.Schema())
	must(t, errOf(poolAt(t, testserver.PostgresAt(primary)+"?synchronous_commit=local").Exec(t.Context(), `UPDATE dedup_inbox SET result = '\x0137'`)))
	testserver.CancelOnceItWaits(t, primary, func(ctx context.Context) {
		r, err := inbox.Do(ctx, inbox.Pgx(poolAt(t, testserver.PostgresAt(primary))), "k", func(context.Context, pgx.Tx) (int, error) { return 0, nil })
		if r != (dedup.Result[int]{}) || !errors.Is(err, dedup.ErrUnavailable) {
			t.Errorf("Do = %+v, %v", r, err)
		}
	})
}

func TestAConsumerWithAnInboxTakesNoOptions(t *testing.T) {
	config := mq.Config[int]{Name: "billing", Options: []dedup.CallOption{dedup.Resumable()}}
	wantError(t, errOf(mq.New(inbox.Pgx(nil), func(context.Context, int) error { return nil }, config)), dedup.ErrInvalid, "inbox")
}
