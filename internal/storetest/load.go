package storetest

import (
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dedup/dedup"
)

// LiveHeap returns the bytes that this process has allocated, without its garbage.
func LiveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// FloodKeys is how many locks Flood takes.
const FloodKeys = 50_000

// Flood takes a lock on each of many keys.
func Flood(t testing.TB, g *dedup.Guard, ttl time.Duration) {
	const callers = 64
	var next atomic.Int64
	var wg sync.WaitGroup
	for range callers {
		wg.Go(func() {
			for i := next.Add(1); i <= FloodKeys; i = next.Add(1) {
				if _, err := g.Acquire(t.Context(), strconv.FormatInt(i, 10), dedup.TTL(ttl)); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
}
