package bench

import (
	"context"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/dedup/dedup"
)

// setNXDeduper is the hand-written way to run work once: SETNX, and then a script that records it.
// It takes a key that is in flight for done, which spares it a read, and would lose a message if that work failed.
type setNXDeduper struct{ client *redis.Client }

func newSetNXDeduper(b *testing.B, client *redis.Client) setNXDeduper {
	must(b, recordScript.Load(b.Context(), client).Err())
	return setNXDeduper{client}
}

func (d setNXDeduper) once(ctx context.Context, key string, work func() error) error {
	me := owner()
	won, err := d.client.SetNX(ctx, key, me, ttl).Result()
	if err != nil || !won {
		return err
	}
	if err := work(); err != nil {
		return err
	}
	return expect(recordScript.Run(ctx, d.client, []string{key}, me, "done", (24 * time.Hour).Milliseconds()).Bool())
}

// onceBatch has one pipeline for the claims, and one for the records. work is told how many keys were won.
func (d setNXDeduper) onceBatch(ctx context.Context, keys []string, work func(won int) error) error {
	me := owner()
	pipeline := d.client.Pipeline()
	claims := make([]*redis.BoolCmd, len(keys))
	for i, key := range keys {
		claims[i] = pipeline.SetNX(ctx, key, me, ttl)
	}
	if _, err := pipeline.Exec(ctx); err != nil {
		return err
	}
	for i, claim := range claims {
		if claim.Val() {
			recordScript.EvalSha(ctx, pipeline, keys[i:i+1], me, "done", (24 * time.Hour).Milliseconds())
		}
	}
	if pipeline.Len() == 0 {
		return nil
	}
	if err := work(pipeline.Len()); err != nil {
		return err
	}
	return errOf(pipeline.Exec(ctx))
}

// BenchmarkRedisOnceBatch counts a whole batch as one call.
func BenchmarkRedisOnceBatch(b *testing.B) {
	for _, size := range []int{10, 500, 5000} {
		b.Run(strconv.Itoa(size), func(b *testing.B) {
			f := onRedis(b)
			f.mostCallers = 1
			byHand := newSetNXDeduper(b, f.client)
			keysOf := func(prefix string) []string {
				keys := make([]string, size)
				for i := range keys {
					keys[i] = fmt.Sprint(prefix, "-", i)
				}
				return keys
			}
			f.add("SetNX, then a script, pipelined", func(ctx context.Context, prefix string) error {
				return byHand.onceBatch(ctx, keysOf(prefix), func(won int) error { return expect(won == size, nil) })
			})
			f.add("OnceBatch", func(ctx context.Context, prefix string) error {
				batch, err := f.guard.OnceBatch(ctx, keysOf(prefix), func(context.Context, dedup.Batch) error { return nil })
				return expect(len(batch.First) == size, err)
			})
			f.compare()
		})
	}
}

func BenchmarkRedisOnce(b *testing.B) {
	f := onRedis(b)
	f.mostCallers = 1
	byHand := newSetNXDeduper(b, f.client)
	f.add("SetNX, then a script", func(ctx context.Context, key string) error {
		return byHand.once(ctx, key, func() error { return nil })
	})
	f.add("Once", func(ctx context.Context, key string) error {
		return expect(f.guard.Once(ctx, key, func(context.Context) error { return nil }))
	})
	f.compare()
}
