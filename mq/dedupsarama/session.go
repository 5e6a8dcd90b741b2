package dedupsarama

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/IBM/sarama"

	"github.com/dedup/dedup/internal/pause"
)

// A session is the [sarama.ConsumerGroupHandler] for one join. It decides where its partitions start, and commits them.
// An eager rebalance ends it. A cooperative one only adds claims and takes claims away.
type session struct {
	*member
	topics  topics             // as they were before the join
	end     context.CancelFunc // has the member join again
	endedBy error              // set by Cleanup

	committing sync.WaitGroup
	outdated   atomic.Bool // a topic was deleted, so the marks may be those of another log
}

// Setup marks where each partition starts, and commits that before any handler runs. Without a commit,
// a group that starts at the end would skip all that comes before its next rebalance or restart.
func (s *session) Setup(joined sarama.ConsumerGroupSession) error {
	commits, err := s.fetchCommits(joined.Claims())
	if err != nil {
		return fmt.Errorf("reading the group's commits: %w", err)
	}
	for name, ofTopic := range commits {
		for partition, commit := range ofTopic {
			start, err := s.startOf(name, partition, commit)
			if err != nil {
				// One partition that is offline must not stop the others. If it needs a start, its claim will end the session.
				s.warnings.log("dedup: cannot compare the group's commit with a Kafka log", "source", name, "partition", partition, "error", err)
			} else if start != commit {
				// The first only moves a mark forward, and the second only back.
				joined.MarkOffset(name, partition, start, "")
				joined.ResetOffset(name, partition, start, "")
			}
		}
	}
	s.commit(joined)
	s.committing.Go(func() {
		for pause.Sleep(joined.Context(), s.group.Sarama.Consumer.Offsets.AutoCommit.Interval) {
			s.commit(joined)
		}
	})
	return nil
}

// fetchCommits returns the offsets by topic and partition. They are negative where there is no commit.
func (s *session) fetchCommits(claims map[string][]int32) (map[string]map[int32]int64, error) {
	if len(claims) == 0 {
		return nil, nil
	}
	request := sarama.NewOffsetFetchRequest(s.client.Config().Version, s.group.ID, claims)
	response, err := askCoordinator(s.member, (*sarama.Broker).FetchOffset, request)
	if err != nil {
		return nil, err
	}
	commits := map[string]map[int32]int64{}
	for name, partitions := range claims {
		commits[name] = map[int32]int64{}
		for _, partition := range partitions {
			block := response.GetBlock(name, partition)
			if block == nil {
				return nil, sarama.ErrIncompleteResponse
			}
			if block.Err != sarama.ErrNoError {
				return nil, block.Err
			}
			commits[name][partition] = block.Offset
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

// commit sends the marks, unless they may land on the successor of a deleted topic. It ends the session if the
// topics have changed in any way. A commit that fails comes to logErrors, and its marks go out with the next.
func (s *session) commit(joined sarama.ConsumerGroupSession) {
	current, _, err := s.describe(false)
	if err != nil {
		s.warnings.log("dedup: offsets were not committed, since the topics' ids could not be checked", "error", err)
		return
	}
	for name, earlier := range s.topics {
		if !current.has(name, earlier) {
			s.warnings.log("dedup: a Kafka topic was deleted, so the consumer joins its group again", "source", name)
			s.outdated.Store(true)
		}
	}
	if !s.outdated.Load() {
		joined.Commit()
	}
	if !maps.Equal(current, s.topics) {
		s.end()
	}
}

// Cleanup runs when all claims have ended.
func (s *session) Cleanup(joined sarama.ConsumerGroupSession) error {
	s.endedBy = context.Cause(joined.Context())
	s.committing.Wait()
	s.commit(joined)
	return nil
}

// ConsumeClaim returns as soon as the partition is taken away, since the whole group waits for that. The next
// owner starts at or before a running handler's message, and waits there while its key is in flight, so the order holds.
func (s *session) ConsumeClaim(joined sarama.ConsumerGroupSession, source sarama.ConsumerGroupClaim) error {
	if source.InitialOffset() < 0 {
		return nil // Setup has not seen this partition. To return ends the session, and the next Setup gives it a start.
	}
	c := newClaim(s.member, joined, source)
	ctx, stop := context.WithCancel(s.running)
	s.startWorker(func() { c.work(ctx) })
	c.read()
	stop()
	c.release()
	if joined.Context().Err() == nil {
		s.commit(joined) // A cooperative rebalance has no Cleanup, and forgets the partition's mark after this.
	}
	return nil
}
