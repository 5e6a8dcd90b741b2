package dedup_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/storetest"
)

// A move is a world whose Guard g has the world's store as its new one, so that rival is of the third deploy.
type move struct {
	*world
	oldNet *network
	first  *dedup.Guard // has only the previous store
}

func inMove(t *testing.T, test func(m *move)) {
	t.Helper()
	inWorld(t, func(w *world) {
		old := memory.New(memory.Options{})
		m := &move{world: w, oldNet: &network{Store: old}, first: storetest.New(w, old)}
		w.Cleanup(m.oldNet.inTransit.Wait)
		w.g = storetest.New(w, w.net, dedup.WithPrevious(m.oldNet), dedup.WithObserver(w.observe), dedup.WithLogger(slog.New(slog.NewTextHandler(w, nil))))
		test(m)
	})
}

// onEitherStore runs a test once for each store's network, with the Guard that has only that store, and the one that has only the other.
func onEitherStore(t *testing.T, test func(m *move, net *network, there, elsewhere *dedup.Guard)) {
	t.Run("previous", func(t *testing.T) { inMove(t, func(m *move) { test(m, m.oldNet, m.first, m.rival) }) })
	t.Run("new", func(t *testing.T) { inMove(t, func(m *move) { test(m, m.net, m.rival, m.first) }) })
}

func (m *move) wantStatusIn(g *dedup.Guard, want dedup.Status) {
	m.Helper()
	if got, err := g.Inspect(m.ctx, "k"); got != want {
		m.Errorf("status = %q, %v; want %q", got, err, want)
	}
}

func TestAMoveKeepsBothLeasesWhileWorkRuns(t *testing.T) {
	inMove(t, func(m *move) {
		single := start(func() error { return errOf(m.g.Once(m.ctx, "k", takes(3*lease, nil))) })
		batch := start(func() error {
			return errOf(m.g.OnceBatch(m.ctx, []string{"a", "b"}, func(ctx context.Context, _ dedup.Batch) error { return takes(3*lease, nil)(ctx) }))
		})
		pass(2 * lease)
		for _, g := range []*dedup.Guard{m.first, m.rival} {
			m.want(errOf(g.Once(m.ctx, "k", nothing)), dedup.ErrInFlight)
			m.want(errOf(g.Once(m.ctx, "b", nothing)), dedup.ErrInFlight)
		}
		waiter := start(func() error { return errOf(m.g.Once(m.ctx, "k", takes(0, errWork), dedup.Wait(time.Hour))) })
		must(m, errors.Join(single(), batch(), waiter()))
	})
}

func TestToLoseEitherLeaseCancelsTheWork(t *testing.T) {
	onEitherStore(t, func(m *move, net *network, _, elsewhere *dedup.Guard) {
		_, err := m.g.Once(m.ctx, "k", func(ctx context.Context) error {
			net.always(fate{refused: true})
			began := time.Now()
			if <-ctx.Done(); time.Since(began) >= lease {
				m.Errorf("the work was cancelled after %v", time.Since(began))
			}
			pass(lease) // work that is slow to stop keeps the claim that it can
			m.wantStatusIn(elsewhere, dedup.StatusRunning)
			return context.Cause(ctx)
		})
		m.want(err, dedup.ErrLeaseLost)
		m.wantOutcomes(dedup.OpRenew, dedup.OutcomeLeaseLost)
		m.wantStatusIn(elsewhere, dedup.StatusAbsent)
	})
}

func TestToLoseBothLeasesIsReportedOnce(t *testing.T) {
	inMove(t, func(m *move) {
		_, stop := m.acquire("k").KeepAlive(m.ctx)
		defer stop()
		m.net.always(fate{refused: true})
		m.oldNet.always(fate{refused: true})
		pass(lease)
		m.wantOutcomes(dedup.OpRenew, dedup.OutcomeLeaseLost)
	})
}

func TestAMoveNeedsBothStoresAndLeavesNoClaim(t *testing.T) {
	onEitherStore(t, func(m *move, net *network, _, elsewhere *dedup.Guard) {
		token, err := m.g.Issue(m.ctx, "ann")
		must(m, err)
		net.always(fate{refused: true})
		for name, err := range map[string]error{
			"Once": errOf(m.g.Once(m.ctx, "k", nothing)), "Ping": m.g.Ping(m.ctx), "Issue": errOf(m.g.Issue(m.ctx, "ann")),
			"Consume": m.g.Consume(m.ctx, "ann", token), "Transition": m.g.Transition(m.ctx, "k", "", "x"), "Forget": m.g.Forget(m.ctx, "k"),
		} {
			if !errors.Is(err, dedup.ErrUnavailable) || strings.Contains(err.Error(), "previous") != (net == m.oldNet) {
				m.Errorf("%s = %v", name, err)
			}
		}
		m.wantStatusIn(elsewhere, dedup.StatusAbsent)
	})
}

func TestAResultReachesTheStoreThatIsUpAtOnceAndTheOtherLater(t *testing.T) {
	onEitherStore(t, func(m *move, net *network, there, elsewhere *dedup.Guard) {
		result, err := dedup.Do(m.ctx, m.g, "k", func(ctx context.Context) (int, error) {
			defer net.always(fate{refused: true})
			return dedup.Step(ctx, "charge", func(context.Context, dedup.StepInfo) (int, error) { return 7, nil })
		}, dedup.Resumable())
		must(m, err)
		m.want(result.RecordErr, dedup.ErrUnavailable)
		m.wantStatusIn(elsewhere, dedup.StatusDone)
		if deletes := len(m.net.sent("Delete")) + len(m.oldNet.sent("Delete")); deletes > 0 {
			m.Errorf("the journal was removed, though one store has no record")
		}
		net.always(fate{})
		pass(timeout)
		m.wantStatusIn(there, dedup.StatusDone)
		if len(m.net.sent("Delete")) != 1 || len(m.oldNet.sent("Delete")) != 1 {
			m.Errorf("the journal was not removed from both stores")
		}
	})
}

func TestAResultThatIsSupersededInTheNewStoreStaysOutOfThePrevious(t *testing.T) {
	for name, run := range map[string]func(m *move, work func(context.Context) error) error{
		"Once": func(m *move, work func(context.Context) error) error { return errOf(m.g.Once(m.ctx, "k", work)) },
		"OnceBatch": func(m *move, work func(context.Context) error) error {
			return errOf(m.g.OnceBatch(m.ctx, []string{"k"}, func(ctx context.Context, _ dedup.Batch) error { return work(ctx) }))
		},
	} {
		t.Run(name, func(t *testing.T) {
			inMove(t, func(m *move) {
				must(m, run(m, func(context.Context) error {
					m.net.always(fate{refused: true})
					pass(2 * lease)
					must(m, errOf(dedup.Do(m.ctx, m.rival, "k", returns("successor"))))
					m.net.always(fate{})
					return nil
				}))
				m.wantOutcomes(dedup.OpDo, dedup.OutcomeUnrecorded)
				if r, err := dedup.Do(m.ctx, m.g, "k", returns("again")); r.Value != "successor" {
					m.Errorf("Do = %+v, %v", r, err)
				}
			})
		})
	}
}

func TestALosersClaimInThePreviousStoreHidesNoResult(t *testing.T) {
	inMove(t, func(m *move) {
		must(m, errOf(dedup.Do(m.ctx, m.rival, "k", returns(7))))
		m.net.next("Create", fate{there: time.Second})
		intruder := start(func() error { return errOf(m.g.Once(m.ctx, "k", nothing, dedup.Fingerprint([]byte("other")))) })
		if r, err := dedup.Do(m.ctx, m.g, "k", returns(8)); r.Value != 7 {
			m.Errorf("Do = %+v, %v", r, err)
		}
		m.wantStatusIn(m.g, dedup.StatusDone)
		m.want(intruder(), dedup.ErrMismatch)
		m.wantStatusIn(m.first, dedup.StatusAbsent) // a replay copies nothing
	})
}

func TestTheNewStoreHasAsLongAsThePreviousClaimLasts(t *testing.T) {
	inMove(t, func(m *move) {
		m.net.next("Create", fate{silent: true})
		must(m, errOf(m.g.Acquire(m.ctx, "resent", dedup.TTL(time.Second))))
		m.net.always(fate{back: 300 * time.Millisecond})
		m.oldNet.next("Create", fate{back: 550 * time.Millisecond})
		must(m, errOf(m.g.Acquire(m.ctx, "slow", dedup.TTL(time.Second))))

		for key, f := range map[string]fate{"silent": {silent: true}, "refused": {refused: true}} {
			m.net.always(f)
			began := time.Now()
			_, err := m.g.Acquire(m.ctx, key, dedup.TTL(time.Second))
			if m.want(err, dedup.ErrUnavailable); errors.Is(err, errNetwork) != f.refused || time.Since(began) >= time.Second {
				m.Errorf("%s: Acquire = %v after %v", key, err, time.Since(began))
			}
			must(m, errOf(m.first.Acquire(m.ctx, key)))
		}
	})
}

// The new store's answer is so slow that the first win must be renewed.
func TestAWinThatCannotBeRenewedIsFreedInBothStores(t *testing.T) {
	inMove(t, func(m *move) {
		m.oldNet.set(func(c storeCall) fate {
			return map[string]fate{"Create": {back: 1500 * time.Millisecond}, "Swap": {refused: true}}[c.method]
		})
		m.net.next("Create", fate{back: 600 * time.Millisecond})
		m.want(errOf(m.g.Acquire(m.ctx, "k", dedup.TTL(3*time.Second))), errNetwork)
		pass(100 * time.Millisecond)
		must(m, errors.Join(errOf(m.first.Acquire(m.ctx, "k")), errOf(m.rival.Acquire(m.ctx, "k"))))
	})
}

// A slow release makes both wins old. Only the first can be renewed.
func TestAWinThatCannotBeRenewedInTheNewStoreIsFreedInBoth(t *testing.T) {
	inMove(t, func(m *move) {
		must(m, errOf(m.rival.Once(m.ctx, "done", nothing)))
		m.oldNet.set(func(c storeCall) fate {
			if c.method == "Delete" && len(m.oldNet.sent("Delete")) == 1 {
				return fate{back: 1100 * time.Millisecond}
			}
			return map[string]fate{"Swap": {back: 100 * time.Millisecond}}[c.method]
		})
		m.net.next("Swap", fate{refused: true})
		b, _ := m.g.OnceBatch(m.ctx, []string{"done", "k"}, func(context.Context, dedup.Batch) error { return nil }, dedup.Lease(1500*time.Millisecond))
		m.want(b.Errs[1], errNetwork)
		pass(100 * time.Millisecond)
		m.wantStatusIn(m.first, dedup.StatusAbsent)
		m.wantStatusIn(m.rival, dedup.StatusAbsent)
	})
}

func TestAnExtendThatHasLapsedInThePreviousStoreIsNoSuccess(t *testing.T) {
	inMove(t, func(m *move) {
		lock, err := m.g.Acquire(m.ctx, "k", dedup.TTL(time.Minute))
		must(m, err)
		pass(time.Minute - 500*time.Millisecond)
		m.oldNet.next("Swap", fate{back: 400 * time.Millisecond})
		m.net.next("Swap", fate{back: 400 * time.Millisecond})
		m.want(lock.Extend(m.ctx, time.Second), dedup.ErrUnavailable)
	})
}

func TestASlowReleaseDoesNotAgeTheWinsOfItsBatch(t *testing.T) {
	inMove(t, func(m *move) {
		must(m, errOf(m.rival.Once(m.ctx, "done", nothing)))
		m.oldNet.next("Delete", fate{back: 1400 * time.Millisecond})
		ran := false
		b, err := m.g.OnceBatch(m.ctx, []string{"done", "k"}, func(ctx context.Context, _ dedup.Batch) error {
			ran = true
			return ctx.Err()
		}, dedup.Lease(1500*time.Millisecond))
		if !ran || err != nil {
			m.Errorf("OnceBatch = %+v, %v", b, err)
		}
	})
}

func TestAStepsResultThatReachedOnlyTheNewStoreYieldsToTheOneThatWasUsed(t *testing.T) {
	inMove(t, func(m *move) {
		attempt := func(g *dedup.Guard, step func() string) (got string) {
			m.want(errOf(g.Once(m.ctx, "k", func(ctx context.Context) error {
				got, _ = dedup.Step(ctx, "charge", func(context.Context, dedup.StepInfo) (string, error) { return step(), nil })
				m.oldNet.always(fate{})
				return errWork
			}, dedup.Resumable())), errWork)
			return got
		}
		attempt(m.g, func() string {
			m.oldNet.always(fate{refused: true})
			return "never used"
		})
		attempt(m.first, func() string { return "used" })
		if got := attempt(m.g, func() string { return "run again" }); got != "used" {
			m.Errorf("the step gave %q", got)
		}
	})
}

func TestAStepThatLosesInTheNewStoreIsNeverCarriedOver(t *testing.T) {
	inMove(t, func(m *move) {
		must(m, m.g.Transition(m.ctx, "k", "", "new"))
		m.net.next("Swap", fate{there: time.Second})
		await := start(func() error { return m.g.Transition(m.ctx, "k", "new", "paid") })
		must(m, m.rival.Transition(m.ctx, "k", "new", "cancelled"))
		for _, err := range []error{await(), m.g.Transition(m.ctx, "k", "paid", "shipped")} {
			if wrong, ok := errors.AsType[*dedup.StateError](err); !ok || wrong.Current != "cancelled" {
				m.Errorf("Transition = %v", err)
			}
		}
		must(m, m.g.Transition(m.ctx, "k", "cancelled", "refunded"))
		m.want(m.rival.Transition(m.ctx, "k", "cancelled", "refunded"), dedup.ErrDuplicate)
	})
}

func TestAStateThatIsAheadOnAnotherBranchIsNotCarriedOver(t *testing.T) {
	inMove(t, func(m *move) {
		must(m, m.g.Transition(m.ctx, "k", "", "new"))
		must(m, errors.Join(m.first.Transition(m.ctx, "k", "new", "paid"), m.first.Transition(m.ctx, "k", "paid", "shipped")))
		must(m, m.rival.Transition(m.ctx, "k", "new", "cancelled"))
		m.want(m.g.Transition(m.ctx, "k", "new", "cancelled"), dedup.ErrDuplicate)
	})
}

func TestAStepWhoseWriteToEitherStoreIsUnansweredHasAnUnknownOutcome(t *testing.T) {
	onEitherStore(t, func(m *move, net *network, _, _ *dedup.Guard) {
		net.set(func(c storeCall) fate { return fate{cut: bytes.HasSuffix(c.value, []byte("new"))} })
		m.want(m.g.Transition(m.ctx, "k", "", "new"), dedup.ErrUnknownOutcome)
	})
}

func TestAJournalIsNotTakenOverWithAClaimThatEitherStoreHasLost(t *testing.T) {
	onEitherStore(t, func(m *move, net *network, _, _ *dedup.Guard) {
		m.want(errOf(m.g.Once(m.ctx, "k", func(ctx context.Context) error {
			return errOf(dedup.Step(ctx, "charge", func(context.Context, dedup.StepInfo) (int, error) { return 0, errWork }))
		}, dedup.Resumable())), errWork)
		net.set(func(c storeCall) fate {
			if claimKey := strings.Replace(c.key, ":j:", ":d:", 1); claimKey != c.key {
				claim, _ := net.Store.Get(m.ctx, claimKey)
				_, _ = net.Store.Delete(m.ctx, claimKey, claim) // fails once that is gone
			}
			return fate{}
		})
		if ran, err := m.g.Once(m.ctx, "k", nothing, dedup.Resumable()); ran || !errors.Is(err, dedup.ErrUnavailable) {
			m.Errorf("Once = %v, %v", ran, err)
		}
	})
}

func TestForgetDoesNotSplitARunThatComesBetweenItsReads(t *testing.T) {
	inMove(t, func(m *move) {
		m.net.set(func(c storeCall) fate {
			if c.method == "Get" && strings.Contains(c.key, ":d:") {
				return fate{there: time.Second}
			}
			return fate{}
		})
		await := start(func() error { return m.g.Forget(m.ctx, "k") })
		must(m, errOf(m.g.Once(m.ctx, "k", nothing)))
		m.want(await(), dedup.ErrInFlight)
		m.wantStatusIn(m.rival, dedup.StatusDone)
	})
}

func TestPreviousURL(t *testing.T) {
	with := func(previous string) string { return "memory://?previous=" + url.QueryEscape(previous) }
	for _, good := range []string{with("memory://"), with("memory://?namespace=dedup&retention=1h"), with("memory://?namespace=a") + "&namespace=a"} {
		must(t, errOf(storetest.Open(t, good).Acquire(t.Context(), "k")))
	}
	storetest.OpenFails(t, dedup.ErrInvalid, map[string]string{
		with(""):                           "it is empty",
		with("memory://?namespace=a"):      `"dedup", but "a" in the previous URL`,
		with("memory://") + "&namespace=a": `"a", but "dedup" in the previous URL`,
		with(with("memory://")):            "finish one move before the next",
		with("memory://?lease=soon"):       "about the previous store",
		with("memory://?lese=1s"):          "did you mean lease?",
		with("nosuch://ann:SECRET@host"):   "unknown scheme",
		with("memory://ann:SECRET/@host"):  "percent-encode",
		with("memory://?password=SECRET"):  "unknown parameter",
		"memory://?previous=x://:SECRET@h": "percent-encode",
		"x://h?previous=x://h":             "the same store",

		"memory://?previous=x://h?password=a&SECRET": "percent-encode the whole URL",
	})
	for _, opt := range []dedup.Option{dedup.WithPrevious(nil), dedup.WithPrevious(memory.New(memory.Options{}))} {
		if _, err := dedup.Open(t.Context(), with("memory://"), opt); !errors.Is(err, dedup.ErrInvalid) {
			t.Errorf("Open = %v", err)
		}
	}
}
