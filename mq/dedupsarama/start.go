package dedupsarama

import (
	"fmt"

	"github.com/IBM/sarama"
)

type topicPartition struct {
	name      string
	partition int32
}

// A commit is what the coordinator has for one partition. Its offset is negative if there is none.
type commit struct {
	offset   int64
	metadata string
}

// countFormat is the metadata of each commit under OffsetNewest: how many partitions the topic had when the group began on it.
// A partition that was added while no consumer ran has no commit, just like one of a new group, and only that count tells the two apart.
// It is part of the stored format.
const countFormat = "dedup-first-partitions=%d"

// commitStarts decides where each partition starts, and returns nil only once the coordinator has that as its commit.
// Without a commit, a group that starts at the end would skip all that comes before its next rebalance or restart.
func (s *session) commitStarts(joined sarama.ConsumerGroupSession) error {
	commits, err := s.fetchCommits()
	if err != nil {
		return fmt.Errorf("reading the group's commits: %w", err)
	}
	s.countFirstPartitions(commits)
	moved := s.markStarts(joined, commits)
	if len(moved) == 0 {
		return nil
	}
	s.commit(joined)

	// sarama's Commit has no result, so only reading the commits again tells whether it has worked.
	commits, err = s.fetchCommits()
	if err != nil {
		return fmt.Errorf("reading the group's commits: %w", err)
	}
	for at, start := range moved {
		if commits[at].offset != start {
			return fmt.Errorf("the offsets at which to start reading %q were not committed", at.name)
		}
	}
	return nil
}

// countFirstPartitions takes the lowest count that any member has seen. It must never rise,
// since the owner of an added partition may read it only after another member has committed.
func (s *session) countFirstPartitions(commits map[topicPartition]commit) {
	s.firstPartitions = map[string]int{}
	for name := range s.topics {
		s.firstPartitions[name] = s.originalPartitions(name)
	}
	for at, c := range commits {
		var count int
		_, err := fmt.Sscanf(c.metadata, countFormat, &count)
		if err == nil {
			s.firstPartitions[at.name] = min(s.firstPartitions[at.name], count)
		}
	}
}

// metadataOf returns what goes with each commit for a topic.
func (s *session) metadataOf(name string) string {
	if s.group.Sarama.Consumer.Offsets.Initial != sarama.OffsetNewest {
		return ""
	}
	return fmt.Sprintf(countFormat, s.firstPartitions[name])
}

// markStarts marks where this member's partitions start, and returns the starts that differ from the commits.
func (s *session) markStarts(joined sarama.ConsumerGroupSession, commits map[topicPartition]commit) map[topicPartition]int64 {
	moved := map[topicPartition]int64{}
	for name, partitions := range joined.Claims() {
		metadata := s.metadataOf(name)
		for _, partition := range partitions {
			at := topicPartition{name, partition}
			standing, isKnown := commits[at]
			if !isKnown {
				s.end() // The partition is newer than the session, and the next one gives it a start.
				continue
			}
			start, err := s.startOf(name, partition, standing.offset)
			if err != nil {
				// One partition that is offline must not stop the others. If it needs a start, its claim will end the session.
				s.warnings.log("dedup: cannot compare the group's commit with a Kafka log", "source", name, "partition", partition, "error", err)
				continue
			}
			if start != standing.offset {
				moved[at] = start
			}
			if start != standing.offset || metadata != "" && metadata != standing.metadata {
				// The first only moves a mark forward, and the second only back.
				joined.MarkOffset(name, partition, start, metadata)
				joined.ResetOffset(name, partition, start, metadata)
			}
		}
	}
	return moved
}

// fetchCommits returns the group's commits for all partitions of the session's topics, also those of other members.
func (s *session) fetchCommits() (map[topicPartition]commit, error) {
	all := map[string][]int32{}
	for name, t := range s.topics {
		for partition := range int32(t.partitions) {
			all[name] = append(all[name], partition)
		}
	}
	request := sarama.NewOffsetFetchRequest(s.client.Config().Version, s.group.ID, all)
	response, err := askCoordinator(s.member, (*sarama.Broker).FetchOffset, request)
	if err != nil {
		return nil, err
	}
	commits := map[topicPartition]commit{}
	for name, partitions := range all {
		for _, partition := range partitions {
			block := response.GetBlock(name, partition)
			if block == nil {
				return nil, sarama.ErrIncompleteResponse
			}
			if block.Err != sarama.ErrNoError {
				return nil, block.Err
			}
			commits[topicPartition{name, partition}] = commit{block.Offset, block.Metadata}
		}
	}
	return commits, nil
}

// startOf returns the offset from which to read a partition. By default sarama would skip to the end
// also where a partition is new, or retention has overtaken the commit, and lose all that the log has.
func (s *session) startOf(name string, partition int32, committed int64) (int64, error) {
	if s.client.PartitionNotReadable(name, partition) {
		return 0, sarama.ErrLeaderNotAvailable // GetOffset would take long to say so
	}
	oldest, err := s.client.GetOffset(name, partition, sarama.OffsetOldest)
	if err != nil {
		return 0, err
	}
	end, err := s.client.GetOffset(name, partition, sarama.OffsetNewest)
	if err != nil {
		return 0, err
	}
	wish := s.group.Sarama.Consumer
	switch {
	case committed < 0 && wish.Offsets.Initial == sarama.OffsetNewest && int(partition) < s.firstPartitions[name]:
		if end > oldest {
			s.warnings.log("dedup: a Kafka partition has no commit, so OffsetNewest skips the messages that it has",
				"source", name, "partition", partition, "oldest", oldest, "end", end)
		}
		return end, nil
	case committed < 0:
		return oldest, nil
	case (committed < oldest || committed > end) && wish.Group.ResetInvalidOffsets:
		s.warnings.log("dedup: the group's commit is outside a Kafka log, so that log is read from its oldest message",
			"source", name, "partition", partition, "commit", committed, "oldest", oldest, "end", end)
		return oldest, nil
	default:
		return committed, nil
	}
}
