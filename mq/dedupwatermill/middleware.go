package dedupwatermill

import (
	"fmt"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/components/requeuer"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/internal/report"
)

// An Option configures [Middleware].
type Option func(*consumer)

// ID sets the function that returns a message's id, which its copies must share, and no other message of the topic.
// The default is the UUID. That is empty if the producer does not use Watermill, differs if the producer makes
// a new message to retry, and is shared if a handler gives its input's UUID to several outputs.
func ID(id func(*message.Message) string) Option {
	return func(c *consumer) { c.id = id }
}

// Observer sets who hears what comes of each try of a message, as a [dedup.OpMessage]. The default is the
// observers of the Guard. An inbox has none, so set this for its metrics.
func Observer(observer dedup.Observer) Option {
	return func(c *consumer) { c.ownObserver = observer }
}

// A consumer is what all messages of one Middleware share.
type consumer struct {
	deduper   mq.Deduper
	name      string
	id        func(*message.Message) string
	rollsBack bool // the Deduper undoes work that fails

	ownObserver dedup.Observer // may be nil
	observer    *report.Observer
}

// A route is one of the consumer's handlers.
type route struct {
	*consumer
	handler message.HandlerFunc

	// isStopped is set once the handler has returned outputs that its wrapper of a Guard cannot keep.
	// Such a message comes back, and nothing has undone its effects, so each further run would repeat them.
	isStopped atomic.Bool
}

// Middleware runs a router's handlers once for each message. deduper is a [dedup.Guard], an inbox, or your wrapper of either.
//
// A message's key consists of name, the handler's name, the topic and the id. All processes of one service
// share a name, and two services that use one store need two. A new name, also of a handler, forgets what was done.
// A CQRS processor takes the handler's name from HandlerName, or from the group.
//
// It panics if an argument is nil or empty, or if deduper is an [mq.Checker] that finds a fault.
func Middleware(deduper mq.Deduper, name string, opts ...Option) message.HandlerMiddleware {
	transactor, isTransactor := deduper.(mq.Transactor)
	c := &consumer{
		deduper:   deduper,
		name:      name,
		id:        func(msg *message.Message) string { return msg.UUID },
		rollsBack: !isTransactor || transactor.RollsBack(),
	}
	for _, opt := range opts {
		opt(c)
	}
	if err := c.check(); err != nil {
		panic("dedupwatermill: " + err.Error())
	}
	c.observer = report.NewObserver(name, c.ownObserver, deduper)
	return func(handler message.HandlerFunc) message.HandlerFunc {
		r := &route{consumer: c, handler: handler}
		return func(msg *message.Message) ([]*message.Message, error) {
			d := &delivery{route: r, msg: msg, ctx: msg.Context()}
			return d.process()
		}
	}
}

func (c *consumer) check() error {
	switch {
	case c.deduper == nil || c.deduper == (*dedup.Guard)(nil):
		return invalid("the Guard or inbox is nil")
	case c.name == "":
		return invalid("the name is empty")
	case c.id == nil:
		return invalid("the function for ID is nil")
	}
	if checker, ok := c.deduper.(mq.Checker); ok {
		return checker.Check()
	}
	return nil
}

// requeuerName is the name that Watermill's Requeuer gives its handler.
const requeuerName = "requeuer"

func (c *consumer) keyOf(msg *message.Message) (string, error) {
	handlerName := message.HandlerNameFromCtx(msg.Context())
	topic := message.SubscribeTopicFromCtx(msg.Context())
	if handlerName == "" && topic == "" {
		// All handlers would share one key, and only the first of them would run.
		return "", invalid("the message's context names no handler and no topic; " +
			"it must come from a Router, and a middleware that replaces it must keep its values")
	}
	id := c.id(msg)
	if id == "" {
		return "", fmt.Errorf("%w; give it a UUID, or use dedupwatermill.ID", mq.ErrNoID)
	}
	// The key is part of the stored format.
	parts := []string{"watermill", c.name, handlerName, topic, id}
	if handlerName == requeuerName {
		// One message can fail in several handlers, and again after each requeue. Its dead letters share its id, and are no copies.
		// Other handlers cannot go by this metadata, since a message keeps it when it is sent back, and would then run again.
		for _, name := range []string{middleware.PoisonedTopicKey, middleware.PoisonedHandlerKey, requeuer.RetriesKey} {
			parts = append(parts, msg.Metadata.Get(name))
		}
	}
	key := dedup.Key(parts...)
	if len(key) > dedup.MaxKey {
		return "", invalid("the id has %d bytes, and with the names and the topic the limit is %d", len(id), dedup.MaxKey)
	}
	return key, nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", dedup.ErrInvalid, fmt.Sprintf(format, args...))
}
