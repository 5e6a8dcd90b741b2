package dedup_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/storetest"
)

// A user makes calls, and remembers its locks and tokens.
type user struct {
	locks  []*dedup.Lock
	tokens []string
}

// anyCall draws a call. It returns all that the caller learns as text.
func anyCall(t *rapid.T, value int) (call func(*user, *dedup.Guard) string, needsBoth bool) {
	ctx := context.Background()
	key := rapid.SampledFrom([]string{"a", "b"}).Draw(t, "key")
	n := rapid.IntRange(0, 3).Draw(t, "n")
	fingerprint := dedup.Fingerprint([]byte{byte(rapid.IntRange(0, 1).Draw(t, "fingerprint"))})
	calls := map[string]func(*user, *dedup.Guard) string{
		"Do": func(_ *user, g *dedup.Guard) string {
			return fmt.Sprint(dedup.Do(ctx, g, key, func(context.Context) (int, error) {
				return value, []error{nil, errWork, errWork, dedup.Final("no", errWork)}[n]
			}, fingerprint))
		},
		"steps": func(_ *user, g *dedup.Guard) string {
			var seen []any
			_, err := g.Once(ctx, "steps "+key, func(ctx context.Context) error {
				for step := range 3 {
					got, err := dedup.Step(ctx, fmt.Sprint(step), func(_ context.Context, info dedup.StepInfo) (int, error) {
						if seen = append(seen, info); step == n {
							return 0, errWork
						}
						return value, nil
					})
					if seen = append(seen, got); err != nil {
						return err
					}
				}
				return nil
			}, dedup.Resumable(), fingerprint)
			return fmt.Sprint(seen, err)
		},
		"OnceBatch": func(_ *user, g *dedup.Guard) string {
			return fmt.Sprint(g.OnceBatch(ctx, []string{key, fmt.Sprint(n), fmt.Sprint(value % 5)}, func(_ context.Context, b dedup.Batch) error {
				b.Errs[b.First[0]] = []error{nil, errWork}[value%2]
				return nil
			}))
		},
		"Peek": func(_ *user, g *dedup.Guard) string {
			return fmt.Sprint(dedup.Peek[int](ctx, g, key)) + fmt.Sprint(dedup.Peek[int](ctx, g, "steps "+key))
		},
		"Forget": func(_ *user, g *dedup.Guard) string {
			return fmt.Sprint(g.Forget(ctx, key), g.Forget(ctx, "steps "+key))
		},
		"Acquire": func(u *user, g *dedup.Guard) string {
			lock, err := g.Acquire(ctx, key, dedup.TTL(time.Hour))
			if err == nil {
				u.locks = append(u.locks, lock)
			}
			return fmt.Sprint(err)
		},
		"Release": func(u *user, _ *dedup.Guard) string {
			if n >= len(u.locks) {
				return ""
			}
			return fmt.Sprint(u.locks[n].Extend(ctx, time.Hour), u.locks[n].Release(ctx))
		},
		"Issue": func(u *user, g *dedup.Guard) string {
			token, err := g.Issue(ctx, key)
			u.tokens = append(u.tokens, token)
			return fmt.Sprint(err)
		},
		"Consume": func(u *user, g *dedup.Guard) string {
			if n >= len(u.tokens) {
				return ""
			}
			return fmt.Sprint(g.Consume(ctx, key, u.tokens[n]))
		},
		"Transition": func(_ *user, g *dedup.Guard) (text string) {
			// Some walks are longer than the trail.
			for i := range []int{1, 2, 3, 40}[n] {
				states := []string{"", "x", "y", "x"}
				text += fmt.Sprint(g.Transition(ctx, key, states[(value+i)%3], states[(value+i)%3+1]))
			}
			return text
		},
	}
	name := rapid.SampledFrom(slices.Sorted(maps.Keys(calls))).Draw(t, "call")
	return calls[name], name == "Forget"
}

func TestTwoNeighbouringDeploysActAsOneGuard(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		newGuard := func(store backend.Store, opts ...dedup.Option) *dedup.Guard {
			g, err := dedup.New(store, opts...)
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { _ = g.Close() })
			return g
		}
		stores := []backend.Store{memory.New(memory.Options{}), memory.New(memory.Options{})}
		both := newGuard(stores[1], dedup.WithPrevious(stores[0]))
		neighbour := newGuard(stores[rapid.IntRange(0, 1).Draw(t, "the neighbour's store")])
		alone := newGuard(memory.New(memory.Options{}))
		var moving, staying user
		for value := range 60 {
			call, needsBoth := anyCall(t, value)
			g := both
			if !needsBoth && rapid.Bool().Draw(t, "on the neighbour") {
				g = neighbour
			}
			if got, want := call(&moving, g), call(&staying, alone); got != want {
				t.Fatalf("the call gave %s, and with one store %s", got, want)
			}
		}
	})
}

// Each step has a retention of its own, so a key's state often expires in one store and stands in the other.
func TestStatesExpireInAMoveAsInOneStore(t *testing.T) {
	type call struct {
		after, retention time.Duration
		from, steps      int
		onNeighbour      bool
	}
	anyWalk := rapid.Custom(func(t *rapid.T) call {
		return call{
			after:       rapid.SampledFrom([]time.Duration{0, 0, time.Hour, 3 * time.Hour}).Draw(t, "after"),
			retention:   rapid.SampledFrom([]time.Duration{time.Hour, 2 * time.Hour, 9 * time.Hour}).Draw(t, "retention"),
			from:        rapid.IntRange(0, 2).Draw(t, "from"),
			steps:       rapid.SampledFrom([]int{1, 1, 1, 2, 40}).Draw(t, "steps"), // some are longer than the trail
			onNeighbour: rapid.Bool().Draw(t, "on the neighbour"),
		}
	})
	rapid.Check(t, func(rt *rapid.T) {
		walks := rapid.SliceOfN(anyWalk, 30, 30).Draw(rt, "walks")
		neighboursStore := rapid.IntRange(0, 1).Draw(rt, "the neighbour's store")
		var difference string
		synctest.Test(t, func(t *testing.T) {
			stores := []backend.Store{memory.New(memory.Options{}), memory.New(memory.Options{})}
			both := storetest.New(t, stores[1], dedup.WithPrevious(stores[0]), dedup.WithRetention(time.Hour))
			neighbour := storetest.New(t, stores[neighboursStore])
			alone := storetest.New(t, memory.New(memory.Options{}))
			for n, walk := range walks {
				time.Sleep(walk.after)
				g := both
				if walk.onNeighbour {
					g = neighbour
				}
				from := []string{"", "x", "y"}[walk.from]
				for range walk.steps {
					to := map[string]string{"": "x", "x": "y", "y": "x"}[from]
					got := fmt.Sprint(g.Transition(t.Context(), "k", from, to, dedup.Retention(walk.retention)))
					want := fmt.Sprint(alone.Transition(t.Context(), "k", from, to, dedup.Retention(walk.retention)))
					if got != want {
						difference = fmt.Sprintf("walk %d gave %s, and with one store %s", n, got, want)
						return
					}
					from = to
				}
			}
		})
		if difference != "" {
			rt.Fatal(difference)
		}
	})
}
