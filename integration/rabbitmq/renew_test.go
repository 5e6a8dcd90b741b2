package deduprabbit_test

import (
	"context"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func TestAWornMessageIsRenewedWholeOrNotAtAll(t *testing.T) {
	server := testserver.StartRabbitMQ(t)
	b := broker{server: server}
	b.conn = b.connect(t)
	for name, test := range map[string]struct {
		message   amqp.Publishing
		isRenewed bool
	}{
		"with an expiration": {message: amqp.Publishing{MessageId: "a", Expiration: "3600000"}, isRenewed: true},
		"with a UserId":      {message: amqp.Publishing{MessageId: "a", UserId: "guest"}},
	} {
		t.Run(name, func(t *testing.T) {
			queue := b.defaultQueue(t)
			b.on(t, func(ch *amqp.Channel) { must(t, ch.Publish(queue, "", false, false, test.message)) })
			b.crash(t, queue, nearLimit+1)

			got := make(chan amqp.Delivery, 1)
			consumer := start(t, storetest.Open(t, "memory://"), b.connect(t), queue, func(_ context.Context, d amqp.Delivery) error {
				got <- d
				return nil
			}, oneSlot(nil))
			if d := receive(t, "the message", got); d.Redelivered == test.isRenewed || d.Expiration != test.message.Expiration || d.UserId != test.message.UserId {
				t.Errorf("the handler got %+v", d)
			}
			must(t, consumer.stop(t))
		})
	}
}
