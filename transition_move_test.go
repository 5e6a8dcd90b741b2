package dedup_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/storetest"
)

var anHour = dedup.Retention(time.Hour)

func (m *move) wantStateIn(g *dedup.Guard, want string) {
	m.Helper()
	err := g.Transition(m.ctx, "k", "no such state", "nor this")
	if found, ok := errors.AsType[*dedup.StateError](err); !ok || found.Current != want {
		m.Errorf("got %v, want the state %q", err, want)
	}
}

// toWritesOfState gives f to the calls that write state, and to no others.
func toWritesOfState(state string, f fate) func(storeCall) fate {
	return func(c storeCall) fate {
		if strings.Contains(c.key, ":s:") && strings.HasSuffix(string(c.value), state) {
			return f
		}
		return fate{}
	}
}

func TestAStepThatHasExpiredInOneStoreIsNotWonAgainInTheOther(t *testing.T) {
	onEitherStore(t, func(m *move, _ *network, there, elsewhere *dedup.Guard) {
		must(m, m.g.Transition(m.ctx, "k", "", "new"))
		must(m, there.Transition(m.ctx, "k", "new", "paid", anHour))
		pass(time.Hour)
		if err := m.g.Transition(m.ctx, "k", "new", "paid"); err == nil {
			m.Error("the order was paid twice")
		}
		m.wantStateIn(m.g, "")
		m.wantStateIn(elsewhere, "")
	})
}

func TestAStepWhoseCallerGotNoAnswerDoesNotOutliveItsSuccessor(t *testing.T) {
	onEitherStore(t, func(m *move, _ *network, there, _ *dedup.Guard) {
		m.net.set(toWritesOfState("new", fate{cut: true}))
		m.want(m.g.Transition(m.ctx, "k", "", "new"), dedup.ErrUnknownOutcome)
		m.net.always(fate{})
		must(m, there.Transition(m.ctx, "k", "new", "paid", anHour))
		pass(time.Hour)
		m.wantStateIn(m.g, "")
	})
}

func TestAStepThatLostInTheNewStoreDoesNotOutliveTheWinner(t *testing.T) {
	inMove(t, func(m *move) {
		must(m, m.g.Transition(m.ctx, "k", "", "new"))
		m.net.set(toWritesOfState("paid", fate{refused: true}))
		m.want(m.g.Transition(m.ctx, "k", "new", "paid"), dedup.ErrUnknownOutcome)
		m.net.always(fate{})
		must(m, m.rival.Transition(m.ctx, "k", "new", "cancelled", anHour))
		pass(time.Hour)
		m.wantStateIn(m.g, "")
	})
}

func TestAStepThatAnotherCallCarriesOverKeepsItsOwnRetention(t *testing.T) {
	inMove(t, func(m *move) {
		m.net.set(toWritesOfState("new", fate{refused: true}))
		m.want(m.g.Transition(m.ctx, "k", "", "new", dedup.Retention(365*24*time.Hour)), dedup.ErrUnknownOutcome)
		m.net.always(fate{})
		m.want(m.g.Transition(m.ctx, "k", "", "new", anHour), dedup.ErrDuplicate)
		pass(364 * 24 * time.Hour)
		m.wantStateIn(m.rival, "new")
	})
}

func TestANeighbourCanStartAKeyThatAMoveFailedToStart(t *testing.T) {
	onEitherStore(t, func(m *move, _ *network, there, _ *dedup.Guard) {
		m.oldNet.set(func(c storeCall) fate { return fate{refused: c.method == "Create"} })
		m.want(m.g.Transition(m.ctx, "k", "", "lost"), dedup.ErrUnavailable)
		m.oldNet.always(fate{})
		must(m, there.Transition(m.ctx, "k", "", "new"))
		m.wantStateIn(m.g, "new")
	})
}

func TestAStateIsNotLostWhenItsCopyExpiresDuringAStep(t *testing.T) {
	inMove(t, func(m *move) {
		must(m, m.first.Transition(m.ctx, "k", "", "new", dedup.Retention(365*24*time.Hour)))
		m.wantStateIn(m.g, "new") // which copies it for 90 days
		pass(90*24*time.Hour - time.Second)
		m.oldNet.set(toWritesOfState("paid", fate{back: time.Second}))
		must(m, m.g.Transition(m.ctx, "k", "new", "paid"))
		m.wantStateIn(m.first, "paid")
		m.wantStateIn(m.rival, "paid")
	})
}

func TestASlowReadOfTheNewStoreDoesNotUndoLaterSteps(t *testing.T) {
	inMove(t, func(m *move) {
		other := storetest.New(m, m.store, dedup.WithPrevious(m.oldNet.Store))
		must(m, other.Transition(m.ctx, "k", "", "new"))
		m.net.next("Get", fate{back: time.Second})
		await := start(func() error { return m.g.Transition(m.ctx, "k", "new", "cancelled") })
		must(m, errors.Join(other.Transition(m.ctx, "k", "new", "paid"), other.Transition(m.ctx, "k", "paid", "shipped")))
		if err := await(); err == nil {
			m.Error("an order that has shipped was cancelled")
		}
		m.wantStateIn(m.first, "shipped")
	})
}

func TestAStateOutlivesTheReplacementOfEitherStoreByAnEmptyOne(t *testing.T) {
	inMove(t, func(m *move) {
		must(m, m.g.Transition(m.ctx, "k", "", "new"))
		m.wantStateIn(storetest.New(m, m.store, dedup.WithPrevious(memory.New(memory.Options{}))), "new")
		m.wantStateIn(storetest.New(m, memory.New(memory.Options{}), dedup.WithPrevious(m.oldNet)), "new")
	})
}

func TestAStepThatIsNotCarriedOverYetOutlivesTheStateBeforeIt(t *testing.T) {
	inMove(t, func(m *move) {
		must(m, m.g.Transition(m.ctx, "k", "", "new"))
		pass(80 * 24 * time.Hour)
		m.net.set(toWritesOfState("paid", fate{refused: true}))
		m.want(m.g.Transition(m.ctx, "k", "new", "paid"), dedup.ErrUnknownOutcome)
		m.net.always(fate{})
		m.want(m.first.Transition(m.ctx, "k", "new", "paid"), dedup.ErrDuplicate) // the retry learns that it is paid
		pass(89 * 24 * time.Hour)
		m.wantStateIn(m.g, "paid")
	})
}

func TestAFirstStepThatIsNotCarriedOverYetOutlivesAnEarlierAttempt(t *testing.T) {
	inMove(t, func(m *move) {
		m.oldNet.set(toWritesOfState("new", fate{refused: true}))
		m.want(m.g.Transition(m.ctx, "k", "", "new"), dedup.ErrUnknownOutcome)
		m.oldNet.always(fate{})
		pass(80 * 24 * time.Hour)
		m.net.set(toWritesOfState("new", fate{refused: true}))
		m.want(m.g.Transition(m.ctx, "k", "", "new"), dedup.ErrUnknownOutcome)
		m.net.always(fate{})
		m.want(m.first.Transition(m.ctx, "k", "", "new"), dedup.ErrDuplicate)
		pass(89 * 24 * time.Hour)
		m.wantStateIn(m.g, "new")
	})
}

func TestAStepThatFailsLeavesTheStateItsOwnRetention(t *testing.T) {
	const year = 365 * 24 * time.Hour
	for name, c := range map[string]struct{ ofState, ofStep time.Duration }{
		"a shorter one": {time.Hour, year},
		"a longer one":  {year, time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			inMove(t, func(m *move) {
				must(m, m.g.Transition(m.ctx, "k", "", "new", dedup.Retention(c.ofState)))
				m.oldNet.set(toWritesOfState("paid", fate{refused: true}))
				m.want(m.g.Transition(m.ctx, "k", "new", "paid", dedup.Retention(c.ofStep)), dedup.ErrUnknownOutcome)
				m.oldNet.always(fate{})
				pass(c.ofState - time.Minute)
				m.wantStateIn(m.g, "new")
				pass(24 * time.Hour)
				m.wantStateIn(m.g, "")
			})
		})
	}
}

func TestAStepEndsThoughTheStoresAreSlowerThanItsRetention(t *testing.T) {
	inMove(t, func(m *move) {
		m.net.always(fate{there: time.Second})
		m.oldNet.always(fate{there: time.Second})
		ctx, cancel := context.WithTimeout(m.ctx, time.Minute)
		defer cancel()
		must(m, m.g.Transition(ctx, "k", "", "new", dedup.Retention(2*time.Second)))
	})
}
