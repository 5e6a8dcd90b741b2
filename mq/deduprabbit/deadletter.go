package deduprabbit

import (
	"context"
	"fmt"
	"maps"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/dedup/dedup/mq"
)

// DeadLetterTo returns a Config.DeadLetter that publishes to a queue, and fails unless that
// has taken the message. The copy is persistent, does not expire, and has the same
// MessageId and the headers Dedup-Error, Dedup-Exchange and Dedup-Routing-Key.
func DeadLetterTo(conn *amqp.Connection, queue string) func(context.Context, amqp.Delivery, mq.Failure) error {
	return func(ctx context.Context, message amqp.Delivery, failure mq.Failure) error {
		published := make(chan error, 1) // the client heeds no context while the server blocks it
		go func() { published <- publish(conn, queue, letterOf(message, failure)) }()
		select {
		case err := <-published:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func letterOf(m amqp.Delivery, failure mq.Failure) amqp.Publishing {
	headers := amqp.Table{}
	maps.Copy(headers, m.Headers)
	maps.Copy(headers, amqp.Table{mq.ErrorHeader: failure.Summary(), "Dedup-Exchange": m.Exchange, "Dedup-Routing-Key": m.RoutingKey})
	delete(headers, "CC") // it would route the copy to other queues too
	return amqp.Publishing{
		Headers: headers, Body: m.Body, DeliveryMode: amqp.Persistent, MessageId: m.MessageId,
		ContentType: m.ContentType, ContentEncoding: m.ContentEncoding, Priority: m.Priority,
		CorrelationId: m.CorrelationId, ReplyTo: m.ReplyTo, Timestamp: m.Timestamp, Type: m.Type, AppId: m.AppId,
	}
}

func publish(conn *amqp.Connection, queue string, letter amqp.Publishing) error {
	channel, err := conn.Channel()
	if err != nil {
		return err
	}
	defer channel.Close()
	if err := channel.Confirm(false); err != nil {
		return err
	}
	returned := channel.NotifyReturn(make(chan amqp.Return, 1))
	confirmation, err := channel.PublishWithDeferredConfirm("", queue, true, false, letter)
	switch {
	case err != nil:
		return err
	case !confirmation.Wait():
		return fmt.Errorf("deduprabbit: the queue %q did not take the dead letter", queue)
	case len(returned) > 0: // a return comes before its confirmation
		return fmt.Errorf("deduprabbit: there is no queue %q", queue)
	}
	return nil
}

// RejectToDLX is a Config.DeadLetter for a queue with a dead-letter exchange, which keeps the
// MessageId. If there is none, or it routes to no queue, this discards the message and a
// client cannot tell. [DeadLetterTo] can.
func RejectToDLX(_ context.Context, message amqp.Delivery, _ mq.Failure) error {
	return message.Reject(false)
}
