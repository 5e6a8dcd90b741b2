package mq

import (
	"context"
	"sync"

	"github.com/dedup/dedup/mq/internal/callback"
)

// Process handles one delivery, apart from all others, so Config.OrderBy does not apply. While the
// work runs elsewhere or the store is down, it waits, so keep the broker from taking the message back
// meanwhile. To return it instead would use up its delivery attempts.
//
// When ctx ends, Process stops waiting, but lets a running handler finish. A delivery
// that is the Last cannot be handed back, so for that one it goes on for up to 5 s more.
// After that, a call of Config.DeadLetter has 5 s, and is not repeated if it fails.
//
// Process has no error to return, so it also holds a message whose DeadLetter is closed until ctx ends.
func (c *Consumer[M]) Process(ctx context.Context, d Delivery[M]) Verdict {
	if d.Last {
		var cancel context.CancelFunc
		ctx, cancel = callback.Outlive(ctx, lastChance)
		defer cancel()
	}
	m := c.newMessage(d)
	alone := []*message[M]{m}
	if c.identify(alone); m.skipped {
		return Verdict{Action: Ack}
	}
	for ctx.Err() == nil && c.acquire(ctx) {
		c.try(ctx, alone, false)
		switch {
		case m.outcome.done:
			return Verdict{Action: Ack}
		case m.outcome.handBack:
			return Verdict{Action: Redeliver}
		case m.outcome.failure == nil:
			callback.Sleep(ctx, m.outcome.pause)
		default:
			if verdict, settled := c.afterFailure(ctx, m, false, ignoreFailure); settled {
				return verdict
			}
		}
	}
	if d.Last {
		return c.afterLastChance(ctx, m, ignoreFailure)
	}
	return Verdict{Action: Redeliver}
}

// A Receiver waits for the broker's next delivery, or until ctx ends. settle passes a
// Verdict on to the broker. If that fails, the broker must deliver the message again.
type Receiver[M any] func(ctx context.Context) (d Delivery[M], settle func(Verdict) error, err error)

// Run is a [Stream] for a broker that is asked for one message at a time, and needs no heartbeats.
// It holds no more than Concurrency messages, unless it has Prefetch, OrderBy or batches.
//
// It returns nil when ctx ends, or else the first error of receive, or one that [Broker] has for Fail. Either way, it first lets
// running handlers finish, and settles all that it holds.
func (c *Consumer[M]) Run(ctx context.Context, receive Receiver[M]) error {
	ctx, failure := callback.UntilFailure(ctx)
	defer failure.Stop()
	err := c.receiveAll(ctx, receive, failure.Fail)
	return failure.Join("mq", err)
}

// A received is a message that Run holds.
type received struct {
	settle    func(Verdict)
	freePlace func() // may be called twice
}

func (c *Consumer[M]) receiveAll(ctx context.Context, receive Receiver[M], fail func(error)) error {
	var (
		settling sync.WaitGroup
		messages sync.Map // of received, by index
		held     = make(chan struct{}, c.runPrefetch)
	)
	defer settling.Wait()
	stream := c.Open(ctx, Broker[M]{Fail: fail, Settle: func(settlements []Settlement[M]) error {
		for _, s := range settlements {
			m, _ := messages.LoadAndDelete(s.Index)
			settling.Go(func() { m.(received).settle(s.Verdict) })
		}
		return nil
	}})
	stream.onPark = func(index int64) {
		m, _ := messages.Load(index)
		m.(received).freePlace()
	}
	defer stream.Close()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	for index := int64(0); ctx.Err() == nil; index++ {
		select {
		case held <- struct{}{}:
		case <-ctx.Done():
			return nil
		}
		d, settle, err := receive(ctx)
		if err != nil && ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
		freePlace := sync.OnceFunc(func() { <-held })
		messages.Store(index, received{freePlace: freePlace, settle: func(v Verdict) {
			defer freePlace()
			if err := settle(v); err != nil {
				c.config.Logger.WarnContext(ctx, "dedup: a message was not settled, and will come again", "source", d.Source, "error", err)
			}
		}})
		stream.Add(d)
	}
	return nil
}
