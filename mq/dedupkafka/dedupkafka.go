// Package dedupkafka consumes Kafka as a member of a group, by the rules of package mq.
//
// A record's id is its header Dedup-Id, not its key, and its source is the topic. The
// records of a partition are handled in order, so one that waits or is retried holds
// up its own partition, and no other.
package dedupkafka

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/mq"
)

// Config configures [Consume].
type Config = mq.Config[*kgo.Record]

const requestTimeout = 30 * time.Second

// Consume runs handle once for each record. When ctx ends, it lets running handlers
// finish, commits, leaves the group and returns nil. It fails if no broker answers at
// the start, and outlasts later outages.
//
// It makes its own client from opts, which name the brokers and topics. The group is
// config.Name, and only committed records are read, unless opts say otherwise. Consume
// overrides how offsets are committed, the client's context, and the callbacks for
// revoked and lost partitions.
func Consume(ctx context.Context, deduper mq.Deduper, handle func(context.Context, *kgo.Record) error, config Config, opts ...kgo.Opt) error {
	consumer, err := mq.New(deduper, isolated(handle), config)
	if err != nil {
		return err
	}
	m := &member{consumer: consumer, log: consumer.Config().Logger, partitions: map[place]*partition{}}
	alive, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	client, err := kgo.NewClient(slices.Concat(
		// A resumed partition waits for the fetch that is under way.
		[]kgo.Opt{kgo.ConsumerGroup(config.Name), kgo.FetchMaxWait(500 * time.Millisecond), kgo.AutoCommitInterval(time.Second)},
		// An aborted record would use up the id of the one that was committed.
		[]kgo.Opt{kgo.FetchIsolationLevel(kgo.ReadCommitted())},
		opts,
		// The default commits what was polled, done or not.
		[]kgo.Opt{kgo.AutoCommitMarks(), kgo.BlockRebalanceOnPoll(), kgo.OnPartitionsRevoked(m.revoked), kgo.OnPartitionsLost(m.lost), kgo.WithContext(alive)},
	)...)
	if err != nil {
		return fmt.Errorf("%w: dedupkafka: %w", dedup.ErrInvalid, err)
	}
	defer client.CloseAllowingRebalance()
	topics, _ := client.OptValue(kgo.ConsumeTopics).([]string)
	if len(topics) == 0 {
		return fmt.Errorf("%w: dedupkafka: name the topics with kgo.ConsumeTopics", dedup.ErrInvalid)
	}
	if err := m.reach(ctx, client, topics); err != nil && ctx.Err() == nil {
		return fmt.Errorf("dedupkafka: %w", err)
	}

	for ctx.Err() == nil {
		m.dispatch(ctx, client, client.PollFetches(ctx))
		client.AllowRebalance()
	}
	m.workers.Wait()
	time.AfterFunc(requestTimeout, giveUp) // also on leaving the group
	m.commit(alive, client)
	return nil
}

// isolated gives each run of handle a copy of the record. To produce a record changes its
// topic and offset, which a retry, a dead letter and the commit all need.
func isolated(handle func(context.Context, *kgo.Record) error) func(context.Context, *kgo.Record) error {
	if handle == nil {
		return nil
	}
	return func(ctx context.Context, r *kgo.Record) error {
		own := *r
		own.Key, own.Value, own.Headers = slices.Clone(r.Key), slices.Clone(r.Value), slices.Clone(r.Headers)
		return handle(ctx, &own)
	}
}

// reach fails if no broker answers. It warns of missing topics, for which the client would wait in silence.
func (m *member) reach(ctx context.Context, client *kgo.Client, topics []string) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if err := client.Ping(ctx); err != nil || client.OptValue(kgo.ConsumeRegex) == true {
		return err
	}
	var request kmsg.MetadataRequest
	for _, topic := range topics {
		request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &topic})
	}
	response, err := request.RequestWith(ctx, client)
	if err != nil {
		return err
	}
	for _, topic := range response.Topics {
		if err := kerr.ErrorForCode(topic.ErrorCode); err != nil && topic.Topic != nil {
			m.log.WarnContext(ctx, "dedup: waiting for a Kafka topic", "source", *topic.Topic, "error", err)
		}
	}
	return nil
}

// idOf takes the last such header in any case, as Kafka's own lastHeader does.
func idOf(r *kgo.Record) string {
	for _, header := range slices.Backward(r.Headers) {
		if strings.EqualFold(header.Key, mq.IDHeader) {
			return string(header.Value)
		}
	}
	return ""
}

type topicIDKey struct{}

// ByPosition is a Config.ID for records without an id. It stops redeliveries, but not
// a record that was produced twice. The topic's id tells a recreated topic from the old
// one, so it needs Kafka 3.1 or later: without that id, it returns none.
func ByPosition(r *kgo.Record) string {
	if r.Context == nil {
		return ""
	}
	topicID, _ := r.Context.Value(topicIDKey{}).([16]byte)
	if topicID == [16]byte{} {
		return ""
	}
	return fmt.Sprintf("%x/%d/%d", topicID, r.Partition, r.Offset)
}

// DeadLetterTo returns a Config.DeadLetter that produces to a topic. The copy has the
// headers Dedup-Id, Dedup-Error and Dedup-Topic.
func DeadLetterTo(producer *kgo.Client, topic string) func(context.Context, *kgo.Record, mq.Failure) error {
	return func(ctx context.Context, r *kgo.Record, failure mq.Failure) error {
		added := []kgo.RecordHeader{
			{Key: mq.IDHeader, Value: []byte(failure.ID)},
			{Key: mq.ErrorHeader, Value: []byte(failure.Summary())},
			{Key: "Dedup-Topic", Value: []byte(r.Topic)},
		}
		kept := slices.DeleteFunc(slices.Clone(r.Headers), func(old kgo.RecordHeader) bool {
			return slices.ContainsFunc(added, func(h kgo.RecordHeader) bool { return strings.EqualFold(h.Key, old.Key) })
		})
		// Once a record is sent, ProduceSync would outwait ctx.
		produced := make(chan error, 1)
		producer.Produce(ctx, &kgo.Record{Topic: topic, Key: r.Key, Value: r.Value, Headers: append(kept, added...)}, func(_ *kgo.Record, err error) { produced <- err })
		select {
		case err := <-produced:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
