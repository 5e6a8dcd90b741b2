package dedupwatermill_test

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/internal/testnet"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupwatermill"
)

type outputs = []*message.Message

var (
	must = storetest.Must

	errBroken = errors.New("broken")
	declined  = dedup.Final("declined", errors.New("no funds"))

	// key is that of the message "m1" in most tests.
	key = dedup.Key("watermill", "billing", "charge", "orders", "m1")

	// routed has the values that a router gives the messages of the handler "charge" on the topic "orders".
	// With it, a test can call the middleware under testing/synctest, where a router's locks would stop the clock.
	routed context.Context
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	broker := gochannel.NewGoChannel(gochannel.Config{Persistent: true}, nil)
	router := message.NewDefaultRouter(nil)
	router.AddHandler("charge", "orders", broker, "receipts", new(sink), func(msg *message.Message) (outputs, error) {
		routed = context.WithoutCancel(msg.Context())
		return nil, broker.Close() // which ends the router
	})
	err := errors.Join(broker.Publish("orders", message.NewMessage("m1", nil)), router.Run(context.Background()))
	if err != nil {
		panic(err)
	}
	storetest.Main(m)
}

func ours(deduper mq.Deduper) message.HandlerMiddleware {
	return dedupwatermill.Middleware(deduper, "billing")
}

func m1() *message.Message { return message.NewMessageWithContext(routed, "m1", nil) }

// receipt is a handler whose output has a new UUID each time, and carries the handler's context.
func receipt(msg *message.Message) (outputs, error) {
	return outputs{message.NewMessageWithContext(msg.Context(), watermill.NewUUID(), []byte("paid"))}, nil
}

func succeed(*message.Message) (outputs, error) { return nil, nil }

func failWith(err error) message.HandlerFunc {
	return func(*message.Message) (outputs, error) { return nil, err }
}

func awaitEnd(msg *message.Message) (outputs, error) {
	<-msg.Context().Done()
	return nil, msg.Context().Err()
}

// A script is a handler that takes its steps in turn, and then repeats the last.
type script struct {
	steps []message.HandlerFunc
	runs  atomic.Int64
}

func inTurn(steps ...message.HandlerFunc) *script { return &script{steps: steps} }

func (s *script) handle(msg *message.Message) (outputs, error) {
	run := int(s.runs.Add(1))
	return s.steps[min(run, len(s.steps))-1](msg)
}

func (s *script) wantRuns(t *testing.T, want int64) {
	t.Helper()
	if got := s.runs.Load(); got != want {
		t.Errorf("the handler ran %d times, want %d", got, want)
	}
}

func isNacked(msg *message.Message) bool {
	select {
	case <-msg.Nacked():
		return true
	default:
		return false
	}
}

// A sink is a publisher. Like one for a real broker, it refuses a message whose context has ended.
type sink struct {
	failures atomic.Int64 // how many calls are still to fail

	mu        sync.Mutex
	published outputs
}

func (s *sink) Publish(_ string, messages ...*message.Message) error {
	failuresLeft := s.failures.Add(-1)
	if failuresLeft >= 0 {
		return errBroken
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, msg := range messages {
		if err := msg.Context().Err(); err != nil {
			return err
		}
		s.published = append(s.published, msg.Copy())
	}
	return nil
}

func (s *sink) Close() error { return nil }

func (s *sink) want(t *testing.T, count int) outputs {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.published) != count {
		t.Fatalf("%d messages were published, want %d", len(s.published), count)
	}
	return slices.Clone(s.published)
}

// A rig is a router on gochannel.
type rig struct {
	*message.Router
	t           *testing.T
	broker      *gochannel.GoChannel
	out, dead   sink
	poisonQueue message.HandlerMiddleware // which publishes to dead

	deliveries atomic.Int64
	acks       chan struct{}
}

func newRig(t *testing.T) *rig {
	r := &rig{Router: message.NewDefaultRouter(nil), t: t, broker: gochannel.NewGoChannel(gochannel.Config{}, nil), acks: make(chan struct{}, 100)}
	var err error
	r.poisonQueue, err = middleware.PoisonQueue(&r.dead, "dead")
	must(t, err)
	r.AddMiddleware(func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) (outputs, error) {
			r.deliveries.Add(1)
			go func() {
				select {
				case <-msg.Acked():
					r.acks <- struct{}{}
				case <-msg.Nacked():
				}
			}()
			return next(msg)
		}
	})
	return r
}

// serve starts the router with the handler "charge".
func (r *rig) serve(handler message.HandlerFunc, middlewares ...message.HandlerMiddleware) {
	r.AddMiddleware(middlewares...)
	r.AddHandler("charge", "orders", r.broker, "receipts", &r.out, handler)
	r.start()
}

func (r *rig) start() {
	ended := make(chan error, 1)
	go func() { ended <- r.Run(context.Background()) }()
	<-r.Running()
	r.t.Cleanup(func() { must(r.t, errors.Join(r.Close(), <-ended)) })
}

func (r *rig) send(uuid string) { must(r.t, r.broker.Publish("orders", message.NewMessage(uuid, nil))) }

func (r *rig) awaitAck() {
	r.t.Helper()
	select {
	case <-r.acks:
	case <-time.After(testnet.Patience):
		r.t.Fatalf("no Ack has come in %d deliveries", r.deliveries.Load())
	}
}

// deliver sends the messages one after another, each when the one before has had its Ack.
func (r *rig) deliver(uuids ...string) {
	r.t.Helper()
	for _, uuid := range uuids {
		r.send(uuid)
		r.awaitAck()
	}
}

// A onceFunc is a wrapper that has only Once.
type onceFunc func(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error)

func (f onceFunc) Once(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error) {
	return f(ctx, key, fn, opts...)
}

// A counted is a wrapper that embeds its Guard, as one for metrics might.
type counted struct {
	*dedup.Guard
	calls atomic.Int64
}

func (c *counted) Once(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error) {
	defer c.calls.Add(1)
	return c.Guard.Once(ctx, key, fn, opts...)
}
