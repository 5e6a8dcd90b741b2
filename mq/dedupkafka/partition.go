package dedupkafka

import (
	"context"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup/mq"
)

// A partition has a worker and a stream for as long as it has a backlog. The member's lock guards its fields.
type partition struct {
	place
	stop    context.CancelFunc
	changed chan struct{} // wakes the worker

	backlog []entry // from the first record that is not finished
	bytes   int     // of those records
	fetches int     // that brought them
	flow

	// These count records from the worker's start, as the stream's indexes do.
	passed   int64 // have left the backlog
	added    int64 // have gone to the stream
	outdated int64 // came before a rewind, and so must not be marked

	unfinished int64 // all offsets below this are done
}

// An entry is a record in a backlog. It has its own copy of what a DeadLetter may overwrite.
type entry struct {
	record    *kgo.Record // nil once it is finished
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

// enqueue needs m.mu.
func (m *member) enqueue(ctx context.Context, at place, fetched []*kgo.Record) {
	m.fetchedTo[at] = positionAfter(fetched[len(fetched)-1])
	p := m.partitions[at]
	if p == nil {
		// Without a commit, a group that starts at the end would skip this record after a restart.
		m.client.MarkCommitOffsets(at.with(positionOf(fetched[0])))
		ctx, stop := context.WithCancel(ctx)
		p = &partition{place: at, stop: stop, changed: make(chan struct{}, 1), flow: flow{lastDone: time.Now()}, unfinished: fetched[0].Offset}
		m.partitions[at] = p
		m.workers.Go(func() { m.work(ctx, p) })
	}
	for i, r := range fetched {
		e := entry{record: r, next: positionAfter(r), bytes: sizeOf(r), endsFetch: i == len(fetched)-1}
		p.backlog, p.bytes = append(p.backlog, e), p.bytes+e.bytes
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

func (m *member) work(ctx context.Context, p *partition) {
	defer p.stop()
	stream := m.consumer.Open(ctx, mq.Broker[*kgo.Record]{Ordered: true, Fail: m.fail, Settle: func(settlements []mq.Settlement[*kgo.Record]) error {
		m.mark(p, settlements)
		return nil
	}})
	defer stream.Close()
	for ctx.Err() == nil {
		select {
		case <-p.changed:
		case <-ctx.Done():
			return
		}
		records, more := m.next(p)
		if !more {
			return
		}
		deliveries := make([]mq.Delivery[*kgo.Record], len(records))
		for i, r := range records {
			deliveries[i] = mq.Delivery[*kgo.Record]{Message: r, Source: p.topic, ID: idOf(r)}
		}
		stream.Add(deliveries...)
	}
}

// next returns the records that have come within Prefetch of the commit, and reports false if the worker is to end.
func (m *member) next(p *partition) (records []*kgo.Record, more bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.partitions[p.place] != p {
		return nil, false
	}
	if len(p.backlog) == 0 {
		delete(m.partitions, p.place)
		return nil, false
	}
	for _, e := range p.backlog[p.added-p.passed : min(len(p.backlog), m.consumer.Config().Prefetch)] {
		records = append(records, e.record)
	}
	p.added += int64(len(records))
	return records, true
}

// mark lets the commit move up to the first unfinished record, unless the partition was revoked or rewound meanwhile.
func (m *member) mark(p *partition, settlements []mq.Settlement[*kgo.Record]) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.partitions[p.place] != p {
		return
	}
	for _, s := range settlements {
		if s.Action != mq.Redeliver {
			p.backlog[s.Index-p.passed].record = nil
		}
	}
	before, last := p.passed, entry{}
	for len(p.backlog) > 0 && p.backlog[0].record == nil {
		last, p.backlog = p.backlog[0], p.backlog[1:]
		if p.passed, p.bytes = p.passed+1, p.bytes-last.bytes; last.endsFetch {
			p.fetches--
			p.noteFetchDone()
		}
	}
	if p.passed > max(before, p.outdated) {
		p.unfinished = last.next.Offset
		m.client.MarkCommitOffsets(p.with(last.next))
	}
	m.noteChange(p)
}
