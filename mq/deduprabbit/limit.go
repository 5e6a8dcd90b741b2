package deduprabbit

import (
	"context"
	"errors"
	"fmt"
	"math"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/internal/callback"
)

const (
	// A quorum queue counts in this header how often a message has come back to it.
	returnsHeader = "x-delivery-count"

	// Since RabbitMQ 4.0, a quorum queue by default drops a message that comes back more often than this.
	defaultDeliveryLimit = 20

	// spareReturns are left to a message when we first try to rescue it, in case that fails.
	spareReturns = 2
)

// ErrNearDeliveryLimit is the cause of a dead letter that [Consume] makes of a message
// which its queue might drop if it went back. Where that dead letter could not be made,
// Consume's own error wraps it. To start again regardless can then lose the message.
var ErrNearDeliveryLimit = errors.New("deduprabbit: a message had to go back to its queue, and is near a quorum queue's default delivery limit of 20")

var (
	errEndangered   = fmt.Errorf("%w; to keep it, set a Config.DeadLetter that works", ErrNearDeliveryLimit)
	errNoDeadLetter = errors.New("there is no DeadLetter")
	errJustFailed   = errors.New("DeadLetter has just failed")
)

// deliveriesOf returns the Count and the Limit of an [mq.Delivery]. Only a quorum queue counts
// beyond the first. One that has gone past the default limit has another, which is taken for none.
func deliveriesOf(message amqp.Delivery) (count, limit int) {
	returns, isCounted := message.Headers[returnsHeader].(int64)
	switch {
	case !message.Redelivered: // the header is the producer's then
		return 1, 0
	case !isCounted || returns < 0:
		return 0, 0
	case returns > defaultDeliveryLimit:
		return int(min(returns, math.MaxInt32-1)) + 1, 0
	default:
		return int(returns) + 1, defaultDeliveryLimit + 1
	}
}

// returnsCount reports whether to hand a message back on this channel brings it nearer to a default limit.
func (s *subscription) returnsCount(channel *amqp.Channel) bool {
	version, _ := s.conn.Properties["version"].(string)
	var major, minor int
	_, err := fmt.Sscanf(version, "%d.%d", &major, &minor)
	switch {
	case err != nil:
		return true // a needless dead letter is better than a lost message
	case major < 4:
		return false // there is no default limit
	case major == 4 && minor < 3:
		return true
	default:
		return channel.IsClosed() // since 4.3, the nack of a clean stop does not count
	}
}

// atRisk reports whether a queue with the default delivery limit would soon drop the message if it went back.
func (s *subscription) atRisk(channel *amqp.Channel, message amqp.Delivery) bool {
	// On a first delivery the header is the producer's. A count over the default shows that the queue has another limit.
	returns, _ := message.Headers[returnsHeader].(int64)
	return message.Redelivered && returns >= defaultDeliveryLimit-spareReturns && returns <= defaultDeliveryLimit && s.returnsCount(channel)
}

// rescue passes a message to Config.DeadLetter instead of handing it back, and reports whether that succeeded.
func (s *subscription) rescue(ctx context.Context, message amqp.Delivery) bool {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callback.DeadLetterGrace)
	defer cancel()
	config, id := s.consumer.Config(), message.MessageId
	err := callback.Recovered(func() error {
		if config.ID != nil {
			id = config.ID(message)
		}
		switch {
		case config.DeadLetter == nil:
			return errNoDeadLetter
		case message.Acknowledger.(*settlement).failedAtStop:
			return errJustFailed
		}
		return config.DeadLetter(ctx, message, mq.Failure{ID: id, Err: ErrNearDeliveryLimit})
	})
	log := s.log.With("id", fmt.Sprintf("%.200s", id))
	if err != nil {
		s.endangered.Store(true)
		log.ErrorContext(ctx, "dedup: a message near its queue's delivery limit goes back once more", "error", err)
		return false
	}
	log.ErrorContext(ctx, "dedup: a message near its queue's delivery limit was passed to DeadLetter")
	return true
}

type deadLetterFunc = func(context.Context, amqp.Delivery, mq.Failure) error

// notingFailures notes each call that fails after running has ended, so that a rescue does not hold up the stop with another.
func notingFailures(running context.Context, deadLetter deadLetterFunc) deadLetterFunc {
	if deadLetter == nil {
		return nil
	}
	return func(ctx context.Context, message amqp.Delivery, failure mq.Failure) error {
		err := deadLetter(ctx, message, failure)
		message.Acknowledger.(*settlement).failedAtStop = err != nil && running.Err() != nil
		return err
	}
}
