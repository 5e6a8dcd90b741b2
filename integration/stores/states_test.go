package stores_test

import (
	"errors"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// A move writes the longest TTLs that a state leads to, since its marks outlast it.
func TestStoresTakeTheTTLsOfStates(t *testing.T) {
	for name, start := range testserver.EveryURL {
		t.Run(name, func(t *testing.T) {
			ctx, store := t.Context(), storetest.OpenStore(t, start(t))
			moving := storetest.New(t, store, dedup.WithPrevious(memory.New(memory.Options{})))
			moved := storetest.New(t, store)
			for key, retention := range map[string]dedup.CallOption{"default": {}, "longest": dedup.Retention(3650 * 24 * time.Hour)} {
				storetest.Must(t, moving.Transition(ctx, key, "", "new", retention))
				storetest.Must(t, moved.Transition(ctx, key, "new", "paid", retention))
				if err := moving.Transition(ctx, key, "new", "paid", retention); !errors.Is(err, dedup.ErrDuplicate) {
					t.Errorf("with the %s retention, a second payment got %v", key, err)
				}
			}
		})
	}
}
