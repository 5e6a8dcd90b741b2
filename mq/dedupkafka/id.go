package dedupkafka

import (
	"context"
	"fmt"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup/mq/internal/kafka"
)

var headers = kafka.Headers[kgo.RecordHeader]{
	IsNamed: func(h kgo.RecordHeader, name string) bool { return strings.EqualFold(h.Key, name) },
	Value:   func(h kgo.RecordHeader) []byte { return h.Value },
	New:     func(name string, value []byte) kgo.RecordHeader { return kgo.RecordHeader{Key: name, Value: value} },
}

type topicIDKey struct{}

// noteTopicID puts the topic's id into each record's context, where [ByPositionAndContent] finds it.
func noteTopicID(records []*kgo.Record, id [16]byte) {
	shared := context.WithValue(context.Background(), topicIDKey{}, id)
	for _, r := range records {
		if r.Context == nil {
			r.Context = shared
		} else {
			r.Context = context.WithValue(r.Context, topicIDKey{}, id)
		}
	}
}

// ByPositionAndContent is a Config.ID for records without an id. It stops redeliveries, but not
// a record that was produced twice. The topic's id tells a recreated topic from the old
// one, so it needs Kafka 3.1 or later: without that id, it returns none.
//
// A log that is truncated or restored gives its offsets to new records. Their leader epochs,
// timestamps, keys and values tell them from the old ones.
func ByPositionAndContent(r *kgo.Record) string {
	if r.Context == nil {
		return ""
	}
	topicID, _ := r.Context.Value(topicIDKey{}).([16]byte)
	if topicID == [16]byte{} {
		return ""
	}
	// This is part of the stored format.
	return fmt.Sprintf("%x/%d/%d/%s", topicID, r.Partition, r.Offset, kafka.Digest(r.LeaderEpoch, r.Timestamp, r.Key, r.Value))
}
