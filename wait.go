package dedup

import (
	"bytes"
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxPollPause is how long a waiter may take to notice a change in another Guard.
	maxPollPause = 200 * time.Millisecond

	// lastLook is how long before it gives up a waiter has the key polled once more.
	lastLook = 25 * time.Millisecond
)

// wait follows a key that is in flight for up to limit. It returns a lease if
// the key fell free and this call took it. Otherwise the error is the call's answer.
func (g *Guard) wait(ctx context.Context, storedKey string, j *job, c callConfig, limit time.Duration) (*lease, error) {
	w := g.watches.join(g, storedKey)
	defer g.watches.leave(storedKey, w)
	timeUp := time.After(limit)
	defer time.AfterFunc(max(limit/2, limit-lastLook), w.poke).Stop()
	for {
		p := w.next.Load()
		select {
		case <-p.done:
		case <-timeUp:
			return nil, ErrInFlight
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-g.life.closing:
			return nil, errClosed
		}
		standing, err := p.standing, p.err
		if err == nil && standing == nil {
			// One claimant for each poll, and one at a time.
			if p.taken.Swap(true) || w.claiming.Swap(true) {
				continue
			}
			l := g.newLease(storedKey, c)
			standing, err = l.claim(ctx)
			w.claiming.Store(false)
			if err == nil && standing == nil {
				return l, nil
			}
		}
		if err != nil {
			return nil, err
		}
		// The copy is because a []byte result becomes the caller's own.
		if err := j.replay(bytes.Clone(standing), c.fingerprint); err != ErrInFlight { //nolint:errorlint // see replay
			return nil, err
		}
	}
}

// watches holds one watch for each key that has waiters in a Guard.
type watches struct {
	mu    sync.Mutex
	byKey map[string]*watch
}

// A watch polls one key for all its waiters.
type watch struct {
	waiters int // guarded by watches.mu
	stop    context.CancelFunc
	poked   chan struct{}

	// next has not been sent yet, so no waiter is told what stood before it came.
	next     atomic.Pointer[poll]
	claiming atomic.Bool
}

// A poll is one read of a key.
type poll struct {
	done     chan struct{}
	standing []byte
	err      error
	taken    atomic.Bool // a waiter has answered this poll's free key
}

func newPoll() *poll { return &poll{done: make(chan struct{})} }

func (ws *watches) join(g *Guard, storedKey string) *watch {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	w := ws.byKey[storedKey]
	if w == nil {
		ctx, stop := context.WithCancel(g.life.alive)
		w = &watch{stop: stop, poked: make(chan struct{}, 1)}
		w.next.Store(newPoll())
		if ws.byKey == nil {
			ws.byKey = map[string]*watch{}
		}
		ws.byKey[storedKey] = w
		g.life.spawn(func() { w.run(ctx, g, storedKey) })
	}
	w.waiters++
	return w
}

func (ws *watches) leave(storedKey string, w *watch) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w.waiters--; w.waiters == 0 {
		w.stop()
		delete(ws.byKey, storedKey)
	}
}

// poke has a key polled at once, because work on it has ended in this Guard.
func (ws *watches) poke(storedKey string) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w := ws.byKey[storedKey]; w != nil {
		w.poke()
	}
}

func (w *watch) poke() {
	select {
	case w.poked <- struct{}{}:
	default:
	}
}

func (w *watch) run(ctx context.Context, g *Guard, storedKey string) {
	pauses := backoff{limit: maxPollPause}
	for {
		select {
		case <-time.After(pauses.next()):
		case <-w.poked:
		case <-ctx.Done():
			return
		}
		p := w.next.Swap(newPoll())
		p.standing, p.err = g.get(ctx, storedKey)
		close(p.done)
	}
}
