// Package deduprabbit consumes a RabbitMQ queue by the rules of package mq.
//
// A message's id is its MessageId, and its source is the queue. Messages are handled
// in any order. One that waits or is retried stays unacknowledged in this process, so
// it uses up none of a quorum queue's delivery limit.
package deduprabbit

import (
	"context"
	"errors"
	"fmt"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/mq"
)

// Config configures [Consume].
type Config = mq.Config[amqp.Delivery]

const consumerTag = "dedup" // need only be unique on its channel

// Consume runs handle once for each message in queue, on a channel of its own. handle
// need not acknowledge: its Ack, Nack or Reject is not sent, and counts as its result.
// When ctx ends, Consume lets running handlers finish and returns nil. Streams, which
// never deliver a message again, are not supported.
//
// It fails if the connection or channel closes, as when a message is held beyond the
// server's consumer_timeout. Nothing is lost then: connect and call it again. It
// refuses a connection that recovers by itself.
func Consume(ctx context.Context, deduper mq.Deduper, conn *amqp.Connection, queue string, handle func(context.Context, amqp.Delivery) error, config Config) error {
	consumer, err := mq.New(deduper, isolated(handle), config)
	if err != nil {
		return err
	}
	if queue == "" {
		return fmt.Errorf("%w: the name of the queue is empty", dedup.ErrInvalid)
	}
	if conn.IsRecoveryEnabled() {
		// A recovered channel counts its deliveries from 1 again, so a late ack would hit another message.
		return fmt.Errorf("%w: deduprabbit needs a connection without Config.Recovery, which can acknowledge the wrong message", dedup.ErrInvalid)
	}
	channel, err := conn.Channel()
	if err != nil {
		return fmt.Errorf("deduprabbit: %w", err)
	}
	defer channel.Close() // requeues what is unacknowledged
	closed := channel.NotifyClose(make(chan *amqp.Error, 1))
	if err := channel.Qos(consumer.Config().Concurrency, 0, false); err != nil {
		return fmt.Errorf("deduprabbit: %w", err)
	}
	deliveries, err := channel.Consume(queue, consumerTag, false, false, false, false, nil)
	if err != nil {
		return fmt.Errorf("deduprabbit: %w", err)
	}

	// With all slots held nobody reads deliveries, and a closed channel would go unnoticed.
	ctx, fail := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	defer watcher.Wait() // the client hangs if a Close overtakes a Cancel
	defer fail(nil)
	watcher.Go(func() {
		select {
		case reason := <-closed:
			fail(brokenError{reason})
		case <-ctx.Done():
			// Or each remaining ack would fetch a message, only to requeue it. If this fails, so has the channel.
			_ = channel.Cancel(consumerTag, false)
		}
	})

	err = consumer.Run(ctx, func(ctx context.Context) (d mq.Delivery[amqp.Delivery], settle func(mq.Verdict) error, err error) {
		select {
		case message, ok := <-deliveries:
			if !ok && !channel.IsClosed() && ctx.Err() == nil {
				return d, nil, fmt.Errorf("deduprabbit: the server cancelled the subscription to %q; was the queue deleted?", queue)
			} else if ok {
				s := &settlement{channel: channel, tag: message.DeliveryTag}
				message.Acknowledger = s
				return mq.Delivery[amqp.Delivery]{Message: message, Source: queue, ID: message.MessageId}, s.settle, nil
			}
		case <-ctx.Done():
		}
		<-ctx.Done()
		return d, nil, ctx.Err()
	})
	if broken, ok := errors.AsType[brokenError](context.Cause(ctx)); ok {
		return broken
	}
	return err
}

type brokenError struct{ reason *amqp.Error }

func (e brokenError) Error() string { return "deduprabbit: the channel closed: " + e.Unwrap().Error() }

func (e brokenError) Unwrap() error {
	if e.reason == nil {
		return amqp.ErrClosed
	}
	return e.reason
}
