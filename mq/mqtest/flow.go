package mqtest

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

// This file checks that each message runs once, and in its turn.

// checkCopies shows that the producer's id alone tells messages apart, also for a later consumer.
func (r *rig[M]) checkCopies() {
	bodies := numbered(50)
	r.publish(slices.Concat(bodies, bodies[:10])...)
	r.send(Message{ID: "one", Body: "twin"}, Message{ID: "another", Body: "twin"}, Message{Body: tombstone})
	bodies = append(bodies, "twin", "twin")
	r.finish(r.start(), bodies...)

	r.send(Message{ID: "one", Body: "resent with another body"})
	c := r.start()
	r.awaitAll(&r.delivered, "delivered", "resent with another body")
	r.finish(c, bodies...)
	r.wantOnce(&r.dead, "made a dead letter")
}

// checkSources shows that ids are compared only within a queue.
func (r *rig[M]) checkSources() {
	r.send(Message{ID: "1", Body: "in one queue"})
	r.finish(r.start(), "in one queue")
	r.queue = r.newQueue()
	r.send(Message{ID: "1", Body: "in another queue"})
	r.finish(r.start(), "in one queue", "in another queue")
}

// checkSharing has a second consumer join, and the first leave, in the middle of a backlog.
func (r *rig[M]) checkSharing() {
	bodies := numbered(120)
	r.publish(slices.Concat(bodies, bodies[:30])...)
	r.config.Concurrency, r.config.MaxBatch = 2, 5
	r.work = func(context.Context, string) error {
		time.Sleep(30 * time.Millisecond)
		return nil
	}
	first := r.start()
	r.awaitCount(&r.done, "done", 1)
	second := r.start()
	r.awaitCount(&r.done, "done", len(bodies)/2)
	first.stop()
	r.finish(second, bodies...)
}

// checkOrder shows that a message which fails holds up those with its OrderBy value, and no others.
func (r *rig[M]) checkOrder() {
	var messages []Message
	var bodies, free []string
	for i, number := range numbered(40) {
		body := fmt.Sprint("key", i%4, " ", number)
		messages = append(messages, Message{ID: number, Body: body, Key: keyOf(body)})
		bodies = append(bodies, body)
		if i%4 != 0 {
			free = append(free, body)
		}
	}
	r.config.Prefetch = len(bodies)
	r.config.OrderBy = r.firstWord
	mend := r.breakHandlerFor(bodies[0])
	r.send(messages...)
	c := r.start()
	r.awaitAll(&r.done, "done, though no message with its OrderBy value has failed", free...)
	r.awaitAll(&r.delivered, "delivered", bodies...)
	mend()
	r.finish(c, bodies...)
	r.wantOrderOfDelivery(keyOf)
}

// wantOrderOfDelivery checks that messages with the same OrderBy value were done in the order of their first deliveries.
func (r *rig[M]) wantOrderOfDelivery(valueOf func(body string) string) {
	r.Helper()
	delivered := r.delivered.all()
	latest := map[string]string{} // by OrderBy value
	for _, body := range r.done.all() {
		if before := latest[valueOf(body)]; slices.Index(delivered, before) > slices.Index(delivered, body) {
			r.Fatalf("the message %q has overtaken %q", before, body)
		}
		latest[valueOf(body)] = body
	}
}

// checkLogOrder shows that a log keeps the order of publishing, also behind a message that fails.
func (r *rig[M]) checkLogOrder() {
	if !r.adapter.Ordered {
		r.Skip("the Config is not Ordered")
	}
	bodies := numbered(20)
	mend := r.breakHandlerFor(bodies[5])
	r.sendToOnePartition(bodies...)
	c := r.start()
	r.awaitTries(bodies[5], triesToOvertake)
	mend()
	r.finish(c, bodies...)
	if !slices.Equal(r.done.all(), bodies) {
		r.Fatalf("the messages were done out of order: %q", r.done.all())
	}
}

// checkGap stops a consumer that has finished a message, but not the one before it. To acknowledge
// all up to the later one would lose the earlier.
func (r *rig[M]) checkGap() {
	r.config.OrderBy = r.firstWord
	mend := r.breakHandlerFor("earlier")
	r.sendToOnePartition("earlier", "later")
	c := r.start()
	r.awaitAll(&r.done, "done, though no message with its OrderBy value has failed", "later")
	c.stop()
	mend()
	r.finishAfterGap()
}

func (r *rig[M]) finishAfterGap() {
	r.Helper()
	c := r.start()
	r.awaitAll(&r.done, "done after a restart, so it was probably acknowledged with a later one", "earlier")
	r.finish(c, "earlier", "later")
}

// triesToOvertake is for how many tries of a failing message a later one has the chance to pass it. They take most of a second.
const triesToOvertake = 8

func (r *rig[M]) awaitTries(failing string, want int) {
	r.Helper()
	r.await(func() string {
		if r.tried.counts()[failing] < want {
			return "a message that has failed is not tried again"
		}
		return ""
	})
}

func keyOf(body string) string { return strings.Fields(body)[0] }

func (r *rig[M]) firstWord(m M) string { return keyOf(r.adapter.Body(m)) }

func (r *rig[M]) sendToOnePartition(bodies ...string) {
	r.Helper()
	var messages []Message
	for _, body := range bodies {
		messages = append(messages, Message{ID: body, Body: body, Key: "all"})
	}
	r.send(messages...)
}

// breakHandlerFor has one message fail, with attempts to spare, until mend is called.
func (r *rig[M]) breakHandlerFor(stuck string) (mend func()) {
	var mended atomic.Bool
	r.config.MaxAttempts = math.MaxInt
	r.work = func(_ context.Context, body string) error {
		if body == stuck && !mended.Load() {
			return errBroken
		}
		return nil
	}
	return func() { mended.Store(true) }
}
