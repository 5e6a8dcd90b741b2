package sqlite

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/ncruces/go-sqlite3"

	"github.com/dedup/dedup/internal/pause"
)

// A conn is a connection that prepares each statement only once. It is not safe for concurrent use.
type conn struct {
	*sqlite3.Conn
	prepared map[string]*sqlite3.Stmt
}

// A row is a statement that stands at a row of its result.
type row = *sqlite3.Stmt

// run runs a statement that has no result.
func (c *conn) run(sql string, args ...any) error {
	statement, err := c.bind(sql, args)
	if err != nil {
		return err
	}
	return statement.Exec()
}

// query calls read for each row of the result.
func (c *conn) query(sql string, read func(row), args ...any) error {
	return c.queryWhile(sql, func(r row) bool {
		read(r)
		return true
	}, args...)
}

// queryWhile is query, and ends early if read returns false.
func (c *conn) queryWhile(sql string, read func(row) bool, args ...any) error {
	statement, err := c.bind(sql, args)
	if err != nil {
		return err
	}
	for statement.Step() {
		if !read(statement) {
			break
		}
	}
	return statement.Reset() // which returns the error of the last step
}

func (c *conn) bind(sql string, args []any) (statement *sqlite3.Stmt, err error) {
	statement = c.prepared[sql]
	if statement == nil {
		statement, _, err = c.PrepareFlags(sql, sqlite3.PREPARE_PERSISTENT)
		if err != nil {
			return nil, err
		}
		c.prepared[sql] = statement
	}
	for i, arg := range args {
		switch arg := arg.(type) {
		case nil:
			err = statement.BindNull(i + 1)
		case int64:
			err = statement.BindInt64(i+1, arg)
		case string:
			err = statement.BindText(i+1, arg)
		case []byte:
			err = statement.BindBlob(i+1, arg)
		default:
			err = sqlite3.MISMATCH
		}
		if err != nil {
			return nil, err
		}
	}
	return statement, nil
}

// commit runs write and commits the open transaction. If either fails, it rolls the transaction back.
func (c *conn) commit(write func() error) error {
	defer func() {
		if !c.GetAutocommit() { // after some errors, SQLite has rolled back by itself
			_ = c.run(`ROLLBACK`) // the first error says more
		}
	}()
	if err := write(); err != nil {
		return err
	}
	return c.run(`COMMIT`)
}

func (c *conn) close() error {
	for _, statement := range c.prepared {
		_ = statement.Close() // it only repeats the error of its last run
	}
	return c.Close()
}

// maxPoll is the longest pause between two tries for a lock.
const maxPoll = time.Millisecond

var errLocked = errors.New("the file is locked, as by a process that was stopped in a write, or by another program's transaction")

// retryWhileBusy repeats try while another connection has a lock that it needs.
//
// SQLite's own busy timeout does not cover every lock, such as that for the change to WAL.
// And when a context ends it, the error is not the context's.
func retryWhileBusy(ctx context.Context, try func() error) error {
	for {
		err := try()
		if !errors.Is(err, sqlite3.BUSY) {
			return err
		}
		pause.Sleep(ctx, rand.N(maxPoll))
		if ctx.Err() != nil {
			return fmt.Errorf("%w: %w", errLocked, ctx.Err())
		}
	}
}
