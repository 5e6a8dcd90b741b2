package redis_test

import (
	"context"
	"errors"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/internal/testserver"
)

// clients opens a store in both ways. A default go-redis client resends commands
// and ignores contexts, which the one behind a URL does not.
var clients = map[string]func(t *testing.T, addr string) backend.Store{
	"from a URL": func(t *testing.T, addr string) backend.Store { return storetest.OpenStore(t, "redis://"+addr) },
	"borrowed": func(t *testing.T, addr string) backend.Store {
		client := goredis.NewClient(&goredis.Options{Addr: addr})
		t.Cleanup(func() { _ = client.Close() })
		return redis.New(client, redis.Options{})
	},
}

func TestLostReplies(t *testing.T) {
	for name, open := range clients {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			proxy := testserver.NewProxy(t, testserver.StartRedis(t, testserver.RedisOptions{}).Addr)
			storetest.LostReplies(t, proxy, open(t, proxy.Addr))
		})
	}
}

func TestOutages(t *testing.T) {
	for name, open := range clients {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testserver.StartRedis(t, testserver.RedisOptions{})
			storetest.Outages(t, server.Server, open(t, server.Addr))
		})
	}
}

func TestFollowsASentinelFailover(t *testing.T) {
	t.Parallel()
	deployment := testserver.StartRedisSentinel(t, testserver.RedisOptions{})
	ctx, g := t.Context(), storetest.Open(t, "redis+sentinel://"+deployment.Hosts()+"/main?timeout=1s")
	once := func() (bool, error) { return g.Once(ctx, "k", func(context.Context) error { return nil }) }
	_, err := once()
	storetest.Must(t, err)
	// The replica has the result once it has a later write.
	deployment.Nodes[0].Do("set", "marker", 1)
	testserver.Eventually(t, "replication", func() error { return deployment.Nodes[1].Admin.Get(ctx, "marker").Err() })

	deployment.Nodes[0].Kill()
	testserver.Eventually(t, "the failover", func() error {
		ran, err := once()
		if ran || (err != nil && !errors.Is(err, dedup.ErrUnavailable)) {
			t.Fatalf("Once = %v, %v", ran, err)
		}
		return err
	})
}

// go-redis reports this with an error that wraps redis.Nil, its word for "no record".
func TestAMasterUnknownToTheSentinelsIsNoWin(t *testing.T) {
	t.Parallel()
	sentinel := testserver.StartRedisSentinel(t, testserver.RedisOptions{}).Sentinels[0]
	client := goredis.NewFailoverClient(&goredis.FailoverOptions{MasterName: "other", SentinelAddrs: []string{sentinel.Addr}})
	defer client.Close()
	if current, err := redis.New(client, redis.Options{}).Create(t.Context(), "k", []byte("v"), time.Hour); err == nil {
		t.Errorf("Create = %q, and no server has it", current)
	}
}
