package mq

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"
)

// This file keeps a message that kills its process from taking others with it.
//
// A crash costs each held message a delivery, and leaves no word of which one was the cause. So a message
// that has come back often is a suspect, and a stream runs its suspects one at a time, beside its new messages.
// Every process puts them in the same shuffled order, and after a crash in its reverse. So each
// of the others gets its turn before the killer, and with several killers the next shuffle frees more.
// A message that goes on coming back is not run any more.
//
//	delivery                     runs as usual   as a suspect   becomes a dead letter
//	no limit, retries in place   1 and 2         3 to 19        20
//	no limit, 10 attempts by nak 1 to 10         11 to 19       20
//	a limit of 5                 1 and 2         3 and 4        5

const (
	// mostDeliveries is the delivery on which a message is no longer run, unless its broker has a lower limit.
	// A quorum queue of RabbitMQ 4 allows 21 by default.
	mostDeliveries = 20

	// firstSuspectDelivery spares the messages that one stop or crash has sent back.
	firstSuspectDelivery = 3

	// suspectRounds is on how many deliveries a message is a suspect at least: one for each direction.
	suspectRounds = 2

	// gatherTime is how long suspects wait for those that came back with them, without which their order means nothing.
	gatherTime = 250 * time.Millisecond

	// Most suspects have only met restarts or failures, and may be thousands. So for each survivorsPerPlace
	// that the process has outlived, one more may run at a time, and one that has run for suspectPatience frees its place.
	survivorsPerPlace = 16
	suspectPatience   = 10 * time.Second

	// strictRounds are the last deliveries before a dead letter. A suspect then goes before the others, and
	// keeps its place however slow it is. The killer could otherwise always begin beside it, and it would never finish.
	strictRounds = 4

	// From urgentDelivery on, new messages wait for the suspects. In a loop of crashes that new messages
	// cause, the suspects would otherwise never have their turn, and become dead letters.
	urgentDelivery = 8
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
	first := firstSuspectDelivery
	if m.Attempt > 0 {
		first = c.config.MaxAttempts + 1
	}
	switch {
	case c.isExhausted(m, mustWait):
		m.class.exhausted = true
	case m.Count >= min(first, final-suspectRounds):
		m.class.suspect = true
		m.roundsLeft = final - m.Count
		// With no DeadLetter and no limit, nothing is at stake, and its failures may have sent it back.
		m.urgent = m.Count >= urgentDelivery && (c.config.DeadLetter != nil || m.Limit > 0)
	}
}

func (c *Consumer[M]) isExhausted(m *message[M], mustWait bool) bool {
	final := c.finalDelivery(m)
	switch {
	case m.Count < firstSuspectDelivery || c.config.DeadLetter == nil:
		return false
	case mustWait:
		// A message behind a killer has come back as often, and has never had its turn. It
		// gets that, unless a crash has come since the final delivery, and another would lose it.
		return m.Count > final && m.Count == m.Limit
	default:
		return m.Count >= final
	}
}

func (m *message[M]) isOnStrictRounds() bool { return m.roundsLeft <= strictRounds }

// suspects has the suspects that are ready for a try.
type suspects[M any] struct {
	waiting    []ranked[M] // sorted, with the next to run at the end
	roundsLeft int         // of the suspect that has the fewest; it falls with each crash
	gathering  bool
	running    int
	survived   int
	urgent     int // how many of those that wait are
	overdue    int // tries that run, and have outlasted suspectPatience
}

type ranked[M any] struct {
	*message[M]
	rank [sha256.Size]byte
}

// arrive takes note of a suspect that has come from the broker, and reports whether it begins a gathering.
func (s *suspects[M]) arrive(m *message[M], ordered bool) (isFirst bool) {
	isFirst = len(s.waiting) == 0 && s.running == 0 && !s.gathering
	if isFirst {
		*s = suspects[M]{gathering: true, roundsLeft: m.roundsLeft, overdue: s.overdue}
	}
	// Later arrivals leave the order alone, so that none can have thousands sorted again.
	if s.gathering && m.roundsLeft < s.roundsLeft {
		s.roundsLeft = m.roundsLeft
		earlier := s.waiting
		s.waiting, s.urgent = nil, 0
		for _, r := range earlier {
			s.add(r.message, ordered)
		}
	}
	return isFirst
}

// add gives all messages of a line one rank, so that a line whose first has survived goes on.
func (s *suspects[M]) add(m *message[M], ordered bool) {
	name := m.key
	if ordered {
		name = m.order
	}
	shuffle, isReversed := (s.roundsLeft+1)>>1, s.roundsLeft&1 == 1
	r := ranked[M]{m, sha256.Sum256(fmt.Append(nil, shuffle, name))}
	at, _ := slices.BinarySearchFunc(s.waiting, r, func(a, b ranked[M]) int {
		switch {
		case a.isOnStrictRounds() && !b.isOnStrictRounds():
			return 1
		case b.isOnStrictRounds() && !a.isOnStrictRounds():
			return -1
		case isReversed:
			return bytes.Compare(b.rank[:], a.rank[:])
		default:
			return bytes.Compare(a.rank[:], b.rank[:])
		}
	})
	if m.urgent {
		s.urgent++
	}
	s.waiting = slices.Insert(s.waiting, at, r)
}

// goFirst reports whether other messages must wait.
func (s *suspects[M]) goFirst() bool { return s.urgent > 0 && s.overdue == 0 }

func (s *suspects[M]) freePlaces() int { return 1 + s.survived/survivorsPerPlace - s.running }

func (s *suspects[M]) hasReady() bool {
	return len(s.waiting) > 0 && !s.gathering && s.freePlaces() > 0
}

// take needs hasReady. The batch counts as running until its size is taken off that count.
func (s *suspects[M]) take() (batch []*message[M]) {
	kind := s.waiting[len(s.waiting)-1].class
	size := min(s.freePlaces(), kind.limit)
	for last := len(s.waiting) - 1; last >= 0 && len(batch) < size && s.waiting[last].class == kind; last-- {
		batch = append(batch, s.takeAt(last))
	}
	s.running += len(batch)
	slices.SortFunc(batch, func(a, b *message[M]) int { return int(a.index - b.index) })
	return batch
}

func (s *suspects[M]) takeAt(i int) *message[M] {
	m := s.waiting[i].message
	if m.urgent {
		s.urgent--
	}
	s.waiting = slices.Delete(s.waiting, i, i+1)
	m.waiting, m.follows = false, false
	return m
}
