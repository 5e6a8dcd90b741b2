package dedupkafka_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup/integration/brokertest"
)

func TestLargeRecordsFillABacklogLongBeforePrefetch(t *testing.T) {
	const size, full = 512 << 10, 8 // which make 4 MiB
	l := newTopic(t, start(t), 1)
	producer, err := kgo.NewClient(seeds(l.Addr), kgo.DefaultProduceTopic(l.ID), kgo.ProducerBatchCompression(kgo.NoCompression()))
	must(t, err)
	defer producer.Close()
	for _, id := range brokertest.IDs(2 * full) {
		must(t, producer.ProduceSync(t.Context(), &kgo.Record{Key: make([]byte, size), Value: []byte(id)}).FirstErr())
	}
	var fetched highest
	ctx, mend := context.WithCancel(t.Context())
	defer mend()
	l.consume(func(*kgo.Record) error { <-ctx.Done(); return nil }, kgo.WithHooks(&fetched))
	l.Await("a full backlog", func() bool { return fetched.Load() >= full-1 })
	time.Sleep(3 * commitInterval) // time for fetches too many
	if fetched.Load() > full {
		t.Errorf("it has fetched up to %d", fetched.Load())
	}
	mend()
	l.AwaitCommit(0, 2*full)
}

// Most of the backlog was done before the log went back, so what is left is small beside its offsets.
func TestATruncationOutdatesAllThatIsLeftOfABacklog(t *testing.T) {
	b, cluster := startFake(t)
	l, ids := newTopic(t, b, 1), brokertest.IDs(10)
	l.Produce(0, ids...)
	var stuckAt atomic.Int64
	stuckAt.Store(6)
	l.consume(func(r *kgo.Record) error {
		if r.Offset == stuckAt.Load() {
			return errors.New("stuck")
		}
		return nil
	})
	l.AwaitCommit(0, 6)
	l.truncate(cluster, 7)
	l.AwaitLog(rewound)

	stuckAt.Store(9)
	l.Ran.Await(t, ids[:9]...)
	time.Sleep(3 * commitInterval)
	must(t, l.CommitIs(0, 6))
	stuckAt.Store(-1)
	l.AwaitCommit(0, 10)
}
