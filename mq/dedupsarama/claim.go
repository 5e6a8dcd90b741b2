package dedupsarama

import (
	"context"
	"sync"
	"time"

	"github.com/IBM/sarama"

	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/internal/kafka"
)

// A claim must go on reading while its handlers are slow, since only the end of its messages tells of a cooperative
// revocation. So its messages wait in a backlog, and the partition is paused while that is full.
//
// A pause has a price: once it is resumed, the partition waits for the fetch that is open for the idle ones,
// by default up to 500 ms. So if a full backlog shrinks to half within that time, the claim waits instead.
const (
	pauseAfter = 500 * time.Millisecond
	roomyBytes = kafka.FullBytes / 2
)

type delivery = mq.Delivery[*sarama.ConsumerMessage]

// A claim is one partition, for as long as this member has it. One goroutine reads it, and a worker feeds its stream.
type claim struct {
	member    *member
	joined    sarama.ConsumerGroupSession
	source    sarama.ConsumerGroupClaim
	metadata  string             // for each commit
	partition map[string][]int32 // as Pause takes it
	arrived   chan struct{}      // wakes the worker
	roomFreed chan struct{}      // wakes the reader

	mu       sync.Mutex
	backlog  kafka.Backlog[*sarama.ConsumerMessage, int64] // with each message's offset
	paused   bool
	released bool // the partition may have a later claim, whose marks and pauses are its own
}

func newClaim(m *member, joined sarama.ConsumerGroupSession, source sarama.ConsumerGroupClaim, metadata string) *claim {
	return &claim{
		member:    m,
		joined:    joined,
		source:    source,
		metadata:  metadata,
		partition: map[string][]int32{source.Topic(): {source.Partition()}},
		arrived:   make(chan struct{}, 1),
		roomFreed: make(chan struct{}, 1),
	}
}

// read returns when the partition is taken away, or the session ends.
func (c *claim) read() {
	sessionEnded := c.joined.Context().Done()
	for {
		select {
		case message, isOpen := <-c.source.Messages():
			if !isOpen {
				return
			}
			hasFilled := c.enqueue(message)
			if hasFilled {
				c.throttle()
			}
		case <-sessionEnded:
			return
		}
	}
}

// enqueue reports whether the backlog is full, and the partition not yet paused.
func (c *claim) enqueue(message *sarama.ConsumerMessage) (hasFilled bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.backlog.Add(
		delivery{Message: message, Source: c.source.Topic(), ID: headers.ID(message.Headers)},
		kafka.Entry[int64]{Position: message.Offset, Bytes: sizeOf(message)},
	)
	kafka.Wake(c.arrived)
	return c.backlog.Bytes() >= kafka.FullBytes && !c.paused
}

// throttle returns when the backlog has room again, or the partition is paused.
func (c *claim) throttle() {
	timeout := time.After(pauseAfter)
	for !c.isRoomy() {
		select {
		case <-c.roomFreed:
		case <-timeout:
			c.pauseUnlessRoomy()
			return
		}
	}
}

func (c *claim) isRoomy() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.backlog.Bytes() <= roomyBytes
}

func (c *claim) pauseUnlessRoomy() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.backlog.Bytes() > roomyBytes {
		c.paused = true
		c.member.saramaGroup.Pause(c.partition)
	}
}

// resume needs c.mu.
func (c *claim) resume() {
	if c.paused {
		c.paused = false
		c.member.saramaGroup.Resume(c.partition)
	}
}

// release ends the claim's say over its partition.
func (c *claim) release() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.released = true
	c.resume() // a pause would outlast the claim
}

// work feeds the backlog to a stream until ctx ends, and then waits for the running handlers.
func (c *claim) work(ctx context.Context) {
	stream := c.member.consumer.Open(ctx, mq.Broker[*sarama.ConsumerMessage]{Commit: c.mark, Fail: c.member.fail})
	defer stream.Close()
	kafka.Feed(ctx, stream, c.arrived, func(room int) ([]delivery, bool) {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.backlog.Take(room), true
	})
}

// mark lets the next commit pass a message.
func (c *claim) mark(last mq.Settlement[*sarama.ConsumerMessage]) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.released {
		return nil
	}
	finished := c.backlog.Pass(last.Index)
	offset := finished[len(finished)-1].Position
	c.joined.MarkOffset(c.source.Topic(), c.source.Partition(), offset+1, c.metadata)
	if c.backlog.Bytes() <= roomyBytes {
		kafka.Wake(c.roomFreed)
		c.resume()
	}
	return nil
}
