package deduprabbit_test

import (
	"context"
	"errors"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/deduprabbit"
)

var quorum = amqp.Table{"x-queue-type": "quorum"}

// hold starts a consumer, and waits until its only slot holds a message.
func hold(t *testing.T, conn *amqp.Connection, queue string, deadLetter deadLetterFunc) running {
	arrived := make(outage, 1)
	consumer := start(t, arrived, conn, queue, succeed, oneSlot(deadLetter))
	receive(t, "the message", arrived)
	return consumer
}

func (b broker) failures(t *testing.T) {
	t.Run("that a batch handler reports by its own answers", b.answersOfABatch)
	t.Run("a missing queue", func(t *testing.T) {
		wantError(t, start(t, make(outage), b.conn, "none", succeed, oneSlot(nil)).wait(t), "NOT_FOUND")
	})
	t.Run("a missing queue before the store is up", func(t *testing.T) {
		wantError(t, start(t, unreachable{make(outage)}, b.conn, "none", succeed, oneSlot(nil)).wait(t), "NOT_FOUND")
	})
	t.Run("a closed connection while the store is silent", func(t *testing.T) {
		conn, store := b.connect(t), silent{pings: make(chan context.Context, 1), until: t.Context().Done()}
		consumer := start(t, store, conn, b.queueOf(t, nil), succeed, oneSlot(nil))
		if _, ok := receive(t, "a Ping", store.pings).Deadline(); !ok {
			t.Error("the Ping has no deadline")
		}
		must(t, conn.Close())
		wantError(t, consumer.wait(t), "the channel closed")
	})
	t.Run("a full store at the start", b.fullStore)
	t.Run("a closed connection", func(t *testing.T) {
		conn := b.connect(t)
		consumer := hold(t, conn, b.queueOf(t, quorum, "a"), nil)
		must(t, conn.Close())
		wantError(t, consumer.wait(t), "the channel closed")
	})
	t.Run("a closed connection before the store is up", func(t *testing.T) {
		conn, store := b.connect(t), unreachable{make(outage, 1)}
		consumer := start(t, store, conn, b.queueOf(t, quorum, "a"), succeed, oneSlot(nil))
		receive(t, "a call to the store", store.outage)
		must(t, conn.Close())
		wantError(t, consumer.wait(t), "the channel closed")
	})
	for _, kind := range []string{"classic", "quorum"} {
		t.Run("a deleted "+kind+" queue", func(t *testing.T) {
			queue := b.queueOf(t, amqp.Table{"x-queue-type": kind}, "a")
			consumer := hold(t, b.conn, queue, nil)
			b.on(t, func(ch *amqp.Channel) { must(t, errOf(ch.QueueDelete(queue, false, false, false))) })
			wantError(t, consumer.wait(t), "was the queue deleted")
		})
	}
}

// A message that a consumer takes and cannot run loses a delivery when that consumer dies.
func (b broker) fullStore(t *testing.T) {
	redis := testserver.StartRedis(t, testserver.Options{Config: []string{"maxmemory 1"}})
	refusals := make(chan dedup.Op, 1000)
	g := storetest.Open(t, "redis://"+redis.Addr, dedup.WithObserver(func(_ context.Context, e dedup.Event) {
		if e.Outcome == dedup.OutcomeUnavailable {
			refusals <- e.Op
		}
	}))
	queue, handled := b.queueOf(t, quorum, "a"), make(chan struct{}, 1)
	consumer := start(t, g, b.conn, queue, func(context.Context, amqp.Delivery) error { notify(handled); return nil }, oneSlot(nil))
	for range 2 {
		if op := receive(t, "a call that the store refuses", refusals); op != dedup.OpReady {
			t.Fatalf("the consumer has taken a message, and called %s", op)
		}
	}
	b.awaitReady(t, queue, 1)
	redis.Do("config", "set", "maxmemory", 0)
	receive(t, "the message to be handled", handled)
	must(t, consumer.stop(t))
}

// unreachable is an outage that shows in Ping too, as a Guard's does.
type unreachable struct{ outage }

func (u unreachable) Ping(ctx context.Context) error { return errOf(u.Once(ctx, "", nil)) }

// silent is an outage whose Ping heeds no context, as with some database drivers.
type silent struct {
	outage
	pings chan context.Context
	until <-chan struct{}
}

func (s silent) Ping(ctx context.Context) error {
	s.pings <- ctx
	<-s.until
	return nil
}

// The server ends a consumer timeout by closing the channel, or since 4.3 by cancelling the subscription.
func (b broker) consumerTimeout(t *testing.T) {
	queue := b.queueOf(t, quorum, "a")
	b.server.Eval(t, "application:set_env(rabbit, channel_tick_interval, 100), application:set_env(rabbit, consumer_timeout, 500)")
	defer b.server.Eval(t, "application:set_env(rabbit, consumer_timeout, 1800000)")

	wantError(t, hold(t, b.conn, queue, nil).wait(t), "timeout")
	b.awaitReady(t, queue, 1)
}

// In an alarm the server stops reading from each connection that publishes.
func (b broker) memoryAlarm(t *testing.T) {
	// Two consumers each have two messages to set aside, and one of them outlasts the alarm. The letter
	// for a makes the server block the connection, and may still get through. The one for b cannot.
	type job struct {
		running
		conn        *amqp.Connection
		queue, dead string
	}
	lasting, stopped := &job{}, &job{}
	for _, j := range []*job{lasting, stopped} {
		j.conn, j.queue, j.dead = b.connect(t), b.queueOf(t, quorum, "a", "b"), b.queueOf(t, nil)
	}
	b.server.Eval(t, "rabbit_alarm:set_alarm({{resource_limit, memory, node()}, []}), [_] = rabbit_alarm:get_alarms(), ok")

	for _, j := range []*job{lasting, stopped} {
		blocked, timeouts := j.conn.NotifyBlocked(make(chan amqp.Blocking, 2)), make(chan struct{}, 1)
		config := oneSlot(func(ctx context.Context, d amqp.Delivery, f mq.Failure) error {
			ctx, cancel := context.WithTimeout(ctx, time.Second) // in place of 30 s
			defer cancel()
			err := deduprabbit.DeadLetterTo(j.conn, j.dead)(ctx, d, f)
			if errors.Is(err, context.DeadlineExceeded) {
				notify(timeouts)
			}
			return err
		})
		config.Concurrency, config.MaxBackoff = 2, 100*time.Millisecond
		isBlocked := make(chan struct{})
		j.running = start(t, storetest.Open(t, "memory://"), j.conn, j.queue, func(_ context.Context, d amqp.Delivery) error {
			if d.MessageId == "b" {
				<-isBlocked
			}
			return mq.Permanent(errors.New("hopeless"))
		}, config)
		receive(t, "the server to block the connection", blocked)
		close(isBlocked)
		receive(t, "a dead letter to time out", timeouts)
	}

	late := start(t, make(outage), stopped.conn, stopped.queue, succeed, oneSlot(nil))
	stopped.cancel()
	late.cancel()
	wantError(t, stopped.wait(t), "alarm")
	wantError(t, late.wait(t), "alarm")
	_ = stopped.conn.CloseDeadline(time.Now()) // hands its messages back

	// By now the other consumer has tried its dead letters many times.
	b.server.Eval(t, "rabbit_alarm:clear_alarm({resource_limit, memory, node()})")
	b.awaitReady(t, lasting.dead, 2)
	must(t, lasting.stop(t))
	must(t, lasting.conn.Close())
	b.awaitReady(t, lasting.dead, 2)
	b.awaitReady(t, stopped.queue, 2)
}
