package mqtest

import (
	"context"
	"slices"
	"time"
)

// This file has the checks for an adapter that takes one message at a time. Each stands in for a
// check that needs a consumer to hold several messages, and proves the same guarantee.

// checkSerialPrefetch shows that the adapter does take one message at a time, whatever its configuration
// allows. Otherwise Config.OneAtATime would spare it the checks of the messages that wait in a consumer.
func (r *rig[M]) checkSerialPrefetch() {
	bodies := numbered(8)
	r.config.Concurrency, r.config.Prefetch = len(bodies), len(bodies)
	open := r.holdFirstRun()
	r.sendToOnePartition(bodies...)
	c := r.start()
	r.awaitCount(&r.tried, "tried", 1)
	time.Sleep(time.Second)
	if held := len(r.delivered.all()); held > 1 {
		r.Fatalf("the Config says OneAtATime, and the consumer holds %d messages", held)
	}
	// Only another consumer can show the messages that wait in the adapter's own buffer. On a log they are not its to take.
	if !r.adapter.Ordered {
		r.start()
		r.awaitCount(&r.done, "done by a second consumer, so the first has taken several in spite of OneAtATime", len(bodies)-1)
	}
	open()
	r.finish(c, bodies...)
	r.wantOnce(&r.delivered, "delivered", bodies...)
}

// checkSerialOrder shows that no message overtakes one with its OrderBy value that fails.
func (r *rig[M]) checkSerialOrder() {
	bodies := numbered(4)
	r.config.OrderBy = func(M) string { return "all" }
	mend := r.breakHandlerFor(bodies[0])
	r.sendToOnePartition(bodies...)
	c := r.start()
	r.awaitTries(bodies[0], triesToOvertake)
	mend()
	r.finish(c, bodies...)
	r.wantOrderOfDelivery(func(string) string { return "all" })
}

// checkSerialGap stops a consumer while a message fails. A later one is done by then if the adapter hands failed messages back.
func (r *rig[M]) checkSerialGap() {
	mend := r.breakHandlerFor("earlier")
	r.sendToOnePartition("earlier", "later")
	c := r.start()
	r.await(func() string {
		if len(r.done.all()) == 0 && r.tried.counts()["earlier"] < triesToOvertake {
			return "a message that has failed is not tried again, and the next is not done"
		}
		return ""
	})
	c.stop()
	mend()
	r.finishAfterGap()
}

// checkSerialSlowHandler shows that the broker does not take back a message that runs.
func (r *rig[M]) checkSerialSlowHandler() {
	bodies := numbered(4)
	open := r.holdFirstRun()
	c := r.startBesideAnother()
	r.sendToOnePartition(bodies...)
	r.awaitCount(&r.tried, "tried", 1)
	r.outlastAckWait()
	open()
	r.finish(c, bodies...)
	r.wantOnce(&r.delivered, "delivered", bodies...)
}

// checkSerialOutage shows that a message waits for the store, and uses up no deliveries.
func (r *rig[M]) checkSerialOutage() {
	store := r.beginOutage()
	c := r.startBesideAnother()
	r.publish("waiting")
	r.awaitAll(&r.delivered, "delivered", "waiting")
	r.outlastAckWait()
	r.wantOnce(&r.delivered, "delivered", "waiting")
	store.over.Store(true)
	r.finish(c, "waiting")
}

// holdFirstRun blocks the handler of the first message that is tried, until open is called.
func (r *rig[M]) holdFirstRun() (open func()) {
	pass, open := r.newGate()
	r.work = func(ctx context.Context, body string) error {
		if slices.Index(r.tried.all(), body) == 0 {
			pass()
		}
		return ctx.Err()
	}
	return open
}

// startBesideAnother starts two consumers if the broker takes messages back. One that is busy with
// its message asks for nothing, so only the other can show that the broker delivers it again.
func (r *rig[M]) startBesideAnother() consumer {
	c := r.start()
	if r.adapter.AckWait == 0 {
		return c
	}
	r.start()
	if r.adapter.Ordered {
		r.outlastAckWait() // A log's consumers must have shared out the partitions, since one that moves is delivered again.
	}
	return c
}
