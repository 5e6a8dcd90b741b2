package deduprabbit

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// This file keeps a quorum queue from dropping a message when there is no DeadLetter. One more crash would
// use up its deliveries, so a copy goes to the end of the same queue, where the count starts again.

const (
	// renewedHeader has the exchange and the routing key of a copy's original. The copy itself goes by the queue's name.
	renewedHeader = "Dedup-Renewed"

	renewTimeout = 5 * time.Second

	// renewPause follows a renewal that has timed out, as in a memory alarm. Each would hold up the messages behind it.
	renewPause = time.Minute
)

var errRenewed = errors.New("deduprabbit: the message was queued afresh under the queue's name, which a dead-letter exchange may route nowhere; use DeadLetterTo until it is gone")

// needsRenewal leaves out a message with a UserId, which the server lets only that user publish.
func (s *subscription) needsRenewal(message amqp.Delivery) bool {
	count, limit := deliveriesOf(message)
	isWorn := limit > 0 && count >= limit-1
	return isWorn && s.consumer.Config().DeadLetter == nil && message.UserId == "" && time.Now().After(s.noRenewalUntil)
}

// renew replaces a message by a copy, and reports whether that has succeeded. If not, the message is handled as usual.
func (s *subscription) renew(ctx context.Context, message amqp.Delivery) bool {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), renewTimeout)
	defer cancel()
	fresh := publishingOf(message)
	fresh.Expiration = message.Expiration
	fresh.Headers[renewedHeader] = []any{message.Exchange, message.RoutingKey}

	result := make(chan error, 1)
	if frameMax := s.conn.Config.FrameSize; frameMax > 0 && frameSizeOf(fresh) > frameMax {
		result <- fmt.Errorf("its headers would not fit into a frame of %d bytes", frameMax)
	} else {
		go destination{s.conn, s.queue}.send(ctx, fresh, result)
	}
	var err error
	select {
	case err = <-result:
	case <-ctx.Done():
		err = ctx.Err()
		s.noRenewalUntil = time.Now().Add(renewPause)
	}

	log := s.log.With("id", fmt.Sprintf("%.200s", message.MessageId))
	if err != nil {
		log.ErrorContext(ctx, "dedup: a message near its queue's delivery limit could not be queued afresh, and a crash may lose it", "error", err)
		return false
	}
	log.ErrorContext(ctx, "dedup: a message near its queue's delivery limit was queued afresh for want of a DeadLetter; it may be what kills its consumers")
	_ = message.Ack(false) // if that fails, the original comes again, and is a duplicate of its copy
	return true
}

// asOriginal gives a copy from renew its original's exchange and routing key back.
func asOriginal(message amqp.Delivery) (_ amqp.Delivery, isCopy bool) {
	route, _ := message.Headers[renewedHeader].([]any)
	if len(route) != 2 || message.Exchange != "" {
		return message, false
	}
	message.Exchange, _ = route[0].(string)
	message.RoutingKey, _ = route[1].(string)
	message.Headers = maps.Clone(message.Headers)
	delete(message.Headers, renewedHeader)
	return message, true
}
