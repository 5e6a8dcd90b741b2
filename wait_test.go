package dedup_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dedup/dedup"
)

// occupy has g run fn on the key "k". await checks how that ended.
func (w *world) occupy(g *dedup.Guard, fn func(context.Context) error, want error) (await func()) {
	result := start(func() error { return errOf(g.Once(w.ctx, "k", fn)) })
	return func() { w.want(result(), want) }
}

func TestWaitEnds(t *testing.T) {
	for name, c := range map[string]struct {
		meanwhile func(w *world, cancel func())
		want      error
		within    time.Duration
	}{
		"with the wait":    {func(*world, func()) {}, dedup.ErrInFlight, time.Minute},
		"with the context": {func(_ *world, cancel func()) { cancel() }, context.Canceled, 0},
		"with the Guard":   {func(w *world, _ func()) { must(w, w.g.Close()) }, dedup.ErrUnavailable, 0},
		"with the store":   {func(w *world, _ func()) { w.net.always(fate{silent: true}) }, dedup.ErrUnavailable, timeout + time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				defer w.occupy(w.rival, takes(10*time.Minute, nil), nil)()
				ctx, cancel := context.WithCancel(w.ctx)
				defer cancel()
				began := time.Now()
				await := start(func() error { return errOf(w.g.Once(ctx, "k", nothing, dedup.Wait(time.Minute))) })
				c.meanwhile(w, cancel)
				w.want(await(), c.want)
				if took := time.Since(began); took > c.within {
					w.Errorf("took %v", took)
				}
				pass(0)
				calls := len(w.net.sent(""))
				if pass(time.Minute); len(w.net.sent("")) != calls {
					w.Error("polling went on without a waiter")
				}
			})
		})
	}
}

func TestWaitersShareOnePollerAndOneClaimant(t *testing.T) {
	const waiters = 1000
	inWorld(t, func(w *world) {
		defer w.occupy(w.rival, takes(10*time.Second, errWork), errWork)()
		w.net.always(fate{there: time.Millisecond})
		var runs atomic.Int32
		var wg sync.WaitGroup
		for range waiters {
			wg.Go(func() {
				result, err := dedup.Do(w.ctx, w.g, "k", func(context.Context) ([]byte, error) {
					runs.Add(1)
					return []byte("v"), nil
				}, dedup.Wait(time.Minute))
				if err != nil || string(result.Value) != "v" {
					w.Errorf("Do = %+v, %v", result, err)
				}
				clear(result.Value) // nobody else's
			})
		}
		wg.Wait()
		if polls, claims := len(w.net.sent("Get")), len(w.net.sent("Create"))-waiters; runs.Load() != 1 || polls > 110 || claims != 1 {
			w.Errorf("%d runs, %d polls in 10 s, and %d claims after each waiter's first", runs.Load(), polls, claims)
		}
	})
}

func TestWaiterInTheHoldersGuardIsToldAtOnce(t *testing.T) {
	inWorld(t, func(w *world) {
		began := time.Now()
		defer w.occupy(w.g, takes(time.Minute, nil), nil)()
		must(w, errOf(w.g.Once(w.ctx, "k", takes(0, errWork), dedup.Wait(time.Hour))))
		if took := time.Since(began); took != time.Minute {
			w.Errorf("took %v", took)
		}
	})
}

func TestWaiterTakesOverFromAHolderThatDied(t *testing.T) {
	inWorld(t, func(w *world) {
		defer w.occupy(w.g, takes(time.Hour, errWork), errWork)()
		w.net.always(fate{silent: true})
		began := time.Now()
		w.wantResult(dedup.Do(w.ctx, w.rival, "k", returns("v"), dedup.Wait(time.Minute)))(ran("v"))
		if took := time.Since(began); took < lease || took > lease+200*time.Millisecond {
			w.Errorf("took %v", took)
		}
	})
}

func TestWaiterSeesASuccessorsFingerprint(t *testing.T) {
	inWorld(t, func(w *world) {
		awaitFirst := w.occupy(w.rival, takes(time.Second, errWork), errWork)
		w.net.set(func(c storeCall) fate { return fate{refused: c.method == "Get"} })
		waiter := start(func() error { return errOf(w.g.Once(w.ctx, "k", nothing, dedup.Wait(time.Minute))) })
		awaitFirst()
		must(w, errOf(w.rival.Once(w.ctx, "k", nothing, dedup.Fingerprint([]byte("other")))))
		w.net.always(fate{})
		w.want(waiter(), dedup.ErrMismatch)
	})
}

func TestWaiterLooksOnceMoreBeforeItGivesUp(t *testing.T) {
	for range 20 { // the polls have jitter
		inWorld(t, func(w *world) {
			defer w.occupy(w.rival, takes(4950*time.Millisecond, nil), nil)()
			must(w, errOf(w.g.Once(w.ctx, "k", takes(0, errWork), dedup.Wait(5*time.Second))))
		})
	}
}
