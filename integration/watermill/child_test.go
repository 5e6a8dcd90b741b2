package watermill_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/redis" // for the URL
	"github.com/dedup/dedup/inbox"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupwatermill"
)

// This file has the consumer process that gets killed.

const (
	childVariable = "DEDUP_TEST_WATERMILL_CONSUMER"

	// A subscription on AMQP handles one message at a time. With several, a kill also hits messages at random points.
	routers = 4
	// victim says which of the messages that reach childConfig.DiesAt waits there for the kill.
	victim = 10
)

var must, errOf = storetest.Must, storetest.ErrOf

// A childConfig is what a consumer process is to do.
type childConfig struct {
	BrokerURL, Orders, Receipts string
	GuardURL, InboxURL          string // one of them is set
	UsesGlue                    bool
	DiesAt                      event // empty for a process that is not killed
}

// A line is what a consumer process prints when something has happened.
type line struct {
	Event event
	ID    string
}

type event string

const (
	// These are the points in a message's life at which a kill does the most harm.
	hadEffect  event = "had its effect"
	isRecorded event = "is recorded"
	isOut      event = "has its output published"

	isUnrecorded event = "is reported as not recorded"
	awaitsKill   event = "waits for the kill"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	text, isChild := os.LookupEnv(childVariable)
	if !isChild {
		storetest.Main(m)
		return
	}
	var c child
	err := json.Unmarshal([]byte(text), &c.childConfig)
	if err == nil {
		err = c.run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func amqpConfig(url string) amqp.Config {
	config := amqp.NewDurableQueueConfig(url)
	config.Publish.ConfirmDelivery = true
	config.Publish.ChannelPoolSize = 1
	return config
}

type child struct {
	childConfig
	arrivals atomic.Int64 // at DiesAt
}

func say(l line) { _ = json.NewEncoder(os.Stdout).Encode(l) } // The parent has gone if this fails.

// reach tells the parent how far a message has come. For the victim it never returns.
func (c *child) reach(point event, id string) {
	say(line{point, id})
	if point != c.DiesAt {
		return
	}
	arrival := c.arrivals.Add(1)
	if arrival == victim {
		say(line{awaitsKill, id})
		select {}
	}
}

// run consumes until the process's input ends.
func (c *child) run() error {
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	open := c.openGuard
	if c.InboxURL != "" {
		open = c.openInbox
	}
	deduper, handler, err := open()
	if err != nil {
		return err
	}
	errs := make([]error, routers)
	var running sync.WaitGroup
	for i := range errs {
		running.Go(func() { errs[i] = c.route(ctx, deduper, handler) })
	}
	running.Wait()
	return errors.Join(errs...)
}

func (c *child) route(ctx context.Context, deduper mq.Deduper, handler message.HandlerFunc) error {
	subscriber, err := amqp.NewSubscriber(amqpConfig(c.BrokerURL), watermill.NopLogger{})
	if err != nil {
		return err
	}
	publisher, err := amqp.NewPublisher(amqpConfig(c.BrokerURL), watermill.NopLogger{})
	if err != nil {
		return err
	}
	deduplicate := dedupwatermill.Middleware(deduper, "billing")
	if c.UsesGlue {
		deduplicate = obviousGlue(deduper)
	}
	router := message.NewDefaultRouter(watermill.NopLogger{})
	router.AddMiddleware(c.reportRecords, deduplicate)
	router.AddHandler("charge", c.Orders, subscriber, c.Receipts, reportingPublisher{publisher, c}, handler)
	return router.Run(ctx)
}

// obviousGlue is the middleware that a user would write.
func obviousGlue(deduper mq.Deduper) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) (outputs []*message.Message, err error) {
			_, err = deduper.Once(msg.Context(), msg.UUID, func(context.Context) error {
				outputs, err = next(msg)
				return err
			})
			return outputs, err
		}
	}
}

// reportRecords leaves out the duplicates that have no outputs under a Guard, at which a kill would do no harm.
func (c *child) reportRecords(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		outputs, err := next(msg)
		if err == nil && (len(outputs) > 0 || c.InboxURL != "") {
			c.reach(isRecorded, msg.UUID)
		}
		return outputs, err
	}
}

type reportingPublisher struct {
	message.Publisher
	child *child
}

func (p reportingPublisher) Publish(topic string, receipts ...*message.Message) error {
	err := p.Publisher.Publish(topic, receipts...)
	if err == nil {
		p.child.reach(isOut, string(receipts[0].Payload))
	}
	return err
}

// openGuard returns a handler whose effect is only the line that it prints. Each run makes a receipt with a new UUID.
func (c *child) openGuard() (mq.Deduper, message.HandlerFunc, error) {
	guard, err := dedup.Open(context.Background(), c.GuardURL, dedup.WithLease(3*time.Second),
		dedup.WithObserver(func(_ context.Context, e dedup.Event) {
			if e.Outcome == dedup.OutcomeUnrecorded {
				say(line{Event: isUnrecorded})
			}
		}))
	return guard, func(order *message.Message) ([]*message.Message, error) {
		c.reach(hadEffect, order.UUID)
		return []*message.Message{message.NewMessageWithContext(order.Context(), watermill.NewUUID(), []byte(order.UUID))}, nil
	}, err
}

func (c *child) openInbox() (mq.Deduper, message.HandlerFunc, error) {
	pool, err := pgxpool.New(context.Background(), c.InboxURL)
	if err != nil {
		return nil, nil, err
	}
	box := inbox.Pgx(pool)
	return box, func(order *message.Message) ([]*message.Message, error) {
		err := addEffect(box, order)
		if err == nil {
			c.reach(hadEffect, order.UUID)
		}
		return nil, err
	}, nil
}
