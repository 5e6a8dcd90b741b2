package mq

import (
	"container/heap"
	"slices"
)

// A schedule decides which of a stream's messages are tried next.
//
// Messages that must keep their order form a line. Only the first of a line is ever ready, and
// a batch takes it together with those directly behind it. A message stays in its line until it is
// settled, so nothing overtakes one that runs, pauses or is becoming a dead letter.
type schedule[M any] struct {
	ordered bool
	lasts   map[string]*message[M] // of each line
	ready   []*queue[M]            // one for each class so far, of which there are a few dozen at most

	window window

	suspects suspects[M]
}

// A place is a message's part in a schedule.
type place[M any] struct {
	index         int64  // in the order of arrival
	order         string // names its line
	ahead, behind *message[M]
	class         class
	waiting       bool // for a try
	follows       bool // another message of its batch is ahead of it
}

// A class holds the messages that may share a batch.
type class struct {
	limit   int  // of the batch's size, which shrinks in the search for a failing message
	last    bool // a shutdown gives them more time
	history history

	// suspect.go sets these two.
	suspect   bool
	exhausted bool // it has come back too often to be run again
}

// A history keeps a message apart from others whose batches it would probably spoil.
type history byte

const (
	isNew history = iota
	wasHeld
	hasFailed
)

// hasLine reports whether a message that is added with this order would have another ahead of it.
func (s *schedule[M]) hasLine(order string) bool { return s.lasts[order] != nil }

// add puts a new message at the end of its line.
func (s *schedule[M]) add(m *message[M]) {
	if s.ordered {
		if m.ahead = s.lasts[m.order]; m.ahead != nil {
			m.ahead.behind = m
		}
		s.lasts[m.order] = m
	}
	s.wait(m)
}

// wait has a message tried when its turn comes.
func (s *schedule[M]) wait(m *message[M]) {
	m.waiting = true
	if m.ahead != nil {
		return
	}
	if m.class.suspect {
		s.suspects.add(m, s.ordered)
		return
	}
	i := slices.IndexFunc(s.ready, func(q *queue[M]) bool { return q.class == m.class })
	if i < 0 {
		i, s.ready = len(s.ready), append(s.ready, &queue[M]{class: m.class})
	}
	heap.Push(s.ready[i], m)
}

// remove takes a message that is not waiting out of its line.
func (s *schedule[M]) remove(m *message[M]) {
	if !s.ordered {
		return
	}
	ahead, behind := m.ahead, m.behind
	m.ahead, m.behind = nil, nil
	if ahead != nil {
		ahead.behind = behind
	}
	switch {
	case behind != nil:
		if behind.ahead = ahead; behind.waiting {
			s.wait(behind)
		}
	case ahead != nil:
		s.lasts[m.order] = ahead
	default:
		delete(s.lasts, m.order)
	}
}

func (s *schedule[M]) hasReady() bool {
	if s.suspects.goFirst() {
		return s.suspects.hasReady() || slices.ContainsFunc(s.ready, (*queue[M]).hasExhausted)
	}
	return s.suspects.hasReady() || slices.ContainsFunc(s.ready, func(q *queue[M]) bool { return q.Len() > 0 })
}

// take returns the batch of the oldest message that is ready, in the order of arrival, or nil.
func (s *schedule[M]) take() (batch []*message[M]) {
	// An exhausted message must become a dead letter before the next crash.
	if i := slices.IndexFunc(s.ready, (*queue[M]).hasExhausted); i >= 0 {
		m := heap.Pop(s.ready[i]).(*message[M])
		m.waiting, m.follows = false, false
		return []*message[M]{m}
	}
	if s.suspects.hasReady() {
		return s.suspects.take()
	}
	if s.suspects.goFirst() {
		return nil
	}
	var firsts *queue[M]
	for _, q := range s.ready {
		firsts = older(firsts, q)
	}
	if firsts == nil {
		return nil
	}
	limit := firsts.class.limit
	if firsts.class.history != hasFailed && s.window.size > 0 {
		limit = min(limit, s.window.size)
	}
	followers := &queue[M]{} // each is directly behind a message of the batch
	for from := firsts; from != nil && len(batch) < limit; from = older(older(nil, firsts), followers) {
		m := heap.Pop(from).(*message[M])
		m.waiting, m.follows, batch = false, from == followers, append(batch, m)
		if next := m.behind; next != nil && next.waiting && next.class == m.class {
			heap.Push(followers, next)
		}
	}
	return batch
}

// takeOne returns a message of a wanted class that is first in its line and waiting, or nil.
func (s *schedule[M]) takeOne(wanted func(class) bool) *message[M] {
	for i, m := range slices.Backward(s.suspects.waiting) {
		if wanted(m.class) {
			return s.suspects.takeAt(i)
		}
	}
	for _, q := range s.ready {
		if q.Len() > 0 && wanted(q.class) {
			m := heap.Pop(q).(*message[M])
			m.waiting = false
			return m
		}
	}
	return nil
}

// older returns the queue with the oldest message. a is nil or has a message, and so is the result.
func older[M any](a, b *queue[M]) *queue[M] {
	if b.Len() > 0 && (a == nil || b.messages[0].index < a.messages[0].index) {
		return b
	}
	return a
}

// A queue is a heap of messages, with the oldest on top.
type queue[M any] struct {
	class    class
	messages []*message[M]
}

func (q *queue[M]) hasExhausted() bool { return q.class.exhausted && q.Len() > 0 }

func (q *queue[M]) Len() int           { return len(q.messages) }
func (q *queue[M]) Less(i, j int) bool { return q.messages[i].index < q.messages[j].index }
func (q *queue[M]) Swap(i, j int)      { q.messages[i], q.messages[j] = q.messages[j], q.messages[i] }
func (q *queue[M]) Push(m any)         { q.messages = append(q.messages, m.(*message[M])) }

func (q *queue[M]) Pop() any {
	last := len(q.messages) - 1
	m := q.messages[last]
	q.messages = slices.Delete(q.messages, last, last+1)
	return m
}
