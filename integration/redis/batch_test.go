package redis_test

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/storetest"
)

func sendOf(t *testing.T, url string) batchtest.Send {
	return batchtest.To(storetest.OpenStore(t, url))
}

func TestABatchActsInOrder(t *testing.T) {
	t.Parallel()
	send := sendOf(t, testserver.RedisURL(t))
	batchtest.ActsInOrder(t, send)
	batchtest.PatchesActInOrder(t, send)
}

func TestABatchActsInOrderOnAnOldServer(t *testing.T) {
	t.Parallel()
	addr, old := ageable(t, testserver.StartRedis(t, testserver.Options{}))
	old.Store(true)
	send := sendOf(t, "redis://"+addr)
	batchtest.ActsInOrder(t, send)
	batchtest.PatchesActInOrder(t, send)
}

func TestOneBadCallFailsNoOther(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedisSentinel(t, testserver.Options{Config: []string{aclUser}}).Nodes[0]
	server.Do("lpush", "dedup:list", "item")
	for _, params := range []string{"", "?min_replicas=1"} {
		send := sendOf(t, "redis://app:app-secret@"+server.Addr+params)
		for _, bad := range []string{"dedup:list", "forbidden"} {
			for _, kind := range []dispatch.Kind{dispatch.Create, dispatch.Swap, dispatch.Delete, dispatch.Get} {
				server.Do("mset", "dedup:a", "old", "dedup:b", "other")
				server.Do("del", "dedup:c")
				calls := send(t.Context(), batchtest.Op(kind, bad),
					batchtest.Op(dispatch.Swap, "dedup:a"), batchtest.Op(dispatch.Swap, "dedup:b"), batchtest.Op(dispatch.Create, "dedup:c"))
				if got := batchtest.Outcomes(calls); !slices.Equal(got, []string{"failed", "new", "other", "new"}) {
					t.Errorf("beside a call of kind %d on %s%s: %q", kind, bad, params, got)
				}
			}
		}
	}
}

func TestADeleteInABatchNeedsNoReplica(t *testing.T) {
	t.Parallel()
	client := goredis.NewClient(&goredis.Options{Addr: testserver.StartRedis(t, testserver.Options{}).Addr})
	defer client.Close()
	calls := batchtest.To(redis.New(client, redis.Options{MinReplicas: 1}))(t.Context(), batchtest.Op(dispatch.Delete, "a"), batchtest.Op(dispatch.Create, "b"))
	if got := batchtest.Outcomes(calls); !slices.Equal(got, []string{"", "failed"}) {
		t.Errorf("a Delete and a Create gave %q", got)
	}
}

func TestTimesOutOnAClientThatSetsNoDeadlines(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	client := goredis.NewClient(&goredis.Options{Addr: server.Addr, ContextTimeoutEnabled: true, ReadTimeout: -2, WriteTimeout: -2})
	defer client.Close()
	g := storetest.New(t, redis.New(client, redis.Options{}), dedup.WithTimeout(200*time.Millisecond))
	server.Freeze()
	defer time.AfterFunc(time.Minute, func() { t.Error("Ping hangs"); server.Thaw() }).Stop()
	if err := g.Ping(context.Background()); !errors.Is(err, dedup.ErrUnavailable) {
		t.Errorf("Ping = %v", err)
	}
}

func TestJammed(t *testing.T) {
	t.Parallel()
	proxy := testserver.NewProxy(t, testserver.StartRedis(t, testserver.Options{}).Addr)
	batchtest.Jammed(t, 8, func(inspect func([]byte)) backend.Store {
		proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte { inspect(chunk); return chunk })
		client := goredis.NewClient(&goredis.Options{Addr: proxy.Addr, ReadTimeout: -1})
		t.Cleanup(func() { _ = client.Close() })
		return redis.New(client, redis.Options{})
	})
}

func TestConcurrentCallsShareRoundTripsUnlessToldNotTo(t *testing.T) {
	t.Parallel()
	const callers = 100
	proxy := testserver.NewProxy(t, testserver.StartRedis(t, testserver.Options{}).Addr)
	var requests atomic.Int32
	proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
		if strings.Contains(string(chunk), "dedup:l:") {
			requests.Add(1)
			time.Sleep(20 * time.Millisecond)
		}
		return chunk
	})
	for _, batching := range []bool{true, false} {
		g := storetest.Open(t, "redis://"+proxy.Addr+"?timeout=1m&lock_ttl=1h&batching="+strconv.FormatBool(batching))
		requests.Store(0)
		var wg sync.WaitGroup
		for i := range callers {
			wg.Go(func() {
				if _, err := g.Acquire(t.Context(), dedup.Key(strconv.FormatBool(batching), strconv.Itoa(i))); err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
		if got := requests.Load(); (got < callers) != batching {
			t.Errorf("batching=%v: %d requests for %d calls", batching, got, callers)
		}
	}
}

func TestASlowShardHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	cluster := testserver.StartRedisCluster(t, false, testserver.Options{})
	client := goredis.NewClusterClient(&goredis.ClusterOptions{Addrs: strings.Split(cluster.Hosts(), ","), ReadTimeout: -1})
	defer client.Close()
	store := redis.New(client, redis.Options{})
	defer store.Close()
	var slow, others []string
	for i := range 300 {
		key := strconv.Itoa(i)
		primary, err := client.MasterForKey(t.Context(), key)
		storetest.Must(t, err)
		if storetest.Must(t, storetest.ErrOf(store.Get(t.Context(), key))); primary.Options().Addr == cluster.Nodes[0].Addr {
			slow = append(slow, key)
		} else {
			others = append(others, key)
		}
	}

	// Unlike a frozen node, a paused one stays in the cluster.
	if paused := cluster.Nodes[0]; paused.IsBefore("6.2") {
		paused.Do("client", "pause", "600000") // which holds every command, and cannot be undone
	} else {
		paused.Do("client", "pause", "600000", "write")
		defer paused.Do("client", "unpause")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	for i, key := range others[:20] {
		wg.Go(func() { _, _ = store.Create(ctx, slow[i], []byte("v"), time.Hour) })
		time.Sleep(60 * time.Millisecond) // so that each is a batch of its own, while there is room for one
		storetest.Must(t, storetest.ErrOf(store.Create(ctx, key, []byte("v"), time.Hour)))
	}
}
