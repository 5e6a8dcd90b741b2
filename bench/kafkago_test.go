package bench

import (
	"context"
	"crypto/rand"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/dedup/dedup/integration/kafkago"
	"github.com/dedup/dedup/mq"
)

// kafkaGoLoop reads with a kafka.Reader, which commits in the background, and gives handle up to size messages at once.
func (t topic) kafkaGoLoop(ctx context.Context, size int, handle func([]kafka.Message) error) error {
	reader := kafka.NewReader(kafka.ReaderConfig{
		Brokers: t.brokers, GroupID: rand.Text(), Topic: "orders", CommitInterval: time.Second, MaxWait: time.Second, QueueCapacity: 10_000,
	})
	defer reader.Close()
	for left := t.messages; left > 0; left -= size {
		batch := make([]kafka.Message, min(size, left))
		for i := range batch {
			var err error
			batch[i], err = reader.FetchMessage(ctx)
			if err != nil {
				return err
			}
		}
		if err := handle(batch); err != nil {
			return err
		}
		if err := reader.CommitMessages(context.WithoutCancel(ctx), batch...); err != nil {
			return err
		}
	}
	return nil
}

func (t topic) onKafkaGo(name string, newConsumer func(*meter) (*mq.Consumer[kafka.Message], error)) consumer {
	return consumer{name, t.messages, distinctOf(t.messages), func(ctx context.Context, m *meter) error {
		c, err := newConsumer(m)
		if err != nil {
			return err
		}
		return kafkago.Consume(ctx, c, kafka.ConsumerGroupConfig{ID: rand.Text(), Brokers: t.brokers, Topics: []string{"orders"}})
	}}
}

func BenchmarkStreamOnKafkaGo(b *testing.B) {
	s := startStores(b)
	config := mq.Config[kafka.Message]{Name: "c", Prefetch: 10_000}

	b.Run("batches", func(b *testing.B) {
		t := fillKafka(b, backlog, 1)
		rowOf := func(m kafka.Message) []any { return []any{string(m.Headers[0].Value), m.Value} }
		plain := consumer{"no dedup", t.messages, t.messages, func(ctx context.Context, m *meter) error {
			write := copying(m, s.outside, rowOf)
			return t.kafkaGoLoop(ctx, batchSize, func(batch []kafka.Message) error { return write(ctx, batch) })
		}}
		race(b, s.reset, plain,
			t.onKafkaGo("inbox", func(m *meter) (*mq.Consumer[kafka.Message], error) {
				return mq.NewBatch(s.box, copying(m, s.inside, rowOf), config)
			}),
			t.onKafkaGo("Guard", func(m *meter) (*mq.Consumer[kafka.Message], error) {
				return mq.NewBatch(s.guard, copying(m, s.outside, rowOf), config)
			}))
	})

	b.Run("singles", func(b *testing.B) {
		t := fillKafka(b, 5000, 1)
		byHand := consumer{"FetchMessage, Once, CommitMessages", t.messages, distinctOf(t.messages), func(ctx context.Context, m *meter) error {
			ctx = context.WithoutCancel(ctx) // The loop ends by its count, which may be some duplicates after the meter's.
			return t.kafkaGoLoop(ctx, 1, func(one []kafka.Message) error {
				return errOf(s.guard.Once(ctx, string(one[0].Headers[0].Value), func(context.Context) error { return m.count() }))
			})
		}}
		race(b, s.reset, byHand, t.onKafkaGo("Guard", func(m *meter) (*mq.Consumer[kafka.Message], error) {
			return mq.New(s.guard, func(context.Context, kafka.Message) error { return m.count() }, config)
		}))
	})
}
