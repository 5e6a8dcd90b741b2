package storekit_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
)

func sending(t *testing.T, answer func(*storekit.Op) error) *storekit.Store {
	store := storekit.New(storekit.Config{Name: "mine", Send: func(_ context.Context, ops []*storekit.Op) error { return answer(ops[0]) }})
	t.Cleanup(func() { _ = store.Close() })
	return store
}

func TestAFailureIsNeverAnAnswer(t *testing.T) {
	for cause, answer := range map[string]func(*storekit.Op) error{
		"mine: the store gave the call no answer": func(*storekit.Op) error { return nil },
		"mine: one":   func(op *storekit.Op) error { op.Current, op.Err = op.Value, errors.New("one"); return nil },
		"mine: batch": func(op *storekit.Op) error { op.Current, op.Err = op.Value, nil; return errors.New("batch") },
	} {
		if current, err := sending(t, answer).Create(t.Context(), "k", []byte("v"), time.Hour); current != nil || fmt.Sprint(err) != cause {
			t.Errorf("Create = %q, %v; want the error %q", current, err, cause)
		}
	}
}

func TestAFullStoreStillShowsWhatIsInTheWay(t *testing.T) {
	store := sending(t, func(op *storekit.Op) error {
		if op.Kind == storekit.Create {
			return backend.ErrFull
		}
		op.Current, op.Err = map[string][]byte{"taken": []byte("theirs")}[op.Key], nil
		return nil
	})
	if current, err := store.Create(t.Context(), "taken", []byte("v"), time.Hour); string(current) != "theirs" {
		t.Errorf("Create of a key that is taken = %q, %v", current, err)
	}
	if _, err := store.Create(t.Context(), "free", []byte("v"), time.Hour); !errors.Is(err, backend.ErrFull) {
		t.Errorf("Create of a free key = %v", err)
	}
}

func TestBadArgumentsNeverReachSend(t *testing.T) {
	ctx, v := t.Context(), []byte("v")
	store := sending(t, func(op *storekit.Op) error { return fmt.Errorf("Send got %+v", op) })
	errOf := func(_ any, err error) error { return err }
	for i, err := range []error{
		errOf(store.Get(ctx, "")),
		errOf(store.Get(ctx, "a b")),
		errOf(store.Get(ctx, strings.Repeat("k", 201))),
		errOf(store.Create(ctx, "k", v, 0)),
		errOf(store.Create(ctx, "k", make([]byte, backend.MaxValue+1), time.Hour)),
		errOf(store.Swap(ctx, "k", nil, v, time.Hour)),
		errOf(store.Swap(ctx, "k", v, nil, time.Hour)),
		errOf(store.Delete(ctx, "k", nil)),
		errOf(store.Fence(ctx, "k", nil)),
	} {
		if !errors.Is(err, backend.ErrInvalid) {
			t.Errorf("call %d = %v", i, err)
		}
	}
}

func TestACallerThatHasLeftMayChangeItsValue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		seen := make(chan string)
		store := sending(t, func(op *storekit.Op) error {
			time.Sleep(time.Second)
			seen <- string(op.Value)
			return nil
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		value := []byte("v")
		_, err := store.Create(ctx, "k", value, time.Hour)
		if clear(value); !errors.Is(err, context.DeadlineExceeded) || <-seen != "v" {
			t.Errorf("Create = %v, or Send had the caller's own slice", err)
		}
	})
}

// A refusing store embeds one of the kit, and changes a method.
type refusing struct{ *storekit.Store }

func (refusing) Get(context.Context, string) ([]byte, error) { return nil, backend.ErrFull }

func TestAGuardDoesNotBypassAWrapper(t *testing.T) {
	g, err := dedup.New(refusing{sending(t, func(op *storekit.Op) error { op.Err = nil; return nil })})
	if err != nil {
		t.Fatal(err)
	}
	defer g.Close()
	if err := g.Ping(t.Context()); !errors.Is(err, backend.ErrFull) {
		t.Errorf("Ping = %v", err)
	}
}

func TestCloseIsPassedOnOnce(t *testing.T) {
	closes := 0
	store := storekit.New(storekit.Config{Send: func(context.Context, []*storekit.Op) error { return nil }, Close: func() error { closes++; return nil }})
	if err := errors.Join(store.Close(), store.Close()); err != nil || closes != 1 {
		t.Errorf("Close = %v, and was passed on %d times", err, closes)
	}
	if _, err := store.Get(t.Context(), "k"); !errors.Is(err, backend.ErrClosed) {
		t.Errorf("Get after Close = %v", err)
	}
}

func TestAHighBatchCostGivesFewerBatches(t *testing.T) {
	const callers, roundTrip = 6, 5 * time.Millisecond
	// With the high cost, two calls go alone, and the others wait and share a batch.
	for cost, want := range map[time.Duration]int64{0: callers, 2 * roundTrip: 3} {
		synctest.Test(t, func(t *testing.T) {
			var batches atomic.Int64
			store := storekit.New(storekit.Config{MaxBatch: 10, BatchCost: cost, Send: func(_ context.Context, ops []*storekit.Op) error {
				batches.Add(1)
				time.Sleep(roundTrip)
				for _, op := range ops {
					op.Err = nil
				}
				return nil
			}})
			defer store.Close()
			_, _ = store.Get(t.Context(), "first") // measures the round trip
			batches.Store(0)
			var calls sync.WaitGroup
			for i := range callers {
				calls.Go(func() { _, _ = store.Get(t.Context(), fmt.Sprint("key", i)) })
				synctest.Wait()
			}
			calls.Wait()
			if got := batches.Load(); got != want {
				t.Errorf("with a cost of %v there were %d batches, want %d", cost, got, want)
			}
		})
	}
}
