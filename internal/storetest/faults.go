package storetest

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/testserver"
)

func nothing(context.Context) error { return nil }

// LostReplies checks that the winner of each write is told so when the reply to
// that write is lost. store must be connected through proxy.
func LostReplies(t *testing.T, proxy *testserver.Proxy, store backend.Store) {
	for name, lose := range map[string]func(*testserver.Conn){
		"connection cut":    (*testserver.Conn).Cut,
		"connection silent": func(*testserver.Conn) {},
	} {
		t.Run(name, func(t *testing.T) {
			namespace := rand.Text()
			g := New(t, store, dedup.WithNamespace(namespace), dedup.WithLockTTL(time.Hour), dedup.WithTimeout(6*time.Second))
			loser := replyLoser{t: t, proxy: proxy, marker: []byte(namespace), lose: lose}
			loser.run(g)
		})
	}
}

type replyLoser struct {
	t      *testing.T
	proxy  *testserver.Proxy
	marker []byte // what a request about the test's keys contains
	lose   func(*testserver.Conn)

	victim atomic.Pointer[testserver.Conn]
	lost   atomic.Bool
}

// arm loses all replies on the connection of the next request but skip.
func (l *replyLoser) arm(skip int32) {
	var seen atomic.Int32
	l.lost.Store(false)
	l.proxy.FilterRequests(func(c *testserver.Conn, chunk []byte) []byte {
		if bytes.Contains(chunk, l.marker) && seen.Add(1) == skip+1 {
			l.victim.Store(c)
		}
		return chunk
	})
	l.proxy.FilterReplies(func(c *testserver.Conn, chunk []byte) []byte {
		if c != l.victim.Load() {
			return chunk
		}
		l.lost.Store(true)
		l.lose(c)
		return nil
	})
}

func (l *replyLoser) check(what string, err, again, wantAgain error) {
	l.t.Helper()
	if !l.lost.Load() {
		l.t.Errorf("%s: no reply was lost", what)
	}
	if err != nil || !errors.Is(again, wantAgain) {
		l.t.Errorf("%s gave %v and then %v; want nil and then %v", what, err, again, wantAgain)
	}
}

func (l *replyLoser) run(g *dedup.Guard) {
	t, ctx := l.t, l.t.Context()
	token, err := g.Issue(ctx, "user")
	Must(t, errors.Join(err, g.Transition(ctx, "order", "", "new")))

	l.arm(0)
	_, err = g.Acquire(ctx, "lock")
	_, again := g.Acquire(ctx, "lock")
	l.check("Acquire", err, again, dedup.ErrDuplicate)

	l.arm(0)
	l.check("Consume", g.Consume(ctx, "user", token), g.Consume(ctx, "user", token), dedup.ErrDuplicate)

	l.arm(1) // the first request is a read
	l.check("Transition", g.Transition(ctx, "order", "new", "paid"), g.Transition(ctx, "order", "new", "paid"), dedup.ErrDuplicate)

	for skip, what := range []string{"the claim of a Do", "the record of a Do"} {
		runs := 0
		count := func(context.Context) (int, error) { runs++; return runs, nil }
		l.arm(int32(skip))
		first, err := dedup.Do(ctx, g, what, count)
		second, again := dedup.Do(ctx, g, what, count)
		l.check(what, errors.Join(err, first.RecordErr), again, nil)
		if !first.Ran || !second.Replayed || runs != 1 {
			t.Errorf("%s: %+v, then %+v", what, first, second)
		}
	}
}

// Outages checks that all calls fail closed while server is frozen or down, and
// that the same Guard works again afterwards.
func Outages(t *testing.T, server *testserver.Server, store backend.Store) {
	const timeout = time.Second
	g := New(t, store, dedup.WithTimeout(timeout))
	recovers := func() {
		t.Helper()
		testserver.Eventually(t, "the Guard to recover", func() error {
			_, err := g.Once(t.Context(), rand.Text(), nothing)
			return err
		})
	}
	recovers()

	server.Freeze()
	failsClosed(t, g, timeout)
	// Cancellation alone must end a call, with no deadline for the client to use.
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(50*time.Millisecond, cancel)
	if _, err := store.Get(ctx, "k"); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled Get on a frozen server = %v", err)
	}
	server.Thaw()
	recovers()

	server.Kill()
	failsClosed(t, g, timeout)
	server.Start()
	recovers()
}

func failsClosed(t *testing.T, g *dedup.Guard, timeout time.Duration) {
	t.Helper()
	const wellFormedToken = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAPo"
	// This is to tell a timeout from a hang, or from the client's own limit.
	ctx, cancel := context.WithTimeout(t.Context(), timeout+3*time.Second)
	defer cancel()
	failure := func(_ any, err error) error { return err }
	var wg sync.WaitGroup
	for name, call := range map[string]func() error{
		"Ping":       func() error { return g.Ping(ctx) },
		"Acquire":    func() error { return failure(g.Acquire(ctx, rand.Text())) },
		"Issue":      func() error { return failure(g.Issue(ctx, "user")) },
		"Consume":    func() error { return g.Consume(ctx, "user", wellFormedToken) },
		"Once":       func() error { return failure(g.Once(ctx, rand.Text(), nothing)) },
		"Transition": func() error { return g.Transition(ctx, rand.Text(), "", "new") },
		"Inspect":    func() error { return failure(g.Inspect(ctx, "k")) },
		"Forget":     func() error { return g.Forget(ctx, "k") },
	} {
		wg.Go(func() {
			if err := call(); !errors.Is(err, dedup.ErrUnavailable) || errors.Is(err, dedup.ErrDuplicate) || ctx.Err() != nil {
				t.Errorf("%s = %v; want ErrUnavailable within %v", name, err, timeout)
			}
		})
	}
	wg.Wait()
}
