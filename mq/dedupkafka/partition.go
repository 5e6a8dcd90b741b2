package dedupkafka

import (
	"context"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup/mq"
)

// A partition has a worker and a stream for as long as it has a backlog. The member's lock guards its fields.
type partition struct {
	topicPartition
	stop    context.CancelFunc
	changed chan struct{} // wakes the worker

	backlog []entry // from the first record that is not finished
	bytes   int     // of those records
	fetches int     // that brought them

	// These are for throttle.
	paused        bool
	slow          bool      // the records of its latest fetch took longer than fetchWait
	lastFetchDone time.Time // when those records were done

	// These count records from the worker's start, as the stream's indexes do.
	passed   int64 // have left the backlog
	added    int64 // have gone to the stream
	outdated int64 // came before a rewind, and so must not be marked

	unfinished int64 // all offsets below this are done
}

// An entry is a record in a backlog. It has its own copy of what a DeadLetter may overwrite.
type entry struct {
	record    *kgo.Record // nil once the stream has it
	next      kgo.EpochOffset
	bytes     int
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
		e := entry{record: r, next: positionAfter(r), bytes: sizeOf(r), endsFetch: i == len(fetched)-1}
		p.backlog = append(p.backlog, e)
		p.bytes += e.bytes
	}
	p.fetches++
	m.noteChange(p)
}

// noteChange follows each change of a backlog. It needs m.mu.
func (m *member) noteChange(p *partition) {
	wake(p.changed)
	m.resumeIfRoomy(p)
}

func wake(waiter chan<- struct{}) {
	select {
	case waiter <- struct{}{}:
	default:
	}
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
	for room := stream.Room(); room > 0; room = stream.Room() {
		deliveries, more := m.next(p, room)
		if !more {
			return
		}
		if len(deliveries) > 0 {
			stream.Add(deliveries...)
			continue
		}
		select {
		case <-p.changed:
		case <-ctx.Done():
		}
	}
}

// next returns up to room records that the stream has not had yet, and reports false if the worker is to end.
func (m *member) next(p *partition, room int) (deliveries []mq.Delivery[*kgo.Record], more bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.partitions[p.topicPartition] != p {
		return nil, false
	}
	if len(p.backlog) == 0 {
		delete(m.partitions, p.topicPartition)
		return nil, false
	}
	waiting := p.backlog[p.added-p.passed:]
	deliveries = make([]mq.Delivery[*kgo.Record], min(len(waiting), room))
	for i := range deliveries {
		r := waiting[i].record
		waiting[i].record = nil
		deliveries[i] = mq.Delivery[*kgo.Record]{Message: r, Source: p.topic, ID: idOf(r)}
	}
	p.added += int64(len(deliveries))
	return deliveries, true
}

// mark lets the commit pass the record with the stream's index last, unless the partition was revoked or rewound meanwhile.
func (m *member) mark(p *partition, last int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.partitions[p.topicPartition] != p {
		return
	}
	finished := p.backlog[:last+1-p.passed]
	p.backlog = p.backlog[len(finished):]
	p.passed = last + 1
	for _, e := range finished {
		p.bytes -= e.bytes
		if e.endsFetch {
			p.noteFetchDone()
		}
	}
	if p.passed > p.outdated {
		next := finished[len(finished)-1].next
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

const (
	// fetchWait is how long a fetch stays open, and so the most that a pause can cost.
	fetchWait = 500 * time.Millisecond
	// fullBytes bounds a backlog of large records, which Prefetch alone would not.
	fullBytes = 4 << 20
)

// noteFetchDone is called when the last record of a fetch leaves the backlog.
func (p *partition) noteFetchDone() {
	now := time.Now()
	p.fetches--
	p.slow = now.Sub(p.lastFetchDone) > fetchWait
	p.lastFetchDone = now
}

// isFull is false for a backlog of one fetch, so that there is work while the next fetch is on its way. It needs m.mu.
func (m *member) isFull(p *partition) bool {
	return p.fetches >= 2 && (len(p.backlog) >= m.consumer.Config().Prefetch || p.bytes >= fullBytes)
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
	wake(m.roomFreed)
	if p.paused {
		p.paused = false
		m.client.ResumeFetchPartitions(p.asMap())
	}
}
