package postgres_test

import (
	"testing"

	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/patch"
	"github.com/dedup/dedup/internal/storetest"
)

// The server writes the whole row, so a batch of hundreds of such patches would time out.
func TestASmallPatchOfALargeValueIsABulkWrite(t *testing.T) {
	t.Parallel()
	queue, _ := dispatch.QueueOf(storetest.OpenStore(t, testserver.PostgresURL(t)))
	body := make([]byte, 100<<10)
	if op := queue.Patch("k", patch.Pieces{[]byte("old"), body}, patch.Pieces{[]byte("new"), body}); !op.IsBulk() {
		t.Error("it counts as a small call")
	}
}
