package bench

import (
	"context"
	"crypto/rand"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupkafka"
)

// A topic is on a kfake of its own in this process. Its records have 1,000 keys, and are all in its first partition.
type topic struct {
	brokers  []string
	messages int
	orderBy  func(*kgo.Record) string // for its consumers
}

// byKey returns the topic with consumers that keep only each key's order.
func (t topic) byKey() topic {
	t.orderBy = func(r *kgo.Record) string { return string(r.Key) }
	return t
}

func fillKafka(b *testing.B, messages int, partitions int32) topic {
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(partitions, "orders"))
	must(b, err)
	b.Cleanup(cluster.Close)
	t := topic{brokers: cluster.ListenAddrs(), messages: messages}
	producer, err := kgo.NewClient(kgo.SeedBrokers(t.brokers...), kgo.DefaultProduceTopic("orders"), kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	must(b, err)
	defer producer.Close()
	for from := 0; from < messages; from += 1000 {
		records := make([]*kgo.Record, 1000)
		for key := range records {
			records[key] = &kgo.Record{Key: strconv.AppendInt(nil, int64(key), 10), Value: payload, Headers: []kgo.RecordHeader{{Key: mq.IDHeader, Value: []byte(idAt(from + key))}}}
		}
		must(b, producer.ProduceSync(b.Context(), records...).FirstErr())
	}
	return t
}

// newGroup returns the options for reading the topic from its start.
func (t topic) newGroup() []kgo.Opt {
	return []kgo.Opt{kgo.SeedBrokers(t.brokers...), kgo.ConsumeTopics("orders"), kgo.ConsumerGroup(rand.Text())}
}

func rowOfRecord(r *kgo.Record) []any { return []any{string(r.Headers[0].Value), r.Value} }

func (t topic) batches(name string, deduper mq.Deduper, to func(context.Context) copier) consumer {
	return consumer{name, t.messages, distinctOf(t.messages), func(ctx context.Context, m *meter) error {
		return dedupkafka.ConsumeBatch(ctx, deduper, copying(m, to, rowOfRecord), dedupkafka.Config{Name: "c", OrderBy: t.orderBy}, t.newGroup()...)
	}}
}

func (t topic) singles(name string, deduper mq.Deduper) consumer {
	return consumer{name, t.messages, distinctOf(t.messages), func(ctx context.Context, m *meter) error {
		config := dedupkafka.Config{Name: "c", Concurrency: 500, OrderBy: t.orderBy}
		return dedupkafka.Consume(ctx, deduper, func(context.Context, *kgo.Record) error { return m.count() }, config, t.newGroup()...)
	}}
}

func BenchmarkStreamBatchesOnKafka(b *testing.B) {
	s, t := startStores(b), fillKafka(b, backlog, 1)
	plain := consumer{"no dedup", backlog, backlog, func(ctx context.Context, m *meter) error {
		client, err := kgo.NewClient(t.newGroup()...)
		if err != nil {
			return err
		}
		defer client.Close()
		for write := copying(m, s.outside, rowOfRecord); err == nil && ctx.Err() == nil; {
			err = write(ctx, client.PollRecords(ctx, batchSize).Records())
		}
		return err
	}}
	race(b, s.reset, plain, t.batches("inbox", s.box, s.inside), t.batches("Guard", s.guard, s.outside),
		t.byKey().batches("inbox, OrderBy", s.box, s.inside), t.byKey().batches("Guard, OrderBy", s.guard, s.outside),
		fillKafka(b, backlog, 4).batches("inbox, beside three idle partitions", s.box, s.inside))
}

// Without OrderBy the whole backlog would take minutes, so that consumer gets a short one.
func BenchmarkStreamOrderedByKeyAway(b *testing.B) {
	s := startStores(b)
	g := s.guardAway(time.Millisecond)
	race(b, s.reset, fillKafka(b, 1000, 1).singles("one order", g), fillKafka(b, backlog, 1).byKey().singles("OrderBy", g))
}

func BenchmarkStreamOfAMillion(b *testing.B) {
	s, short, long := startStores(b), fillKafka(b, backlog, 1), fillKafka(b, 10*backlog, 1)
	for name, of := range map[string]func(name string, t topic) consumer{
		"inbox":   func(name string, t topic) consumer { return t.batches(name, s.box, s.inside) },
		"Guard":   func(name string, t topic) consumer { return t.batches(name, s.guard, s.outside) },
		"OrderBy": func(name string, t topic) consumer { return t.byKey().singles(name, s.guard) },
	} {
		b.Run(name, func(b *testing.B) {
			race(b, s.reset, of(fmt.Sprint(short.messages), short), of(fmt.Sprint(long.messages), long))
		})
	}
}
