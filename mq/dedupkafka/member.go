package dedupkafka

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup/mq"
)

// A member gives each of its partitions a worker. The poll loop never waits for one,
// so a stuck partition stops neither the others nor a rebalance.
type member struct {
	consumer *mq.Consumer[*kgo.Record]
	log      *slog.Logger
	workers  sync.WaitGroup

	mu         sync.Mutex // also orders pauses, resumptions and marks against a revocation
	partitions map[place]*partition
}

type place struct {
	topic  string
	number int32
}

func (p place) asMap() map[string][]int32 { return map[string][]int32{p.topic: {p.number}} }

// A partition has a worker for as long as it has a backlog.
type partition struct {
	place
	backlog [][]*kgo.Record // the first batch is being worked on
	stop    context.CancelFunc
}

// dispatch queues all that was fetched, since the client does not return a record twice.
func (m *member) dispatch(ctx context.Context, client *kgo.Client, fetches kgo.Fetches) {
	fetches.EachError(func(topic string, number int32, err error) {
		if ctx.Err() == nil {
			m.log.WarnContext(ctx, "dedup: cannot fetch from Kafka", "source", topic, "partition", number, "error", err)
		}
	})
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, fetch := range fetches {
		for _, topic := range fetch.Topics {
			for _, fetched := range topic.Partitions {
				for _, r := range fetched.Records {
					r.Context = context.WithValue(cmp.Or(r.Context, context.Background()), topicIDKey{}, topic.TopicID)
				}
				if len(fetched.Records) > 0 {
					m.enqueue(ctx, client, place{topic.Topic, fetched.Partition}, fetched.Records)
				}
			}
		}
	}
}

// enqueue needs m.mu.
func (m *member) enqueue(ctx context.Context, client *kgo.Client, at place, batch []*kgo.Record) {
	if p := m.partitions[at]; p != nil {
		p.backlog = append(p.backlog, batch)
		client.PauseFetchPartitions(at.asMap())
		return
	}
	// Without a commit, a group that starts at the end would skip this record after a restart.
	client.MarkCommitOffsets(map[string]map[int32]kgo.EpochOffset{at.topic: {at.number: {Epoch: batch[0].LeaderEpoch, Offset: batch[0].Offset}}})
	ctx, stop := context.WithCancel(ctx)
	p := &partition{at, [][]*kgo.Record{batch}, stop}
	m.partitions[at] = p
	m.workers.Go(func() {
		defer stop()
		for ; batch != nil; batch = m.nextBatch(client, p) {
			for _, r := range batch {
				position := *r // a DeadLetter that produces r overwrites its topic, partition and offset
				if m.consumer.Process(ctx, mq.Delivery[*kgo.Record]{Message: r, Source: r.Topic, ID: idOf(r)}).Action == mq.Redeliver {
					return
				}
				m.mark(client, p, &position)
			}
		}
	})
}

func (m *member) mark(client *kgo.Client, p *partition, done *kgo.Record) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.partitions[p.place] == p {
		client.MarkCommitRecords(done)
	}
}

// nextBatch returns nil if the worker is to end.
func (m *member) nextBatch(client *kgo.Client, p *partition) []*kgo.Record {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.partitions[p.place] != p {
		return nil
	}
	if p.backlog = slices.Delete(p.backlog, 0, 1); len(p.backlog) == 0 {
		delete(m.partitions, p.place)
		return nil
	}
	if len(p.backlog) == 1 {
		client.ResumeFetchPartitions(p.asMap())
	}
	return p.backlog[0]
}

// lost does not wait for a running handler. The next owner starts at or before its
// record, and waits for it there, so the order holds.
func (m *member) lost(_ context.Context, client *kgo.Client, gone map[string][]int32) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for topic, numbers := range gone {
		for _, number := range numbers {
			if p := m.partitions[place{topic, number}]; p != nil {
				p.stop()
				delete(m.partitions, p.place)
			}
		}
	}
	client.ResumeFetchPartitions(gone) // a pause would outlast the rebalance
}

func (m *member) revoked(ctx context.Context, client *kgo.Client, gone map[string][]int32) {
	m.lost(ctx, client, gone)
	m.commit(ctx, client)
}

func (m *member) commit(ctx context.Context, client *kgo.Client) {
	if err := client.CommitMarkedOffsets(ctx); err != nil {
		m.log.WarnContext(ctx, "dedup: offsets were not committed, and their records will come again", "error", err)
	}
}
