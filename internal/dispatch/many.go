package dispatch

import "context"

// MaxBatch returns how many calls can share a round trip.
func (q *Queue) MaxBatch() int { return max(q.config.MaxBatch, 1) }

// DoAll is [Queue.Do] for many calls, which line up together and need no goroutine each.
// If they are Begun, on one server, and few and small enough for one batch, they go in one batch.
func (q *Queue) DoAll(ctx context.Context, ops []Op, terms Terms) []Reply {
	replies := make([]Reply, len(ops))
	if q.config.Apply != nil || q.closed.Load() || ctx.Err() != nil { // nothing has to wait
		for i, op := range ops {
			replies[i] = q.Do(ctx, op, terms)
		}
		return replies
	}
	shares := q.share(ctx, ops, terms, replies)
	for _, s := range shares {
		s.lane.enqueueAll(s.calls)
	}
	for _, s := range shares {
		for i, c := range s.calls {
			replies[s.indexes[i]] = s.lane.await(ctx, c)
		}
	}
	return replies
}

// A share is one server's part of a DoAll.
type share struct {
	lane    *lane
	calls   []*call
	indexes []int // of each call's reply
}

// share sorts ops by their servers, and answers those for which it finds none.
func (q *Queue) share(ctx context.Context, ops []Op, terms Terms, replies []Reply) (shares []*share) {
	byLane := map[*lane]*share{}
	for i := range ops {
		l := q.only
		if l == nil {
			if l, replies[i].Err = q.laneOf(ctx, ops[i].Key, terms); l == nil {
				continue
			}
		}
		s := byLane[l]
		if s == nil {
			s = &share{lane: l, calls: make([]*call, 0, len(ops)-i), indexes: make([]int, 0, len(ops)-i)}
			byLane[l], shares = s, append(shares, s)
		}
		s.calls, s.indexes = append(s.calls, l.newCall(ctx, &ops[i], &terms)), append(s.indexes, i)
	}
	return shares
}

func (l *lane) enqueueAll(calls []*call) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if calls[0].Priority == Begun && len(calls) <= l.queue.config.MaxBatch {
		l.keepTogether(calls)
	}
	for _, c := range calls {
		if err := l.lineUp(c); err != nil {
			c.settle(err)
		}
	}
	l.start(l.launch())
}

// keepTogether gives calls neighbouring places in one line. That is the line of bulk writes if any of them is one.
func (l *lane) keepTogether(calls []*call) {
	bulkBytes := 0
	for _, c := range calls {
		bulkBytes += c.bulkBytes
	}
	for i, c := range calls {
		l.serial++
		c.serial, c.followers = l.serial, len(calls)-1-i
		c.bulkBytes = min(bulkBytes, maxBytes)
	}
}
