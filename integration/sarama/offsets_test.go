package dedupsarama_test

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/integration/brokertest/kafkatest"
)

const outsideTheLog = "commit is outside a Kafka log"

// fromNewest restores sarama's default.
func (l *topic) fromNewest() { l.group.Sarama.Consumer.Offsets.Initial = sarama.OffsetNewest }

func TestAGroupThatStartsAtTheEndSkipsNothingAfterThat(t *testing.T) {
	l := newTopic(t, start(t), 2)
	l.fromNewest()
	l.group.Sarama.Consumer.Offsets.AutoCommit.Enable = false
	l.group.Sarama.Consumer.Offsets.AutoCommit.Interval = time.Hour // so only the commit at the start can count
	l.Produce(0, "before the start")
	var tried atomic.Bool
	stop := l.consume(func(message) error {
		tried.Store(true)
		return errStuck
	})
	l.AwaitCommit(0, 1)
	l.Produce(0, "held")
	l.Await("a try", tried.Load)
	stop()

	l.Produce(1, "sent to an idle partition during the restart")
	stop = l.consume(l.refuse("before the start"))
	l.Ran.Await(t, "held", "sent to an idle partition during the restart")
	stop()
	must(t, l.CommitIs(0, 2))
}

func TestANewPartitionIsReadFromItsStart(t *testing.T) {
	l := newTopic(t, start(t), 1)
	l.fromNewest()
	l.group.Sarama.Consumer.Offsets.AutoCommit.Interval = 2 * time.Second // so the message is there before the consumer looks
	l.consume(nil)
	l.AwaitCommit(0, 0)
	must(t, errOf(l.Admin.CreatePartitions(t.Context(), 1, l.ID)))
	l.Client.PurgeTopicsFromClient(l.ID)
	l.Produce(1, "first")
	l.Ran.Await(t, "first")
}

func TestAPartitionThatWasAddedWhileNoConsumerRanIsReadFromItsStart(t *testing.T) {
	l := newTopic(t, start(t), 1)
	l.fromNewest()
	l.Produce(0, "before the start")
	stop := l.consume(l.refuse("before the start"))
	l.AwaitCommit(0, 1)
	l.Produce(0, "first")
	l.AwaitCommit(0, 2) // A message's commit must keep the metadata too.
	stop()
	must(t, errOf(l.Admin.CreatePartitions(t.Context(), 1, l.ID)))
	l.Client.PurgeTopicsFromClient(l.ID)
	l.Produce(1, "sent while no consumer ran")
	l.consume(nil)
	l.Ran.Await(t, "first", "sent while no consumer ran")
	if l.Logged.Count("OffsetNewest skips") != 1 || l.Logged.Count("partition=0 oldest=0 end=1") != 1 {
		t.Error("the log does not name partition 0, and only that")
	}

	// The metadata is part of the stored format.
	l.AwaitCommit(1, 1)
	commits, err := l.Admin.FetchOffsets(t.Context(), l.group.ID)
	must(t, err)
	for partition, commit := range commits[l.ID] {
		if commit.Metadata != "dedup-first-partitions=1" {
			t.Errorf("partition %d has the metadata %q", partition, commit.Metadata)
		}
	}
}

func TestAnIdleGroupThatComesFromPlainSaramaGetsItsCountOfPartitions(t *testing.T) {
	l := newTopic(t, start(t), 1)
	l.fromNewest()
	l.Produce(0, "done before")
	l.SetCommit(0, -1, 1)
	stop := l.consume(l.refuse("done before"))
	l.Await("the metadata", func() bool {
		commits, err := l.Admin.FetchOffsets(t.Context(), l.group.ID)
		return err == nil && commits[l.ID][0].Metadata == "dedup-first-partitions=1"
	})
	stop()
	must(t, l.CommitIs(0, 1))
}

// Whichever member gets the new partition, only the commit of another member's partition has the count.
func TestSeveralMembersReadAPartitionThatWasAddedWhileNoneRan(t *testing.T) {
	inEachProtocol(t, 1, func(l *topic, join func(func(message) error) func()) {
		l.fromNewest()
		stop := join(nil)
		l.AwaitCommit(0, 0)
		stop()
		must(l.T, errOf(l.Admin.CreatePartitions(l.Context(), 2, l.ID)))
		l.Client.PurgeTopicsFromClient(l.ID)
		l.Produce(1, "a")
		l.Produce(2, "b")
		for range 3 {
			join(nil)
		}
		l.Ran.Await(l.T, "a", "b")
	})
}

// Members that began at different times may have committed different counts.
func TestTheLowestCountOfPartitionsHolds(t *testing.T) {
	const added = 9
	l := newTopic(t, start(t), added+1)
	l.fromNewest()
	var commits kadm.Offsets
	commits.Add(kadm.Offset{Topic: l.ID, Partition: 0, LeaderEpoch: -1, Metadata: "dedup-first-partitions=1"})
	for partition := int32(1); partition < added; partition++ {
		commits.Add(kadm.Offset{Topic: l.ID, Partition: partition, LeaderEpoch: -1, Metadata: "dedup-first-partitions=10"})
	}
	must(t, l.Admin.CommitAllOffsets(t.Context(), l.group.ID, commits))
	l.Produce(added, "first")
	l.consume(nil)
	l.Ran.Await(t, "first")
}

func TestACommitBeyondTheEndOfTheLogGoesBack(t *testing.T) {
	for _, kept := range []int{0, 3} {
		t.Run(fmt.Sprint(kept, " messages"), func(t *testing.T) {
			l, ids := newTopic(t, start(t), 1), brokertest.IDs(15)
			l.fromNewest()
			l.Produce(0, ids[:kept]...)
			l.SetCommit(0, -1, 10)
			stop := l.consume(func(message) error { return errStuck })
			l.AwaitCommit(0, 0)
			l.AwaitLog(outsideTheLog)
			stop()
			l.Produce(0, ids[kept:]...)
			l.consume(nil)
			l.Ran.Await(t, ids...)
		})
	}
}

func TestACommitThatRetentionHasOvertakenSkipsNothingThatIsLeft(t *testing.T) {
	l, ids := newTopic(t, start(t), 1), brokertest.IDs(6)
	l.fromNewest()
	l.Produce(0, ids...)
	l.SetCommit(0, -1, 1)
	var before kadm.Offsets
	before.AddOffset(l.ID, 0, 3, -1)
	must(t, errOf(l.Admin.DeleteRecords(t.Context(), before)))
	l.consume(nil)
	l.Ran.Await(t, ids[3:]...)
	l.AwaitLog(outsideTheLog)
}

func TestNoResetLeavesTheCommitAlone(t *testing.T) {
	l := newTopic(t, start(t), 1)
	l.group.Sarama.Consumer.Group.ResetInvalidOffsets = false
	l.Produce(0, "a")
	l.SetCommit(0, -1, 10)
	stop := l.consume(l.refuse("a"))
	l.AwaitLog("outside the range")
	stop()
	must(t, l.CommitIs(0, 10))
}

// transact sends one message in a transaction.
func (l *topic) transact(body string, end kgo.TransactionEndTry) {
	producer, err := kgo.NewClient(kafkatest.Seeds(l.Addr), kgo.TransactionalID(l.ID), kgo.DefaultProduceTopic(l.ID))
	must(l, err)
	defer producer.Close()
	must(l, producer.BeginTransaction())
	must(l, producer.ProduceSync(l.Context(), kgo.StringRecord(body)).FirstErr())
	must(l, producer.EndTransaction(l.Context(), end))
}

func TestAnAbortedMessageDoesNotUseUpTheID(t *testing.T) {
	l := newTopic(t, start(t), 1)
	l.config.ID = func(message) string { return "same" }
	l.transact("aborted", kgo.TryAbort)
	l.transact("committed", kgo.TryCommit)
	l.consume(l.refuse("aborted"))
	l.Ran.Await(t, "committed")
}

// The package's comment states this limit.
func TestTheCommitPassesAMarkerOnlyWithTheNextMessage(t *testing.T) {
	l := newTopic(t, start(t), 1)
	l.transact("first", kgo.TryCommit)
	stop := l.consume(nil)
	l.Ran.Await(t, "first")
	stop()
	must(t, l.CommitIs(0, 1)) // of 2
	l.consume(nil)
	l.Produce(0, "next")
	l.AwaitCommit(0, 3)
}

func TestAMessageOverTheFetchLimitIsNotSkipped(t *testing.T) {
	b, cluster := startFake(t)
	l, large := newTopic(t, b, 1), strings.Repeat("x", 600)
	l.group.Sarama.Consumer.Fetch.Default, l.group.Sarama.Consumer.Fetch.Max = 40, 40
	l.Produce(0, large)
	l.Produce(0, "small")
	// kfake sends whole batches only. A broker may also cut one off at the limit.
	cluster.ControlKey(int16(kmsg.Fetch), func(request kmsg.Request) (kmsg.Response, error, bool) {
		cutOff := make([]byte, 40)
		cutOff[11], cutOff[16] = 200, 2 // the batch's length, and its format
		partition := kmsg.NewFetchResponseTopicPartition()
		partition.HighWatermark, partition.LastStableOffset, partition.RecordBatches = 2, 2, cutOff
		response := request.ResponseKind().(*kmsg.FetchResponse)
		response.Topics = []kmsg.FetchResponseTopic{{Topic: l.ID, Partitions: []kmsg.FetchResponseTopicPartition{partition}}}
		return response, nil, true
	})
	l.consume(nil)
	l.Ran.Await(t, large, "small")
}

// refuseCommits asks refuses about each commit of partition 0, which it counts from 1.
func (l *topic) refuseCommits(cluster *kfake.Cluster, refuses func(count int64) bool) {
	var commits atomic.Int64
	cluster.ControlKey(int16(kmsg.OffsetCommit), func(request kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		if !refuses(commits.Add(1)) {
			return nil, nil, false
		}
		response := request.ResponseKind().(*kmsg.OffsetCommitResponse)
		refused := []kmsg.OffsetCommitResponseTopicPartition{{ErrorCode: kerr.GroupAuthorizationFailed.Code}}
		response.Topics = []kmsg.OffsetCommitResponseTopic{{Topic: l.ID, Partitions: refused}}
		return response, nil, true
	})
}

// A message that ran without that commit, and failed, would be skipped after a restart or a rebalance.
func TestNoHandlerRunsBeforeItsPartitionsStartIsCommitted(t *testing.T) {
	for name, prepare := range map[string]func(*topic){
		"no commit":               (*topic).fromNewest,
		"a commit beyond the end": func(l *topic) { l.SetCommit(0, -1, 1000) },
	} {
		t.Run(name, func(t *testing.T) {
			b, cluster := startFake(t)
			l := newTopic(t, b, 1)
			prepare(l)
			var commits atomic.Int64
			var mended atomic.Bool
			l.refuseCommits(cluster, func(count int64) bool {
				commits.Store(count)
				return !mended.Load()
			})
			l.consume(func(m message) error {
				if !mended.Load() {
					t.Errorf("the handler got %q", m.Value)
				}
				return nil
			})
			l.Await("a commit", func() bool { return commits.Load() > 0 })
			l.Produce(0, "early")
			l.Await("more commits", func() bool { return commits.Load() > 5 })
			mended.Store(true)
			l.AwaitCommit(0, 1)
			l.Produce(0, "late")
			l.AwaitCommit(0, 2)
		})
	}
}

func TestAPartitionWhoseLogDidNotAnswerAtFirstStillGetsItsStartCommitted(t *testing.T) {
	const unanswered = "cannot compare the group's commit"
	b, cluster := startFake(t)
	l := newTopic(t, b, 1)
	l.fromNewest()
	cluster.ControlKey(int16(kmsg.ListOffsets), func(kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		if l.Logged.Count(unanswered) > 0 {
			return nil, nil, false
		}
		return nil, errStuck, true // which closes the connection
	})
	l.consume(nil)
	l.AwaitLog(unanswered)
	l.AwaitCommit(0, 0)
}

func TestARefusedCommitIsLoggedOnceAndSentAgain(t *testing.T) {
	b, cluster := startFake(t)
	l := newTopic(t, b, 1)
	l.Produce(0, "a")
	l.SetCommit(0, -1, 0)
	l.refuseCommits(cluster, func(count int64) bool { return count <= 3 })
	l.consume(nil)
	l.AwaitCommit(0, 1)
	if lines := l.Logged.Count(sarama.ErrGroupAuthorizationFailed.Error()); lines != 1 {
		t.Errorf("three refusals gave %d lines", lines)
	}
}

func TestItOutlastsAnOutageOfTheBroker(t *testing.T) {
	b, cluster := startFake(t)
	l := newTopic(t, b, 1)
	l.Produce(0, "before")
	l.consume(nil)
	l.AwaitCommit(0, 1)
	var mended atomic.Bool
	cluster.Control(func(kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		if mended.Load() {
			return nil, nil, false
		}
		return nil, errStuck, true // which closes the connection
	})
	l.AwaitLog("cannot join the Kafka group")
	mended.Store(true)
	l.Produce(0, "after")
	l.Ran.Await(t, "before", "after")
	l.AwaitCommit(0, 2)
}
