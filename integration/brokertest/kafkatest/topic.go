package kafkatest

import (
	"crypto/rand"
	"errors"
	"fmt"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
)

// A Topic is read by the consumer "c".
type Topic struct {
	*testing.T
	Broker
	ID      string // its name
	Deduper mq.Deduper
	Ran     brokertest.Tally
	Logged  brokertest.Transcript
}

// Await waits until something has happened.
func (l *Topic) Await(what string, happened func() bool) {
	l.Helper()
	testserver.Eventually(l, what, func() error {
		if !happened() {
			return errors.New("it has not happened")
		}
		return nil
	})
}

// AwaitLog waits until a phrase is logged.
func (l *Topic) AwaitLog(phrase string) {
	l.Helper()
	l.Await("a log of "+phrase, func() bool { return l.Logged.Count(phrase) > 0 })
}

// NewTopic makes a topic with a new name.
func NewTopic(t *testing.T, b Broker, partitions int32) *Topic {
	l := &Topic{T: t, Broker: b, ID: rand.Text(), Deduper: storetest.Open(t, "memory://")}
	l.Make(partitions)
	return l
}

// Make creates the topic, which must not exist.
func (l *Topic) Make(partitions int32) {
	testserver.Eventually(l, "the topic", func() error { return storetest.ErrOf(l.Admin.CreateTopic(l.Context(), partitions, -1, nil, l.ID)) })
	l.Client.PurgeTopicsFromClient(l.ID)
}

// Produce sends a record with no headers for each value.
func (l *Topic) Produce(partition int32, values ...string) {
	var records []*kgo.Record
	for _, value := range values {
		records = append(records, &kgo.Record{Topic: l.ID, Partition: partition, Value: []byte(value)})
	}
	storetest.Must(l, l.Client.ProduceSync(l.Context(), records...).FirstErr())
}

// SetCommit commits for the group, which must have no members.
func (l *Topic) SetCommit(partition, epoch int32, offset int64) {
	var offsets kadm.Offsets
	offsets.AddOffset(l.ID, partition, offset, epoch)
	storetest.Must(l, l.Admin.CommitAllOffsets(l.Context(), l.ID+"c", offsets))
}

// CommitIs returns an error if the commit is another.
func (l *Topic) CommitIs(partition int32, want int64) error {
	offsets, err := l.Admin.FetchOffsets(l.Context(), l.ID+"c")
	if got, ok := offsets.Lookup(l.ID, partition); err == nil && (!ok || got.At != want) {
		return fmt.Errorf("the commit is %d, want %d", got.At, want)
	}
	return err
}

// AwaitCommit waits until a partition has this commit.
func (l *Topic) AwaitCommit(partition int32, want int64) {
	l.Helper()
	testserver.Eventually(l, "the commit", func() error { return l.CommitIs(partition, want) })
}

// Recreate deletes the topic, and creates it again with one partition.
func (l *Topic) Recreate() {
	storetest.Must(l, storetest.ErrOf(l.Admin.DeleteTopic(l.Context(), l.ID)))
	l.Make(1)
}
