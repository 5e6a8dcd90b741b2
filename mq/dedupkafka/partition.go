package dedupkafka

import (
	"context"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/internal/kafka"
)

// A partition has a worker and a stream for as long as it has a backlog. The member's lock guards its fields.
type partition struct {
	topicPartition
	stop    context.CancelFunc
	changed chan struct{} // wakes the worker

	backlog kafka.Backlog[*kgo.Record, position]
	fetches int // that brought its records

	// These are for throttle.
	paused        bool
	slow          bool      // the records of its latest fetch took longer than fetchWait
	lastFetchDone time.Time // when those records were done

	outdated   int64 // the records with lower indexes in the stream came before a rewind, and so must not be marked
	unfinished int64 // all offsets below this are done
}

// A position is where a record ends.
type position struct {
	next      kgo.EpochOffset
	endsFetch bool
}

func sizeOf(r *kgo.Record) int {
	size := len(r.Key) + len(r.Value)
	for _, h := range r.Headers {
		size += len(h.Key) + len(h.Value)
	}
	return size
}

// enqueue adds the records of a fetch to a partition's backlog, and starts a worker if there is none. It needs m.mu.
func (m *member) enqueue(ctx context.Context, at topicPartition, fetched []*kgo.Record) {
	m.fetchedTo[at] = positionAfter(fetched[len(fetched)-1])
	p := m.partitions[at]
	if p == nil {
		// Without a commit, a group that starts at the end would skip this record after a restart.
		m.client.MarkCommitOffsets(at.with(positionOf(fetched[0])))
		ctx, stop := context.WithCancel(ctx)
		p = &partition{
			topicPartition: at,
			stop:           stop,
			changed:        make(chan struct{}, 1),
			lastFetchDone:  time.Now(),
			unfinished:     fetched[0].Offset,
		}
		m.partitions[at] = p
		m.workers.Go(func() { m.work(ctx, p) })
	}
	for i, r := range fetched {
		end := position{next: positionAfter(r), endsFetch: i == len(fetched)-1}
		delivery := mq.Delivery[*kgo.Record]{Message: r, Source: at.topic, ID: headers.ID(r.Headers)}
		p.backlog.Add(delivery, kafka.Entry[position]{Position: end, Bytes: sizeOf(r)})
	}
	p.fetches++
	m.noteChange(p)
}

// noteChange follows each change of a backlog. It needs m.mu.
func (m *member) noteChange(p *partition) {
	kafka.Wake(p.changed)
	m.resumeIfRoomy(p)
}

// work feeds a partition's backlog to a stream, until the backlog is empty or the partition is taken away.
func (m *member) work(ctx context.Context, p *partition) {
	defer p.stop()
	stream := m.consumer.Open(ctx, mq.Broker[*kgo.Record]{
		Fail: m.fail,
		Commit: func(last mq.Settlement[*kgo.Record]) error {
			m.mark(p, last.Index)
			return nil
		},
	})
	defer stream.Close()
	kafka.Feed(ctx, stream, p.changed, func(room int) ([]mq.Delivery[*kgo.Record], bool) { return m.next(p, room) })
}

// next returns up to room records that the stream has not had yet, and reports false if the worker is to end.
func (m *member) next(p *partition, room int) (deliveries []mq.Delivery[*kgo.Record], more bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.partitions[p.topicPartition] != p {
		return nil, false
	}
	if p.backlog.Len() == 0 {
		delete(m.partitions, p.topicPartition)
		return nil, false
	}
	return p.backlog.Take(room), true
}

// mark lets the commit pass the record with the stream's index last, unless the partition was revoked or rewound meanwhile.
func (m *member) mark(p *partition, last int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.partitions[p.topicPartition] != p {
		return
	}
	finished := p.backlog.Pass(last)
	for _, entry := range finished {
		if entry.Position.endsFetch {
			p.noteFetchDone()
		}
	}
	if last >= p.outdated {
		next := finished[len(finished)-1].Position.next
		p.unfinished = next.Offset
		m.client.MarkCommitOffsets(p.with(next))
	}
	m.noteChange(p)
}

// The rest of this file keeps each partition's backlog bounded.
//
// To pause a partition has a price. The client throws away what it has fetched ahead, and once
// it is resumed, the partition waits for the fetch that is open for the idle ones. So if a full
// backlog is shrinking fast, the poll loop waits for it instead.

// fetchWait is how long a fetch stays open, and so the most that a pause can cost.
const fetchWait = 500 * time.Millisecond

// noteFetchDone is called when the last record of a fetch leaves the backlog.
func (p *partition) noteFetchDone() {
	now := time.Now()
	p.fetches--
	p.slow = now.Sub(p.lastFetchDone) > fetchWait
	p.lastFetchDone = now
}

// isFull is false for a backlog of one fetch, so that there is work while the next fetch is on its way. It needs m.mu.
func (m *member) isFull(p *partition) bool {
	return p.fetches >= 2 && (p.backlog.Len() >= m.consumer.Config().Prefetch || p.backlog.Bytes() >= kafka.FullBytes)
}

// throttle returns when each partition has room for another fetch, or is paused.
func (m *member) throttle(ctx context.Context) {
	var timeout <-chan time.Time
	for {
		anyLeftFull := m.pauseFull(func(p *partition) bool { return p.slow })
		if !anyLeftFull {
			return
		}
		if timeout == nil {
			timeout = time.After(fetchWait)
		}
		select {
		case <-m.roomFreed:
		case <-timeout:
			m.pauseFull(func(*partition) bool { return true })
			return
		case <-ctx.Done():
			return
		}
	}
}

// pauseFull pauses those full partitions that shouldPause picks, and reports whether it has left out any.
func (m *member) pauseFull(shouldPause func(*partition) bool) (anyLeftFull bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range m.partitions {
		if p.paused || !m.isFull(p) {
			continue
		}
		if shouldPause(p) {
			p.paused = true
			m.client.PauseFetchPartitions(p.asMap())
		} else {
			anyLeftFull = true
		}
	}
	return anyLeftFull
}

// resumeIfRoomy lets fetching go on if a partition's backlog has room. It needs m.mu.
func (m *member) resumeIfRoomy(p *partition) {
	if m.isFull(p) {
		return
	}
	kafka.Wake(m.roomFreed)
	if p.paused {
		p.paused = false
		m.client.ResumeFetchPartitions(p.asMap())
	}
}
