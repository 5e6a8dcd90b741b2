package mq

import (
	"cmp"
	"fmt"
	"log/slog"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/mq/internal/callback"
)

// A message is a delivery, with what the consumer knows of it. While it is being tried or
// waits out a pause, one goroutine owns all but its place.
type message[M any] struct {
	Delivery[M]
	place[M]
	key     string
	skipped bool
	broken  error // why it cannot be handled at all

	attempt    int
	holds      int   // tries in a row that found its key in flight, or the store down
	warned     bool  // those have been logged
	spared     bool  // this attempt has had a run that did not count
	doubt      error // of a commit that may have succeeded
	roundsLeft int   // deliveries before it is given up, if it is a suspect
	urgent     bool  // new messages wait for this suspect
	parked     bool  // it does not count against Prefetch

	slowSplits int // of its batches in a row that were followed by a pause

	outcome outcome // of its latest try
}

// refusal returns the error that stands in for the handler's run if the message's key is free, or nil.
func (m *message[M]) refusal() error {
	if m.class.exhausted {
		return Permanent(ErrTooManyDeliveries)
	}
	return m.doubt // with a free key, that commit did fail
}

func (c *Consumer[M]) newMessage(d Delivery[M]) *message[M] {
	m := &message[M]{Delivery: d, attempt: max(d.Attempt, 1)}
	m.Count = cmp.Or(d.Count, d.Attempt)
	m.class = class{limit: c.config.MaxBatch, last: d.Last}
	if m.attempt > 1 {
		m.class.history = hasFailed
	}
	return m
}

// identify gives each message its id, key and order, or marks it as skipped or broken.
func (c *Consumer[M]) identify(messages []*message[M]) {
	// The user's functions get one goroutine for all the messages, and another after each panic.
	for next := 0; next < len(messages) && (c.config.Skip != nil || c.config.OrderBy != nil || c.config.ID != nil); next++ {
		err := callback.Recovered(func() error {
			for ; next < len(messages); next++ {
				c.describe(messages[next])
			}
			return nil
		})
		if err != nil {
			messages[next].broken = err
		}
	}
	for _, m := range messages {
		m.key = dedup.Key("mq", c.config.Name, m.Source, m.ID) // part of the stored format
		switch {
		case m.broken != nil:
		case m.ID == "":
			m.broken = ErrNoID
		case len(m.key) > dedup.MaxKey:
			m.broken = fmt.Errorf("mq: the id has %d bytes, and with name and source the limit is %d", len(m.ID), dedup.MaxKey)
		}
		if m.broken != nil {
			m.class.limit = 1
		}
	}
}

func (c *Consumer[M]) describe(m *message[M]) {
	if m.skipped = c.config.Skip != nil && c.config.Skip(m.Message); m.skipped {
		return
	}
	if c.config.OrderBy != nil {
		m.order = c.config.OrderBy(m.Message)
	}
	if c.config.ID != nil {
		m.ID = c.config.ID(m.Message)
	}
}

func (c *Consumer[M]) logOf(m *message[M]) *slog.Logger {
	return c.config.Logger.With("source", m.Source, "id", fmt.Sprintf("%.200s", m.ID))
}
