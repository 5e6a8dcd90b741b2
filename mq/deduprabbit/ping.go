package deduprabbit

import (
	"context"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/dedup/dedup/internal/pause"
	"github.com/dedup/dedup/mq"
)

const (
	// An inbox has no timeout of its own, and a Ping that hangs on a dead connection would never see the database return.
	pingTimeout = 10 * time.Second
	pingPause   = time.Second

	// A full store answers Ping and fails Ready. But Ready also fails where messages can run, as when one primary
	// of a cluster is down, or a wrapper has a second store. So it only delays the start, and by no more than this.
	readyPatience = 30 * time.Second
)

// A storeCheck returns nil if the consumer may start.
type storeCheck func(context.Context) error

// checkOf returns nil for a Deduper that has no Ping.
func checkOf(deduper mq.Deduper) storeCheck {
	pinger, ok := deduper.(interface{ Ping(context.Context) error })
	if !ok {
		return nil
	}
	guard, hasReady := deduper.(interface{ Ready(context.Context) error })
	start := time.Now()
	return func(ctx context.Context) error {
		err := pinger.Ping(ctx)
		if err == nil && hasReady && time.Since(start) < readyPatience {
			return guard.Ready(ctx)
		}
		return err
	}
}

// awaitStore waits until the store passes its check or ctx ends, and fails if the channel closes first.
// Without that wait, each restart during an outage would cost the first messages of the queue a delivery.
func (s *subscription) awaitStore(ctx context.Context, closed <-chan *amqp.Error) error {
	check := checkOf(s.deduper)
	if check == nil {
		return nil
	}
	// The checks have a goroutine of their own, so that one that hangs cannot hide a closed channel.
	result := make(chan error, 1)
	go func() { result <- s.pingUntilUp(ctx, check) }()
	select {
	case err := <-result:
		return err
	case reason := <-closed:
		return channelClosedError{reason}
	case <-ctx.Done():
		return nil
	}
}

// pingUntilUp fails only if the queue is missing, which an outage must not hide.
func (s *subscription) pingUntilUp(ctx context.Context, check storeCheck) error {
	for first := true; ctx.Err() == nil; first = false {
		call, cancel := context.WithTimeout(ctx, pingTimeout)
		err := check(call)
		cancel()
		if err == nil || ctx.Err() != nil {
			break
		}
		if first {
			s.log.WarnContext(ctx, "dedup: taking no messages until the store is ready", "error", err)
			if err := s.checkQueue(); err != nil {
				return err
			}
		}
		pause.Sleep(ctx, pingPause)
	}
	return nil
}

// checkQueue fails only if the server says that there is no such queue. Any refusal closes
// the channel, so checkQueue opens its own: a user who may consume need not be allowed to ask.
func (s *subscription) checkQueue() error {
	channel, err := s.conn.Channel()
	if err == nil {
		defer channel.Close()
		const ignored = false // a passive declaration does not compare the queue's properties
		_, err = channel.QueueDeclarePassive(s.queue, ignored, ignored, ignored, noWait, nil)
	}
	if refusal, ok := errors.AsType[*amqp.Error](err); ok && refusal.Code == amqp.NotFound {
		return fmt.Errorf("deduprabbit: %w", err)
	}
	return nil
}
