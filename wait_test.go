package dedup_test

import (
	"context"
	"slices"
	"strconv"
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

func TestWaiterLearnsOfAResultSoonAfterASecondOfWork(t *testing.T) {
	inWorld(t, func(w *world) {
		w.net.always(fate{there: time.Millisecond})
		late := make([]time.Duration, 101)
		for i := range late {
			key, work := strconv.Itoa(i), 950*time.Millisecond+time.Duration(i)*time.Millisecond
			began := time.Now()
			awaitWork := start(func() error { return errOf(w.rival.Once(w.ctx, key, takes(work, nil))) })
			must(w, errOf(w.g.Once(w.ctx, key, takes(0, errWork), dedup.Wait(time.Minute))))
			late[i] = time.Since(began) - work
			must(w, awaitWork())
		}
		slices.Sort(late)
		if median, worst := late[len(late)/2], slices.Max(late); median > 25*time.Millisecond || worst > 55*time.Millisecond {
			w.Errorf("late by %v at the median, and by %v at worst", median, worst)
		}
	})
}

func TestPollsAreFrequentOnlyWhileThatIsUsefulAndCheap(t *testing.T) {
	const slow, brisk = 7, 28 // polls of each key in a second, with pauses of 100 to 200 ms and of 25 to 50 ms
	for name, c := range map[string]struct {
		keys        int
		roundTrip   time.Duration
		after       time.Duration
		least, most int
	}{
		"a few keys":                 {keys: 20, roundTrip: time.Millisecond, least: brisk - 5, most: brisk},
		"a long wait":                {keys: 20, roundTrip: time.Millisecond, after: time.Minute, least: slow - 1, most: slow},
		"many keys on a quick store": {keys: 400, least: slow - 1, most: slow},
		"a few keys on a slow store": {keys: 20, roundTrip: 5 * time.Millisecond, least: slow - 1, most: slow},
		"one key on a distant store": {keys: 1, roundTrip: 100 * time.Millisecond, least: 3, most: 5},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				w.net.always(fate{there: c.roundTrip})
				var calls sync.WaitGroup
				defer calls.Wait()
				for i := range c.keys {
					key := strconv.Itoa(i)
					calls.Go(func() { w.want(errOf(w.rival.Once(w.ctx, key, takes(c.after+2*time.Second, nil))), nil) })
					pass(time.Microsecond) // which gives each key a jitter of its own
					calls.Go(func() { w.want(errOf(w.g.Once(w.ctx, key, takes(0, errWork), dedup.Wait(time.Hour))), nil) })
				}
				pass(c.after + 300*time.Millisecond) // The first pauses are shorter.
				before := len(w.net.sent("Get"))
				pass(time.Second)
				polls := len(w.net.sent("Get")) - before
				if polls < c.least*c.keys || polls > c.most*c.keys {
					w.Errorf("%d polls of %d keys in a second, want %d to %d of each", polls, c.keys, c.least, c.most)
				}
			})
		})
	}
}
