package recent

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/record"
)

const (
	maxChunk      = 256
	maxChunkBytes = 1 << 20
)

// Send answers a batch on the server that is being restored. An error from it means that
// the batch should be tried again, and an operation's own error that this is of no use.
type Send func(ctx context.Context, ops []*storekit.Op) error

// A Restoration brings one server up to date with a [Log].
type Restoration struct {
	log    *Log
	server Server
	send   Send

	// turn is held while a chunk is restored, and guards the fields below. Without it, a claim
	// that is on its way back could arrive after its release.
	turn chan struct{}
	// survivedUntil has, for each earlier server, a time before which all that it acknowledged has survived.
	survivedUntil map[Server]time.Duration
	tally         Tally
}

// A Tally counts the writes that a server had lost.
type Tally struct{ Restored, Failed int }

// Restoration begins one for a server that has taken the place of others.
func (l *Log) Restoration(server Server, send Send) *Restoration {
	return &Restoration{log: l, server: server, send: send, turn: make(chan struct{}, 1), survivedUntil: map[Server]time.Duration{}}
}

// All restores the keys that the server serves. After an error it can be called again, and goes on.
func (r *Restoration) All(ctx context.Context, serves func(key string) bool) (Tally, error) {
	writes := slices.DeleteFunc(r.list(), func(w *write) bool { return !serves(w.key) })
	for len(writes) > 0 {
		count, size := 0, 0
		for ; count < min(len(writes), maxChunk) && size < maxChunkBytes; count++ {
			size += len(writes[count].value)
		}
		if err := r.restore(ctx, writes[:count]); err != nil {
			return Tally{}, err
		}
		writes = writes[count:]
	}
	r.turn <- struct{}{}
	defer func() { <-r.turn }()
	return r.tally, nil
}

// KeysOf restores the keys of ops ahead of the rest, so that running work need not wait for [Restoration.All].
func (r *Restoration) KeysOf(ctx context.Context, ops []*storekit.Op) error {
	var writes []*write
	r.log.mu.Lock()
	for _, op := range ops {
		if w := r.log.writes[op.Key]; w != nil && w.server != r.server {
			writes = append(writes, w)
		}
	}
	r.log.mu.Unlock()
	if len(writes) == 0 {
		return nil
	}
	return r.restore(ctx, writes)
}

// list puts the newest writes first, since they are the likeliest to be lost and to be asked for.
// Deletions go last, so that a key is not free before its steps are back.
func (r *Restoration) list() []*write {
	type ranked struct {
		*write
		rank time.Duration
	}
	r.log.mu.Lock()
	all := make([]ranked, 0, len(r.log.writes))
	for _, w := range r.log.writes {
		switch {
		case w.server == r.server:
		case w.deleted:
			all = append(all, ranked{w, -1})
		default:
			all = append(all, ranked{w, w.answered})
		}
	}
	r.log.mu.Unlock()

	slices.SortFunc(all, func(a, b ranked) int { return cmp.Compare(b.rank, a.rank) })
	writes := make([]*write, len(all))
	for i := range all {
		writes[i] = all[i].write
	}
	return writes
}

// A check follows one write until the server has it, or has something later.
type check struct {
	*write
	op storekit.Op
}

// restore reads each key, and then writes until the right value stands.
func (r *Restoration) restore(ctx context.Context, writes []*write) error {
	select {
	case r.turn <- struct{}{}:
		defer func() { <-r.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	for checks := r.reads(writes); len(checks) > 0; checks = r.repairs(checks) {
		ops := make([]*storekit.Op, len(checks))
		for i, c := range checks {
			ops[i] = &c.op
		}
		if err := r.send(ctx, ops); err != nil {
			return err
		}
	}
	return nil
}

func (r *Restoration) reads(writes []*write) (checks []*check) {
	r.log.mu.Lock()
	defer r.log.mu.Unlock()
	for _, w := range writes {
		// A key that the earlier server itself lacked was deleted on purpose.
		w.deleted = w.deleted || w.absentAt != 0 && w.absentAt < r.log.aliveAt[w.server]
		w.absentAt = 0
		if r.isInDoubt(w) {
			checks = append(checks, &check{w, storekit.Op{Kind: storekit.Get, Key: w.key}})
		}
	}
	return checks
}

// isInDoubt needs the log's lock. A write that has survived passes to the new server as it is.
func (r *Restoration) isInDoubt(w *write) bool {
	if w.queue == nil || w.server == r.server {
		return false
	}
	if !w.deleted && w.answered < r.survivedUntil[w.server] {
		w.server = r.server
		return false
	}
	return true
}

// repairs takes checks that have their answers, and returns those that need a write.
func (r *Restoration) repairs(checks []*check) (open []*check) {
	r.log.mu.Lock()
	defer r.log.mu.Unlock()
	for _, c := range checks {
		// Behind a proxy, the last writes may have gone to the new server before it was noticed.
		c.vouches = c.vouches && !c.deleted && c.answered < r.log.aliveAt[c.server]
		if c.op.Err == nil && c.vouches && bytes.Equal(c.op.Current, c.value) {
			r.survivedUntil[c.server] = max(r.survivedUntil[c.server], c.sent)
			c.server = r.server
		}
	}
	now := time.Since(r.log.began)
	for _, c := range checks {
		if !r.isInDoubt(c.write) {
			continue
		}
		// From here on the server may get the value out of its order.
		c.vouches = false
		if c.op.Err == nil {
			if repair, isNeeded := r.repair(c.write, c.op.Current, now); isNeeded {
				c.op = repair
				open = append(open, c)
				continue
			}
		}
		if c.op.Err != nil {
			r.tally.Failed++
		} else if c.op.Kind != storekit.Get {
			r.tally.Restored++
		}
		c.server, c.answered = r.server, now
	}
	return open
}

// repair returns the operation that puts w in the place of the standing value. It needs the log's lock.
func (r *Restoration) repair(w *write, standing []byte, now time.Duration) (_ storekit.Op, isNeeded bool) {
	op := storekit.Op{Key: w.key, Old: standing}
	if w.deleted {
		op.Kind = storekit.Delete
		return op, w.isDeletionOf(standing)
	}
	if w.earliestExpiry <= now || bytes.Equal(standing, w.value) {
		return op, false
	}
	op.Value, op.TTL = w.value, w.latestExpiry-now
	if standing == nil {
		op.Kind = storekit.Create
		return op, true
	}
	claim := r.log.writes[record.WorkKeyOf(w.key)]
	holdsClaim := claim != nil && !claim.deleted && now < claim.earliestExpiry && record.IsClaim(claim.value)
	op.Kind = storekit.Swap
	return op, record.Outranks(w.value, standing, holdsClaim)
}
