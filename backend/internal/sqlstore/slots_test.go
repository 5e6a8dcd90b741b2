package sqlstore

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// A server says which transactions it is running.
type server struct {
	mu      sync.Mutex
	running []int
	refusal error
	silent  bool
	checks  int
}

func (s *server) change(edit func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	edit()
}

func (s *server) list(ctx context.Context, _ []int) ([]int, error) {
	s.mu.Lock()
	s.checks++
	running, refusal, silent := slices.Clone(s.running), s.refusal, s.silent
	s.mu.Unlock()
	if silent {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return running, refusal
}

// fill takes both slots of a pool of three, and abandons those with these ids.
func fill(t *testing.T, s *server, abandoned ...int) *Slots[int] {
	slots := NewSlots(3, s.list)
	t.Cleanup(slots.Close)
	for range 2 {
		if err := slots.Take(t.Context()); err != nil {
			t.Fatal(err)
		}
	}
	for _, id := range abandoned {
		slots.Abandon(id, func() {})
	}
	return slots
}

func takeWithin(slots *Slots[int], limit time.Duration) (waited time.Duration, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	began := time.Now()
	err = slots.Take(ctx)
	return time.Since(began), err
}

func TestAPoolOfThreeOrMoreKeepsAConnectionForTheCheck(t *testing.T) {
	for pool, want := range map[int]int{1: 1, 2: 2, 3: 2, 10: 9} {
		if got := NewSlots[int](pool, nil).Size(); got != want {
			t.Errorf("a pool of %d has %d slots, want %d", pool, got, want)
		}
	}
}

func TestAnAbandonedSlotIsFreedOnceTheServerIsDone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &server{running: []int{1, 2}}
		slots := fill(t, s, 1, 2)
		if _, err := takeWithin(slots, time.Second+time.Millisecond); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("while the server runs both, Take = %v", err)
		}
		s.change(func() {
			if s.checks != 5 {
				t.Errorf("there were %d checks in a second", s.checks)
			}
			s.running = []int{2}
		})
		if waited, err := takeWithin(slots, time.Second); err != nil || waited > recheckPause {
			t.Errorf("when one has ended, Take = %v after %v", err, waited)
		}
		if _, err := takeWithin(slots, time.Second); err == nil {
			t.Error("the other's slot was freed too")
		}
	})
}

func TestABadCheckHoldsUpNoCallThatThePoolCanServe(t *testing.T) {
	for name, s := range map[string]*server{"refused": {refusal: errors.New("too many connections")}, "silent": {silent: true}} {
		synctest.Test(t, func(t *testing.T) {
			slots := fill(t, s, 1)
			time.AfterFunc(time.Second, slots.Release)
			if waited, err := takeWithin(slots, time.Minute); err != nil || waited != time.Second {
				t.Errorf("beside a check that is %s, Take = %v after %v", name, err, waited)
			}
		})
	}
}

func TestACallIsToldWhyNoSlotCanBeFreed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &server{refusal: errors.New("connection refused")}
		slots := fill(t, s, 1, 2)
		for range 3 {
			if waited, err := takeWithin(slots, time.Minute); !errors.Is(err, s.refusal) || waited > 0 {
				t.Errorf("Take = %v after %v", err, waited)
			}
		}
	})
}

func TestASilentCheckIsFollowedByAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &server{silent: true}
		slots := fill(t, s, 1, 2)
		if _, err := takeWithin(slots, time.Second); err == nil {
			t.Error("a slot was freed without an answer")
		}
		s.change(func() { s.silent = false })
		if waited, err := takeWithin(slots, time.Minute); err != nil || waited > minCheckTime {
			t.Errorf("Take = %v after %v", err, waited)
		}
	})
}

func TestCloseEndsEachAbandonedTransactionOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slots, ended := fill(t, &server{silent: true}), 0
		slots.Abandon(1, func() { ended++ })
		_, _ = takeWithin(slots, time.Second) // starts a check
		began := time.Now()
		slots.Close()
		slots.Abandon(2, func() { ended++ })
		if ended != 2 || time.Since(began) > 0 {
			t.Errorf("%d of 2 had ended after %v", ended, time.Since(began))
		}
	})
}

func TestASilentCheckOfThePurgersHoldsUpCallsNoLongerThanAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &server{silent: true}
		slots := fill(t, s, 1, 2)
		purging := make(chan struct{})
		announce := sync.OnceFunc(func() { close(purging) })
		stop := StartPurger(func(ctx context.Context, _, _ int) (next int, more bool) {
			announce()
			if slots.Take(ctx) == nil {
				slots.Release()
			}
			return 0, false
		})
		defer stop()
		<-purging
		synctest.Wait()
		s.change(func() { s.silent = false })
		if waited, err := takeWithin(slots, time.Hour); err != nil || waited > minCheckTime {
			t.Errorf("Take = %v after %v", err, waited)
		}
	})
}

func TestACheckMayTakeAsLongAsItsCallerHas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slots := fill(t, &server{silent: true}, 1, 2)
		if waited, _ := takeWithin(slots, time.Minute); waited != time.Minute {
			t.Errorf("the check was given up after %v", waited)
		}
	})
}
