// Package mqtest tests whether an adapter for a message broker keeps the rules of package mq.
//
// It tests a healthy broker and consumers that shut down. It kills no process and breaks no
// connection, and a race that it did not provoke may still exist. It needs no store, since it
// runs on a Guard in memory.
package mqtest

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/dedup/dedup/mq"
)

// Config describes an adapter for messages of type M.
type Config[M any] struct {
	// NewQueue makes an empty queue for one check. The checks run side by side, on about 35 queues.
	NewQueue func(t *testing.T) Queue[M]

	// Body returns what was published as the message's Body.
	Body func(M) string

	// AckWait is how long the broker waits for a silent consumer before it delivers a message
	// again. Some checks hold messages for longer than that, so set the broker to a few seconds.
	// Zero means that it waits for as long as the connection lasts.
	AckWait time.Duration

	// Ordered must be set if the adapter sets [mq.Broker.Ordered], as one for a log does. Messages
	// with one Key must then run in the order in which they were published.
	Ordered bool

	// OneAtATime must be set if a consumer takes the next message of a partition only when it has
	// settled the last, as a loop around [mq.Consumer.Process] does. Such an adapter has no ConsumeBatch.
	//
	// The same guarantees are checked, and an adapter that takes several messages after all fails. So a loop around Process
	// needs heartbeats of its own, and must wrap its Config's DeadLetter to stop at an [mq.ErrDeadLetterClosed].
	OneAtATime bool
}

// A Queue is one subscription, whose messages all its consumers share. It must not limit how
// often a message is delivered, and may have up to 32 partitions. Its functions are called concurrently.
type Queue[M any] struct {
	// Publish returns once the broker has stored the messages. It must not drop copies.
	Publish func(ctx context.Context, messages ...Message) error

	// Backlog counts the messages that the broker has not let go of. It may lag, and it may leave out
	// those that a running consumer holds.
	Backlog func(ctx context.Context) (int, error)

	// Consume calls the adapter until ctx ends, as one more consumer of the queue.
	Consume func(ctx context.Context, deduper mq.Deduper, handle func(context.Context, M) error, config mq.Config[M]) error

	// ConsumeBatch is Consume for a handler of many messages. If it is nil, the checks of batches are skipped.
	ConsumeBatch func(ctx context.Context, deduper mq.Deduper, handle func(context.Context, []M) error, config mq.Config[M]) error
}

// A Message is what a check publishes.
type Message struct {
	ID   string // the producer's; if it is empty, the message must have none
	Body string
	Key  string // if the broker has partitions, messages with the same Key, unless that is empty, must share one
}

// Run runs each check as a subtest of t, with single messages and with batches.
func Run[M any](t *testing.T, config Config[M]) {
	t.Helper()
	if config.NewQueue == nil || config.Body == nil || config.AckWait < 0 {
		t.Fatal("mqtest: the Config needs NewQueue and Body, and AckWait must not be negative")
	}
	// The checks mostly wait, and t.Parallel would let only as many run as there are cores.
	var running sync.WaitGroup
	for _, c := range checks[M]() {
		running.Go(func() {
			t.Run(c.name(), func(t *testing.T) {
				c.run(t, config, func() Queue[M] { return config.NewQueue(t) })
			})
		})
	}
	running.Wait()
}

type check[M any] struct {
	subject string
	batches bool
	test    func(*rig[M])
	serial  func(*rig[M]) // stands in for test with OneAtATime, if test needs a consumer to hold several messages
}

func checks[M any]() (all []check[M]) {
	for _, c := range []check[M]{
		{subject: "copies", test: (*rig[M]).checkCopies},
		{subject: "sources", test: (*rig[M]).checkSources},
		{subject: "sharing", test: (*rig[M]).checkSharing},
		{subject: "order", test: (*rig[M]).checkOrder, serial: (*rig[M]).checkSerialOrder},
		{subject: "log_order", test: (*rig[M]).checkLogOrder},
		{subject: "gap", test: (*rig[M]).checkGap, serial: (*rig[M]).checkSerialGap},
		{subject: "retries", test: (*rig[M]).checkRetries},
		{subject: "dead_letters", test: (*rig[M]).checkDeadLetters},
		{subject: "no_dead_letters", test: (*rig[M]).checkNoDeadLetters},
		{subject: "closed_dead_letters", test: (*rig[M]).checkClosedDeadLetters},
		{subject: "bad_run", test: (*rig[M]).checkBadRun},
		{subject: "hang", test: (*rig[M]).checkHang},
		{subject: "slow_handler", test: (*rig[M]).checkSlowHandler, serial: (*rig[M]).checkSerialSlowHandler},
		{subject: "outage", test: (*rig[M]).checkOutage, serial: (*rig[M]).checkSerialOutage},
		{subject: "prefetch", test: (*rig[M]).checkPrefetch, serial: (*rig[M]).checkSerialPrefetch},
		{subject: "shutdown", test: (*rig[M]).checkShutdown},
	} {
		all = append(all, c, check[M]{subject: c.subject, batches: true, test: c.test})
	}
	return append(all, check[M]{subject: "poison", batches: true, test: (*rig[M]).checkPoison})
}

func (c check[M]) name() string {
	if c.batches {
		return "batches/" + c.subject
	}
	return "singles/" + c.subject
}

func (c check[M]) run(t testing.TB, config Config[M], newQueue func() Queue[M]) {
	queue := newQueue()
	if queue.Publish == nil || queue.Backlog == nil || queue.Consume == nil {
		t.Fatal("mqtest: a Queue needs Publish, Backlog and Consume")
	}
	if config.OneAtATime && queue.ConsumeBatch != nil {
		t.Fatalf("mqtest: an adapter that takes one message at a time has no batches; leave ConsumeBatch nil, or OneAtATime false")
	}
	if c.batches && queue.ConsumeBatch == nil {
		t.Skip("the adapter has no ConsumeBatch")
	}
	r := &rig[M]{TB: t, adapter: config, queue: queue, newQueue: newQueue, batches: c.batches}
	r.setDefaults()
	if config.OneAtATime && c.serial != nil {
		c.serial(r)
		return
	}
	c.test(r)
}
