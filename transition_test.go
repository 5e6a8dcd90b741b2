package dedup_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/storetest"
)

func (w *world) wantState(want string) {
	w.Helper()
	var found *dedup.StateError
	if err := w.rival.Transition(w.ctx, "k", "no such state", "nor this"); !errors.As(err, &found) || found.Current != want {
		w.Errorf("got %v, want the state %q", err, want)
	}
}

func TestTransitionAgreesWithAModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		g, _ := dedup.New(memory.New(memory.Options{}))
		defer g.Close()
		state := ""
		for range 200 {
			from := rapid.SampledFrom([]string{state, "", "a", "b", "\x00"}).Draw(t, "from")
			to := rapid.SampledFrom([]string{"a", "b", "\x00"}).Filter(func(to string) bool { return to != from }).Draw(t, "to")
			var found *dedup.StateError
			switch err := g.Transition(context.Background(), "k", from, to); {
			case state == from && err == nil:
				state = to
			case state == to && errors.Is(err, dedup.ErrDuplicate):
			case state != from && state != to && errors.As(err, &found) && *found == dedup.StateError{From: from, To: to, Current: state}:
			default:
				t.Fatalf("in %q, from %q to %q: %v", state, from, to, err)
			}
		}
	})
}

func TestEachStepRestartsTheRetention(t *testing.T) {
	inWorld(t, func(w *world) {
		must(w, w.g.Transition(w.ctx, "k", "", "new"))
		pass(23 * time.Hour)
		must(w, w.g.Transition(w.ctx, "k", "new", "paid", dedup.Retention(2*time.Hour)))
		pass(2*time.Hour - 1)
		w.want(w.g.Transition(w.ctx, "k", "new", "paid"), dedup.ErrDuplicate)
		pass(1)
		w.wantState("")
	})
}

func TestAStateLasts90DaysUnlessARetentionIsGiven(t *testing.T) {
	const day = 24 * time.Hour
	for name, c := range map[string]struct {
		url      string
		opts     []dedup.Option
		callOpts []dedup.CallOption
		lasts    time.Duration
	}{
		"by default":   {url: "memory://", lasts: 90 * day},
		"in a move":    {url: "memory://?previous=memory%3A%2F%2F", lasts: 90 * day},
		"in the URL":   {url: "memory://?retention=24h", lasts: day},
		"to the Guard": {url: "memory://", opts: []dedup.Option{dedup.WithRetention(day)}, lasts: day},
		"to the call":  {url: "memory://", callOpts: []dedup.CallOption{dedup.Retention(day)}, lasts: day},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				g := storetest.Open(w, c.url, c.opts...)
				must(w, g.Transition(w.ctx, "k", "", "paid", c.callOpts...))
				pass(c.lasts - 1)
				w.want(g.Transition(w.ctx, "k", "", "paid"), dedup.ErrDuplicate)
				pass(1)
				must(w, g.Transition(w.ctx, "k", "", "paid"))
			})
		})
	}
}

func TestStepWhoseReplyIsLostWhileOthersGoOn(t *testing.T) {
	for laterSteps, want := range map[int]error{0: nil, 1: nil, 2: nil, 31: nil, 32: dedup.ErrUnknownOutcome, 33: dedup.ErrUnknownOutcome} {
		inWorld(t, func(w *world) {
			must(w, w.g.Transition(w.ctx, "k", "", "off"))
			w.net.next("Swap", fate{back: time.Second, cut: true})
			await := start(func() error { return w.g.Transition(w.ctx, "k", "off", "on") })
			state, other := "on", "off"
			for range laterSteps {
				must(w, w.rival.Transition(w.ctx, "k", state, other))
				state, other = other, state
			}
			w.want(await(), want)
			w.wantState(state)
		})
	}
}

func TestTransitionSaysWhetherItsOutcomeIsKnown(t *testing.T) {
	inWorld(t, func(w *world) {
		must(w, w.g.Transition(w.ctx, "k", "", "new"))
		w.net.always(fate{cut: true})
		err := w.g.Transition(w.ctx, "k", "new", "paid")
		w.want(err, dedup.ErrUnavailable)
		w.wantNot(err, dedup.ErrUnknownOutcome) // it got no further than the read

		w.net.set(func(c storeCall) fate { return fate{cut: c.method == "Swap"} })
		err = w.g.Transition(w.ctx, "k", "new", "paid")
		w.want(err, dedup.ErrUnavailable)
		w.want(err, dedup.ErrUnknownOutcome)
		w.wantState("paid")
	})
}
