package postgres

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/sqlstore"
	"github.com/dedup/dedup/backend/storekit"
)

// A batch that waits for one locked row delays all of its calls, and two batches can wait for each other. So a batch
// gives up after batchLockTimeout, and each of its calls is sent again alone. Such a call holds no other lock, so it may
// wait longer, but only for splitLockTimeout, since the rest of its batch is not answered before it. A lone call waits
// until its deadline.
const (
	batchLockTimeout = 100 * time.Millisecond
	splitLockTimeout = time.Second
	maxLockTimeout   = 24 * time.Hour // the server takes no more than 24 days
)

// resetPause is the least time between two resets of the pool. It spares a borrowed pool's other users while no server
// takes writes.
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

// loneLockTimeout returns a timeout that ends a little after the call. It matters only if pgx's request to cancel is lost.
// Without it, retries on one locked row would then hold all of the store's slots for as long as the row is locked.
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

// answer runs rounds until each op has its answer or an error. One round is enough unless a Swap or a Delete misses, a read finds
// an expired row, another transaction changes a row in the middle of it, or the standby may lack what was read.
func (s *Store) answer(ctx context.Context, ops []*storekit.Op, lockTimeout time.Duration) {
	r := &round{ops: ops, lockTimeout: lockTimeout}
	for len(r.ops) > 0 {
		err := s.withTable(ctx, func(conn *pgxpool.Conn) error { return s.transact(ctx, conn, r) })
		if err != nil {
			for _, op := range r.ops {
				op.Err = err
			}
			return
		}
		r = r.setAnswers(&s.replicated)
	}
}

// withTable runs a transaction. If the table is missing, it creates the table and runs the transaction again.
func (s *Store) withTable(ctx context.Context, transact func(*pgxpool.Conn) error) error {
	err := s.withConn(ctx, func(conn *pgxpool.Conn) error {
		err := transact(conn)
		if codeOf(err) != undefinedTable {
			return err
		}
		if err := createSchema(ctx, conn); err != nil {
			return err
		}
		return transact(conn)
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
	now := time.Now()
	last := s.lastReset.Load()
	if last != nil && now.Sub(*last) < resetPause {
		return
	}
	isFirst := s.lastReset.CompareAndSwap(last, &now) // of the batches that fail at the same moment
	if isFirst {
		s.pool.Reset()
	}
}

// transact sends a round's statements. If the commit's wait for the standby is cancelled, the
// server reports success with only a warning. transact turns that into an error.
func (s *Store) transact(ctx context.Context, conn *pgxpool.Conn, r *round) error {
	before := s.cancelledWaits.Load()
	if err := sendTransaction(ctx, conn, r.statements()); err != nil {
		return err
	}
	// The cancelled wait may have been another round's. That is rare, and costs this round only a retry.
	if s.cancelledWaits.Load() != before {
		return errWaitCancelled
	}
	return ctx.Err() // a borrowed pool may have cancelled the wait when ctx ended
}

// sendTransaction sends the statements from BEGIN to COMMIT, and rolls back if the server refuses one.
func sendTransaction(ctx context.Context, conn *pgxpool.Conn, statements *pgx.Batch) error {
	err := conn.SendBatch(ctx, statements).Close()
	if codeOf(err) != "" && conn.Conn().PgConn().TxStatus() != idle {
		_, _ = conn.Exec(ctx, "ROLLBACK") // or the pool would drop the connection
	}
	return err
}

// noteWarning counts the cancelled waits. It goes by the routine's name, since the warning's text depends on the server's language.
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

// Sessions that the store has given up on still count against its pool. See [sqlstore.Slots].
//
// pgx asks the server to cancel such a session's statement, and frees its place in the pool after 15 s at most. But that
// request can be lost, as behind a load balancer, and a commit that waits for the disk ignores it.

// listBusy leaves out a session that is waiting for its client. If a partition has hidden the client's disconnection,
// the session waits for hours, and must not stop the store for that long. It also leaves out the server's own processes,
// since after a restart or a failover one of them may get an abandoned session's process id and keep it.
const listBusy = `SELECT pid FROM pg_stat_activity
	WHERE pid = ANY ($1::int[]) AND pid <> pg_backend_pid() AND usename = session_user
		AND backend_type = 'client backend' AND wait_event_type IS DISTINCT FROM 'Client'`

// withConn runs use with a slot and a connection. All transactions go through it.
func (s *Store) withConn(ctx context.Context, use func(*pgxpool.Conn) error) error {
	if err := s.slots.Take(ctx); err != nil {
		return err
	}
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		s.slots.Release()
		return err
	}
	defer s.giveBack(conn)
	return use(conn)
}

func (s *Store) giveBack(conn *pgxpool.Conn) {
	session := conn.Conn().PgConn()
	pid := int32(session.PID()) //nolint:gosec // the server has it as a signed number
	switch {
	case !session.IsClosed():
		conn.Release()
		s.slots.Release()
	case s.keepsAbandoned:
		s.slots.Abandon(pid, conn.Release)
	default:
		conn.Release()
		s.slots.Abandon(pid, func() {})
	}
}

// busySessions returns those of the given sessions that the server is still working on.
// If the server refuses to list its sessions, it returns none, since the store would otherwise stop for good.
// It also finds none behind a pooler, which makes up the process ids and has a limit of its own.
func (s *Store) busySessions(ctx context.Context, among []int32) ([]int32, error) {
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	defer conn.Release()
	rows, _ := conn.Query(ctx, listBusy, among) // the error comes with the rows
	busy, err := pgx.CollectRows(rows, pgx.RowTo[int32])
	if err != nil && conn.Conn().IsClosed() {
		return nil, err
	}
	if len(busy) > 0 {
		// The connection is not reused. If this primary has lost its standby, only a new connection can find its successor.
		_ = conn.Conn().Close(ctx) // the pool drops it either way
	}
	return busy, nil
}
