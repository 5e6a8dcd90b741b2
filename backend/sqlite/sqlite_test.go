package sqlite

import (
	"context"
	"testing"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/conformance"
	"github.com/dedup/dedup/internal/storetest"
)

func TestMain(m *testing.M) { storetest.Main(m) }

func TestConformance(t *testing.T) {
	t.Parallel()
	url := storetest.SQLiteURL(t)
	conformance.Run(t, conformance.Config{
		Open:  func(ctx context.Context) (backend.Store, error) { return backend.Open(ctx, url) },
		Slack: 10 * time.Millisecond,
	})
}
