// Package storetest holds the tests that every store of this module must pass
// besides the conformance suite: those that need a server to misbehave.
package storetest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/conformance"
)

var quiet = dedup.WithLogger(slog.New(slog.DiscardHandler))

// Main runs a package's tests, and fails them if a goroutine is left.
func Main(m *testing.M, exceptions ...goleak.Option) {
	goleak.VerifyTestMain(m, append(exceptions, // testcontainers keeps connections to the engine
		goleak.IgnoreAnyFunction("net/http.(*persistConn).readLoop"), goleak.IgnoreAnyFunction("net/http.(*persistConn).writeLoop"))...)
}

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// ErrOf drops the first of two results.
func ErrOf(_ any, err error) error { return err }

// PanicOf returns what f panics with, or "<nil>".
func PanicOf(f func()) (message string) {
	defer func() { message = fmt.Sprint(recover()) }()
	f()
	return ""
}

// Nothing is work that succeeds.
func Nothing(context.Context) error { return nil }

// WellFormedToken was never issued, which only the store can tell.
const WellFormedToken = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAPo"

// Config returns the conformance suite's configuration for a URL.
func Config(url string, slack time.Duration) conformance.Config {
	return conformance.Config{Slack: slack, Open: func(ctx context.Context) (backend.Store, error) { return backend.Open(ctx, url) }}
}

// Open returns a Guard that is closed with the test.
func Open(t testing.TB, url string, opts ...dedup.Option) *dedup.Guard {
	t.Helper()
	g, err := dedup.Open(t.Context(), url, append([]dedup.Option{quiet}, opts...)...)
	Must(t, err)
	t.Cleanup(func() { Must(t, g.Close()) })
	return g
}

// OpenStore returns a store that is closed with the test.
func OpenStore(t testing.TB, url string) backend.Store {
	t.Helper()
	store, err := backend.Open(t.Context(), url)
	Must(t, err)
	t.Cleanup(func() { Must(t, store.Close()) })
	return store
}

// New returns a Guard on store that is closed with the test.
func New(t testing.TB, store backend.Store, opts ...dedup.Option) *dedup.Guard {
	t.Helper()
	g, err := dedup.New(store, append([]dedup.Option{quiet}, opts...)...)
	Must(t, err)
	t.Cleanup(func() { Must(t, g.Close()) })
	return g
}

// OpenFails checks that each URL fails with want, in a message that has the
// given cause and not the word SECRET.
func OpenFails(t *testing.T, want error, causes map[string]string) {
	t.Helper()
	var wg sync.WaitGroup
	for url, cause := range causes {
		wg.Go(func() {
			g, err := dedup.Open(t.Context(), url, quiet)
			if err == nil {
				_ = g.Close()
			}
			if !errors.Is(err, want) || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "SECRET") {
				t.Errorf("Open(%q) = %v; want %v with %q", url, err, want, cause)
			}
		})
	}
	wg.Wait()
}
