package dedup_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
)

func (m *move) wantCopies(want ...dedup.Copies) {
	m.Helper()
	listed := m.listStored(m.g)
	if len(listed) != len(want) || len(want) > 0 && listed[0].Copies != want[0] {
		m.Errorf("the list is %+v, want the copies %q", listed, want)
	}
}

func TestATaskOfAMoveIsInBothStores(t *testing.T) {
	onEitherStore(t, func(m *move, _ *network, there, _ *dedup.Guard) {
		till := new(till)
		both, single := newTask(m.world, m.g, till.run), newTask(m.world, there, till.run)
		m.wantDo(both, "done", five, "paid 5, ran, accepted", nil)
		m.wantDo(single, "done", five, "paid 5, replayed, accepted", nil)
		must(m, errOf(both.Cancel(m.ctx, "absent")))
		m.wantDo(single, "absent", five, "final cancelled, replayed", nil)

		till.failAt("mail", errWork)
		m.wantDo(both, "k", five, ", ran, accepted", errWork)
		m.wantCopies("")
		m.wantDo(single, "k", order{Cents: 6}, "", dedup.ErrMismatch)
		till.set(nil)
		m.wantDo(single, "k", five, "paid 5, ran, accepted", nil)
		m.wantCopies(dedup.CopiesDiffer)
		m.want(errOf(both.Cancel(m.ctx, "k")), dedup.ErrFinished)
		m.wantCopies()
		m.wantRuns(till, "charge 5", "mail 5", "charge 5", "mail 5", "mail 5 again")
	})
}

func TestATaskIsNotAcceptedUntilBothStoresHaveIt(t *testing.T) {
	onEitherStore(t, func(m *move, net *network, _, _ *dedup.Guard) {
		till := new(till)
		net.when(func(c storeCall) bool { return c.method == "Create" }, fate{refused: true})
		m.wantDo(newTask(m.world, m.g, till.run), "k", five, "", dedup.ErrUnavailable)
		m.want(errOf(newTask(m.world, m.g, till.run).Cancel(m.ctx, "other")), dedup.ErrUnavailable)
		m.wantRuns(till)
	})
}

func TestATaskThatTheNewStoreAcceptedBeatsOneThatWasNeverCopied(t *testing.T) {
	inMove(t, func(m *move) {
		till := new(till)
		both, third := newTask(m.world, m.g, till.run), newTask(m.world, m.rival, till.run)
		m.oldNet.next("Create", fate{back: time.Second})
		slow := start(func() error { return errOf(both.Do(m.ctx, "k", order{Cents: 6})) })
		till.failAt("mail", errWork)
		m.wantDo(third, "k", five, ", ran, accepted", errWork)
		m.want(slow(), dedup.ErrMismatch)
		m.wantCopies("")
		m.wantRuns(till, "charge 5", "mail 5")
	})
}

func TestAnOutcomeThatReachedOnlyTheNewStoreYieldsToThePreviousOne(t *testing.T) {
	inMove(t, func(m *move) {
		till := new(till)
		both := newTask(m.world, m.g, till.run)
		m.oldNet.when(closesTask, fate{refused: true})
		m.wantDo(both, "k", five, ", ran, accepted", dedup.ErrUnknownOutcome)
		m.wantPeek(both, "k", " [] dedup: store unavailable: the previous store: connection reset")
		m.oldNet.always(fate{})
		must(m, errOf(newTask(m.world, m.first, till.run).Cancel(m.ctx, "k")))
		const cancelled = "done [{charge true} {mail true}] the task was cancelled"
		m.wantPeek(both, "k", cancelled)
		m.wantPeek(newTask(m.world, m.rival, till.run), "k", cancelled)
	})
}

func TestAHalfWrittenCancellationGainsTheStepsThatRanAfterIt(t *testing.T) {
	inMove(t, func(m *move) {
		till := new(till)
		both, first := newTask(m.world, m.g, till.run), newTask(m.world, m.first, till.run)
		till.failAt("charge", dedup.NoEffect(errWork))
		m.wantDo(both, "k", five, ", ran, accepted", errWork)
		m.oldNet.when(closesTask, fate{refused: true})
		m.want(errOf(both.Cancel(m.ctx, "k")), dedup.ErrUnavailable)
		m.oldNet.always(fate{})
		pass(time.Second)

		till.failAt("mail", errWork)
		m.wantDo(first, "k", five, ", ran, accepted", errWork)
		steps, err := both.Cancel(m.ctx, "k")
		if want := "[{charge true} {mail false}]"; err != nil || stepsInWords(steps) != want {
			m.Errorf("Cancel = %v, %v; want %s", steps, err, want)
		}
		for _, g := range []*dedup.Guard{m.first, m.rival} {
			m.wantPeek(newTask(m.world, g, till.run), "k", "done [{charge true} {mail false}] the task was cancelled")
		}
	})
}

func TestResumeCopiesATaskThatItLeavesAndKeepsItInStep(t *testing.T) {
	inMove(t, func(m *move) {
		till := new(till)
		first, third := newTask(m.world, m.first, till.run), newTask(m.world, m.rival, till.run)
		till.failAt("charge", errWork)
		m.wantDo(first, "k", five, ", ran, accepted", errWork)
		pass(48 * time.Hour)
		m.wantCopies(dedup.CopiesOnlyPrevious)
		resume(m.world, newTask(m.world, m.g, till.run), dedup.ResumeConfig{})
		pass(every)
		m.wantCopies("")

		till.failAt("mail", errWork)
		m.wantDo(first, "k", five, ", ran, accepted", errWork)
		m.wantCopies(dedup.CopiesDiffer)
		pass(5*time.Minute + every)
		m.wantCopies("")
		till.set(nil)
		m.wantDo(third, "k", five, "paid 5, ran, accepted", nil)
		m.wantRuns(till, "charge 5", "charge 5 again", "mail 5", "mail 5 again")

		// The other copy follows at the next look, although the task was not to be read for five minutes.
		pass(every)
		m.wantCopies()
		m.wantPeek(first, "k", "done [] paid 5")
	})
}

func TestACopyWhoseTwinWasClosedAndHasExpiredDoesNotRun(t *testing.T) {
	// Each leaves an open copy in both stores.
	for name, accept := range map[string]func(m *move, both, elsewhere *payTask){
		"after an attempt": func(m *move, both, _ *payTask) { m.want(errOf(both.Do(m.ctx, "k", five)), errWork) },
		"before any attempt": func(m *move, both, _ *payTask) {
			m.oldNet.when(func(c storeCall) bool { return len(c.value) > 0 && c.value[1] == 'C' }, fate{refused: true})
			m.wantDo(both, "k", five, ", accepted", dedup.ErrUnavailable)
			m.oldNet.always(fate{})
			pass(time.Second)
		},
		"after a copy": func(m *move, both, elsewhere *payTask) {
			m.want(errOf(elsewhere.Do(m.ctx, "k", five)), errWork)
			must(m, errOf(both.Peek(m.ctx, "k")))
		},
	} {
		t.Run(name, func(t *testing.T) {
			onEitherStore(t, func(m *move, _ *network, there, elsewhere *dedup.Guard) {
				runs := 0
				run := func(context.Context, order) (string, error) { runs++; return "", errWork }
				taskOn := func(g *dedup.Guard) *payTask { return newTask(m.world, g, run, dedup.Retention(time.Hour)) }
				both := taskOn(m.g)
				accept(m, both, taskOn(elsewhere))
				must(m, errOf(taskOn(there).Cancel(m.ctx, "k")))
				pass(time.Hour)

				runs = 0
				resume(m.world, both, dedup.ResumeConfig{})
				m.wantDo(both, "k", order{Cents: 6}, "", dedup.ErrMismatch)
				pass(time.Hour)
				if runs > 0 {
					m.Errorf("the cancelled task has run %d times", runs)
				}
				m.wantLog("may have been finished")
				m.wantCopies(dedup.CopiesDiffer)
				must(m, errOf(both.Cancel(m.ctx, "k")))
				m.wantCopies()
			})
		})
	}
}

func TestAKeyThatReturnsInThePreviousStoreIsANewTask(t *testing.T) {
	inMove(t, func(m *move) {
		till := new(till)
		taskOn := func(g *dedup.Guard) *payTask { return newTask(m.world, g, till.run, dedup.Retention(time.Hour)) }
		m.wantDo(taskOn(m.first), "k", five, "paid 5, ran, accepted", nil)
		pass(59 * time.Minute)
		m.wantDo(taskOn(m.g), "k", five, "paid 5, replayed, accepted", nil) // This copy lasts for another hour.
		pass(time.Minute)
		m.wantDo(taskOn(m.g), "k", five, "paid 5, replayed, accepted", nil)

		till.failAt("mail", errWork)
		m.wantDo(taskOn(m.first), "k", order{Cents: 6}, ", ran, accepted", errWork)
		till.set(nil)
		resume(m.world, taskOn(m.g), dedup.ResumeConfig{})
		pass(every)
		m.wantPeek(taskOn(m.rival), "k", "done [] paid 6")
	})
}

func TestAYoungTaskThatOneStoreHasLostIsCopiedAgain(t *testing.T) {
	inMove(t, func(m *move) {
		till := new(till)
		both := newTask(m.world, m.g, till.run)
		till.failAt("mail", errWork)
		m.wantDo(both, "k", five, ", ran, accepted", errWork)
		key := m.listStored(m.g)[0].StoredKey
		value, err := m.store.Get(m.ctx, key)
		must(m, errors.Join(err, errOf(m.store.Delete(m.ctx, key, value))))
		till.set(nil)
		resume(m.world, both, dedup.ResumeConfig{})
		pass(every)
		m.wantPeek(newTask(m.world, m.rival, till.run), "k", "done [] paid 5")
	})
}

func TestAStaleCopyDoesNotBringBackAStepThatHadNoEffect(t *testing.T) {
	for _, isCancelledThere := range []bool{false, true} {
		onEitherStore(t, func(m *move, _ *network, there, _ *dedup.Guard) {
			till := new(till)
			both, single := newTask(m.world, m.g, till.run), newTask(m.world, there, till.run)
			till.at("charge", func(context.Context) error {
				m.wantPeek(both, "k", "running [{charge false}]") // This copies the task.
				return dedup.NoEffect(errWork)
			})
			m.wantDo(single, "k", five, ", ran, accepted", errWork)
			if isCancelledThere {
				must(m, errOf(single.Cancel(m.ctx, "k")))
			}
			if steps, err := both.Cancel(m.ctx, "k"); err != nil || len(steps) > 0 {
				m.Errorf("Cancel = %v, %v", steps, err)
			}
		})
	}
}

func TestTheCopyThatWasWrittenMoreOftenGainsTheStepsOfTheOther(t *testing.T) {
	inMove(t, func(m *move) {
		till := new(till)
		both, first := newTask(m.world, m.g, till.run), newTask(m.world, m.first, till.run)
		till.failAt("charge", dedup.NoEffect(errWork))
		m.wantDo(both, "k", five, ", ran, accepted", errWork)
		// Each of these takeovers reaches only the new store.
		m.oldNet.when(func(c storeCall) bool { return c.method == "Swap" && strings.Contains(c.key, "/") }, fate{refused: true})
		for range 10 {
			m.wantDo(both, "k", five, ", accepted", dedup.ErrUnavailable)
			pass(time.Second)
		}
		m.oldNet.always(fate{})

		till.failAt("mail", errWork)
		m.wantDo(first, "k", five, ", ran, accepted", errWork)
		steps, err := both.Cancel(m.ctx, "k")
		if want := "[{charge true} {mail false}]"; err != nil || stepsInWords(steps) != want {
			m.Errorf("Cancel = %v, %v; want %s", steps, err, want)
		}
	})
}

func TestATaskOfAMoveIsRunningIfEitherStoreHasItsClaim(t *testing.T) {
	onEitherStore(t, func(m *move, _ *network, there, _ *dedup.Guard) {
		till := new(till)
		till.at("mail", takes(time.Second, nil))
		running := start(func() error { return errOf(newTask(m.world, there, till.run).Do(m.ctx, "k", five)) })
		if listed := m.listStored(m.g); len(listed) != 1 || !listed[0].Running {
			m.Errorf("the list is %+v", listed)
		}
		must(m, running())
	})
}

// What Peek has told must stay true for a process that has only one of the stores.
func TestPeekRepairsTheCopiesBeforeItGivesAnOutcome(t *testing.T) {
	onEitherStore(t, func(m *move, _ *network, there, elsewhere *dedup.Guard) {
		till := new(till)
		both := newTask(m.world, m.g, till.run)
		till.failAt("mail", errWork)
		m.wantDo(both, "k", five, ", ran, accepted", errWork)
		till.set(nil)
		m.wantDo(newTask(m.world, there, till.run), "k", five, "paid 5, ran, accepted", nil)
		m.wantPeek(both, "k", "done [] paid 5")
		m.wantPeek(newTask(m.world, elsewhere, till.run), "k", "done [] paid 5")
	})
}
