package mq

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/pause"
	"github.com/dedup/dedup/mq/internal/report"
	"github.com/dedup/dedup/mq/internal/shutdown"
)

// A Consumer applies a handler to deliveries. It is safe for concurrent use.
type Consumer[M any] struct {
	deduper  Deduper
	batcher  BatchDeduper                     // nil if each message goes through Once
	handle   func(context.Context, []M) error // a handler of one message gets a batch of one
	config   Config[M]
	observer *report.Observer

	rollsBack    bool // the Deduper undoes work that fails
	resumable    bool // the handler may use dedup.Step
	takesBatches bool // the user's handler takes a slice

	// These are semaphores, each with room for Config.Concurrency.
	slots           chan struct{} // for tries
	deadLetterSlots chan struct{} // for calls of DeadLetter

	failedInARow atomic.Int64 // counts tries; see paceSplits
	leftBehind   atomic.Int64 // counts the handlers that hang beyond MaxRun

	// These tell a shutdown whether handlers make progress. They leave out retries in place, which could go on for ever.
	runsBegun, runsEnded atomic.Int64
}

var errIncomplete = fmt.Errorf("%w: a consumer needs a Guard or an inbox, and a handler", dedup.ErrInvalid)

// New returns a Consumer. handle must not acknowledge the message itself. Its
// context does not end at shutdown, but does when a Guard loses its lease.
//
// With a Guard, an error that is [dedup.Final] is logged, and the message is done. With an inbox
// it counts as [Permanent]. For a wrapper of either, see [Transactor].
func New[M any](deduper Deduper, handle func(context.Context, M) error, config Config[M]) (*Consumer[M], error) {
	settings, err := call.Apply(call.Settings{}, "a consumer", config.Options, call.Retention, call.Lease, call.MaxRun, call.Resumable)
	if err != nil {
		return nil, err
	}
	if deduper == nil || handle == nil {
		return nil, errIncomplete
	}
	if err := config.check(deduper); err != nil {
		return nil, err
	}
	config.MaxBatch = 1
	c := newConsumer(deduper, func(ctx context.Context, one []M) error { return handle(ctx, one[0]) }, config)
	c.resumable = settings.Resumable
	return c, nil
}

// NewBatch is [New] for a handler of up to Config.MaxBatch messages. It gets only those that are
// neither done nor running elsewhere, each id once, in the order of their arrival.
//
// If it fails, the batch is split until the failing message stands alone, and only that one uses up
// attempts. With a Guard the others' effects can repeat then, unless handle returns [Partial].
// [Permanent] and [dedup.Final] apply only to a message that Partial names, or that is alone.
//
// A Deduper that is no [BatchDeduper] gets batches of one, through its Once.
func NewBatch[M any](deduper Deduper, handle func(context.Context, []M) error, config Config[M]) (*Consumer[M], error) {
	_, err := call.Apply(call.Settings{}, "a consumer of batches", config.Options, call.Retention, call.Lease, call.MaxRun)
	if err != nil {
		return nil, err
	}
	if deduper == nil || handle == nil {
		return nil, errIncomplete
	}
	if err := config.check(deduper); err != nil {
		return nil, err
	}
	batcher := batcherOf(deduper)
	losesBatches := batcher == nil && config.MaxBatch != 1
	if losesBatches {
		config.MaxBatch = 1
	}
	// Steps are refused in any batch, also in one that goes through Once.
	c := newConsumer(deduper, func(ctx context.Context, batch []M) error { return handle(call.ForBatch(ctx), batch) }, config)
	c.batcher = batcher
	c.takesBatches = true
	if losesBatches {
		c.config.Logger.Warn("dedup: batches will have one message each, since the Deduper has no OnceBatch of its own; see mq.BatchDeduper")
	}
	return c, nil
}

func newConsumer[M any](deduper Deduper, handle func(context.Context, []M) error, config Config[M]) *Consumer[M] {
	config = config.withDefaults()
	return &Consumer[M]{
		deduper:         deduper,
		handle:          handle,
		config:          config,
		observer:        report.NewObserver(config.Name, config.Observer, deduper),
		rollsBack:       rollsBack(deduper),
		slots:           make(chan struct{}, config.Concurrency),
		deadLetterSlots: make(chan struct{}, config.Concurrency),
	}
}

// Config returns the configuration with its defaults filled in. MaxBatch is 1 if there are no larger batches.
func (c *Consumer[M]) Config() Config[M] { return c.config }

// Process handles one delivery, apart from all others. While the work runs elsewhere or the store is
// down, Process waits, since to return the message would use up its deliveries. So keep the broker
// from taking the message back meanwhile.
//
// Calls that overlap have no order. With Config.OrderBy, a message that fails is retried in place,
// so an adapter that makes one call at a time keeps the order.
//
// When ctx ends, Process stops waiting, but lets a running handler finish. A delivery
// that is the Last cannot be handed back, so for that one it goes on for up to 5 s more.
// After that, a call of Config.DeadLetter has 5 s, and is not repeated if it fails.
//
// Process has no error to return, so it also holds a message whose DeadLetter is closed until ctx ends.
func (c *Consumer[M]) Process(ctx context.Context, d Delivery[M]) Verdict {
	if d.Last {
		var cancel context.CancelFunc
		ctx, cancel = shutdown.Outlive(ctx, lastChance)
		defer cancel()
	}
	m := c.newMessage(d)
	m.ordered = c.config.OrderBy != nil
	alone := []*message[M]{m}
	c.identify(alone)
	if m.skipped {
		return Verdict{Action: Ack}
	}
	for ctx.Err() == nil {
		hasSlot := c.acquireSlot(ctx)
		if !hasSlot {
			break
		}
		c.try(ctx, alone)
		switch {
		case m.outcome.done:
			return Verdict{Action: Ack}
		case m.outcome.handBack:
			return Verdict{Action: Redeliver}
		case m.outcome.failure != nil:
			verdict, settled := c.afterFailure(ctx, m, ignoreFailure)
			if settled {
				return verdict
			}
		default:
			pause.Sleep(ctx, m.outcome.pause)
		}
	}
	if d.Last {
		return c.afterLastChance(ctx, m, ignoreFailure)
	}
	return Verdict{Action: Redeliver}
}

// acquireSlot waits until fewer than Config.Concurrency tries are under way. It reports false if ctx ends first.
func (c *Consumer[M]) acquireSlot(ctx context.Context) bool {
	select {
	case c.slots <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (c *Consumer[M]) releaseSlot() { <-c.slots }
