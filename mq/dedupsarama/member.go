package dedupsarama

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/IBM/sarama"

	"github.com/dedup/dedup/internal/pause"
	"github.com/dedup/dedup/mq"
)

// A call of Consume has one member, which has a session each time it joins the group, which has a claim for
// each of its partitions. Read member.go, session.go, start.go and claim.go in that order.

const (
	// leaveTimeout is how long a shutdown waits for a silent broker. No context can end a request of sarama's.
	leaveTimeout = 30 * time.Second

	// Each join makes the whole group rebalance, so the pause doubles while sessions fail in close succession.
	firstJoinPause, maxJoinPause = 250 * time.Millisecond, 15 * time.Second
)

// A member is one consumer's part in the group.
type member struct {
	consumer *mq.Consumer[*sarama.ConsumerMessage]
	group    Group
	warnings *warnings
	running  context.Context // ends at shutdown
	fail     func(error)     // begins the shutdown

	// connect sets these.
	client      sarama.Client
	saramaGroup sarama.ConsumerGroup

	mu       sync.Mutex
	workers  sync.WaitGroup // none is added once stopping is set
	stopping bool
	original topics // those that were there at the start, and have not been replaced
}

// run returns after the shutdown. The member stays in the group until its handlers have finished, so that it can commit their work.
func (m *member) run() {
	inGroup, leave := context.WithCancel(context.WithoutCancel(m.running))
	left := make(chan struct{})
	go func() {
		defer close(left)
		m.stayInGroup(inGroup)
	}()
	<-m.running.Done()
	m.awaitWorkers()
	leave()
	select {
	case <-left:
	case <-time.After(leaveTimeout):
		m.warnings.log("dedup: Kafka has not answered at shutdown, so messages that were done may come again", "error", context.DeadlineExceeded)
	}
}

// startWorker does nothing once shutdown has come.
func (m *member) startWorker(work func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.stopping {
		m.workers.Go(work)
	}
}

func (m *member) awaitWorkers() {
	m.mu.Lock()
	m.stopping = true
	m.mu.Unlock()
	m.workers.Wait()
}

// stayInGroup has one session after another until shutdown. The last one ends with ctx.
func (m *member) stayInGroup(ctx context.Context) {
	if err := m.connect(); err != nil {
		if m.running.Err() == nil {
			m.fail(err)
		}
		return
	}
	var logging sync.WaitGroup
	logging.Go(m.logErrors)
	defer logging.Wait()
	defer m.disconnect()

	backoff := pause.Backoff{First: firstJoinPause, Limit: maxJoinPause}
	for m.running.Err() == nil {
		joined := time.Now()
		rebalancing, err := m.join(ctx)
		if err != nil && m.running.Err() == nil {
			m.warnings.log("dedup: cannot join the Kafka group, and will try again", "error", err)
		}
		if time.Since(joined) > maxJoinPause {
			backoff.Reset()
		}
		if !rebalancing {
			pause.Sleep(m.running, backoff.Next())
		}
	}
}

// connect fails if no broker answers.
func (m *member) connect() (err error) {
	config := m.group.clientConfig()
	m.client, err = sarama.NewClient(m.group.Brokers, config)
	if err != nil {
		return err
	}
	if !config.Metadata.Full { // NewClient has then asked no broker
		err = m.client.RefreshMetadata(m.group.Topics...)
	}
	if !errors.Is(err, sarama.ErrOutOfBrokers) {
		m.saramaGroup, err = sarama.NewConsumerGroupFromClient(m.group.ID, m.client)
	}
	if err != nil {
		_ = m.client.Close()
	}
	return err
}

func (m *member) disconnect() {
	err := errors.Join(m.saramaGroup.Close(), m.client.Close())
	if err != nil {
		m.warnings.log("dedup: the consumer has not left its Kafka group cleanly", "error", err)
	}
}

// join has one session, and reports whether a rebalance has ended it. The other members are then waiting for this one.
func (m *member) join(ctx context.Context) (rebalancing bool, err error) {
	// sarama refuses to join if one topic is missing, which must not stop the others.
	found, missing, err := m.describe(m.group.Sarama.Metadata.AllowAutoTopicCreation)
	for name, cause := range missing {
		m.warnings.log("dedup: waiting for a Kafka topic", "error", cause, "source", name)
	}
	if len(found) == 0 {
		return false, err
	}
	ctx, end := context.WithCancel(ctx)
	defer end()
	s := &session{member: m, topics: found, end: end}
	err = m.saramaGroup.Consume(ctx, slices.Sorted(maps.Keys(found)), s)
	return errors.Is(s.endedBy, sarama.ErrRebalanceInProgress), err
}

// logErrors returns when the group is closed.
func (m *member) logErrors() {
	const message = "dedup: a request to Kafka failed, such as a fetch or a commit"
	for err := range m.saramaGroup.Errors() {
		if ofPartition, ok := errors.AsType[*sarama.ConsumerError](err); ok {
			m.warnings.log(message, "error", ofPartition.Err, "source", ofPartition.Topic)
		} else {
			m.warnings.log(message, "error", err)
		}
	}
}
