package lease

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/record"
)

func TestReleaseCancelsTheWorkBeforeItFreesTheKey(t *testing.T) {
	withStores(t, 2, func(f *fixture) {
		l := f.win()
		work, _ := l.Keep(f.ctx)
		f.store.each(func(dispatch.Kind) fault {
			if work.Err() == nil {
				f.Error("the store was called while the work ran")
			}
			return fault{}
		})
		f.wantErr(l.Release(f.ctx), nil)
		f.wantTags(0, 0)
		if errors.Is(context.Cause(work), ErrLost) || f.losses.Load() > 0 {
			f.Error("the release counted as a loss")
		}
		late, _ := l.Keep(f.ctx)
		f.wantErr(context.Cause(late), ErrLost)
	})
}

func TestABatchThatLosesOneLeaseKeepsTheOthers(t *testing.T) {
	withOneStore(t, func(f *fixture) {
		claims := f.ClaimAll(f.ctx, []string{"lost", key}, terms)
		work, k := KeepAll(f.ctx, []*Lease{f.mustWin(claims[0]), f.mustWin(claims[1])})
		defer k.Stop()
		f.store.drop("lost")
		time.Sleep(10 * ttl)
		f.wantErr(context.Cause(work), ErrLost)
		f.wantTags(record.Claim)
	})
}

func TestCloseCancelsWorkWhoseKeeperIsIdle(t *testing.T) {
	withOneStore(t, func(f *fixture) {
		work, k := f.win().Keep(f.ctx)
		defer k.Stop()
		f.wantErr(f.Close(func() error { return nil }), nil)
		f.wantErr(context.Cause(work), errClosing)
	})
}

func TestUpkeepEndsWithTheHoldInTheNewStore(t *testing.T) {
	withStores(t, 2, func(f *fixture) {
		_, k := f.win().Keep(f.ctx)
		defer k.Stop()
		var calls atomic.Int64
		k.AfterEachRenewal(func(context.Context) { calls.Add(1) })
		time.Sleep(ttl / 2)
		f.store.drop(key)
		time.Sleep(10 * ttl)
		if calls.Load() != 1 {
			f.Errorf("the upkeep ran %d times", calls.Load())
		}
	})
}

func TestAKeeperWithNothingLeftToKeepEndsItself(t *testing.T) {
	withOneStore(t, func(f *fixture) {
		_, k := f.win().Keep(f.ctx)
		running := make(chan context.Context, 1)
		k.AfterEachRenewal(func(ctx context.Context) { running <- ctx })
		ctx := <-running
		f.store.drop(key)
		time.Sleep(2 * ttl)
		f.wantErr(ctx.Err(), context.Canceled)
	})
}

func TestReleaseLaterCancelsTheWorkAtOnceAndCloseWaitsForTheRest(t *testing.T) {
	withOneStore(t, func(f *fixture) {
		l := f.win()
		work, _ := l.Keep(f.ctx)
		f.store.next(dispatch.Delete, fault{there: time.Second})
		caller, hangUp := context.WithCancel(f.ctx)
		hangUp()
		l.ReleaseLater(caller)
		f.wantErr(work.Err(), context.Canceled)
		f.wantTags(record.Claim)
		f.wantErr(f.Close(f.store.Close), nil)
		if applied := f.store.history(); !slices.Contains(applied, dispatch.Delete) {
			f.Errorf("by the end of Close, the store has applied %v", applied)
		}
	})
}
