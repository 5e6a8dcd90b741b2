package mq_test

import (
	"context"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
)

const maxRun = time.Minute

// hangOn returns a handler that heeds no context in a batch with the message, and returns only when the test ends.
func (f *flow) hangOn(message string) func(context.Context, []string) error {
	return func(_ context.Context, batch []string) error {
		if slices.Contains(batch, message) {
			<-f.Context().Done()
			return io.EOF
		}
		return nil
	}
}

func TestAHandlerThatHangsBeyondMaxRunGivesItsMessagesBack(t *testing.T) {
	for name, limit := range map[string]func(f *flow){
		"of the consumer": func(f *flow) { f.config.Options = []dedup.CallOption{dedup.MaxRun(maxRun)} },
		"of the Guard":    func(f *flow) { f.deduper = storetest.Open(f, "memory://?max_run=1m") },
	} {
		t.Run(name, func(t *testing.T) {
			inFlow(t, func(f *flow) {
				limit(f)
				f.config.Concurrency = 1
				f.openBatches(f.hangOn("b"))
				f.addLike(delivery{Count: 1}, "a b c")
				f.add("next")
				pass(maxRun)
				f.wantSettled(mq.Redeliver, "")
				pass(time.Second)
				f.wantSettled(mq.Redeliver, "a b c")
				f.wantSettled(mq.Ack, "next")
				f.Close() // which must not wait for the handler
			})
		})
	}
}

func TestAHangingMessageThatCannotGoBackIsFoundInPlace(t *testing.T) {
	for name, d := range map[string]delivery{"in a log": {Count: 1}, "with no count": {}, "on its last delivery": {Attempt: 1, Last: true}} {
		t.Run(name, func(t *testing.T) {
			inFlow(t, func(f *flow) {
				f.config.Options, f.config.MaxAttempts, f.broker.Ordered = []dedup.CallOption{dedup.MaxRun(maxRun)}, 2, name == "in a log"
				f.openBatches(f.hangOn("b"))
				f.addLike(d, "a b c")
				pass(time.Hour)
				f.wantSettled(mq.Ack, "a c")
				f.wantSettled(mq.DeadLettered, "b")
			})
		})
	}
}

func TestAHangCostsAMessageOneDeliveryAtMost(t *testing.T) {
	inFlow(t, func(f *flow) {
		f.config.Options, f.config.MaxAttempts = []dedup.CallOption{dedup.MaxRun(maxRun)}, 2
		f.openBatches(f.hangOn("a"))
		f.addLike(delivery{Count: 2}, "a b")
		pass(time.Hour)
		f.wantSettled(mq.Redeliver, "")
		f.wantSettled(mq.DeadLettered, "a")
	})
}

func TestOnlySoManyHandlersAreLeftBehind(t *testing.T) {
	inFlow(t, func(f *flow) {
		f.config.Options, f.config.DeadLetter = []dedup.CallOption{dedup.MaxRun(maxRun)}, nil
		release := make(chan struct{})
		f.openBatches(func(context.Context, []string) error {
			select {
			case <-release:
			case <-f.Context().Done():
			}
			return io.EOF
		})
		f.add("a")
		for _, want := range []int{1001, 2002} {
			pass(100 * time.Hour)
			if len(f.batches) != want || !strings.Contains(f.log.String(), "too many hang") {
				t.Errorf("%d handlers have begun, want %d", len(f.batches), want)
			}
			for range 1001 {
				release <- struct{}{}
			}
		}
	})
}

func TestWithNoMaxRunOfTheUsersAHandlerKeepsItsMessages(t *testing.T) {
	inFlow(t, func(f *flow) {
		f.openBatches(slowly(3 * time.Hour))
		f.addLike(delivery{Count: 1}, "a b")
		pass(3 * time.Hour)
		f.wantBatches("a b")
		f.wantSettled(mq.Ack, "a b")
	})
}

func TestAHandlerThatWasLeftBehindStillHasItsSuccessRecorded(t *testing.T) {
	inFlow(t, func(f *flow) {
		f.config.Options = []dedup.CallOption{dedup.MaxRun(maxRun)}
		f.openBatches(slowly(maxRun + 2*time.Second))
		f.addLike(delivery{Count: 1}, "a b")
		pass(maxRun + time.Second)
		f.addLike(delivery{Count: 2}, "a b")
		pass(time.Hour)
		f.wantBatches("a b")
		f.wantSettled(mq.Ack, "a b")
	})
}

func TestTheAcksOfAConsumerInsideAHandlerAreNotThatHandlers(t *testing.T) {
	inFlow(t, func(f *flow) {
		inner, err := mq.NewBatch(f.g, acking(func(_ []string, ack func(int)) error {
			ack(0)
			return nil
		}), mq.Config[string]{Name: "inner"})
		must(t, err)
		f.config.Options = []dedup.CallOption{dedup.MaxRun(maxRun)}
		f.openBatches(func(ctx context.Context, batch []string) error {
			inner.Process(ctx, delivery{ID: "other"})
			return f.hangOn("a")(ctx, batch)
		})
		f.addLike(delivery{Count: 1}, "a")
		pass(2 * maxRun)
		f.wantSettled(mq.Redeliver, "a")
	})
}
