package sqlstore

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
)

const (
	// recheckPause follows a check that has left a transaction abandoned.
	recheckPause = 250 * time.Millisecond
	// minCheckTime is what a check gets even if the caller who started it has less.
	minCheckTime = 5 * time.Second
	// minSlots keeps one connection for renewals while another waits for a row.
	minSlots = 2
)

// Slots limits the server's connections that a store holds, including those that it has given up on.
//
// A server keeps the connection of a transaction that waits, as for a replica, also after the client has closed it.
// A pool would open another for each batch, until the replica itself could not connect. So a transaction needs
// a slot, and one that ends without an answer keeps its slot. When none is free, a check asks the server which of those
// transactions it still has, and frees the slots of the others. After a failover the new server has none, so the store goes on at once.
//
// The check needs a connection too, and any transaction may be abandoned. So there is one slot less than the pool has connections.
// An ID is what the server knows a transaction by.
type Slots[ID comparable] struct {
	taken   chan struct{}
	running func(ctx context.Context, among []ID) ([]ID, error)
	// turnToCheck passes on one token, which exists exactly while there are abandoned transactions.
	turnToCheck chan struct{}

	life     context.Context
	endLife  func()
	checking sync.WaitGroup

	mu        sync.Mutex
	abandoned []*abandoned[ID] // each has a slot
}

type abandoned[ID comparable] struct {
	id    ID
	onEnd func()
}

// NewSlots returns the slots of a pool. running asks the server which of some transactions it is still working on.
// A pool of one or two has no connection to spare, so there the check can take one more.
func NewSlots[ID comparable](poolSize int, running func(ctx context.Context, among []ID) ([]ID, error)) *Slots[ID] {
	size := max(poolSize-1, min(poolSize, minSlots))
	s := &Slots[ID]{taken: make(chan struct{}, size), running: running, turnToCheck: make(chan struct{}, 1)}
	s.life, s.endLife = context.WithCancel(context.Background())
	return s
}

// Size returns how many transactions can run at once.
func (s *Slots[ID]) Size() int { return cap(s.taken) }

// Take waits for a slot. The caller must then call Release or Abandon.
func (s *Slots[ID]) Take(ctx context.Context) error {
	select {
	case s.taken <- struct{}{}:
		return nil
	default:
	}
	var hopeless <-chan error
	for {
		select {
		case s.taken <- struct{}{}:
			return nil
		case <-s.turnToCheck:
			hopeless = s.startCheck(ctx)
		case err := <-hopeless:
			return err
		case <-ctx.Done():
			return fmt.Errorf("all connections are busy, or have transactions that still wait on the server: %w", ctx.Err())
		}
	}
}

// Release frees the caller's slot.
func (s *Slots[ID]) Release() { <-s.taken }

// Abandon leaves the caller's slot to a transaction that the server may be running.
// onEnd is called when the server no longer does, or at Close.
func (s *Slots[ID]) Abandon(id ID, onEnd func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.life.Err() != nil {
		onEnd()
		s.Release()
		return
	}
	s.abandoned = append(s.abandoned, &abandoned[ID]{id, onEnd})
	if len(s.abandoned) == 1 {
		s.passTurn()
	}
}

// Close ends a check that is running, and forgets the abandoned transactions.
func (s *Slots[ID]) Close() {
	s.mu.Lock()
	s.endLife()
	s.free(slices.Clone(s.abandoned))
	s.mu.Unlock()
	s.checking.Wait()
}

// passTurn lets the next caller who finds no free slot start a check.
func (s *Slots[ID]) passTurn() { s.turnToCheck <- struct{}{} }

// startCheck is for a caller who has the turn. The check runs by itself, so that the caller can take any slot that is released meanwhile.
//
// A check may fail while the connections in use work well, as at a role's connection limit. So the
// caller is sent its error only if every slot is abandoned, and there is nothing else to wait for.
func (s *Slots[ID]) startCheck(caller context.Context) <-chan error {
	timeout := checkTimeFor(caller)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.life.Err() != nil {
		return nil
	}
	asked := slices.Clone(s.abandoned) // the answer may be too old for later ones
	hopeless := make(chan error, 1)
	s.checking.Go(func() {
		ctx, cancel := context.WithTimeout(s.life, timeout)
		defer cancel()
		ended, err := s.endedOf(ctx, asked)

		s.mu.Lock()
		defer s.mu.Unlock()
		s.free(ended)
		switch {
		case err != nil && len(s.abandoned) == s.Size():
			hopeless <- err
			s.passTurn()
		case len(s.abandoned) > 0:
			time.AfterFunc(recheckPause, s.passTurn)
		}
	})
	return hopeless
}

// checkTimeFor gives a check as long as its caller has, since a user may have allowed for a server that is slow to connect to.
// The purger's long deadline says nothing about that, and all calls would wait so long for a check on a silent connection.
func checkTimeFor(caller context.Context) time.Duration {
	deadline, has := caller.Deadline()
	if !has || caller.Value(purgerKey{}) != nil {
		return minCheckTime
	}
	return max(minCheckTime, time.Until(deadline))
}

func (s *Slots[ID]) endedOf(ctx context.Context, asked []*abandoned[ID]) ([]*abandoned[ID], error) {
	ids := make([]ID, len(asked))
	for i, transaction := range asked {
		ids[i] = transaction.id
	}
	running, err := s.running(ctx, ids)
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(asked, func(transaction *abandoned[ID]) bool { return slices.Contains(running, transaction.id) }), nil
}

// free needs the lock. It passes over transactions that Close has freed already.
func (s *Slots[ID]) free(ended []*abandoned[ID]) {
	for _, transaction := range ended {
		if i := slices.Index(s.abandoned, transaction); i >= 0 {
			s.abandoned = slices.Delete(s.abandoned, i, i+1)
			transaction.onEnd()
			s.Release()
		}
	}
}
