package dedupkafka_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup/mq/dedupkafka"
)

// fetched returns a record as Consume gives it to Config.ID, and the id of its topic.
func fetched(t *testing.T) (record kgo.Record, topicID [16]byte) {
	b, cluster := startFake(t)
	l := newTopic(t, b, 1)
	must(t, l.Client.ProduceSync(t.Context(), &kgo.Record{Topic: l.ID, Key: []byte("key"), Value: []byte("value"), Timestamp: time.UnixMilli(1700000000000)}).FirstErr())
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	must(t, dedupkafka.Consume(ctx, l.Deduper, func(_ context.Context, r *kgo.Record) error {
		record = *r
		stop()
		return nil
	}, dedupkafka.Config{Name: "c", ID: dedupkafka.ByPositionAndContent}, l.options()...))
	return record, cluster.TopicInfo(l.ID).TopicID
}

// The ids are part of the stored format. Never change them to make a test pass.
func TestIDsByPositionKeepTheirFormat(t *testing.T) {
	r, topicID := fetched(t)
	position := fmt.Sprintf("%x/0/0", topicID)
	// printf 0,1700000000000,3,keyvalue | sha256sum
	if got, want := dedupkafka.ByPositionAndContent(&r), position+"/fb576516b2386a6768ea6c46efba31e8"; got != want {
		t.Errorf("ByPositionAndContent = %q, want %q", got, want)
	}
	if got := dedupkafka.ByPositionAndContent(&kgo.Record{}); got != "" {
		t.Errorf("with no topic id, ByPositionAndContent = %q", got)
	}
}

func TestByPositionAndContentTellsRecordsOfOneOffsetApart(t *testing.T) {
	old, _ := fetched(t)
	for name, change := range map[string]func(*kgo.Record){
		"epoch":     func(r *kgo.Record) { r.LeaderEpoch++ },
		"timestamp": func(r *kgo.Record) { r.Timestamp = r.Timestamp.Add(time.Millisecond) },
		"key":       func(r *kgo.Record) { r.Key = []byte("yek") },
		"value":     func(r *kgo.Record) { r.Value = []byte("other") },
		"boundary":  func(r *kgo.Record) { r.Key, r.Value = []byte("keyv"), []byte("alue") },
	} {
		other := old
		change(&other)
		if dedupkafka.ByPositionAndContent(&other) == dedupkafka.ByPositionAndContent(&old) {
			t.Errorf("a record with another %s has the same id", name)
		}
	}
}
