package inbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"
)

// This file keeps a mark and its work together on MySQL, where a transaction can end without its caller's knowledge.
//
// A deadlock rolls it back. Work that went on after that error would commit each further statement by itself,
// with no mark. With autocommit off those statements wait for a commit, and a savepoint that is gone by then
// shows that they are in another transaction.

const (
	setSavepoint     = `SAVEPOINT dedup_inbox`
	releaseSavepoint = `RELEASE SAVEPOINT dedup_inbox`
)

// changeSession turns autocommit off, and under a deadline also limits the wait for a lock. The server goes on waiting
// after its client has left, so duplicates of one stuck key that give up one after another could take all of its connections.
func changeSession(ctx context.Context) string {
	const turnOffAutocommit = `SET @dedup_autocommit = @@autocommit, autocommit = 0`
	deadline, has := ctx.Deadline()
	if !has {
		return turnOffAutocommit
	}
	seconds := max(time.Until(deadline), 0)/time.Second + 1
	// MySQL 8 makes a decimal of that LEAST, which the variable would refuse.
	return fmt.Sprintf(turnOffAutocommit+`, @dedup_lock_wait = @@innodb_lock_wait_timeout,
		innodb_lock_wait_timeout = CAST(LEAST(@@innodb_lock_wait_timeout, %d) AS UNSIGNED)`, seconds)
}

// restoreSession undoes changeSession, and needs the same ctx. If changeSession has not run,
// the server refuses to set autocommit to NULL, and the connection is dropped.
func restoreSession(ctx context.Context) string {
	const restoreAutocommit = `SET autocommit = @dedup_autocommit, @dedup_autocommit = NULL`
	if _, has := ctx.Deadline(); !has {
		return restoreAutocommit
	}
	return restoreAutocommit + `, innodb_lock_wait_timeout = @dedup_lock_wait, @dedup_lock_wait = NULL`
}

var (
	errRolledBackMidway = errors.New("the transaction was rolled back during the work, as by a deadlock; what is still open is rolled back too")
	errCommittedMidway  = errors.New("a statement of the work has committed the transaction, so a crash could have split it; what is still open is committed too")
)

// begin leaves changeSession and the savepoint to the claim, whose round trip they can share.
func (m *mysql) begin(ctx context.Context) (*sql.Tx, endFunc, error) {
	if err := m.commits.awaitAbandoned(ctx, m.db); err != nil {
		return nil, nil, err
	}
	conn, tx, err := m.open(ctx, nil)
	if err != nil {
		return nil, nil, err
	}
	end := func(reconnect bool) bool {
		// To turn autocommit on commits what is open, so the transaction must surely be over. Once ctx has ended,
		// database/sql may still be rolling it back, and then the statement is not sent.
		isLost := rollBack(tx)
		drop := reconnect || isLost
		if !drop {
			_, err := conn.ExecContext(ctx, restoreSession(ctx))
			drop = err != nil
		}
		giveBack(conn, drop)
		return isLost
	}
	return tx, m.commits.inBackground(tx, end), nil
}

func (m *mysql) commit(ctx context.Context, tx *sql.Tx, p pending) error {
	_, err := tx.ExecContext(ctx, releaseSavepoint)
	if err == nil {
		return m.commits.run(ctx, tx)
	}
	if mysqlNumberOf(err) != "1305" { // which says that the savepoint is gone
		return err
	}
	// A mark that stands has been committed, as by a CREATE TABLE. No retry would run the rest of the work again.
	err = tx.QueryRowContext(ctx, `SELECT 1 FROM dedup_inbox WHERE `+p.ownMark).Scan(new(int))
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return errRolledBackMidway
	case err != nil:
		return err
	}
	if err := m.commits.run(ctx, tx); err != nil {
		return err
	}
	return errCommittedMidway
}
