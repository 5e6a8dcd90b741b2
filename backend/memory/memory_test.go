package memory_test

import (
	"context"
	"errors"
	"math"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/conformance"
	"github.com/dedup/dedup/internal/storetest"
)

func TestConformance(t *testing.T) {
	storage := memory.New(memory.Options{})
	defer storage.Close()
	conformance.Run(t, conformance.Config{Open: func(context.Context) (backend.Store, error) { return storage.Share(), nil }})
}

// The model is a map that holds exactly the live records, so the store may
// neither evict one nor refuse a write for the sake of an expired one.
func TestAgreesWithAModelAtItsLimit(t *testing.T) {
	const limit = 4
	type record struct {
		value   string
		expires time.Time
	}
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			ctx, store, model := context.Background(), memory.New(memory.Options{MaxEntries: limit}), map[string]record{}
			defer store.Close()
			for range rapid.IntRange(1, 100).Draw(t, "calls") {
				time.Sleep(time.Duration(rapid.IntRange(0, 3).Draw(t, "pause")) * 100 * time.Millisecond)
				for key, r := range model {
					if !time.Now().Before(r.expires) {
						delete(model, key)
					}
				}
				key := strconv.Itoa(rapid.IntRange(0, 2*limit).Draw(t, "key"))
				old, value := rapid.StringMatching("[ab]").Draw(t, "old"), rapid.StringMatching("[ab]").Draw(t, "value")
				ttl := time.Duration(rapid.IntRange(1, 40).Draw(t, "ttl")) * 100 * time.Millisecond

				var got []byte
				var err, wantErr error
				switch standing := model[key].value; rapid.SampledFrom([]string{"create", "swap", "delete"}).Draw(t, "method") {
				case "create":
					got, err = store.Create(ctx, key, []byte(value), ttl)
					if standing == "" && len(model) == limit {
						wantErr = backend.ErrFull
					} else if standing == "" {
						model[key] = record{value, time.Now().Add(ttl)}
					}
				case "swap":
					if got, err = store.Swap(ctx, key, []byte(old), []byte(value), ttl); standing == old {
						model[key] = record{value, time.Now().Add(ttl)}
					}
				case "delete":
					if got, err = store.Delete(ctx, key, []byte(old)); standing == old {
						delete(model, key)
					}
				}
				if string(got) != model[key].value || !errors.Is(err, wantErr) {
					t.Fatalf("got %q, %v; want %q, %v", got, err, model[key].value, wantErr)
				}
			}
		})
	})
}

func TestFreesExpiredRecordsUnasked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := memory.New(memory.Options{})
		defer store.Close()
		empty := storetest.LiveHeap()
		for i := range 100_000 {
			ttl := time.Minute
			if i < 1000 { // these come first, and keep every shard in use
				ttl = math.MaxInt64
			}
			if _, err := store.Create(t.Context(), strconv.Itoa(i), make([]byte, 24), ttl); err != nil {
				t.Fatal(err)
			}
		}
		full := storetest.LiveHeap() - empty
		time.Sleep(time.Minute + 2*time.Second)
		if left := storetest.LiveHeap() - empty; left > full/20 {
			t.Errorf("%d of %d bytes are still held", left, full)
		}
		if value, err := store.Get(t.Context(), "7"); value == nil {
			t.Errorf("a live record is gone: %v", err)
		}
	})
}

func TestURL(t *testing.T) {
	store, err := backend.Open(t.Context(), "memory://?max_entries=1")
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	_, first := store.Create(t.Context(), "a", []byte("x"), time.Hour)
	_, second := store.Create(t.Context(), "b", []byte("x"), time.Hour)
	if first != nil || !errors.Is(second, backend.ErrFull) {
		t.Errorf("with room for one record: %v, then %v", first, second)
	}
	for _, url := range []string{"memory://host", "memory:///path", "memory://?max_entries=0", "memory://?max_entries=many"} {
		if _, err := backend.Open(t.Context(), url); !errors.Is(err, backend.ErrInvalid) {
			t.Errorf("Open(%q) = %v", url, err)
		}
	}
}
