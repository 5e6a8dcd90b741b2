// Package deduprabbit consumes a RabbitMQ queue by the rules of package mq.
//
// A message's id is its MessageId, and its source is the queue. Messages are handled in any order,
// unless Config.OrderBy is set. One that waits or is retried stays unacknowledged in this process, so
// it uses up none of a quorum queue's delivery limit. Only a handler that hangs beyond MaxRun sends it back, once.
//
// A crash does use up one delivery of each held message, and before RabbitMQ 4.3 so does
// a clean stop. So messages that have come back twice run apart from each other, and one that has come back
// 19 times becomes a dead letter, or with no DeadLetter is queued afresh. A client cannot read the limit,
// so those numbers fit RabbitMQ 4's default of 20. Give a quorum queue with a lower limit a dead-letter exchange.
package deduprabbit

import (
	"context"
	"fmt"
	"math"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/internal/shutdown"
)

// Config configures [Consume] and [ConsumeBatch].
type Config = mq.Config[amqp.Delivery]

// Consume runs handle once for each message in queue, on a channel of its own. handle
// need not acknowledge: its Ack, Nack or Reject is not sent, and counts as its result.
// Streams, which never deliver a message again, are not supported. If deduper has a
// Ping method, as a Guard and an inbox do, Consume takes no message until that has succeeded.
// In its first 30 s it also waits for [dedup.Guard.Ready], which fails on a full store.
//
// When ctx ends, Consume lets running handlers finish, gives dead letters 5 s, hands back
// the other messages, and returns nil. If the server then stays silent, as one in a memory
// alarm can, it returns an error within 12 s. Do not wait for conn.Close then, which has no limit.
//
// Since RabbitMQ 4.0, a quorum queue by default drops a message on its 21st return. So one
// that has come back 18 times, and would now go back in a way that counts, goes to
// Config.DeadLetter instead. If there is none or it fails, Consume returns an [ErrNearDeliveryLimit].
//
// It fails if the connection or channel closes, the queue is deleted, or a message is held
// beyond the server's consumer_timeout. Connect and call it again. It refuses a
// connection that recovers by itself.
func Consume(
	ctx context.Context, deduper mq.Deduper, conn *amqp.Connection, queue string,
	handle func(context.Context, amqp.Delivery) error, config Config,
) error {
	return consume(ctx, deduper, conn, queue, config, func(config Config) (*mq.Consumer[amqp.Delivery], error) {
		return mq.New(deduper, isolated(handle), config)
	})
}

// ConsumeBatch is [Consume] for a handler of many messages, as [mq.NewBatch] describes. Its Nack or
// Reject of a message counts as an [mq.Partial] that names it, and with multiple set, those before it too.
func ConsumeBatch(
	ctx context.Context, deduper mq.Deduper, conn *amqp.Connection, queue string,
	handle func(context.Context, []amqp.Delivery) error, config Config,
) error {
	return consume(ctx, deduper, conn, queue, config, func(config Config) (*mq.Consumer[amqp.Delivery], error) {
		return mq.NewBatch(deduper, isolatedBatch(handle), config)
	})
}

func consume(
	ctx context.Context, deduper mq.Deduper, conn *amqp.Connection, queue string,
	config Config, newConsumer func(Config) (*mq.Consumer[amqp.Delivery], error),
) error {
	ctx, stopper := shutdown.WithStopper(ctx)
	defer stopper.Stop()
	config.DeadLetter = notingFailures(ctx, config.DeadLetter)
	consumer, err := newConsumer(config)
	if err != nil {
		return err
	}
	if prefetch := consumer.Config().Prefetch; prefetch > math.MaxUint16 {
		return fmt.Errorf("%w: Prefetch or Concurrency is %d, and RabbitMQ's limit is %d", dedup.ErrInvalid, prefetch, math.MaxUint16)
	}
	if queue == "" {
		return fmt.Errorf("%w: the name of the queue is empty", dedup.ErrInvalid)
	}
	if conn.IsRecoveryEnabled() {
		// A recovered channel counts its deliveries from 1 again, so a late ack would hit another message.
		return fmt.Errorf("%w: deduprabbit needs a connection without Config.Recovery, which can acknowledge the wrong message",
			dedup.ErrInvalid)
	}
	s := &subscription{
		conn:     conn,
		queue:    queue,
		deduper:  deduper,
		consumer: consumer,
		stopper:  stopper,
		log:      consumer.Config().Logger.With("source", queue),
	}
	err = s.run(ctx)
	return stopper.Join("deduprabbit", err)
}
