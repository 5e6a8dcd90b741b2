package postgres

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/sqlstore"
	"github.com/dedup/dedup/backend/storekit"
)

// A batch that waits for one row holds up all of its calls, and two batches can wait for each other.
// So it soon gives up, and its calls go alone. They get longer, since they hold no other lock,
// but the rest of their batch still waits for them. A call that came alone waits until its deadline.
const (
	batchLockTimeout = 100 * time.Millisecond
	splitLockTimeout = time.Second
	maxLockTimeout   = 24 * time.Hour // the server takes no more than 24 days
)

// resetPause spares a borrowed pool's other users, while no server takes writes.
const resetPause = time.Second

// The SQLSTATE codes that the store acts on.
const (
	readOnly             = "25006"
	serializationFailure = "40001"
	deadlockDetected     = "40P01"
	undefinedTable       = "42P01"
	diskFull             = "53100"
	lockNotAvailable     = "55P03"
)

// idle is the status of a connection that is in no transaction.
const idle = 'I'

var errWaitCancelled = errors.New("someone cancelled the wait for the standby, which may lack the record")

func (s *Store) send(ctx context.Context, ops []*storekit.Op) error {
	if len(ops) == 1 {
		s.answer(ctx, ops, loneLockTimeout(ctx))
		return nil
	}
	ops = sqlstore.InKeyOrder(ops)
	s.answer(ctx, ops, batchLockTimeout)
	sqlstore.ResendAlone(ops, lackedLock, func(alone []*storekit.Op) { s.answer(ctx, alone, splitLockTimeout) })
	return nil
}

// loneLockTimeout ends a little after the call. It is for when pgx's request to cancel is lost:
// retries on one locked row would then keep all of the store's slots for as long as that is locked.
func loneLockTimeout(ctx context.Context) time.Duration {
	deadline, has := ctx.Deadline()
	if !has {
		return 0
	}
	return min(max(time.Until(deadline), 0), maxLockTimeout) + batchLockTimeout
}

func lackedLock(err error) bool {
	code := codeOf(err)
	return code == lockNotAvailable || code == deadlockDetected
}

// answer runs rounds until each op has its answer or an error. One is enough unless
// a rival gets in between, or the standby may lack what was read.
func (s *Store) answer(ctx context.Context, ops []*storekit.Op, lockTimeout time.Duration) {
	for r := (&round{ops: ops, lockTimeout: lockTimeout}); len(r.ops) > 0; r = r.conclude(&s.replicated) {
		if err := s.commit(ctx, r); err != nil {
			for _, op := range r.ops {
				op.Err = err
			}
			return
		}
	}
}

// commit runs a round, and creates the table first if that is missing.
func (s *Store) commit(ctx context.Context, r *round) error {
	err := s.withConn(ctx, func(conn *pgxpool.Conn) error {
		err := s.transact(ctx, conn, r)
		if codeOf(err) != undefinedTable {
			return err
		}
		if err := createSchema(ctx, conn); err != nil {
			return err
		}
		return s.transact(ctx, conn, r)
	})
	switch codeOf(err) {
	case readOnly:
		s.reconnect()
	case diskFull:
		err = fmt.Errorf("%w: %w", backend.ErrFull, err)
	}
	return err
}

// reconnect drops the pool's connections. After a switchover, only a new one looks for the new primary.
func (s *Store) reconnect() {
	now, last := time.Now(), s.lastReset.Load()
	if (last == nil || now.Sub(*last) >= resetPause) && s.lastReset.CompareAndSwap(last, &now) {
		s.pool.Reset()
	}
}

// transact sends a round's statements. If the commit's wait for the standby is cancelled, the
// server reports success with a mere warning, and transact does not.
func (s *Store) transact(ctx context.Context, conn *pgxpool.Conn, r *round) error {
	before := s.cancelledWaits.Load()
	if err := conn.SendBatch(ctx, r.statements()).Close(); err != nil {
		if codeOf(err) != "" && conn.Conn().PgConn().TxStatus() != idle {
			_, _ = conn.Exec(ctx, "ROLLBACK") // or the pool would drop the connection
		}
		return err
	}
	// It may have been another call's wait. That is rare, and costs this one only a retry.
	if s.cancelledWaits.Load() != before {
		return errWaitCancelled
	}
	return ctx.Err() // a borrowed pool may have cancelled the wait when ctx ended
}

// noteWarning counts the cancelled waits. The warning's text depends on the server's language.
func (s *Store) noteWarning(_ *pgconn.PgConn, warning *pgconn.Notice) {
	if warning.Routine == "SyncRepWaitForLSN" {
		s.cancelledWaits.Add(1)
	}
}

func codeOf(err error) string {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal.Code
	}
	return ""
}
