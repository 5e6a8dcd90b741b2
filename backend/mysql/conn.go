package mysql

import (
	"bytes"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"

	gomysql "github.com/go-sql-driver/mysql"
)

// configureOwnSession has what a shortcut needs from its session, since one statement cannot change any of it for itself.
//
// The driver sends a prepared statement's bytes as text, which the server converts unless the client's
// character set is also the connection's. NAMES makes them the same.
var configureOwnSession = []string{
	checkWritable + `, NAMES utf8mb4, SESSION autocommit = 1, SESSION innodb_lock_wait_timeout = ` + lockWaitSeconds,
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
	// tag is the same for all statements of the connection, since a prepared one cannot change its text. The tag still
	// identifies an abandoned statement, because the connection is discarded after that.
	tag       string
	isMariaDB bool
	prepared  map[string]driver.Stmt // by text; the server drops them with the connection
}

// connectIfWritable returns errReadOnly for a server that takes no writes.
func connectIfWritable(ctx context.Context, connector driver.Connector) (*ownConn, error) {
	opened, err := connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	conn := &ownConn{driverConn: opened.(driverConn), tag: newTag(), prepared: map[string]driver.Stmt{}}
	if err := conn.setUp(ctx); err != nil {
		_ = conn.Close()
		return nil, explain(err)
	}
	return conn, nil
}

func (c *ownConn) setUp(ctx context.Context) error {
	for _, statement := range configureOwnSession {
		if _, err := c.ExecContext(ctx, statement, nil); err != nil {
			return err
		}
	}
	rows, err := c.QueryContext(ctx, `SELECT VERSION()`, nil)
	if err != nil {
		return err
	}
	defer rows.Close()
	row := make([]driver.Value, 1)
	err = rows.Next(row)
	version, _ := row[0].([]byte)
	c.isMariaDB = bytes.Contains(version, []byte("MariaDB"))
	return err
}

// execText runs a statement that commits by itself, and returns the count of its rows.
//
// When MySQL shuts down, it ends each wait for a semi-synchronous replica, and reports the commit as a success.
// It also ends the session, so the answer counts only if the DO has run too. That leaves a brief
// gap, since the server releases all waits with the first session that it ends.
func (c *ownConn) execText(ctx context.Context, text string) (rows int64, err error) {
	outcome, err := c.ExecContext(ctx, c.tag+" "+text+";DO 0", nil)
	if err != nil {
		return 0, err
	}
	return outcome.(gomysql.Result).AllRowsAffected()[0], nil
}

// execPrepared is like execText, but no statement can follow a prepared one in its request. So it is safe
// only on MariaDB, whose shutdown closes the connection before it ends the wait.
func (c *ownConn) execPrepared(ctx context.Context, text string, values []driver.Value) (rows int64, err error) {
	prepared, err := c.prepare(ctx, text)
	if err != nil {
		return 0, err
	}
	args := make([]driver.NamedValue, len(values))
	for i, value := range values {
		args[i] = driver.NamedValue{Ordinal: i + 1, Value: value}
	}
	outcome, err := prepared.(driver.StmtExecContext).ExecContext(ctx, args)
	if err != nil {
		return 0, err
	}
	return outcome.RowsAffected()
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
