package dispatch

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

// wantEnd checks that ctx, and the kinds of child that a store's client makes of it, end with want when end is called.
func (w *heldStore) wantEnd(ctx context.Context, end func(), want error) {
	w.Helper()
	type key struct{}
	child, cancel := context.WithCancel(ctx)
	defer cancel()
	grandchild, cancel := context.WithTimeout(context.WithValue(ctx, key{}, true), 24*time.Hour)
	defer cancel()
	ran := make(chan string, 3)
	stopLate := context.AfterFunc(ctx, func() { ran <- "kept" })
	stopEarly := context.AfterFunc(ctx, func() { ran <- "stopped" })
	if !stopEarly() {
		w.Error("a function could not be stopped before the end")
	}
	synctest.Wait()
	if err := errors.Join(ctx.Err(), child.Err(), grandchild.Err(), context.Cause(ctx)); err != nil {
		w.Errorf("before the end: %v", err)
	}

	end()
	synctest.Wait()
	for name, ctx := range map[string]context.Context{"the context": ctx, "its child": child, "its grandchild": grandchild} {
		if !errors.Is(ctx.Err(), want) || !errors.Is(context.Cause(ctx), want) {
			w.Fatalf("%s has the error %v and the cause %v, want %v", name, ctx.Err(), context.Cause(ctx), want)
		}
		<-ctx.Done()
	}
	if len(ran) != 1 || <-ran != "kept" || stopLate() {
		w.Error("not just the function that was kept has run")
	}
}

func TestTheContextOfABatchEndsAtItsDeadlineAndNotWithItsCaller(t *testing.T) {
	// The first is under the least time that a batch gets, so that call has failed long before its batch's deadline.
	for limit, timeout := range map[time.Duration]time.Duration{time.Millisecond: minBatchTimeout, 1234 * time.Millisecond: 1234 * time.Millisecond} {
		withHeldStore(t, func(w *heldStore) {
			caller, hangUp := context.WithCancelCause(w.Context())
			w.start(caller, create("a"), within(limit))
			ctx := w.sent()[0].ctx
			if deadline, ok := ctx.Deadline(); !ok || time.Until(deadline) != timeout {
				w.Errorf("the deadline is in %v, want %v", time.Until(deadline), timeout)
			}
			hangUp(errors.New("the caller's own cause"))
			time.Sleep(timeout - time.Nanosecond)
			w.wantEnd(ctx, func() { time.Sleep(time.Nanosecond) }, context.DeadlineExceeded)
		})
	}
}

// A handDetached has the values of a context and never ends, as many programs write it for themselves.
type handDetached struct{ context.Context }

func (handDetached) Done() <-chan struct{} { return nil }
func (handDetached) Err() error            { return nil }

func TestTheContextOfALoneCallHasItsCallersValuesAndNotItsCause(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		type trace struct{}
		request, hangUp := context.WithCancelCause(context.WithValue(w.Context(), trace{}, "id"))
		hangUp(errors.New("the caller's own cause"))
		w.start(handDetached{request}, create("a"), within(time.Second))
		ctx := w.sent()[0].ctx
		if got := ctx.Value(trace{}); got != "id" {
			w.Errorf("the value is %v", got)
		}
		w.wantEnd(ctx, func() { time.Sleep(time.Second) }, context.DeadlineExceeded)
	})
}

func TestTheContextOfABatchEndsWhenTheBatchReturns(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.startAll("a")
		w.wantEnd(w.sent()[0].ctx, w.sent()[0].answer, context.Canceled)
	})
}

func TestTheContextOfABatchEndsAtClose(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.startAll("a")
		w.wantEnd(w.sent()[0].ctx, w.Close, context.Canceled)
	})
}

// Package context gets here if the context ends just after it has checked Done.
func TestAFunctionThatIsAddedAfterTheEndRunsAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var ctx batchContext
		ctx.begin(t.Context(), time.Now())
		ctx.end(context.Canceled)
		hasRun := false
		stop := ctx.AfterFunc(func() { hasRun = true })
		synctest.Wait()
		if !hasRun || stop() {
			t.Error("it has not run, or could still be stopped")
		}
	})
}
