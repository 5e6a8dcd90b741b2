package redis_test

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// A load makes first calls of Do, with results of 128 bytes.
type load struct {
	*dedup.Guard
	keys atomic.Int64
}

func (l *load) run(b *testing.B, callers int, calls int64) time.Duration {
	began, last := time.Now(), l.keys.Load()+calls
	var wg sync.WaitGroup
	for range callers {
		wg.Go(func() {
			for key := l.keys.Add(1); key <= last; key = l.keys.Add(1) {
				result, err := dedup.Do(context.Background(), l.Guard, strconv.FormatInt(key, 10), func(context.Context) ([]byte, error) { return make([]byte, 128), nil })
				if err != nil || result.RecordErr != nil {
					b.Error(err, result.RecordErr)
					return
				}
			}
		})
	}
	wg.Wait()
	return time.Since(began)
}

// BenchmarkDefaults compares each protection with the same server without it. The two take turns.
func BenchmarkDefaults(b *testing.B) {
	alone := func(b *testing.B) *testserver.Redis { return testserver.StartRedis(b, testserver.Options{}) }
	full := func(b *testing.B) *testserver.Redis { return testserver.StartRedis(b, evicting("maxmemory 2gb")) }
	paired := func(b *testing.B) *testserver.Redis {
		primary, _ := startPair(b, testserver.Options{})
		return primary
	}
	for _, c := range []struct {
		name, off string
		start     func(*testing.B) *testserver.Redis
	}{
		{"restoring", "restore_mb=0", alone},
		{"index", "allow_eviction=true", full},
		{"replica", "min_replicas=0", paired},
	} {
		for callers, calls := range map[int]int64{1: 2000, 64: 30_000} {
			b.Run(fmt.Sprint(c.name, "/", callers), func(b *testing.B) {
				server := c.start(b)
				with := &load{Guard: storetest.Open(b, "redis://"+server.Addr+"?namespace=incl")}
				without := &load{Guard: storetest.Open(b, "redis://"+server.Addr+"?namespace=excl&"+c.off)}
				const rounds = 10
				took, grew := map[*load]float64{}, map[*load]float64{}
				for range rounds {
					for _, l := range []*load{with, without} {
						before := server.MemoryInUse()
						took[l] += l.run(b, callers, calls).Seconds()
						grew[l] += server.MemoryInUse() - before
					}
				}
				b.ReportMetric(took[without]/took[with], "rate-ratio")
				b.ReportMetric(float64(rounds*calls)/took[with], "calls/s")
				b.ReportMetric((grew[with]-grew[without])/float64(rounds*calls), "more-B/record")
			})
		}
	}
}

// BenchmarkRestoration restores a full log.
func BenchmarkRestoration(b *testing.B) {
	server := testserver.StartRedis(b, testserver.Options{})
	var options []dedup.Option
	losses := lossesOf(&options)
	l := &load{Guard: storetest.Open(b, "redis://"+server.Addr, options...)}
	before := storetest.LiveHeap()
	l.run(b, 64, 200_000)
	b.ReportMetric(float64(storetest.LiveHeap()-before)/(1<<20), "heap-MiB")
	restart(server)
	b.ReportMetric((<-losses).Duration.Seconds(), "seconds")
	b.ReportMetric(float64(server.Do("dbsize").(int64)), "records")
}
