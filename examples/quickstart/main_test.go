package main

import (
	"context"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/testserver"
)

func TestOnEveryBackend(t *testing.T) {
	const want = `sign-up (lock)  50 requests: 1 ran, 49 refused
form (token)    50 requests: 1 ran, 49 refused
payment (Do)    50 requests: 1 ran, 49 got the first receipt
`
	for name, start := range testserver.EveryURL {
		t.Run(name, func(t *testing.T) {
			url := start(t)
			for range 2 {
				var out strings.Builder
				if err := run(t.Context(), url, &out); err != nil || out.String() != want {
					t.Errorf("got %v and\n%s", err, &out)
				}
			}
		})
	}
}

// generous tells everyone who creates a record that they were first.
type generous struct{ backend.Store }

func (generous) Create(_ context.Context, _ string, value []byte, _ time.Duration) ([]byte, error) {
	return value, nil
}

func init() {
	backend.Register("generous", func(context.Context, *backend.URL) (backend.Store, error) {
		return generous{memory.New(memory.Options{})}, nil
	})
}

func TestFailsIfAnythingRanTwice(t *testing.T) {
	if err := run(t.Context(), "generous://", io.Discard); err == nil || !strings.Contains(err.Error(), "payment (Do) ran 50 times") {
		t.Errorf("run = %v", err)
	}
}
