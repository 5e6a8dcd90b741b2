package redis_test

import (
	"bytes"
	"context"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/goleak"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/conformance"
	"github.com/dedup/dedup/integration/storefaults"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func TestMain(m *testing.M) {
	logging.Disable()
	// After failed dials, this one sleeps for up to a second past Close.
	storetest.Main(m, goleak.IgnoreAnyFunction("github.com/redis/go-redis/v9/internal/pool.(*ConnPool).tryDial"))
}

const (
	slack = 10 * time.Millisecond

	// aclUser has the rights that docs/reference/redis.md lists, and no others.
	aclUser = "user app on >app-secret ~conformance-* ~dedup:* +eval +get +set +del +time +info +select +wait +cluster|slots +cluster|shards +command"
	// aclForEviction has those that it adds for a server that evicts.
	aclForEviction = " +zadd +zrem +zscore +zcard +zrangebyscore +pttl +persist +scan"
	// aclForPatches has those that it recommends for large steps.
	aclForPatches = " +getrange +setrange +pexpire"
	// aclForTasks has those that it adds for tasks.
	aclForTasks = " +sadd +srem +sscan +sismember +zadd +zrem +zscore +pttl"
)

func TestConformance(t *testing.T) {
	secure := func(t *testing.T) (testserver.Options, string) {
		certs := testserver.NewCerts(t)
		return testserver.Options{Password: "p@ss/word", Certs: certs, Config: []string{aclUser + aclForTasks}},
			"?" + certs.TrustParam() + "&" + certs.IdentityParams()
	}
	password := testserver.Options{Password: "p@ss/word"}
	for name, start := range map[string]func(t *testing.T) (url string){
		"standalone": func(t *testing.T) string { return testserver.RedisURL(t) },
		"standalone with password and database": func(t *testing.T) string {
			return "redis://:p%40ss%2Fword@" + testserver.StartRedis(t, password).Addr + "/3"
		},
		"standalone with TLS and ACL user": func(t *testing.T) string {
			opts, params := secure(t)
			return "rediss://app:app-secret@" + testserver.StartRedis(t, opts).Addr + params
		},
		"cluster with password": func(t *testing.T) string {
			return "redis+cluster://:p%40ss%2Fword@" + testserver.StartRedisCluster(t, false, password).Hosts()
		},
		"cluster with TLS and ACL user": func(t *testing.T) string {
			opts, params := secure(t)
			return "rediss+cluster://app:app-secret@" + testserver.StartRedisCluster(t, false, opts).Nodes[0].Addr + params
		},
		"sentinel with password and database": func(t *testing.T) string {
			return "redis+sentinel://:p%40ss%2Fword@" + testserver.StartRedisSentinel(t, password).Hosts() + "/main/3?sentinel_password=p%40ss%2Fword"
		},
		"standalone that evicts, with ACL user": func(t *testing.T) string {
			return "redis://app:app-secret@" + testserver.StartRedis(t, evicting(aclUser+aclForEviction+aclForTasks+aclForPatches)).Addr
		},
		"cluster that evicts, with replicas and ACL user": func(t *testing.T) string {
			return "redis+cluster://app:app-secret@" + testserver.StartRedisCluster(t, true, evicting(aclUser+aclForEviction+aclForTasks)).Hosts()
		},
		"cluster with min_replicas": func(t *testing.T) string {
			return "redis+cluster://" + testserver.StartRedisCluster(t, true, testserver.Options{}).Hosts() + "?min_replicas=1"
		},
		"sentinel with TLS, ACL user and min_replicas": func(t *testing.T) string {
			opts, params := secure(t)
			return "rediss+sentinel://app:app-secret@" + testserver.StartRedisSentinel(t, opts).Hosts() + "/main" + params +
				"&min_replicas=1&sentinel_username=default&sentinel_password=p%40ss%2Fword"
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			conformance.Run(t, storefaults.Config(start(t), slack))
		})
	}
}

func TestConformanceOnAClientThatReadsFromReplicas(t *testing.T) {
	t.Parallel()
	deployment := testserver.StartRedisSentinel(t, testserver.Options{})
	// The replica goes on answering reads, with nothing that is written from now on. Redis 6.0 cannot do that.
	if replica := deployment.Nodes[1]; !replica.IsBefore("6.2") {
		replica.Do("client", "pause", "600000", "write")
	}
	conformance.Run(t, conformance.Config{Slack: slack, Open: func(context.Context) (backend.Store, error) {
		client := goredis.NewFailoverClusterClient(&goredis.FailoverOptions{
			MasterName: testserver.MasterName, SentinelAddrs: strings.Split(deployment.Hosts(), ","), RouteRandomly: true,
		})
		t.Cleanup(func() { _ = client.Close() })
		return redis.New(client, redis.Options{MinReplicas: -1}), nil
	}})
}

func TestCloseLeavesABorrowedClientOpen(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	storetest.Must(t, redis.New(server.Admin, redis.Options{}).Close())
	storetest.Must(t, server.Admin.Ping(t.Context()).Err())
}

func TestFenceSurvivesTheLossOfItsCounterAndAClockStep(t *testing.T) { onBothAges(t, fenceSurvives) }

func fenceSurvives(t *testing.T, server *testserver.Redis, addr string) {
	store, value := redis.New(newClient(t, addr), redis.Options{}), []byte("v")
	fence := func() uint64 {
		_, err := store.Create(t.Context(), "k", value, time.Hour)
		storetest.Must(t, err)
		n, err := store.Fence(t.Context(), "k", value)
		storetest.Must(t, err)
		return n
	}
	first := fence()
	if n, err := store.Fence(t.Context(), "k", []byte("another")); n != 0 || err != nil {
		t.Errorf("one who does not hold the key got %d, %v", n, err)
	}
	server.Do("flushall")
	if second := fence(); second <= first {
		t.Errorf("after FLUSHALL: %d, then %d", first, second)
	}
	// A counter that is ahead is what a clock that stepped back leaves behind.
	ahead := first + 1e9 + 1
	server.Do("set", "k{k}", ahead)
	if a, b := fence(), fence(); a != ahead+1 || b != ahead+2 {
		t.Errorf("after %d: %d and %d", ahead, a, b)
	}
	if ttl := server.Do("ttl", "k{k}").(int64); ttl <= 0 {
		t.Errorf("the counter's TTL is %d", ttl)
	}
}

func TestRoundTrips(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(t *testing.T) *testserver.Redis{
		"alone":    func(t *testing.T) *testserver.Redis { return testserver.StartRedis(t, testserver.Options{}) },
		"evicting": func(t *testing.T) *testserver.Redis { return testserver.StartRedis(t, evicting()) },
		"with a replica": func(t *testing.T) *testserver.Redis {
			return testserver.StartRedisSentinel(t, testserver.Options{}).Nodes[0]
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			roundTrips(t, start(t))
		})
	}
}

func roundTrips(t *testing.T, server *testserver.Redis) {
	proxy := testserver.NewProxy(t, server.Addr)
	var requests atomic.Int32
	// The store's timers name no record.
	namesRecord := regexp.MustCompile(`dedup:[ltd]:`)
	proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
		if namesRecord.Match(chunk) || bytes.Contains(chunk, []byte("dedup:restoring")) {
			requests.Add(1)
		}
		return chunk
	})
	ctx, g := t.Context(), storetest.Open(t, "redis://"+proxy.Addr+"?lock_ttl=1m&timeout=1m")
	// Once it has finished, no scan for older records meets this test's.
	if server.Do("config", "get", "maxmemory").([]any)[1] != "0" {
		awaitProtection(t, server)
	}
	token, err := g.Issue(ctx, "user")
	storetest.Must(t, err)
	do := func() error {
		_, err := dedup.Do(ctx, g, "k", func(context.Context) (int, error) { return 1, nil })
		return err
	}
	for _, call := range []struct {
		name string
		want int
		run  func() error
	}{
		{"a winning Acquire", 1, func() error { _, err := g.Acquire(ctx, "k"); return err }},
		{"Consume", 1, func() error { return g.Consume(ctx, "user", token) }},
		{"a first Do", 2, do},
		{"a replay", 1, do},
	} {
		server.Do("script", "flush")
		before := requests.Load()
		storetest.Must(t, call.run())
		if got := int(requests.Load() - before); got != call.want {
			t.Errorf("%s took %d round trips, want %d", call.name, got, call.want)
		}
	}
}
