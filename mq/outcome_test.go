package mq_test

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/mq"
)

// A disconnected marks each failure as an inbox does whose connection has died.
type disconnected struct{ inner mq.Deduper }

func (d disconnected) Once(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error) {
	ran, err := d.inner.Once(ctx, key, fn, opts...)
	if err != nil {
		err = errors.Join(err, call.ErrConnectionLost)
	}
	return ran, err
}

func TestALostConnectionIsSparedOnceAndNotAgainstADelay(t *testing.T) {
	for name, test := range map[string]struct {
		failure error
		runs    int64
	}{
		"an error": {io.EOF, 2},
		"a delay":  {mq.RetryAfter(io.EOF, time.Minute), 1},
	} {
		t.Run(name, func(t *testing.T) {
			onLine(t, func(l *line) {
				l.deduper = disconnected{l.g}
				l.work = func(context.Context) error {
					time.Sleep(time.Second)
					return test.failure
				}
				l.want(delivery{ID: "a", Attempt: 1}, mq.Redeliver, test.runs)
			})
		})
	}
}

func TestOnlyWhatWasNotAcknowledgedIsHalved(t *testing.T) {
	inFlow(t, func(f *flow) {
		f.config.Concurrency = 1
		f.openBatches(acking(func(batch []string, ack func(int)) error {
			if len(batch) < 8 {
				return nil
			}
			for i := range 4 {
				ack(i)
			}
			return io.EOF
		}))
		f.add("a b c d e f g h")
		f.wantBatches("a b c d e f g h | e f | g h")
	})
}

func TestBatchesThatAcknowledgeSomeAreNotTakenForAnOutage(t *testing.T) {
	inFlow(t, func(f *flow) {
		f.config.Concurrency, f.config.MaxBatch, f.config.MaxAttempts = 1, 2, 1
		f.openBatches(acking(func(batch []string, ack func(int)) error {
			if len(batch) == 1 {
				return io.EOF
			}
			ack(0)
			return io.EOF
		}))
		f.add(words(0, 40)) // and no time passes
		if len(f.dead) != 20 {
			t.Errorf("there are %d dead letters", len(f.dead))
		}
	})
}

func TestFinalErrorsAreNotTakenForAnOutageWhereWorkRollsBack(t *testing.T) {
	inFlow(t, func(f *flow) {
		f.deduper, f.config.Concurrency = silent{f.g}, 1
		f.openBatches(func(_ context.Context, batch []string) error {
			switch {
			case strings.HasPrefix(batch[0], "m"):
				return errDeclined
			case len(batch) > 1:
				return io.EOF
			}
			return nil
		})
		for message := range strings.FieldsSeq(words(0, 100)) {
			f.addLike(delivery{Attempt: 2}, message) // a retry does not shrink the batches of new messages
		}
		f.wantSettled(mq.DeadLettered, words(0, 100))
		f.add("a b c d") // and no time passes
		f.wantSettled(mq.Ack, "a b c d")
	})
}

// An allOrNothing fails a whole batch if one of its keys has failed, as an inbox does.
type allOrNothing struct{ mq.Deduper }

func (a allOrNothing) OnceBatch(ctx context.Context, keys []string, fn func(context.Context, dedup.Batch) error, opts ...dedup.CallOption) (dedup.Batch, error) {
	return a.Deduper.(mq.BatchDeduper).OnceBatch(ctx, keys, func(ctx context.Context, b dedup.Batch) error {
		if err := fn(ctx, b); err != nil || errors.Join(b.Errs...) == nil {
			return err
		}
		for _, i := range b.First {
			b.Errs[i] = cmp.Or(b.Errs[i], io.ErrUnexpectedEOF)
		}
		return nil
	}, opts...)
}

func TestWhatWasRolledBackIsRepeatedInOneBatch(t *testing.T) {
	inFlow(t, func(f *flow) {
		f.deduper, f.broker.Ordered = allOrNothing{f.g}, true
		f.openBatches(func(_ context.Context, batch []string) error {
			if at := slices.IndexFunc(batch, func(m string) bool { return m[0] == 'x' }); at >= 0 {
				return mq.Partial(map[int]error{at: mq.Permanent(io.EOF)})
			}
			return nil
		})
		f.add("x1")
		f.add("a b c x2 d")
		f.wantBatches("x1 | a b c x2 d | a b c | d")
	})
}
