package dedupsarama

import (
	"fmt"
	"slices"
	"strings"

	"github.com/IBM/sarama"

	"github.com/dedup/dedup/mq/internal/kafka"
)

var headers = kafka.Headers[*sarama.RecordHeader]{
	IsNamed: func(h *sarama.RecordHeader, name string) bool { return strings.EqualFold(string(h.Key), name) },
	Value:   func(h *sarama.RecordHeader) []byte { return h.Value },
	New: func(name string, value []byte) *sarama.RecordHeader {
		return &sarama.RecordHeader{Key: []byte(name), Value: value}
	},
}

// ByPositionAndContent is a Config.ID for messages without an id. It stops redeliveries, but not
// a message that was produced twice.
//
// A log that is truncated, restored or created again gives its offsets to new messages. Their timestamps,
// keys and values tell them from the old ones. sarama shows neither a topic's id nor a leader epoch,
// so these ids differ from those of package dedupkafka.
func ByPositionAndContent(m *sarama.ConsumerMessage) string {
	// This is part of the stored format.
	return fmt.Sprintf("%d/%d/%s", m.Partition, m.Offset, kafka.Digest(kafka.NoEpoch, m.Timestamp, m.Key, m.Value))
}

func copyOf(m *sarama.ConsumerMessage) *sarama.ConsumerMessage {
	own := *m
	own.Key = slices.Clone(m.Key)
	own.Value = slices.Clone(m.Value)
	own.Headers = slices.Clone(m.Headers)
	for i, h := range own.Headers {
		own.Headers[i] = new(*h)
	}
	return &own
}

// sizeOf estimates the memory that a message takes.
func sizeOf(m *sarama.ConsumerMessage) int {
	const overhead = 200 // so that empty messages fill a backlog too
	size := overhead + len(m.Key) + len(m.Value)
	for _, h := range m.Headers {
		size += len(h.Key) + len(h.Value)
	}
	return size
}
