package mysql

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"maps"
	"slices"
	"strings"
)

// A result is the answer to one query. Each query of this package selects a name and a value.
type result map[string][]byte

// transact runs statements in one transaction, and returns a result for each query among them.
func (s *Store) transact(ctx context.Context, statements ...string) (results []result, err error) {
	err = s.withConn(ctx, func(conn *sql.Conn, tag string) (err error) {
		results, err = s.transactOn(ctx, conn, slices.Concat(opening, withTag(tag, statements), withTag(tag, committing)))
		return err
	})
	return results, err
}

// withConn runs use with a slot and a connection. All transactions go through it.
// use must put the tag before each statement that can wait.
func (s *Store) withConn(ctx context.Context, use func(conn *sql.Conn, tag string) error) error {
	if err := s.slots.Take(ctx); err != nil {
		return err
	}
	conn, err := s.db.Conn(ctx)
	if err != nil {
		s.slots.Release()
		return err
	}
	tag := tagFor(conn)
	err = use(conn, tag)
	_ = conn.Close() // it fails only if conn has been discarded
	answered := err == nil || isServerError(err) || errors.Is(err, errReadOnly) || errors.Is(err, errOverPacket)
	if answered {
		s.slots.Release()
	} else {
		s.slots.Abandon(tag, func() {})
	}
	return err
}

// transactOn runs the statements of a whole transaction, and runs them again after a deadlock.
func (s *Store) transactOn(ctx context.Context, conn *sql.Conn, statements []string) ([]result, error) {
	for {
		results, err := s.execute(ctx, conn, statements)
		if err == nil {
			return results, nil
		}
		// To fail to get a lock is routine. After any other failure, the state of the session is unknown,
		// and a new connection may find a better server.
		isDeadlock := codeOf(err) == deadlock
		if !isDeadlock && !timedOutOnLock(err) {
			err = explain(err)
			discard(conn)
			if errors.Is(err, errReadOnly) {
				s.closeIdleConns()
			}
			return nil, err
		}
		if _, rollbackErr := s.execute(ctx, conn, rollingBack); rollbackErr != nil {
			discard(conn)
			return nil, err
		}
		// Even locks that are taken in order can deadlock: when a row is deleted, each transaction that
		// waited for it gets a lock on its gap. The server rolls one back, and that one is run again here.
		if !isDeadlock {
			return nil, err
		}
	}
}

// discard closes a connection for good, which also rolls back its transaction.
func discard(conn *sql.Conn) {
	_ = conn.Raw(func(any) error { return driver.ErrBadConn }) // this is how to keep it out of the pool
}

// closeIdleConns is for a server that has become read-only. The idle connections lead to that
// server too, and each would fail one more batch. A borrowed pool is left alone.
func (s *Store) closeIdleConns() {
	if s.ownsDB {
		s.db.SetMaxIdleConns(0)
		s.db.SetMaxIdleConns(s.db.Stats().MaxOpenConnections)
	}
}

// execute runs statements until one fails. If it can, it sends them in one request. That saves
// round trips, and the server never waits for this process while it holds their locks.
func (s *Store) execute(ctx context.Context, conn *sql.Conn, statements []string) (results []result, err error) {
	if !s.oneByOne.Load() {
		return query(ctx, conn, strings.Join(statements, ";"))
	}
	for _, statement := range statements {
		more, err := query(ctx, conn, statement)
		if err != nil {
			return nil, err
		}
		results = append(results, more...)
	}
	return results, nil
}

// describe runs queries about the server, and merges their results. It is the first thing that a store does, so it also
// finds out whether a request may have several statements. The driver does not expose that setting.
func (s *Store) describe(ctx context.Context, queries ...string) (result, error) {
	err := s.withConn(ctx, func(conn *sql.Conn, _ string) error {
		_, err := conn.ExecContext(ctx, `DO 0; DO 0`)
		return err
	})
	if codeOf(err) == syntaxError {
		s.oneByOne.Store(true)
	} else if err != nil {
		return nil, err
	}
	results, err := s.transact(ctx, queries...)
	merged := result{}
	for _, found := range results {
		maps.Copy(merged, found)
	}
	return merged, err
}

// query sends one request. It reads the answer to its end, since the commit's error comes last.
func query(ctx context.Context, conn *sql.Conn, request string) (results []result, err error) {
	rows, err := conn.QueryContext(ctx, request)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for more := true; more; more = rows.NextResultSet() {
		if columns, _ := rows.Columns(); len(columns) == 0 { // an error is reported below
			continue
		}
		var name string
		var value []byte
		found := result{}
		for rows.Next() {
			if err := rows.Scan(&name, &value); err != nil {
				return nil, err
			}
			found[name] = value
		}
		// NextResultSet would overwrite this error.
		if err := rows.Err(); err != nil {
			return nil, err
		}
		results = append(results, found)
	}
	return results, rows.Err()
}
