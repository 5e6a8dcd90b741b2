package mysql

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
)

// configureOwnSession has what a shortcut needs from its session, since one statement cannot change any of it for itself.
//
// The driver sends bytes as text, which the server converts unless the client's character set is also the connection's. Any bytes
// are text in latin1. That matters because the list of sessions shows parameters, and MySQL fails to give one with invalid text.
var configureOwnSession = []string{
	checkWritable + `, NAMES latin1, SESSION autocommit = 1, SESSION innodb_lock_wait_timeout = ` + lockWaitSeconds,
	`SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED`,
}

// errNotPrepared is for a statement that has not run. A proxy may refuse to prepare any, and a server has a limit on their number.
var errNotPrepared = errors.New("the server did not prepare the statement")

// driverConn has those methods of the driver's connection that database/sql needs for the store's calls.
type driverConn interface {
	driver.Conn
	driver.ConnPrepareContext
	driver.ExecerContext
	driver.QueryerContext
	driver.SessionResetter
	driver.Validator
}

// An ownConn is a connection of a pool that the store has opened. Nobody else uses its session, so that can keep
// settings and prepared statements.
type ownConn struct {
	driverConn
	// tag is the same for all of its statements, since a prepared one cannot change its text. The tag still identifies
	// an abandoned statement, because that is the connection's last.
	tag      string
	prepared map[string]driver.Stmt // by text; the server drops them with the connection
}

// connectIfWritable returns errReadOnly for a server that takes no writes.
func connectIfWritable(ctx context.Context, connector driver.Connector) (*ownConn, error) {
	opened, err := connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	conn := &ownConn{driverConn: opened.(driverConn), tag: newTag(), prepared: map[string]driver.Stmt{}}
	for _, setUp := range configureOwnSession {
		if _, err := conn.ExecContext(ctx, setUp, nil); err != nil {
			_ = conn.Close()
			return nil, explain(err)
		}
	}
	return conn, nil
}

// A statement has parameters, or else its arguments are in its text.
type statement struct {
	text string
	args []driver.Value
}

// exec runs a statement that commits by itself, and returns the count of its rows.
func (c *ownConn) exec(ctx context.Context, s statement) (rows int64, err error) {
	var outcome driver.Result
	if s.args == nil {
		outcome, err = c.ExecContext(ctx, c.tag+" "+s.text, nil)
	} else {
		outcome, err = c.execPrepared(ctx, s)
	}
	if err != nil {
		return 0, err
	}
	return outcome.RowsAffected()
}

func (c *ownConn) execPrepared(ctx context.Context, s statement) (driver.Result, error) {
	prepared, err := c.prepare(ctx, s.text)
	if err != nil {
		return nil, err
	}
	args := make([]driver.NamedValue, len(s.args))
	for i, arg := range s.args {
		args[i] = driver.NamedValue{Ordinal: i + 1, Value: arg}
	}
	return prepared.(driver.StmtExecContext).ExecContext(ctx, args)
}

func (c *ownConn) prepare(ctx context.Context, text string) (driver.Stmt, error) {
	if prepared, exists := c.prepared[text]; exists {
		return prepared, nil
	}
	prepared, err := c.PrepareContext(ctx, c.tag+" "+text)
	if isServerError(err) {
		return nil, fmt.Errorf("%w: %w", errNotPrepared, err)
	}
	if err != nil {
		return nil, err
	}
	c.prepared[text] = prepared
	return prepared, nil
}

// tagFor returns the tag for the next transaction on conn.
func tagFor(conn *sql.Conn) (tag string) {
	_ = conn.Raw(func(inner any) error { // it fails only on a closed connection, and then nothing is sent
		if own, is := inner.(*ownConn); is {
			tag = own.tag
		} else {
			tag = newTag()
		}
		return nil
	})
	return tag
}
