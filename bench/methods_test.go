package bench

import (
	"context"
	"net/url"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/dedupotel"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

var (
	releaseScript = goredis.NewScript(`if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('DEL', KEYS[1])`)
	extendScript = goredis.NewScript(`if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('PEXPIRE', KEYS[1], ARGV[2])`)
)

// inOrder makes the calls one after another on one key.
func inOrder(calls ...call) call {
	return func(ctx context.Context, key string) error {
		for _, next := range calls {
			if err := next(ctx, key); err != nil {
				return err
			}
		}
		return nil
	}
}

// BenchmarkRedisMethods has the Guard's other methods, each beside the commands that people would write for it.
func BenchmarkRedisMethods(b *testing.B) {
	for _, method := range []struct {
		name string
		pair func(f *redisField) (byHand, ours call)
	}{
		{"Extend and Release", extendAndRelease},
		{"KeepAlive and Fence", keepAliveAndFence},
		{"Transition", transitions},
		{"Peek", peek},
		{"Do and Forget", doAndForget},
		{"Do with dedupotel", doWithMetrics},
		{"Do during a move", doDuringAMove},
	} {
		b.Run(method.name, func(b *testing.B) {
			f := onRedis(b)
			f.mostCallers = 8
			byHand, ours := method.pair(f)
			f.add("by hand", byHand)
			f.add("Guard", ours)
			f.compare()
		})
	}
}

// holding takes a lock by hand, uses it, and releases it.
func holding(client *goredis.Client, use func(ctx context.Context, key, me string) error) call {
	return func(ctx context.Context, key string) error {
		me := owner()
		if err := expect(client.SetNX(ctx, key, me, ttl).Result()); err != nil {
			return err
		}
		if err := use(ctx, key, me); err != nil {
			return err
		}
		return expect(releaseScript.Run(ctx, client, []string{key}, me).Bool())
	}
}

// holdingLock does the same through a Guard.
func holdingLock(g *dedup.Guard, use func(context.Context, *dedup.Lock) error) call {
	return func(ctx context.Context, key string) error {
		lock, err := g.Acquire(ctx, key)
		if err != nil {
			return err
		}
		if err := use(ctx, lock); err != nil {
			return err
		}
		return lock.Release(ctx)
	}
}

func extendAndRelease(f *redisField) (byHand, ours call) {
	byHand = holding(f.client, func(ctx context.Context, key, me string) error {
		return expect(extendScript.Run(ctx, f.client, []string{key}, me, ttl.Milliseconds()).Bool())
	})
	return byHand, holdingLock(f.guard, func(ctx context.Context, lock *dedup.Lock) error { return lock.Extend(ctx, ttl) })
}

func keepAliveAndFence(f *redisField) (byHand, ours call) {
	byHand = holding(f.client, func(ctx context.Context, key, me string) error {
		renewal := time.AfterFunc(ttl/3, func() { extendScript.Run(ctx, f.client, []string{key}, me, ttl.Milliseconds()) })
		defer renewal.Stop()
		return f.client.Incr(ctx, "fence").Err()
	})
	return byHand, holdingLock(f.guard, func(ctx context.Context, lock *dedup.Lock) error {
		held, stop := lock.KeepAlive(ctx)
		defer stop()
		return errOf(dedup.Fence(held))
	})
}

func transitions(f *redisField) (byHand, ours call) {
	byHand = inOrder(
		func(ctx context.Context, key string) error {
			return expect(f.client.SetNX(ctx, key, "placed", ttl).Result())
		},
		func(ctx context.Context, key string) error {
			return expect(recordScript.Run(ctx, f.client, []string{key}, "placed", "paid", ttl.Milliseconds()).Bool())
		})
	ours = inOrder(
		func(ctx context.Context, key string) error { return f.guard.Transition(ctx, key, "", "placed") },
		func(ctx context.Context, key string) error { return f.guard.Transition(ctx, key, "placed", "paid") })
	return byHand, ours
}

func peek(f *redisField) (byHand, ours call) {
	f.reset = nil
	must(f.b, f.client.Set(f.b.Context(), "done", result, time.Hour).Err())
	must(f.b, firstDo(f.guard)(f.b.Context(), "done"))
	byHand = func(ctx context.Context, _ string) error {
		stored, err := f.client.Get(ctx, "done").Bytes()
		return expect(len(stored) == len(result), err)
	}
	return byHand, func(ctx context.Context, _ string) error {
		progress, err := dedup.Peek[[]byte](ctx, f.guard, "done")
		return expect(len(progress.Value) == len(result), err)
	}
}

func doByHand(client *goredis.Client) call {
	return func(ctx context.Context, key string) error {
		_, isReplay, err := answerOnce(ctx, client, key, nil, func() ([]byte, error) { return result, nil })
		return expect(!isReplay, err)
	}
}

func doAndForget(f *redisField) (byHand, ours call) {
	forget := func(ctx context.Context, key string) error { return f.client.Del(ctx, key).Err() }
	return inOrder(doByHand(f.client), forget), inOrder(firstDo(f.guard), f.guard.Forget)
}

func doWithMetrics(f *redisField) (byHand, ours call) {
	meters := sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
	durations, err := meters.Meter("app").Float64Histogram("duration")
	must(f.b, err)
	do := doByHand(f.client)
	byHand = func(ctx context.Context, key string) error {
		began := time.Now()
		err := do(ctx, key)
		durations.Record(ctx, time.Since(began).Seconds())
		return err
	}
	observer, err := dedupotel.NewObserver(dedupotel.Options{MeterProvider: meters})
	must(f.b, err)
	return byHand, firstDo(storetest.Open(f.b, "redis://"+f.server.Addr, dedup.WithObserver(observer)))
}

func doDuringAMove(f *redisField) (byHand, ours call) {
	old := testserver.StartRedis(f.b, testserver.Options{})
	oldClient := goredis.NewClient(&goredis.Options{Addr: old.Addr})
	f.b.Cleanup(func() { _ = oldClient.Close() })
	f.reset = func() {
		old.Do("flushall")
		f.server.Do("flushall")
	}
	moving := storetest.Open(f.b, "redis://"+f.server.Addr+"?previous="+url.QueryEscape("redis://"+old.Addr))
	return inOrder(doByHand(oldClient), doByHand(f.client)), firstDo(moving)
}
