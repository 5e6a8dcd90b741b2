package dedupkafka_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/integration/brokertest/kafkatest"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupkafka"
)

const commitInterval = 100 * time.Millisecond

// A topic has dedupkafka as its consumer. Its records have their values as ids.
type topic struct{ *kafkatest.Topic }

func newTopic(t *testing.T, b kafkatest.Broker, partitions int32) *topic {
	return &topic{kafkatest.NewTopic(t, b, partitions)}
}

const rewound = "log has gone back"

func (l *topic) options() []kgo.Opt {
	return append(member(l.Addr, l.ID, "c"), kgo.AutoCommitInterval(commitInterval), kgo.MetadataMinAge(100*time.Millisecond))
}

// consume counts each record for which before, if there is one, returns nil.
func (l *topic) consume(before func(*kgo.Record) error, opts ...kgo.Opt) (stop func()) {
	config := dedupkafka.Config{Name: "c", ID: func(r *kgo.Record) string { return string(r.Value) }, MaxBackoff: 50 * time.Millisecond, Logger: slog.New(slog.NewTextHandler(&l.Logged, nil))}
	return brokertest.Background(l.T, func(ctx context.Context) error {
		return dedupkafka.Consume(ctx, l.Deduper, func(ctx context.Context, r *kgo.Record) error {
			if before != nil {
				if err := before(r); err != nil {
					return err
				}
			}
			return l.Ran.Add(ctx, string(r.Value))
		}, config, append(l.options(), opts...)...)
	})
}

func TestACommitBeyondTheEndOfTheLog(t *testing.T) {
	resetTo := func(offset kgo.Offset) []kgo.Opt { return []kgo.Opt{kgo.ConsumeResetOffset(offset)} }
	atEnd := resetTo(kgo.NewOffset().AtEnd())
	for name, test := range map[string]struct {
		epoch            int32 // the log's own is 0
		records, skipped int
		opts             []kgo.Opt
	}{
		"with no epoch":        {epoch: -1, records: 3},
		"of the same epoch":    {epoch: 0, records: 3},
		"of an unknown epoch":  {epoch: 7, records: 3},
		"empty, with no epoch": {epoch: -1},
		"empty, same epoch":    {epoch: 0},
		"empty, unknown epoch": {epoch: 7},

		"reset to the end, with no epoch": {epoch: -1, records: 3, skipped: 3, opts: atEnd},
		"reset to the end, same epoch":    {epoch: 0, records: 3, skipped: 3, opts: atEnd},
		"reset to the end, unknown epoch": {epoch: 7, records: 3, skipped: 3, opts: atEnd},
		"reset to just before the end":    {records: 3, skipped: 2, opts: resetTo(kgo.NewOffset().AtEnd().Relative(-1))},
		"reset to an offset in the log":   {records: 3, skipped: 1, opts: resetTo(kgo.NewOffset().At(1))},
		"reset to an offset past the end": {records: 3, skipped: 3, opts: resetTo(kgo.NewOffset().At(5))},
		"reset to a time before the log":  {records: 3, opts: resetTo(kgo.NewOffset().AfterMilli(1000))},
		"reset to a time after the log":   {records: 3, skipped: 3, opts: resetTo(kgo.NewOffset().AfterMilli(time.Now().Add(time.Hour).UnixMilli()))},
	} {
		t.Run(name, func(t *testing.T) {
			l, ids := newTopic(t, start(t), 1), brokertest.IDs(15)
			l.Produce(0, ids[:test.records]...)
			l.SetCommit(0, test.epoch, 10)
			stop := l.consume(nil, test.opts...)
			l.AwaitCommit(0, int64(test.records))
			stop()
			l.Produce(0, ids[test.records:]...)
			l.consume(nil, test.opts...)
			l.Ran.Await(t, ids[test.skipped:]...)
			l.AwaitCommit(0, int64(len(ids)))
			if n := l.Logged.Count(rewound); n > 1 {
				t.Errorf("one setback caused %d rewinds", n)
			}
		})
	}
}

func TestNoResetLeavesTheCommitAlone(t *testing.T) {
	for name, test := range map[string]struct {
		records int
		opt     kgo.Opt
	}{
		"an empty log":      {0, kgo.ConsumeResetOffset(kgo.NoResetOffset())},
		"a short log":       {3, kgo.ConsumeResetOffset(kgo.NoResetOffset())},
		"by a start offset": {0, kgo.ConsumeStartOffset(kgo.NewOffset().AtCommitted())},
	} {
		t.Run(name, func(t *testing.T) {
			l := newTopic(t, start(t), 1)
			l.Produce(0, brokertest.IDs(test.records)...)
			l.SetCommit(0, 0, 10)
			stop := l.consume(nil, test.opt)
			l.Await("the client to fail or reset", func() bool { return l.Logged.Count("OFFSET_OUT_OF_RANGE") > 0 || l.CommitIs(0, 10) != nil })
			stop()
			must(t, l.CommitIs(0, 10))
		})
	}
}

func TestCommitsAreCheckedAfterTheUsersOwnAdjustment(t *testing.T) {
	l := newTopic(t, start(t), 2)
	l.Produce(1, "a", "b")
	l.SetCommit(0, -1, 10)
	l.SetCommit(1, -1, 10)
	l.consume(nil, kgo.AdjustFetchOffsetsFn(func(_ context.Context, offsets map[string]map[int32]kgo.Offset) (map[string]map[int32]kgo.Offset, error) {
		// This time would lie beyond the log's end, if it were taken for a commit.
		offsets[l.ID][1] = kgo.NewOffset().AfterMilli(1000)
		return offsets, nil
	}), kgo.ConsumeResetOffset(kgo.NewOffset().AtEnd()))
	l.Ran.Await(t, "a", "b")
	l.AwaitCommit(0, 0)
	l.AwaitCommit(1, 2)
}

// The client orders offsets by their epochs first.
func TestACommitOfALaterEpochThanTheLogs(t *testing.T) {
	l, ids := newTopic(t, start(t), 1), brokertest.IDs(5)
	l.Produce(0, ids...)
	l.SetCommit(0, 7, 2)
	l.consume(nil)
	l.Ran.Await(t, ids[2:]...)
	l.AwaitCommit(0, 5)
}

// A new leader knows where the old one's records end, so reading resumes there, whatever the reset offset.
func TestACommitBeyondWhatANewLeaderKept(t *testing.T) {
	b, cluster := startFake(t)
	l := newTopic(t, b, 1)
	l.Produce(0, "old 0", "old 1", "old 2")
	cluster.ShufflePartitionLeaders()
	l.Produce(0, "new 3")
	l.SetCommit(0, 0, 10)
	l.consume(func(r *kgo.Record) error {
		if r.Offset < 3 {
			t.Errorf("%s was read again", r.Value)
		}
		return nil
	}, kgo.ConsumeResetOffset(kgo.NewOffset().AtEnd()))
	l.Ran.Await(t, "new 3")
	l.AwaitCommit(0, 4)
}

// truncate makes the next leader say that it kept only that many of the old one's records.
// kfake cannot shorten a log, so the records behind them stay, and stand for new ones.
func (l *topic) truncate(cluster *kfake.Cluster, kept int64) {
	cluster.ControlKey(int16(kmsg.OffsetForLeaderEpoch), func(request kmsg.Request) (kmsg.Response, error, bool) {
		response := request.ResponseKind().(*kmsg.OffsetForLeaderEpochResponse)
		response.Topics = []kmsg.OffsetForLeaderEpochResponseTopic{{
			Topic: l.ID, Partitions: []kmsg.OffsetForLeaderEpochResponseTopicPartition{{EndOffset: kept}},
		}}
		return response, nil, true
	})
	cluster.ShufflePartitionLeaders()
}

func TestTheCommitFollowsATruncation(t *testing.T) {
	b, cluster := startFake(t)
	l, ids := newTopic(t, b, 1), brokertest.IDs(10)
	l.Produce(0, ids...)
	var truncated, mended atomic.Bool
	l.Deduper = downWhile{l.Deduper, func() bool { return truncated.Load() && !mended.Load() }}
	l.consume(nil)
	l.AwaitCommit(0, 10)
	truncated.Store(true)
	l.truncate(cluster, 3)
	l.AwaitCommit(0, 3)
	mended.Store(true)
	l.AwaitCommit(0, 10)
}

func TestATruncationWhileRecordsAreUnfinished(t *testing.T) {
	b, cluster := startFake(t)
	l, ids := newTopic(t, b, 1), brokertest.IDs(10)
	l.Produce(0, ids...)
	var stuckAt atomic.Int64
	stuckAt.Store(2)
	refetched := &fetchCounter{offset: 5}
	l.consume(func(r *kgo.Record) error {
		if r.Offset == stuckAt.Load() {
			return errors.New("stuck")
		}
		return nil
	}, kgo.WithHooks(refetched))
	l.AwaitCommit(0, 2)
	l.truncate(cluster, 5)
	l.Await("the log to be read again", func() bool { return refetched.count.Load() >= 2 })
	time.Sleep(3 * commitInterval)
	must(t, l.CommitIs(0, 2))

	// The old log's records still run, but their offsets may now be those of other records.
	stuckAt.Store(8)
	l.Ran.Await(t, ids[:8]...)
	time.Sleep(3 * commitInterval)
	must(t, l.CommitIs(0, 2))
	stuckAt.Store(-1)
	l.Ran.Await(t, ids...)
	l.AwaitCommit(0, 10)
}

func TestATruncationWhileSeveralBatchesAreQueued(t *testing.T) {
	b, cluster := startFake(t)
	l, ids := newTopic(t, b, 1), brokertest.IDs(10)
	l.Produce(0, ids[:5]...)
	var stuckAt atomic.Int64
	stuckAt.Store(2)
	queued := &fetchCounter{offset: 5}
	// The second batch pauses the partition, so only fresh metadata tells of the new leader.
	l.consume(func(r *kgo.Record) error {
		if r.Offset == stuckAt.Load() {
			return errors.New("stuck")
		}
		return nil
	}, kgo.WithHooks(queued), kgo.MetadataMaxAge(200*time.Millisecond))
	l.AwaitCommit(0, 2)
	l.Produce(0, ids[5:]...)
	l.Await("the second batch", func() bool { return queued.count.Load() > 0 })
	l.truncate(cluster, 5)
	l.AwaitLog(rewound)

	stuckAt.Store(8)
	l.Ran.Await(t, ids[:8]...)
	time.Sleep(3 * commitInterval)
	must(t, l.CommitIs(0, 2))
	stuckAt.Store(-1)
	l.AwaitCommit(0, 10)
}

// A fetchCounter counts how often a poll has returned one offset.
type fetchCounter struct {
	offset int64
	count  atomic.Int64
}

func (c *fetchCounter) OnFetchRecordUnbuffered(r *kgo.Record, polled bool) {
	if polled && r.Offset == c.offset {
		c.count.Add(1)
	}
}

func TestCommitsPassTransactionMarkers(t *testing.T) {
	l := newTopic(t, start(t), 1)
	producer, err := kgo.NewClient(seeds(l.Addr), kgo.TransactionalID(l.ID), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	must(t, err)
	defer producer.Close()
	l.consume(func(r *kgo.Record) error {
		if string(r.Value) != "true" {
			t.Errorf("the handler got %q", r.Value)
		}
		return nil
	})
	for i, commit := range []kgo.TransactionEndTry{kgo.TryAbort, kgo.TryCommit, kgo.TryAbort} {
		must(t, producer.BeginTransaction())
		must(t, producer.ProduceSync(t.Context(), &kgo.Record{Topic: l.ID, Value: fmt.Append(nil, commit)}).FirstErr())
		must(t, producer.EndTransaction(t.Context(), commit))
		l.AwaitCommit(0, int64(2*(i+1))) // a record and a marker each time
	}
	l.Ran.Await(t, "true")
}

// downWhile is a store that is down for as long as down says.
type downWhile struct {
	mq.Deduper
	down func() bool
}

func (d downWhile) Once(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error) {
	if d.down() {
		return false, dedup.ErrUnavailable
	}
	return d.Deduper.Once(ctx, key, fn, opts...)
}
