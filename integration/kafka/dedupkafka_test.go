package dedupkafka_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/integration/brokertest/kafkatest"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupkafka"
)

func TestMain(m *testing.M) { brokertest.Main(m, adapter) }

const (
	partitions = kafkatest.Partitions
	session    = 6 * time.Second // also the time that a rebalance may take
)

var (
	must, errOf      = storetest.Must, storetest.ErrOf
	start, startFake = kafkatest.Start, kafkatest.StartFake
	seeds            = kafkatest.Seeds
)

// Small fetches make partitions pause and resume.
func member(addr, topic, name string) []kgo.Opt {
	return []kgo.Opt{
		seeds(addr), kgo.ConsumeTopics(topic), kgo.ConsumerGroup(topic + name), kgo.FetchMaxPartitionBytes(1024),
		kgo.SessionTimeout(session), kgo.RebalanceTimeout(session), kgo.HeartbeatInterval(300 * time.Millisecond),
	}
}

var adapter = brokertest.Adapter[*kgo.Record]{Consume: consume, Body: func(r *kgo.Record) string { return string(r.Value) }}

func consume(ctx context.Context, job brokertest.Job[*kgo.Record]) error {
	producer, err := kgo.NewClient(seeds(job.Addr))
	if err != nil {
		return err
	}
	defer producer.Close()
	if job.DeadLetters {
		job.Config.DeadLetter = dedupkafka.DeadLetterTo(producer, job.Topic+"_dead")
	}
	if job.HandleBatch != nil {
		return dedupkafka.ConsumeBatch(ctx, job.Deduper, job.HandleBatch, job.Config, member(job.Addr, job.Topic, job.Name)...)
	}
	return dedupkafka.Consume(ctx, job.Deduper, job.Handle, job.Config, member(job.Addr, job.Topic, job.Name)...)
}

func TestSuite(t *testing.T) {
	b := start(t)
	brokertest.Suite[*kgo.Record]{Broker: b, Adapter: adapter, Addr: b.Addr, AckWait: session, Ordered: true}.Run(t)
}

var quiet = slog.New(slog.DiscardHandler)

func TestOrderThroughRebalancesBesideAStuckPartition(t *testing.T) {
	b, g, topic, ids := start(t), storetest.Open(t, "memory://"), rand.Text(), brokertest.IDs(1200)
	b.Create(t, topic, false)
	b.Publish(t, topic, ids...)
	var (
		ran, worked brokertest.Tally
		mended      atomic.Bool
		mu          sync.Mutex
		next        [partitions]int64
	)
	join := func(name string) (stop func()) {
		firstRun := sync.OnceFunc(func() { _ = worked.Add(t.Context(), name) })
		return brokertest.Background(t, func(ctx context.Context) error {
			return dedupkafka.Consume(ctx, g, func(ctx context.Context, r *kgo.Record) error {
				firstRun()
				if r.Partition == 0 && r.Offset == 3 && !mended.Load() {
					return errors.New("stuck")
				}
				time.Sleep(15 * time.Millisecond)
				mu.Lock()
				defer mu.Unlock()
				next[r.Partition]++
				if next[r.Partition] != r.Offset+1 {
					t.Errorf("in partition %d, run %d has offset %d", r.Partition, next[r.Partition], r.Offset)
				}
				return ran.Add(ctx, string(r.Value))
			}, dedupkafka.Config{Name: "c", Concurrency: 2, MaxBackoff: 200 * time.Millisecond, Logger: quiet}, member(b.Addr, topic, "c")...)
		})
	}
	join("first")
	ran.Await(t, ids[:12]...)
	// Partitions leave while they are paused, and come back.
	for _, name := range []string{"second", "third"} {
		stop := join(name)
		worked.Await(t, name)
		stop()
	}
	for i, id := range ids {
		if i%partitions != 0 {
			ran.Await(t, id)
		}
	}
	testserver.Eventually(t, "all but the stuck partition to be committed", func() error {
		if left := b.Backlog(t, topic, "c"); left != len(ids)/partitions-3 {
			return fmt.Errorf("%d are left", left)
		}
		return nil
	})
	mended.Store(true)
	ran.Await(t, ids...)
}

func TestByPositionTellsARecreatedTopicApart(t *testing.T) {
	b, g, topic := start(t), storetest.Open(t, "memory://"), rand.Text()
	var ran brokertest.Tally
	for _, body := range []string{"old", "new"} {
		testserver.Eventually(t, "the topic", func() error { return errOf(b.Admin.CreateTopic(t.Context(), 1, -1, nil, topic)) })
		b.Client.PurgeTopicsFromClient(topic)
		must(t, b.Client.ProduceSync(t.Context(), &kgo.Record{Topic: topic, Value: []byte(body)}).FirstErr())
		stop := brokertest.Background(t, func(ctx context.Context) error {
			return dedupkafka.Consume(ctx, g, func(ctx context.Context, r *kgo.Record) error { return ran.Add(ctx, string(r.Value)) },
				dedupkafka.Config{Name: "c", ID: dedupkafka.ByPositionAndContent}, member(b.Addr, topic, body)...)
		})
		ran.Await(t, body)
		stop()
		must(t, errOf(b.Admin.DeleteTopic(t.Context(), topic)))
	}
}

// The client's context is that of Consume, as users would pass it.
func TestCommitsTheOwnOffsetOfARecordThatIsProducedAgain(t *testing.T) {
	b, g, topic := start(t), storetest.Open(t, "memory://"), rand.Text()
	b.Create(t, topic, false)
	b.Publish(t, topic, "only")
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	must(t, dedupkafka.Consume(ctx, g, func(_ context.Context, r *kgo.Record) error {
		defer stop()
		return b.Client.ProduceSync(t.Context(), r).FirstErr()
	}, dedupkafka.Config{Name: "c", ID: dedupkafka.ByPositionAndContent}, append(member(b.Addr, topic, "c"), kgo.WithContext(ctx))...))
	if left := b.Backlog(t, topic, "c"); left != 1 {
		t.Errorf("%d are left, want the copy", left)
	}
}

func TestARetryAndADeadLetterGetTheRecordAsItCame(t *testing.T) {
	b, g, topic := start(t), storetest.Open(t, "memory://"), rand.Text()
	b.Create(t, topic, false)
	b.Publish(t, topic, "only")
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	var seen []string
	must(t, dedupkafka.Consume(ctx, g, func(_ context.Context, r *kgo.Record) error {
		seen = append(seen, r.Topic+string(r.Value))
		r.Topic, r.Value[0] = "other", 'x'
		return errors.New("failed")
	}, brokertest.ConfigOf("c", func(_ context.Context, r *kgo.Record, _ mq.Failure) error {
		seen = append(seen, r.Topic+string(r.Value))
		stop()
		return nil
	}), member(b.Addr, topic, "c")...))
	if !slices.Equal(seen, slices.Repeat([]string{topic + "only"}, 4)) {
		t.Errorf("three runs and the dead letter saw %q", seen)
	}
}

func TestCommitsUpToARecordThatIsNotDone(t *testing.T) {
	b, g, topic := start(t), storetest.Open(t, "memory://"), rand.Text()
	b.Create(t, topic, false)
	b.Publish(t, topic, "before the start")
	b.Publish(t, topic, "failing")
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	must(t, dedupkafka.Consume(ctx, g, func(context.Context, *kgo.Record) error {
		stop()
		return errors.New("failed")
	}, dedupkafka.Config{Name: "c", Logger: quiet}, append(member(b.Addr, topic, "c"), kgo.ConsumeResetOffset(kgo.NewOffset().AtEnd().Relative(-1)))...))
	if left := b.Backlog(t, topic, "c"); left != 1 {
		t.Errorf("%d are left, want the one that failed", left)
	}
}

func TestAnAbortedRecordDoesNotRun(t *testing.T) {
	b, g, topic := start(t), storetest.Open(t, "memory://"), rand.Text()
	b.Create(t, topic, false)
	producer, err := kgo.NewClient(seeds(b.Addr), kgo.TransactionalID(topic), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	must(t, err)
	defer producer.Close()
	for _, commit := range []kgo.TransactionEndTry{kgo.TryAbort, kgo.TryCommit} {
		must(t, producer.BeginTransaction())
		must(t, producer.ProduceSync(t.Context(), &kgo.Record{Topic: topic, Value: fmt.Append(nil, "committed: ", commit)}).FirstErr())
		must(t, producer.EndTransaction(t.Context(), commit))
	}
	var ran brokertest.Tally
	brokertest.Background(t, func(ctx context.Context) error {
		return dedupkafka.Consume(ctx, g, func(ctx context.Context, r *kgo.Record) error { return ran.Add(ctx, string(r.Value)) },
			dedupkafka.Config{Name: "c", ID: func(*kgo.Record) string { return "same" }}, member(b.Addr, topic, "c")...)
	})
	ran.Await(t, "committed: true")
}

func TestDeadLetterThatTheProducerRefuses(t *testing.T) {
	err := dedupkafka.DeadLetterTo(start(t).Client, "")(t.Context(), &kgo.Record{}, mq.Failure{Err: mq.ErrNoID})
	if err == nil || !strings.Contains(err.Error(), "topic") {
		t.Errorf("the dead letter gave %v", err)
	}
}

type writerFunc func(text string)

func (f writerFunc) Write(p []byte) (int, error) {
	f(string(p))
	return len(p), nil
}

func TestWarnsOfAMissingTopic(t *testing.T) {
	b, g, topic := start(t), storetest.Open(t, "memory://"), rand.Text()
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	log := slog.New(slog.NewTextHandler(writerFunc(func(line string) {
		if strings.Contains(line, topic) {
			stop()
		}
	}), nil))
	must(t, dedupkafka.Consume(ctx, g, func(context.Context, *kgo.Record) error { return nil }, dedupkafka.Config{Name: "c", Logger: log}, member(b.Addr, topic, "c")...))
	if !errors.Is(ctx.Err(), context.Canceled) {
		t.Error("no log line names the topic")
	}
}

func TestDeadLetterToASilentBrokerEndsWithItsContext(t *testing.T) {
	t.Parallel()
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(1, "dead"))
	must(t, err)
	defer cluster.Close()
	producer, err := kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...))
	must(t, err)
	defer producer.Close()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	cluster.ControlKey(int16(kmsg.Produce), func(kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		stop()
		return nil, nil, true
	})
	if err := dedupkafka.DeadLetterTo(producer, "dead")(ctx, &kgo.Record{}, mq.Failure{Err: mq.ErrNoID}); !errors.Is(err, context.Canceled) {
		t.Errorf("the dead letter gave %v", err)
	}
}

func TestWrongSetUp(t *testing.T) {
	g, dead := storetest.Open(t, "memory://"), seeds(testserver.DeadAddr(t))
	for cause, opts := range map[string][]kgo.Opt{
		"kgo.ConsumeTopics":  {dead},
		"autocommit":         {dead, kgo.ConsumeTopics("t"), kgo.DisableAutoCommit()},
		"connection refused": {dead, kgo.ConsumeTopics("t")},
	} {
		err := dedupkafka.Consume(t.Context(), g, func(context.Context, *kgo.Record) error { return nil }, dedupkafka.Config{Name: "c"}, opts...)
		if err == nil || !strings.Contains(err.Error(), cause) || errors.Is(err, dedup.ErrInvalid) == (cause == "connection refused") {
			t.Errorf("Consume = %v, want %q", err, cause)
		}
	}
}
