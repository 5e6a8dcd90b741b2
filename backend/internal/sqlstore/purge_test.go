package sqlstore

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestPurgeGoesOnFromItsPositionAndWidens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type call struct{ from, width int }
		calls := make(chan call, 100)
		stop := StartPurger(func(_ context.Context, from, width int) (int, bool) {
			calls <- call{from, width}
			time.Sleep(widenAfter)
			return from + 1, from < 5
		})
		defer stop()
		// The last is the first step of the next purge.
		want := []call{{0, 1}, {1, 2}, {2, 3}, {3, 4}, {4, 5}, {5, 5}, {0, 1}}
		var got []call
		for range want {
			got = append(got, <-calls)
		}
		if !slices.Equal(got, want) {
			t.Errorf("the steps were %v, want %v", got, want)
		}
	})
}

func TestFitWidthLeavesHalfOfThePool(t *testing.T) {
	for poolSize, want := range map[int]int{0: 5, 1: 1, 2: 1, 3: 1, 4: 2, 10: 5, 100: 5} {
		if got := FitWidth(5, poolSize); got != want {
			t.Errorf("in a pool of %d: %d, want %d", poolSize, got, want)
		}
	}
}
