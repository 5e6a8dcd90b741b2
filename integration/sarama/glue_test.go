package dedupsarama_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/IBM/sarama"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/brokertest"
	"github.com/dedup/dedup/mq"
)

// obviousGlue calls Once for each message, and marks the message if there was no error.
type obviousGlue struct {
	deduper mq.Deduper
	handle  func(context.Context, string) error
}

func (obviousGlue) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (obviousGlue) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (g obviousGlue) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for m := range claim.Messages() {
		key := dedup.Key("mq", "c", m.Topic, bodyOf(m))
		_, err := g.deduper.Once(session.Context(), key, func(ctx context.Context) error { return g.handle(ctx, bodyOf(m)) })
		if err == nil {
			session.MarkMessage(m, "")
		}
	}
	return nil
}

func (l *topic) consumeWithGlue(handle func(context.Context, string) error) (stop func()) {
	return brokertest.Background(l.T, func(ctx context.Context) error {
		group, err := sarama.NewConsumerGroup(l.group.Brokers, l.group.ID, l.group.Sarama)
		if err != nil {
			return err
		}
		defer group.Close()
		return group.Consume(ctx, l.group.Topics, obviousGlue{l.Deduper, handle})
	})
}

// afterACrash has the messages a and b. The key of a is in flight until expire is called, as if its consumer had been killed.
func afterACrash(t *testing.T) (l *topic, expire func()) {
	l = newTopic(t, start(t), 1)
	l.Produce(0, "a", "b")
	claimed := make(chan struct{})
	expire = brokertest.Background(t, func(ctx context.Context) error {
		_, _ = l.Deduper.Once(ctx, dedup.Key("mq", "c", l.ID, "a"), func(ctx context.Context) error {
			close(claimed)
			<-ctx.Done()
			return ctx.Err()
		})
		return nil
	})
	<-claimed
	return l, expire
}

// The mark for b commits a too.
func TestTheObviousGlueLosesAMessageThatWasInFlight(t *testing.T) {
	l, _ := afterACrash(t)
	l.consumeWithGlue(func(_ context.Context, body string) error {
		if body == "a" {
			t.Error("the message ran while its key was in flight")
		}
		return nil
	})
	l.AwaitCommit(0, 2)
}

func TestAMessageThatWasInFlightIsNotLost(t *testing.T) {
	l, expire := afterACrash(t)
	refusals := &refusalWatch{Deduper: l.Deduper}
	l.Deduper = refusals
	l.consume(nil)
	l.Await("several tries", func() bool { return refusals.count.Load() >= 4 })
	must(t, l.CommitIs(0, 0))
	expire()
	l.Ran.Await(t, "a", "b")
	l.AwaitCommit(0, 2)
}

// A refusalWatch counts the calls that find their key in flight.
type refusalWatch struct {
	mq.Deduper
	count atomic.Int64
}

func (w *refusalWatch) Once(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error) {
	ran, err := w.Deduper.Once(ctx, key, fn, opts...)
	if errors.Is(err, dedup.ErrInFlight) {
		w.count.Add(1)
	}
	return ran, err
}
