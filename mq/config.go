package mq

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/dedup/dedup"
)

// Config configures a consumer of messages of type M. Only Name is required.
type Config[M any] struct {
	// Name says what the handler does, such as "billing". It is part of each key: all
	// processes of one consumer share it, and two consumers of the same messages must not.
	Name string

	// ID returns a message's id, in place of the one that its producer gave it. It must
	// be the same for all copies of a message, and differ between messages. It runs for
	// one message after another as they arrive, as do OrderBy and Skip, so keep them quick.
	ID func(M) string

	// DeadLetter sets aside a message that cannot be handled. It returns nil only once the message
	// is safe, and is called again until then. The context of a call ends after 30 s, or after 5 s
	// of a shutdown. An error that wraps [ErrDeadLetterClosed] stops the consumer.
	//
	// With no DeadLetter, such a message is logged, never acknowledged, and tried again for as long as
	// the consumer runs. Only a [Permanent] failure of a delivery that is the Last is left to the broker.
	DeadLetter func(ctx context.Context, message M, failure Failure) error

	// Concurrency limits the handlers that run at once, and until shutdown also the calls of DeadLetter. The default is 8.
	Concurrency int

	// MaxAttempts is how often a failing handler runs before its message becomes a dead letter. The default is 10.
	// A run in a batch that is then split does not count.
	MaxAttempts int

	// The pause after a failure doubles from Backoff to MaxBackoff, by default 200 ms and 30 s, less up to half as jitter.
	Backoff, MaxBackoff time.Duration

	// Options are for each call of a Guard: [dedup.Retention], [dedup.Lease], [dedup.MaxRun], and, but
	// for batches, [dedup.Resumable], with which the handler may use [dedup.Step]. An inbox takes none.
	Options []dedup.CallOption

	// Logger hears of failures, outages and dead letters. The default is [slog.Default].
	Logger *slog.Logger
	// Observer hears what comes of each try of a message, as a [dedup.OpMessage]. The default is the observers of the Guard.
	// An inbox has none, so set this for its metrics. A message that is given up has the outcome "refused", with the reason
	// "no-id", "invalid-id", "too-many-deliveries", "permanent", "max-attempts", or at shutdown "last-delivery".
	Observer dedup.Observer

	// MaxBatch limits the messages that a batch handler gets at once. The default is 500, and the
	// most [dedup.MaxBatch]. A batch never waits to fill. A handler of one message ignores this.
	MaxBatch int

	// Prefetch limits the messages that the consumer holds, whether they run or wait. The default is
	// Concurrency+1 full batches. For a handler of one message it is 16 times Concurrency with OrderBy,
	// and else twice, or 1 if Concurrency is 1. An adapter may have defaults of its own.
	Prefetch int

	// OrderBy makes messages with the same value run in the order in which this process has received
	// them, and others side by side. "" is a value. A message that fails is retried in place, and
	// holds up those that follow it until it is done, a dead letter, or left to the broker. Once those fill Prefetch, all wait.
	OrderBy func(M) string

	// Skip picks messages that are acknowledged with no id and no handler, such as tombstones.
	Skip func(M) bool
}

// check returns an error if no consumer can work with this configuration and this Deduper.
func (config Config[M]) check(deduper Deduper) error {
	var wrong string
	switch {
	case config.Name == "":
		wrong = "the consumer's Name is empty"
	case min(config.Concurrency, config.MaxAttempts, config.MaxBatch, config.Prefetch) < 0 || min(config.Backoff, config.MaxBackoff) < 0:
		wrong = "Concurrency, MaxAttempts, MaxBatch, Prefetch, Backoff and MaxBackoff must not be negative"
	case config.MaxBackoff > 0 && config.Backoff > config.MaxBackoff:
		wrong = "Backoff is over MaxBackoff"
	case config.MaxBatch > dedup.MaxBatch:
		wrong = fmt.Sprintf("MaxBatch is %d, and the limit is %d", config.MaxBatch, dedup.MaxBatch)
	}
	if wrong != "" {
		return fmt.Errorf("%w: %s", dedup.ErrInvalid, wrong)
	}
	if checker, ok := deduper.(Checker); ok {
		return checker.Check(config.Options...)
	}
	return nil
}

// withDefaults fills in what the user has left out.
func (config Config[M]) withDefaults() Config[M] {
	config.Concurrency = cmp.Or(config.Concurrency, 8)
	config.MaxAttempts = cmp.Or(config.MaxAttempts, 10)
	config.MaxBackoff = cmp.Or(config.MaxBackoff, max(30*time.Second, config.Backoff))
	config.Backoff = cmp.Or(config.Backoff, min(200*time.Millisecond, config.MaxBackoff))
	config.MaxBatch = cmp.Or(config.MaxBatch, 500)
	config.Prefetch = cmp.Or(config.Prefetch, config.defaultPrefetch())
	config.Logger = cmp.Or(config.Logger, slog.Default()).With("consumer", config.Name)
	config.Options = slices.Clone(config.Options)
	return config
}

// defaultPrefetch needs the defaults of Concurrency and MaxBatch to be filled in.
func (config Config[M]) defaultPrefetch() int {
	const most = 1<<16 - 1 // which is also RabbitMQ's limit
	handlers := min(config.Concurrency, most)
	var wanted int
	switch {
	case config.MaxBatch > 1:
		wanted = (handlers + 1) * config.MaxBatch
	case config.OrderBy != nil:
		wanted = 16 * handlers // some messages will be waiting behind others
	case handlers == 1:
		wanted = 1 // so a message that is retried in place is not overtaken
	default:
		wanted = 2 * handlers
	}
	return max(min(wanted, most), config.Concurrency)
}
