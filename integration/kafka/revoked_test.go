package dedupkafka_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// rival joins the topic's group, and returns once it has one of two partitions. It handles nothing.
func (l *topic) rival() (client *kgo.Client, partition int32) {
	assigned := make(chan int32, 1)
	client, err := kgo.NewClient(append(l.options(), kgo.DisableAutoCommit(), kgo.OnPartitionsAssigned(func(_ context.Context, _ *kgo.Client, added map[string][]int32) {
		for _, number := range added[l.ID] {
			select {
			case assigned <- number:
			default:
			}
		}
	}))...)
	must(l, err)
	l.Cleanup(client.Close)
	select {
	case partition = <-assigned:
	case <-time.After(time.Minute):
		l.Fatal("the rival got no partition")
	}
	return client, partition
}

func valueAt(partition int32, offset int64) string { return fmt.Sprint(partition, "@", offset) }

// A barrier holds up the handlers of two partitions.
type barrier struct {
	reached sync.WaitGroup
	open    func()
	opened  chan struct{}
}

func newBarrier() *barrier {
	b := &barrier{opened: make(chan struct{})}
	b.open = sync.OnceFunc(func() { close(b.opened) })
	b.reached.Add(2)
	return b
}

func (b *barrier) wait() {
	b.reached.Done()
	<-b.opened
}

func TestARevokedWorkerBeginsNoOtherRecord(t *testing.T) {
	l, running := newTopic(t, start(t), 2), newBarrier()
	defer running.open()
	for partition := range int32(2) {
		l.Produce(partition, valueAt(partition, 0), valueAt(partition, 1))
	}
	var wentOn [2]atomic.Bool
	stop := l.consume(func(r *kgo.Record) error {
		if r.Offset == 0 {
			running.wait()
		} else {
			wentOn[r.Partition].Store(true)
		}
		return nil
	})
	running.reached.Wait()
	_, revoked := l.rival()
	running.open()
	l.Ran.Await(t, valueAt(revoked, 0))
	l.AwaitCommit(1-revoked, 2)
	stop()
	if wentOn[revoked].Load() {
		t.Error("a record began after its partition was revoked")
	}
}

// The partition leaves, is set back to its start, and returns while the old worker's handler still runs.
func TestARevokedWorkerLeavesTheOffsetsToItsSuccessor(t *testing.T) {
	l, running := newTopic(t, start(t), 2), newBarrier()
	defer running.open()
	for partition := range int32(2) {
		l.Produce(partition, valueAt(partition, 0), valueAt(partition, 1))
	}
	l.SetCommit(0, -1, 1)
	l.SetCommit(1, -1, 1)
	var mended atomic.Bool
	returned := make(chan struct{})
	noteReturn := sync.OnceFunc(func() { close(returned) })
	l.consume(func(r *kgo.Record) error {
		if r.Offset == 1 {
			running.wait()
			return nil
		}
		noteReturn()
		if !mended.Load() {
			return errors.New("stuck")
		}
		return nil
	})
	running.reached.Wait()
	rival, revoked := l.rival()
	must(t, rival.CommitRecords(t.Context(), &kgo.Record{Topic: l.ID, Partition: revoked, LeaderEpoch: -1, Offset: -1}))
	rival.Close()
	<-returned

	running.open()
	l.Ran.Await(t, valueAt(revoked, 1))
	l.AwaitCommit(1-revoked, 2)
	time.Sleep(3 * commitInterval)
	must(t, l.CommitIs(revoked, 0))
	mended.Store(true)
	l.AwaitCommit(revoked, 2)
	if l.Logged.Count(rewound) > 0 {
		t.Error("the position from before the revocation made the log seem to have gone back")
	}
}
