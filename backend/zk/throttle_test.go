package zk

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestThrottleAdmitsOneRecordForEachPermit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const waiters = maxPermits + 10
		var admitted atomic.Int32
		want := func(count int32) {
			t.Helper()
			synctest.Wait()
			if got := admitted.Load(); got != count {
				t.Errorf("%d were admitted, want %d", got, count)
			}
		}
		th := newThrottle()
		th.grant(10 * maxPermits) // a quiet time must not pay for a flood
		th.report(0, true)
		for range waiters {
			go func() {
				if th.wait(t.Context()) == nil {
					admitted.Add(1)
				}
			}()
		}
		want(maxPermits)
		th.report(1, true)
		th.report(0, false) // the other is still behind
		th.grant(3)
		want(maxPermits + 3)

		hurried, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := th.wait(hurried); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("without a permit, wait = %v", err)
		}

		th.report(1, false)
		want(waiters)
		if err := th.wait(t.Context()); err != nil {
			t.Errorf("once released, wait = %v", err)
		}
	})
}
