package dedupsarama_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/integration/brokertest/kafkatest"
)

// inEachProtocol gives test a function to call before each consumer starts, since a strategy has state.
func inEachProtocol(t *testing.T, partitions int32, test func(l *topic, join func(before func(message) error) (stop func()))) {
	t.Parallel()
	for name, newStrategy := range map[string]func() sarama.BalanceStrategy{
		"eager": sarama.NewBalanceStrategyRange, "cooperative": sarama.NewBalanceStrategyCooperativeSticky,
	} {
		t.Run(name, func(t *testing.T) {
			l := newTopic(t, start(t), partitions)
			// A rebalance that waits for a handler must outlast the test's patience.
			l.group.Sarama.Consumer.Group.Rebalance.Timeout = time.Hour
			test(l, func(before func(message) error) func() {
				l.group.Sarama = new(*l.group.Sarama)
				l.group.Sarama.Consumer.Group.Rebalance.GroupStrategies = []sarama.BalanceStrategy{newStrategy()}
				return l.consume(before)
			})
		})
	}
}

// A fetchWatch is an interceptor that notes how far each of two partitions was fetched.
type fetchWatch [2]atomic.Int64

func (w *fetchWatch) OnConsume(m message) { w[m.Partition].Store(m.Offset + 1) }

// A backlog is full with 8 of these.
const largeSize, fullBacklog = 512 << 10, 8

// produceLarge sends that many large messages, each in a batch of its own, and returns their ids.
func (l *topic) produceLarge(partition int32, count int) (ids []string) {
	producer, err := kgo.NewClient(kafkatest.Seeds(l.Addr), kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerBatchCompression(kgo.NoCompression()))
	must(l, err)
	defer producer.Close()
	for range count {
		id := rand.Text()
		ids = append(ids, id)
		must(l, producer.ProduceSync(l.Context(), &kgo.Record{Topic: l.ID, Partition: partition, Key: make([]byte, largeSize), Value: []byte(id)}).FirstErr())
	}
	return ids
}

// newGate returns a channel that is closed by open, or when the test ends.
func (l *topic) newGate() (opened <-chan struct{}, open func()) {
	ctx, open := context.WithCancel(l.Context())
	return ctx.Done(), open
}

func TestAFullPartitionIsPausedAndHoldsUpNoOther(t *testing.T) {
	const count = 6 * fullBacklog
	l := newTopic(t, start(t), 2)
	ids := l.produceLarge(0, count)
	var fetched fetchWatch
	l.group.Sarama.Consumer.Interceptors = []sarama.ConsumerInterceptor{&fetched}
	opened, open := l.newGate()
	l.consume(func(m message) error {
		if m.Partition == 0 {
			<-opened
		}
		return nil
	})
	l.Await("a full backlog", func() bool { return fetched[0].Load() >= fullBacklog })
	// Each of these takes a fetch, which would also bring more of a partition that is not paused.
	for i := range count / 2 {
		l.Produce(1, fmt.Sprint("beside", i))
		l.Ran.Await(t, fmt.Sprint("beside", i))
	}
	if got := fetched[0].Load(); got > 4*fullBacklog {
		t.Errorf("it has fetched %d messages", got)
	}
	open()
	l.Ran.Await(t, ids...)
	l.AwaitCommit(0, count)
}

// Both partitions are paused, and have a handler running. One of them leaves, and comes back.
func TestARebalanceWaitsForNeitherAHandlerNorAFullBacklog(t *testing.T) {
	const count = 5 * fullBacklog
	inEachProtocol(t, 2, func(l *topic, join func(func(message) error) func()) {
		ids := append(l.produceLarge(0, count), l.produceLarge(1, count)...)
		var first, second fetchWatch
		var next [2]atomic.Int64
		opened, open := l.newGate()
		inOrder := func(m message) error {
			<-opened
			if turn := next[m.Partition].Add(1) - 1; turn != m.Offset {
				l.Errorf("in partition %d, run %d has offset %d", m.Partition, turn, m.Offset)
			}
			return nil
		}
		l.group.Sarama.Consumer.Interceptors = []sarama.ConsumerInterceptor{&first}
		join(inOrder)
		l.Await("full backlogs", func() bool { return min(first[0].Load(), first[1].Load()) >= fullBacklog })
		time.Sleep(time.Second) // after which a full partition is paused

		l.group.Sarama = new(*l.group.Sarama)
		l.group.Sarama.Consumer.Interceptors = []sarama.ConsumerInterceptor{&second}
		stop := join(inOrder)
		l.Await("the second member to get a partition", func() bool { return second[0].Load()+second[1].Load() > 0 })
		stop()
		open()
		l.Ran.Await(l.T, ids...)
		l.AwaitCommit(0, count)
		l.AwaitCommit(1, count)
	})
}

func TestARebalanceCommitsWhatIsDone(t *testing.T) {
	inEachProtocol(t, 2, func(l *topic, join func(func(message) error) func()) {
		l.group.Sarama.Consumer.Offsets.AutoCommit.Interval = time.Hour
		var running sync.WaitGroup
		running.Add(2)
		opened, open := l.newGate()
		defer open()
		for partition := range int32(2) {
			l.Produce(partition, fmt.Sprint("done", partition), fmt.Sprint("running", partition))
		}
		join(func(m message) error {
			if m.Offset == 1 {
				running.Done()
				<-opened
			}
			return nil
		})
		running.Wait()
		join(nil)
		l.Await("a commit", func() bool { return l.CommitIs(0, 1) == nil || l.CommitIs(1, 1) == nil })
	})
}

func TestAShutdownCommitsTheHandlerThatItWaitsFor(t *testing.T) {
	inEachProtocol(t, 1, func(l *topic, join func(func(message) error) func()) {
		l.group.Sarama.Consumer.Offsets.AutoCommit.Interval = time.Hour
		l.Produce(0, "running")
		var began atomic.Bool
		opened, open := l.newGate()
		stop := join(func(message) error {
			began.Store(true)
			<-opened
			return nil
		})
		l.Await("the handler", began.Load)
		time.AfterFunc(time.Second, open) // by then a member that did not wait has left
		stop()
		must(l, l.CommitIs(0, 1))
	})
}

func TestOrderThroughRebalances(t *testing.T) {
	const partitions, count = 3, 150
	inEachProtocol(t, partitions, func(l *topic, join func(func(message) error) func()) {
		ids := brokertest.IDs(partitions * count)
		for partition := range int32(partitions) {
			l.Produce(partition, ids[partition*count:][:count]...)
		}
		var next [partitions]atomic.Int64
		var rebalanced atomic.Bool
		joinAndWork := func() (stop func()) {
			var hasWorked atomic.Bool
			stop = join(func(m message) error {
				hasWorked.Store(true)
				if m.Offset == count-1 && !rebalanced.Load() {
					return errStuck // so that there is work for each member
				}
				if turn := next[m.Partition].Add(1) - 1; turn != m.Offset {
					l.Errorf("in partition %d, run %d has offset %d", m.Partition, turn, m.Offset)
				}
				time.Sleep(15 * time.Millisecond)
				return nil
			})
			l.Await("a new member to work", hasWorked.Load)
			return stop
		}
		joinAndWork()
		for range 2 {
			stop := joinAndWork()
			stop()
		}
		rebalanced.Store(true)
		l.Ran.Await(l.T, ids...)
	})
}
