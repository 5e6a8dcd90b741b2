// Package dedupkafka consumes Kafka as a member of a group, by the rules of package mq.
//
// A record's id is its header Dedup-Id, not its key, and its source is the topic. The
// records of a partition are handled in order, so one that waits or is retried holds
// up its own partition, and no other. Config.OrderBy loosens that to one order for each of
// its values within a partition.
//
// A partition is committed up to its first unfinished record, and handlers get no further ahead of
// that than Config.Prefetch records. Here that counts for each partition, and is 10,000 by default.
package dedupkafka

import (
	"cmp"
	"context"
	"slices"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/internal/kafka"
	"github.com/dedup/dedup/mq/internal/shutdown"
)

// Config configures [Consume] and [ConsumeBatch].
type Config = mq.Config[*kgo.Record]

// Consume runs handle once for each record. When ctx ends, it lets running handlers
// finish, commits, leaves the group and returns nil. It fails if no broker answers at
// the start. It outlasts later outages, a topic that is deleted and created again, and
// a log that becomes shorter than the group's commit.
//
// Two cases can still skip records. A restored log may grow past the commit before a
// consumer sees it, so reset the group's offsets after a restore. And before Kafka 4.2, a
// commit lands on a new topic of the same name if it is under way while the topic is
// replaced, or if a broker still reports the old topic. Stop the consumers to rule that out.
//
// It makes its own client from opts, which name the brokers and topics. The group is
// config.Name, and only committed records are read, unless opts say otherwise. Consume
// overrides how offsets are committed, the client's context, and the callbacks for
// revoked and lost partitions. handle never gets a transaction's marker.
func Consume(
	ctx context.Context, deduper mq.Deduper,
	handle func(context.Context, *kgo.Record) error, config Config, opts ...kgo.Opt,
) error {
	consumer, err := mq.New(deduper, kafka.Isolated(handle, copyOf), adapted(config))
	if err != nil {
		return err
	}
	return consume(ctx, consumer, opts)
}

// ConsumeBatch is [Consume] for a handler of many records, as [mq.NewBatch] describes. A batch's
// records are of one partition. Without Config.OrderBy, a partition has one batch running at a time.
func ConsumeBatch(
	ctx context.Context, deduper mq.Deduper,
	handle func(context.Context, []*kgo.Record) error, config Config, opts ...kgo.Opt,
) error {
	consumer, err := mq.NewBatch(deduper, kafka.IsolatedBatch(handle, copyOf), adapted(config))
	if err != nil {
		return err
	}
	return consume(ctx, consumer, opts)
}

// adapted adds Kafka's own defaults and rules to the user's configuration.
func adapted(config Config) Config {
	config.Prefetch = cmp.Or(config.Prefetch, kafka.DefaultPrefetch)
	// A transaction's marker is nothing to handle, but the commit must pass it.
	skip := config.Skip
	config.Skip = func(r *kgo.Record) bool { return r.Attrs.IsControl() || skip != nil && skip(r) }
	return config
}

func consume(ctx context.Context, consumer *mq.Consumer[*kgo.Record], opts []kgo.Opt) error {
	ctx, stopper := shutdown.WithStopper(ctx)
	defer stopper.Stop()
	err := stayInGroup(ctx, consumer, stopper.Fail, opts)
	return stopper.Join("dedupkafka", err)
}

func copyOf(r *kgo.Record) *kgo.Record {
	own := *r
	own.Key = slices.Clone(r.Key)
	own.Value = slices.Clone(r.Value)
	own.Headers = slices.Clone(r.Headers)
	return &own
}
