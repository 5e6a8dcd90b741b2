package mq_test

import (
	"context"
	"io"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/mq"
)

// A metered is a wrapper for metrics that passes on all that its Guard can do.
type metered struct {
	guard *dedup.Guard
	keys  *atomic.Int64
}

func (m metered) Once(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error) {
	m.keys.Add(1)
	return m.guard.Once(ctx, key, fn, opts...)
}

func (m metered) OnceBatch(ctx context.Context, keys []string, fn func(context.Context, dedup.Batch) error, opts ...dedup.CallOption) (dedup.Batch, error) {
	m.keys.Add(int64(len(keys)))
	return m.guard.OnceBatch(ctx, keys, fn, opts...)
}

func (m metered) RollsBack() bool { return m.guard.RollsBack() }

func TestAWrapperThatPassesAllOnWorksAsItsGuardDoes(t *testing.T) {
	inFlow(t, func(f *flow) {
		keys := new(atomic.Int64)
		f.deduper, f.broker.Ordered = metered{f.g, keys}, true
		f.openBatches(failOn("b", -1, naming(errDeclined)))
		f.add("a b c")
		f.wantBatches("a b c")
		f.wantSettled(mq.Ack, "a b c")
		if keys.Load() != 3 {
			t.Errorf("the wrapper has seen %d keys", keys.Load())
		}
	})
}

// A counting overrides only Once, and notes the work that has succeeded, as one with a transaction would commit it.
type counting struct {
	mq.BatchDeduper
	calls, commits *atomic.Int64
}

func (c counting) Once(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error) {
	c.calls.Add(1)
	return c.BatchDeduper.Once(ctx, key, func(ctx context.Context) error {
		err := fn(ctx)
		if err == nil {
			c.commits.Add(1)
		}
		return err
	}, opts...)
}

func (counting) RollsBack() bool { return false }

func TestAWrapperThatOverridesOnlyOnceIsNeverBypassed(t *testing.T) {
	for name, wrap := range map[string]func(counting) mq.Deduper{
		"a value":   func(c counting) mq.Deduper { return c },
		"a pointer": func(c counting) mq.Deduper { return &c },
		"embedded":  func(c counting) mq.Deduper { return struct{ *counting }{&c} },
	} {
		t.Run(name, func(t *testing.T) {
			inFlow(t, func(f *flow) {
				c := counting{f.g, new(atomic.Int64), new(atomic.Int64)}
				f.deduper = wrap(c)
				f.openBatches(failOn("b", -1, naming(errDeclined)))
				f.add("a b c")
				f.wantSettled(mq.Ack, "a b c")
				if c.calls.Load() != 3 || c.commits.Load() != 2 || !strings.Contains(f.log.String(), "one message each") {
					t.Errorf("%d calls and %d commits, with the log %s", c.calls.Load(), c.commits.Load(), &f.log)
				}
			})
		})
	}
}

// A silent passes batches on, and does not say whether it rolls back.
type silent struct{ inner mq.BatchDeduper }

func (s silent) Once(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (bool, error) {
	return s.inner.Once(ctx, key, fn, opts...)
}

func (s silent) OnceBatch(ctx context.Context, keys []string, fn func(context.Context, dedup.Batch) error, opts ...dedup.CallOption) (dedup.Batch, error) {
	if s.inner == nil {
		return dedup.Batch{}, io.EOF
	}
	return s.inner.OnceBatch(ctx, keys, fn, opts...)
}

func TestAWrapperThatDoesNotSayRepeatsNothingAfterPartial(t *testing.T) {
	inFlow(t, func(f *flow) {
		f.deduper = silent{f.g}
		f.openBatches(failOn("b", -1, naming(errDeclined)))
		f.add("a b c")
		f.wantBatches("a b c")
		f.wantSettled(mq.Ack, "a c")
		f.wantSettled(mq.DeadLettered, "b")
	})
}

func TestABatchThatAWrapperRefusesIsHeld(t *testing.T) {
	inFlow(t, func(f *flow) {
		f.deduper = silent{}
		f.openBatches(succeed)
		f.add("a b")
		f.Close()
		f.wantSettled(mq.Redeliver, "a b")
	})
}
