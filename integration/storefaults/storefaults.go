// Package storefaults holds the tests that every store must pass besides the
// conformance suite: those that need a server to misbehave.
package storefaults

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/conformance"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// Config returns the conformance suite's configuration for a URL.
func Config(url string, slack time.Duration) conformance.Config {
	return conformance.Config{Slack: slack, Open: func(ctx context.Context) (backend.Store, error) { return backend.Open(ctx, url) }}
}

// timeout is that of the Guards that are put through an outage.
const timeout = time.Second

// A Server is what [Outages] needs of a [testserver.Server].
type Server interface {
	Freeze()
	Thaw()
	Kill()
	Start()
}

// Outages checks that all calls fail closed while server is frozen or down, and
// that the same Guard works again afterwards. In the end it closes the store, on a
// server that is frozen again.
func Outages(t *testing.T, server Server, store backend.Store) {
	g := storetest.New(t, store, dedup.WithTimeout(timeout))
	Recovers(t, g)

	freeze(t, server, g)
	failsClosed(t, g)
	// Cancellation alone must end a call, with no deadline for the client to use.
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(50*time.Millisecond, cancel)
	if _, err := store.Get(ctx, "dedup:k"); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled Get on a frozen server = %v", err)
	}
	server.Thaw()
	Recovers(t, g)

	server.Kill()
	failsClosed(t, g)
	server.Start()
	Recovers(t, g)
	BecomesReady(t, g)

	freeze(t, server, g)
	defer server.Thaw()
	failsClosed(t, g) // which leaves the client with calls to clean up
	Closes(t, store)
}

// freeze returns once the server has gone silent. On a busy machine its threads run on
// for a while after the signal was sent.
func freeze(t *testing.T, server Server, g *dedup.Guard) {
	t.Helper()
	server.Freeze()
	testserver.Eventually(t, "the server to freeze", func() error {
		if g.Ping(t.Context()) == nil {
			return errors.New("it still answers")
		}
		return nil
	})
}

// Closes fails the test if the store's Close fails or hangs.
func Closes(t *testing.T, store backend.Store) {
	t.Helper()
	// This is to tell a slow machine from a hang, or from pgx's own limit of 15 s.
	const limit = 10 * time.Second
	closed := make(chan error, 1)
	go func() { closed <- store.Close() }()
	select {
	case err := <-closed:
		if err != nil {
			t.Errorf("Close = %v", err)
		}
	case <-time.After(limit):
		t.Errorf("Close has not returned after %v", limit)
	}
}

// Recovers waits until g works.
func Recovers(t *testing.T, g *dedup.Guard) {
	t.Helper()
	testserver.Eventually(t, "the Guard to recover", func() error {
		_, err := g.Once(t.Context(), rand.Text(), storetest.Nothing)
		return err
	})
}

func failsClosed(t *testing.T, g *dedup.Guard) {
	t.Helper()
	// This is to tell a timeout from a hang, or from the client's own limit.
	ctx, cancel := context.WithTimeout(t.Context(), timeout+3*time.Second)
	defer cancel()
	var wg sync.WaitGroup
	for name, call := range map[string]func() error{
		"Ping":       func() error { return g.Ping(ctx) },
		"Ready":      func() error { return g.Ready(ctx) },
		"Acquire":    func() error { return storetest.ErrOf(g.Acquire(ctx, rand.Text())) },
		"Issue":      func() error { return storetest.ErrOf(g.Issue(ctx, "user")) },
		"Consume":    func() error { return g.Consume(ctx, "user", storetest.WellFormedToken) },
		"Once":       func() error { return storetest.ErrOf(g.Once(ctx, rand.Text(), storetest.Nothing)) },
		"Transition": func() error { return g.Transition(ctx, rand.Text(), "", "new") },
		"Inspect":    func() error { return storetest.ErrOf(g.Inspect(ctx, "k")) },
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
