package mq

import (
	"context"
	"sync"
)

// A Receiver waits for the broker's next delivery, or until ctx ends. settle passes a
// Verdict on to the broker. If that fails, the broker must deliver the message again.
type Receiver[M any] func(ctx context.Context) (d Delivery[M], settle func(Verdict) error, err error)

// Run processes deliveries in any order, and asks for one only when it holds fewer
// than its Concurrency. It returns nil when ctx ends, or else the first error of
// receive. Either way, it first lets running handlers finish, and settles all that it holds.
func (c *Consumer[M]) Run(ctx context.Context, receive Receiver[M]) error {
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	for held := make(chan struct{}, c.config.Concurrency); ctx.Err() == nil; {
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
		wg.Go(func() {
			defer func() { <-held }()
			if err := settle(c.Process(ctx, d)); err != nil {
				c.config.Logger.WarnContext(ctx, "dedup: a message was not settled, and will come again", "source", d.Source, "error", err)
			}
		})
	}
	return nil
}
