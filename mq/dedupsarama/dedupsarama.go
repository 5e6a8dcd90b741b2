// Package dedupsarama consumes Kafka through IBM/sarama as a member of a group, by the rules of package mq.
//
// A message's id is its header Dedup-Id, not its key, and its source is the topic. The keys are those of
// package dedupkafka, so a service can change its client, unless its ids are by position.
//
// The messages of a partition are handled in order, so one that waits or is retried holds up its own
// partition, and no other. Config.OrderBy loosens that to one order for each of its values within a partition.
//
// A partition is committed up to its first unfinished message, and handlers get no further ahead of that than
// Config.Prefetch messages, or about 4 MiB. Here Prefetch counts for each partition, and is 10,000 by default.
//
// sarama hides the markers that end transactions. So the lag of a partition whose producers use
// transactions does not reach zero: the commit passes a marker only with the next message.
package dedupsarama

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/IBM/sarama"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/internal/kafka"
	"github.com/dedup/dedup/mq/internal/shutdown"
)

// Config configures [Consume] and [ConsumeBatch].
type Config = mq.Config[*sarama.ConsumerMessage]

// A Group says what to consume. Brokers and Topics are required.
type Group struct {
	Brokers, Topics []string

	// ID names the consumer group. The default is Config.Name.
	ID string

	// Sarama is the client's configuration, which is copied. If it is nil, a new group starts
	// at the oldest message, and all else is as in [sarama.NewConfig].
	//
	// Whatever it says, only committed messages are read, none is skipped for its size, offsets are committed
	// every Consumer.Offsets.AutoCommit.Interval, errors go to Config.Logger, and ChannelBufferSize is 16.
	//
	// [sarama.OffsetNewest], which is sarama's default, skips the messages that a topic has when the group first
	// consumes it through this package, where there is no commit, and logs that. The commits' metadata
	// remembers which partitions those were, and one that is added later is read from its oldest message. So is one whose commit lies outside its log,
	// unless Consumer.Group.ResetInvalidOffsets is off.
	Sarama *sarama.Config
}

// Consume runs handle once for each message. When ctx ends, it lets running handlers finish,
// commits, leaves the group and returns nil. A rebalance waits for no handler: the next owner
// of a partition waits for the message that is running.
//
// It fails if no broker answers at the start. It outlasts later outages, a topic that is missing,
// or deleted and created again, and a log that becomes shorter than the group's commit.
//
// Two cases can still skip messages. sarama does not notice a truncated or restored log that has grown past
// its position again, so reset the group's offsets after a restore. And a commit lands on a new topic of the
// same name if it is under way while the topic is replaced, or if Kafka or Sarama.Version is below 2.8.
// Stop the consumers to rule that out.
func Consume(
	ctx context.Context, deduper mq.Deduper,
	handle func(context.Context, *sarama.ConsumerMessage) error, config Config, group Group,
) error {
	consumer, err := mq.New(deduper, kafka.Isolated(handle, copyOf), adapted(config))
	if err != nil {
		return err
	}
	return consume(ctx, consumer, group)
}

// ConsumeBatch is [Consume] for a handler of many messages, as [mq.NewBatch] describes. A batch's
// messages are of one partition. Without Config.OrderBy, a partition has one batch running at a time.
func ConsumeBatch(
	ctx context.Context, deduper mq.Deduper,
	handle func(context.Context, []*sarama.ConsumerMessage) error, config Config, group Group,
) error {
	consumer, err := mq.NewBatch(deduper, kafka.IsolatedBatch(handle, copyOf), adapted(config))
	if err != nil {
		return err
	}
	return consume(ctx, consumer, group)
}

func adapted(config Config) Config {
	config.Prefetch = cmp.Or(config.Prefetch, kafka.DefaultPrefetch)
	return config
}

func consume(ctx context.Context, consumer *mq.Consumer[*sarama.ConsumerMessage], group Group) error {
	group = group.withDefaults(consumer.Config().Name)
	if len(group.Brokers) == 0 || len(group.Topics) == 0 || slices.Contains(group.Topics, "") {
		return fmt.Errorf("%w: dedupsarama: the Group needs Brokers and Topics, and each topic a name", dedup.ErrInvalid)
	}
	if err := group.clientConfig().Validate(); err != nil {
		return fmt.Errorf("%w: dedupsarama: %w", dedup.ErrInvalid, err)
	}
	ctx, stopper := shutdown.WithStopper(ctx)
	defer stopper.Stop()
	m := &member{consumer: consumer, group: group, warnings: newWarnings(ctx, consumer.Config().Logger), running: ctx, fail: stopper.Fail}
	m.run()
	return stopper.Join("dedupsarama", nil)
}

func (g Group) withDefaults(name string) Group {
	g.Brokers, g.Topics = slices.Clone(g.Brokers), slices.Clone(g.Topics)
	g.ID = cmp.Or(g.ID, name)
	if g.Sarama == nil {
		g.Sarama = sarama.NewConfig()
		g.Sarama.Consumer.Offsets.Initial = sarama.OffsetOldest
	}
	g.Sarama = new(*g.Sarama)
	return g
}

// clientConfig returns the user's configuration, but for the settings that could lose a message or hide a fault.
func (g Group) clientConfig() *sarama.Config {
	config := *g.Sarama
	config.Consumer.IsolationLevel = sarama.ReadCommitted // an aborted message would use up the id of the one that was committed
	config.Consumer.Fetch.Max = 0                         // sarama skips a message that is over this limit
	config.Consumer.Return.Errors = true                  // they would go to sarama's logger, which is silent by default
	config.Consumer.Offsets.AutoCommit.Enable = false     // session.commit checks the topics first
	config.Consumer.Group.ResetInvalidOffsets = false     // session.startOf does that, and never by skipping to the end
	config.ChannelBufferSize = 16                         // a backlog is bounded by bytes, and this buffer is not
	return &config
}
