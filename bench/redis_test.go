package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/go-redsync/redsync/v4"
	redsyncpool "github.com/go-redsync/redsync/v4/redis/goredis/v9"
	goredis "github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// A redisField has a server of its own, a Guard, and a go-redis client with its defaults.
type redisField struct {
	field
	server *testserver.Redis
	guard  *dedup.Guard
	client *goredis.Client
}

func onRedis(b *testing.B) *redisField {
	server := testserver.StartRedis(b, testserver.Options{})
	client := goredis.NewClient(&goredis.Options{Addr: server.Addr})
	b.Cleanup(func() { _ = client.Close() })
	return &redisField{field{b: b, reset: func() { server.Do("flushall") }}, server, storetest.Open(b, "redis://"+server.Addr), client}
}

func setNX(client goredis.Cmdable) call {
	return func(ctx context.Context, key string) error {
		return expect(client.SetNX(ctx, key, owner(), ttl).Result())
	}
}

func BenchmarkRedisAcquire(b *testing.B) {
	f := onRedis(b)
	f.add("go-redis SetNX", setNX(f.client))
	f.add("Acquire", acquire(f.guard))
	f.add("Acquire, batching=false", acquire(storetest.Open(b, "redis://"+f.server.Addr+"?batching=false")))

	locks := redsync.New(redsyncpool.NewPool(f.client))
	f.add("redsync", func(ctx context.Context, key string) error {
		return locks.NewMutex(key, redsync.WithExpiry(ttl)).TryLockContext(ctx)
	})
	f.contenders = append(f.contenders, contender{"redis-benchmark -P 64", f.limit})
	f.compare()
}

func BenchmarkRedisPipelined(b *testing.B) {
	f := onRedis(b)
	auto, err := f.client.AutoPipeline()
	must(b, err)
	f.add("go-redis AutoPipeline", setNX(auto))

	ru, err := rueidis.NewClient(rueidis.ClientOption{InitAddress: []string{f.server.Addr}, DisableCache: true})
	must(b, err)
	defer ru.Close()
	f.add("rueidis", func(ctx context.Context, key string) error {
		return ru.Do(ctx, ru.B().Set().Key(key).Value(owner()).Nx().Px(ttl).Build()).Error()
	})

	f.add("Acquire", acquire(f.guard))
	f.compare()
}

// limit is what the server can do for a client in C that keeps as many commands in flight.
func (f *redisField) limit(callers int) figures {
	host, port, _ := net.SplitHostPort(f.server.Addr)
	pipeline := min(callers, 64)
	count := min(maxCalls, 1+int(turnLength.Seconds()*30_000)*pipeline)
	out, err := exec.Command("redis-benchmark", strings.Fields(fmt.Sprint("--csv -r 2000000000 -h ", host, " -p ", port, " -P ", pipeline,
		" -c ", callers/pipeline, " -n ", count, " set order-__rand_int__ 0123456789abcdef nx px ", ttl.Milliseconds()))...).Output()
	must(f.b, err)
	// The columns are test, rps, avg, min, p50, p95, p99 and max, and the last line has their values.
	columns := strings.Split(string(out[strings.LastIndex(string(out), `"set `):]), `","`)
	perSecond, err := strconv.ParseFloat(columns[1], 64)
	must(f.b, err)
	p99, err := time.ParseDuration(columns[6] + "ms")
	must(f.b, err)
	return figures{perSecond: perSecond, p99: p99}
}

var recordScript = goredis.NewScript(`if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
return 1`)

// runAndRecord claims a fresh key by hand, runs work, and records result.
func (f *redisField) runAndRecord(ctx context.Context, key string, result []byte, work func() error) error {
	me := owner()
	if err := expect(f.client.SetNX(ctx, key, me, ttl).Result()); err != nil {
		return err
	}
	if err := work(); err != nil {
		return err
	}
	return expect(recordScript.Run(ctx, f.client, []string{key}, me, result, (24 * time.Hour).Milliseconds()).Bool())
}

func BenchmarkRedisFirstDo(b *testing.B) {
	f := onRedis(b)
	f.add("SetNX, then a script", func(ctx context.Context, key string) error {
		return f.runAndRecord(ctx, key, result, func() error { return nil })
	})
	f.add("Do", firstDo(f.guard))
	f.compare()
}

func BenchmarkRedisReplay(b *testing.B) {
	f := onRedis(b)
	f.reset = nil
	done := make([]string, 50_000)
	for i := range done {
		done[i] = fmt.Sprint("order-", i)
		must(b, f.client.Set(b.Context(), done[i], result, 24*time.Hour).Err())
		must(b, firstDo(f.guard)(b.Context(), done[i]))
	}
	f.add("SetNX, then Get", func(ctx context.Context, _ string) error {
		key := done[rand.N(len(done))]
		if won, err := f.client.SetNX(ctx, key, owner(), ttl).Result(); won || err != nil {
			return expect(false, err)
		}
		stored, err := f.client.Get(ctx, key).Bytes()
		return expect(len(stored) == len(result), err)
	})
	f.add("Do", func(ctx context.Context, _ string) error {
		r, err := dedup.Do(ctx, f.guard, done[rand.N(len(done))], produce)
		return expect(r.Replayed && len(r.Value) == len(result), err)
	})
	f.compare()
}

func BenchmarkRedisToken(b *testing.B) {
	f := onRedis(b)
	f.add("Set, then Del", func(ctx context.Context, subject string) error {
		key := subject + owner()
		if err := f.client.Set(ctx, key, "1", ttl).Err(); err != nil {
			return err
		}
		deleted, err := f.client.Del(ctx, key).Result()
		return expect(deleted == 1, err)
	})
	f.add("Issue, then Consume", func(ctx context.Context, subject string) error {
		token, err := f.guard.Issue(ctx, subject)
		if err != nil {
			return err
		}
		return f.guard.Consume(ctx, subject, token)
	})
	f.compare()
}

// BenchmarkRedisAway has a link's delay, under which a pool's size limits the peer.
func BenchmarkRedisAway(b *testing.B) {
	for _, delay := range []time.Duration{time.Millisecond, 5 * time.Millisecond} {
		b.Run(delay.String(), func(b *testing.B) {
			server := testserver.StartRedis(b, testserver.Options{})
			addr := testserver.Away(b, server.Addr, delay)
			client := goredis.NewClient(&goredis.Options{Addr: addr, PoolSize: 200})
			defer client.Close()
			f := field{b: b, reset: func() { server.Do("flushall") }}
			f.add("SetNX, pool of 200", setNX(client))
			f.add("Acquire", acquire(storetest.Open(b, "redis://"+addr)))
			f.compare()
		})
	}
}

// BenchmarkRedisSteps shows what Resumable and each step add to a plain Do.
func BenchmarkRedisSteps(b *testing.B) {
	f := onRedis(b)
	f.add("Do", firstDo(f.guard))
	counted := &countingStore{Store: storetest.OpenStore(b, "redis://"+f.server.Addr)}
	counting := storetest.New(b, counted)
	for _, steps := range []int{0, 1, 3} {
		must(b, resumableDo(counting, steps)(b.Context(), fmt.Sprint("counted-", steps)))
		f.add(fmt.Sprintf("%d steps, %d round trips", steps, counted.calls.Swap(0)), resumableDo(f.guard, steps))
	}
	f.compare()
}
