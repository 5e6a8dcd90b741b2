package redis_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/storefaults"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/storetest"
)

// evicting is a server as the managed services set it up.
func evicting(more ...string) testserver.Options {
	return testserver.Options{Config: append([]string{"maxmemory 32mb", "maxmemory-policy volatile-lru"}, more...)}
}

// runs calls Once on so many keys, and returns how many of them ran.
func runs(t *testing.T, g *dedup.Guard, name string, keys int, opts ...dedup.CallOption) (count int) {
	t.Helper()
	for i := range keys {
		ran, err := g.Once(t.Context(), name+strconv.Itoa(i), storetest.Nothing, opts...)
		storetest.Must(t, err)
		if ran {
			count++
		}
	}
	return count
}

// awaitProtection returns when the records that had a TTL are in the index.
func awaitProtection(t *testing.T, server *testserver.Redis) {
	t.Helper()
	testserver.Eventually(t, "the scan", func() error {
		var nextScan int64
		_, _ = fmt.Sscan(server.Admin.Get(t.Context(), "dedup:expiries").Val(), &nextScan)
		return batchtest.Want(nextScan > 0)
	})
}

func awaitKeys(t *testing.T, pattern string, want int, servers ...*testserver.Redis) {
	t.Helper()
	testserver.Eventually(t, "the sweeper", func() error {
		var keys []any
		for _, server := range servers {
			keys = append(keys, server.Do("keys", pattern).([]any)...)
		}
		if len(keys) != want {
			return fmt.Errorf("there are %d keys, such as %v", len(keys), keys[:min(len(keys), 3)])
		}
		return nil
	})
}

func TestACacheEvictsNoRecord(t *testing.T) {
	t.Parallel()
	// This policy is sure to take records before the cache's keys, if it can.
	server := testserver.StartRedis(t, evicting("maxmemory-policy volatile-ttl"))
	options := []dedup.Option{dedup.WithRetention(10 * time.Minute), dedup.WithNamespace("other")}
	protected := storetest.Open(t, "redis://"+server.Addr+"?retention=10m")
	borrowed := storetest.New(t, redis.New(newClient(t, server.Addr), redis.Options{}), options...)
	exposed := storetest.Open(t, "redis://"+server.Addr+"?retention=10m&namespace=exposed&allow_eviction=true")
	for _, g := range []*dedup.Guard{protected, borrowed, exposed} {
		runs(t, g, "k", 200)
	}
	server.Flood(1000)
	if again := runs(t, protected, "k", 200) + runs(t, borrowed, "k", 200); again > 0 {
		t.Errorf("%d calls ran again", again)
	}
	if runs(t, exposed, "k", 200) == 0 {
		t.Error("with allow_eviction nothing was evicted either, so this shows nothing")
	}
}

func TestABatchActsInOrderWithAnIndex(t *testing.T) {
	t.Parallel()
	send := sendOf(t, "redis://"+testserver.StartRedis(t, evicting()).Addr)
	batchtest.ActsInOrder(t, send)
	batchtest.PatchesActInOrder(t, send)
}

func TestWhenRecordsFillTheServerOnlyNewCallsFail(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, evicting("maxmemory 4mb"))
	ctx, g := t.Context(), storetest.Open(t, "redis://"+server.Addr)
	receipt := bytes.Repeat([]byte("r"), 100<<10)
	pay := func(key int) (dedup.Result[[]byte], error) {
		return dedup.Do(ctx, g, strconv.Itoa(key), func(context.Context) ([]byte, error) { return receipt, nil })
	}
	paid := 0
	for ; ; paid++ {
		result, err := pay(paid)
		if errors.Is(err, dedup.ErrUnavailable) && errors.Is(err, backend.ErrFull) {
			break
		}
		if err != nil || result.RecordErr != nil || paid > 100 {
			t.Fatalf("call %d gave %v, %v", paid, err, result.RecordErr)
		}
	}
	for key := range paid {
		if result, err := pay(key); err != nil || !result.Replayed {
			t.Fatalf("the replay of %d gave %v", key, err)
		}
	}
	for key := range paid {
		storetest.Must(t, g.Forget(ctx, strconv.Itoa(key)))
	}
	storefaults.Recovers(t, g)
}

func TestAnExpiredRecordIsAbsentBeforeItIsSwept(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, evicting(aclUser+strings.Replace(aclForEviction, " +zrangebyscore", "", 1)))
	store := storetest.OpenStore(t, "redis://app:app-secret@"+server.Addr)
	for kind, want := range map[dispatch.Kind]string{dispatch.Create: "new", dispatch.Swap: "", dispatch.Get: "", dispatch.Fence: ""} {
		key := fmt.Sprint("dedup:", kind)
		storetest.Must(t, storetest.ErrOf(store.Create(t.Context(), key, []byte("old"), time.Millisecond)))
		time.Sleep(5 * time.Millisecond)
		if server.Do("ttl", key) != int64(-1) {
			t.Fatal("the record has a TTL, or is gone")
		}
		if call := batchtest.To(store)(t.Context(), batchtest.Op(kind, key))[0]; string(call.Current) != want || call.Fence != 0 || call.Err != nil {
			t.Errorf("a call of kind %d = %q, %d, %v", kind, call.Current, call.Fence, call.Err)
		}
	}
}

func TestAnotherProcessSweepsWhatHasExpired(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, evicting())
	ctx, g := t.Context(), storetest.Open(t, "redis://"+server.Addr)
	runs(t, g, "lasting", 5)
	for i := range 1000 {
		storetest.Must(t, storetest.ErrOf(g.Acquire(ctx, strconv.Itoa(i), dedup.TTL(2*time.Second))))
	}
	// A process of an earlier release knows of no index, and gives this one a TTL.
	renewed := server.Do("zrange", "dedup:expiries{3560}", -6, -6).([]any)[0]
	server.Do("set", renewed, "renewed", "ex", 3600)
	storetest.Must(t, g.Close())

	storetest.Open(t, "redis://"+server.Addr)
	awaitKeys(t, "dedup:?:*", 6, server)
	if value, indexed := server.Do("get", renewed), server.Do("zcard", "dedup:expiries{3560}"); value != "renewed" || indexed.(int64) > 6 {
		t.Errorf("the renewed lock is %q, and the index has %d keys", value, indexed)
	}
}

func TestEachSlotOfAClusterIsSwept(t *testing.T) {
	t.Parallel()
	cluster := testserver.StartRedisCluster(t, false, evicting())
	// It takes many records, since the sweeper hurries only while it finds about one for each slot.
	client := goredis.NewClusterClient(&goredis.ClusterOptions{Addrs: strings.Split(cluster.Hosts(), ",")})
	defer client.Close()
	writer := redis.New(client, redis.Options{})
	defer writer.Close()
	const keys = 60_000
	for first := 0; first < keys; first += 200 {
		byNode := map[*goredis.Client][]dispatch.Op{}
		for i := first; i < first+200; i++ {
			op := dispatch.Op{Kind: dispatch.Create, Key: "dedup:k" + strconv.Itoa(i), Value: []byte("v"), TTL: 3 * time.Second}
			node, err := client.MasterForKey(t.Context(), op.Key)
			storetest.Must(t, err)
			byNode[node] = append(byNode[node], op)
		}
		for _, ops := range byNode {
			for _, op := range batchtest.To(writer)(t.Context(), ops...) {
				storetest.Must(t, op.Err)
			}
		}
	}
	testserver.Eventually(t, "the sweeper", func() error {
		left := 0
		for _, node := range cluster.Nodes {
			left += len(node.Do("keys", "dedup:k*").([]any))
		}
		return batchtest.Want(left < keys/3)
	})
}

// startSharded is like a proxy that shards, such as Redis Enterprise's: it looks like one server, and refuses keys of several slots.
func startSharded(t *testing.T) (server *testserver.Redis, addr string) {
	server = testserver.StartRedis(t, evicting("cluster-enabled yes"))
	add := []any{"cluster", "addslots"}
	for slot := range 16384 {
		add = append(add, slot)
	}
	server.Do(add...)
	proxy := testserver.NewProxy(t, server.Addr)
	proxy.FilterReplies(func(_ *testserver.Conn, chunk []byte) []byte {
		return bytes.ReplaceAll(chunk, []byte("cluster_enabled:1"), []byte("cluster_enabled:0"))
	})
	return server, proxy.Addr
}

func TestAShardedServerBehindOneAddress(t *testing.T) {
	t.Parallel()
	server, addr := startSharded(t)
	store := redis.New(newClient(t, addr), redis.Options{})
	g := storetest.New(t, store)
	storefaults.Recovers(t, g)
	if first, second := runs(t, g, "k", 20), runs(t, g, "k", 20); first != 20 || second != 0 {
		t.Errorf("%d calls ran, and then %d", first, second)
	}
	for _, key := range server.Do("keys", "dedup:d:*").([]any) {
		if server.Do("ttl", key) != int64(-1) {
			t.Errorf("%s can be evicted", key)
		}
	}

	// The next process must not take the empty index of slot 0 for the only one.
	storetest.Must(t, errors.Join(g.Close(), store.Close()))
	server.Do("config", "set", "maxmemory-policy", "noeviction")
	proxy := testserver.NewProxy(t, addr)
	proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
		if bytes.Contains(chunk, []byte("dedup:p:")) {
			time.Sleep(500 * time.Millisecond) // so the sweeper is the first to meet the shards
		}
		return chunk
	})
	storetest.Open(t, "redis://"+proxy.Addr+"?timeout=1m&restore_mb=0")
	testserver.Eventually(t, "the sweeper", func() error {
		return batchtest.Want(server.Admin.Get(t.Context(), "dedup:expiries").Val() == "draining")
	})
}

func TestAServerThatMayEvictAnyKeyIsRefused(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, evicting("maxmemory-policy allkeys-lru"))
	storetest.OpenFails(t, dedup.ErrInvalid, map[string]string{"redis://" + server.Addr: "set maxmemory-policy"})
	g := storetest.New(t, redis.New(newClient(t, server.Addr), redis.Options{}))
	if ran, err := g.Once(t.Context(), "k", storetest.Nothing); ran || !errors.Is(err, dedup.ErrUnavailable) || !strings.Contains(err.Error(), "set maxmemory-policy") {
		t.Errorf("through New, Once = %v, %v", ran, err)
	}
	if keys := server.Do("dbsize"); keys != int64(0) {
		t.Errorf("the server has %d keys", keys)
	}
	runsOnce(t, storetest.Open(t, "redis://"+server.Addr+"?allow_eviction=true"), "accepted")
	server.Do("config", "set", "maxmemory", 0)
	runsOnce(t, storetest.Open(t, "redis://"+server.Addr), "without a limit")
}

func TestAPolicyMayChangeWhileWeRun(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, evicting("maxmemory-policy noeviction"))
	ctx, g := t.Context(), storetest.Open(t, "redis://"+server.Addr+"?retention=10m")
	runs(t, g, "early", 100)

	server.Do("config", "set", "maxmemory-policy", "volatile-ttl")
	awaitProtection(t, server)
	runs(t, g, "late", 100)
	server.Flood(500)
	if again := runs(t, g, "early", 100) + runs(t, g, "late", 100); again > 0 {
		t.Errorf("%d calls ran again", again)
	}

	for _, key := range server.Do("keys", "cache:*").([]any) {
		server.Do("del", key)
	}
	result, err := dedup.Do(ctx, g, "running", func(context.Context) (int, error) {
		server.Do("config", "set", "maxmemory-policy", "allkeys-lru")
		attempt := 0
		testserver.Eventually(t, "a refusal", func() error {
			attempt++
			_, err := g.Acquire(ctx, strconv.Itoa(attempt))
			return batchtest.Want(errors.Is(err, dedup.ErrUnavailable) && strings.Contains(err.Error(), "maxmemory-policy"))
		})
		return 1, nil
	})
	storetest.Must(t, errors.Join(err, result.RecordErr))
	if again := runs(t, g, "early", 100); again > 0 {
		t.Errorf("%d calls ran again", again)
	}
}

func TestAnIndexIsDrainedOnceTheServerNoLongerEvicts(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, evicting())
	before := storetest.Open(t, "redis://"+server.Addr)
	awaitProtection(t, server)
	runs(t, before, "k", 10, dedup.Retention(time.Second))
	storetest.Must(t, before.Close())
	server.Do("config", "set", "maxmemory-policy", "noeviction")

	after := storetest.Open(t, "redis://"+server.Addr)
	runs(t, after, "new", 1)
	awaitKeys(t, "*", 1, server)
	if ttl := server.Do("ttl", server.Do("randomkey")).(int64); ttl <= 0 {
		t.Errorf("the new record's TTL is %d", ttl)
	}
}

func TestAProcessThatExitsAtOnceLeavesNoRecordForEver(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, evicting())
	proxy := testserver.NewProxy(t, server.Addr)
	proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
		if bytes.Contains(chunk, []byte("ZRANGEBYSCORE")) {
			return nil // its sweeper gets nowhere
		}
		return chunk
	})
	g := storetest.Open(t, "redis://"+proxy.Addr)
	storetest.Must(t, errors.Join(storetest.ErrOf(g.Acquire(t.Context(), "k", dedup.TTL(time.Second))), g.Close()))
	server.Do("config", "set", "maxmemory-policy", "noeviction")
	storetest.Open(t, "redis://"+server.Addr)
	awaitKeys(t, "*", 0, server)
}

func TestTheRecordsOfAnEarlierReleaseAreProtectedWhileItRuns(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, evicting())
	// Like that release, a store that has met the server before any index gives each record a TTL.
	earlier := storetest.Open(t, "redis://"+server.Addr+"?allow_eviction=true")
	storetest.Open(t, "redis://"+server.Addr)
	awaitProtection(t, server) // which has found nothing
	runs(t, earlier, "during", 10)
	testserver.Eventually(t, "another scan", func() error { return batchtest.Want(server.Do("zcard", "dedup:expiries{3560}") == int64(10)) })
}

func TestABusyServerIsNotTakenForOneThatWithholdsItsPolicy(t *testing.T) {
	t.Parallel()
	proxy := testserver.NewProxy(t, testserver.StartRedis(t, evicting("maxmemory-policy allkeys-lru")).Addr)
	var wasBusy atomic.Bool
	proxy.FilterReplies(func(_ *testserver.Conn, chunk []byte) []byte {
		if bytes.Contains(chunk, []byte("run_id:")) && !wasBusy.Swap(true) {
			return []byte("-BUSY Redis is busy running a script.\r\n")
		}
		return chunk
	})
	client := newClient(t, proxy.Addr)
	storetest.Must(t, client.Ping(t.Context()).Err())
	if ran, err := storetest.New(t, redis.New(client, redis.Options{})).Once(t.Context(), "k", storetest.Nothing); ran || !wasBusy.Load() {
		t.Errorf("Once = %v, %v", ran, err)
	}
}

func TestAnOldServerWithAReplicaGetsEachCallOnce(t *testing.T) {
	t.Parallel()
	primary, _ := startPair(t, evicting())
	addr, old := ageable(t, primary)
	old.Store(true)
	proxy := testserver.NewProxy(t, addr)
	var sent atomic.Int32
	proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
		sent.Add(int32(bytes.Count(chunk, []byte("the value"))))
		return chunk
	})
	store := storetest.OpenStore(t, "redis://"+proxy.Addr+"?min_replicas=1")
	storetest.Must(t, storetest.ErrOf(store.Create(t.Context(), "k", []byte("the value"), time.Hour)))
	if sent.Load() != 1 {
		t.Errorf("the call was sent %d times", sent.Load())
	}
}

func TestAUserWhoCannotKeepAnIndexIsToldSo(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, evicting(aclUser))
	storetest.OpenFails(t, dedup.ErrUnavailable, map[string]string{"redis://app:app-secret@" + server.Addr + "?timeout=1s": "a server that evicts needs more"})
}

func TestAReplicaThatEvictsAnswersNothing(t *testing.T) {
	t.Parallel()
	_, replica := startPair(t, evicting())
	if _, err := redis.New(newClient(t, replica.Addr), redis.Options{}).Get(t.Context(), "k"); !goredis.IsReadOnlyError(err) {
		t.Errorf("Get = %v", err)
	}
}
