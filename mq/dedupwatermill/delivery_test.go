package dedupwatermill_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/deduptest"
	"github.com/dedup/dedup/internal/storetest"
)

// These tests call the middleware as a router would, on a simulated clock.

func simulate(t *testing.T, test func(*testing.T, *deduptest.Fixture), opts ...dedup.Option) {
	synctest.Test(t, func(t *testing.T) { test(t, deduptest.New(t, opts...)) })
}

// withEachObstacle runs a test in which the key cannot be claimed until lift is called.
func withEachObstacle(t *testing.T, test func(t *testing.T, guard *dedup.Guard, lift func())) {
	t.Run("in flight", func(t *testing.T) {
		simulate(t, func(t *testing.T, f *deduptest.Fixture) { test(t, f.Guard, f.Hold(key)) })
	})
	t.Run("outage", func(t *testing.T) {
		simulate(t, func(t *testing.T, f *deduptest.Fixture) { test(t, f.Guard, f.TakeStoreDown()) })
	})
}

func wantHandedBack(t *testing.T, handle message.HandlerFunc, msg *message.Message) {
	t.Helper()
	produced, err := handle(msg)
	if produced != nil || err != nil || !isNacked(msg) {
		t.Errorf("got %v and %v, with a Nack: %v; want only the Nack", produced, err, isNacked(msg))
	}
}

func wantHandled(t *testing.T, handle message.HandlerFunc, msg *message.Message) outputs {
	t.Helper()
	produced, err := handle(msg)
	if err != nil || isNacked(msg) {
		t.Fatalf("got %v, with a Nack: %v", err, isNacked(msg))
	}
	return produced
}

func wantError(t *testing.T, handle message.HandlerFunc, msg *message.Message, want error) {
	t.Helper()
	produced, err := handle(msg)
	if produced != nil || !errors.Is(err, want) || isNacked(msg) {
		t.Errorf("got %v and %v, with a Nack: %v; want %v", produced, err, isNacked(msg), want)
	}
}

// wantRefused also checks the pause, which a short Timeout must not cut.
func wantRefused(t *testing.T, handle message.HandlerFunc, msg *message.Message, want error) {
	t.Helper()
	start := time.Now()
	wantError(t, middleware.Timeout(time.Millisecond)(handle), msg, want)
	if took := time.Since(start); took != time.Second {
		t.Errorf("the error came after %v", took)
	}
}

// heedContext is a handler that fails, as a query would, if its context has ended.
func heedContext(msg *message.Message) (outputs, error) { return nil, msg.Context().Err() }

// ended returns a message whose context has ended.
func ended() *message.Message {
	ctx, cancel := context.WithCancel(routed)
	cancel()
	return message.NewMessageWithContext(ctx, "m1", nil)
}

func TestAMessageWaitsForItsKey(t *testing.T) {
	withEachObstacle(t, func(t *testing.T, guard *dedup.Guard, lift func()) {
		time.AfterFunc(time.Minute, lift)
		handler := inTurn(heedContext)
		wantHandled(t, ours(guard)(handler.handle), m1())
		handler.wantRuns(t, 1)
	})
}

func TestATimeoutHandsAWaitingMessageBack(t *testing.T) {
	withEachObstacle(t, func(t *testing.T, guard *dedup.Guard, _ func()) {
		start, handler := time.Now(), inTurn(succeed)
		wantHandedBack(t, middleware.Timeout(time.Minute)(ours(guard)(handler.handle)), m1())
		handler.wantRuns(t, 0)
		if took := time.Since(start); took != time.Minute {
			t.Errorf("it took %v", took)
		}
	})
}

func TestAMessageWhoseWaitHasUsedUpItsTimeGoesBack(t *testing.T) {
	withEachObstacle(t, func(t *testing.T, guard *dedup.Guard, lift func()) {
		time.AfterFunc(30*time.Second, lift)
		handler := inTurn(awaitEnd)
		wantHandedBack(t, middleware.Timeout(time.Minute)(ours(guard)(handler.handle)), m1())
		handler.wantRuns(t, 1)
	})
}

func TestAMessageThatIsSettledAsItsTimeRunsOutDoesNotGoBack(t *testing.T) {
	t.Run("by success", func(t *testing.T) {
		withEachObstacle(t, func(t *testing.T, guard *dedup.Guard, lift func()) {
			time.AfterFunc(30*time.Second, lift)
			slow := func(msg *message.Message) (outputs, error) {
				<-msg.Context().Done()
				return receipt(msg)
			}
			if produced := wantHandled(t, middleware.Timeout(time.Minute)(ours(guard)(slow)), m1()); len(produced) != 1 {
				t.Errorf("got the outputs %v", produced)
			}
		})
	})
	t.Run("by a PoisonQueue inside", func(t *testing.T) {
		withEachObstacle(t, func(t *testing.T, guard *dedup.Guard, lift func()) {
			time.AfterFunc(30*time.Second, lift)
			poisonQueue, err := middleware.PoisonQueue(gochannel.NewGoChannel(gochannel.Config{}, nil), "dead")
			must(t, err)
			wantHandled(t, middleware.Timeout(time.Minute)(ours(guard)(poisonQueue(awaitEnd))), m1())
		})
	})
}

func TestAClaimThatComesAfterTheTimeoutRunsNothing(t *testing.T) {
	simulate(t, func(t *testing.T, f *deduptest.Fixture) {
		late := onceFunc(func(ctx context.Context, key string, fn func(context.Context) error, _ ...dedup.CallOption) (bool, error) {
			<-ctx.Done()
			return f.Guard.Once(context.WithoutCancel(ctx), key, fn)
		})
		handler := inTurn(heedContext)
		wantHandedBack(t, middleware.Timeout(time.Minute)(ours(late)(handler.handle)), m1())
		handler.wantRuns(t, 0)
	})
}

func TestAMessageThatHasHadItsAckGoesOnWaiting(t *testing.T) {
	t.Run("from InstantAck", func(t *testing.T) {
		withEachObstacle(t, func(t *testing.T, guard *dedup.Guard, lift func()) {
			time.AfterFunc(time.Minute, lift)
			handler := inTurn(heedContext)
			wantHandled(t, middleware.InstantAck(ours(guard)(handler.handle)), ended())
			handler.wantRuns(t, 1)
		})
	})
	t.Run("during the wait", func(t *testing.T) {
		withEachObstacle(t, func(t *testing.T, guard *dedup.Guard, lift func()) {
			ctx, cancel := context.WithCancel(routed)
			msg := message.NewMessageWithContext(ctx, "m1", nil)
			time.AfterFunc(time.Second, func() {
				msg.Ack()
				cancel()
			})
			time.AfterFunc(time.Minute, lift)
			handler := inTurn(heedContext)
			wantHandled(t, ours(guard)(handler.handle), msg)
			handler.wantRuns(t, 1)
		})
	})
	t.Run("until the Guard closes", func(t *testing.T) {
		withEachObstacle(t, func(t *testing.T, guard *dedup.Guard, _ func()) {
			var handling sync.WaitGroup
			handling.Go(func() { wantError(t, middleware.InstantAck(ours(guard)(succeed)), m1(), backend.ErrClosed) })
			time.Sleep(time.Minute)
			must(t, guard.Close())
			handling.Wait()
		})
	})
}

func TestAMessageWhoseContextHasEndedOnArrival(t *testing.T) {
	t.Run("still runs", func(t *testing.T) {
		simulate(t, func(t *testing.T, f *deduptest.Fixture) {
			handle := ours(f.Guard)(inTurn(heedContext, receipt).handle)
			wantError(t, handle, ended(), context.Canceled)
			if produced := wantHandled(t, handle, ended()); len(produced) != 1 {
				t.Errorf("got the outputs %v", produced)
			}
		})
	})
	t.Run("goes back no sooner than after a second", func(t *testing.T) {
		withEachObstacle(t, func(t *testing.T, guard *dedup.Guard, _ func()) {
			start := time.Now()
			wantHandedBack(t, ours(guard)(succeed), ended())
			if took := time.Since(start); took != time.Second {
				t.Errorf("it took %v", took)
			}
		})
	})
}

func TestRetryGetsAllItsAttempts(t *testing.T) {
	retry := middleware.Retry{MaxRetries: 2}.Middleware
	t.Run("each with a live context", func(t *testing.T) {
		simulate(t, func(t *testing.T, f *deduptest.Fixture) {
			handler := inTurn(failWith(errBroken), func(*message.Message) (outputs, error) { panic("oops") }, heedContext)
			wantHandled(t, retry(middleware.Recoverer(ours(f.Guard)(handler.handle))), m1())
			handler.wantRuns(t, 3)
		})
	})
	t.Run("around a Timeout, and then the error", func(t *testing.T) {
		simulate(t, func(t *testing.T, f *deduptest.Fixture) {
			handler := inTurn(failWith(errBroken))
			wantError(t, retry(middleware.Timeout(time.Minute)(ours(f.Guard)(handler.handle))), m1(), errBroken)
			handler.wantRuns(t, 3)
		})
	})
	t.Run("but none after a Nack", func(t *testing.T) {
		simulate(t, func(t *testing.T, f *deduptest.Fixture) {
			handler := inTurn(func(msg *message.Message) (outputs, error) {
				msg.Nack()
				return nil, errBroken
			})
			wantHandedBack(t, retry(ours(f.Guard)(handler.handle)), m1())
			handler.wantRuns(t, 1)
		})
	})
}

func TestTheHandlersContextEndsWithTheMessages(t *testing.T) {
	simulate(t, func(t *testing.T, f *deduptest.Fixture) {
		start, handle := time.Now(), ours(f.Guard)(awaitEnd)
		wantError(t, middleware.Timeout(time.Minute)(handle), m1(), context.DeadlineExceeded)

		ctx, cancel := context.WithCancel(routed)
		time.AfterFunc(time.Minute, cancel)
		wantError(t, handle, message.NewMessageWithContext(ctx, "m1", nil), context.Canceled)
		if took := time.Since(start); took != 2*time.Minute {
			t.Errorf("it took %v", took)
		}
	})
}

func TestAHandlersErrorIsItsOwnWhateverItWraps(t *testing.T) {
	for _, err := range []error{dedup.ErrInFlight, dedup.ErrUnavailable, dedup.ErrNoResult, errors.Join(declined, errBroken)} {
		simulate(t, func(t *testing.T, f *deduptest.Fixture) {
			handler := inTurn(failWith(err))
			for range 2 {
				wantError(t, ours(f.Guard)(handler.handle), m1(), err)
			}
			handler.wantRuns(t, 2)
		})
	}
}

func TestAPanicKeepsItsValue(t *testing.T) {
	handle := ours(deduptest.New(t).Guard)(func(*message.Message) (outputs, error) { panic("oops") })
	if got := storetest.PanicOf(func() { _, _ = handle(m1()) }); got != "oops" {
		t.Errorf("the panic is %q", got)
	}
}

func TestAFinalErrorLeavesTheMessageDone(t *testing.T) {
	for count, produced := range []outputs{nil, {message.NewMessage("declined-1", nil)}} {
		simulate(t, func(t *testing.T, f *deduptest.Fixture) {
			handler := inTurn(func(*message.Message) (outputs, error) { return produced, declined })
			for range 2 {
				if got := wantHandled(t, ours(f.Guard)(handler.handle), m1()); len(got) != count {
					t.Errorf("got %d outputs, want %d", len(got), count)
				}
			}
			handler.wantRuns(t, 1)
		})
	}
}

func TestIgnoreErrorsStillGetsTheOutputsOfAFailure(t *testing.T) {
	handle := ours(deduptest.New(t).Guard)(func(msg *message.Message) (outputs, error) {
		produced, _ := receipt(msg)
		return produced, errBroken
	})
	var out sink
	must(t, out.Publish("", wantHandled(t, middleware.NewIgnoreErrors([]error{errBroken}).Middleware(handle), m1())...))
	out.want(t, 1)
}

func TestALostLeaseGivesOneMoreRun(t *testing.T) {
	simulate(t, func(t *testing.T, f *deduptest.Fixture) {
		loseLease := func(msg *message.Message) (outputs, error) {
			f.LoseLease(msg.Context())
			return awaitEnd(msg)
		}
		handler := inTurn(loseLease, loseLease, loseLease, succeed)
		wantError(t, ours(f.Guard)(handler.handle), m1(), context.Canceled)
		handler.wantRuns(t, 2)
		wantHandled(t, ours(f.Guard)(handler.handle), m1())
		handler.wantRuns(t, 4)
	})
}

func TestMaxRunIsTheHandlersFault(t *testing.T) {
	simulate(t, func(t *testing.T, f *deduptest.Fixture) {
		handler := inTurn(awaitEnd)
		wantError(t, ours(f.Guard)(handler.handle), m1(), context.Canceled)
		handler.wantRuns(t, 1)
	}, dedup.WithMaxRun(time.Minute))
}

func TestAClosingGuardPoisonsNothing(t *testing.T) {
	simulate(t, func(t *testing.T, f *deduptest.Fixture) {
		time.AfterFunc(time.Second, func() { _ = f.Guard.Close() })
		wantHandedBack(t, middleware.Timeout(time.Minute)(ours(f.Guard)(awaitEnd)), m1())
	})
}

func TestOutputsArePublishedIfTheStoreDoesNotTakeTheRecord(t *testing.T) {
	simulate(t, func(t *testing.T, f *deduptest.Fixture) {
		var bringUp func()
		handler := inTurn(func(msg *message.Message) (outputs, error) {
			bringUp = f.TakeStoreDown()
			return receipt(msg)
		})
		first := wantHandled(t, ours(f.Guard)(handler.handle), m1())
		bringUp() // The Guard has gone on trying.
		second := wantHandled(t, ours(f.Guard)(handler.handle), m1())
		handler.wantRuns(t, 1)
		if len(first) != 1 || len(second) != 1 || !first[0].Equals(second[0]) {
			t.Errorf("got the outputs %v, and then %v", first, second)
		}
	})
}
