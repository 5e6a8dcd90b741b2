package redis_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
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

// ageable puts a proxy before a server. While old is set, it spoils what Redis 6.0 does not know, so
// that the server refuses it in the same words. `make compat` runs these tests on the real thing too.
func ageable(t *testing.T, server *testserver.Redis) (addr string, old *atomic.Bool) {
	proxy, old := testserver.NewProxy(t, server.Addr), new(atomic.Bool)
	spoil := strings.NewReplacer("#!lua", "#?lua", "nx\r\n$3\r\nget", "nx\r\n$3\r\n???")
	proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
		if old.Load() {
			return []byte(spoil.Replace(string(chunk)))
		}
		return chunk
	})
	return proxy.Addr, old
}

// onBothAges runs a test on a server as it is, and again as if it were Redis 6.0.
func onBothAges(t *testing.T, test func(t *testing.T, server *testserver.Redis, addr string)) {
	t.Parallel()
	for name, isOld := range map[string]bool{"as it is": false, "old": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testserver.StartRedis(t, testserver.Options{})
			addr, old := ageable(t, server)
			old.Store(isOld)
			test(t, server, addr)
		})
	}
}

// runsOnce checks that work under a new key runs, is recorded, and is replayed.
func runsOnce(t *testing.T, g *dedup.Guard, key string) {
	t.Helper()
	for _, offered := range []string{"first", "second"} {
		result, err := dedup.Do(t.Context(), g, key, func(context.Context) (string, error) { return offered, nil })
		if err != nil || result.RecordErr != nil || result.Value != "first" {
			t.Errorf("the %s Do of %s = %+v, %v", offered, key, result, err)
		}
	}
}

func TestFullServer(t *testing.T) {
	onBothAges(t, func(t *testing.T, server *testserver.Redis, addr string) {
		ctx, g := t.Context(), storetest.Open(t, "redis://"+addr)
		receipt := bytes.Repeat([]byte("r"), 1000)

		first, err := dedup.Do(ctx, g, "paid", func(context.Context) ([]byte, error) {
			server.Do("config", "set", "maxmemory", 1)
			return receipt, nil
		})
		storetest.Must(t, errors.Join(err, first.RecordErr))
		replay, err := dedup.Do(ctx, g, "paid", func(context.Context) ([]byte, error) { return nil, errors.New("ran again") })
		if err != nil || !bytes.Equal(replay.Value, receipt) {
			t.Errorf("replay on a full server = %.10q, %v", replay.Value, err)
		}

		_, err = g.Acquire(ctx, "new")
		if !errors.Is(err, dedup.ErrUnavailable) || !errors.Is(err, backend.ErrFull) || !strings.Contains(fmt.Sprint(err), "maxmemory") {
			t.Errorf("Acquire on a full server = %v", err)
		}
		server.Do("config", "set", "maxmemory", 0)
		_, err = g.Acquire(ctx, "new")
		storetest.Must(t, err)
	})
}

func TestAFullServerRefusesOnlyNewKeysFromTheFirstCallOn(t *testing.T) {
	onBothAges(t, func(t *testing.T, server *testserver.Redis, addr string) {
		server.Do("set", "held", "old")
		server.Do("config", "set", "maxmemory", 1)
		ctx, old, value := t.Context(), []byte("old"), []byte("new")
		fresh := func() backend.Store { return redis.New(newClient(t, addr), redis.Options{}) }

		if _, err := fresh().Create(ctx, "other", value, time.Hour); !errors.Is(err, backend.ErrFull) {
			t.Errorf("Create of a new key = %v", err)
		}
		if current, err := fresh().Create(ctx, "held", value, time.Hour); string(current) != "old" {
			t.Errorf("Create of a duplicate = %q, %v", current, err)
		}
		if fence, err := fresh().Fence(ctx, "held", old); fence == 0 {
			t.Errorf("Fence = 0, %v", err)
		}
		if current, err := fresh().Swap(ctx, "held", old, value, time.Hour); string(current) != "new" {
			t.Errorf("Swap = %q, %v", current, err)
		}
		// There is no replica, but the call gets as far as asking for one.
		if _, err := redis.New(newClient(t, addr), redis.Options{MinReplicas: 1}).Get(ctx, "held"); !strings.Contains(fmt.Sprint(err), "min_replicas is 1") {
			t.Errorf("Get with MinReplicas = %v", err)
		}
		if current, err := fresh().Delete(ctx, "held", value); current != nil || err != nil {
			t.Errorf("Delete = %q, %v", current, err)
		}
	})
}

func TestAReplicaAnswersNothing(t *testing.T) {
	onBothAges(t, func(t *testing.T, server *testserver.Redis, addr string) {
		server.Do("mset", "same", "old", "different", "other")
		demoted := redis.New(newClient(t, addr), redis.Options{})
		storetest.Must(t, storetest.ErrOf(demoted.Get(t.Context(), "same")))
		host, port, _ := strings.Cut(testserver.DeadAddr(t), ":")
		server.Do("replicaof", host, port)

		for _, store := range []backend.Store{demoted, redis.New(newClient(t, addr), redis.Options{})} {
			for _, kind := range []dispatch.Kind{dispatch.Create, dispatch.Swap, dispatch.Delete, dispatch.Get, dispatch.Fence} {
				for _, key := range []string{"same", "different", "absent"} {
					// By this error the client knows to leave the connection, and to look for the new primary.
					if call := batchtest.To(store)(t.Context(), batchtest.Op(kind, key))[0]; !goredis.IsReadOnlyError(call.Err) {
						t.Errorf("a call of kind %d on %s = %q, %v", kind, key, call.Current, call.Err)
					}
				}
			}
		}
	})
}

func TestTheVersionMayChangeUnderRunningWork(t *testing.T) {
	t.Parallel()
	for _, params := range []string{"", "?min_replicas=1"} {
		addr, old := ageable(t, testserver.StartRedisSentinel(t, testserver.Options{}).Nodes[0])
		g, idle := storetest.Open(t, "redis://"+addr+params), storetest.OpenStore(t, "redis://"+addr+params)
		storetest.Must(t, storetest.ErrOf(idle.Get(t.Context(), "k")))
		for _, isOld := range []bool{true, false} {
			key := fmt.Sprint("old=", isOld)
			result, err := dedup.Do(t.Context(), g, key, func(context.Context) (string, error) { old.Store(isOld); return "first", nil })
			storetest.Must(t, errors.Join(err, result.RecordErr))
			runsOnce(t, g, key)
			// This one meets the change with a claim, and has no Guard to try again for it.
			storetest.Must(t, storetest.ErrOf(idle.Create(t.Context(), strconv.FormatBool(isOld), []byte("v"), time.Hour)))
		}
	}
}

func TestAClaimIsABareSetOnceAScriptHasRun(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	if server.IsBefore("7.0") {
		t.Skip("before Redis 7 each claim is a script")
	}
	store := redis.New(server.Admin, redis.Options{})
	server.Do("lpush", "list", "item")
	for _, key := range []string{"script", "a", "b", "list", "script-again", "c", "d"} {
		_, _ = store.Create(t.Context(), key, []byte("v"), time.Hour) // the one on the list fails, and fails again as a script
	}
	if stats := fmt.Sprint(server.Do("info", "commandstats")); !strings.Contains(stats, "cmdstat_eval:calls=3,") {
		t.Errorf("want three scripts in %s", stats)
	}
}

// refusesWork has callers arrive at once, and checks that each is told the cause and runs nothing.
func refusesWork(t *testing.T, g *dedup.Guard, callers int) {
	t.Helper()
	var wg sync.WaitGroup
	var ran, told atomic.Int32
	for i := range callers {
		wg.Go(func() {
			_, err := g.Once(t.Context(), strconv.Itoa(i), func(context.Context) error { ran.Add(1); return nil })
			if errors.Is(err, dedup.ErrUnavailable) && strings.Contains(err.Error(), "needs Lua scripts") {
				told.Add(1)
			}
		})
	}
	// On a busy machine some callers are refused for overload first.
	if wg.Wait(); ran.Load() > 0 || told.Load() == 0 {
		t.Errorf("of %d callers, %d ran their work, and %d were told the cause", callers, ran.Load(), told.Load())
	}
}

func TestAServerWithoutScriptsTakesNoClaim(t *testing.T) {
	t.Parallel()
	for _, config := range []string{`rename-command EVAL ""`, "user default on nopass ~* +@all -@scripting -info"} {
		t.Run(config, func(t *testing.T) {
			t.Parallel()
			server := testserver.StartRedis(t, testserver.Options{Config: []string{config}})
			storetest.OpenFails(t, dedup.ErrUnavailable, map[string]string{"redis://" + server.Addr + "?timeout=1s": "needs Lua scripts"})

			// It is down when it is first asked, which must not count as an answer.
			server.Kill()
			g := storetest.New(t, redis.New(newClient(t, server.Addr), redis.Options{}), dedup.WithTimeout(time.Second))
			if err := g.Ping(t.Context()); err == nil {
				t.Fatal("a dead server has answered")
			}
			server.Start()
			testserver.Eventually(t, "the restart", func() error {
				if err := g.Ping(t.Context()); !strings.Contains(fmt.Sprint(err), "needs Lua scripts") {
					return fmt.Errorf("Ping = %w", err)
				}
				return nil
			})
			refusesWork(t, g, 200)
			if keys := server.Do("dbsize"); keys != int64(0) {
				t.Errorf("the server has %d keys", keys)
			}
		})
	}
}

func TestClaimsStopWhileScriptsAreForbidden(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	g := storetest.Open(t, "redis://"+server.Addr+"?timeout=1s")
	server.Do("acl", "setuser", "default", "-eval")
	if err := g.Ping(t.Context()); err == nil {
		t.Fatal("a script has run")
	}
	refusesWork(t, g, 20)
	server.Do("acl", "setuser", "default", "+eval")
	runsOnce(t, g, "k")
}

func TestEachNodeOfAClusterIsJudgedAlone(t *testing.T) {
	t.Parallel()
	cluster := testserver.StartRedisCluster(t, false, testserver.Options{})
	scriptless := cluster.Nodes[0]
	scriptless.Do("acl", "setuser", "default", "-eval")
	store, won := storetest.OpenStore(t, "redis+cluster://"+cluster.Hosts()), 0
	for i := range 30 {
		if _, err := store.Create(t.Context(), strconv.Itoa(i), []byte("v"), time.Hour); err == nil {
			won++
		}
	}
	if keys := scriptless.Do("dbsize"); keys != int64(0) || won == 0 {
		t.Errorf("%d claims were won, %d of them on the node without scripts", won, keys)
	}
}
