package dedupsarama

import (
	"fmt"

	"github.com/IBM/sarama"
)

type topicPartition struct {
	name      string
	partition int32
}

// commitStarts decides where each partition starts, and returns nil only once the coordinator has that as its commit.
// Without a commit, a group that starts at the end would skip all that comes before its next rebalance or restart.
func (s *session) commitStarts(joined sarama.ConsumerGroupSession) error {
	commits, err := s.fetchCommits(joined.Claims())
	if err != nil {
		return fmt.Errorf("reading the group's commits: %w", err)
	}
	moved := s.markStarts(joined, commits)
	if len(moved) == 0 {
		return nil
	}
	s.commit(joined)

	// sarama's Commit has no result, so only reading the commits again tells whether it has worked.
	commits, err = s.fetchCommits(joined.Claims())
	if err != nil {
		return fmt.Errorf("reading the group's commits: %w", err)
	}
	for at, start := range moved {
		if commits[at] != start {
			return fmt.Errorf("the offsets at which to start reading %q were not committed", at.name)
		}
	}
	return nil
}

// markStarts marks and returns the starts that differ from the commits.
func (s *session) markStarts(joined sarama.ConsumerGroupSession, commits map[topicPartition]int64) map[topicPartition]int64 {
	moved := map[topicPartition]int64{}
	for at, commit := range commits {
		start, err := s.startOf(at.name, at.partition, commit)
		if err != nil {
			// One partition that is offline must not stop the others. If it needs a start, its claim will end the session.
			s.warnings.log("dedup: cannot compare the group's commit with a Kafka log", "source", at.name, "partition", at.partition, "error", err)
		} else if start != commit {
			// The first only moves a mark forward, and the second only back.
			joined.MarkOffset(at.name, at.partition, start, "")
			joined.ResetOffset(at.name, at.partition, start, "")
			moved[at] = start
		}
	}
	return moved
}

// fetchCommits returns the group's offsets. They are negative where there is no commit.
func (s *session) fetchCommits(claims map[string][]int32) (map[topicPartition]int64, error) {
	if len(claims) == 0 {
		return nil, nil
	}
	request := sarama.NewOffsetFetchRequest(s.client.Config().Version, s.group.ID, claims)
	response, err := askCoordinator(s.member, (*sarama.Broker).FetchOffset, request)
	if err != nil {
		return nil, err
	}
	commits := map[topicPartition]int64{}
	for name, partitions := range claims {
		for _, partition := range partitions {
			block := response.GetBlock(name, partition)
			if block == nil {
				return nil, sarama.ErrIncompleteResponse
			}
			if block.Err != sarama.ErrNoError {
				return nil, block.Err
			}
			commits[topicPartition{name, partition}] = block.Offset
		}
	}
	return commits, nil
}

// startOf returns the offset from which to read a partition. By default sarama would skip to the end
// also where a partition is new, or retention has overtaken the commit, and lose all that the log has.
func (s *session) startOf(name string, partition int32, commit int64) (int64, error) {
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
	case commit < 0 && wish.Offsets.Initial == sarama.OffsetNewest && s.isOriginal(name, partition):
		if end > oldest {
			s.warnings.log("dedup: a Kafka partition has no commit, so OffsetNewest skips the messages that it has",
				"source", name, "partition", partition, "oldest", oldest, "end", end)
		}
		return end, nil
	case commit < 0:
		return oldest, nil
	case (commit < oldest || commit > end) && wish.Group.ResetInvalidOffsets:
		s.warnings.log("dedup: the group's commit is outside a Kafka log, so that log is read from its oldest message",
			"source", name, "partition", partition, "commit", commit, "oldest", oldest, "end", end)
		return oldest, nil
	default:
		return commit, nil
	}
}
