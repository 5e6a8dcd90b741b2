package redis

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/patch"
	"github.com/dedup/dedup/internal/recent"
)

// This file remembers writes, and makes them again on a new incarnation. Package recent decides which of them were lost.

// chunkTimeout limits one round trip of a restoration, which may carry some megabytes.
const chunkTimeout = 10 * time.Second

// startRestoring restores this process's writes in the background, and retries until that is done or another
// incarnation has taken over. The view of inc must have been stored already.
func (p *primary) startRestoring(inc *incarnation) {
	if inc.restoration == nil {
		return
	}
	s := p.store
	hasBegun := false
	s.repeat(0, func(ctx context.Context) (time.Duration, error) {
		s.awaitHandover()
		if p.view.Load().incarnation != inc {
			return 0, errStop
		}
		if !hasBegun {
			if err := p.beginGrace(ctx, inc); err != nil {
				return pollAfterFailure, err
			}
			hasBegun = true
		}
		tally, err := inc.restoration.All(ctx, func(key string) bool { return p.serves(ctx, key) })
		if err != nil {
			return pollAfterFailure, err
		}
		close(inc.restored)
		if inc.hasLostData || tally != (recent.Tally{}) {
			s.listeners.report(backend.Loss{Began: inc.began, Restored: tally.Restored, Failed: tally.Failed})
		}
		return 0, errStop
	})
}

// beginGrace starts the grace period. It fails until the server takes calls, since no process can restore before then.
func (p *primary) beginGrace(ctx context.Context, inc *incarnation) error {
	s := p.store
	// A cluster's node answers INFO at once after a restart, and calls only some seconds later.
	if s.cluster != nil {
		err := p.sendRestoring(ctx, inc, []*storekit.Op{{Kind: storekit.Get, Key: *p.sampleKey.Load()}})
		inc.needsGrace = inc.needsGrace || goredis.IsClusterDownError(err)
		if err != nil {
			return err
		}
	}
	if !inc.needsGrace {
		return nil
	}
	inc.opensAt = time.Now().Add(grace)
	if inc.isSuccessor {
		ctx, cancel := context.WithTimeout(ctx, grace)
		defer cancel()
		s.announceRestart(ctx)
	}
	return nil
}

// awaitHandover returns when all writes that an earlier incarnation has answered are in the log.
func (s *Store) awaitHandover() {
	s.handover.Lock()
	defer s.handover.Unlock()
}

// sendRestoring is the [recent.Send] of an incarnation.
func (p *primary) sendRestoring(ctx context.Context, inc *incarnation, ops []*storekit.Op) error {
	v := p.view.Load()
	if v.incarnation != inc {
		return errReplaced
	}
	ctx, cancel := context.WithTimeout(ctx, chunkTimeout)
	defer cancel()
	namespaces := p.store.namespacesOf(ops, nil)
	if ops[0].Kind != storekit.Get {
		p.store.announceRestoring(ctx, namespaces)
	}
	p.exchange(ctx, prepareRoute(v, namespaces), ops)
	for _, op := range ops {
		// On a cluster, a key may also have gone to another node.
		if op.Err != nil && !isPermanent(op.Err) && p.serves(ctx, op.Key) {
			return op.Err
		}
	}
	return p.checkIncarnation(ctx, inc)
}

// isPermanent reports whether the server would refuse the same command again.
func isPermanent(err error) bool {
	return goredis.IsOOMError(err) || isForbidden(err) || goredis.HasErrorPrefix(err, "WRONGTYPE")
}

// remember puts a batch's writes into the log. It fails instead if another server has taken over since the batch was sent.
func (p *primary) remember(ctx context.Context, inc *incarnation, sent time.Time, ops []*storekit.Op) error {
	s := p.store
	s.handover.RLock()
	defer s.handover.RUnlock()
	if p.view.Load().incarnation != inc || !p.serves(ctx, ops[0].Key) {
		return errReplaced
	}
	if inc.restoration == nil {
		return nil
	}
	trip := recent.Trip{Server: inc.number, Sent: sent, Answered: time.Now()}
	for _, op := range ops {
		switch {
		case op.Err != nil || op.Kind == storekit.Fence:
		case op.Current == nil:
			s.recent.FoundAbsent(trip, op.Key)
		case bytes.Equal(op.Current, op.Value):
			s.rememberWrite(trip, op)
		default:
			s.recent.Found(trip, op.Key, op.Current)
		}
	}
	return nil
}

// rememberWrite is for a write whose value stands.
func (s *Store) rememberWrite(trip recent.Trip, op *storekit.Op) {
	// answer gives a write that was applied its own slice as Current. A retry that only found its value gets a copy.
	applied := &op.Current[0] == &op.Value[0]
	if op.Patch == nil {
		s.recent.Wrote(trip, op.Key, op.Value, op.TTL, applied)
		return
	}
	_, value := patch.Values(op.Patch)
	s.recent.WrotePieces(trip, op.Key, value, op.TTL, applied)
}

// OnLoss implements [backend.LossReporter].
func (s *Store) OnLoss(report func(backend.Loss)) (stop func()) { return s.listeners.add(report) }

// listeners holds the callbacks of the Guards that use a store.
type listeners struct {
	mu      sync.Mutex
	reports map[*func(backend.Loss)]struct{}
}

func (l *listeners) add(report func(backend.Loss)) (remove func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.reports == nil {
		l.reports = map[*func(backend.Loss)]struct{}{}
	}
	l.reports[&report] = struct{}{}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.reports, &report)
	}
}

func (l *listeners) report(loss backend.Loss) {
	l.mu.Lock()
	reports := slices.Collect(maps.Keys(l.reports))
	l.mu.Unlock()
	for _, report := range reports {
		(*report)(loss)
	}
}
