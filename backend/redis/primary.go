package redis

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend/storekit"
)

const (
	lookEvery   = 500 * time.Millisecond
	lookTimeout = 2 * time.Second
	// While a server is away, it is asked more often, so that its successor is restored soon.
	lookAfterFailure = 100 * time.Millisecond
	// A server that withholds INFO may log each refusal.
	lookWhenWithheld = time.Minute
)

var (
	errReplica = errors.New("the server is a replica, and dedup needs the primary")
	errLoading = errors.New("the server is still loading its data")
)

// A primary is the client of one shard, and what is known of the server that it leads to.
//
// That server can change at any moment, but only behind a new connection. So a batch is sent on the
// strength of the last view, and if the client has connected since, a new view must bear it out.
// A timer looks too, for the sake of idle processes, of proxies, and of settings that change.
type primary struct {
	store  *Store
	client goredis.UniversalClient
	dialects

	dials dialCounter
	view  atomic.Pointer[view] // nil before the first look
	// isDemoted is set while a cluster's node is a replica, and its timer is stopped.
	isDemoted atomic.Bool

	// adopting orders the changes of view, and guards the fields below.
	adopting   sync.Mutex
	wasLoading bool
	pastLives  []string // their ids
	rotates    bool     // a proxy passes INFO to each of its servers in turn

	watched atomic.Bool
	// sample is a key that was lately sent here. The timer's own commands need one that this user may touch.
	sample      atomic.Pointer[string]
	sampleIsNew atomic.Bool
}

// A view is what one INFO has shown. It never changes.
type view struct {
	asked time.Time
	dials uint64 // the count of connections by then
	info  info   // nil if the server withholds it

	life     *life
	eviction eviction
	replicas replicas
}

func newPrimary(s *Store, client goredis.UniversalClient) *primary {
	p := &primary{store: s, client: client}
	p.dials.client, _ = client.(*goredis.Client)
	client.AddHook(&p.dials)
	return p
}

// primaryOf tells the nodes of a cluster apart, since each has its own version, permissions and data.
func (s *Store) primaryOf(ctx context.Context, key string) (*primary, error) {
	if s.cluster == nil {
		return s.only, nil
	}
	node, err := s.cluster.MasterForKey(ctx, key)
	if err != nil {
		return nil, err
	}
	return s.primaries.getOrAdd(node, func() *primary { return newPrimary(s, node) }), nil
}

// views returns the last view of each primary that has one.
func (s *Store) views() (views []*view) {
	primaries := s.primaries.values()
	if s.only != nil {
		primaries = append(primaries, s.only)
	}
	for _, p := range primaries {
		if v := p.view.Load(); v != nil {
			views = append(views, v)
		}
	}
	return views
}

func (p *primary) serves(ctx context.Context, key string) bool {
	owner, err := p.store.primaryOf(ctx, key)
	return err == nil && owner == p
}

// currentView returns a view of the server that has answered all commands so far.
func (p *primary) currentView(ctx context.Context) (*view, error) {
	if v := p.view.Load(); v != nil && v.dials == p.dials.count() && !p.isDemoted.Load() {
		return v, nil
	}
	return p.look(ctx)
}

// look asks the server. Looks are not shared, so that a silent connection holds up only its own.
func (p *primary) look(ctx context.Context) (*view, error) {
	next := &view{asked: time.Now(), dials: p.dials.count()}
	text, err := p.client.Info(ctx).Result()
	if err == nil {
		next.info = parseInfo(text)
	}

	p.adopting.Lock()
	defer p.adopting.Unlock()
	last := p.view.Load()
	switch {
	case err != nil && !withholdsInfo(err, last):
		return nil, err
	case next.info["loading"] == "1":
		p.wasLoading = true
		return nil, errLoading
	case last != nil && next.dials <= last.dials && next.asked.Before(last.asked):
		return last, nil
	case last != nil && p.isReplica(next.info):
		return nil, errReplica
	case last != nil && next.info == nil:
		next.life, next.eviction, next.replicas = last.life, last.eviction, last.replicas.after(nil, next.asked)
		p.view.Store(next)
	default:
		p.adopt(ctx, last, next)
	}
	p.isDemoted.Store(false)
	return next, nil
}

// withholdsInfo reports whether err says that the store must do without INFO. Proxies
// word that as they like, so any lasting refusal will do, unless the server has answered before.
func withholdsInfo(err error, last *view) bool {
	if last != nil && last.info != nil {
		return isWithheld(err) && !quotedSetup.MatchString(err.Error())
	}
	return isRefusal(err)
}

func (p *primary) isReplica(server info) bool {
	return server["role"] == "slave" && !p.isAnyNode(server)
}

// isAnyNode reports whether a cluster's client is hidden in a type of the caller's. Each INFO then comes from another node.
func (p *primary) isAnyNode(server info) bool {
	_, isOneServer := p.client.(*goredis.Client)
	return !isOneServer && server["cluster_enabled"] == "1"
}

// adopt completes next, and makes it the view. last is nil at first.
func (p *primary) adopt(ctx context.Context, last, next *view) {
	s, id := p.store, next.info.lifeID()
	if p.isReplica(next.info) || p.isAnyNode(next.info) {
		id = ""
	}
	if next.info["cluster_enabled"] == "1" {
		s.sharded.Store(true)
	}
	next.eviction = evictionOf(next.info, s.opts)
	// If an id comes back on the same connections, a proxy passes INFO to each of its servers in turn.
	isBack := last != nil && last.life.id != id && slices.Contains(p.pastLives, id)
	p.rotates = p.rotates || isBack && p.dials.count() == last.dials
	isNew := last == nil || last.life.id != id && (!isBack || !p.rotates)
	if isNew {
		p.beginLife(ctx, id, last, next)
	} else {
		next.life, next.replicas = last.life, last.replicas
	}
	if !p.isAnyNode(next.info) { // WAIT would go to any node too
		next.replicas = next.replicas.after(next.info, next.asked)
	}
	if next.replicas.expected && !next.replicas.isLive {
		next.life.replicaIsAway.Store(true)
	}
	if s.recent != nil && id == next.life.id {
		s.recent.WasAlive(next.life.number, next.asked)
	}
	p.view.Store(next)
	if isNew {
		p.startRestoring(next.life)
	}
	if next.eviction == evictsVolatile {
		for _, n := range s.namespaces.values() {
			n.useIndex()
		}
	}
}

// watch offers the timer a key, and starts it with the given pause unless it runs.
func (p *primary) watch(key string, pause time.Duration) {
	if !p.sampleIsNew.Load() {
		sample := key // so that only this branch allocates
		p.sample.Store(&sample)
		p.sampleIsNew.Store(true)
	}
	if !p.watched.Load() && p.watched.CompareAndSwap(false, true) {
		p.store.repeat(pause, p.tick)
	}
}

func (p *primary) tick(ctx context.Context) (pause time.Duration, err error) {
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	key := *p.sample.Load()
	p.sampleIsNew.Store(false)
	if p.store.recent != nil {
		p.store.recent.Trim()
	}
	v, err := p.look(ctx)
	switch {
	case err != nil:
		return p.findSuccessor(ctx, key, err)
	case v.info == nil:
		return lookWhenWithheld, nil
	}
	p.probeReplica(ctx, v, key)
	return lookEvery, nil
}

// findSuccessor leads the client away from a server that has failed or been demoted, as calls would if there were any.
func (p *primary) findSuccessor(ctx context.Context, key string, failure error) (pause time.Duration, _ error) {
	s := p.store
	if s.cluster == nil {
		if errors.Is(failure, errReplica) {
			// The client drops a connection only when a replica refuses a write on it.
			for range p.client.PoolStats().IdleConns {
				_ = p.client.Process(ctx, p.dialect().command(ctx, &storekit.Op{Kind: storekit.Get, Key: key}))
			}
		}
		return lookAfterFailure, failure
	}
	s.cluster.ReloadState(s.background)
	successor, err := s.primaryOf(ctx, key)
	if err != nil || successor == p {
		return lookAfterFailure, failure
	}
	successor.watch(key, 0)
	if !errors.Is(failure, errReplica) {
		return lookEvery, failure // the node may come back, and still have other slots
	}
	p.isDemoted.Store(true)
	p.watched.Store(false)
	return 0, errStop
}
