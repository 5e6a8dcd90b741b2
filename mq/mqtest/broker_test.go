package mqtest

import (
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/internal/shutdown"
)

// This file has a broker in memory, and an adapter for it that can be given a flaw.

const ackWait = 2 * time.Second

type flaw string

type stored struct {
	Message
	deliveries int
	due        time.Time
}

type delivery struct {
	*stored
	attempt int
}

type broker struct {
	flaw  flaw
	name  string
	isLog bool // it has one partition, which one consumer at a time may read
	owner chan struct{}

	mu       sync.Mutex
	messages []*stored
}

func newBroker(f flaw, isLog bool) *broker {
	return &broker{flaw: f, name: rand.Text(), isLog: isLog, owner: make(chan struct{}, 1)}
}

func newQueue(f flaw, isLog bool) Queue[delivery] {
	b := newBroker(f, isLog)
	return Queue[delivery]{
		Publish: b.publish, Backlog: b.backlog,
		Consume: func(ctx context.Context, deduper mq.Deduper, handle func(context.Context, delivery) error, config mq.Config[delivery]) error {
			if f == "cancels handlers" {
				inner := handle
				handle = func(_ context.Context, d delivery) error { return inner(ctx, d) }
			}
			if f == "ignores OrderBy" {
				config.OrderBy = nil
			}
			consumer, err := mq.New(deduper, handle, config)
			return errors.Join(err, b.consume(ctx, consumer))
		},
		ConsumeBatch: func(ctx context.Context, deduper mq.Deduper, handle func(context.Context, []delivery) error, config mq.Config[delivery]) error {
			if f == "makes batches of one" {
				config.MaxBatch, config.Prefetch = 1, 100
			}
			consumer, err := mq.NewBatch(deduper, handle, config)
			return errors.Join(err, b.consume(ctx, consumer))
		},
	}
}

func (b *broker) publish(_ context.Context, messages ...Message) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, m := range messages {
		b.messages = append(b.messages, &stored{Message: m})
	}
	return nil
}

func (b *broker) backlog(context.Context) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.messages), nil
}

func (b *broker) receive(room int) (received []delivery) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, m := range b.messages {
		if (len(received) < room || b.flaw == "ignores the room") && !m.due.After(time.Now()) {
			m.deliveries, m.due = m.deliveries+1, time.Now().Add(ackWait)
			received = append(received, delivery{m, m.deliveries})
		}
	}
	if b.flaw == "reverses what it receives" {
		slices.Reverse(received)
	}
	return received
}

func (b *broker) ack(d delivery) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.flaw == "acknowledges all up to a message" {
		b.messages = b.messages[slices.Index(b.messages, d.stored)+1:]
	}
	b.messages = slices.DeleteFunc(b.messages, func(m *stored) bool { return m == d.stored })
}

func (b *broker) postpone(d delivery, delay time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	d.due = time.Now().Add(delay)
}

// own waits until a consumer may read, and reports false if ctx ends first.
func (b *broker) own(ctx context.Context) (release func(), isOwner bool) {
	if !b.isLog {
		return func() {}, true
	}
	select {
	case b.owner <- struct{}{}:
		return func() { <-b.owner }, true
	case <-ctx.Done():
		return nil, false
	}
}

func (b *broker) consume(ctx context.Context, consumer *mq.Consumer[delivery]) error {
	if b.flaw == "gives up" {
		return nil
	}
	release, isOwner := b.own(ctx)
	if !isOwner {
		return nil
	}
	defer release()
	ctx, stopper := shutdown.WithStopper(ctx)
	defer stopper.Stop()
	fail := stopper.Fail
	if b.flaw == "has no Fail" {
		fail = nil
	}
	stream := consumer.Open(ctx, mq.Broker[delivery]{
		Fail:              fail,
		Ordered:           b.isLog && b.flaw != "forgets Ordered",
		HeartbeatInterval: ackWait / 4,
		Heartbeat: func(held []delivery) error {
			for i, d := range held {
				if b.flaw != "has no heartbeats" && (b.flaw != "has heartbeats for one message" || i == 0) {
					b.postpone(d, ackWait)
				}
			}
			return nil
		},
		Settle: func(settlements []mq.Settlement[delivery]) error {
			for _, s := range settlements {
				b.settle(ctx, s.Message, s.Verdict)
			}
			return nil
		},
	})
	source := map[flaw]string{"has one source for all": "queue", "has a new source each time": rand.Text()}[b.flaw]
	if source == "" {
		source = b.name
	}
	for room := stream.Room(); room > 0; room = stream.Room() {
		for _, d := range b.receive(room) {
			if b.flaw == "acknowledges on arrival" {
				b.ack(d)
			}
			stream.Add(b.describe(d, source))
		}
		time.Sleep(10 * time.Millisecond)
	}
	if b.flaw == "does not wait for handlers" {
		go stream.Close()
		return nil
	}
	stream.Close()
	switch b.flaw {
	case "fails at shutdown":
		return ctx.Err()
	case "hangs at shutdown":
		time.Sleep(2 * waitLimit)
	}
	return stopper.Join("adapter", nil)
}

func (b *broker) describe(d delivery, source string) mq.Delivery[delivery] {
	described := mq.Delivery[delivery]{Message: d, Source: source, ID: d.ID, Attempt: d.attempt}
	switch {
	case b.flaw == "takes the body for the id":
		described.ID = d.Body
	case b.flaw == "makes up a missing id" && d.ID == "":
		described.ID = rand.Text()
	case b.flaw == "does not count attempts":
		described.Attempt = 1
	}
	return described
}

func (b *broker) settle(ctx context.Context, d delivery, verdict mq.Verdict) {
	isStopping := ctx.Err() != nil
	switch {
	case b.flaw == "never acknowledges",
		b.flaw == "settles nothing at shutdown" && isStopping,
		b.flaw == "keeps dead letters" && verdict.Action == mq.DeadLettered:
	case verdict.Action != mq.Redeliver,
		b.flaw == "acknowledges failures" && !isStopping,
		b.flaw == "acknowledges all at shutdown" && isStopping:
		b.ack(d)
	case b.flaw == "ignores delays":
		b.postpone(d, 0)
	default:
		b.postpone(d, verdict.Delay)
	}
}
