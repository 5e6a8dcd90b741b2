package mq_test

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
)

// An eventLog words each event as "billing: message refused no-id".
type eventLog struct {
	mu    sync.Mutex
	lines []string
}

func (e *eventLog) observe(_ context.Context, event dedup.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.lines = append(e.lines, strings.TrimSpace(fmt.Sprint(event.Consumer, ": ", event.Op, " ", event.Outcome, " ", event.Reason)))
}

func (e *eventLog) take() []string {
	e.mu.Lock()
	defer e.mu.Unlock()
	taken := e.lines
	e.lines = nil
	return taken
}

func (e *eventLog) want(t testing.TB, want ...string) {
	t.Helper()
	if got := e.take(); !slices.Equal(got, want) {
		t.Errorf("the events are %q, want %q", got, want)
	}
}

func TestAGuardsObserversHearOfAConsumer(t *testing.T) {
	onLine(t, func(l *line) {
		var events eventLog
		l.deduper = storetest.New(l.T, l.store, dedup.WithObserver(events.observe))
		l.want(order, mq.Ack, 1)
		events.want(l, "billing: do ok", "billing: message ok")
		l.want(delivery{}, mq.DeadLettered, 0)
		events.want(l, "billing: message refused no-id")
	})
}

func TestAnObserverHearsWhatComesOfEachTry(t *testing.T) {
	onLine(t, func(l *line) {
		var events eventLog
		l.config.Observer, l.config.MaxAttempts = events.observe, 2
		l.want(order, mq.Ack, 1)
		l.want(order, mq.Ack, 0)
		events.want(l, "billing: message ok", "billing: message replayed")

		l.work = fails(io.EOF)
		l.want(delivery{ID: "8"}, mq.DeadLettered, 2)
		events.want(l, "billing: message failed", "billing: message refused max-attempts")

		l.work = fails(mq.Permanent(io.EOF))
		l.want(delivery{ID: "8"}, mq.DeadLettered, 1)
		l.want(delivery{ID: strings.Repeat("8", dedup.MaxKey)}, mq.DeadLettered, 0)
		events.want(l, "billing: message refused permanent", "billing: message refused invalid-id")

		l.work = fails(dedup.Final("declined", io.EOF))
		l.want(delivery{ID: "8"}, mq.Ack, 1)
		l.want(delivery{ID: "8"}, mq.Ack, 0)
		events.want(l, "billing: message final", "billing: message replayed")

		must(l, l.store.Close())
		l.want(delivery{ID: "9", Attempt: 5, Last: true}, mq.DeadLettered, 0)
		want := []string{"billing: message unavailable", "billing: message refused last-delivery"}
		if got := slices.Compact(events.take()); !slices.Equal(got, want) {
			l.Errorf("the events are %q, want %q", got, want)
		}
	})
}

func TestAnObserverHearsOfEachMessageOfABatch(t *testing.T) {
	inFlow(t, func(f *flow) {
		var events eventLog
		f.want(delivery{ID: "done"}, mq.Ack, 1)
		f.runElsewhere("running", nil)
		f.config.Observer = events.observe
		f.openBatches(succeed)
		f.add("a done running a b")
		events.want(f, "billing: message ok", "billing: message replayed", "billing: message in_flight", "billing: message replayed", "billing: message ok")
		pass(2 * time.Minute)
	})
}
