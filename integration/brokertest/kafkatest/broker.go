// Package kafkatest has the broker and the topics on which the adapters for Kafka's clients are tested.
package kafkatest

import (
	"context"
	"errors"
	"hash/crc32"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/mqtest"
)

// Partitions is how many a topic of the suite has.
const Partitions = 6

// Seeds turns a Broker's Addr into an option.
func Seeds(addr string) kgo.Opt { return kgo.SeedBrokers(strings.Split(addr, ",")...) }

// A Broker is a [brokertest.Broker]. The group of a consumer is the topic followed by the consumer's name.
type Broker struct {
	Addr   string // separated by commas
	Client *kgo.Client
	Admin  *kadm.Client
}

// Start uses the Kafka in DEDUP_TEST_KAFKA_BROKERS, or else kfake. It makes the test parallel.
func Start(t *testing.T) Broker {
	if addr := os.Getenv("DEDUP_TEST_KAFKA_BROKERS"); addr != "" {
		t.Parallel()
		return connect(t, addr)
	}
	b, _ := StartFake(t)
	return b
}

// StartFake is [Start] for a test that needs kfake.
func StartFake(t *testing.T, opts ...kfake.Opt) (Broker, *kfake.Cluster) {
	t.Parallel()
	cluster, err := kfake.NewCluster(append([]kfake.Opt{kfake.NumBrokers(1)}, opts...)...)
	storetest.Must(t, err)
	t.Cleanup(cluster.Close)
	return connect(t, strings.Join(cluster.ListenAddrs(), ",")), cluster
}

func connect(t *testing.T, addr string) Broker {
	client, err := kgo.NewClient(Seeds(addr), kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerBatchMaxBytes(1024), kgo.MetadataMinAge(10*time.Millisecond))
	storetest.Must(t, err)
	t.Cleanup(client.Close)
	return Broker{addr, client, kadm.NewClient(client)}
}

// Create makes a topic, and one for its dead letters.
func (b Broker) Create(t *testing.T, topic string, _ bool) {
	storetest.Must(t, storetest.ErrOf(b.Admin.CreateTopic(t.Context(), Partitions, -1, nil, topic)))
	storetest.Must(t, storetest.ErrOf(b.Admin.CreateTopic(t.Context(), 1, -1, nil, topic+"_dead")))
}

// Send goes round the partitions with messages that have no key, so their copies land in different ones.
func (b Broker) Send(t *testing.T, topic string, messages ...mqtest.Message) {
	var records []*kgo.Record
	for i, m := range messages {
		partition := int32(i % Partitions)
		if m.Key != "" {
			partition = int32(crc32.ChecksumIEEE([]byte(m.Key)) % Partitions)
		}
		records = append(records, &kgo.Record{Topic: topic, Partition: partition, Value: []byte(m.Body), Headers: []kgo.RecordHeader{{Key: "dedup-id", Value: []byte(m.ID)}}})
	}
	storetest.Must(t, b.Client.ProduceSync(t.Context(), records...).FirstErr())
}

// Publish sends a message for each id.
func (b Broker) Publish(t *testing.T, topic string, ids ...string) {
	b.Send(t, topic, brokertest.Messages(ids...)...)
}

// Backlog counts the records beyond the commits.
func (b Broker) Backlog(t *testing.T, topic, name string) (left int) {
	ends, err := b.Admin.ListEndOffsets(t.Context(), topic)
	storetest.Must(t, err)
	committed, err := b.Admin.FetchOffsets(t.Context(), topic+name)
	if !errors.Is(err, kerr.GroupIDNotFound) {
		storetest.Must(t, err)
	}
	ends.Each(func(end kadm.ListedOffset) {
		done, _ := committed.Lookup(topic, end.Partition)
		left += int(end.Offset - max(done.At, 0))
	})
	return left
}

// Redrive checks the headers of that many dead letters, and publishes their ids again.
func (b Broker) Redrive(t *testing.T, topic string, count int) (ids []string) {
	reader, err := kgo.NewClient(Seeds(b.Addr), kgo.ConsumeTopics(topic+"_dead"))
	storetest.Must(t, err)
	defer reader.Close()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for len(ids) < count {
		fetches := reader.PollFetches(ctx)
		storetest.Must(t, fetches.Err())
		for _, letter := range fetches.Records() {
			if h := letter.Headers; len(h) != 3 || h[0].Key != mq.IDHeader || h[1].Key != mq.ErrorHeader || string(h[2].Value) != topic {
				t.Fatalf("a dead letter has the headers %q", h)
			}
			ids = append(ids, string(letter.Headers[0].Value))
		}
	}
	b.Publish(t, topic, ids...)
	return ids
}
