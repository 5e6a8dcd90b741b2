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

// Send answers a batch on the server that is being restored. If it returns an error, the batch should
// be tried again. If an operation has an error of its own, another try would fail too.
type Send func(ctx context.Context, ops []*storekit.Op) error

// A Restoration brings one server up to date with a [Log].
type Restoration struct {
	log    *Log
	server Server
	send   Send

	// lock is held while a chunk is restored, and guards the fields below. Without it, a claim could be restored
	// just after its release. It is a channel so that a context can end the wait for it.
	lock chan struct{}
	// survivedUntil has, for each earlier server, a time before which all that it acknowledged has survived.
	survivedUntil map[Server]time.Duration
	tally         Tally
}

// A Tally counts the writes that a server had lost.
type Tally struct{ Restored, Failed int }

// Restoration begins the restoration of a server that has taken the place of others.
func (l *Log) Restoration(server Server, send Send) *Restoration {
	return &Restoration{log: l, server: server, send: send, lock: make(chan struct{}, 1), survivedUntil: map[Server]time.Duration{}}
}

// All restores the keys that the server serves. After an error it can be called again, and goes on.
func (r *Restoration) All(ctx context.Context, serves func(key string) bool) (Tally, error) {
	writes := slices.DeleteFunc(r.list(), func(w *write) bool { return !serves(w.key) })
	for len(writes) > 0 {
		count, size := 0, 0
		for count < min(len(writes), maxChunk) && size < maxChunkBytes {
			size += writes[count].size
			count++
		}
		if err := r.restore(ctx, writes[:count]); err != nil {
			return Tally{}, err
		}
		writes = writes[count:]
	}
	r.lock <- struct{}{}
	defer func() { <-r.lock }()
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

// list returns the writes that other servers have answered. The newest come first, since they are the likeliest to be
// lost and to be asked for. Deletions come last, so that a key is not released before its steps are restored.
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

// A check holds the next operation for one write: first a read, and then repairs until the server has that write or a later one.
type check struct {
	*write
	op storekit.Op
}

// restore reads each key, and then writes until the right value stands.
func (r *Restoration) restore(ctx context.Context, writes []*write) error {
	select {
	case r.lock <- struct{}{}:
		defer func() { <-r.lock }()
	case <-ctx.Done():
		return ctx.Err()
	}
	checks := r.firstChecks(writes)
	for len(checks) > 0 {
		ops := make([]*storekit.Op, len(checks))
		for i, c := range checks {
			ops[i] = &c.op
		}
		if err := r.send(ctx, ops); err != nil {
			return err
		}
		checks = r.nextChecks(checks)
	}
	return nil
}

// firstChecks returns a read for each write that may have been lost.
func (r *Restoration) firstChecks(writes []*write) (checks []*check) {
	r.log.mu.Lock()
	defer r.log.mu.Unlock()
	for _, w := range writes {
		if !r.isInDoubt(w) {
			continue
		}
		// A key that the earlier server itself lacked was deleted on purpose, and a task that it did not list was closed.
		switch {
		case !r.log.isKnownAbsent(w):
		case w.isOpenTask:
			r.log.remove(w)
		default:
			w.deleted = true
		}
		w.absentAt = 0
		r.adoptIfSurvived(w)
		if r.isInDoubt(w) {
			checks = append(checks, &check{w, storekit.Op{Kind: storekit.Get, Key: w.key}})
		}
	}
	return checks
}

// isInDoubt reports whether w is still in the log, and the new server may lack it. It needs the log's lock.
func (r *Restoration) isInDoubt(w *write) bool { return w.queue != nil && w.server != r.server }

// adoptIfSurvived assigns w to the new server if it is in the prefix that is known to have survived. It needs the log's lock.
func (r *Restoration) adoptIfSurvived(w *write) {
	if r.isInDoubt(w) && !w.deleted && w.answered < r.survivedUntil[w.server] {
		w.server = r.server
	}
}

// nextChecks is given checks that have been answered, and returns those that still need a write.
func (r *Restoration) nextChecks(checks []*check) (open []*check) {
	r.log.mu.Lock()
	defer r.log.mu.Unlock()
	for _, c := range checks {
		// Behind a proxy, the last writes may have gone to the new server before it was noticed.
		c.marksPrefix = c.marksPrefix && !c.deleted && c.answered < r.log.aliveAt[c.server]
		if c.op.Err == nil && c.marksPrefix && bytes.Equal(c.op.Current, c.value()) {
			r.survivedUntil[c.server] = max(r.survivedUntil[c.server], c.sent)
			c.server = r.server
		}
	}
	now := time.Since(r.log.began)
	for _, c := range checks {
		r.adoptIfSurvived(c.write)
		if !r.isInDoubt(c.write) {
			continue
		}
		if c.isOpenTask && c.op.Current == nil && r.log.mayHaveBeenClosed(c.write, now) {
			r.log.remove(c.write)
			continue
		}
		// A repair writes the value out of its original order, so its survival will prove nothing.
		c.marksPrefix = false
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
		c.server = r.server
		c.answered = now
		if c.isOpenTask && bytes.Equal(c.op.Current, c.value()) {
			r.log.confirm(c.write, now)
		}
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
	if w.earliestExpiry <= now || bytes.Equal(standing, w.value()) {
		return op, false
	}
	op.Value = w.value()
	op.TTL = w.ttlAt(now)
	if standing == nil {
		op.Kind = storekit.Create
		return op, true
	}
	op.Kind = storekit.Swap
	return op, record.Outranks(w.value(), standing, r.log.holdsClaim(w.key, now))
}
