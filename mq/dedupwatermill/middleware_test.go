package dedupwatermill_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/deduptest"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupwatermill"
)

type flawed struct{ mq.Deduper }

func (flawed) Check(...dedup.CallOption) error { return errBroken }

func TestWrongArgumentsPanic(t *testing.T) {
	guard := deduptest.New(t).Guard
	for _, test := range []struct {
		cause string
		call  func()
	}{
		{"inbox is nil", func() { ours(nil) }},
		{"inbox is nil", func() { ours((*dedup.Guard)(nil)) }},
		{"name is empty", func() { dedupwatermill.Middleware(guard, "") }},
		{"ID is nil", func() { dedupwatermill.Middleware(guard, "billing", dedupwatermill.ID(nil)) }},
		{errBroken.Error(), func() { ours(flawed{guard}) }},
	} {
		if got := storetest.PanicOf(test.call); !strings.Contains(got, test.cause) {
			t.Errorf("the panic is %q, want %q in it", got, test.cause)
		}
	}
}

func TestAMessageWithoutAKeyIsRefused(t *testing.T) {
	simulate(t, func(t *testing.T, f *deduptest.Fixture) {
		handler := inTurn(succeed)
		handle := ours(f.Guard)(handler.handle)
		wantRefused(t, handle, message.NewMessageWithContext(routed, "", nil), mq.ErrNoID)
		wantRefused(t, handle, message.NewMessageWithContext(routed, strings.Repeat("x", dedup.MaxKey), nil), dedup.ErrInvalid)
		wantRefused(t, handle, message.NewMessage("m1", nil), dedup.ErrInvalid)
		handler.wantRuns(t, 0)
	})
}

func TestIDTakesThePlaceOfTheUUID(t *testing.T) {
	byPayload := dedupwatermill.ID(func(msg *message.Message) string { return string(msg.Payload) })
	handler := inTurn(succeed)
	handle := dedupwatermill.Middleware(deduptest.New(t).Guard, "billing", byPayload)(handler.handle)
	for _, m := range [][2]string{{"a", "order-1"}, {"", "order-1"}, {"a", "order-2"}} {
		wantHandled(t, handle, message.NewMessageWithContext(routed, m[0], []byte(m[1])))
	}
	handler.wantRuns(t, 2)
}

func TestAWrapperOfAGuardKeepsOutputsAndIsNeverBypassed(t *testing.T) {
	guard := deduptest.New(t).Guard
	wrapper, handler := &counted{Guard: guard}, inTurn(receipt)
	first := wantHandled(t, ours(wrapper)(handler.handle), m1())
	for _, deduper := range []mq.Deduper{wrapper, guard} {
		if got := wantHandled(t, ours(deduper)(handler.handle), m1()); len(got) != 1 || !areEqual(got, first) {
			t.Errorf("a %T gives the outputs %v, want %v", deduper, got, first)
		}
	}
	handler.wantRuns(t, 1)
	if got := wrapper.calls.Load(); got != 2 {
		t.Errorf("Once was called %d times", got)
	}
}

func TestAWrapperThatDoesNotSayIsTakenToRollBack(t *testing.T) {
	handler := inTurn(failWith(declined), succeed)
	handle := ours(onceFunc(deduptest.New(t).Guard.Once))(handler.handle)
	wantError(t, handle, m1(), declined)
	wantHandled(t, handle, m1())
	wantHandled(t, handle, m1())
	handler.wantRuns(t, 2)
}

type dropsOptions struct{ *dedup.Guard }

func (w dropsOptions) Once(ctx context.Context, key string, fn func(context.Context) error, _ ...dedup.CallOption) (bool, error) {
	return w.Guard.Once(ctx, key, fn)
}

// A throughDo is a wrapper whose record holds a result of its own.
type throughDo struct{ *dedup.Guard }

func (w throughDo) Once(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error) {
	result, err := dedup.Do(ctx, w.Guard, key, func(ctx context.Context) (int, error) { return 1, fn(ctx) }, opts...)
	return result.Ran, err
}

func TestAWrapperThatKeepsNoOutputsRefusesThemAndRepeatsNoEffect(t *testing.T) {
	simulate(t, func(t *testing.T, f *deduptest.Fixture) {
		for _, wrapper := range []mq.Deduper{onceFunc(f.Guard.Once), dropsOptions{f.Guard}, throughDo{f.Guard}} {
			handler := inTurn(receipt)
			handle := ours(wrapper)(handler.handle)
			for range 2 {
				wantRefused(t, handle, m1(), dedup.ErrInvalid)
			}
			handler.wantRuns(t, 1)
		}
	})
}

func TestAWrapperThatDoesNotReadTheOutputsCannotLoseThem(t *testing.T) {
	simulate(t, func(t *testing.T, f *deduptest.Fixture) {
		wantHandled(t, ours(f.Guard)(receipt), m1())
		wantRefused(t, ours(dropsOptions{f.Guard})(receipt), m1(), dedup.ErrNoResult)
	})
}

func TestAWrapperCannotHideAFailure(t *testing.T) {
	guard := deduptest.New(t).Guard
	careless := onceFunc(func(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error) {
		defer func() { _ = recover() }()
		ran, _ := guard.Once(ctx, key, fn, opts...)
		return ran, nil
	})
	handle := ours(careless)(inTurn(failWith(errBroken), func(*message.Message) (outputs, error) { panic("oops") }).handle)
	for range 2 {
		if _, err := handle(m1()); err == nil {
			t.Error("a failed message would get an Ack")
		}
	}
}

func TestAWrappersOwnRefusalIsWaitedOut(t *testing.T) {
	simulate(t, func(t *testing.T, f *deduptest.Fixture) {
		opens := time.Now().Add(time.Minute)
		breaker := onceFunc(func(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error) {
			if time.Now().Before(opens) {
				return false, errBroken
			}
			return f.Guard.Once(ctx, key, fn, opts...)
		})
		handler := inTurn(succeed)
		wantHandled(t, ours(breaker)(handler.handle), m1())
		handler.wantRuns(t, 1)
	})
}
