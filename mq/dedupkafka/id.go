package dedupkafka

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup/mq"
)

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
	// This is part of the stored format. Headers are left out, since a client's hooks may change them.
	hash := sha256.New()
	_, _ = fmt.Fprintf(hash, "%d,%d,%d,", r.LeaderEpoch, r.Timestamp.UnixMilli(), len(r.Key))
	hash.Write(r.Key)
	hash.Write(r.Value)
	return fmt.Sprintf("%x/%d/%d/%x", topicID, r.Partition, r.Offset, hash.Sum(nil)[:16])
}
