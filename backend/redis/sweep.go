package redis

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/internal/record"
)

const (
	sweepEvery   = time.Second
	roundTimeout = 5 * time.Second
	// A round looks at up to indexesPerRound, and deletes up to keysPerIndex of each. If it finds
	// as many as busyRound, the next follows at once, and so the sweeper keeps up with any rate.
	indexesPerRound = 64
	keysPerIndex    = 256
	busyRound       = 64

	// The notice has one of these values.
	allProtected = "protected" // the records from before the index are in it too
	draining     = "draining"  // the server no longer evicts, and new records have a TTL again

	// dueScript answers nil for an index that is empty.
	dueScript = clock + `if call('ZCARD', KEYS[1]) == 0 then return false end
return call('ZRANGEBYSCORE', KEYS[1], '-inf', now - 1, 'LIMIT', 0, ARGV[1])`

	sweepScript = expire + `for i = 2, #KEYS do expire(KEYS[i], KEYS[1]) end
return 1`

	// The ZREM lets the script write on a full server.
	protectScript = clock + `local ttl = call('PTTL', KEYS[1])
if ttl < 0 then return 0 end
call('ZREM', KEYS[2], '')
call('ZADD', KEYS[2], now + ttl, KEYS[1])
return call('PERSIST', KEYS[1])`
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
		if notice != allProtected {
			w.startProtecting(ctx)
		}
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

const (
	scanPage  = 1000
	scanPause = 10 * time.Millisecond
	scanLease = 10 * time.Second
)

// startProtecting moves the records that have a TTL into the index: those from before the server began to
// evict, and those of earlier releases. That reads the name of every key, so one process does it for all.
func (n *namespace) startProtecting(ctx context.Context) {
	s, lock := n.store, n.prefix+"protecting"
	if s.client.Do(ctx, "set", lock, "1", "nx", "px", millis(scanLease)).Val() != "OK" {
		return
	}
	go func() {
		ctx := s.background
		var err error
		if s.cluster == nil {
			err = n.protectAll(ctx, s.client, lock)
		} else {
			err = s.cluster.ForEachMaster(ctx, func(ctx context.Context, node *goredis.Client) error { return n.protectAll(ctx, node, lock) })
		}
		if err == nil || isWithheld(err) || isForbidden(err) {
			s.client.Set(ctx, n.notice(), allProtected, 0)
			s.client.Del(ctx, lock)
		}
	}()
}

func (n *namespace) protectAll(ctx context.Context, server goredis.Cmdable, lock string) error {
	s := n.store
	for cursor := uint64(0); ; {
		keys, next, err := server.Scan(ctx, cursor, n.prefix+"?:*", scanPage).Result()
		if err != nil {
			return err
		}
		commands := [][]any{{"set", lock, "1", "px", millis(scanLease)}}
		for _, key := range keys {
			if record.IsStored(key) {
				commands = append(commands, []any{"eval", protectScript, 2, key, s.indexOf(key)})
			}
		}
		for _, reply := range s.runAll(ctx, commands)[1:] {
			if err, failed := reply.(error); failed {
				return err
			}
		}
		cursor = next
		if cursor == 0 || !sleep(ctx, scanPause) {
			return ctx.Err()
		}
	}
}
