package dedup_test

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/record"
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

// failStep takes a step whose write to net's store is refused.
func (m *move) failStep(net *network, from, to string, opts ...dedup.CallOption) {
	m.Helper()
	net.set(toWritesOfState(to, fate{refused: true}))
	defer net.always(fate{})
	m.want(m.g.Transition(m.ctx, "k", from, to, opts...), dedup.ErrUnknownOutcome)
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
		m.failStep(m.net, "new", "paid")
		must(m, m.rival.Transition(m.ctx, "k", "new", "cancelled", anHour))
		pass(time.Hour)
		m.wantStateIn(m.g, "")
	})
}

func TestAStepThatAnotherCallCarriesOverKeepsItsOwnRetention(t *testing.T) {
	inMove(t, func(m *move) {
		m.failStep(m.net, "", "new", dedup.Retention(365*24*time.Hour))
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
	const day = 24 * time.Hour
	for _, retention := range []time.Duration{90 * day, 365 * day} {
		inMove(t, func(m *move) {
			must(m, m.g.Transition(m.ctx, "k", "", "new"))
			pass(80 * day)
			m.failStep(m.net, "new", "paid", dedup.Retention(retention))
			m.want(m.first.Transition(m.ctx, "k", "new", "paid"), dedup.ErrDuplicate) // the retry learns that it is paid
			pass(retention - day)
			m.wantStateIn(m.g, "paid")
		})
	}
}

func TestAFirstStepThatIsNotCarriedOverYetOutlivesAnEarlierAttempt(t *testing.T) {
	inMove(t, func(m *move) {
		m.failStep(m.oldNet, "", "new")
		pass(80 * 24 * time.Hour)
		m.failStep(m.net, "", "new")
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
				m.failStep(m.oldNet, "new", "paid", dedup.Retention(c.ofStep))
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

func TestAStateOfTheFirstDeployIsCopiedForTheGuardsRetention(t *testing.T) {
	inMove(t, func(m *move) {
		must(m, m.first.Transition(m.ctx, "k", "", "new"))
		m.failStep(m.oldNet, "new", "paid", anHour)
		pass(89 * 24 * time.Hour)
		m.wantStateIn(m.rival, "new")
	})
}

func TestACopyOfAStateDoesNotOutliveItsMark(t *testing.T) {
	const day = 24 * time.Hour
	for name, prolongCopy := range map[string]func(*move){
		"if it is renewed later": func(m *move) {
			m.failStep(m.oldNet, "new", "paid")
			pass(80 * day)
			m.failStep(m.oldNet, "new", "paid")
		},
		"if a shorter copy fails": func(m *move) {
			m.failStep(m.oldNet, "new", "paid", dedup.Retention(365*day))
			m.net.set(toWritesOfState("new", fate{refused: true}))
			m.want(m.g.Transition(m.ctx, "k", "new", "paid"), dedup.ErrUnavailable)
			m.net.always(fate{})
			pass(80 * day)
		},
	} {
		t.Run(name, func(t *testing.T) {
			inMove(t, func(m *move) {
				must(m, m.g.Transition(m.ctx, "k", "", "new"))
				prolongCopy(m)
				must(m, m.first.Transition(m.ctx, "k", "new", "paid", anHour))
				pass(30 * day)
				m.wantStateIn(m.g, "")
			})
		})
	}
}

func TestAStateThatIsWrittenLateExpiresBeforeWhatMustOutlastIt(t *testing.T) {
	late := fate{there: 2 * time.Second}
	t.Run("its mark", func(t *testing.T) {
		inMove(t, func(m *move) {
			soon := time.After(time.Hour + time.Second)
			m.oldNet.set(toWritesOfState("new", late))
			must(m, m.g.Transition(m.ctx, "k", "", "new", anHour))
			must(m, m.rival.Transition(m.ctx, "k", "new", "paid", dedup.Retention(time.Minute)))
			<-soon
			m.wantStateIn(m.g, "")
		})
	})
	t.Run("the state before it", func(t *testing.T) {
		inMove(t, func(m *move) {
			soon := time.After(time.Hour + time.Second)
			must(m, m.g.Transition(m.ctx, "k", "", "new", anHour))
			m.oldNet.set(toWritesOfState("paid", late))
			m.failStep(m.net, "new", "paid", anHour)
			<-soon
			m.wantStateIn(m.g, "paid")
		})
	})
}

func TestASlowStepLosesToOneThatOvertakesIt(t *testing.T) {
	t.Run("before it starts its key", func(t *testing.T) {
		inMove(t, func(m *move) {
			other := storetest.New(m, m.store, dedup.WithPrevious(m.oldNet.Store))
			m.net.next("Create", fate{there: time.Second})
			await := start(func() error { return m.g.Transition(m.ctx, "k", "", "new") })
			must(m, errors.Join(other.Transition(m.ctx, "k", "", "new"), other.Transition(m.ctx, "k", "new", "paid")))
			if err := await(); err == nil {
				m.Error("the key was started twice")
			}
			m.wantStateIn(m.rival, "paid")
		})
	})
	t.Run("before it is written", func(t *testing.T) {
		inMove(t, func(m *move) {
			other := storetest.New(m, m.store, dedup.WithPrevious(m.oldNet.Store))
			must(m, other.Transition(m.ctx, "k", "", "new"))
			m.net.set(toWritesOfState("new", fate{there: time.Second}))
			await := start(func() error { return m.g.Transition(m.ctx, "k", "new", "paid") })
			must(m, other.Transition(m.ctx, "k", "new", "paid"))
			must(m, m.first.Transition(m.ctx, "k", "paid", "shipped"))
			if err := await(); err == nil {
				m.Error("the order was paid twice")
			}
			m.wantStateIn(m.first, "shipped")
		})
	})
	t.Run("before it is carried over", func(t *testing.T) {
		inMove(t, func(m *move) {
			must(m, m.g.Transition(m.ctx, "k", "", "new"))
			m.net.set(toWritesOfState("paid", fate{there: time.Second}))
			await := start(func() error { return m.g.Transition(m.ctx, "k", "new", "paid") })
			must(m, m.rival.Transition(m.ctx, "k", "new", "paid"))
			m.want(await(), dedup.ErrDuplicate)
		})
	})
}

func TestAnOutdatedStateFarAheadDoesNotReplaceAKeyThatStartedAgain(t *testing.T) {
	inMove(t, func(m *move) {
		from := ""
		for n := range 2 * record.TrailLength {
			must(m, m.g.Transition(m.ctx, "k", from, strconv.Itoa(n)))
			from = strconv.Itoa(n)
		}
		must(m, m.rival.Transition(m.ctx, "k", from, "over", anHour))
		pass(time.Hour)
		must(m, m.rival.Transition(m.ctx, "k", "", "new"))
		m.wantStateIn(m.g, "new")
	})
}
