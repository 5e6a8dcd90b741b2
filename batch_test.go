package dedup_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/storetest"
)

func keysOf(letters string) []string { return strings.Split(letters, "") }

func numbered(count int) (keys []string) {
	for i := range count {
		keys = append(keys, fmt.Sprint("key ", i))
	}
	return keys
}

func succeeds(context.Context, dedup.Batch) error { return nil }

func (w *world) wantBatch(b dedup.Batch, first []int, errs ...error) {
	w.Helper()
	if !slices.Equal(b.First, first) || !slices.EqualFunc(b.Errs, errs, errors.Is) {
		w.Errorf("the batch is %v, want %v and %v", b, first, errs)
	}
}

func (w *world) wantStatuses(keys []string, want dedup.Status) {
	w.Helper()
	for _, key := range keys {
		w.wantStatus(key, want)
	}
}

func TestABatchRunsWhatIsNeitherDoneNorRunning(t *testing.T) {
	inWorld(t, func(w *world) {
		must(w, errOf(w.rival.Once(w.ctx, "d", nothing)))
		await := start(func() error { return errOf(w.rival.Once(w.ctx, "r", takes(time.Minute, nil))) })
		defer func() { must(w, await()) }()
		began := time.Now()
		b, err := w.g.OnceBatch(w.ctx, keysOf("adrbar"), func(_ context.Context, b dedup.Batch) error {
			w.wantBatch(b, []int{0, 3}, nil, nil, dedup.ErrInFlight, nil, nil, dedup.ErrInFlight)
			b.First[0], b.Errs[2] = 2, nil // which must not make it done
			return nil
		})
		w.want(err, dedup.ErrInFlight)
		w.wantBatch(b, []int{0, 3}, nil, nil, dedup.ErrInFlight, nil, nil, dedup.ErrInFlight)
		if ran, err := w.rival.Once(w.ctx, "b", nothing); ran || err != nil || time.Since(began) > 0 {
			w.Errorf("after %v, Once = %v, %v", time.Since(began), ran, err)
		}
		w.wantOutcomes(dedup.OpDo, dedup.OutcomeOK, dedup.OutcomeReplayed, dedup.OutcomeInFlight, dedup.OutcomeOK, dedup.OutcomeReplayed, dedup.OutcomeInFlight)

		for _, keys := range [][]string{keysOf("abd"), nil} {
			b, err = w.g.OnceBatch(w.ctx, keys, func(context.Context, dedup.Batch) error { return errWork })
			w.want(err, nil)
			w.wantBatch(b, nil, make([]error, len(keys))...)
		}
	})
}

func TestABatchThatFailsFreesItsKeys(t *testing.T) {
	inWorld(t, func(w *world) {
		b, err := w.g.OnceBatch(w.ctx, keysOf("aba"), func(context.Context, dedup.Batch) error { return errWork })
		w.want(err, errWork)
		w.wantBatch(b, []int{0, 1}, errWork, errWork, errWork)
		if got := storetest.PanicOf(func() {
			_, _ = w.g.OnceBatch(w.ctx, keysOf("ab"), func(context.Context, dedup.Batch) error { panic("oops") })
		}); got != "oops" {
			w.Errorf("the panic is %s", got)
		}
		w.wantStatuses(keysOf("ab"), dedup.StatusAbsent)

		b, err = w.g.OnceBatch(w.ctx, keysOf("aba"), func(_ context.Context, b dedup.Batch) error {
			b.Errs[0] = errWork
			return nil
		})
		w.want(err, errWork)
		w.wantBatch(b, []int{0, 1}, errWork, nil, errWork)
		w.wantStatus("a", dedup.StatusAbsent)
		w.wantStatus("b", dedup.StatusDone)
	})
}

func TestAFinalErrorEndsOnlyTheKeyThatItNames(t *testing.T) {
	declined := dedup.Final("declined", errWork)
	isFinal := func(err error) bool { _, is := dedup.AsFinal(err); return is }
	inWorld(t, func(w *world) {
		decline := func(context.Context, dedup.Batch) error { return declined }
		if b, err := w.g.OnceBatch(w.ctx, keysOf("ab"), decline); err == nil || isFinal(err) || b.Errs[0] == nil || isFinal(b.Errs[0]) {
			w.Errorf("for two keys, OnceBatch = %v, %v", b, err)
		}
		w.wantStatuses(keysOf("ab"), dedup.StatusAbsent)

		w.want(errOf(w.g.OnceBatch(w.ctx, keysOf("a"), decline)), declined)
		b, err := w.g.OnceBatch(w.ctx, keysOf("abc"), func(_ context.Context, b dedup.Batch) error {
			b.Errs[1], b.Errs[2] = declined, errNetwork
			return nil
		})
		w.want(err, errNetwork) // an outer call would record a final one
		if _, again := w.rival.Once(w.ctx, "b", nothing); !isFinal(b.Errs[0]) || !isFinal(again) {
			w.Errorf("the replays are %v and %v", b.Errs[0], again)
		}
	})
}

func TestWrongBatches(t *testing.T) {
	inWorld(t, func(w *world) {
		for cause, test := range map[string]struct {
			keys []string
			fn   func(context.Context, dedup.Batch) error
			opt  dedup.CallOption
		}{
			"index 1 has 0 bytes":  {keys: []string{"a", ""}, fn: succeeds},
			"index 0 has 65537":    {keys: []string{strings.Repeat("a", dedup.MaxKey+1)}, fn: succeeds},
			"the limit is 10000":   {keys: numbered(dedup.MaxBatch + 1), fn: succeeds},
			"the function is nil":  {keys: keysOf("a")},
			"Resumable does not":   {keysOf("a"), succeeds, dedup.Resumable()},
			"Wait does not":        {keysOf("a"), succeeds, dedup.Wait(time.Second)},
			"Fingerprint does not": {keysOf("a"), succeeds, dedup.Fingerprint([]byte("x"))},
		} {
			b, err := w.g.OnceBatch(w.ctx, test.keys, test.fn, test.opt)
			if !errors.Is(err, dedup.ErrInvalid) || !strings.Contains(err.Error(), cause) || len(b.Errs) != len(test.keys) || slices.Contains(b.Errs, nil) {
				w.Errorf("OnceBatch = %v, want %q for each key", err, cause)
			}
		}
		if len(w.net.sent("")) > 0 {
			w.Error("the store was called")
		}
		must(w, errOf(w.g.Once(w.ctx, "outer", func(ctx context.Context) error {
			return errOf(w.g.OnceBatch(ctx, keysOf("a"), func(ctx context.Context, _ dedup.Batch) error {
				w.want(errOf(dedup.StepKey(ctx, "charge")), dedup.ErrInvalid)
				w.want(errOf(dedup.Fence(ctx)), dedup.ErrInvalid)
				return nil
			}))
		})))
	})
}

func TestABatchIsKeptWhileItsWorkRuns(t *testing.T) {
	inWorld(t, func(w *world) {
		must(w, errOf(w.g.OnceBatch(w.ctx, keysOf("abc"), func(ctx context.Context, _ dedup.Batch) error {
			pass(lease)
			w.net.next("Swap", fate{cut: true})
			pass(3 * lease)
			w.wantStatuses(keysOf("abc"), dedup.StatusRunning)
			return ctx.Err()
		}, dedup.Retention(time.Hour))))
		w.wantStatuses(keysOf("abc"), dedup.StatusDone)
		pass(time.Hour)
		w.wantStatuses(keysOf("abc"), dedup.StatusAbsent)
	})
}

func TestToLoseOneKeyCancelsABatchAndKeepsTheOthers(t *testing.T) {
	for name, lose := range map[string]func(w *world, claim storeCall){
		"its claim is gone": func(w *world, claim storeCall) { must(w, errOf(w.store.Delete(w.ctx, claim.key, claim.value))) },
		"its server is silent": func(w *world, claim storeCall) {
			w.net.set(func(c storeCall) fate { return fate{silent: c.key == claim.key} })
		},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				_, err := w.g.OnceBatch(w.ctx, keysOf("abc"), func(ctx context.Context, _ dedup.Batch) error {
					lose(w, w.net.sent("Create")[1])
					pass(lease - lease/10)
					cause := context.Cause(ctx)
					pass(3 * lease)
					running := 0
					for _, key := range keysOf("abc") {
						if status, _ := w.rival.Inspect(w.ctx, key); status == dedup.StatusRunning {
							running++
						}
					}
					if running != 2 {
						w.Errorf("%d keys are still held", running)
					}
					return cause
				})
				w.want(err, dedup.ErrLeaseLost)
				w.wantOutcomes(dedup.OpRenew, dedup.OutcomeLeaseLost)
			})
		})
	}
}

func TestWinsThatGrowOldBesideASlowClaimAreRenewed(t *testing.T) {
	inWorld(t, func(w *world) {
		w.net.next("Create", fate{silent: true}) // for a third of the timeout, which is most of the lease
		must(w, errOf(w.g.OnceBatch(w.ctx, keysOf("abc"), func(ctx context.Context, b dedup.Batch) error {
			w.wantBatch(b, []int{0, 1, 2}, nil, nil, nil)
			return ctx.Err()
		}, dedup.Lease(1800*time.Millisecond))))

		w.net.next("Create", fate{silent: true}) // and now all of it, so they are claimed again
		b, err := w.g.OnceBatch(w.ctx, keysOf("xyz"), func(ctx context.Context, _ dedup.Batch) error {
			w.wantStatuses(keysOf("xyz"), dedup.StatusRunning)
			return ctx.Err()
		}, dedup.Lease(time.Second))
		must(w, err)
		w.wantBatch(b, []int{0, 1, 2}, nil, nil, nil)
	})
}

func TestABatchOutlastsLostRepliesAndLeavesNoClaimBehind(t *testing.T) {
	inWorld(t, func(w *world) {
		for _, method := range []string{"Create", "Swap"} {
			w.net.next(method, fate{cut: true})
			keys := []string{method + "1", method + "2"}
			b, _ := w.g.OnceBatch(w.ctx, keys, succeeds)
			w.wantBatch(b, []int{0, 1}, nil, nil)
			w.wantStatuses(keys, dedup.StatusDone)
		}

		w.net.next("Create", fate{there: time.Second})
		ctx, cancel := context.WithTimeout(w.ctx, time.Second/2)
		defer cancel()
		b, _ := w.g.OnceBatch(ctx, keysOf("ab"), succeeds)
		w.wantBatch(b, nil, context.DeadlineExceeded, context.DeadlineExceeded)
		pass(time.Second)
		w.wantStatuses(keysOf("ab"), dedup.StatusAbsent)
	})
}

func TestABatchThatCannotBeRecordedSucceedsAndIsRecordedLate(t *testing.T) {
	inWorld(t, func(w *world) {
		began := time.Now()
		must(w, errOf(w.g.OnceBatch(w.ctx, keysOf("abcdef"), func(context.Context, dedup.Batch) error {
			w.net.always(fate{refused: true})
			return nil
		}, call.NewOption(call.InOrder, 0))))
		if took := time.Since(began); took > 2*timeout {
			w.Errorf("it took %v", took)
		}
		w.wantLog("keys=6")
		w.wantOutcomes(dedup.OpDo, slices.Repeat([]dedup.Outcome{dedup.OutcomeUnrecorded}, 6)...)
		w.net.always(fate{})
		pass(timeout)
		w.wantStatuses(keysOf("abcdef"), dedup.StatusDone)
	})
}

// The store grants every call, and takes a millisecond for each batch of up to 256.
func TestTheRoundTripsOfABatch(t *testing.T) {
	for want, opt := range map[time.Duration]dedup.CallOption{2 * time.Millisecond: {}, 3 * time.Millisecond: call.NewOption(call.InOrder, 0)} {
		synctest.Test(t, func(t *testing.T) {
			store := storekit.New(storekit.Config{MaxBatch: 256, Send: func(_ context.Context, ops []*storekit.Op) error {
				time.Sleep(time.Millisecond)
				for _, op := range ops {
					op.Current, op.Err = op.Value, nil
				}
				return nil
			}})
			defer store.Close()
			began := time.Now()
			must(t, errOf(storetest.New(t, store).OnceBatch(t.Context(), numbered(500), succeeds, opt)))
			if took := time.Since(began); took != want {
				t.Errorf("500 keys took %v, want %v", took, want)
			}
		})
	}
}

func TestOverlappingBatchesOnABadNetworkDoEachKeyOnce(t *testing.T) {
	for seed := range uint64(30) {
		inWorld(t, func(w *world) {
			var (
				mu            sync.Mutex
				dice          = rand.New(rand.NewPCG(seed, 0))
				running, done = map[string]bool{}, map[string]int{}
			)
			roll := func(n int) int {
				mu.Lock()
				defer mu.Unlock()
				return dice.IntN(n)
			}
			w.net.set(func(storeCall) fate {
				return fate{there: time.Duration(roll(50)) * time.Millisecond, cut: roll(10) == 0, refused: roll(10) == 0}
			})
			work := func(keys []string) func(context.Context, dedup.Batch) error {
				return func(_ context.Context, b dedup.Batch) error {
					for _, i := range b.First {
						if roll(4) == 0 {
							b.Errs[i] = errWork
						}
					}
					note := func(isRunning bool) {
						mu.Lock()
						defer mu.Unlock()
						for _, i := range b.First {
							if running[keys[i]] == isRunning {
								w.Errorf("with seed %d, %s ran twice at once", seed, keys[i])
							}
							if running[keys[i]] = isRunning; !isRunning && b.Errs[i] == nil {
								done[keys[i]]++
							}
						}
					}
					note(true)
					time.Sleep(time.Duration(roll(60)) * time.Second)
					note(false)
					return nil
				}
			}
			var wg sync.WaitGroup
			for range 4 {
				keys := numbered(12)
				rand.New(rand.NewPCG(seed, uint64(roll(1000)))).Shuffle(len(keys), func(i, j int) { keys[i], keys[j] = keys[j], keys[i] })
				wg.Go(func() {
					for errOf(w.g.OnceBatch(w.ctx, keys, work(keys))) != nil {
						time.Sleep(5 * time.Second)
					}
				})
			}
			wg.Wait()
			for _, key := range numbered(12) {
				if done[key] != 1 {
					w.Errorf("with seed %d, %s was done %d times", seed, key, done[key])
				}
			}
		})
	}
}
