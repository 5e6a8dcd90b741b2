package dedupwatermill_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/components/requeuer"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/deduptest"
	"github.com/dedup/dedup/mq"
)

// These tests run a whole router on gochannel.

// obviousGlue is the middleware that a user would write.
func obviousGlue(deduper mq.Deduper) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) (produced outputs, err error) {
			_, err = deduper.Once(msg.Context(), key, func(context.Context) error {
				produced, err = next(msg)
				return err
			})
			return produced, err
		}
	}
}

// besideTheGlue runs a test with each middleware. loss is 1 for the glue, and 0 for ours.
func besideTheGlue(t *testing.T, test func(t *testing.T, newMiddleware func(mq.Deduper) message.HandlerMiddleware, loss int)) {
	t.Run("the obvious glue fails", func(t *testing.T) { test(t, obviousGlue, 1) })
	t.Run("ours holds", func(t *testing.T) { test(t, ours, 0) })
}

// reportInFlight returns a Deduper, and a channel that is closed once it has met a key in flight.
func reportInFlight(guard *dedup.Guard) (mq.Deduper, <-chan struct{}) {
	met := make(chan struct{})
	report := sync.OnceFunc(func() { close(met) })
	return onceFunc(func(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error) {
		ran, err := guard.Once(ctx, key, fn, opts...)
		if errors.Is(err, dedup.ErrInFlight) {
			report()
		}
		return ran, err
	}), met
}

func TestAnOutputOutlivesAFailedPublish(t *testing.T) {
	besideTheGlue(t, func(t *testing.T, newMiddleware func(mq.Deduper) message.HandlerMiddleware, lost int) {
		r, handler := newRig(t), inTurn(receipt)
		r.out.failures.Store(1)
		r.serve(handler.handle, newMiddleware(deduptest.New(t).Guard))
		r.deliver("m1")
		handler.wantRuns(t, 1)
		r.out.want(t, 1-lost)
	})
}

func TestAMessageInFlightIsNotPoisoned(t *testing.T) {
	besideTheGlue(t, func(t *testing.T, newMiddleware func(mq.Deduper) message.HandlerMiddleware, poisoned int) {
		f, r, handler := deduptest.New(t), newRig(t), inTurn(succeed)
		failElsewhere := f.Hold(key)
		deduper, metInFlight := reportInFlight(f.Guard)
		r.serve(handler.handle, r.poisonQueue, newMiddleware(deduper))
		r.send("m1")
		<-metInFlight
		failElsewhere()
		r.awaitAck()
		r.dead.want(t, poisoned)
		handler.wantRuns(t, int64(1-poisoned))
	})
}

func TestAWaitingMessageIsNotPoisonedAtShutdown(t *testing.T) {
	f, r, handler := deduptest.New(t), newRig(t), inTurn(succeed)
	f.Hold(key)
	deduper, metInFlight := reportInFlight(f.Guard)
	answers := make(chan error, 100)
	r.serve(handler.handle, func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) (outputs, error) {
			produced, err := next(msg)
			if !isNacked(msg) {
				err = errors.New("the message has had no Nack")
			}
			answers <- err
			return produced, err
		}
	}, r.poisonQueue, ours(deduper))
	r.send("m1")
	<-metInFlight
	must(t, r.Close())
	must(t, <-answers)
	r.dead.want(t, 0)
	handler.wantRuns(t, 0)
}

func TestEachHandlerOfATopicRuns(t *testing.T) {
	r, charge, mail := newRig(t), inTurn(succeed), inTurn(succeed)
	r.AddHandler("mail", "orders", r.broker, "", &r.out, mail.handle)
	r.serve(charge.handle, ours(deduptest.New(t).Guard))
	for range 2 {
		r.deliver("m1")
		r.awaitAck()
	}
	charge.wantRuns(t, 1)
	mail.wantRuns(t, 1)
}

func TestAHandlerOfTheSameNameOnAnotherTopicRuns(t *testing.T) {
	guard, handler := deduptest.New(t).Guard, inTurn(succeed)
	for _, topic := range []string{"orders", "refunds"} {
		r := newRig(t)
		r.AddMiddleware(ours(guard))
		r.AddHandler("charge", topic, r.broker, "", &r.out, handler.handle)
		r.start()
		must(t, r.broker.Publish(topic, message.NewMessage("m1", nil)))
		r.awaitAck()
	}
	handler.wantRuns(t, 2)
}

func TestAHandlerThatClearsADeadLettersMarksHasSucceeded(t *testing.T) {
	handler := inTurn(func(msg *message.Message) (outputs, error) {
		clear(msg.Metadata)
		return nil, nil
	})
	handle := ours(deduptest.New(t).Guard)(handler.handle)
	for range 2 {
		letter := m1()
		letter.Metadata.Set(middleware.ReasonForPoisonedKey, "broken")
		wantHandled(t, handle, letter)
	}
	handler.wantRuns(t, 1)
}

func TestEachDuplicatePublishesTheSameOutputs(t *testing.T) {
	// Timeout cancels the delivery's context before the router publishes, and the sink refuses such a context.
	r, handler := newRig(t), inTurn(receipt)
	r.serve(handler.handle, middleware.Timeout(time.Hour), middleware.CorrelationID, ours(deduptest.New(t).Guard))
	r.deliver("m1", "m1")
	handler.wantRuns(t, 1)
	published := r.out.want(t, 2)
	if !published[0].Equals(published[1]) {
		t.Errorf("the outputs differ: %+v and %+v", published[0], published[1])
	}
	if got := r.deliveries.Load(); got != 2 {
		t.Errorf("there were %d deliveries, so a publish has failed", got)
	}
}

func TestMessagesWithoutIDsArePoisonedAndDoNotRun(t *testing.T) {
	t.Parallel()
	r, handler := newRig(t), inTurn(succeed)
	r.serve(handler.handle, r.poisonQueue, ours(deduptest.New(t).Guard))
	r.send("")
	r.deliver("")
	r.awaitAck()
	handler.wantRuns(t, 0)
	for _, letter := range r.dead.want(t, 2) {
		if reason := letter.Metadata.Get(middleware.ReasonForPoisonedKey); !strings.Contains(reason, mq.ErrNoID.Error()) {
			t.Errorf("the reason is %q", reason)
		}
	}
}

func TestAHandlersNackIsAFailure(t *testing.T) {
	for name, err := range map[string]error{"with nil": nil, "with a final error": declined, "with an error": errBroken} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			handler := inTurn(func(msg *message.Message) (outputs, error) {
				msg.Nack()
				return outputs{message.NewMessage("too early", nil)}, err
			}, receipt)
			r.serve(handler.handle, middleware.Retry{MaxRetries: 3}.Middleware, r.poisonQueue, ours(deduptest.New(t).Guard))
			r.deliver("m1")
			handler.wantRuns(t, 2)
			r.out.want(t, 1)
			if err == nil {
				r.dead.want(t, 0) // The broker has the message again, so a dead letter would be a second copy.
			}
		})
	}
}

func TestAPoisonedMessageRunsWhenItIsSentAgain(t *testing.T) {
	retry := middleware.Retry{MaxRetries: 1}.Middleware
	orders := map[string]func(poisonQueue, ours message.HandlerMiddleware) []message.HandlerMiddleware{
		"ours last": func(poisonQueue, ours message.HandlerMiddleware) []message.HandlerMiddleware {
			return []message.HandlerMiddleware{poisonQueue, retry, middleware.Recoverer, ours}
		},
		"ours first": func(poisonQueue, ours message.HandlerMiddleware) []message.HandlerMiddleware {
			return []message.HandlerMiddleware{ours, poisonQueue, retry, middleware.Recoverer}
		},
	}
	for name, order := range orders {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			panics, fails := func(*message.Message) (outputs, error) { panic("oops") }, failWith(errBroken)
			handler := inTurn(panics, fails, fails, fails, succeed)
			r.serve(handler.handle, order(r.poisonQueue, ours(deduptest.New(t).Guard))...)
			r.deliver("m1")
			handler.wantRuns(t, 2)
			sendAgain := func(letter *message.Message) {
				must(t, r.broker.Publish("orders", letter))
				r.awaitAck()
			}
			sendAgain(r.dead.want(t, 1)[0]) // It is poisoned for the same reason.
			handler.wantRuns(t, 4)
			for range 2 {
				sendAgain(r.dead.want(t, 2)[1])
			}
			handler.wantRuns(t, 5)
		})
	}
}

func TestARequeuerOnTheSameRouterSendsBackEachDeadLetter(t *testing.T) {
	r := newRig(t)
	guard := deduptest.New(t).Guard
	toOwnTopic, err := middleware.PoisonQueue(r.broker, "dead")
	must(t, err)
	_, err = requeuer.NewRequeuer(requeuer.Config{
		Router: r.Router, Subscriber: r.broker, SubscribeTopic: "dead", Publisher: r.broker,
		GeneratePublishTopic: func(requeuer.GeneratePublishTopicParams) (string, error) { return "orders", nil },
	}, watermill.NopLogger{})
	must(t, err)
	handler := inTurn(failWith(errBroken), failWith(errBroken), succeed)
	r.serve(handler.handle, toOwnTopic, ours(guard))
	r.send("m1")
	for range 5 { // three deliveries, and two dead letters
		r.awaitAck()
	}
	handler.wantRuns(t, 3)

	// The key is part of the stored format.
	status, err := guard.Inspect(t.Context(), dedup.Key("watermill", "billing", "requeuer", "dead", "m1", "orders", "charge", "1"))
	if err != nil || status != dedup.StatusDone {
		t.Errorf("the key is %v: %v", status, err)
	}
}

func TestAMessageThatWasSentBackIsStillACopy(t *testing.T) {
	handler := inTurn(succeed)
	handle := ours(deduptest.New(t).Guard)(handler.handle)
	wantHandled(t, handle, m1())
	requeued := m1()
	requeued.Metadata = message.Metadata{middleware.PoisonedTopicKey: "orders.eu", middleware.PoisonedHandlerKey: "mail", requeuer.RetriesKey: "1"}
	wantHandled(t, handle, requeued)
	handler.wantRuns(t, 1)
}

func TestAnotherHandlersDeadLetterKeepsItsMarksAndRunsOnce(t *testing.T) {
	handler := inTurn(message.PassthroughHandler)
	handle := ours(deduptest.New(t).Guard)(handler.handle)
	for range 2 {
		letter := m1()
		letter.Metadata = message.Metadata{middleware.ReasonForPoisonedKey: "broken", middleware.PoisonedHandlerKey: "mail"}
		want := outputs{letter.Copy()}
		if got := wantHandled(t, handle, letter); !areEqual(got, want) {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	handler.wantRuns(t, 1)
}

func TestAPanicWithoutRecovererFreesTheKey(t *testing.T) {
	r := newRig(t)
	handler := inTurn(func(*message.Message) (outputs, error) { panic("oops") }, succeed)
	r.serve(handler.handle, ours(deduptest.New(t).Guard))
	r.deliver("m1", "m1")
	handler.wantRuns(t, 2)
}

func TestCQRSProcessors(t *testing.T) {
	type placed struct{ Order string }
	r, marshaler := newRig(t), cqrs.JSONMarshaler{}
	r.AddMiddleware(ours(deduptest.New(t).Guard))
	var runs atomic.Int64
	handle := func(ctx context.Context, _ *placed) error {
		runs.Add(1)
		if _, err := dedup.StepKey(ctx, "charge"); err != nil {
			t.Errorf("the handler's context is not the Guard's: %v", err)
		}
		return nil
	}

	events, err := cqrs.NewEventProcessorWithConfig(r.Router, cqrs.EventProcessorConfig{
		Marshaler:              marshaler,
		GenerateSubscribeTopic: func(cqrs.EventProcessorGenerateSubscribeTopicParams) (string, error) { return "orders", nil },
		SubscriberConstructor:  func(cqrs.EventProcessorSubscriberConstructorParams) (message.Subscriber, error) { return r.broker, nil },
	})
	must(t, err)
	must(t, events.AddHandlers(cqrs.NewEventHandler("charge", handle), cqrs.NewEventHandler("mail", handle)))
	commands, err := cqrs.NewCommandProcessorWithConfig(r.Router, cqrs.CommandProcessorConfig{
		Marshaler:              marshaler,
		GenerateSubscribeTopic: func(cqrs.CommandProcessorGenerateSubscribeTopicParams) (string, error) { return "orders", nil },
		SubscriberConstructor: func(cqrs.CommandProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return r.broker, nil
		},
	})
	must(t, err)
	must(t, commands.AddHandlers(cqrs.NewCommandHandler("ship", handle)))
	r.start()

	const handlers = 3
	msg, err := marshaler.Marshal(placed{"7"})
	must(t, err)
	must(t, r.broker.Publish("orders", msg, msg))
	for range 2 * handlers {
		r.awaitAck()
	}
	if got := runs.Load(); got != handlers {
		t.Errorf("%d handlers ran %d times in all", handlers, got)
	}
}
