package dedupsarama_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/integration/brokertest/kafkatest"
)

func TestATopicThatIsDeletedAndCreatedAgain(t *testing.T) {
	for name, awaitDeletion := range map[string]bool{"at once": false, "after a while": true} {
		t.Run(name, func(t *testing.T) {
			l, ids := newTopic(t, start(t), 1), brokertest.IDs(10)
			l.fromNewest()
			l.group.Sarama.Metadata.AllowAutoTopicCreation = false
			l.consume(nil)
			l.AwaitCommit(0, 0)
			l.Produce(0, ids[:3]...)
			l.AwaitCommit(0, 3)
			must(t, errOf(l.Admin.DeleteTopic(t.Context(), l.ID)))
			if awaitDeletion {
				l.AwaitLog("waiting for a Kafka topic")
			}
			l.Make(1)
			l.Produce(0, ids[3:]...)
			l.Ran.Await(t, ids...)
			l.AwaitCommit(0, 7)
		})
	}
}

func TestALateCommitStaysOffTheNewTopic(t *testing.T) {
	l, ids := newTopic(t, start(t), 1), brokertest.IDs(15)
	l.group.Sarama.Consumer.Offsets.AutoCommit.Interval = time.Hour // so the commit is that of the shutdown
	l.group.Sarama.Consumer.Retry.Backoff = time.Hour               // so no fetch follows one that found no topic
	l.Produce(0, ids[:5]...)
	stop := l.consume(nil)
	l.Ran.Await(t, ids[:5]...)
	l.Recreate()
	l.Produce(0, ids[5:]...)
	stop()
	l.AwaitLog("topic was deleted")
	l.consume(nil)
	l.Ran.Await(t, ids...)
}

func TestNothingIsCommittedWhileTheTopicsIDIsUnknown(t *testing.T) {
	b, cluster := startFake(t)
	l := newTopic(t, b, 1)
	l.group.Sarama.Consumer.Offsets.AutoCommit.Interval = time.Hour // so the commit is that of the shutdown
	l.Produce(0, "a")
	stop := l.consume(nil)
	l.Ran.Await(t, "a")
	var mended atomic.Bool
	cluster.ControlKey(int16(kmsg.Metadata), func(kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		if mended.Load() {
			return nil, nil, false
		}
		return nil, errStuck, true // which closes the connection
	})
	stop()
	mended.Store(true)
	l.AwaitLog("offsets were not committed")
	must(t, l.CommitIs(0, 0))
}

func TestAMissingTopicStopsNoOtherAndIsReadOnceItIsThere(t *testing.T) {
	l := newTopic(t, start(t), 1)
	later := &kafkatest.Topic{T: t, Broker: l.Broker, ID: l.ID + "_later"}
	l.group.Topics = append(l.group.Topics, later.ID)
	l.group.Sarama.Metadata.AllowAutoTopicCreation = false
	l.fromNewest()
	l.consume(nil)
	l.AwaitLog(later.ID)
	l.AwaitCommit(0, 0)
	later.Make(1)
	later.Produce(0, "first")
	l.Ran.Await(t, "first")
}
