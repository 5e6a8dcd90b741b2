// Package dedupnats consumes NATS JetStream by the rules of package mq.
//
// A message's id is its header Dedup-Id, or else Nats-Msg-Id, and its source is the
// stream. Messages are handled in any order.
package dedupnats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/mq"
)

// Config configures [Consume].
type Config = mq.Config[jetstream.Msg]

const (
	pullTimeout = 5 * time.Second
	errorPause  = time.Second
)

// Consume runs handle once for each message of a pull consumer with explicit acks.
// handle need not acknowledge: its Ack, Nak or Term is not sent, and counts as its result.
//
// When ctx ends, Consume lets running handlers finish and returns nil. It outlasts a
// reconnect, and fails if the consumer is deleted or the connection closed. It reads
// the consumer's settings once, at the start.
func Consume(ctx context.Context, deduper mq.Deduper, from jetstream.Consumer, handle func(context.Context, jetstream.Msg) error, config Config) error {
	consumer, err := mq.New(deduper, isolated(handle), config)
	if err != nil {
		return err
	}
	info := from.CachedInfo()
	if info == nil || info.Config.AckPolicy != jetstream.AckExplicitPolicy {
		return fmt.Errorf("%w: the JetStream consumer needs AckExplicitPolicy, or a failed message would be lost", dedup.ErrInvalid)
	}
	// BackOff overrides AckWait.
	heartbeat := slices.Min(append([]time.Duration{info.Config.AckWait}, info.Config.BackOff...)) / 4
	patience := min(pullTimeout, cmp.Or(info.Config.MaxRequestExpires, pullTimeout))

	return consumer.Run(ctx, func(ctx context.Context) (d mq.Delivery[jetstream.Msg], settle func(mq.Verdict) error, err error) {
		var msg jetstream.Msg
		for msg == nil {
			if msg, err = pull(ctx, from, patience); isFinal(ctx, err) {
				return d, nil, fmt.Errorf("dedupnats: %w", err)
			} else if err != nil {
				consumer.Config().Logger.WarnContext(ctx, "dedup: cannot pull from JetStream", "error", err)
				pause(ctx)
			}
		}
		meta, err := msg.Metadata()
		if err != nil {
			return d, nil, fmt.Errorf("dedupnats: %w", err)
		}
		d.Message, d.Source, d.ID, d.Attempt = msg, meta.Stream, idOf(msg), int(meta.NumDelivered)
		d.Last = info.Config.MaxDeliver > 0 && d.Attempt >= info.Config.MaxDeliver
		return d, hold(msg, heartbeat), nil
	})
}

// pull asks for one message, since a prefetched one would get no heartbeats. It
// returns none and no error if there is none for now.
func pull(ctx context.Context, from jetstream.Consumer, patience time.Duration) (jetstream.Msg, error) {
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	msg, err := from.Next(jetstream.FetchContext(limited))
	if err == nil || ctx.Err() != nil {
		return msg, err
	}
	// An old server does not answer a pull for a consumer that is gone.
	if _, infoErr := from.Info(ctx); infoErr != nil || errors.Is(err, nats.ErrTimeout) || errors.Is(err, context.DeadlineExceeded) {
		return nil, infoErr
	}
	return nil, err
}

func isFinal(ctx context.Context, err error) bool {
	return err != nil && (ctx.Err() != nil || slices.ContainsFunc([]error{
		jetstream.ErrConsumerDeleted, jetstream.ErrConsumerNotFound, jetstream.ErrStreamNotFound, nats.ErrConnectionClosed, nats.ErrConnectionDraining,
	}, func(final error) bool { return errors.Is(err, final) }))
}

func pause(ctx context.Context) {
	select {
	case <-time.After(errorPause):
	case <-ctx.Done():
	}
}

func idOf(msg jetstream.Msg) string {
	return cmp.Or(header(msg, mq.IDHeader), header(msg, jetstream.MsgIDHeader))
}

// header prefers the exact name, and else takes it in any case.
func header(msg jetstream.Msg, name string) (value string) {
	for other := range msg.Headers() {
		if strings.EqualFold(other, name) {
			value = max(value, msg.Headers().Get(other))
		}
	}
	return cmp.Or(msg.Headers().Get(name), value)
}

// ByPosition is a Config.ID for messages without an id. It stops redeliveries, but not
// a message that was published twice. The time tells a recreated stream from the old one.
func ByPosition(msg jetstream.Msg) string {
	meta, err := msg.Metadata()
	if err != nil {
		return ""
	}
	return fmt.Sprintf("%d@%d", meta.Sequence.Stream, meta.Timestamp.UnixNano())
}

// DeadLetterTo returns a Config.DeadLetter that publishes to a subject of some stream,
// which the consumer must not read. The copy has the headers Dedup-Id, Dedup-Error and
// Dedup-Subject. It has no Nats-Msg-Id, by which a stream would drop it or its redrive.
func DeadLetterTo(js jetstream.Publisher, subject string) func(context.Context, jetstream.Msg, mq.Failure) error {
	return func(ctx context.Context, msg jetstream.Msg, failure mq.Failure) error {
		letter := &nats.Msg{Subject: subject, Data: msg.Data(), Header: nats.Header{}}
		for name, values := range msg.Headers() {
			if !strings.HasPrefix(strings.ToLower(name), "nats-") { // those are orders to the stream
				letter.Header[name] = values
			}
		}
		letter.Header.Set(mq.IDHeader, failure.ID)
		letter.Header.Set(mq.ErrorHeader, failure.Summary())
		letter.Header.Set("Dedup-Subject", msg.Subject())
		_, err := js.PublishMsg(ctx, letter)
		return err
	}
}
