package inbox

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"sync"
	"time"
)

// This file lets a caller give up on a commit, which can wait without end for a semi-synchronous replica.
//
// The driver's Commit watches no context. To close the connection would not help the server, which keeps
// it until the wait is over. Callers that give up and try again would soon have taken all of its
// connections, and the replica could not come back. So an abandoned commit goes on in the background, where
// it counts against the pool, and new transactions wait while the server is still working on it.

// recheckInterval is how often a transaction that waits for an abandoned commit asks the server about it.
const recheckInterval = time.Second

// An abandonedCommit is one whose caller's context has ended.
type abandonedCommit struct {
	tx    *sql.Tx
	began time.Time
	ended chan struct{}
}

// commits runs the commits of one inbox, and keeps track of the abandoned ones until they end.
type commits struct {
	mu        sync.Mutex
	abandoned []*abandonedCommit // in the order in which they were abandoned
}

// run commits tx, and waits for that until ctx ends.
func (c *commits) run(ctx context.Context, tx *sql.Tx) error {
	began := time.Now()
	outcome := make(chan error, 1)
	go func() { outcome <- tx.Commit() }()
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
	}

	commit := &abandonedCommit{tx: tx, began: began, ended: make(chan struct{})}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.abandoned = append(c.abandoned, commit)
	go func() {
		<-outcome //nolint:errcheck // the caller has been told that the outcome is unknown
		c.forget(commit)
	}()
	return ctx.Err()
}

func (c *commits) forget(commit *abandonedCommit) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.abandoned = slices.DeleteFunc(c.abandoned, func(other *abandonedCommit) bool { return other == commit })
	close(commit.ended)
}

// inBackground returns an end for tx that does not wait for an abandoned commit, which has the connection locked.
func (c *commits) inBackground(tx *sql.Tx, end endFunc) endFunc {
	return func(reconnect bool) bool {
		c.mu.Lock()
		abandoned := slices.ContainsFunc(c.abandoned, func(commit *abandonedCommit) bool { return commit.tx == tx })
		c.mu.Unlock()
		if abandoned {
			go end(true)
			return false
		}
		return end(reconnect)
	}
}

// latest returns the commit that was abandoned last, or nil.
func (c *commits) latest() *abandonedCommit {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.abandoned) == 0 {
		return nil
	}
	return c.abandoned[len(c.abandoned)-1]
}

// awaitAbandoned waits while the server is working on an abandoned commit. It fails only when ctx ends.
func (c *commits) awaitAbandoned(ctx context.Context, db *sql.DB) error {
	for {
		commit := c.latest()
		if commit == nil || !commit.isOnServer(ctx, db) {
			return ctx.Err()
		}
		select {
		case <-commit.ended:
		case <-time.After(recheckInterval):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// isOnServer reports whether the server that db leads to has a commit of about this age. A commit on
// a host that has vanished ends only when TCP gives up, and must not hold up work on that host's successor.
//
// Every user may list their own sessions. The server counts whole seconds from when the
// statement reached it, so half of the age is enough. A server that cannot tell holds nothing up.
func (commit *abandonedCommit) isOnServer(ctx context.Context, db *sql.DB) bool {
	seconds := time.Since(commit.began) / 2 / time.Second
	query := fmt.Sprintf(`SELECT 1 FROM information_schema.processlist WHERE info = 'COMMIT' AND time >= %d LIMIT 1`, seconds)
	return db.QueryRowContext(ctx, query).Scan(new(int)) == nil
}
