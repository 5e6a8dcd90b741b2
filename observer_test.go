package dedup_test

import (
	"context"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
)

func TestObserverHearsEachOutcome(t *testing.T) {
	inWorld(t, func(w *world) {
		ended, cancel := context.WithCancel(w.ctx)
		cancel()
		lock := w.acquire("k")
		_, _ = w.g.Acquire(w.ctx, "k")
		_, _ = w.g.Acquire(w.ctx, "")
		_, _ = w.g.Acquire(ended, "k")
		w.wantOutcomes(dedup.OpAcquire, dedup.OutcomeOK, dedup.OutcomeDuplicate, dedup.OutcomeInvalid, dedup.OutcomeCanceled)

		_ = lock.Release(w.ctx)
		_ = lock.Extend(w.ctx, time.Second)
		_ = w.g.Consume(w.ctx, "ann", "x")
		_ = w.g.Transition(w.ctx, "k", "a", "b")
		w.wantOutcomes(dedup.OpRelease, dedup.OutcomeOK)
		w.wantOutcomes(dedup.OpExtend, dedup.OutcomeLeaseLost)
		w.wantOutcomes(dedup.OpConsume, dedup.OutcomeInvalidToken)
		w.wantOutcomes(dedup.OpTransition, dedup.OutcomeWrongState)

		_, _ = w.g.Once(w.ctx, "k", func(ctx context.Context) error { _, _ = w.g.Once(ctx, "k", nothing); return nil })
		_, _ = w.g.Once(w.ctx, "k", nothing)
		_, _ = w.g.Once(w.ctx, "k", nothing, dedup.Fingerprint([]byte("f")))
		_, _ = dedup.Do(w.ctx, w.g, "k", returns(1))
		w.net.always(fate{silent: true})
		_, _ = w.g.Once(w.ctx, "k", nothing)
		w.wantOutcomes(dedup.OpDo, dedup.OutcomeInFlight, dedup.OutcomeOK, dedup.OutcomeReplayed,
			dedup.OutcomeMismatch, dedup.OutcomeNoResult, dedup.OutcomeUnavailable)
	})
}

func TestEventDescribesTheCall(t *testing.T) {
	type traceKey struct{}
	inWorld(t, func(w *world) {
		want, heard := dedup.Event{Op: dedup.OpDo, Outcome: dedup.OutcomeFailed, Backend: "memory", Start: time.Now(), Duration: time.Second, Err: errWork}, 0
		observer := dedup.WithObserver(func(ctx context.Context, e dedup.Event) {
			if heard++; e != want || ctx.Value(traceKey{}) != "trace" {
				w.Errorf("event = %+v, want %+v", e, want)
			}
		})
		g := storetest.New(w, w.store, observer, observer)
		_, _ = g.Once(context.WithValue(w.ctx, traceKey{}, "trace"), "k", takes(time.Second, errWork))
		if heard != 2 {
			w.Errorf("two observers heard %d events", heard)
		}
	})
}
