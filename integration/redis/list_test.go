package redis_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/conformance"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/storefaults"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/storetest"
)

const taskList = "dedup:k"

func taskKey(number int) string {
	return record.PrefixOf("dedup").TaskPrefix("pay").Key(strconv.Itoa(number))
}

func openTask(writes uint64) []byte {
	return record.Task{Writes: writes, Retention: time.Hour}.Encode()
}

func closedTask(writes uint64) []byte {
	return record.Task{Writes: writes, Retention: time.Hour, Outcome: record.Content{Tag: record.Done}}.Encode()
}

func openLister(t *testing.T, url string) *redis.Store {
	return storetest.OpenStore(t, url).(*redis.Store)
}

// createTasks creates the open tasks from 0 to count, and returns their keys in order.
func createTasks(t *testing.T, store backend.Store, count int) (keys []string) {
	t.Helper()
	for number := range count {
		keys = append(keys, taskKey(number))
		storetest.Must(t, storetest.ErrOf(store.Create(t.Context(), taskKey(number), openTask(1), backend.Forever)))
	}
	return slices.Sorted(slices.Values(keys))
}

// listFrom returns the keys of all pages from cursor on.
func listFrom(t *testing.T, lister backend.Lister, cursor string) (all []string) {
	t.Helper()
	for {
		keys, next, err := lister.List(t.Context(), taskList, cursor)
		storetest.Must(t, err)
		all = append(all, keys...)
		if next == "" {
			return all
		}
		cursor = next
	}
}

func wantListed(t *testing.T, lister backend.Lister, want ...string) {
	t.Helper()
	got := slices.Compact(slices.Sorted(slices.Values(listFrom(t, lister, ""))))
	if !slices.Equal(got, want) {
		t.Errorf("%d keys are listed, such as %q, and %d should be", len(got), got[:min(len(got), 3)], len(want))
	}
}

func mustSwap(t *testing.T, store backend.Store, key string, old, value []byte, ttl time.Duration) {
	t.Helper()
	current, err := store.Swap(t.Context(), key, old, value, ttl)
	if err != nil || !bytes.Equal(current, value) {
		t.Fatalf("Swap = %q, %v", current, err)
	}
}

// nameOn returns the name under which a server has the record of a key.
func nameOn(server *testserver.Redis, key string) any {
	return server.Do("keys", key+"{*}").([]any)[0]
}

func TestConformanceOnAnOldServer(t *testing.T) {
	t.Parallel()
	addr, old := ageable(t, testserver.StartRedis(t, testserver.Options{}))
	old.Store(true)
	conformance.Run(t, storefaults.Config("redis://"+addr, slack))
}

func TestTheNamesOfAListNeverChange(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	storetest.Must(t, storetest.ErrOf(openLister(t, "redis://"+server.Addr).Create(t.Context(), "shop:k/id", []byte("v"), backend.Forever)))
	if got := fmt.Sprint(server.Do("keys", "shop:k/{*"), server.Do("keys", "shop:k/id*")); got != "[shop:k/{59}] [shop:k/id{59}]" {
		t.Errorf("the server has %s", got)
	}
}

func TestAFullServerListsStepsAndClosesTasks(t *testing.T) {
	onBothAges(t, func(t *testing.T, server *testserver.Redis, addr string) {
		store := openLister(t, "redis://"+addr)
		keys := createTasks(t, store, 2)
		server.Do("config", "set", "maxmemory", 1)
		if _, err := store.Create(t.Context(), taskKey(2), openTask(1), backend.Forever); !errors.Is(err, backend.ErrFull) {
			t.Errorf("Create = %v", err)
		}
		mustSwap(t, store, keys[0], openTask(1), openTask(2), backend.Forever)
		if ttl := server.Do("ttl", nameOn(server, keys[0])); ttl != int64(-1) {
			t.Errorf("an open task has the TTL %d", ttl)
		}
		wantListed(t, store, keys...)
		mustSwap(t, store, keys[0], openTask(2), closedTask(3), time.Hour)
		wantListed(t, store, keys[1])
	})
}

func TestABatchMayMixTasksAndOtherCalls(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(t *testing.T) (addr string){
		"alone":    func(t *testing.T) string { return testserver.StartRedis(t, testserver.Options{}).Addr },
		"evicting": func(t *testing.T) string { return testserver.StartRedis(t, evicting()).Addr },
		"old, with a replica": func(t *testing.T) string {
			primary, _ := startPair(t, testserver.Options{})
			addr, old := ageable(t, primary)
			old.Store(true)
			return addr
		},
		"sharded": func(t *testing.T) string {
			server, addr := startSharded(t)
			server.Do("config", "set", "maxmemory", 0)
			testserver.Eventually(t, "the slots", func() error { return server.Admin.Exists(t.Context(), "k").Err() })
			return addr
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := "redis://" + start(t)
			lister := openLister(t, url)
			wantListed(t, lister)
			keys := createTasks(t, lister, 4)
			// This store learns what kind of server it has from the batch itself.
			calls := sendOf(t, url)(t.Context(),
				dispatch.Op{Kind: dispatch.Swap, Key: keys[0], Old: openTask(1), Value: openTask(2), TTL: backend.Forever},
				dispatch.Op{Kind: dispatch.Swap, Key: keys[1], Old: openTask(1), Value: closedTask(2), TTL: time.Hour},
				batchtest.Op(dispatch.Create, "dedup:plain"),
				dispatch.Op{Kind: dispatch.Delete, Key: keys[2], Old: openTask(1)},
				dispatch.Op{Kind: dispatch.Swap, Key: keys[3], Old: openTask(1), Value: openTask(2), TTL: backend.Forever},
				dispatch.Op{Kind: dispatch.Create, Key: "dedup:k/z", Value: openTask(1), TTL: backend.Forever},
			)
			for i, call := range calls {
				if call.Err != nil || !bytes.Equal(call.Current, call.Value) {
					t.Errorf("call %d = %q, %v", i, call.Current, call.Err)
				}
			}
			wantListed(t, lister, keys[0], keys[3], "dedup:k/z")
			for _, key := range []string{keys[0], keys[3]} {
				mustSwap(t, lister, key, openTask(2), closedTask(3), time.Hour)
			}
		})
	}
}

func TestAStepOfATaskTouchesOnlyItsRecord(t *testing.T) {
	t.Parallel()
	proxy := testserver.NewProxy(t, testserver.StartRedis(t, testserver.Options{}).Addr)
	store := openLister(t, "redis://"+proxy.Addr+"?restore_mb=0")
	key := createTasks(t, store, 1)[0]
	proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
		if bytes.Contains(chunk, []byte("k/{")) || bytes.Contains(chunk, []byte("expiries")) {
			t.Errorf("the store sent %q", chunk)
		}
		return chunk
	})
	mustSwap(t, store, key, openTask(1), openTask(2), backend.Forever)
}

func TestAListTakesOneRoundTrip(t *testing.T) {
	t.Parallel()
	proxy := testserver.NewProxy(t, testserver.StartRedis(t, testserver.Options{}).Addr)
	store := openLister(t, "redis://"+proxy.Addr+"?restore_mb=0")
	var scripts atomic.Int32
	proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
		scripts.Add(int32(bytes.Count(chunk, []byte("\r\neval\r\n"))))
		return chunk
	})
	wantListed(t, store)
	if scripts.Load() != 1 {
		t.Errorf("an empty list took %d scripts", scripts.Load())
	}
}

func TestAReplicaListsNothing(t *testing.T) {
	onBothAges(t, func(t *testing.T, server *testserver.Redis, addr string) {
		demoted := openLister(t, "redis://"+addr)
		wantListed(t, demoted)
		host, port, _ := strings.Cut(testserver.DeadAddr(t), ":")
		server.Do("replicaof", host, port)
		for _, store := range []*redis.Store{demoted, redis.New(newClient(t, addr), redis.Options{})} {
			if keys, _, err := store.List(t.Context(), taskList, ""); !goredis.IsReadOnlyError(err) {
				t.Errorf("List = %q, %v", keys, err)
			}
		}
	})
}

func TestARecordThatWasDeletedByHandLeavesItsList(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{Config: []string{aclUser + aclForTasks}})
	store := openLister(t, "redis://app:app-secret@"+server.Addr)
	keys := createTasks(t, store, 100)
	server.Do("del", nameOn(server, keys[0]))
	wantListed(t, store, keys[1:]...)
	wantListed(t, store, keys[1:]...) // this listing does not look at the records
}

func TestAUserWhoLacksARightForTasksIsToldSo(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{Config: []string{aclUser + aclForTasks}})
	store := openLister(t, "redis://app:app-secret@"+server.Addr)
	for command := range strings.FieldsSeq(strings.ReplaceAll(aclForTasks, "+", "")) {
		if command == "pttl" {
			continue // only pruning needs it
		}
		server.Do("acl", "setuser", "app", "-"+command)
		_, _, err := store.List(t.Context(), taskList, "")
		if command != "sscan" {
			_, err = store.Create(t.Context(), taskKey(0), openTask(1), backend.Forever)
		}
		if !strings.Contains(fmt.Sprint(err), "lists under ACL") || server.Do("dbsize") != int64(0) {
			t.Errorf("without %s: %v, and the server has %d keys", command, err, server.Do("dbsize"))
		}
		server.Do("acl", "setuser", "app", "+"+command)
	}
}

func TestAListingMissesNothingWhenItsServerIsReplaced(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	store := openLister(t, "redis://"+server.Addr+"?restore_mb=0")
	const count = 64 * 160 // a set of up to 128 members may be read whole
	for first := 0; first < count; first += 256 {
		var ops []dispatch.Op
		for number := first; number < first+256; number++ {
			ops = append(ops, dispatch.Op{Kind: dispatch.Create, Key: taskKey(number), Value: openTask(1), TTL: backend.Forever})
		}
		batchtest.To(store)(t.Context(), ops...)
	}
	keys, cursor, err := store.List(t.Context(), taskList, "")
	if err != nil || cursor == "" || len(keys) > count/2 {
		t.Fatalf("the first page has %d keys, %q, %v", len(keys), cursor, err)
	}
	server.Do("save")
	restart(server)
	testserver.Eventually(t, "the restart", func() error { return server.Admin.DBSize(t.Context()).Err() })
	keys = append(keys, listFrom(t, openLister(t, "redis://"+server.Addr+"?restore_mb=0"), cursor)...)
	if got := len(slices.Compact(slices.Sorted(slices.Values(keys)))); got != count {
		t.Errorf("%d of %d keys were listed", got, count)
	}
}

func TestAListFollowsASlotThatIsBeingMoved(t *testing.T) {
	t.Parallel()
	cluster := testserver.StartRedisCluster(t, false, testserver.Options{})
	store := openLister(t, "redis+cluster://"+cluster.Hosts())
	keys := createTasks(t, store, 30)
	from, to := cluster.Nodes[0], cluster.Nodes[1]
	set := from.Do("keys", "dedup:k/{*}").([]any)[0]
	migrateKey(from, to, set)
	wantListed(t, store, keys...)
}

// migrateKey moves one key to another node of a Cluster, and leaves its slot in the middle of the move.
func migrateKey(from, to *testserver.Redis, name any) (slot any) {
	slot = from.Do("cluster", "keyslot", name)
	to.Do("cluster", "setslot", slot, "importing", from.Do("cluster", "myid"))
	from.Do("cluster", "setslot", slot, "migrating", to.Do("cluster", "myid"))
	host, port, _ := strings.Cut(to.Addr, ":")
	from.Do("migrate", host, port, name, 0, 5000)
	return slot
}

// A page is one script, and the server does nothing else while that runs.
func TestPagesAreSmallAlsoWhereInfoIsWithheld(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{Config: []string{"user blind on >secret ~* +@all -info"}})
	store := openLister(t, "redis://blind:secret@"+server.Addr)
	storetest.InBulk(t, 20_000, func(i int) error {
		return storetest.ErrOf(store.Create(t.Context(), taskKey(i), openTask(1), backend.Forever))
	})
	if keys, _, err := store.List(t.Context(), taskList, ""); err != nil || len(keys) > 5000 {
		t.Errorf("List = %d keys, %v", len(keys), err)
	}
}

func TestListReturnsFromAServerThatHangs(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	client := goredis.NewClient(&goredis.Options{Addr: server.Addr, ReadTimeout: -1})
	defer client.Close()
	store := redis.New(client, redis.Options{})
	wantListed(t, store)
	server.Freeze()
	defer server.Thaw()
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, _, err := store.List(ctx, taskList, ""); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("at its deadline, List = %v", err)
	}
	time.AfterFunc(50*time.Millisecond, func() { _ = store.Close() })
	if _, _, err := store.List(t.Context(), taskList, ""); !errors.Is(err, backend.ErrClosed) {
		t.Errorf("at Close, List = %v", err)
	}
}

func TestListRefusesBadArguments(t *testing.T) {
	t.Parallel()
	store := redis.New(newClient(t, testserver.DeadAddr(t)), redis.Options{})
	for _, c := range [][2]string{{"", ""}, {"a/b", ""}, {"a{b}", ""}, {"a", "0"}, {"a", "true"}, {"a", "true,64.1.1"}, {"a", "true,1.x.1"}} {
		if _, _, err := store.List(t.Context(), c[0], c[1]); !errors.Is(err, backend.ErrInvalid) {
			t.Errorf("List(%q, %q) = %v", c[0], c[1], err)
		}
	}
}
