package postgres

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// This file counts the sessions that the store has given up on against its pool.
//
// pgx asks the server to cancel such a session's statement, and makes room in the pool after 15 s at most. But the
// request can be lost, as behind a load balancer, and a commit that waits for the disk does not heed it.

// listBusy leaves out a session that waits for its client. One whose end was lost in
// a partition does so for hours, and must not stop the store for that long.
// It also leaves out the server's own processes. After a restart or a failover, one of them may have an abandoned session's id for good.
const listBusy = `SELECT pid FROM pg_stat_activity
	WHERE pid = ANY ($1::int[]) AND pid <> pg_backend_pid() AND usename = session_user
		AND backend_type = 'client backend' AND wait_event_type IS DISTINCT FROM 'Client'`

// withConn is how the store uses its pool.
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
		// Only a new connection finds the successor of a primary that has lost its standby.
		_ = conn.Conn().Close(ctx) // the pool drops it either way
	}
	return busy, nil
}
