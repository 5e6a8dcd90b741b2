package dedup_test

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/storetest"
)

const (
	largeSize = 500 << 10
	linkSpeed = 2_500_000 // bytes a second, or 20 Mbit/s
)

func timeOnLink(bytes int) time.Duration { return time.Duration(bytes) * time.Second / linkSpeed }

// narrow has all values share one link, in order of arrival.
func (w *world) narrow() {
	var (
		mu        sync.Mutex
		busyUntil time.Time
	)
	w.net.set(func(c storeCall) fate {
		mu.Lock()
		defer mu.Unlock()
		wait := max(time.Until(busyUntil), 0) + timeOnLink(len(c.value))
		busyUntil = time.Now().Add(wait)
		return fate{there: wait, back: time.Millisecond}
	})
}

// largeSent counts the calls that have carried at least so many bytes.
func (w *world) largeSent(size int) (count int) {
	for _, c := range w.net.sent("") {
		if len(c.value) >= size {
			count++
		}
	}
	return count
}

// together starts calls, and returns the way to await them.
func together(calls int, call func(key string)) (await func()) {
	var wg sync.WaitGroup
	for i := range calls {
		wg.Go(func() { call(strconv.Itoa(i)) })
	}
	return wg.Wait
}

// doLarge runs work of a second, and expects its result to be recorded.
func (w *world) doLarge(g *dedup.Guard, key string, size int, opts ...dedup.CallOption) {
	result, err := dedup.Do(w.ctx, g, key, func(context.Context) (string, error) {
		time.Sleep(time.Second)
		return strings.Repeat("x", size), nil
	}, opts...)
	if err = errors.Join(err, result.RecordErr); err != nil {
		w.Errorf("key %s: %v", key, err)
	}
}

func TestLargeResultsAreRecordedOnceAndKeepTheirKeysMeanwhile(t *testing.T) {
	short := dedup.Lease(2 * time.Second)
	for name, c := range map[string]struct {
		calls, size int
		opts        []dedup.CallOption
	}{
		"a few large ones":    {60, largeSize, []dedup.CallOption{short}},
		"many smaller ones":   {1000, 20 << 10, []dedup.CallOption{short}},
		"waiting past MaxRun": {60, largeSize, []dedup.CallOption{short, dedup.MaxRun(2 * time.Second)}},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				held, stop := w.acquire("kept").KeepAlive(w.ctx)
				defer stop()
				w.narrow()
				began, needed := time.Now(), timeOnLink(c.calls*c.size)
				await := together(c.calls, func(key string) { w.doLarge(w.g, key, c.size, c.opts...) })
				for time.Since(began) < needed {
					pass(time.Second)
					for i := range c.calls {
						if ran, _ := w.rival.Once(w.ctx, strconv.Itoa(i), nothing); ran {
							w.Errorf("key %d ran again after %v", i, time.Since(began))
						}
					}
				}
				await()
				must(w, context.Cause(held))
				if took, sent := time.Since(began)-time.Second, w.largeSent(c.size); took > needed*11/10 || sent != c.calls {
					w.Errorf("%d results were sent in %v, where the link needs %v for %d", sent, took, needed, c.calls)
				}
			})
		})
	}
}

func TestSmallerCallsPassLargeResults(t *testing.T) {
	inWorld(t, func(w *world) {
		w.narrow()
		defer together(40, func(key string) { w.doLarge(w.g, key, largeSize) })()
		pass(2 * time.Second)
		for _, size := range []int{10, 2 << 10} {
			began := time.Now()
			w.doLarge(w.g, "small"+strconv.Itoa(size), size)
			// Its claim and its record each find one result on the link.
			if waited := time.Since(began) - time.Second; waited > 2*timeOnLink(largeSize)+50*time.Millisecond {
				w.Errorf("a call with a result of %d bytes waited for %v", size, waited)
			}
		}
	})
}

func TestLargeStepsWaitForTheLink(t *testing.T) {
	inWorld(t, func(w *world) {
		w.narrow()
		const calls, size = 60, 400 << 10
		together(calls, func(key string) {
			_, err := w.g.Once(w.ctx, key, func(ctx context.Context) error {
				return errOf(dedup.Step(ctx, "render", gives(strings.Repeat("x", size), nil)))
			}, dedup.Resumable(), dedup.Lease(2*time.Second))
			if err != nil {
				w.Errorf("key %s: %v", key, err)
			}
		})()
		if sent := w.largeSent(size); sent != calls {
			w.Errorf("%d journals were sent for %d steps", sent, calls)
		}
	})
}

func TestLargeResultsOfAMoveWaitForTheLink(t *testing.T) {
	inWorld(t, func(w *world) {
		w.narrow()
		g := storetest.New(w, memory.New(memory.Options{}), dedup.WithPrevious(w.net))
		together(40, func(key string) { w.doLarge(g, key, largeSize, dedup.Lease(2*time.Second)) })()
		if sent := w.largeSent(largeSize); sent != 40 {
			w.Errorf("%d results were sent for 40 calls", sent)
		}
	})
}

func TestARenewalDoesNotOvertakeItsLargeResult(t *testing.T) {
	inWorld(t, func(w *world) {
		w.net.set(func(c storeCall) fate { return fate{there: timeOnLink(len(c.value))} })
		w.doLarge(w.g, "k", largeSize, dedup.Lease(3300*time.Millisecond)) // the renewal is due when half of the result has left
		if sent := w.largeSent(largeSize); sent != 1 {
			w.Errorf("the result was sent %d times", sent)
		}
	})
}

func TestASlowLargeResultIsNotSentAgain(t *testing.T) {
	inWorld(t, func(w *world) {
		w.net.next("Swap", fate{there: timeout / 2})
		w.doLarge(w.g, "k", largeSize)
		if sent := w.largeSent(largeSize); sent != 1 {
			w.Errorf("the result was sent %d times", sent)
		}
	})
}

func TestALargeResultThatFailsAfterALongWaitIsTriedAgain(t *testing.T) {
	for name, mishap := range map[string]fate{"refused": {refused: true}, "silent": {silent: true}} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				w.narrow()
				await := together(40, func(key string) { w.doLarge(w.g, key, largeSize) })
				pass(2*time.Second + timeout)
				w.net.next("Swap", mishap)
				await()
				if sent := w.largeSent(largeSize); sent != 41 {
					w.Errorf("%d results were sent for 40 calls and one mishap", sent)
				}
			})
		})
	}
}

func TestLargeResultsReturnFromASilentStoreInOneTimeoutAndAreRecordedLater(t *testing.T) {
	inWorld(t, func(w *world) {
		await := together(40, func(key string) {
			result, _ := dedup.Do(w.ctx, w.g, key, func(context.Context) (string, error) {
				time.Sleep(time.Second)
				return strings.Repeat("x", largeSize), nil
			}, dedup.Lease(2*time.Second))
			w.want(result.RecordErr, dedup.ErrUnavailable)
		})
		pass(time.Second / 2)
		w.net.always(fate{silent: true})
		began := time.Now()
		await()
		if took := time.Since(began); took > timeout+time.Second {
			w.Errorf("the calls returned after %v", took)
		}
		pass(2 * timeout) // for the claims to lapse
		sentInVain := w.largeSent(largeSize)
		w.narrow()
		pass(4 * timeout)
		if sent := w.largeSent(largeSize) - sentInVain; sent != 40 {
			w.Errorf("%d results were sent for 40 calls, once the store was back", sent)
		}
		for i := range 40 {
			w.wantStatus(strconv.Itoa(i), dedup.StatusDone)
		}
	})
}
