package sim

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup/internal/record"
)

const (
	// meanGap between ordinary callers leaves the server mostly idle outside the bursts.
	meanGap = 40 * time.Millisecond
	// hotKeys is small, so that callers meet.
	hotKeys = 6
	// A Do key is done for good after one success, so the hot ones are replaced this often.
	hotKeyLife = 2 * time.Second
	// standingLocks are kept alive through each burst.
	standingLocks = 5
)

// A caller is one goroutine that uses one Guard. What it does depends only on the seed and its id.
type caller struct {
	*world
	id      uint64
	guard   int
	dice    dice
	arrived time.Duration

	kind            record.Kind // of the keys that it claims
	finishedKey     string      // of its Do, once hasFinishedWork is set
	unrecordedKeys  int         // of its batch, by the observer's word
	hasFinishedWork atomic.Bool
	holds           atomic.Pointer[[]*hold] // its latest; a batch has several
}

type callerKey struct{}

func callerOf(ctx context.Context) *caller {
	c, _ := ctx.Value(callerKey{}).(*caller)
	return c
}

// planArrivals schedules every caller but those that others start.
func (w *world) planArrivals() {
	d, id := newDice(w.seed, hashOf("arrivals")), uint64(0)
	arrive := func(at time.Duration, guard int, act func(*caller)) {
		id++
		w.startCaller(id, at, guard, act)
	}
	for at := time.Duration(0); at < lastArrival; at += d.duration(0, 2*meanGap) {
		arrive(at, d.below(w.guards), (*caller).doAnything)
	}
	for i, b := range w.bursts {
		for n := range standingLocks {
			arrive(b.start-d.duration(0, time.Second), d.below(w.guards), func(c *caller) {
				c.keepLock(c.patientContext(), fmt.Sprint("standing ", i, " ", n), 2*w.timeout+w.ttl)
			})
		}
		for n := 0; n < b.calls; {
			at, guard, key := d.duration(b.start, b.end), d.below(w.guards), fmt.Sprint("burst ", i, " ", n)
			// A double click puts two calls on one key into one batch.
			for range oneOf(&d, 1, 1, 1, 2) {
				n++
				arrive(at, guard, func(c *caller) { c.do(key, c.shortWhile(), 0) })
			}
		}
	}
	for i, crowd := range w.crowds {
		for n := range standingLocks {
			arrive(crowd.work.start, crowd.guard, func(c *caller) {
				c.keepLock(c.patientContext(), fmt.Sprint("beside crowd ", i, " ", n), 2*w.timeout)
			})
		}
		for range crowd.calls {
			arrive(crowd.work.start+d.duration(0, time.Second/2), crowd.guard, func(c *caller) { c.doLarge(crowd) })
		}
	}
}

func (w *world) startCaller(id uint64, at time.Duration, guard int, act func(*caller)) {
	w.schedule(at, id, func() {
		w.running.Add(1)
		go func() {
			defer w.running.Add(-1)
			act(w.newCaller(id, guard))
		}()
	})
}

// newCaller takes the next Guard in place of one that has crashed, as a load balancer would.
func (w *world) newCaller(id uint64, guard int) *caller {
	if w.hasCrashed(guard, w.now()) {
		guard = (guard + 1) % w.guards
	}
	return &caller{world: w, id: id, guard: guard, dice: newDice(w.seed, id), kind: record.KindDo, arrived: w.now()}
}

// inspect shows the checks a key's live entry, or nil, in each server of the caller's Guard.
func (c *caller) inspect(key string, look func(*entry)) {
	for _, server := range c.serversOf[c.guard] {
		c.servers[server].inspect(record.PrefixOf("dedup").Key(c.kind, key), look)
	}
}

func (c *caller) hasBothServers() bool { return len(c.serversOf[c.guard]) == 2 }

// startRivals starts a few callers at about the same time, on any Guards.
func (c *caller) startRivals(act func(*caller)) {
	for i := range 2 + c.dice.below(2) {
		c.startCaller(mix(mix(0, c.id), uint64(i)), c.now()+c.dice.duration(0, 2*c.latency), c.dice.below(c.guards), act)
	}
}
