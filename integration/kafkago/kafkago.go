// Package kafkago is an adapter for segmentio/kafka-go, to be copied into your program. It is this one file.
// A message's id is its header Dedup-Id, and it has the same key as under dedupkafka.
//
// It does without kafka.Reader. Its ReadMessage commits before the handler has run, and it gives out
// the records of aborted transactions, and their markers, even with ReadCommitted.
//
// A rebalance waits for the running handlers, so keep them shorter than the group's SessionTimeout and RebalanceTimeout.
// A commit does not pass a transaction's marker at the end of a partition, so the lag may not reach zero.
package kafkago

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/fetch"

	"github.com/dedup/dedup/mq"
)

// Consume feeds a consumer as a member of a group, until ctx ends. It logs Kafka's errors, and tries again.
// Config.Prefetch counts for each partition. Set it to some thousands, since a message keeps its place until it is committed.
func Consume(ctx context.Context, consumer *mq.Consumer[kafka.Message], config kafka.ConsumerGroupConfig) error {
	config.WatchPartitionChanges = true // Otherwise a new partition or topic goes unread until the next rebalance.
	group, err := kafka.NewConsumerGroup(config)
	if err != nil {
		return err
	}
	defer group.Close()
	dialer := cmp.Or(config.Dialer, kafka.DefaultDialer)
	transport := &kafka.Transport{Dial: dialer.DialFunc, ClientID: dialer.ClientID, TLS: dialer.TLS, SASL: dialer.SASLMechanism, MetadataTopics: config.Topics}
	defer transport.CloseIdleConnections()
	running, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	m := &member{consumer, &kafka.Client{Addr: kafka.TCP(config.Brokers...), Transport: transport}, fail}

	pace := time.Tick(time.Second) // While a topic is missing, each generation ends as soon as it begins.
	for running.Err() == nil {
		generation, err := group.Next(running)
		if err == nil {
			m.serve(running, generation)
		} else if running.Err() == nil {
			consumer.Config().Logger.WarnContext(ctx, "dedup: cannot join the group yet", "error", err)
		}
		select {
		case <-pace:
		case <-running.Done():
		}
	}
	if cause := context.Cause(running); !errors.Is(cause, context.Cause(ctx)) {
		return cause
	}
	return nil
}

type member struct {
	consumer *mq.Consumer[kafka.Message]
	client   *kafka.Client
	fail     func(error)
}

// serve reads a generation's partitions until it or ctx ends, and returns when their last commits are made.
func (m *member) serve(ctx context.Context, generation *kafka.Generation) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	served := make(chan struct{})
	defer close(served)
	// The member joins again as soon as this function returns. So it waits for the commits, and at shutdown for group.Close.
	generation.Start(func(assigned context.Context) {
		<-assigned.Done()
		stop()
		<-served
	})
	var partitions sync.WaitGroup
	for topic, assignments := range generation.Assignments {
		for _, assignment := range assignments {
			p := &partition{m, generation, topic, assignment.ID, assignment.Offset}
			partitions.Go(func() { p.consume(ctx) })
		}
	}
	<-ctx.Done()
	partitions.Wait()
}

type partition struct {
	*member
	generation *kafka.Generation
	topic      string
	id         int
	next       int64 // the offset to fetch, or kafka.FirstOffset or kafka.LastOffset
}

func (p *partition) consume(ctx context.Context) {
	stream := p.consumer.Open(ctx, mq.Broker[kafka.Message]{
		Commit: func(last mq.Settlement[kafka.Message]) error { return p.commit(last.Message.Offset + 1) },
		Fail:   p.fail,
	})
	defer stream.Close()
	var fetched []mq.Delivery[kafka.Message]
	for room := stream.Room(); room > 0; room = stream.Room() {
		var err error
		if len(fetched) == 0 {
			fetched, err = p.fetch(ctx)
		}
		if err != nil && ctx.Err() == nil {
			p.consumer.Config().Logger.WarnContext(ctx, "dedup: a fetch failed", "topic", p.topic, "partition", p.id, "error", err)
			time.Sleep(time.Second)
		}
		count := min(room, len(fetched))
		stream.Add(fetched[:count]...)
		fetched = fetched[count:]
	}
}

func (p *partition) commit(next int64) error {
	return p.generation.CommitOffsets(map[string]map[int]int64{p.topic: {p.id: next}})
}

// findStart looks up the first or last offset, and commits it. Otherwise a group that starts at
// the end would start at a later end after a crash, and skip the messages in between.
func (p *partition) findStart(ctx context.Context) error {
	listed, err := p.client.ListOffsets(ctx, &kafka.ListOffsetsRequest{
		Topics: map[string][]kafka.OffsetRequest{p.topic: {{Partition: p.id, Timestamp: p.next}}}, IsolationLevel: kafka.ReadCommitted,
	})
	if err != nil {
		return err
	}
	found := listed.Topics[p.topic][0]
	if found.Error != nil {
		return found.Error
	}
	start := max(found.FirstOffset, found.LastOffset) // The one that was not asked for is -1.
	if err := p.commit(start); err != nil {
		return err
	}
	p.next = start
	return nil
}

// fetch returns the next committed records. Only the protocol's own reply names the aborted transactions.
func (p *partition) fetch(ctx context.Context) ([]mq.Delivery[kafka.Message], error) {
	const maxBytes, maxWaitMillis, none = 1 << 20, 1000, -1
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	if p.next < 0 {
		return nil, p.findStart(ctx)
	}
	reply, err := p.client.Transport.RoundTrip(ctx, p.client.Addr, &fetch.Request{
		ReplicaID: none, SessionEpoch: none, IsolationLevel: int8(kafka.ReadCommitted), MinBytes: 1, MaxBytes: maxBytes, MaxWaitTime: maxWaitMillis,
		Topics: []fetch.RequestTopic{{Topic: p.topic, Partitions: []fetch.RequestPartition{
			{Partition: int32(p.id), FetchOffset: p.next, PartitionMaxBytes: maxBytes, CurrentLeaderEpoch: none, LogStartOffset: none},
		}}},
	})
	if err != nil {
		return nil, err
	}
	topics := reply.(*fetch.Response).Topics
	if len(topics) == 0 || len(topics[0].Partitions) == 0 {
		return nil, protocol.ErrNoPartition
	}
	part := topics[0].Partitions[0]
	if kafka.Error(part.ErrorCode) == kafka.OffsetOutOfRange {
		p.next = kafka.FirstOffset // The end would skip messages. Those that come again are duplicates, within the retention.
	}
	if part.ErrorCode != 0 {
		return nil, kafka.Error(part.ErrorCode)
	}
	return p.unpack(part)
}

// unpack returns a reply's committed records from p.next on, and moves p.next beyond the reply.
func (p *partition) unpack(part fetch.ResponsePartition) (deliveries []mq.Delivery[kafka.Message], _ error) {
	batches, hasAny := part.RecordSet.Records.(*protocol.RecordStream)
	if !hasAny {
		return nil, nil
	}
	next := p.next + 1 // The first batch spans p.next, even if compaction has left no record there.
	aborted := part.AbortedTransactions
	for _, batch := range batches.Records {
		isHidden := false
		switch batch := batch.(type) {
		case *protocol.RecordBatch:
			isHidden = batch.Attributes.Transactional() && slices.ContainsFunc(aborted, isBegun(batch.ProducerID, batch.BaseOffset))
		case *protocol.ControlBatch: // the marker that ends a transaction
			isHidden = true
			aborted = slices.DeleteFunc(aborted, isBegun(batch.ProducerID, batch.BaseOffset))
		}
		for {
			message, err := p.read(batch)
			if errors.Is(err, io.EOF) {
				break
			}
			if err != nil {
				return nil, err
			}
			next = max(next, message.Offset+1)
			if !isHidden && message.Offset >= p.next {
				deliveries = append(deliveries, mq.Delivery[kafka.Message]{Message: message, Source: p.topic, ID: idOf(message)})
			}
		}
	}
	p.next = next
	return deliveries, nil
}

// isBegun picks the transactions that a producer has begun by an offset.
func isBegun(producer, offset int64) func(fetch.ResponseTransaction) bool {
	return func(t fetch.ResponseTransaction) bool { return t.ProducerID == producer && t.FirstOffset <= offset }
}

func (p *partition) read(batch protocol.RecordReader) (kafka.Message, error) {
	r, err := batch.ReadRecord()
	if err != nil {
		return kafka.Message{}, err
	}
	key, keyErr := protocol.ReadAll(r.Key)
	value, valueErr := protocol.ReadAll(r.Value)
	message := kafka.Message{Topic: p.topic, Partition: p.id, Offset: r.Offset, Time: r.Time, Key: key, Value: value, Headers: r.Headers}
	return message, cmp.Or(keyErr, valueErr)
}

// idOf takes the last such header in any case, as dedupkafka does.
func idOf(message kafka.Message) string {
	for _, header := range slices.Backward(message.Headers) {
		if strings.EqualFold(header.Key, mq.IDHeader) {
			return string(header.Value)
		}
	}
	return ""
}

// DeadLetterTo returns a Config.DeadLetter. The writer needs a Topic, and RequireAll: by default it waits for no answer.
// Its BatchBytes must hold the largest message, and its BatchTimeout delays each letter.
func DeadLetterTo(writer *kafka.Writer) func(context.Context, kafka.Message, mq.Failure) error {
	return func(ctx context.Context, message kafka.Message, failure mq.Failure) error {
		if writer.Async || writer.RequiredAcks != kafka.RequireAll {
			return fmt.Errorf("%w: its writer could lose a message; it needs RequireAll, and not Async", mq.ErrDeadLetterClosed)
		}
		ours := []kafka.Header{
			{Key: mq.IDHeader, Value: []byte(failure.ID)},
			{Key: mq.ErrorHeader, Value: []byte(failure.Summary())},
			{Key: "Dedup-Topic", Value: []byte(message.Topic)},
		}
		theirs := slices.DeleteFunc(slices.Clone(message.Headers), func(header kafka.Header) bool {
			return slices.ContainsFunc(ours, func(our kafka.Header) bool { return strings.EqualFold(header.Key, our.Key) })
		})
		return writer.WriteMessages(ctx, kafka.Message{Key: message.Key, Value: message.Value, Headers: append(theirs, ours...)})
	}
}
