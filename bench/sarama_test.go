package bench

import (
	"context"
	"crypto/rand"
	"testing"

	"github.com/IBM/sarama"

	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupsarama"
)

func rowOfMessage(m *sarama.ConsumerMessage) []any { return []any{string(m.Headers[0].Value), m.Value} }

// handWritten is a consumer with no dedup. It takes as a batch whatever has arrived.
type handWritten func(context.Context, []*sarama.ConsumerMessage) error

func (handWritten) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (handWritten) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (write handWritten) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for first := range claim.Messages() {
		batch := []*sarama.ConsumerMessage{first}
		for len(batch) < batchSize && len(claim.Messages()) > 0 {
			batch = append(batch, <-claim.Messages())
		}
		if err := write(session.Context(), batch); err != nil {
			return err
		}
		session.MarkMessage(batch[len(batch)-1], "")
	}
	return nil
}

func (t topic) saramaByHand(to func(context.Context) copier) consumer {
	return consumer{"no dedup", t.messages, t.messages, func(ctx context.Context, m *meter) error {
		config := sarama.NewConfig()
		config.Consumer.Offsets.Initial = sarama.OffsetOldest
		config.ChannelBufferSize = batchSize // or no batch could be full
		group, err := sarama.NewConsumerGroup(t.brokers, rand.Text(), config)
		if err != nil {
			return err
		}
		defer group.Close()
		return group.Consume(ctx, []string{"orders"}, handWritten(copying(m, to, rowOfMessage)))
	}}
}

func (t topic) saramaBatches(name string, deduper mq.Deduper, to func(context.Context) copier) consumer {
	return consumer{name, t.messages, distinctOf(t.messages), func(ctx context.Context, m *meter) error {
		group := dedupsarama.Group{Brokers: t.brokers, Topics: []string{"orders"}, ID: rand.Text()}
		return dedupsarama.ConsumeBatch(ctx, deduper, copying(m, to, rowOfMessage), dedupsarama.Config{Name: "c"}, group)
	}}
}

func BenchmarkStreamBatchesOnSarama(b *testing.B) {
	s, t := startStores(b), fillKafka(b, backlog, 1)
	race(b, s.reset, t.saramaByHand(s.outside), t.saramaBatches("inbox", s.box, s.inside), t.saramaBatches("Guard", s.guard, s.outside),
		fillKafka(b, backlog, 4).saramaBatches("Guard, beside three idle partitions", s.guard, s.outside),
		t.batches("Guard, through dedupkafka", s.guard, s.outside))
}
