package mq

import (
	"context"
	"sync"
	"time"
)

// A Broker is what a [Stream] needs of a message broker. It has either Settle or Commit, and the rest is optional.
type Broker[M any] struct {
	// Settle passes verdicts on to the broker. Each message comes once, and calls do not overlap. It is
	// also called after shutdown, and must not wait for ever. An error is logged, and the broker must
	// then deliver again what it has not heard of.
	Settle func([]Settlement[M]) error

	// Commit takes the place of Settle and Ordered for a log, which has one stream for each partition.
	// It is told the last message up to which all are done or dead letters, whenever that point has
	// moved. Calls do not overlap. It is also called after shutdown, and must not wait for ever.
	// An error is logged, and the call is not repeated, since the next one covers its messages.
	Commit func(last Settlement[M]) error

	// Heartbeat keeps the broker from taking back the messages that the stream holds. It is called
	// every HeartbeatInterval, which must then be positive, and never for a message that has gone
	// to Settle or is finished in a log. An error is logged.
	Heartbeat         func(held []M) error
	HeartbeatInterval time.Duration

	// Ordered makes messages run in the order in which they are added. Commit implies it.
	// Config.OrderBy loosens that to one order for each of its values.
	Ordered bool

	// Fail is told an error that the adapter should return, after a shutdown that it begins at once:
	// an [ErrDeadLetterClosed] or an [ErrLastDelivery]. It must not wait, and calls may overlap.
	// If it is nil, those are only logged.
	Fail func(error)
}

// A Settlement is the verdict on one message.
type Settlement[M any] struct {
	Message M
	Verdict
	// Index counts the messages that were added to the stream before this one.
	Index int64
}

// A Stream holds the deliveries of one subscription, and runs the handler on them: in batches, in order,
// and again after a failure, as its Consumer says. An adapter receives for as long as there is [Stream.Room],
// adds what it gets, and then closes the stream. Those calls must not overlap.
type Stream[M any] struct {
	consumer *Consumer[M]
	broker   Broker[M]
	ordered  bool // its messages belong to groups

	running context.Context // ends at shutdown
	stop    context.CancelFunc
	open    context.Context // ends when all is settled, and Close is about to return
	end     context.CancelFunc

	unsettled  sync.WaitGroup // counts messages
	goroutines sync.WaitGroup
	roomFreed  chan struct{} // wakes Room
	heartbeats heartbeats[M]

	commitPoint commitPoint[M] // for a Broker with Commit

	mu           sync.Mutex
	schedule     schedule[M]
	added, left  int64           // count messages; one leaves when it is settled, or in a log committed
	parked       int             // counts messages; see park
	awaitingSlot bool            // a worker is waiting for a slot, or is about to
	lastCtx      context.Context // see lastChanceContext
	verdicts     []Settlement[M] // for the next call of Settle or Commit
	settling     bool            // a goroutine is making those calls
}

// Open returns a stream, which must be closed. The streams of one Consumer share its Concurrency.
// It panics if broker lacks what is required.
//
// When ctx ends, the stream lets running handlers finish, and hands back the other messages, also
// those that are added later. A delivery that is the Last cannot be handed back. It may begin for 5 s
// more, and else becomes a dead letter. With no DeadLetter, it waits for as long as handlers make progress.
func (c *Consumer[M]) Open(ctx context.Context, broker Broker[M]) *Stream[M] {
	if (broker.Settle == nil) == (broker.Commit == nil) {
		panic("mq: a Broker needs either Settle or Commit")
	}
	if broker.Heartbeat != nil && broker.HeartbeatInterval <= 0 {
		panic("mq: a Broker with a Heartbeat needs a positive HeartbeatInterval")
	}
	if broker.Fail == nil {
		broker.Fail = ignoreFailure
	}
	s := &Stream[M]{
		consumer:  c,
		broker:    broker,
		ordered:   broker.Ordered || broker.Commit != nil || c.config.OrderBy != nil,
		roomFreed: make(chan struct{}, 1),
		schedule:  schedule[M]{tails: map[string]*message[M]{}},
	}
	if broker.Commit != nil {
		s.commitPoint.beyond = map[int64]Settlement[M]{}
	}
	s.running, s.stop = context.WithCancel(ctx)
	s.open, s.end = context.WithCancel(context.WithoutCancel(ctx))
	s.goroutines.Go(s.awaitShutdown)
	if broker.Heartbeat != nil {
		s.heartbeats.held = map[int64]M{}
		ticks := time.NewTicker(broker.HeartbeatInterval)
		s.goroutines.Go(func() { s.sendHeartbeats(ticks) })
	}
	return s
}

// Room waits until the stream holds fewer messages than Config.Prefetch, and returns how many
// more it may get. It returns 0 once shutdown has come. A log's stream holds each message until a
// call of Commit has passed it, so no more than Prefetch come again after a crash.
func (s *Stream[M]) Room() int {
	for s.running.Err() == nil {
		s.mu.Lock()
		room := s.room()
		s.mu.Unlock()
		if room > 0 {
			return room
		}
		select {
		case <-s.roomFreed:
		case <-s.running.Done():
		}
	}
	return 0
}

// room needs s.mu.
func (s *Stream[M]) room() int {
	held := int(s.added-s.left) - s.parked
	return s.consumer.config.Prefetch - held
}

func (s *Stream[M]) announceRoom() {
	select {
	case s.roomFreed <- struct{}{}:
	default:
	}
}

// maxParked bounds the messages beyond Prefetch where the broker has no bound of its own.
const maxParked = 10_000

// park stops counting a message against Prefetch. It is for a failed message that would be waiting at the
// broker if it had deliveries to spare. A few such messages would otherwise stop the consumer. It needs s.mu.
func (s *Stream[M]) park(m *message[M]) {
	if !m.parked && s.parked < maxParked {
		m.parked = true
		s.parked++
		s.announceRoom()
	}
}

// Add takes deliveries in the broker's order. It waits for no handler, and takes them also if there is no room.
func (s *Stream[M]) Add(deliveries ...Delivery[M]) {
	messages := make([]*message[M], len(deliveries))
	for i, d := range deliveries {
		m := s.consumer.newMessage(d)
		m.index = s.added + int64(i) // only Add changes that count, so it needs no lock here
		m.ordered = s.ordered
		messages[i] = m
	}
	s.unsettled.Add(len(messages))
	s.heartbeats.add(messages)
	s.consumer.identify(messages)

	s.mu.Lock()
	defer s.mu.Unlock()
	s.added += int64(len(messages))
	for _, m := range messages {
		if m.skipped {
			s.queueVerdict(m, Verdict{Action: Ack})
			continue
		}
		s.admit(m)
	}
	if s.room() <= 0 {
		s.schedule.suspects.gathering = false // no more suspects can come
	}
	s.advance()
}

// admit puts a new message on the schedule. It needs s.mu.
func (s *Stream[M]) admit(m *message[M]) {
	isFollower := s.schedule.hasGroup(m.group)
	s.consumer.classifyRedelivery(m, isFollower)
	if m.class.suspect {
		beginsGathering := s.schedule.suspects.arrive(m)
		if beginsGathering {
			s.goroutines.Go(s.gatherSuspects)
		}
	}
	s.schedule.add(m)
}

// Close begins the shutdown, unless that has come, and returns when every message is settled.
func (s *Stream[M]) Close() {
	s.stop()
	s.unsettled.Wait()
	s.end()
	s.goroutines.Wait()
}
