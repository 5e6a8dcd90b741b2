//go:build !race

package redis_test

import (
	"context"
	"testing"

	"github.com/alicebob/miniredis/v2"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/conformance"
)

// miniredis makes a Lua interpreter for each script, which is too slow under the race detector. `make without-race` runs this.
func TestConformanceOnMiniredis(t *testing.T) {
	t.Parallel()
	server := miniredis.RunT(t)
	server.ClockTTL(true) // by default its keys do not age
	conformance.Run(t, conformance.Config{Slack: slack, Open: func(context.Context) (backend.Store, error) {
		return clients["borrowed"](t, server.Addr()), nil
	}})
}
