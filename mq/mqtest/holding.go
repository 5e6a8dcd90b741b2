package mqtest

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/mq"
)

// This file checks the messages that a consumer has received, and not yet finished.

// checkSlowHandler shows that the broker takes back neither a message that runs, nor those that wait for it.
func (r *rig[M]) checkSlowHandler() {
	bodies := numbered(4)
	pass, open := r.newGate()
	r.config.Concurrency, r.config.MaxBatch, r.config.Prefetch = 1, 2, 20 // with room for a redelivery
	r.work = func(ctx context.Context, _ string) error {
		pass()
		return ctx.Err()
	}
	r.publish(bodies...)
	c := r.start()
	r.awaitAll(&r.delivered, "delivered while a handler runs, though Prefetch leaves room for it; see Config.OneAtATime", bodies...)
	r.outlastAckWait()
	r.wantOnce(&r.delivered, "delivered", bodies...)
	open()
	r.finish(c, bodies...)
}

// checkHang shows that a handler which hangs beyond MaxRun keeps neither its message nor its place.
func (r *rig[M]) checkHang() {
	var hasHung atomic.Bool
	pass, _ := r.newGate()
	r.config.Concurrency = 1
	r.config.Options = []dedup.CallOption{dedup.MaxRun(3 * time.Second), dedup.Lease(3 * time.Second)}
	r.work = func(context.Context, string) error {
		isRetry := hasHung.Swap(true)
		if isRetry {
			return nil
		}
		pass()
		return errBroken
	}
	r.publish("hanging")
	r.finish(r.start(), "hanging")
}

// An outage is a Deduper whose store is down until it is over.
type outage struct {
	mq.Deduper
	over atomic.Bool
}

func (o *outage) Once(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error) {
	if !o.over.Load() {
		return false, dedup.ErrUnavailable
	}
	return o.Deduper.Once(ctx, key, fn, opts...)
}

// beginOutage leaves each message one attempt, which the outage must not use up.
func (r *rig[M]) beginOutage() *outage {
	store := &outage{Deduper: r.deduper}
	r.deduper = store
	r.config.MaxAttempts = 1
	return store
}

// checkOutage shows that messages wait for the store, and use up no deliveries.
func (r *rig[M]) checkOutage() {
	bodies := numbered(4)
	store := r.beginOutage()
	r.publish(bodies...)
	c := r.start()
	r.awaitAll(&r.delivered, "delivered", bodies...)
	r.outlastAckWait()
	r.wantOnce(&r.delivered, "delivered", bodies...)
	store.over.Store(true)
	r.finish(c, bodies...)
}

// checkPrefetch shows that a consumer does not take in the whole backlog. The limit
// is far above Prefetch, since that may count for each partition.
func (r *rig[M]) checkPrefetch() {
	const prefetch, limit = 2, 64
	bodies := numbered(2 * limit)
	pass, open := r.newGate()
	r.config.Concurrency, r.config.MaxBatch, r.config.Prefetch = 1, prefetch, prefetch
	r.work = func(context.Context, string) error {
		pass()
		return nil
	}
	r.publish(bodies...)
	c := r.start()
	r.awaitCount(&r.tried, "tried", 1)
	time.Sleep(time.Second)
	if held := len(r.delivered.all()); held > limit {
		r.Fatalf("the consumer holds %d messages, with a Prefetch of %d", held, prefetch)
	}
	open()
	r.finish(c, bodies...)
}

// checkShutdown shows that running handlers finish and are acknowledged, and that the rest goes back.
func (r *rig[M]) checkShutdown() {
	bodies := numbered(50)
	pass, open := r.newGate()
	r.config.Concurrency, r.config.MaxBatch, r.config.Prefetch = 2, 3, 20
	r.work = func(ctx context.Context, _ string) error {
		pass()
		return ctx.Err()
	}
	r.publish(bodies...)
	c := r.start()
	r.awaitCount(&r.tried, "tried", 1)
	c.cancel()
	time.AfterFunc(time.Second, open)
	c.stop()

	begun, done := len(r.tried.all()), len(r.done.all())
	if done != begun {
		r.Fatalf("when the adapter returned, %d of the %d messages that had begun were done", done, begun)
	}
	r.awaitBacklog(len(bodies)-done, "a shutdown must acknowledge the finished messages, and no others")
	r.finish(r.start(), bodies...)
}
