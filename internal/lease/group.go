package lease

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/record"
)

// A Group is the leases of one piece of work. They have the same terms, and one keeper.
//
// Each of its steps first sends one call for every lease, all together. A lease for which that does
// not simply succeed goes on by itself, as a lone one would, so the invariants hold for each.
type Group struct {
	leases   []*Lease
	keeper   *Keeper
	previous *Group // of the same keys in the previous store, during a move
}

// KeepAll starts one keeper for leases, of which there must be some, and returns the context for
// the work. To lose one of them cancels the work, and the others are still renewed.
func KeepAll(ctx context.Context, leases []*Lease) (context.Context, *Group) {
	g := &Group{leases: leases}
	g.keeper = &Keeper{held: g, lease: slices.MinFunc(leases, func(a, b *Lease) int { return a.start.Compare(b.start) })}
	if leases[0].previous != nil {
		ctx, g.previous = KeepAll(ctx, previousOf(leases))
		g.keeper.previous = g.previous.keeper
	}
	g.keeper.caller = leaseContext{Context: ctx, keeper: g.keeper} // with no lease, since no one fence could stand for them all
	work := g.keeper.begin()
	g.keeper.check()
	return work, g
}

func (g *Group) live() []*Lease { return slices.DeleteFunc(slices.Clone(g.leases), (*Lease).isOver) }

func (g *Group) left() time.Duration {
	if live := g.live(); len(live) > 0 {
		return time.Until(soonestExpiry(live))
	}
	return 0
}

func soonestExpiry(leases []*Lease) time.Time {
	soonest := leases[0].safeUntil()
	for _, l := range leases[1:] {
		if until := l.safeUntil(); until.Before(soonest) {
			soonest = until
		}
	}
	return soonest
}

func (g *Group) renew(a Attempt, ttl time.Duration) (held bool, failure error) {
	live := g.live()
	if len(live) == 0 {
		return false, nil
	}
	for i, err := range renewAll(a, live, ttl) {
		switch {
		case err == nil:
			held = true
		case errors.Is(err, ErrLost):
			live[i].Lose()
			g.keeper.lose(ErrLost)
		default:
			failure = err
		}
	}
	return held, failure
}

// renewAll returns, for each lease, nil, ErrLost or the store's failure.
func renewAll(a Attempt, leases []*Lease, ttl time.Duration) []error {
	ops, goals := make([]dispatch.Op, len(leases)), make([]time.Duration, len(leases))
	for i, l := range leases {
		goals[i], ops[i] = l.horizonIn(ttl), l.extension(ttl)
	}
	errs := make([]error, len(leases))
	var alone sync.WaitGroup
	for i, reply := range a.dueBy(soonestExpiry(leases)).doAll(ops) {
		switch l := leases[i]; {
		case reply.Err != nil:
			l.propose(0)
			errs[i] = reply.Err
		case !l.adopt(reply.Current):
			errs[i] = ErrLost
		case l.lastHorizon() < goals[i] || l.left() < leastUseful(ttl):
			alone.Go(func() {
				var held bool
				if held, errs[i] = l.tryExtend(a, goals[i], ttl); errs[i] == nil && !held {
					errs[i] = ErrLost
				}
			})
		}
	}
	alone.Wait()
	return errs
}

// An Ending says what becomes of one lease of a group.
type Ending struct {
	Tag    record.Tag // of its record, or 0 to release it
	Result []byte
	// Err is set by End: what [Lease.Record] or [Lease.Release] would have returned.
	Err error
}

// End records or releases each lease, and stops the keeper. It takes only the values of ctx.
//
// With inOrder, a batch of the store's size is sent only when the one before it has been answered.
// On a store that applies a batch as a whole, a crash then leaves the first records, and no gaps.
func (g *Group) End(ctx context.Context, endings []Ending, retention time.Duration, inOrder bool) {
	defer g.keeper.Stop()
	g.keeper.Finish()
	ctx = context.WithoutCancel(ctx)
	g.end(ctx, endings, retention, inOrder)
	if g.previous == nil {
		return
	}
	olds := make([]Ending, len(endings))
	for i, e := range endings {
		if !errors.Is(e.Err, errSuperseded) { // invariant 11
			olds[i] = Ending{Tag: e.Tag, Result: e.Result}
		}
	}
	g.previous.end(ctx, olds, retention, inOrder)
	for i, old := range olds {
		endings[i].Err = cmp.Or(endings[i].Err, old.Err)
	}
}

func (g *Group) end(ctx context.Context, endings []Ending, retention time.Duration, inOrder bool) {
	for from := 0; from < len(endings); {
		to := len(endings)
		if inOrder {
			to = min(to, from+g.keeper.lease.client.queue.MaxBatch())
		}
		endAll(ctx, g.leases[from:to], endings[from:to], retention)
		// A store that is down must not cost a timeout for each part.
		inOrder = inOrder && !slices.ContainsFunc(endings[from:to], func(e Ending) bool { return mayPass(e.Err) })
		from = to
	}
}

func endAll(ctx context.Context, leases []*Lease, endings []Ending, retention time.Duration) {
	c := leases[0].client
	ops := make([]dispatch.Op, len(leases))
	for i, l := range leases {
		if e := endings[i]; e.Tag == 0 {
			l.stopKeepers()
			ops[i] = dispatch.Op{Kind: dispatch.Delete, Key: l.key, Old: l.standing()}
		} else {
			ops[i] = l.recording(l.recordOf(e.Tag, e.Result), retention)
		}
	}
	var alone sync.WaitGroup
	for i, reply := range c.newAttempt(ctx, c.patience()).dueBy(soonestExpiry(leases)).doAll(ops) {
		switch l, e := leases[i], &endings[i]; {
		case reply.Err == nil && bytes.Equal(reply.Current, ops[i].Value) && !l.hasStrays:
			l.stopKeepers()
			c.watches.poke(l.key)
		case e.Tag == 0:
			alone.Go(func() { e.Err = l.release(ctx) })
		default:
			alone.Go(func() { e.Err = l.record(ctx, ops[i].Value, retention, nil) })
		}
	}
	alone.Wait()
}
