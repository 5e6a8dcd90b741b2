package dedupnats

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/dedup/dedup/mq"
)

const (
	ackTimeout = 5 * time.Second

	// handBackDelay keeps a message from going to the pull that shutdown is ending, which would cost it a delivery.
	handBackDelay = time.Second
)

// hold keeps the server from delivering msg again until it is settled.
func hold(msg jetstream.Msg, heartbeat time.Duration) (settle func(mq.Verdict) error) {
	settling := make(chan struct{})
	go func() {
		for ticks := time.Tick(heartbeat); ; {
			select {
			case <-ticks:
				_ = msg.InProgress() // without it a copy comes, and waits for this one
			case <-settling:
				return
			}
		}
	}()
	return func(v mq.Verdict) error {
		settling <- struct{}{} // a later heartbeat would undo the delay
		switch v.Action {
		case mq.Ack:
			ctx, cancel := context.WithTimeout(context.Background(), ackTimeout)
			defer cancel()
			return msg.DoubleAck(ctx)
		case mq.DeadLettered:
			return msg.Term()
		default:
			return msg.NakWithDelay(cmp.Or(v.Delay, handBackDelay))
		}
	}
}

var errSettledByConsume = errors.New("dedupnats: Consume settles each message by the handler's result")

// readOnly is the message that a handler gets. An ack before the work is recorded can lose it.
type readOnly struct{ jetstream.Msg }

func (readOnly) Ack() error                       { return errSettledByConsume }
func (readOnly) DoubleAck(context.Context) error  { return errSettledByConsume }
func (readOnly) Nak() error                       { return errSettledByConsume }
func (readOnly) NakWithDelay(time.Duration) error { return errSettledByConsume }
func (readOnly) Term() error                      { return errSettledByConsume }
func (readOnly) TermWithReason(string) error      { return errSettledByConsume }
