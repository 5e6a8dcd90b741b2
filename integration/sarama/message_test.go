package dedupsarama_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/integration/brokertest/kafkatest"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupkafka"
	"github.com/dedup/dedup/mq/dedupsarama"
)

func TestWhatDedupkafkaHasDoneIsDone(t *testing.T) {
	l := newTopic(t, start(t), 1)
	l.Publish(t, l.ID, "old")
	stop := brokertest.Background(t, func(ctx context.Context) error {
		handle := func(ctx context.Context, r *kgo.Record) error { return l.Ran.Add(ctx, string(r.Value)) }
		return dedupkafka.Consume(ctx, l.Deduper, handle, dedupkafka.Config{Name: "c"}, kafkatest.Seeds(l.Addr), kgo.ConsumeTopics(l.ID), kgo.ConsumerGroup(l.ID))
	})
	l.Ran.Await(t, "old")
	stop()
	l.Publish(t, l.ID, "new")
	l.config.ID = nil
	l.consume(l.refuse("old"))
	l.Ran.Await(t, "new")
}

// The id is part of the stored format. Never change it to make a test pass.
func TestIDsByPositionKeepTheirFormat(t *testing.T) {
	l := newTopic(t, start(t), 1)
	record := &kgo.Record{Topic: l.ID, Key: []byte("key"), Value: []byte("value"), Timestamp: time.UnixMilli(1700000000000)}
	must(t, l.Client.ProduceSync(t.Context(), record).FirstErr())
	l.consume(func(m message) error {
		// printf -- -1,1700000000000,3,keyvalue | sha256sum
		if got, want := dedupsarama.ByPositionAndContent(m), "0/0/f7524e15b5fed4694e45bb4431dc487e"; got != want {
			t.Errorf("ByPositionAndContent = %q, want %q", got, want)
		}
		return nil
	})
	l.Ran.Await(t, "value")
}

func TestARetryAndADeadLetterGetTheMessageAsItCame(t *testing.T) {
	l := newTopic(t, start(t), 1)
	l.Publish(t, l.ID, "only")
	var seen []string
	note := func(m message) { seen = append(seen, fmt.Sprintf("%d %s %s", m.Offset, m.Value, m.Headers[0].Value)) }
	l.config.MaxAttempts = 2
	l.config.DeadLetter = func(_ context.Context, m message, _ mq.Failure) error {
		note(m)
		m.Offset = 99 // which the commit must not follow
		return nil
	}
	stop := l.consume(func(m message) error {
		note(m)
		m.Offset, m.Value[0], m.Headers[0].Value = 7, 'x', nil
		return errStuck
	})
	l.AwaitCommit(0, 1)
	stop()
	if !slices.Equal(seen, slices.Repeat([]string{"0 only only"}, 3)) {
		t.Errorf("two runs and the dead letter saw %q", seen)
	}
}

func newClient(t *testing.T, b kafkatest.Broker, config *sarama.Config) sarama.Client {
	client, err := sarama.NewClient(strings.Split(b.Addr, ","), config)
	must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestWhateverTheBrokerTookBecomesADeadLetter(t *testing.T) {
	const brokerLimit, batchOverhead = 1_048_588, 100
	noise := make([]byte, brokerLimit)
	rand.Read(noise)
	b := start(t)
	config := sarama.NewConfig()
	config.Producer.MaxMessageBytes = 1000
	client := newClient(t, b, config)
	for name, test := range map[string]struct {
		value   []byte
		headers int
	}{
		"a tombstone":              {nil, 4},
		"over the client's limit":  {noise[:2000], 4},
		"at the broker's limit":    {noise[:brokerLimit-batchOverhead], 1},
		"small only if compressed": {make([]byte, 5<<20), 4},
	} {
		t.Run(name, func(t *testing.T) {
			dead := newTopic(t, b, 1)
			m := &sarama.ConsumerMessage{Topic: "orders", Value: test.value, Headers: []*sarama.RecordHeader{{Key: []byte("own"), Value: []byte("7")}}}
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			must(t, dedupsarama.DeadLetterTo(client, dead.ID)(ctx, m, mq.Failure{ID: "a", Err: mq.ErrNoID}))

			reader, err := kgo.NewClient(kafkatest.Seeds(b.Addr), kgo.ConsumeTopics(dead.ID))
			must(t, err)
			defer reader.Close()
			fetches := reader.PollFetches(ctx)
			must(t, fetches.Err())
			letter := fetches.Records()[0]
			isWhole := bytes.Equal(letter.Value, test.value) && (letter.Value == nil) == (test.value == nil) && letter.Key == nil
			if !isWhole || len(letter.Headers) != test.headers {
				t.Errorf("the letter has %d of %d bytes, and the headers %q", len(letter.Value), len(test.value), letter.Headers)
			}
		})
	}
	must(t, client.Close())
	if err := dedupsarama.DeadLetterTo(client, "dead")(t.Context(), &sarama.ConsumerMessage{}, mq.Failure{}); !errors.Is(err, mq.ErrDeadLetterClosed) {
		t.Errorf("a closed client gave %v", err)
	}
}

func TestADeadLetterWaitsForAllReplicasUntilItsContextEnds(t *testing.T) {
	b, cluster := startFake(t)
	dead := newTopic(t, b, 1)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	cluster.ControlKey(int16(kmsg.Produce), func(request kmsg.Request) (kmsg.Response, error, bool) {
		if acks := request.(*kmsg.ProduceRequest).Acks; acks != int16(sarama.WaitForAll) {
			t.Errorf("the letter asks for the acks %d", acks)
		}
		stop()
		return nil, nil, true // and the broker stays silent
	})
	config := sarama.NewConfig()
	config.Net.ReadTimeout = 2 * time.Second // which ends the request that is left behind
	err := dedupsarama.DeadLetterTo(newClient(t, b, config), dead.ID)(ctx, &sarama.ConsumerMessage{}, mq.Failure{Err: mq.ErrNoID})
	if !errors.Is(err, context.Canceled) {
		t.Errorf("the dead letter gave %v", err)
	}
}
