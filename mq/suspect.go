package mq

import (
	"slices"
	"strings"
	"time"
)

// This file keeps a message that kills its process from taking others with it.
//
// A crash costs each held message a delivery, and leaves no word of which one was the cause. So a message
// that has come back often is a suspect, and suspects run one at a time, each in a batch of its own. They
// run by their keys, upwards after one crash and downwards after the next, so each of the others gets its
// turn before the killer within two crashes. A message that goes on coming back is not run any more.

const (
	// mostDeliveries is the delivery on which a message is no longer run, unless its broker has a lower limit.
	// A quorum queue of RabbitMQ 4 allows 21 by default.
	mostDeliveries = 20

	// firstSuspectDelivery spares the messages that one stop or crash has sent back.
	firstSuspectDelivery = 3

	// suspectRounds is how many deliveries a message is a suspect at least, before it is given up.
	suspectRounds = 3

	// gatherTime is how long suspects wait for those that came back with them, without which their order means nothing.
	gatherTime = 250 * time.Millisecond
)

// finalDelivery returns the count at which a message that is not done is given up.
func (c *Consumer[M]) finalDelivery(m *message[M]) int {
	count := mostDeliveries
	if m.Attempt > 0 {
		count = max(count, c.config.MaxAttempts+suspectRounds+1) // its failures use up deliveries too
	}
	if m.Limit > 0 {
		count = min(count, m.Limit)
	}
	return count
}

// weighDeliveries marks a message that has just arrived as exhausted, as a suspect, or as neither.
// mustWait says that another message is ahead of it in its line.
func (c *Consumer[M]) weighDeliveries(m *message[M], mustWait bool) {
	if m.Count < 2 || m.broken != nil {
		return
	}
	final := c.finalDelivery(m)
	first := min(firstSuspectDelivery, final-suspectRounds)
	if m.Attempt > 0 {
		first = min(c.config.MaxAttempts+1, final-suspectRounds)
	}
	// A message behind the killer comes back as often, and has never had its turn.
	isOverdue := m.Count >= firstSuspectDelivery && (m.Count > final || m.Count == final && !mustWait)
	// With no DeadLetter, it is held only where another crash would make the broker drop it, and a stop would not.
	hasRefuge := c.config.DeadLetter != nil || m.Limit > 0 && m.Attempt == 0
	switch {
	case isOverdue && hasRefuge:
		m.exhausted = true
		m.class.limit = 1
	case m.Count >= first:
		m.class.suspect = true
	}
}

// suspects has the suspects that are ready for a try.
type suspects[M any] struct {
	waiting   []*message[M] // sorted by key
	round     int           // their highest count of deliveries, which rises with each crash
	gathering bool
	running   bool
}

// add reports whether m is the first, which begins a gathering.
func (s *suspects[M]) add(m *message[M]) (isFirst bool) {
	isFirst = len(s.waiting) == 0 && !s.running && !s.gathering
	if isFirst {
		s.round = 0
		s.gathering = true
	}
	s.round = max(s.round, m.Count)
	at, _ := slices.BinarySearchFunc(s.waiting, m, func(a, b *message[M]) int { return strings.Compare(a.key, b.key) })
	s.waiting = slices.Insert(s.waiting, at, m)
	return isFirst
}

func (s *suspects[M]) hasReady() bool { return len(s.waiting) > 0 && !s.gathering && !s.running }

// takeNext needs hasReady. No other suspect is ready until running is reset.
func (s *suspects[M]) takeNext() *message[M] {
	s.running = true
	if s.round%2 == 0 {
		return s.takeAt(0)
	}
	return s.takeAt(len(s.waiting) - 1)
}

func (s *suspects[M]) takeAt(i int) *message[M] {
	m := s.waiting[i]
	s.waiting = slices.Delete(s.waiting, i, i+1)
	m.waiting = false
	return m
}
