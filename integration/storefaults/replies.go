package storefaults

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// LostReplies checks that winners are told that they won, whichever reply from
// the server at addr is lost, and whether the connection then breaks or goes silent.
func LostReplies(t *testing.T, addr string, open func(t *testing.T, addr string) backend.Store) {
	// The first run also creates whatever the store needs once.
	undisturbed := newLossyRun(t, addr, open, 0, false)
	storetest.Must(t, errors.Join(newLossyRun(t, addr, open, 0, false).run(), undisturbed.run()))

	var losses []loss
	for request := range undisturbed.requests.Load() {
		losses = append(losses, loss{request + 1, true}, loss{request + 1, false})
	}
	// The proxy counts chunks, and now and then a run has one fewer. It then never comes to the last, and is made again.
	for round := 0; round < 3 && len(losses) > 0; round++ {
		losses = tryLosses(t, addr, open, losses)
	}
	for _, l := range losses {
		t.Errorf("no run has lost reply %d (connection cut: %v)", l.request, l.cut)
	}
}

// A loss names the request whose reply is lost, from 1, and says whether its connection is cut too.
type loss struct {
	request int32
	cut     bool
}

// tryLosses makes a run for each loss, and returns those whose runs made too few requests to come to it.
func tryLosses(t *testing.T, addr string, open func(*testing.T, string) backend.Store, losses []loss) (unreached []loss) {
	var wg sync.WaitGroup
	var mu sync.Mutex
	for _, l := range losses {
		r := newLossyRun(t, addr, open, l.request, l.cut)
		wg.Go(func() {
			err := r.run()
			switch {
			case err == nil && r.requests.Load() < l.request:
				mu.Lock()
				defer mu.Unlock()
				unreached = append(unreached, l)
			case err != nil || !r.lost.Load():
				t.Errorf("losing reply %d (lost: %v, connection cut: %v): %v", l.request, r.lost.Load(), l.cut, err)
			}
		})
	}
	wg.Wait()
	return unreached
}

// A lossyRun is a Guard behind a proxy that loses the reply to one of its requests.
type lossyRun struct {
	ctx      context.Context
	g        *dedup.Guard
	requests atomic.Int32
	lost     atomic.Bool
}

func newLossyRun(t *testing.T, addr string, open func(*testing.T, string) backend.Store, request int32, cut bool) *lossyRun {
	proxy, namespace := testserver.NewProxy(t, addr), rand.Text()
	r := &lossyRun{ctx: t.Context(), g: storetest.New(t, open(t, proxy.Addr),
		dedup.WithNamespace(namespace), dedup.WithLockTTL(time.Hour), dedup.WithLease(time.Hour), dedup.WithTimeout(time.Minute))}
	var victim atomic.Pointer[testserver.Conn]
	proxy.FilterRequests(func(c *testserver.Conn, chunk []byte) []byte {
		if !bytes.Contains(chunk, []byte(namespace)) {
			return chunk
		}
		number := r.requests.Add(1)
		if number == request {
			victim.Store(c)
		}
		return chunk
	})
	proxy.FilterReplies(func(c *testserver.Conn, chunk []byte) []byte {
		if c != victim.Load() {
			return chunk
		}
		r.lost.Store(true)
		if cut {
			time.Sleep(200 * time.Millisecond) // this may be an HTTP/2 control frame that comes before the write is applied
			c.Cut()
		}
		return nil
	})
	return r
}

func (r *lossyRun) run() error {
	ctx, g := r.ctx, r.g
	_, acquireErr := g.Acquire(ctx, "k")
	token, issueErr := g.Issue(ctx, "user")
	errs := []error{acquireErr, issueErr}
	errs = append(errs, g.Consume(ctx, "user", token))
	errs = append(errs, g.Transition(ctx, "k", "", "new"))
	errs = append(errs, g.Transition(ctx, "k", "new", "paid"))

	runs := 0
	for range 2 {
		result, err := dedup.Do(ctx, g, "k", func(context.Context) (int, error) {
			runs++
			return runs, nil
		})
		if result.Value != 1 {
			err = errors.Join(err, fmt.Errorf("a Do gave %+v", result))
		}
		errs = append(errs, err, result.RecordErr)
	}
	_, acquireErr = g.Acquire(ctx, "k")
	for _, err := range []error{acquireErr, g.Consume(ctx, "user", token)} {
		if !errors.Is(err, dedup.ErrDuplicate) {
			errs = append(errs, errors.Join(errors.New("a duplicate was not refused"), err))
		}
	}
	return errors.Join(errs...)
}
