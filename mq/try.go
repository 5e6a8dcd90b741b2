package mq

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/mq/internal/callback"
	"github.com/dedup/dedup/mq/internal/failure"
)

var errStopped = errors.New("mq: the consumer was stopped")

// A try is one call of the Deduper. That runs on a goroutine of its own, which is left behind
// if the handler hangs. So it changes no message, and outcome.go does that afterwards.
type try[M any] struct {
	*Consumer[M]
	ctx     context.Context // ends at shutdown
	batch   []*message[M]
	ordered bool

	// begin reports whether the work may begin. From then on, shutdown no longer ends the claim's context.
	begin func() bool
	// hung gets a value if the handler outlasts its MaxRun; see hang.go.
	hung chan map[string]bool

	run // may be read once the Deduper has returned

	holdPause time.Duration // the same for all that are held, so that they come back together
	warned    bool
}

// A run is what came of the work that the Deduper was given.
type run struct {
	claimed   map[string]bool // the keys that the work got; nil if it did not begin
	given     int             // how many messages the handler got
	named     map[int]error   // the errors of those that are to blame, by their place among the given
	whole     error           // the handler's failure, if that names none of them
	acked     []int           // the places of those that are done in spite of whole
	cancelled error           // why the Guard ended the handler's context, if it did
}

// succeeded reports whether the handler has run, and failed for no message.
func (r *run) succeeded() bool { return r.given > 0 && r.whole == nil && len(r.named) == 0 }

// acquire waits until another try may be under way, and reports false if ctx ends first.
func (c *Consumer[M]) acquire(ctx context.Context) bool {
	select {
	case c.running <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (c *Consumer[M]) release() { <-c.running }

// try gives each message an outcome. It needs to have acquired its turn, and releases that.
func (c *Consumer[M]) try(ctx context.Context, batch []*message[M], ordered bool) {
	defer c.release()
	if first := batch[0]; first.broken != nil {
		first.outcome = outcome{failure: Permanent(first.broken)}
		return
	}
	claim, cancel := context.WithCancel(context.WithoutCancel(ctx))
	t := &try[M]{Consumer: c, ctx: ctx, batch: batch, ordered: ordered, begin: context.AfterFunc(ctx, cancel), hung: make(chan map[string]bool, 1)}
	answer := make(chan []error, 1)
	go func() {
		defer cancel()
		defer t.begin()
		if c.batcher != nil {
			answer <- t.onceBatch(claim)
		} else {
			answer <- t.once(claim)
		}
	}()
	select {
	case errs := <-answer:
		t.conclude(errs)
	case acked := <-t.hung:
		t.concludeHang(acked)
	}
}

// once returns the error of the only message.
func (t *try[M]) once(claim context.Context) []error {
	key := t.batch[0].key
	_, err := t.deduper.Once(claim, key, func(work context.Context) error {
		if !t.begin() {
			return errStopped
		}
		t.claimed = map[string]bool{key: true}
		t.call(work, t.batch)
		return t.named[0]
	}, t.config.Options...)
	return []error{err}
}

// call runs the handler, and notes what came of it.
func (t *try[M]) call(work context.Context, given []*message[M]) {
	t.given = len(given)
	if refusal := given[0].refusal(); refusal != nil {
		t.named = map[int]error{0: refusal}
		return
	}
	err := t.runHandler(work, given)
	t.cancelled = context.Cause(work)

	if late, ok := err.(*failure.AfterAcks); ok { //nolint:errorlint // an adapter returns it as it is
		err = late.Err
		if t.heedsAcks() {
			t.acked = late.Acked
		}
	}
	if len(t.acked) == len(given) {
		t.logOf(given[0]).WarnContext(t.ctx, "dedup: the handler failed after it had acknowledged its whole batch, which is done", "messages", len(given), "error", err)
		return
	}
	var named map[int]error
	named, t.whole = failure.Sort(err, len(given))
	t.named = make(map[int]error, len(named))
	for i, err := range named {
		t.named[i] = err
		if _, isFinal := dedup.AsFinal(err); isFinal && t.rollsBack {
			t.named[i] = hiddenFinal{err}
		}
	}
}

// A hiddenFinal is on its way to becoming a dead letter. It has no Unwrap, since a Guard inside
// the Deduper would record it, and then a redrive would not run.
type hiddenFinal struct{ error }

func (t *try[M]) runHandler(work context.Context, given []*message[M]) error {
	messages := make([]M, len(given))
	for i, m := range given {
		messages[i] = m.Message
	}
	countEnd := func() {}
	if m := given[0]; m.attempt == max(m.Attempt, 1) {
		t.begun.Add(1)
		countEnd = sync.OnceFunc(func() { t.ended.Add(1) })
	}
	defer countEnd()
	work, returned := t.watchForHang(work, given, countEnd)
	defer returned()
	return callback.Recovered(func() error { return t.handle(work, messages) })
}

// heedsAcks reports whether a message that the handler has acknowledged is done, whatever becomes of its batch.
func (c *Consumer[M]) heedsAcks() bool { return c.batcher != nil && !c.rollsBack }

func (r *run) isAcked(place int) bool {
	_, found := slices.BinarySearch(r.acked, place)
	return found
}
