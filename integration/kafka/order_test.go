package dedupkafka_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupkafka"
)

// byKey orders records by one of so many keys, which take turns in a partition.
func byKey(keys int64) dedupkafka.Config {
	return dedupkafka.Config{
		Name: "c", ID: func(r *kgo.Record) string { return string(r.Value) }, MaxAttempts: 1 << 20, MaxBackoff: 50 * time.Millisecond, Logger: quiet,
		OrderBy: func(r *kgo.Record) string { return fmt.Sprint(r.Partition, "/", r.Offset%keys) },
	}
}

// highest notes the highest offset that a poll has returned.
type highest struct{ atomic.Int64 }

func (h *highest) OnFetchRecordUnbuffered(r *kgo.Record, polled bool) {
	if polled {
		h.Store(max(h.Load(), r.Offset))
	}
}

func TestAStuckKeyHoldsTheCommitAndBoundsWhatIsRead(t *testing.T) {
	const keys, prefetch, stuck = 10, 100, 3
	l, ids := newTopic(t, start(t), 1), brokertest.IDs(3000)
	l.Produce(0, ids...)
	var (
		mended       atomic.Bool
		ran, fetched highest
	)
	config := byKey(keys)
	config.Prefetch, config.Concurrency = prefetch, 1
	brokertest.Background(t, func(ctx context.Context) error {
		return dedupkafka.Consume(ctx, l.Deduper, func(ctx context.Context, r *kgo.Record) error {
			if r.Offset == stuck && !mended.Load() {
				return errors.New("stuck")
			}
			ran.Store(max(ran.Load(), r.Offset))
			return l.Ran.Add(ctx, string(r.Value))
		}, config, append(l.options(), kgo.WithHooks(&fetched))...)
	})
	l.Ran.Await(t, ids[stuck+prefetch-1])
	l.AwaitCommit(0, stuck)
	time.Sleep(3 * commitInterval)
	must(t, l.CommitIs(0, stuck))
	if ran.Load() >= stuck+prefetch || fetched.Load() > 10*prefetch {
		t.Errorf("it has run up to %d, and fetched up to %d", ran.Load(), fetched.Load())
	}
	mended.Store(true)
	l.AwaitCommit(0, int64(len(ids)))
	l.Ran.Await(t, ids...)
}

func TestATombstoneIsSkippedAndCommitted(t *testing.T) {
	l := newTopic(t, start(t), 1)
	l.Produce(0, "before")
	must(t, l.Client.ProduceSync(t.Context(), &kgo.Record{Topic: l.ID, Key: []byte("gone")}).FirstErr())
	l.Produce(0, "after")
	config := byKey(1)
	config.OrderBy, config.Skip = nil, func(r *kgo.Record) bool { return r.Value == nil }
	brokertest.Background(t, func(ctx context.Context) error {
		return dedupkafka.Consume(ctx, l.Deduper, func(ctx context.Context, r *kgo.Record) error { return l.Ran.Add(ctx, string(r.Value)) }, config, l.options()...)
	})
	l.AwaitCommit(0, 3)
	l.Ran.Await(t, "before", "after")
}

func TestBatchesKeepEachKeysOrderThroughRebalances(t *testing.T) {
	const keys, each = 5, 600
	l := newTopic(t, start(t), 2)
	var all []string
	for partition := range int32(2) {
		for offset := range int64(each) {
			all = append(all, valueAt(partition, offset))
		}
		l.Produce(partition, all[len(all)-each:]...)
	}
	config := byKey(keys)
	config.MaxBatch = 3
	var (
		worked  brokertest.Tally
		hurry   atomic.Bool
		mu      sync.Mutex
		next    = map[string]int64{}
		refused = map[string]bool{}
	)
	join := func(name string) (stop func()) {
		firstRun := sync.OnceFunc(func() { _ = worked.Add(t.Context(), name) })
		return brokertest.Background(t, func(ctx context.Context) error {
			return dedupkafka.ConsumeBatch(ctx, l.Deduper, func(ctx context.Context, batch []*kgo.Record) error {
				firstRun()
				if !hurry.Load() {
					time.Sleep(50 * time.Millisecond)
				}
				mu.Lock()
				defer mu.Unlock()
				failed, blocked := map[int]error{}, map[string]bool{}
				for i, r := range batch {
					key, id := config.OrderBy(r), string(r.Value)
					// The last record of each partition waits for the rebalances, so that each member finds work.
					if blocked[key] || r.Offset%50 == 0 && !refused[id] || r.Offset == each-1 && !hurry.Load() {
						failed[i], blocked[key], refused[id] = errors.New("not yet"), true, true
						continue
					}
					next[key]++
					if next[key] != r.Offset/keys+1 {
						t.Errorf("run %d of the key %s has offset %d", next[key], key, r.Offset)
					}
					_ = l.Ran.Add(ctx, id)
				}
				return mq.Partial(failed)
			}, config, l.options()...)
		})
	}
	join("first")
	worked.Await(t, "first")
	for n := range 2 {
		stop := join(strconv.Itoa(n))
		worked.Await(t, strconv.Itoa(n))
		stop()
	}
	hurry.Store(true)
	l.AwaitCommit(0, each)
	l.AwaitCommit(1, each)
	l.Ran.Await(t, all...)
}

func TestABatchHandlerGetsCopiesOfTheRecords(t *testing.T) {
	l := newTopic(t, start(t), 1)
	l.Produce(0, "only")
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	var seen []string
	config := byKey(1)
	config.MaxAttempts = 2
	config.DeadLetter = func(_ context.Context, r *kgo.Record, _ mq.Failure) error {
		seen = append(seen, r.Topic+string(r.Value))
		stop()
		return nil
	}
	must(t, dedupkafka.ConsumeBatch(ctx, l.Deduper, func(_ context.Context, batch []*kgo.Record) error {
		r := batch[0]
		seen = append(seen, r.Topic+string(r.Value))
		r.Topic, r.Value[0] = "other", 'x'
		return errors.New("failed")
	}, config, l.options()...))
	if !slices.Equal(seen, slices.Repeat([]string{l.ID + "only"}, 3)) {
		t.Errorf("two runs and the dead letter saw %q", seen)
	}
}
