package deduprabbit_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/deduprabbit"
)

func (b broker) letterAfterAFailure(t *testing.T) {
	const dead = "declared late"
	failed := make(chan struct{}, 1)
	config := oneSlot(func(ctx context.Context, d amqp.Delivery, f mq.Failure) error {
		err := deduprabbit.DeadLetterTo(b.conn, dead)(ctx, d, f)
		if err != nil {
			notify(failed)
		}
		return err
	})
	consumer := start(t, storetest.Open(t, "memory://"), b.conn, b.queueOf(t, nil, "a"), refuse, config)
	receive(t, "a dead letter to fail", failed)
	b.on(t, func(ch *amqp.Channel) { must(t, errOf(ch.QueueDeclare(dead, true, false, false, false, nil))) })
	b.awaitReady(t, dead, 1)
	must(t, consumer.stop(t))
}

func (b broker) abandonedLetter(t *testing.T) {
	result := make(chan error, 1)
	send := deduprabbit.DeadLetterTo(b.conn, b.queueOf(t, nil))
	config := oneSlot(func(ctx context.Context, d amqp.Delivery, f mq.Failure) error {
		ended, cancel := context.WithCancel(ctx)
		cancel()
		// The second call waits for what became of the first one's letter.
		result <- errors.Join(send(ended, d, f), send(ctx, d, f))
		return nil
	})
	consumer := start(t, storetest.Open(t, "memory://"), b.conn, b.queueOf(t, nil, "a"), refuse, config)
	wantError(t, receive(t, "the dead letter's result", result), "was not sent")
	must(t, consumer.stop(t))
}

// The server closes the connection of a publisher whose frame is too large, so one miscount would end the test.
func (b broker) fullFrames(t *testing.T) {
	conn := b.connect(t)
	everyType := amqp.Table{"t": amqp.Table{"a": []any{nil, true, int8(1), int16(1), int32(1), int64(1), float32(1), 1.0, amqp.Decimal{}, []byte("x"), time.Unix(1, 0)}}}
	// The frame has 8 bytes of its own, 14 for the content, 1 for the mode, 2 for the id, and 4 for the table.
	const rest, everyTypeSize, fillerEntry = 29, 73, 12
	for _, room := range []int{0, 1, 30, 60, 1000} {
		queue, dead := b.queueOf(t, nil), b.queueOf(t, nil)
		headers := maps.Clone(everyType)
		headers["filler"] = strings.Repeat("x", conn.Config.FrameSize-rest-everyTypeSize-fillerEntry-room)
		b.on(t, func(ch *amqp.Channel) {
			must(t, ch.Publish("", queue, false, false, amqp.Publishing{MessageId: "a", DeliveryMode: amqp.Persistent, Headers: headers, Body: []byte("body")}))
		})
		consumer := start(t, storetest.Open(t, "memory://"), b.conn, queue, refuse, oneSlot(deduprabbit.DeadLetterTo(conn, dead)))
		b.awaitReady(t, dead, 1)
		must(t, consumer.stop(t))
		b.on(t, func(ch *amqp.Channel) {
			letter, _, err := ch.Get(dead, true)
			must(t, err)
			hasCause := letter.Headers[mq.ErrorHeader] != nil
			if string(letter.Body) != "body" || letter.Headers["filler"] != headers["filler"] || letter.Headers["t"] == nil || hasCause != (room == 1000) {
				t.Errorf("with room for %d bytes, the letter has the headers %q", room, slices.Collect(maps.Keys(letter.Headers)))
			}
		})
	}
}

func (b broker) closedLetterConnection(t *testing.T) {
	closed, queue := b.connect(t), b.queueOf(t, nil, "a")
	must(t, closed.Close())
	err := start(t, storetest.Open(t, "memory://"), b.conn, queue, refuse, oneSlot(deduprabbit.DeadLetterTo(closed, "dead"))).wait(t)
	if !errors.Is(err, amqp.ErrClosed) {
		t.Errorf("Consume = %v", err)
	}
	b.awaitReady(t, queue, 1)
}

func (b broker) acksOfAFailedBatch(t *testing.T) {
	ids := brokertest.IDs(100)
	queue := b.queueOf(t, nil, ids...)
	var mails, dead brokertest.Tally
	brokertest.Background(t, func(ctx context.Context) error {
		return deduprabbit.ConsumeBatch(ctx, storetest.Open(t, "memory://"), b.conn, queue, func(ctx context.Context, batch []amqp.Delivery) error {
			for _, d := range batch {
				if d.MessageId == ids[99] {
					return errors.New("no such address")
				}
				_, _ = mails.Add(ctx, d.MessageId), d.Ack(false)
			}
			return nil
		}, brokertest.ConfigOf("c", func(ctx context.Context, _ amqp.Delivery, f mq.Failure) error { return dead.Add(ctx, f.ID) }))
	})
	dead.Await(t, ids[99])
	mails.Await(t, ids[:99]...)
}
