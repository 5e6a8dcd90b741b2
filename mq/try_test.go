package mq

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
)

// An interrupted batcher calls a function between a batch's claim and its work, where no user's code runs.
type interrupted struct {
	BatchDeduper
	meanwhile func()
}

func (b interrupted) OnceBatch(ctx context.Context, keys []string, fn func(context.Context, dedup.Batch) error, opts ...dedup.CallOption) (dedup.Batch, error) {
	return b.BatchDeduper.OnceBatch(ctx, keys, func(ctx context.Context, batch dedup.Batch) error {
		b.meanwhile()
		return fn(ctx, batch)
	}, opts...)
}

// Its handler would get a context that the shutdown has ended, and might stop halfway.
func TestABatchThatIsClaimedAsShutdownComesDoesNotBegin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, err := NewBatch(storetest.Open(t, "memory://"), func(ctx context.Context, _ []string) error {
			t.Errorf("the handler ran, and its context has the error %v", ctx.Err())
			return nil
		}, Config[string]{Name: "c"})
		storetest.Must(t, err)
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		c.batcher = interrupted{c.batcher, func() { stop(); synctest.Wait() }}
		if v := c.Process(ctx, Delivery[string]{ID: "a"}); v.Action != Redeliver {
			t.Errorf("Process = %v", v)
		}
	})
}
