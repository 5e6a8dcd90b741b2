package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
)

// A waitingCall runs work under a key, or waits for whoever is running it.
type waitingCall func(ctx context.Context, key string, work func()) error

func onceOrWait(_ *testing.B, g *dedup.Guard) waitingCall {
	return func(ctx context.Context, key string, work func()) error {
		return errOf(g.Once(ctx, key, func(context.Context) error { work(); return nil }, dedup.Wait(time.Minute)))
	}
}

func taskOrWait(b *testing.B, g *dedup.Guard) waitingCall {
	var works sync.Map // by key, since a task's input must be data
	task, err := dedup.NewTask(g, "pay", func(_ context.Context, key string) (string, error) {
		work, _ := works.Load(key)
		work.(func())()
		return "paid", nil
	}, dedup.Wait(time.Minute))
	must(b, err)
	return func(ctx context.Context, key string, work func()) error {
		works.Store(key, work)
		return errOf(task.Do(ctx, key, key))
	}
}

// BenchmarkWaitersLateness has one Guard work for about a second on each key, and another Guard wait for it.
// It prints how long after the worker's call the waiter's call returns.
func BenchmarkWaitersLateness(b *testing.B) {
	f := onRedis(b)
	other := storetest.Open(b, "redis://"+f.server.Addr)
	fmt.Printf("\n%-44s %7s %9s %9s\n", b.Name(), "keys", "median", "p90")
	for _, c := range []struct {
		name            string
		callOn          func(*testing.B, *dedup.Guard) waitingCall
		atOnce, repeats int
	}{
		{"Once", onceOrWait, 16, 4},
		{"Task.Do", taskOrWait, 16, 4},
		{"Once", onceOrWait, 1000, 1},
	} {
		f.reset()
		worker, waiter := c.callOn(b, f.guard), c.callOn(b, other)
		late := make([]time.Duration, c.atOnce*c.repeats)
		var wg sync.WaitGroup
		for first := range c.atOnce {
			wg.Go(func() {
				for i := first; i < len(late); i += c.atOnce {
					late[i] = lateness(b, fmt.Sprint("order-", i), worker, waiter)
				}
			})
		}
		wg.Wait()
		slices.Sort(late)
		fmt.Printf("  %-42s %7d %9v %9v\n", c.name, c.atOnce, late[len(late)/2].Round(time.Millisecond), late[len(late)*9/10].Round(time.Millisecond))
	}
}

func lateness(b *testing.B, key string, worker, waiter waitingCall) time.Duration {
	learned := make(chan time.Time)
	wait := func() {
		if err := waiter(b.Context(), key, func() { b.Error("the waiter ran the work") }); err != nil {
			b.Error(err)
		}
		learned <- time.Now()
	}
	err := worker(b.Context(), key, func() {
		go wait()
		time.Sleep(900*time.Millisecond + rand.N(200*time.Millisecond)) // so that no pace of polls fits by luck
	})
	if err != nil {
		b.Error(err)
		return 0
	}
	finished := time.Now()
	return (<-learned).Sub(finished)
}
