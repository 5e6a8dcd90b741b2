package lease

import (
	"bytes"
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// The pause between two polls is how long a waiter may take to notice a change by another client.
	// Its limit lies between these two; see pollPauseLimit.
	briefPollPause = 50 * time.Millisecond
	maxPollPause   = 200 * time.Millisecond

	// minPollCost is the least time that a poll counts for, since even the fastest store and its client work for each.
	minPollCost = 500 * time.Microsecond

	// lastPollLead is how long before it gives up a waiter has the key polled once more.
	lastPollLead = 25 * time.Millisecond
)

// Wait follows a key that someone else holds, for up to limit. It shows isAnswer each record that it sees, or nil for
// a key that is free, and returns when that reports true or the time is up. isAnswer may keep the slice.
// It returns a lease only if the key fell free and this call claimed it.
func (c *Client) Wait(ctx context.Context, key string, terms Terms, limit time.Duration, isAnswer func(standing []byte) bool) (*Lease, error) {
	w := c.watches.join(c, key)
	defer c.watches.leave(key, w)
	timeUp := time.After(limit)
	lastPoll := time.AfterFunc(max(limit/2, limit-lastPollLead), w.pollNow)
	defer lastPoll.Stop()
	for {
		p := w.next.Load()
		select {
		case <-p.done:
		case <-timeUp:
			return nil, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-c.life.closing:
			return nil, errClosed
		}
		found := ClaimResult{Other: p.standing, Err: p.err}
		if found.Err == nil && found.Other == nil {
			if isAnswer(nil) {
				return nil, nil
			}
			if isChosen := w.chooseClaimant(p); !isChosen {
				continue
			}
			found = c.Claim(ctx, key, terms)
			w.isClaiming.Store(false)
		}
		if found.Other == nil {
			return found.Lease, found.Err
		}
		if isAnswer(bytes.Clone(found.Other)) {
			return nil, nil
		}
	}
}

// watches holds one watch for each key that has waiters in a client.
type watches struct {
	mu    sync.Mutex
	byKey map[string]*watch
}

// A watch polls one key for all its waiters.
type watch struct {
	waiters int // guarded by watches.mu
	stop    context.CancelFunc
	wakeUp  chan struct{}

	// next is a poll that has not been sent yet. Waiters wait for that one, so none is told what stood before it came.
	next       atomic.Pointer[poll]
	isClaiming atomic.Bool // one of the waiters is claiming the key
}

// A poll is one read of a key.
type poll struct {
	done        chan struct{}
	standing    []byte
	err         error
	hasClaimant atomic.Bool // the key was free, and a waiter has acted on that
}

func newPoll() *poll { return &poll{done: make(chan struct{})} }

// chooseClaimant is given a poll that has found the key free, and reports whether the calling waiter is to claim it.
// Only one waiter can win, so only one tries, and the next poll shows the others how that went.
func (w *watch) chooseClaimant(p *poll) (isChosen bool) {
	isFirst := p.hasClaimant.CompareAndSwap(false, true)
	if !isFirst {
		return false
	}
	return w.isClaiming.CompareAndSwap(false, true)
}

func (ws *watches) join(c *Client, key string) *watch {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	w := ws.byKey[key]
	if w == nil {
		ctx, stop := context.WithCancel(c.life.alive)
		w = &watch{stop: stop, wakeUp: make(chan struct{}, 1)}
		w.next.Store(newPoll())
		if ws.byKey == nil {
			ws.byKey = map[string]*watch{}
		}
		ws.byKey[key] = w
		c.life.spawn(func() { w.run(ctx, c, key) })
	}
	w.waiters++
	return w
}

func (ws *watches) leave(key string, w *watch) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	w.waiters--
	if w.waiters == 0 {
		w.stop()
		delete(ws.byKey, key)
	}
}

func (ws *watches) count() int {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	return len(ws.byKey)
}

// pollNow spares a key's waiters the rest of their pause, because work on the key has ended in this client.
func (ws *watches) pollNow(key string) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w := ws.byKey[key]; w != nil {
		w.pollNow()
	}
}

func (w *watch) pollNow() {
	select {
	case w.wakeUp <- struct{}{}:
	default:
	}
}

func (w *watch) run(ctx context.Context, c *Client, key string) {
	began := time.Now()
	backoff := backoffUpTo(maxPollPause)
	for {
		select {
		case <-time.After(backoff.Next()):
		case <-w.wakeUp:
		case <-ctx.Done():
			return
		}
		p := w.next.Swap(newPoll())
		asked := time.Now()
		p.standing, p.err = c.Look(ctx, key)
		close(p.done)
		backoff.Limit = pollPauseLimit(time.Since(began), time.Since(asked), c.watches.count())
	}
}

// pollPauseLimit returns the longest pause before a key's next poll. The pause itself is at least half of that.
// It is given how long the key has been watched, how long its last poll took, and how many keys the client watches.
//
// Polls compete with new calls for the store. So the limit is below maxPollPause only while that is both useful and cheap:
//
//   - It is useful early in a wait. The limit is a twentieth of the time so far: 50 ms after 1 s, and 200 ms after 4 s.
//   - It is cheap if each pause has room for one poll of every key, one after another. All of a client's polls
//     then load the store no more than one busy caller does. A poll's time includes its wait in the queue, so a
//     store that is distant or overloaded is polled slowly, and so is any store once 200 keys are watched.
//
// With 20 keys and polls of 3 ms, one poll of each takes 60 ms, and so the pauses are 60 to 120 ms.
func pollPauseLimit(watched, pollTook time.Duration, keys int) time.Duration {
	useful := max(watched/20, briefPollPause)
	oneRound := time.Duration(keys) * max(pollTook, minPollCost)
	cheap := 2 * oneRound
	return min(max(useful, cheap), maxPollPause)
}
