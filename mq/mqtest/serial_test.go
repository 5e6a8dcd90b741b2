package mqtest

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/internal/shutdown"
)

func TestASoundAdapterThatTakesOneMessageAtATimePasses(t *testing.T) {
	for _, c := range checks[delivery]() {
		for _, isLog := range []bool{false, true} {
			if failures := serialFailuresOf(t, c, "", isLog); failures != "" {
				t.Errorf("%s, with a log: %t: %s", c.name(), isLog, failures)
			}
			config := Config[delivery]{OneAtATime: true, Ordered: isLog}
			if failures := runCheck(t, c, config, func() Queue[delivery] { return newStreamOfOne(isLog) }); failures != "" {
				t.Errorf("%s, with a stream, and with a log: %t: %s", c.name(), isLog, failures)
			}
		}
	}
}

func TestFlawsAreFoundWithOneMessageAtATime(t *testing.T) {
	const queue, log = false, true
	unproven := map[string]bool{}
	for _, c := range checks[delivery]() {
		if c.serial != nil {
			unproven[c.subject] = true
		}
	}
	for _, test := range []struct {
		flaw         flaw
		isLog        bool
		check, cause string
	}{
		{"ignores OrderBy", queue, "order", "has overtaken"},
		{"hands back a log's message", log, "log_order", "out of order"},
		{"acknowledges all up to a message", queue, "gap", "with a later one"},
		{"acknowledges all at shutdown", log, "gap", "after a restart"},
		{"has no heartbeats", queue, "slow_handler", "delivered 2 times"},
		{"has no heartbeats", queue, "outage", "delivered 2 times"},
		{"does not wait for the store", log, "outage", "times, want 1"},
		{"has a buffer", queue, "prefetch", "delivered 2 times"},
		{"has a buffer with heartbeats", queue, "prefetch", "has taken several"},
		{"never acknowledges", queue, "copies", "still not acknowledged"},
		{"acknowledges on arrival", log, "no_dead_letters", "must not be acknowledged"},
		{"acknowledges failures", queue, "retries", `"flaky" is not done`},
		{"has no Fail", queue, "closed_dead_letters", "must stop with the error"},
		{"settles nothing at shutdown", queue, "shutdown", "a shutdown must acknowledge"},
	} {
		failures := serialFailuresOf(t, checkNamed("singles/"+test.check), test.flaw, test.isLog)
		if !strings.Contains(failures, test.cause) {
			t.Errorf("an adapter that %s gave %q in %s, want %q", test.flaw, failures, test.check, test.cause)
		}
		delete(unproven, test.check)
	}
	if len(unproven) > 0 {
		t.Errorf("no flaw shows that these checks can fail: %v", unproven)
	}
}

func TestAnAdapterThatTakesSeveralMessagesCannotSayOneAtATime(t *testing.T) {
	for _, isLog := range []bool{false, true} {
		config := Config[delivery]{OneAtATime: true, Ordered: isLog}
		failures := runCheck(t, checkNamed("singles/prefetch"), config, func() Queue[delivery] {
			queue := newQueue("", isLog)
			queue.ConsumeBatch = nil
			return queue
		})
		if !strings.Contains(failures, "holds 8 messages") {
			t.Errorf("with a log: %t: the failures are %q", isLog, failures)
		}
		failures = runCheck(t, checkNamed("batches/order"), config, func() Queue[delivery] { return newQueue("", isLog) })
		if !strings.Contains(failures, "has no batches") {
			t.Errorf("with a log: %t: the failures with ConsumeBatch are %q", isLog, failures)
		}
	}
}

func serialFailuresOf(t *testing.T, c check[delivery], f flaw, isLog bool) string {
	return runCheck(t, c, Config[delivery]{OneAtATime: true, Ordered: isLog}, func() Queue[delivery] { return newSerialQueue(f, isLog) })
}

// newStreamOfOne returns an adapter whose stream has room for one message.
func newStreamOfOne(isLog bool) Queue[delivery] {
	sound := newQueue("", isLog)
	return Queue[delivery]{
		Publish: sound.Publish, Backlog: sound.Backlog,
		Consume: func(ctx context.Context, deduper mq.Deduper, handle func(context.Context, delivery) error, config mq.Config[delivery]) error {
			config.Prefetch = 1
			return sound.Consume(ctx, deduper, handle, config)
		},
	}
}

// newSerialQueue returns an adapter that takes one message at a time from the broker in memory, but for its flaw.
func newSerialQueue(f flaw, isLog bool) Queue[delivery] {
	b := newBroker(f, isLog)
	return Queue[delivery]{
		Publish: b.publish, Backlog: b.backlog,
		Consume: func(ctx context.Context, deduper mq.Deduper, handle func(context.Context, delivery) error, config mq.Config[delivery]) error {
			ctx, stopper := shutdown.WithStopper(ctx)
			defer stopper.Stop()
			if config.DeadLetter != nil && f != "has no Fail" {
				config.DeadLetter = failIfClosed(config.DeadLetter, stopper.Fail)
			}
			if f == "ignores OrderBy" {
				config.OrderBy = nil
			}
			consumer, err := mq.New(deduper, handle, config)
			if err != nil {
				return err
			}
			b.consumeSerially(ctx, consumer)
			return stopper.Join("adapter", nil)
		},
	}
}

type deadLetterFunc = func(context.Context, delivery, mq.Failure) error

func failIfClosed(deadLetter deadLetterFunc, fail func(error)) deadLetterFunc {
	return func(ctx context.Context, d delivery, failure mq.Failure) error {
		err := deadLetter(ctx, d, failure)
		if errors.Is(err, mq.ErrDeadLetterClosed) {
			fail(err)
		}
		return err
	}
}

func (b *broker) consumeSerially(ctx context.Context, consumer *mq.Consumer[delivery]) {
	release, isOwner := b.own(ctx)
	if !isOwner {
		return
	}
	defer release()
	room := 1
	if strings.HasPrefix(string(b.flaw), "has a buffer") {
		room = 10
	}
	for ctx.Err() == nil {
		received := b.receive(room)
		for i, d := range received {
			held := received[i : i+1]
			if b.flaw == "has a buffer with heartbeats" {
				held = received[i:]
			}
			stopHeartbeats := b.sendHeartbeats(held)
			verdict := b.process(ctx, consumer, d)
			stopHeartbeats()
			b.settle(ctx, d, verdict)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (b *broker) process(ctx context.Context, consumer *mq.Consumer[delivery], d delivery) mq.Verdict {
	described := b.describe(d, b.name)
	if b.isLog && b.flaw != "hands back a log's message" {
		described.Attempt = 0
	}
	if b.flaw == "acknowledges on arrival" {
		b.ack(d)
	}
	if b.flaw == "does not wait for the store" {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, ackWait/2)
		defer cancel()
	}
	return consumer.Process(ctx, described)
}

func (b *broker) sendHeartbeats(held []delivery) (stop func()) {
	stopping := make(chan struct{})
	go func() {
		for {
			select {
			case <-stopping:
				return
			case <-time.After(ackWait / 4):
			}
			for _, d := range held {
				if b.flaw != "has no heartbeats" {
					b.postpone(d, ackWait)
				}
			}
		}
	}()
	return func() { stopping <- struct{}{} }
}
