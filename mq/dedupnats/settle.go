package dedupnats

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/internal/intent"
)

const (
	ackTimeout = 5 * time.Second

	// handBackDelay keeps a message from going to the pull that shutdown waits for, which would cost it a delivery.
	handBackDelay = pullExpiry + time.Second
)

// heartbeat keeps the server from delivering the messages again. Without it copies come, and wait for them.
func heartbeat(held []jetstream.Msg) (err error) {
	for _, msg := range held {
		if failed := msg.InProgress(); !errors.Is(failed, jetstream.ErrMsgAlreadyAckd) { // as by a DeadLetter
			err = cmp.Or(err, failed)
		}
	}
	return err
}

// settle waits for the server to confirm only the last ack, which it reads after all the others.
// running ends at shutdown.
func settle(running context.Context, settlements []mq.Settlement[jetstream.Msg]) (err error) {
	var lastAck jetstream.Msg
	for _, s := range settlements {
		switch {
		case s.Action == mq.Ack && lastAck == nil:
			lastAck = s.Message
		case s.Action == mq.Ack:
			err, lastAck = cmp.Or(err, lastAck.Ack()), s.Message
		case s.Action == mq.DeadLettered:
			err = cmp.Or(err, s.Message.Term())
		case s.Delay == 0 || running.Err() != nil:
			err = cmp.Or(err, s.Message.NakWithDelay(max(s.Delay, handBackDelay)))
		default:
			err = cmp.Or(err, s.Message.NakWithDelay(s.Delay))
		}
	}
	if lastAck == nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), ackTimeout)
	defer cancel()
	return cmp.Or(err, lastAck.DoubleAck(ctx))
}

// isolated gives each run of handle a message whose acks it only notes.
func isolated(handle func(context.Context, jetstream.Msg) error) func(context.Context, jetstream.Msg) error {
	if handle == nil {
		return nil
	}
	return func(ctx context.Context, msg jetstream.Msg) error {
		noted := &notedAcks{msg, new(intent.Intent)}
		return noted.intent.Result(handle(ctx, noted))
	}
}

func isolatedBatch(handle func(context.Context, []jetstream.Msg) error) func(context.Context, []jetstream.Msg) error {
	if handle == nil {
		return nil
	}
	return func(ctx context.Context, batch []jetstream.Msg) error {
		intents := make([]intent.Intent, len(batch))
		for i, msg := range batch {
			batch[i] = &notedAcks{msg, &intents[i]}
		}
		return intent.RunBatch(ctx, intents, func() error { return handle(ctx, batch) })
	}
}

type notedAcks struct {
	jetstream.Msg
	intent *intent.Intent
}

func (n *notedAcks) Ack() error                         { return n.intent.Accept() }
func (n *notedAcks) DoubleAck(context.Context) error    { return n.intent.Accept() }
func (n *notedAcks) Nak() error                         { return n.intent.Retry() }
func (n *notedAcks) NakWithDelay(d time.Duration) error { return n.intent.RetryAfter(d) }
func (n *notedAcks) Term() error                        { return n.intent.Refuse() }
func (n *notedAcks) TermWithReason(string) error        { return n.intent.Refuse() }
