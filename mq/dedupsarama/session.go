package dedupsarama

import (
	"context"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/IBM/sarama"

	"github.com/dedup/dedup/internal/pause"
)

// A session is the [sarama.ConsumerGroupHandler] for one join. It commits the marks of its partitions.
// An eager rebalance ends it. A cooperative one only adds claims and takes claims away.
type session struct {
	*member
	topics  topics             // as they were before the join
	end     context.CancelFunc // has the member join again
	endedBy error              // set by Cleanup

	// firstPartitions is how many partitions each topic had when the group began on it. Setup sets it.
	firstPartitions map[string]int

	committing sync.WaitGroup
	outdated   atomic.Bool // a topic was deleted, so the marks may be those of another log
}

// Setup runs before any claim begins. If it fails, the member joins again.
func (s *session) Setup(joined sarama.ConsumerGroupSession) error {
	if err := s.commitStarts(joined); err != nil {
		return err
	}
	s.committing.Go(func() {
		for pause.Sleep(joined.Context(), s.group.Sarama.Consumer.Offsets.AutoCommit.Interval) {
			s.commit(joined)
		}
	})
	return nil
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
	c := newClaim(s.member, joined, source, s.metadataOf(source.Topic()))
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
