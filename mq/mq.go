// Package mq decides what to do with a delivered message, so that none is lost and
// duplicates do not take effect. Its subpackages connect it to NATS JetStream, RabbitMQ,
// Kafka and Redis Streams. For another broker, use [Consumer.Open], and prove the result with package mqtest.
//
// With a [dedup.Guard] the effect is at least once: it repeats if the process dies
// between the effect and its record, or the store fails to keep that. With an inbox,
// writes in the inbox's transaction happen exactly once, while the marks are kept.
package mq

import (
	"context"
	"log/slog"
	"time"

	"github.com/dedup/dedup"
)

// These headers carry a producer's id where the broker has no field for it, and why a message became a dead letter.
const (
	IDHeader    = "Dedup-Id"
	ErrorHeader = "Dedup-Error"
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

	// DeadLetter sets aside a message that cannot be handled. It returns nil only once
	// the message is safe, and is called again until then. If it is nil, such a message
	// is logged and never acknowledged, and tried again for as long as the consumer runs.
	// Only a [Permanent] failure of a delivery that is the Last is left to the broker.
	// The context of a call ends after 30 s, or after 5 s of a shutdown. An error that
	// wraps [ErrDeadLetterClosed] stops the consumer.
	DeadLetter func(ctx context.Context, message M, failure Failure) error

	// Concurrency limits the handlers that run at once, and until shutdown also the calls of DeadLetter. The default is 8.
	Concurrency int

	// MaxAttempts is how often a failing handler runs before its message becomes a dead letter. The default is 10.
	MaxAttempts int

	// The pause after a failure doubles from Backoff to MaxBackoff, by default 200 ms and 30 s, less up to half as jitter.
	Backoff, MaxBackoff time.Duration

	// Options are for each call of a Guard: [dedup.Retention], [dedup.Lease], [dedup.MaxRun], and, but
	// for batches, [dedup.Resumable], with which the handler may use [dedup.Step]. An inbox takes none.
	Options []dedup.CallOption

	// Logger hears of failures, outages and dead letters. The default is [slog.Default].
	Logger *slog.Logger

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

// A Delivery is a message that the broker holds for this process.
type Delivery[M any] struct {
	Message M
	Source  string // the stream, queue or topic; ids are compared within it
	ID      string // from the producer; Config.ID overrides it

	// Attempt is the broker's count of deliveries, from 1, where the broker is to
	// deliver a failed message again after a delay. With 0, it is retried in place.
	Attempt int
	// Last means that the broker will not deliver it again.
	Last bool

	// Count is the broker's count of deliveries, from 1, also where failures are retried in place.
	// With it, a [Stream] finds a message that kills its process. 0 means Attempt, or that there is no count.
	Count int
	// Limit is the most deliveries that the broker makes of it, or 0 if there is no such limit.
	Limit int
}

// A Verdict says what to tell the broker.
type Verdict struct {
	Action Action
	Delay  time.Duration // before a redelivery
}

// An Action is one way to settle a delivery.
type Action int

const (
	// Redeliver means that the message is still to be done. With an Attempt of 0, that happens only
	// at shutdown, or to a delivery with a Count of 1 whose handler hangs beyond [dedup.MaxRun].
	Redeliver Action = iota
	// Ack means that the work is done, now or before.
	Ack
	// DeadLettered means that Config.DeadLetter has the message, and the broker may let go of it.
	DeadLettered
)
