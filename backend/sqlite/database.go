package sqlite

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/ncruces/go-sqlite3"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/pause"
)

const (
	// SQLite has no queue for its write lock, and a busy process takes the lock again before any other has noticed that it was free.
	// So after maxStreak without a gap, a process leaves the lock alone for long enough that all who wait have tried for it.
	maxStreak = 100 * time.Millisecond
	gap       = 2 * maxPoll

	// reportAhead is how long before its deadline a batch stops waiting for the lock. At the
	// deadline itself the queue fails the calls, with an error that cannot name the cause.
	reportAhead = 50 * time.Millisecond
)

// A database is the store's one connection to its file. Batches, lists and the purge take turns on it.
type database struct {
	clock func() time.Time
	files fileSet
	inUse chan struct{} // full during a turn; it guards the fields below

	conn         *conn // nil after close
	checkpointer checkpointer
	streakBegan  time.Time
	lastUnlock   time.Time
}

// use calls f with the connection to itself.
func (db *database) use(ctx context.Context, f func() error) error {
	select {
	case db.inUse <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { <-db.inUse }()
	if db.conn == nil {
		return backend.ErrClosed
	}
	return explain(f())
}

// whenFree is retryWhileBusy, and fails if the files are no longer the ones that another process would open.
func (db *database) whenFree(ctx context.Context, try func() error) error {
	return retryWhileBusy(ctx, func() error {
		if err := db.files.checkInPlace(); err != nil {
			return err
		}
		return try()
	})
}

// transact calls write in a transaction, with the time in Unix microseconds.
//
// The time is read under the write lock, also for a batch that only reads. Otherwise one
// process could report a record as expired, while another with an earlier time renews it.
func (db *database) transact(ctx context.Context, write func(now int64) error) error {
	return db.use(ctx, func() error {
		if err := db.begin(ctx); err != nil {
			return err
		}
		err := db.conn.commit(func() error { return write(db.clock().UnixMicro()) })
		if err == nil {
			db.checkpointer.runIfDue(db.conn)
		}
		db.lastUnlock = time.Now()
		return err
	})
}

// begin takes the write lock at once. A transaction that began by reading could not wait for it later, and would fail.
func (db *database) begin(ctx context.Context) error {
	if time.Since(db.streakBegan) > maxStreak {
		pause.Sleep(ctx, gap-time.Since(db.lastUnlock))
	}
	if deadline, has := ctx.Deadline(); has {
		var cancel func()
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-reportAhead))
		defer cancel()
	}
	err := db.whenFree(ctx, func() error { return db.conn.run(`BEGIN IMMEDIATE`) })
	if time.Since(db.lastUnlock) >= gap {
		db.streakBegan = time.Now()
	}
	return err
}

// close waits for the transaction that is running.
func (db *database) close() error {
	db.inUse <- struct{}{}
	defer func() { <-db.inUse }()
	closing := db.conn
	db.conn = nil
	return closing.close()
}

// explain says what an error of SQLite or of the system means for the store.
func explain(err error) error {
	if errors.Is(err, sqlite3.FULL) || errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return fmt.Errorf("%w: %w", backend.ErrFull, err)
	}
	return err
}
