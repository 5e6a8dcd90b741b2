package kafkago_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/integration/brokertest/kafkatest"
	"github.com/dedup/dedup/integration/kafkago"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupkafka"
)

const topic, name = "orders", "billing"

// A rig is a topic whose first partition has all the records, and a Guard.
type rig struct {
	*testing.T
	kafkatest.Broker
	cluster *kfake.Cluster
	guard   *dedup.Guard
	group   kafka.ConsumerGroupConfig
	tried   chan string // the bodies that handlers have got
}

func newRig(t *testing.T) *rig {
	broker, cluster := kafkatest.StartFake(t, kfake.NumBrokers(2))
	r := &rig{T: t, Broker: broker, cluster: cluster, guard: storetest.Open(t, "memory://"), tried: make(chan string, 1000)}
	r.group = groupOf(r.Addr, topic, name, session)
	r.Create(t, topic, false)
	return r
}

func recordOf(id, body string) *kgo.Record {
	return &kgo.Record{Topic: topic, Value: []byte(body), Headers: []kgo.RecordHeader{{Key: mq.IDHeader, Value: []byte(id)}}}
}

func (r *rig) newProducer(transactionalID string) *kgo.Client {
	client, err := kgo.NewClient(kafkatest.Seeds(r.Addr), kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.TransactionalID(transactionalID))
	must(r, err)
	r.Cleanup(client.Close)
	return client
}

func (r *rig) publish(ids ...string) {
	var records []*kgo.Record
	for _, id := range ids {
		records = append(records, recordOf(id, id))
	}
	must(r, r.Client.ProduceSync(r.Context(), records...).FirstErr())
}

// handler fails for the body stuck.
func (r *rig) handler(stuck string) func(context.Context, kafka.Message) error {
	return func(_ context.Context, m kafka.Message) error {
		r.tried <- string(m.Value)
		if string(m.Value) == stuck {
			return mq.RetryAfter(errors.New("the bank is down"), time.Hour)
		}
		return nil
	}
}

func (r *rig) startOurs(stuck string) (stop func()) {
	consumer, err := mq.New(r.guard, r.handler(stuck), brokertest.ConfigOf[kafka.Message](name, nil))
	must(r, err)
	return brokertest.Background(r, func(ctx context.Context) error { return kafkago.Consume(ctx, consumer, r.group) })
}

// startObvious starts the glue that comes to mind first: ReadMessage, and then Once. It gives up at an error.
func (r *rig) startObvious(stuck string) (stop func()) {
	return brokertest.Background(r, func(ctx context.Context) error {
		reader := kafka.NewReader(kafka.ReaderConfig{
			Brokers: r.group.Brokers, GroupID: r.group.ID, Topic: topic, IsolationLevel: kafka.ReadCommitted, MaxWait: 500 * time.Millisecond,
		})
		defer reader.Close()
		for {
			m, err := reader.ReadMessage(ctx)
			if err == nil && len(m.Headers) > 0 {
				_, err = r.guard.Once(ctx, string(m.Headers[0].Value), func(ctx context.Context) error { return r.handler(stuck)(ctx, m) })
			}
			if err != nil {
				return nil //nolint:nilerr // the process ends, and another takes over
			}
		}
	})
}

// wantTried checks the next bodies that handlers get.
func (r *rig) wantTried(want ...string) {
	r.Helper()
	var got []string
	for range want {
		select {
		case body := <-r.tried:
			got = append(got, body)
		case <-time.After(time.Minute):
			r.Fatalf("the handlers got only %q, want %q", got, want)
		}
	}
	if !slices.Equal(got, want) {
		r.Fatalf("the handlers got %q, want %q", got, want)
	}
}

// inBothWays gives each way of consuming a rig, and the bodies that it is expected to run.
func inBothWays(t *testing.T, obvious, ours []string, test func(r *rig, start func(stuck string) func(), want []string)) {
	t.Parallel()
	t.Run("the obvious glue", func(t *testing.T) {
		r := newRig(t)
		test(r, r.startObvious, obvious)
	})
	t.Run("ours", func(t *testing.T) {
		r := newRig(t)
		test(r, r.startOurs, ours)
	})
}

func TestAMessageThatIsUnfinishedAtARestart(t *testing.T) {
	inBothWays(t, []string{"c"}, []string{"b", "c"}, func(r *rig, start func(string) func(), want []string) {
		r.publish("a", "b", "c")
		stop := start("b")
		r.wantTried("a", "b")
		stop()
		start("")
		r.wantTried(want...)
	})
}

// The producer aborts a record, and commits another under its id. A second producer's transaction spans both, and it aborts its next.
func TestAnAbortedRecord(t *testing.T) {
	obvious := []string{"aborted", "spanning", "plain", "undone", "last"}
	ours := []string{"spanning", "plain", "committed", "last"}
	inBothWays(t, obvious, ours, func(r *rig, start func(string) func(), want []string) {
		first, second := r.newProducer("first"), r.newProducer("second")
		begin := func(producer *kgo.Client, id, body string) {
			must(r, producer.BeginTransaction())
			must(r, producer.ProduceSync(r.Context(), recordOf(id, body)).FirstErr())
		}
		begin(first, "1", "aborted")
		begin(second, "2", "spanning")
		r.publish("plain")
		must(r, first.EndTransaction(r.Context(), kgo.TryAbort))
		begin(first, "1", "committed")
		must(r, first.EndTransaction(r.Context(), kgo.TryCommit))
		must(r, second.EndTransaction(r.Context(), kgo.TryCommit))
		begin(second, "3", "undone")
		must(r, second.EndTransaction(r.Context(), kgo.TryAbort))
		r.publish("last")
		start("")
		r.wantTried(want...)
	})
}

func TestAnOpenTransactionIsNotRead(t *testing.T) {
	r := newRig(t)
	producer := r.newProducer("open")
	r.publish("before")
	must(t, producer.BeginTransaction())
	must(t, producer.ProduceSync(t.Context(), recordOf("1", "open")).FirstErr())
	r.startOurs("")
	r.wantTried("before")
	must(t, producer.EndTransaction(t.Context(), kgo.TryAbort))
	r.publish("after")
	r.wantTried("after")
}

func TestAGroupThatStartsAtTheEndKeepsItsFirstMessage(t *testing.T) {
	r := newRig(t)
	r.publish("old")
	r.group.StartOffset = kafka.LastOffset
	stop := r.startOurs("first")
	testserver.Eventually(t, "the start to be committed", func() error { return batchtest.Want(r.Backlog(t, topic, name) == 0) })
	r.publish("first")
	r.wantTried("first")
	stop()
	r.startOurs("")
	r.wantTried("first")
}

func TestACommitThatTheLogLacksLeadsToItsStart(t *testing.T) {
	for _, committed := range []int64{1, 100} {
		t.Run(fmt.Sprint(committed), func(t *testing.T) {
			r := newRig(t)
			r.publish("a", "b", "c", "d")
			offsets := func(at int64) kadm.Offsets { return kadm.Offsets{topic: {0: {Topic: topic, At: at, LeaderEpoch: -1}}} }
			must(t, r.Admin.CommitAllOffsets(t.Context(), r.group.ID, offsets(committed)))
			must(t, errOf(r.Admin.DeleteRecords(t.Context(), offsets(2))))
			r.startOurs("")
			r.wantTried("c", "d")
		})
	}
}

// Two of these batches do not fit in a reply. So the first comes a second time, with no record at the offset that is asked for.
func TestABatchWhoseEndIsCompactedAway(t *testing.T) {
	r := newRig(t)
	must(t, errOf(r.Admin.AlterTopicConfigs(t.Context(), []kadm.AlterConfig{{Name: "cleanup.policy", Value: new("compact")}}, topic)))
	producer, err := kgo.NewClient(kafkatest.Seeds(r.Addr), kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.ManualFlushing())
	must(t, err)
	defer producer.Close()
	for _, batch := range [][]string{{"a", "b-old"}, {"b-new"}, {"c"}} {
		for _, body := range batch {
			record := recordOf(body, body)
			record.Key = []byte(body[:1])
			if body == batch[0] {
				record.Headers = append(record.Headers, kgo.RecordHeader{Key: "padding", Value: make([]byte, 600<<10)})
			}
			producer.Produce(t.Context(), record, nil)
		}
		must(t, producer.Flush(t.Context()))
	}
	r.cluster.Compact()
	// In Kafka the first batch still spans offset 1, but kfake shortens it.
	r.cluster.ControlKey(kmsg.Fetch.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		if asked := &request.(*kmsg.FetchRequest).Topics[0].Partitions[0]; asked.FetchOffset == 1 {
			asked.FetchOffset = 0
		}
		return nil, nil, false
	})
	r.startOurs("")
	r.wantTried("a", "b-new", "c")
}

// hear returns a logger for the group, and a channel that gets a value for each of its lines that begins so.
func hear(prefix string) (kafka.Logger, <-chan struct{}) {
	heard := make(chan struct{}, 10_000)
	return kafka.LoggerFunc(func(format string, _ ...any) {
		if strings.HasPrefix(format, prefix) {
			heard <- struct{}{}
		}
	}), heard
}

func TestAMemberThatStopsDoesNotJoinAgain(t *testing.T) {
	r := newRig(t)
	var joins <-chan struct{}
	r.group.Logger, joins = hear("Joined group")
	const starts = 5
	for _, id := range brokertest.IDs(starts) {
		stop := r.startOurs("")
		r.publish(id)
		r.wantTried(id)
		stop()
	}
	if len(joins) != starts {
		t.Errorf("%d starts made %d joins", starts, len(joins))
	}
}

func TestAnAddedPartitionIsRead(t *testing.T) {
	r := newRig(t)
	r.group.PartitionWatchInterval = 100 * time.Millisecond
	r.publish("a")
	r.startOurs("")
	r.wantTried("a")
	must(t, errOf(r.Admin.CreatePartitions(t.Context(), 1, topic)))
	r.Client.PurgeTopicsFromClient(topic)
	record := recordOf("b", "b")
	record.Partition = kafkatest.Partitions
	must(t, r.Client.ProduceSync(t.Context(), record).FirstErr())
	r.wantTried("b")
}

func TestATopicThatIsMadeAfterTheStartIsRead(t *testing.T) {
	r := newRig(t)
	r.group.Topics = []string{"later"}
	r.group.PartitionWatchInterval = 100 * time.Millisecond
	var misses <-chan struct{}
	r.group.ErrorLogger, misses = hear("Problem getting partitions")
	start := time.Now()
	r.startOurs("")
	testserver.Eventually(t, "three joins without the topic", func() error { return batchtest.Want(len(misses) >= 3) })
	if took := time.Since(start); took < time.Second {
		t.Errorf("they came within %v, so the member does not pause", took)
	}
	r.Create(t, "later", false)
	r.Publish(t, "later", "a")
	r.wantTried("a")
}

func TestKeysAreSharedWithDedupkafka(t *testing.T) {
	r := newRig(t)
	r.publish("a")
	stop := brokertest.Background(t, func(ctx context.Context) error {
		handle := func(ctx context.Context, record *kgo.Record) error {
			return r.handler("")(ctx, kafka.Message{Value: record.Value})
		}
		return dedupkafka.Consume(ctx, r.guard, handle, dedupkafka.Config{Name: name}, kafkatest.Seeds(r.Addr), kgo.ConsumeTopics(topic))
	})
	r.wantTried("a")
	stop()
	r.publish("b")
	r.startOurs("") // in another group, which reads from the start
	r.wantTried("b")
}

func TestAWriterThatWaitsForNoAnswerTakesNoDeadLetters(t *testing.T) {
	for _, writer := range []*kafka.Writer{{}, {RequiredAcks: kafka.RequireAll, Async: true}} {
		if err := kafkago.DeadLetterTo(writer)(t.Context(), kafka.Message{}, mq.Failure{}); !errors.Is(err, mq.ErrDeadLetterClosed) {
			t.Errorf("DeadLetter = %v", err)
		}
	}
}
