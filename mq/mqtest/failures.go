package mqtest

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup/mq"
)

// This file checks what becomes of a message whose handler fails.

var errBroken = errors.New("mqtest: the handler is broken")

func (r *rig[M]) checkRetries() {
	const delay = time.Second
	var askedAt atomic.Pointer[time.Time]
	r.work = func(_ context.Context, body string) error {
		now := time.Now()
		tries := r.tried.counts()[body]
		switch {
		case body == "flaky" && tries <= 2:
			return errBroken
		case body == "later" && tries == 1:
			askedAt.Store(&now)
			return mq.RetryAfter(errBroken, delay)
		case body == "later" && now.Sub(*askedAt.Load()) < delay:
			r.Errorf("a message ran again %v after it asked for a delay of %v", now.Sub(*askedAt.Load()), delay)
		}
		return nil
	}
	r.publish("flaky", "later", "sound")
	r.finish(r.start(), "flaky", "later", "sound")
}

// checkDeadLetters shows that attempts run out, and that the broker keeps a message until it is a dead letter.
func (r *rig[M]) checkDeadLetters() {
	var mended, refused atomic.Bool
	keep := r.config.DeadLetter
	r.config.MaxAttempts = 3
	r.config.DeadLetter = func(ctx context.Context, m M, failure mq.Failure) error {
		body := r.adapter.Body(m)
		hasRefusedOne := refused.Swap(true)
		if !hasRefusedOne {
			return errors.New("mqtest: the first dead letter is refused")
		}
		if body == "nameless" && !errors.Is(failure.Err, mq.ErrNoID) || body != "nameless" && failure.ID != "id-"+body {
			r.Errorf("the message %q became a dead letter with the id %q, for this reason: %v", body, failure.ID, failure.Err)
		}
		return keep(ctx, m, failure)
	}
	r.work = func(_ context.Context, body string) error {
		switch {
		case body == "failing" && !mended.Load():
			return errBroken
		case body == "hopeless" && !mended.Load():
			return mq.Permanent(errBroken)
		}
		return nil
	}
	r.publish("failing", "hopeless", "sound")
	r.send(Message{Body: "nameless"})
	c := r.start()
	r.awaitAll(&r.dead, "a dead letter", "failing", "hopeless", "nameless")
	r.finish(c, "sound")
	r.wantOnce(&r.dead, "made a dead letter", "failing", "hopeless", "nameless")

	mended.Store(true)
	r.publish("failing", "hopeless") // a redrive
	r.finish(r.start(), "sound", "failing", "hopeless")
}

// checkNoDeadLetters shows that a message which has nowhere else to go stays with the broker.
func (r *rig[M]) checkNoDeadLetters() {
	var mended atomic.Bool
	r.config.DeadLetter = nil
	r.work = func(context.Context, string) error {
		if mended.Load() {
			return nil
		}
		return mq.Permanent(errBroken)
	}
	r.publish("hopeless")
	c := r.start()
	r.awaitAll(&r.tried, "tried", "hopeless")
	c.stop()
	r.awaitBacklog(1, "a message that has failed must not be acknowledged")
	mended.Store(true)
	r.finish(r.start(), "hopeless")
}

// checkClosedDeadLetters shows that a consumer whose DeadLetter can never work again says so, and keeps the message.
func (r *rig[M]) checkClosedDeadLetters() {
	const mostCalls = 50 // They take several seconds, and a shutdown must begin at the first.
	ctx, cancel := context.WithTimeout(r.Context(), waitLimit)
	defer cancel()
	var calls atomic.Int64
	r.config.DeadLetter = func(context.Context, M, mq.Failure) error {
		count := calls.Add(1)
		if count > mostCalls {
			cancel()
		}
		return mq.ErrDeadLetterClosed
	}
	r.work = func(context.Context, string) error { return mq.Permanent(errBroken) }
	r.publish("hopeless")
	consume := r.consumeFunc()
	err := consume(ctx)
	if !errors.Is(err, mq.ErrDeadLetterClosed) || ctx.Err() != nil {
		r.Fatalf("the adapter must stop with the error ErrDeadLetterClosed, and returned: %v; "+
			"a stream tells it to its Broker's Fail, and around Process the adapter must wrap Config.DeadLetter to see it", err)
	}
	r.awaitBacklog(1, "a message that has failed must not be acknowledged")
}

// checkBadRun has more bad messages in a row than Prefetch holds. With a pause after each, they would outlast the check.
func (r *rig[M]) checkBadRun() {
	bodies := numbered(300)
	bad, good := bodies[:290], bodies[290:]
	r.config.Backoff, r.config.MaxBackoff = time.Minute, time.Minute
	r.config.Prefetch = 100
	r.work = func(_ context.Context, body string) error {
		if slices.Contains(bad, body) {
			return mq.Permanent(errBroken)
		}
		return nil
	}
	r.publish(bodies...)
	var c consumer
	if r.batches {
		c = r.startBatches(r.failAsAWhole)
	} else {
		c = r.start()
	}
	r.awaitAll(&r.dead, "a dead letter", bad...)
	r.finish(c, good...)
	r.wantOnce(&r.dead, "made a dead letter", bad...)
}

// failAsAWhole has no effect unless the work succeeds for every message.
func (r *rig[M]) failAsAWhole(ctx context.Context, batch []M) error {
	for _, m := range batch {
		if err := r.work(ctx, r.adapter.Body(m)); err != nil {
			return err
		}
	}
	return r.handleEach(ctx, batch)
}

// checkPoison has one message fail each batch that it is in, with an error that does not name it.
func (r *rig[M]) checkPoison() {
	bodies := numbered(500)
	poison := bodies[317]
	r.publish(bodies...)
	r.config.Concurrency, r.config.MaxAttempts = 1, 2
	pass, open := r.newGate()
	var shared atomic.Bool
	c := r.startBatches(func(ctx context.Context, batch []M) error {
		pass()
		if len(batch) > 1 {
			shared.Store(true)
		}
		if slices.ContainsFunc(batch, func(m M) bool { return r.adapter.Body(m) == poison }) {
			return errBroken
		}
		return r.handleEach(ctx, batch)
	})
	r.awaitCount(&r.delivered, "delivered while a handler runs, though Prefetch leaves room for more", 50)
	open()
	r.awaitAll(&r.dead, "a dead letter", poison)
	r.finish(c, slices.DeleteFunc(bodies, func(body string) bool { return body == poison })...)
	r.wantOnce(&r.dead, "made a dead letter", poison)
	if !shared.Load() {
		r.Errorf("no batch had more than one message")
	}
}
