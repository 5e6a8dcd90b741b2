package dedupkafka

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/dedup/dedup/mq/internal/kafka"
)

// This file deals with a log that has become shorter than the group believes, by a restore or
// by an unclean leader election. The client then reads from an earlier offset, but ignores every
// mark below its highest. The old commit would stand, and a restart would skip the records below it.

// noEpoch tells the client not to check an offset against the leader's history. It also
// sorts below every epoch, so the client accepts any later mark.
const noEpoch = kafka.NoEpoch

// truncations finds the partitions of a poll whose log has gone back, and the offset at which
// each resumes. It needs m.mu.
func (m *member) truncations(fetches kgo.Fetches) map[topicPartition]int64 {
	resume := map[topicPartition]int64{}
	fetches.EachError(func(topic string, number int32, err error) {
		if loss, ok := errors.AsType[*kgo.ErrDataLoss](err); ok {
			resume[topicPartition{topic, number}] = loss.ResetTo
		}
	})
	var commits map[string]map[int32]kgo.EpochOffset
	fetches.EachPartition(func(fetched kgo.FetchTopicPartition) {
		if len(fetched.Records) == 0 {
			return
		}
		at := topicPartition{fetched.Topic, fetched.Partition}
		first := positionOf(fetched.Records[0])
		expected, ok := m.fetchedTo[at]
		if !ok {
			if commits == nil {
				commits = m.client.CommittedOffsets()
			}
			expected = commits[at.topic][at.number]
		}
		// The client reports no error when it gives up a commit that is out of range.
		if earlier, lost := resume[at]; lost {
			resume[at] = min(earlier, first.Offset)
		} else if first.Less(expected) {
			resume[at] = first.Offset
		}
	})
	return resume
}

// rewind makes both the next fetch and the next commit of a partition go back to offset.
// It needs m.mu, and that no rebalance can run.
func (m *member) rewind(ctx context.Context, at topicPartition, offset int64) {
	if p := m.partitions[at]; p != nil {
		// The backlog still runs, since this may be the last copy of its records. The commit
		// must not pass those of them that the log has kept.
		offset = min(offset, p.unfinished)
		p.unfinished = offset
		p.outdated = p.backlog.NextIndex()
	}
	m.log.WarnContext(ctx, "dedup: a Kafka log has gone back, and the group's commit follows it",
		"source", at.topic, "partition", at.number, "offset", offset)
	m.fetchedTo[at] = kgo.EpochOffset{Epoch: noEpoch, Offset: offset}
	m.client.SetOffsets(at.with(m.fetchedTo[at]))
}

// startOffsets runs when partitions are assigned. It lets the user adjust the group's commits,
// and checks those that are left.
func (m *member) startOffsets(
	ctx context.Context, offsets map[string]map[int32]kgo.Offset,
) (_ map[string]map[int32]kgo.Offset, err error) {
	m.mu.Lock() // the group may get here before kgo.NewClient has returned
	noCommit := m.client.OptValue(kgo.ConsumeStartOffset)
	m.mu.Unlock()

	commits := map[topicPartition]kgo.Offset{}
	for topic, numbers := range offsets {
		for number, offset := range numbers {
			if offset != noCommit {
				commits[topicPartition{topic, number}] = offset
			}
		}
	}
	if m.adjust != nil {
		offsets, err = m.adjust(ctx, offsets)
		if err != nil {
			return nil, err
		}
		// An offset that the user has changed is no longer the group's commit.
		maps.DeleteFunc(commits, func(at topicPartition, commit kgo.Offset) bool {
			return offsets[at.topic][at.number].WithEpoch(noEpoch) != commit.WithEpoch(noEpoch)
		})
	}
	for at, end := range m.list(ctx, logEnd, slices.Collect(maps.Keys(commits))...) {
		if offset, ok := offsets[at.topic][at.number]; ok {
			offsets[at.topic][at.number] = m.checkCommit(ctx, at, offset, end)
		}
	}
	return offsets, nil
}

// checkCommit looks for two kinds of commit beyond a log's end that member.truncations would never hear
// of, or too late. It returns the offset for the client to start from.
func (m *member) checkCommit(ctx context.Context, at topicPartition, offset kgo.Offset, end kgo.EpochOffset) kgo.Offset {
	commit := offset.EpochOffset()
	if commit.Offset <= end.Offset {
		return offset
	}
	m.log.WarnContext(ctx, "dedup: the group's commit is beyond the end of a Kafka log",
		"source", at.topic, "partition", at.number, "commit", commit.Offset, "end", end.Offset)
	if commit.Epoch != noEpoch && commit.Epoch < end.Epoch {
		return offset // A later leader will say where the lost records began.
	}
	if m.resetsToEnd(ctx, at, end.Offset) {
		// No record will come to correct the commit.
		m.client.SetOffsets(at.with(kgo.EpochOffset{Epoch: noEpoch, Offset: end.Offset}))
	}
	// With an epoch the client would resume at the end, past any new records. With none it follows ConsumeResetOffset.
	return offset.WithEpoch(noEpoch)
}

// resetsToEnd reports whether ConsumeResetOffset leads to the end of a partition's log. An offset
// hides its fields, so its kind shows only in which methods leave it unchanged.
func (m *member) resetsToEnd(ctx context.Context, at topicPartition, end int64) bool {
	reset, _ := m.client.OptValue(kgo.ConsumeResetOffset).(kgo.Offset)
	target := reset.EpochOffset().Offset
	from := logStart
	switch {
	case reset.AtStart() == reset.AtCommitted().AtStart(): // AtCommitted forbids a reset, as NoResetOffset does.
		return false
	case target >= 0 && reset == reset.AfterMilli(target): // It is a time.
		from = bound(target)
	case reset == reset.AtEnd().Relative(0), target >= end && reset == reset.Relative(0): // It is the end, or an offset past it.
		return true
	}
	first, ok := m.list(ctx, from, at)[at]
	return ok && (first.Offset == end || first.Offset < 0) // No record is that late if the answer is negative.
}

// A bound is one end of a log, or a time in it, as the timestamp of a ListOffsets request.
type bound int64

const (
	logEnd   bound = -1
	logStart bound = -2
)

// list asks for one bound of each partition's log. It leaves out those for which no answer comes.
func (m *member) list(ctx context.Context, which bound, partitions ...topicPartition) map[topicPartition]kgo.EpochOffset {
	if len(partitions) == 0 {
		return nil
	}
	asked := map[string][]kmsg.ListOffsetsRequestTopicPartition{}
	for _, at := range partitions {
		partition := kmsg.NewListOffsetsRequestTopicPartition()
		partition.Partition, partition.Timestamp = at.number, int64(which)
		asked[at.topic] = append(asked[at.topic], partition)
	}
	request := kmsg.NewPtrListOffsetsRequest()
	for topic, ofTopic := range asked {
		request.Topics = append(request.Topics, kmsg.ListOffsetsRequestTopic{Topic: topic, Partitions: ofTopic})
	}
	limited, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	found := map[topicPartition]kgo.EpochOffset{}
	for _, shard := range m.client.RequestSharded(limited, request) {
		if shard.Err != nil {
			if ctx.Err() == nil {
				m.log.WarnContext(ctx, "dedup: cannot compare the group's commits with Kafka's logs", "error", shard.Err)
			}
			continue
		}
		for _, topic := range shard.Resp.(*kmsg.ListOffsetsResponse).Topics {
			for _, partition := range topic.Partitions {
				if partition.ErrorCode == 0 {
					found[topicPartition{topic.Topic, partition.Partition}] = kgo.EpochOffset{Epoch: partition.LeaderEpoch, Offset: partition.Offset}
				}
			}
		}
	}
	return found
}
