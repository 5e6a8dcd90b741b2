package storetest

import (
	"context"
	"crypto/rand"
	"errors"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/testserver"
)

// NoQuorum checks that calls fail closed while two of three servers are gone,
// that they pile up nothing, and that the same Guard works again afterwards.
// It measures the whole process, so its test must not be parallel.
func NoQuorum(t *testing.T, cluster *testserver.Cluster, url string) {
	const (
		// Up to 1,024 abandoned claims, at two goroutines each, and what the client holds.
		maxGoroutines = 3500
		maxGrowth     = 16 << 20
	)
	g := New(t, OpenStore(t, url), dedup.WithTimeout(timeout))
	Recovers(t, g)
	goroutines := runtime.NumGoroutine()

	// One server refuses connections, one is silent, and one is alone.
	dead, frozen := cluster.Servers[0], cluster.Servers[1]
	dead.Kill()
	frozen.Freeze()
	failsClosed(t, g)
	var heaps []int64
	for range 3 {
		calls := impatientCalls(t, g, 5*time.Second)
		// On a busy machine one sample also has what is cancelled and only needs a
		// CPU to end, and what was allocated while the collector ran.
		heap, extra := int64(math.MaxInt64), math.MaxInt
		for range 4 {
			heap, extra = min(heap, LiveHeap()), min(extra, runtime.NumGoroutine()-goroutines)
			time.Sleep(100 * time.Millisecond)
		}
		heaps = append(heaps, heap)
		t.Logf("after %d more calls: %d more goroutines, %d KiB of heap", calls, extra, heap>>10)
		if extra > maxGoroutines || heap-heaps[0] > maxGrowth {
			t.Error("that is not bounded")
		}
	}
	failsClosed(t, g)

	dead.Start()
	Recovers(t, g) // with one server still frozen
	frozen.Thaw()
}

// impatientCalls makes calls that give up after 5 ms, and counts them.
func impatientCalls(t *testing.T, g *dedup.Guard, lasting time.Duration) int64 {
	var calls atomic.Int64
	var wg sync.WaitGroup
	for range 32 {
		wg.Go(func() {
			for end := time.Now().Add(lasting); time.Now().Before(end); calls.Add(1) {
				ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
				_, err := g.Acquire(ctx, rand.Text())
				cancel()
				if !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, dedup.ErrUnavailable) {
					t.Errorf("Acquire = %v", err)
					return
				}
			}
		})
	}
	wg.Wait()
	return calls.Load()
}
