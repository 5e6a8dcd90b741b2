package mq

import (
	"context"
	"errors"
	"time"

	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/mq/internal/failure"
)

// This file takes the messages from a handler that hangs beyond a MaxRun, by which the Guard has given their keys up.
// If that handler does succeed in the end, the Guard still records it, and the next try finds the work done.

const (
	// hangGrace is how long a handler has to return once MaxRun has ended its context.
	hangGrace = time.Second

	// mostLeftBehind bounds the memory that hanging handlers take. Beyond it, one keeps its place and its messages.
	mostLeftBehind = 1000
)

var errHung = errors.New("mq: the handler has not returned, though its MaxRun is over")

// watchForHang returns the context for a handler, and a function to call when that has returned.
// If it hangs instead, onHang is called, and t.hung gets the keys of the messages that it has acknowledged.
func (t *try[M]) watchForHang(work context.Context, given []*message[M], onHang func()) (_ context.Context, returned func()) {
	ackedSoFar := func() []int { return nil }
	if t.isForBatches {
		// Also with no limit, or a consumer that runs inside another's handler would answer that one's watch.
		work, ackedSoFar = failure.WatchAcks(work)
	}
	limit, hasLimit := lease.GivenUpAt(work)
	if !hasLimit {
		return work, func() {}
	}
	alarm := time.AfterFunc(time.Until(limit)+hangGrace, func() {
		if t.leftBehind.Add(1) > mostLeftBehind {
			t.logOf(given[0]).ErrorContext(t.ctx, "dedup: a handler hangs beyond MaxRun, and keeps its messages, since too many hang already; restart the process")
			return
		}
		acked := map[string]bool{}
		for _, place := range ackedSoFar() {
			acked[given[place].key] = t.heedsAcks()
		}
		onHang()
		t.hung <- acked
	})
	return work, func() {
		if hasRung := !alarm.Stop(); hasRung {
			t.leftBehind.Add(-1)
		}
	}
}

// concludeHang hands a message back only on its first delivery, since a broker may have a limit
// that its client cannot read. After that, the one that hangs is searched for in place.
func (t *try[M]) concludeHang(acked map[string]bool) {
	t.logOf(t.batch[0]).ErrorContext(t.ctx, "dedup: a handler hangs beyond MaxRun, and is left behind", "messages", len(t.batch))
	alone := len(t.batch) == 1
	for _, m := range t.batch {
		m.class.suspect = false
		switch {
		case acked[m.key]:
			m.outcome = outcome{done: true}
		case alone && m.Attempt > 0:
			m.outcome = outcome{failure: errHung}
		case m.Count == 1 && t.mayHandBack(m, t.ordered):
			m.outcome = outcome{handBack: true}
		case alone:
			m.outcome = outcome{failure: errHung}
		default:
			m.class.limit = halfOf(len(t.batch))
			m.outcome = outcome{}
		}
	}
}
