package deduprabbit

import (
	"context"
	"maps"
	"slices"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/dedup/dedup/mq/internal/intent"
)

// A settlement is the Acknowledger of one delivery. It answers the server once, since a
// second answer closes the channel, and never for other deliveries.
type settlement struct {
	channel *amqp.Channel
	tag     uint64
	once    sync.Once
	err     error

	// letters has a chan error for each destination that has yet to answer a dead letter of this delivery.
	letters sync.Map

	// failedAtStop is set when Config.DeadLetter has failed for this delivery after the stop.
	failedAtStop bool

	isRenewed bool // the server knows it by another routing key; see renew.go
}

// leave keeps all later answers from being sent, so that the message goes back with the rest at the stop.
func (s *settlement) leave() { s.once.Do(func() {}) }

func (s *settlement) Ack(uint64, bool) error {
	s.once.Do(func() { s.err = s.channel.Ack(s.tag, false) })
	return s.err
}

func (s *settlement) Reject(_ uint64, requeue bool) error {
	s.once.Do(func() { s.err = s.channel.Reject(s.tag, requeue) })
	return s.err
}

func (s *settlement) Nack(tag uint64, _, requeue bool) error { return s.Reject(tag, requeue) }

// isolated gives each run of handle a copy of the message, whose acks it only notes.
func isolated(handle func(context.Context, amqp.Delivery) error) func(context.Context, amqp.Delivery) error {
	if handle == nil {
		return nil
	}
	return func(ctx context.Context, message amqp.Delivery) error {
		noted := make(notedAcks, 1)
		return noted[0].Result(handle(ctx, copyOf(message, noted)))
	}
}

func isolatedBatch(handle func(context.Context, []amqp.Delivery) error) func(context.Context, []amqp.Delivery) error {
	if handle == nil {
		return nil
	}
	return func(ctx context.Context, batch []amqp.Delivery) error {
		noted := make(notedAcks, len(batch))
		for i, message := range batch {
			batch[i] = copyOf(message, noted[:i+1])
		}
		return intent.RunBatch(ctx, noted, func() error { return handle(ctx, batch) })
	}
}

func copyOf(message amqp.Delivery, noted notedAcks) amqp.Delivery {
	message.Acknowledger, message.Headers, message.Body = noted, maps.Clone(message.Headers), slices.Clone(message.Body)
	return message
}

// notedAcks has the intents of a batch, up to and including that of one message.
type notedAcks []intent.Intent

func (n notedAcks) Ack(_ uint64, multiple bool) error {
	return n.note(multiple, (*intent.Intent).Accept)
}

func (n notedAcks) Reject(tag uint64, requeue bool) error { return n.Nack(tag, false, requeue) }

func (n notedAcks) Nack(_ uint64, multiple, requeue bool) error {
	if requeue {
		return n.note(multiple, (*intent.Intent).Retry)
	}
	return n.note(multiple, (*intent.Intent).Refuse)
}

func (n notedAcks) note(multiple bool, answer func(*intent.Intent) error) error {
	if !multiple {
		n = n[len(n)-1:]
	}
	for i := range n {
		_ = answer(&n[i]) // which never fails
	}
	return nil
}
