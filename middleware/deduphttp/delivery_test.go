package deduphttp_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// inBatches passes each batch on to store, and counts it.
func inBatches(store backend.Store, batches *atomic.Int64) backend.Store {
	return storekit.New(storekit.Config{Name: "counted", MaxBatch: 10, Send: func(ctx context.Context, ops []*storekit.Op) error {
		batches.Add(1)
		for _, op := range ops {
			switch op.Kind {
			case storekit.Get:
				op.Current, op.Err = store.Get(ctx, op.Key)
			case storekit.Create:
				op.Current, op.Err = store.Create(ctx, op.Key, op.Value, op.TTL)
			case storekit.Swap:
				op.Current, op.Err = store.Swap(ctx, op.Key, op.Old, op.Value, op.TTL)
			default:
				op.Err = backend.ErrInvalid
			}
		}
		return nil
	}})
}

func TestAnEventTakesFourRoundTripsAndItsDuplicateTwo(t *testing.T) {
	onSite(t, func(s *site) {
		var batches atomic.Int64
		g := storetest.New(s, inBatches(storetest.OpenStore(s, "memory://"), &batches))
		s.protect = deduphttp.Webhook(g, "bank", eventID)
		s.want(event("e"), "200 run 1")
		first := batches.Swap(0)
		s.want(event("e"), "200 replayed run 1")
		if first != 4 || batches.Load() != 2 {
			s.Errorf("they took %d and %d", first, batches.Load())
		}
	})
}

func TestAStoredEventStaysDoneAtEveryEndpointDuringAMove(t *testing.T) {
	onSite(t, func(s *site) {
		previous := storetest.OpenStore(s, "memory://")
		stored := func(context.Context) ([]byte, error) { return []byte(goldenResponse), nil }
		must(s, storetest.ErrOf(dedup.Do(s.Context(), storetest.New(s, previous), dedup.Key("webhook", "bank", "e"), stored)))

		s.protect = deduphttp.Webhook(storetest.Open(s, "memory://", dedup.WithPrevious(previous)), "bank", eventID)
		for _, endpoint := range []string{"a.example/hook", "b.example/other"} {
			s.want(eventAt(endpoint), "201 replayed paid")
		}
	})
}
