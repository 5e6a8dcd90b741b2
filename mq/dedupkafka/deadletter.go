package dedupkafka

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kversion"
	"github.com/twmb/franz-go/pkg/sasl"

	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/internal/shutdown"
)

// DeadLetterTo returns a Config.DeadLetter that produces to a topic. The copy has the
// headers Dedup-Id, Dedup-Error and Dedup-Topic.
//
// Its key, value and own headers are always whole. A letter that is too large for producer goes compressed
// through a client of its own, which connects as producer does. If the broker refuses that, it gives up our headers.
func DeadLetterTo(producer *kgo.Client, topic string) func(context.Context, *kgo.Record, mq.Failure) error {
	return func(ctx context.Context, r *kgo.Record, failure mq.Failure) error {
		var letters []kgo.Record
		for _, choice := range headers.OfDeadLetter(r.Headers, r.Topic, failure) {
			letters = append(letters, kgo.Record{Topic: topic, Key: r.Key, Value: r.Value, Headers: choice})
		}
		err := produce(ctx, producer, letters[0])
		if errors.Is(err, kerr.MessageTooLarge) {
			return produceLarge(ctx, producer, letters)
		}
		if errors.Is(err, kgo.ErrClientClosed) {
			return fmt.Errorf("%w: %w", mq.ErrDeadLetterClosed, err)
		}
		return err
	}
}

// produce uses ProduceSync, which does not linger for more records. Once the record is sent, ProduceSync ignores ctx.
func produce(ctx context.Context, producer *kgo.Client, letter kgo.Record) error {
	_, err := shutdown.Await(ctx, func(ctx context.Context) (*kgo.Record, error) {
		return producer.ProduceSync(ctx, &letter).First()
	})
	return err
}

// produceLarge sends the first of the letters that the broker takes.
func produceLarge(ctx context.Context, like *kgo.Client, letters []kgo.Record) error {
	producer, err := newLargeProducer(like)
	if err != nil {
		return fmt.Errorf("dedupkafka: making a client for a large dead letter: %w", err)
	}
	defer producer.Close()
	for _, letter := range letters {
		err = produce(ctx, producer, letter)
		if !errors.Is(err, kerr.MessageTooLarge) {
			break
		}
	}
	return err
}

// newLargeProducer returns a client that connects as like does, and leaves the limit on size to the broker. A client's
// limit cannot be changed, is by default under the broker's, and applies before compression, where the broker's applies after it.
func newLargeProducer(like *kgo.Client) (*kgo.Client, error) {
	const maxBytes = 1 << 30 // that the client allows
	seeds, _ := like.OptValue(kgo.SeedBrokers).([]string)
	dial, _ := like.OptValue(kgo.Dialer).(func(context.Context, string, string) (net.Conn, error)) // which does the TLS
	mechanisms, _ := like.OptValue(kgo.SASL).([]sasl.Mechanism)
	versions, _ := like.OptValue(kgo.MaxVersions).(*kversion.Versions)
	name, _ := like.OptValue(kgo.ClientID).(string)
	opts := []kgo.Opt{
		kgo.SeedBrokers(seeds...), kgo.Dialer(dial), kgo.SASL(mechanisms...), kgo.MaxVersions(versions), kgo.ClientID(name),
		kgo.ProducerBatchMaxBytes(maxBytes), kgo.BrokerMaxWriteBytes(maxBytes),
		kgo.ProducerBatchCompression(kgo.ZstdCompression(), kgo.GzipCompression()),
		kgo.DisableIdempotentWrite(), // which needs a permission that the user may lack
	}
	if like.OptValue(kgo.AllowAutoTopicCreation) == true {
		opts = append(opts, kgo.AllowAutoTopicCreation())
	}
	return kgo.NewClient(opts...)
}
