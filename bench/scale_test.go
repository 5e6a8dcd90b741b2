package bench

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// BenchmarkLiveKeys fills a store with locks, and lets them expire. The time at
// each size is that of the calls which doubled the store to it.
func BenchmarkLiveKeys(b *testing.B) {
	const window = 20 * time.Second
	server := testserver.StartRedis(b, testserver.Options{})
	for _, store := range []struct {
		name, url string
		inUse     func() float64
	}{
		{"memory", "memory://", func() float64 { return float64(storetest.LiveHeap()) }},
		{"Redis", "redis://" + server.Addr, server.MemoryInUse},
	} {
		g := storetest.Open(b, store.url, dedup.WithLockTTL(window))
		empty, began, live := store.inUse(), time.Now(), 0
		for _, size := range []int{100_000, 200_000, 400_000, 1_000_000} {
			fill(b, g, live, size/2)
			took := fill(b, g, max(live, size/2), size)
			fmt.Printf("%-6s %9d keys: %5d ns for each call, %3.0f B for each key\n",
				store.name, size, int(took)/(size-max(live, size/2)), (store.inUse()-empty)/float64(size))
			live = size
		}
		if time.Since(began) > window {
			b.Fatal("the first locks expired before the last were taken")
		}
		time.Sleep(window + 10*time.Second)
		fmt.Printf("%-6s 10 s after expiry: %.0f KiB more than when empty\n", store.name, (store.inUse()-empty)/1024)
	}
}

func fill(b *testing.B, g *dedup.Guard, from, to int) time.Duration {
	var next atomic.Int64
	var wg sync.WaitGroup
	next.Store(int64(from))
	began := time.Now()
	for range 64 {
		wg.Go(func() {
			for i := next.Add(1); i <= int64(to); i = next.Add(1) {
				if _, err := g.Acquire(context.Background(), strconv.FormatInt(i, 10)); err != nil {
					b.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
	return time.Since(began)
}

// BenchmarkWaiters counts what 1,000 waiters on one key ask of Redis while its work runs for 5 s.
func BenchmarkWaiters(b *testing.B) {
	f := onRedis(b)
	var wg sync.WaitGroup
	must(b, errOf(storetest.Open(b, "redis://"+f.server.Addr).Once(b.Context(), "k", func(context.Context) error {
		f.server.Do("config", "resetstat")
		for range 1000 {
			wg.Go(func() {
				if ran, err := f.guard.Once(b.Context(), "k", storetest.Nothing, dedup.Wait(time.Minute)); ran || err != nil {
					b.Errorf("Once = %v, %v", ran, err)
				}
			})
		}
		time.Sleep(5 * time.Second)
		return nil
	})))
	wg.Wait()
	stats := fmt.Sprint(f.server.Do("info", "commandstats"))
	fmt.Println("1,000 waiters for 5 s:", regexp.MustCompile(`(set|eval):calls=\d+`).FindAllString(stats, -1))
}

// BenchmarkHotKey has 10,000 callers ask for one key, and for a key each.
func BenchmarkHotKey(b *testing.B) {
	f := onRedis(b)
	for _, hot := range []bool{false, true} {
		got := measure(b, 10_000, func(ctx context.Context, key string) error {
			if hot {
				key = "hot"
			}
			if _, err := f.guard.Acquire(ctx, key); !errors.Is(err, dedup.ErrDuplicate) {
				return err
			}
			return nil
		})
		fmt.Printf("one key: %-5v %7.0f calls/s, p99 %v\n", hot, got.perSecond, got.p99.Round(time.Millisecond))
	}
}
