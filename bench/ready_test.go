package bench

import (
	"context"
	"testing"
)

// Calls of Ready that overlap share a probe, so only the row of one caller shows what a probe costs.
func BenchmarkRedisReady(b *testing.B) {
	f := onRedis(b)
	f.add("go-redis Set and Del", func(ctx context.Context, key string) error {
		if err := f.client.Set(ctx, key, "probe", ttl).Err(); err != nil {
			return err
		}
		return f.client.Del(ctx, key).Err()
	})
	f.add("Ready", func(ctx context.Context, _ string) error { return f.guard.Ready(ctx) })
	f.compare()
}
