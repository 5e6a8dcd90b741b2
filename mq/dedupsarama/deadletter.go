package dedupsarama

import (
	"context"
	"errors"
	"fmt"

	"github.com/IBM/sarama"

	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/internal/shutdown"
)

// DeadLetterTo returns a Config.DeadLetter that produces to a topic. The copy has the
// headers Dedup-Id, Dedup-Error and Dedup-Topic.
//
// It uses the connections of client, and none of its Producer settings: a letter counts as
// safe only once all replicas in sync have it, and the broker alone limits its size.
//
// Its key, value and own headers are always whole. A letter that is too large
// goes compressed. If the broker refuses that too, it gives up our headers.
func DeadLetterTo(client sarama.Client, topic string) func(context.Context, *sarama.ConsumerMessage, mq.Failure) error {
	return func(ctx context.Context, m *sarama.ConsumerMessage, failure mq.Failure) error {
		choices := headers.OfDeadLetter(m.Headers, m.Topic, failure)
		var err error
		for _, choice := range choices {
			for _, codec := range []sarama.CompressionCodec{sarama.CompressionNone, strongestCodec(client)} {
				err = produce(ctx, client, codec, letterOf(m, topic, choice))
				if errors.Is(err, sarama.ErrClosedClient) {
					return fmt.Errorf("%w: %w", mq.ErrDeadLetterClosed, err)
				}
				if !errors.Is(err, sarama.ErrMessageSizeTooLarge) {
					return err
				}
			}
		}
		return err
	}
}

func strongestCodec(client sarama.Client) sarama.CompressionCodec {
	if client.Config().Version.IsAtLeast(sarama.V2_1_0_0) {
		return sarama.CompressionZSTD
	}
	return sarama.CompressionGZIP
}

func letterOf(m *sarama.ConsumerMessage, topic string, headers []*sarama.RecordHeader) *sarama.ProducerMessage {
	letter := &sarama.ProducerMessage{Topic: topic, Value: sarama.ByteEncoder(m.Value)}
	if m.Key != nil { // or all letters without a key would go to one partition
		letter.Key = sarama.ByteEncoder(m.Key)
	}
	for _, h := range headers {
		letter.Headers = append(letter.Headers, *h)
	}
	return letter
}

// produce sends a letter through a producer of its own, which costs a few goroutines and no connection.
func produce(ctx context.Context, client sarama.Client, codec sarama.CompressionCodec, letter *sarama.ProducerMessage) error {
	config := sarama.NewConfig()
	config.Version = client.Config().Version
	config.Producer.Return.Successes = true
	config.Producer.RequiredAcks = sarama.WaitForAll // by default a letter is lost with its leader
	config.Producer.MaxMessageBytes = int(sarama.MaxRequestSize) - 1
	config.Producer.Compression = codec
	_, err := shutdown.Await(ctx, func(context.Context) (offset int64, err error) {
		producer, err := sarama.NewSyncProducerFromClient(reconfigured{client, config})
		if err != nil {
			return 0, err
		}
		defer producer.Close()
		_, offset, err = producer.SendMessage(letter)
		return offset, err
	})
	return err
}

// reconfigured is a client that shows a producer another configuration than the one with which it connects.
type reconfigured struct {
	sarama.Client
	config *sarama.Config
}

func (c reconfigured) Config() *sarama.Config { return c.config }
