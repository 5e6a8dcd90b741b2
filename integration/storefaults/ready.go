package storefaults

import (
	"crypto/rand"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// StaysReady has several Guards, each with many callers, ask at once whether a healthy store is ready.
func StaysReady(t *testing.T, url string) {
	t.Helper()
	var guards []*dedup.Guard
	for range 4 {
		guards = append(guards, storetest.Open(t, url, dedup.WithTimeout(time.Minute)))
	}
	storetest.InBulk(t, 2000, func(i int) error { return guards[i%len(guards)].Ready(t.Context()) })
}

// IsNotReady checks that a new call fails, and that Ready says so and names the cause.
func IsNotReady(t *testing.T, g *dedup.Guard, cause string) {
	t.Helper()
	if _, err := g.Once(t.Context(), rand.Text(), storetest.Nothing); !errors.Is(err, dedup.ErrUnavailable) {
		t.Errorf("a new call = %v, want ErrUnavailable", err)
	}
	if err := g.Ready(t.Context()); !errors.Is(err, dedup.ErrUnavailable) || !strings.Contains(err.Error(), cause) {
		t.Errorf("Ready = %v, want ErrUnavailable with %q", err, cause)
	}
}

// BecomesReady waits until Ready succeeds.
func BecomesReady(t *testing.T, g *dedup.Guard) {
	t.Helper()
	testserver.Eventually(t, "the Guard to be ready", func() error { return g.Ready(t.Context()) })
}
