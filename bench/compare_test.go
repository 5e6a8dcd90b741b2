package bench

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

var (
	callerCounts = flag.String("callers", "1,8,64,256", "the numbers of concurrent callers")
	rounds       = flag.Int("rounds", 5, "how many turns each contender gets")
	turnLength   = flag.Duration("turn", 250*time.Millisecond, "how long one turn lasts")
	only         = flag.String("only", "", "if set, the name of the one contender to run, for a profile")
	ratioFile    = flag.String("ratios", "", "a file to which the ratios are added, for the chart")
)

const (
	// ttl outlasts a turn, so that nobody is slowed by expiry.
	ttl = time.Minute
	// maxCalls limits a turn, and keeps the memory store under its limit.
	maxCalls = 1_000_000
	// Reading the clock for every call would slow the fastest contenders.
	timeEvery = 16
)

// A call does one unit of work on a key, and fails unless that had the expected outcome.
type call func(ctx context.Context, key string) error

type contender struct {
	name string
	turn func(callers int) figures
}

type figures struct {
	perSecond float64
	cpu       time.Duration // of the client and the servers together, for each call
	p99       time.Duration
	allocs    float64 // in the whole process, for each call
}

// A field is one kind of work. Its first contender is the yardstick.
type field struct {
	b          *testing.B
	contenders []contender
	reset      func() // before each turn, unless nil
	// mostCallers, unless 0, leaves out the runs with more callers, which large inputs and pure computation do not need.
	mostCallers int
}

func (f *field) add(name string, work call) {
	f.contenders = append(f.contenders, contender{name, func(callers int) figures { return measure(f.b, callers, work) }})
}

// compare gives the contenders turns one after another, so that a change in the
// machine's speed hits all alike, and prints medians over the rounds.
func (f *field) compare() {
	if *only != "" {
		f.contenders = slices.DeleteFunc(f.contenders, func(c contender) bool { return c.name != *only })
	}
	fmt.Printf("\n%-44s %7s %9s %s %9s %7s\n", f.b.Name(), "callers", "calls/s", ratioColumns, "p99", "allocs")
	for text := range strings.SplitSeq(*callerCounts, ",") {
		callers, err := strconv.Atoi(text)
		if err != nil || callers < 1 {
			f.b.Fatalf("-callers has %q", text)
		}
		if f.mostCallers != 0 && callers > f.mostCallers {
			continue
		}
		turns := make([][]figures, len(f.contenders))
		for round := range 1 + *rounds {
			for i := range f.contenders {
				i = (i + round) % len(f.contenders)
				if f.reset != nil {
					f.reset()
				}
				if got := f.contenders[i].turn(callers); round > 0 { // the first warms up
					turns[i] = append(turns[i], got)
				}
			}
		}
		for i, c := range f.contenders {
			ratio := ratioOf(turns[i], turns[0])
			f.note(c.name, callers, ratio.rate)
			fmt.Printf("  %-42s %7d %9.0f %v %9v %7.1f\n", c.name, callers,
				median(turns[i], func(f figures) float64 { return f.perSecond }), ratio,
				median(turns[i], func(f figures) time.Duration { return f.p99 }).Round(100*time.Nanosecond),
				median(turns[i], func(f figures) float64 { return f.allocs }))
		}
	}
}

// A ratio compares a contender with the yardstick, round by round. Above 1, the contender is the better one.
type ratio struct {
	rate, lowest, highest float64       // of the contender's rate over the yardstick's
	cpu                   time.Duration // the contender's own
	thrift                float64       // the yardstick's CPU time over the contender's
}

// ratioColumns is the heading of what a ratio prints.
const ratioColumns = "  ratio         range       CPU CPU ratio"

func ratioOf(turns, yardstick []figures) ratio {
	var rates, thrifts []float64
	for round, got := range turns {
		rates = append(rates, got.perSecond/yardstick[round].perSecond)
		thrifts = append(thrifts, float64(yardstick[round].cpu)/float64(got.cpu))
	}
	itself := func(r float64) float64 { return r }
	return ratio{
		rate: median(rates, itself), lowest: slices.Min(rates), highest: slices.Max(rates),
		cpu: median(turns, func(f figures) time.Duration { return f.cpu }), thrift: median(thrifts, itself),
	}
}

func (r ratio) String() string {
	rates := fmt.Sprintf("%6.2f× %6.2f–%-6.2f", r.rate, r.lowest, r.highest)
	if r.cpu == 0 {
		return fmt.Sprintf("%s %9s %9s", rates, "-", "-")
	}
	return fmt.Sprintf("%s %7.1fµs %8.2f×", rates, float64(r.cpu)/float64(time.Microsecond), r.thrift)
}

// note adds a line of JSON to the file that the chart is drawn from.
func (f *field) note(contender string, callers int, ratio float64) {
	if *ratioFile == "" {
		return
	}
	file, err := os.OpenFile(*ratioFile, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
	must(f.b, err)
	line := map[string]any{"Benchmark": f.b.Name(), "Contender": contender, "Callers": callers, "Ratio": ratio}
	must(f.b, errors.Join(json.NewEncoder(file).Encode(line), file.Close()))
}

func median[T any, N cmp.Ordered](all []T, of func(T) N) N {
	sorted := slices.SortedFunc(slices.Values(all), func(a, b T) int { return cmp.Compare(of(a), of(b)) })
	return of(sorted[len(sorted)/2])
}

var turnsTaken int

// measure has each caller make one call after another, on keys that nobody has used.
// Their contexts can be cancelled, as a request's can.
func measure(b *testing.B, callers int, work call) figures {
	var (
		wg            sync.WaitGroup
		over          atomic.Bool
		mu            sync.Mutex
		total         int
		latencies     []time.Duration
		before, after runtime.MemStats
	)
	turnsTaken++
	runtime.GC()
	cpuBefore := readCPU()
	runtime.ReadMemStats(&before)
	began := time.Now()
	defer time.AfterFunc(*turnLength, func() { over.Store(true) }).Stop()
	for caller := range callers {
		wg.Go(func() {
			ctx, cancel := context.WithCancel(context.Background())
			defer cancel()
			prefix := fmt.Appendf(make([]byte, 0, 64), "order-%d-%d-", turnsTaken, caller)
			var timed []time.Duration
			calls := 0
			for ; calls < maxCalls/callers && (calls == 0 || !over.Load()); calls++ {
				var start time.Time
				if (caller+calls)%timeEvery == 0 {
					start = time.Now()
				}
				if err := work(ctx, string(strconv.AppendInt(prefix, int64(calls), 10))); err != nil {
					b.Error(err)
					return
				}
				if !start.IsZero() {
					timed = append(timed, time.Since(start))
				}
			}
			mu.Lock()
			defer mu.Unlock()
			total, latencies = total+calls, append(latencies, timed...)
		})
	}
	wg.Wait()
	elapsed := time.Since(began)
	runtime.ReadMemStats(&after)
	cpu := readCPU().since(cpuBefore)
	if b.Failed() {
		b.FailNow()
	}
	slices.Sort(latencies)
	return figures{
		perSecond: float64(total) / elapsed.Seconds(),
		cpu:       cpu / time.Duration(total),
		p99:       latencies[len(latencies)*99/100],
		allocs:    float64(after.Mallocs-before.Mallocs) / float64(total),
	}
}
