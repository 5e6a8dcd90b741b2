package dedup_test

import (
	"context"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/storetest"
)

// wantNoProbes checks that the store has none of the records that g has sent it.
func (w *world) wantNoProbes() {
	w.Helper()
	for _, sent := range w.net.sent("Create") {
		if value, err := w.store.Get(w.ctx, sent.key); value != nil || err != nil {
			w.Errorf("%s has %q, %v", sent.key, value, err)
		}
	}
}

func TestReadyWritesAKeyOfItsOwnAndDeletesIt(t *testing.T) {
	inWorld(t, func(w *world) {
		must(w, w.g.Ready(w.ctx))
		must(w, w.g.Ready(w.ctx))
		creates := w.net.sent("Create")
		if len(w.net.sent("")) != 4 || len(creates) != 2 || creates[0].key == creates[1].key {
			w.Fatalf("the calls were %q", w.net.sent(""))
		}
		if !regexp.MustCompile(`^dedup:p:[\w-]{22}$`).MatchString(creates[0].key) || string(creates[0].value) != "probe" {
			w.Errorf("the probe was %q", creates[0])
		}
		w.wantNoProbes()
		w.wantOutcomes(dedup.OpReady, dedup.OutcomeOK, dedup.OutcomeOK)
		w.wantOutcomes(dedup.OpAcquire)
	})
}

func TestReadyTellsOfAFullStoreAlsoInAMove(t *testing.T) {
	inWorld(t, func(w *world) {
		small := memory.New(memory.Options{MaxEntries: 1})
		alone, leaving := storetest.New(w, small), storetest.New(w, w.store, dedup.WithPrevious(small))
		guards := []*dedup.Guard{alone, leaving, storetest.New(w, small, dedup.WithPrevious(w.store))}
		lock, err := alone.Acquire(w.ctx, "k")
		must(w, err)
		for _, g := range guards {
			must(w, g.Ping(w.ctx))
			err := g.Ready(w.ctx)
			w.want(err, dedup.ErrUnavailable)
			w.want(err, backend.ErrFull)
			if err != nil && strings.Contains(err.Error(), "the previous store") != (g == leaving) {
				w.Errorf("the error names the wrong store: %v", err)
			}
		}
		must(w, lock.Release(w.ctx))
		for _, g := range guards {
			must(w, g.Ready(w.ctx))
		}
	})
}

func TestReadyRidesOutALostReply(t *testing.T) {
	for _, method := range []string{"Create", "Delete"} {
		inWorld(t, func(w *world) {
			w.net.next(method, fate{cut: true})
			must(w, w.g.Ready(w.ctx))
			w.wantNoProbes()
		})
	}
}

func TestAProbeThatFailsHalfwayExpires(t *testing.T) {
	inWorld(t, func(w *world) {
		w.net.set(func(c storeCall) fate { return fate{refused: c.method == "Delete"} })
		w.want(w.g.Ready(w.ctx), dedup.ErrUnavailable)
		pass(10*time.Second - timeout/2)
		w.wantNoProbes()
		w.wantOutcomes(dedup.OpReady, dedup.OutcomeUnavailable)
	})
}

func TestCallsOfReadyShareAProbeThatOutlivesItsFirstCaller(t *testing.T) {
	inWorld(t, func(w *world) {
		w.net.always(fate{back: time.Second})
		ctx, hangUp := context.WithCancel(w.ctx)
		first := start(func() error { return w.g.Ready(ctx) })
		var others []func() error
		for range 1000 {
			others = append(others, start(func() error { return w.g.Ready(w.ctx) }))
		}
		hangUp()
		w.want(first(), context.Canceled)
		for _, other := range others {
			must(w, other())
		}
		w.want(w.g.Ready(ctx), context.Canceled)
		pass(time.Second)
		if calls := w.net.sent(""); len(calls) != 2 {
			w.Errorf("the store got %d calls", len(calls))
		}
		w.wantNoProbes()
	})
}

func TestCloseLetsAProbeCleanUp(t *testing.T) {
	inWorld(t, func(w *world) {
		w.net.always(fate{back: time.Second})
		ctx, cancel := context.WithTimeout(w.ctx, time.Millisecond)
		defer cancel()
		w.want(w.g.Ready(ctx), context.DeadlineExceeded)
		must(w, w.g.Close())
		w.wantNoProbes()
		w.want(w.g.Ready(w.ctx), backend.ErrClosed)
	})
}
