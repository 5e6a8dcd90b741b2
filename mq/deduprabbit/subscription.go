package deduprabbit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/dedup/dedup/mq"
)

const (
	consumerTag = "dedup" // need only be unique on its channel

	// At a stop, messages that are already on their way have drainTimeout to arrive.
	// When the last handler has returned, the server has closeTimeout to close the channel.
	drainTimeout = 2 * time.Second
	closeTimeout = 10 * time.Second
)

var errSilent = errors.New("deduprabbit: stopped without an answer from the server, as when a memory or disk alarm blocks a connection that has published; " +
	"closing the connection would hang too, and its unacknowledged messages will come again")

// A subscription is one call of Consume.
type subscription struct {
	conn     *amqp.Connection
	queue    string
	deduper  mq.Deduper
	consumer *mq.Consumer[amqp.Delivery]
	fail     func(error) // stops it, and has Consume return the error
	log      *slog.Logger

	// working is locked for reading for each message that the user's code may yet work on. To lock
	// it for writing waits for them all, and keeps a late message from starting after Consume has returned.
	working sync.RWMutex

	// endangered is set when a message goes back to the queue near its delivery limit.
	endangered atomic.Bool

	noRenewalUntil time.Time // only serve uses it
}

// run waits for the user's code without limit, and for the server only so long. Any call of the
// client can hang for as long as the server blocks the connection, so serve makes them all, and
// can be left behind. It then ends when the server answers or the connection closes.
func (s *subscription) run(ctx context.Context, stop context.CancelFunc) error {
	var err error
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		defer stop()
		err = s.serve(ctx, stop)
	}()

	<-ctx.Done()
	result := errSilent
	if s.windDown(ended) {
		result = err
	}
	if s.endangered.Load() {
		return errors.Join(result, errEndangered)
	}
	return result
}

// windDown waits for the user's code after a stop, and then reports whether serve has ended in time.
func (s *subscription) windDown(ended <-chan struct{}) bool {
	closesWithin(drainTimeout, ended)
	s.working.Lock()
	return closesWithin(closeTimeout, ended)
}

// serve consumes on a new channel until ctx ends, or the server ends the subscription.
func (s *subscription) serve(ctx context.Context, stop context.CancelFunc) error {
	channel, err := s.conn.Channel()
	if err != nil {
		return fmt.Errorf("deduprabbit: %w", err)
	}
	defer channel.Close()
	closed := channel.NotifyClose(make(chan *amqp.Error, 1))
	// The prefetch limit is all that bounds the messages which this process holds.
	if err := channel.Qos(s.consumer.Config().Prefetch, 0, false); err != nil {
		return fmt.Errorf("deduprabbit: %w", err)
	}
	if err := s.awaitStore(ctx, closed); err != nil || ctx.Err() != nil {
		return err
	}
	deliveries, err := channel.Consume(s.queue, consumerTag, false, false, false, false, nil)
	if err != nil {
		return fmt.Errorf("deduprabbit: %w", err)
	}

	// pending counts all that uses the channel. The client hangs if a Close overtakes a Cancel.
	var pending sync.WaitGroup
	pending.Go(func() {
		<-ctx.Done()
		// This ends deliveries. If it fails, so has the channel.
		_ = channel.Cancel(consumerTag, false)
	})
	stream := s.consumer.Open(ctx, mq.Broker[amqp.Delivery]{Fail: s.fail, Settle: func(settlements []mq.Settlement[amqp.Delivery]) error {
		// An ack can hang, and must not keep later messages from giving up their locks.
		pending.Go(func() { s.settle(ctx, channel, settlements) })
		return nil
	}})
	for message := range deliveries {
		message, isRenewed := asOriginal(message)
		if s.needsRenewal(message) && s.renew(ctx, message) {
			continue
		}
		if s.working.TryRLock() {
			message.Acknowledger = &settlement{channel: channel, tag: message.DeliveryTag, isRenewed: isRenewed}
			count, limit := deliveriesOf(message)
			stream.Add(mq.Delivery[amqp.Delivery]{Message: message, Source: s.queue, ID: message.MessageId, Count: count, Limit: limit})
		} else if s.atRisk(channel, message) {
			s.endangered.Store(true) // it came too late for a rescue
		}
	}
	switch {
	case ctx.Err() != nil:
	case channel.IsClosed():
		err = brokenError{<-closed}
	default:
		err = fmt.Errorf("deduprabbit: the server cancelled the subscription to %q; was the queue deleted, or a message held beyond the consumer timeout?", s.queue)
	}
	stop()
	stream.Close()
	pending.Wait()

	// Closing the channel would hand back the rest too, but RabbitMQ 4.3 counts that against
	// the delivery limit, and a nack not. The tag 0 stands for all that is unacknowledged.
	_ = channel.Nack(0, true, true)
	return err
}

// settle gives up the read lock of s.working that each message has, and acknowledges those that are finished.
// It hands back the others, unless a stop has come, where serve does that for all.
func (s *subscription) settle(ctx context.Context, channel *amqp.Channel, settlements []mq.Settlement[amqp.Delivery]) {
	finished := make([]bool, len(settlements))
	var rescues sync.WaitGroup
	for i, settled := range settlements {
		if finished[i] = settled.Action != mq.Redeliver; finished[i] || !s.atRisk(channel, settled.Message) {
			s.working.RUnlock()
			continue
		}
		rescues.Go(func() {
			defer s.working.RUnlock()
			finished[i] = s.rescue(ctx, settled.Message)
		})
	}
	rescues.Wait()
	var err error
	for i, settled := range settlements {
		if finished[i] {
			err = cmp.Or(err, settled.Message.Ack(false))
		} else if ctx.Err() == nil {
			err = cmp.Or(err, settled.Message.Reject(true))
		}
	}
	if err != nil {
		s.log.WarnContext(ctx, "dedup: a message was not settled, and will come again", "error", err)
	}
}

// closesWithin waits for done to be closed, and reports false if that takes too long.
func closesWithin(timeout time.Duration, done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	case <-time.After(timeout):
		return false
	}
}

type brokenError struct{ reason *amqp.Error }

func (e brokenError) Error() string { return "deduprabbit: the channel closed: " + e.Unwrap().Error() }

func (e brokenError) Unwrap() error {
	if e.reason == nil {
		return amqp.ErrClosed
	}
	return e.reason
}
