package testserver

import (
	"context"
	"crypto/rand"
	"strings"
	"sync"
	"testing"
	"time"
)

// cacheEntry is large, so that few writes fill a server.
var cacheEntry = strings.Repeat("c", 64<<10)

// Flood writes as a cache does, until the server has evicted that many more keys.
func (r *Redis) Flood(evictions int) {
	r.t.Helper()
	for enough := r.Evicted() + evictions; r.Evicted() < enough; {
		for range 16 {
			r.Do("set", "cache:"+rand.Text(), cacheEntry, "ex", 3600)
		}
	}
}

// Evicted returns how many keys the server has evicted since it started.
func (r *Redis) Evicted() int { r.t.Helper(); return r.Stat("evicted_keys") }

// KeepFull fills the first of nodes, and then writes to whichever is the primary until the test ends.
func KeepFull(t testing.TB, nodes ...*Redis) {
	t.Helper()
	nodes[0].Flood(1)
	var wg sync.WaitGroup
	t.Cleanup(wg.Wait)
	for _, r := range nodes {
		wg.Go(func() {
			for ; t.Context().Err() == nil; time.Sleep(50 * time.Millisecond) {
				// This fails on a replica, and on a server that is down.
				r.Admin.Set(context.Background(), "cache:"+rand.Text(), cacheEntry, time.Hour)
			}
		})
	}
}
