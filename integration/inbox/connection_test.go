package inbox_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/dedup/dedup/inbox"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/mq"
)

func TestAConnectionThatDiesUnderAHandlerCostsNoAttempt(t *testing.T) {
	pool, proxy := connect(t)
	const terminate = `SELECT pg_terminate_backend(pg_backend_pid())`
	execSQL := func(ctx context.Context, tx *sql.Tx, statement string) error {
		return errOf(tx.ExecContext(ctx, statement))
	}
	t.Run("pgx", func(t *testing.T) {
		wantSpared(t, inbox.Pgx(pool), terminate, func(ctx context.Context, tx pgx.Tx, statement string) error { return errOf(tx.Exec(ctx, statement)) })
	})
	t.Run("database/sql", func(t *testing.T) {
		wantSpared(t, inbox.SQL(dbAt(t, testserver.PostgresAt(proxy.Addr))), terminate, execSQL)
	})
	t.Run("MySQL", func(t *testing.T) {
		db, err := sql.Open("mysql", testserver.MySQLDSN(testserver.StartMySQL(t, testserver.Options{}).Addr))
		must(t, err)
		defer db.Close()
		wantSpared(t, inbox.MySQL(db), `KILL CONNECTION_ID()`, execSQL)
	})
}

// wantSpared has a handler with one attempt run suicide, which ends its own connection.
func wantSpared[Tx any](t *testing.T, box *inbox.Inbox[Tx], suicide string, exec func(context.Context, Tx, string) error) {
	must(t, box.CreateTable(t.Context()))
	for name, test := range map[string]struct {
		statement string
		times     int
		ignored   bool // so that only the commit fails
		want      mq.Action
		runs      int
	}{
		"once":          {suicide, 1, false, mq.Ack, 2},
		"in the commit": {suicide, 1, true, mq.Ack, 2},
		"each time":     {suicide, 99, false, mq.DeadLettered, 2},
		"no outage":     {`SELECT nonsense`, 1, false, mq.DeadLettered, 1},
	} {
		for _, batches := range []bool{false, true} {
			runs := 0
			handle := func(ctx context.Context) error {
				if runs++; runs > test.times {
					return nil
				}
				if err := exec(ctx, box.Tx(ctx), test.statement); !test.ignored {
					return errors.Join(err, errors.New("failed"))
				}
				return nil
			}
			config := mq.Config[int]{Name: fmt.Sprint(t.Name(), name, batches), MaxAttempts: 1, Logger: slog.New(slog.DiscardHandler)}
			config.DeadLetter = func(context.Context, int, mq.Failure) error { return nil }
			consumer, err := mq.New(box, func(ctx context.Context, _ int) error { return handle(ctx) }, config)
			if batches {
				consumer, err = mq.NewBatch(box, func(ctx context.Context, _ []int) error { return handle(ctx) }, config)
			}
			must(t, err)
			if v := consumer.Process(t.Context(), mq.Delivery[int]{ID: "a"}); v.Action != test.want || runs != test.runs {
				t.Errorf("%s, in batches: %t: action %d after %d runs", name, batches, v.Action, runs)
			}
		}
	}
}
