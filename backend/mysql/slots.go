package mysql

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"sync"
	"time"
)

// This file limits the server's connections that a store holds, including those that it has given up on.
//
// While a commit waits for a semi-synchronous replica, the server keeps its connection, also after the client
// has closed it, and so it does for a retry that waits for that commit's rows. The pool would open
// another for each batch, until the replica itself could not connect.
// So a transaction needs a slot, and one that ends without an answer keeps its slot. When none is free, one
// waiter at a time asks the server which of those transactions it still has, and frees the slots of the others.
// After a failover the new server has none, so the store goes on at once.

const (
	// recheckPause follows a check that has found a transaction still running.
	recheckPause = 250 * time.Millisecond
	// checkTimeout keeps a silent connection from holding up the next check.
	checkTimeout = 5 * time.Second

	// A tag is a comment before each statement of one transaction, by which the server's list of sessions shows it.
	tagStart, tagEnd = `/* dedup `, ` */`
	// Every user may list their own sessions.
	listTags = `SELECT CONCAT(SUBSTRING_INDEX(info, '` + tagEnd + `', 1), '` + tagEnd + `'), NULL
		FROM information_schema.processlist WHERE info LIKE '` + tagStart + `%'`
)

func newTag() string { return tagStart + rand.Text() + tagEnd }

func withTag(tag string, statements []string) []string {
	tagged := make([]string, len(statements))
	for i, statement := range statements {
		tagged[i] = tag + " " + statement
	}
	return tagged
}

// slots has one slot for each connection of the pool.
type slots struct {
	taken chan struct{}
	// running returns the tags of the server's statements, as the names of a result.
	running func(context.Context) (result, error)
	// turnToCheck passes on one token, which exists exactly while there are abandoned transactions.
	turnToCheck chan struct{}

	mu        sync.Mutex
	abandoned []string // tags, each of which has a slot
}

func newSlots(size int, running func(context.Context) (result, error)) *slots {
	return &slots{taken: make(chan struct{}, size), running: running, turnToCheck: make(chan struct{}, 1)}
}

// take waits for a slot. The caller must then call release or abandon.
func (s *slots) take(ctx context.Context) error {
	select {
	case s.taken <- struct{}{}:
		return nil
	default:
	}
	for {
		select {
		case s.taken <- struct{}{}:
			return nil
		case <-s.turnToCheck:
			if err := s.check(ctx); err != nil {
				return err
			}
		case <-ctx.Done():
			return fmt.Errorf("all connections are busy, or have transactions that still wait on the server: %w", ctx.Err())
		}
	}
}

func (s *slots) release() { <-s.taken }

// abandon leaves the caller's slot to a transaction that the server may be running.
func (s *slots) abandon(tag string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.abandoned = append(s.abandoned, tag)
	if len(s.abandoned) == 1 {
		s.passTurn()
	}
}

func (s *slots) passTurn() { s.turnToCheck <- struct{}{} }

// check frees the slots of the abandoned transactions that have ended. Its caller has the turn.
func (s *slots) check(ctx context.Context) error {
	s.mu.Lock()
	asked := slices.Clone(s.abandoned) // the answer may be too old for later ones
	s.mu.Unlock()
	running, err := s.running(ctx)
	if err != nil {
		s.passTurn()
		return err
	}
	ended := slices.DeleteFunc(asked, func(tag string) bool {
		_, isRunning := running[tag]
		return isRunning
	})

	s.mu.Lock()
	defer s.mu.Unlock()
	s.abandoned = slices.DeleteFunc(s.abandoned, func(tag string) bool { return slices.Contains(ended, tag) })
	for range ended {
		s.release()
	}
	if len(s.abandoned) > 0 {
		time.AfterFunc(recheckPause, s.passTurn)
	}
	return nil
}

// runningTags finds none on a server that refuses to list its sessions, or the store would stop for good.
func (s *Store) runningTags(ctx context.Context) (result, error) {
	conn, err := s.db.Conn(ctx)
	if err != nil {
		return nil, err
	}
	// Only a new connection finds the successor of a primary that has lost its replica.
	defer func() { _ = s.discard(conn, nil) }()
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	results, err := query(ctx, conn, listTags)
	if err != nil && codeOf(err) == 0 {
		return nil, err
	}
	if len(results) == 0 {
		return result{}, nil
	}
	return results[0], nil
}
