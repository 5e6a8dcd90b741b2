package dedupkafka_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupkafka"
)

func TestWhateverTheBrokerTookBecomesADeadLetter(t *testing.T) {
	const brokerLimit, batchOverhead = 1_048_588, 100
	noise := make([]byte, brokerLimit)
	rand.Read(noise)
	b := start(t)
	producer, err := kgo.NewClient(seeds(b.Addr))
	must(t, err)
	defer producer.Close()
	for name, test := range map[string]struct {
		value   []byte
		headers int
	}{
		"over the client's limit":  {noise[:1_020_000], 4},
		"at the broker's limit":    {noise[:brokerLimit-batchOverhead], 1},
		"small only if compressed": {make([]byte, 5<<20), 4},
	} {
		t.Run(name, func(t *testing.T) {
			dead := newTopic(t, b, 1)
			record := &kgo.Record{Topic: "orders", Value: test.value, Headers: []kgo.RecordHeader{{Key: "own", Value: []byte("7")}}}
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			must(t, dedupkafka.DeadLetterTo(producer, dead.ID)(ctx, record, mq.Failure{ID: "a", Err: mq.ErrNoID}))

			reader, err := kgo.NewClient(seeds(b.Addr), kgo.ConsumeTopics(dead.ID))
			must(t, err)
			defer reader.Close()
			fetches := reader.PollFetches(ctx)
			must(t, fetches.Err())
			if letter := fetches.Records()[0]; !bytes.Equal(letter.Value, test.value) || len(letter.Headers) != test.headers {
				t.Errorf("the letter has %d of %d bytes, and the headers %q", len(letter.Value), len(test.value), letter.Headers)
			}
		})
	}
	producer.Close()
	if err := dedupkafka.DeadLetterTo(producer, "dead")(t.Context(), &kgo.Record{}, mq.Failure{}); !errors.Is(err, mq.ErrDeadLetterClosed) {
		t.Errorf("a closed producer gave %v", err)
	}
}

func TestARefusedAutomaticCommitIsLoggedOnce(t *testing.T) {
	b, cluster := startFake(t)
	l := newTopic(t, b, 1)
	var refusals atomic.Int64
	cluster.ControlKey(int16(kmsg.OffsetCommit), func(r kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		if refusals.Add(1) > 3 {
			return nil, nil, false
		}
		request := r.(*kmsg.OffsetCommitRequest)
		response := request.ResponseKind().(*kmsg.OffsetCommitResponse)
		for _, topic := range request.Topics {
			refused := []kmsg.OffsetCommitResponseTopicPartition{{ErrorCode: kerr.GroupAuthorizationFailed.Code}}
			response.Topics = append(response.Topics, kmsg.OffsetCommitResponseTopic{Topic: topic.Topic, TopicID: topic.TopicID, Partitions: refused})
		}
		return response, nil, true
	})
	l.Produce(0, "a")
	l.consume(nil)
	l.AwaitCommit(0, 1)
	if lines := l.Logged.Count("GROUP_AUTHORIZATION_FAILED"); lines != 1 {
		t.Errorf("three refusals gave %d lines", lines)
	}
}
