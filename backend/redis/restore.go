package redis

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/recent"
)

const (
	// grace is how long new calls leave a new server to the other processes. One of those may
	// take a second to connect again, and lookEvery to look.
	grace = 2 * time.Second
	// flagTTL is how long they go on waiting after the last write that any process has restored.
	flagTTL = time.Second
	// maxLoadTime is how long after its start a server may only just have loaded its data.
	maxLoadTime = 5 * time.Minute
	// maxPastLives is more than a proxy has shards.
	maxPastLives = 1024
	// chunkTimeout limits one round trip of a restoration, which may carry some megabytes.
	chunkTimeout = 10 * time.Second
)

var (
	errRestoring = errors.New("the server has restarted or been replaced, and its records are being restored (see restore_mb)")
	errReplaced  = errors.New("the server has been replaced")
)

// A life is a server from its start, or its promotion, until it ends. Only between two are writes lost.
//
// A new life takes only the calls of running work until three things are so: this process has
// restored its writes, the grace is over, and no other process has its flag up.
type life struct {
	id     string // empty if the server does not tell
	number recent.Server
	began  time.Time

	isSuccessor bool      // this store has known the life before it
	isForgetful bool      // it follows a restart without an append-only file
	needsGrace  bool      // other processes may have records to restore
	opensAt     time.Time // is read only once restored is closed

	restoration *recent.Restoration
	restored    chan struct{}
	isOpen      atomic.Bool // restored is closed, and opensAt has passed
	// unflagged has the namespaces in which no other process is restoring.
	unflagged table[*namespace, struct{}]

	// replicaIsAway is set from when a replica is late until one confirms again.
	replicaIsAway atomic.Bool
}

// lifeID changes at a restart and at a promotion, since a replica keeps its run_id but has had another's data.
func (i info) lifeID() string {
	if i["run_id"] == "" {
		return ""
	}
	return i["run_id"] + "/" + i["master_replid2"]
}

func (i info) uptime() time.Duration {
	return time.Duration(i.number("uptime_in_seconds")) * time.Second
}

// youthPause is how long a process that meets a server for the first time should wait, in case it has just
// restarted. The server may as well be new, so that takes at most half of the time that ctx has left.
func (s *Store) youthPause(ctx context.Context, server info) time.Duration {
	if server.lifeID() == "" {
		return 0
	}
	pause := grace - server.uptime()
	// The uptime includes the time that it took to load a snapshot, and INFO does not tell when that ended.
	if server.number("rdb_last_load_keys_loaded") > 0 && server.uptime() < maxLoadTime && !s.hasPausedAtOpen {
		pause = grace
	}
	if deadline, ok := ctx.Deadline(); ok {
		pause = min(pause, time.Until(deadline)/2)
	}
	return pause
}

// beginLife gives next a life of its own.
func (p *primary) beginLife(ctx context.Context, id string, last, next *view) {
	s := p.store
	l := &life{id: id, number: recent.Server(s.lives.Add(1)), began: time.Now(), restored: make(chan struct{})}
	next.life = l
	before := s.predecessorOf(next, last)
	l.isSuccessor = before != nil
	hasRestarted := l.isSuccessor && next.info.uptime() <= next.asked.Sub(before.asked)+time.Second
	if hasRestarted {
		// Its replica may be promoted at any moment, and would lack all that is written here meanwhile.
		next.replicas = before.replicas
		if !before.replicas.newSince.IsZero() && before.replicas.isLive {
			next.replicas.heardAt = before.asked // a new replica may have confirmed since
		}
		l.isForgetful = next.info["aof_enabled"] == "0"
	}
	if s.recent == nil || id == "" {
		l.isOpen.Store(true)
		return
	}
	if len(p.pastLives) < maxPastLives && !slices.Contains(p.pastLives, id) {
		p.pastLives = append(p.pastLives, id)
	}
	l.restoration = s.recent.Restoration(l.number, func(ctx context.Context, ops []*storekit.Op) error { return p.sendRestoring(ctx, l, ops) })
	if l.isSuccessor {
		l.needsGrace = hasRestarted || !next.wasReplicaOf(before) || !s.hasConfirmedAll(before)
	} else {
		l.needsGrace = p.wasLoading
		l.opensAt = l.began.Add(s.youthPause(ctx, next.info))
	}
}

// predecessorOf returns the last view of the server whose place next has taken, or nil.
// In a cluster, that may be another node.
func (s *Store) predecessorOf(next, last *view) *view {
	views := s.views()
	if i := slices.IndexFunc(views, next.wasReplicaOf); i >= 0 {
		return views[i]
	}
	if last == nil || last.life.id == "" {
		return nil
	}
	return last
}

func (v *view) wasReplicaOf(primary *view) bool {
	history := v.info["master_replid2"]
	return history != "" && history == primary.info["master_replid"]
}

// startRestoring follows the view that has made l the current life.
func (p *primary) startRestoring(l *life) {
	if l.restoration == nil {
		return
	}
	s, hasBegun := p.store, false
	s.repeat(0, func(ctx context.Context) (time.Duration, error) {
		s.awaitHandover()
		if p.view.Load().life != l {
			return 0, errStop
		}
		if !hasBegun {
			if err := p.beginGrace(ctx, l); err != nil {
				return lookAfterFailure, err
			}
			hasBegun = true
		}
		tally, err := l.restoration.All(ctx, func(key string) bool { return p.serves(ctx, key) })
		if err != nil {
			return lookAfterFailure, err
		}
		close(l.restored)
		if l.isForgetful || tally != (recent.Tally{}) {
			s.listeners.report(backend.Loss{Began: l.began, Restored: tally.Restored, Failed: tally.Failed})
		}
		return 0, errStop
	})
}

// beginGrace fails until the server takes calls, since no process can restore before that.
func (p *primary) beginGrace(ctx context.Context, l *life) error {
	s := p.store
	// A cluster's node answers INFO at once after a restart, and calls only some seconds later.
	if s.cluster != nil {
		err := p.sendRestoring(ctx, l, []*storekit.Op{{Kind: storekit.Get, Key: *p.sample.Load()}})
		l.needsGrace = l.needsGrace || goredis.IsClusterDownError(err)
		if err != nil {
			return err
		}
	}
	if !l.needsGrace {
		return nil
	}
	l.opensAt = time.Now().Add(grace)
	if l.isSuccessor {
		ctx, cancel := context.WithTimeout(ctx, grace)
		defer cancel()
		s.announceRestart(ctx)
	}
	return nil
}

// awaitHandover returns when all writes that an earlier life has answered are in the log.
func (s *Store) awaitHandover() {
	s.handover.Lock()
	defer s.handover.Unlock()
}

// sendRestoring is the [recent.Send] of a life.
func (p *primary) sendRestoring(ctx context.Context, l *life, ops []*storekit.Op) error {
	v := p.view.Load()
	if v.life != l {
		return errReplaced
	}
	ctx, cancel := context.WithTimeout(ctx, chunkTimeout)
	defer cancel()
	namespaces := p.store.namespacesOf(ops, nil)
	if ops[0].Kind != storekit.Get {
		p.store.raiseFlags(ctx, namespaces)
	}
	p.exchange(ctx, routeFor(v, namespaces), ops)
	for _, op := range ops {
		// On a cluster, a key may also have gone to another node.
		if op.Err != nil && !isLasting(op.Err) && p.serves(ctx, op.Key) {
			return op.Err
		}
	}
	v, err := p.currentView(ctx)
	if err == nil && v.life != l {
		return errReplaced
	}
	return err
}

// isLasting reports whether the server would refuse the same command again.
func isLasting(err error) bool {
	return goredis.IsOOMError(err) || isForbidden(err) || goredis.HasErrorPrefix(err, "WRONGTYPE")
}

// awaitOpen returns nil once the life takes new calls, as far as this process alone can tell.
//
// After a restart it refuses at once, and the Guard tries again: to wait here would hold up
// running work. A store that has only just met the server has no such work on it.
func (l *life) awaitOpen(ctx context.Context) error {
	if l.isOpen.Load() {
		return nil
	}
	if l.isSuccessor && (!l.isRestored() || time.Now().Before(l.opensAt)) {
		return errRestoring
	}
	select {
	case <-l.restored:
	case <-ctx.Done():
		return errRestoring
	}
	if !sleep(ctx, time.Until(l.opensAt)) {
		return errRestoring
	}
	l.isOpen.Store(true)
	return nil
}

func (l *life) isRestored() bool {
	select {
	case <-l.restored:
		return true
	default:
		return l.restoration == nil
	}
}

// sleep reports false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// remember puts a batch into the log. It fails instead if another server has taken over since.
func (p *primary) remember(ctx context.Context, l *life, sent time.Time, ops []*storekit.Op) error {
	s := p.store
	s.handover.RLock()
	defer s.handover.RUnlock()
	if p.view.Load().life != l || !p.serves(ctx, ops[0].Key) {
		return errReplaced
	}
	if l.restoration == nil {
		return nil
	}
	trip := recent.Trip{Server: l.number, Sent: sent, Answered: time.Now()}
	for _, op := range ops {
		switch {
		case op.Err != nil || op.Kind == storekit.Fence:
		case op.Current == nil:
			s.recent.FoundAbsent(trip, op.Key)
		case bytes.Equal(op.Current, op.Value):
			// A write that is applied is answered with its own slice, and one that finds its value with a copy.
			applied := &op.Current[0] == &op.Value[0]
			s.recent.Wrote(trip, op.Key, op.Value, op.TTL, applied)
		}
	}
	return nil
}

// OnLoss implements [backend.LossReporter].
func (s *Store) OnLoss(report func(backend.Loss)) (stop func()) { return s.listeners.add(report) }

// listeners are the Guards on a store.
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
