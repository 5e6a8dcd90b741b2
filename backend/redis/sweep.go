package redis

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

const (
	sweepEvery   = time.Second
	roundTimeout = 5 * time.Second
	// A round looks at up to indexesPerRound, and deletes up to keysPerIndex of each. If it finds
	// as many as busyRound, the next follows at once, and so the sweeper keeps up with any rate.
	indexesPerRound = 64
	keysPerIndex    = 256
	busyRound       = 64

	// draining is the notice once the server no longer evicts, and new records have a TTL again.
	draining = "draining"

	// dueScript answers nil for an index that is empty.
	dueScript = clock + `if call('ZCARD', KEYS[1]) == 0 then return false end
return call('ZRANGEBYSCORE', KEYS[1], '-inf', now - 1, 'LIMIT', 0, ARGV[1])`

	sweepScript = expire + `for i = 2, #KEYS do expire(KEYS[i], KEYS[1]) end
return 1`
)

// A sweeper deletes the expired records of one namespace. Calls do not wait for
// it: each ignores an expired record, and deletes it.
type sweeper struct {
	*namespace
	slot  int // the next one on a sharded server
	empty int // how many indexes in a row had no record, while the server evicted none
}

// useIndex has calls heed the namespace's index, and starts its sweeper unless that runs.
func (n *namespace) useIndex() {
	if !n.indexed.Load() && n.indexed.CompareAndSwap(false, true) {
		// Each process starts elsewhere, so that they share the work.
		w := &sweeper{namespace: n, slot: rand.IntN(slots)}
		n.store.repeat(0, w.round)
	}
}

func (w *sweeper) round(ctx context.Context) (pause time.Duration, err error) {
	ctx, cancel := context.WithTimeout(ctx, roundTimeout)
	defer cancel()
	s := w.store
	indexes, total := w.nextIndexes()
	commands := [][]any{{"get", w.notice()}}
	for _, index := range indexes {
		commands = append(commands, []any{"eval", dueScript, 1, index, keysPerIndex})
	}
	replies := s.runAll(ctx, commands)
	notice := replies[0]
	if err, _ := notice.(error); errors.Is(err, goredis.ErrClosed) {
		return 0, err
	}

	var sweeps [][]any
	found := 0
	for i, reply := range replies[1:] {
		w.empty++
		if reply != nil {
			w.empty = 0
		}
		if due, _ := reply.([]any); len(due) > 0 {
			sweeps = append(sweeps, append([]any{"eval", sweepScript, 1 + len(due), indexes[i]}, due...))
			found += len(due)
		}
	}
	hasSwept := slices.Contains(s.runAll(ctx, sweeps), any(int64(1)))

	switch {
	case slices.ContainsFunc(s.views(), func(v *view) bool { return v.eviction == evictsVolatile }):
		w.empty = 0
		w.protectIfDue(ctx, notice)
	case w.empty >= total && total == 1 && !w.isUnsharded(ctx):
		w.empty = 0
	case w.empty >= total:
		s.client.Del(ctx, w.notice())
		w.indexed.Store(false)
		return 0, errStop
	case notice != draining && s.evictsNowhere():
		s.client.Set(ctx, w.notice(), draining, 0)
	}
	if hasSwept && found >= busyRound {
		return 0, nil
	}
	return sweepEvery, nil
}

// isUnsharded asks the server, since no call may have shown it yet that a proxy has an index for each slot.
func (w *sweeper) isUnsharded(ctx context.Context) bool {
	err := w.store.client.Eval(ctx, "return 1", []string{indexName(w.prefix, 0), indexName(w.prefix, 1)}).Err()
	if isCrossSlot(err) {
		w.store.sharded.Store(true)
	}
	return err == nil
}

// evictsNowhere is false for a store that cannot tell or does not care, which must not contradict those that can.
func (s *Store) evictsNowhere() bool {
	isUnsure := func(v *view) bool { return v.info == nil }
	return !s.opts.AllowEviction && !slices.ContainsFunc(s.views(), isUnsure)
}

// nextIndexes also returns how many there are in all.
func (w *sweeper) nextIndexes() (indexes []string, total int) {
	if !w.store.sharded.Load() {
		return []string{indexName(w.prefix, 0)}, 1
	}
	for range indexesPerRound {
		indexes = append(indexes, indexName(w.prefix, w.slot))
		w.slot = (w.slot + 1) % slots
	}
	return indexes, slots
}
