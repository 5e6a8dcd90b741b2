package redis_test

import (
	"bytes"
	"context"
	"errors"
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
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/storetest"
)

// These tests change the server, or what it says of itself, at an awkward moment.

func guardAt(t *testing.T, address *movingAddress, opts redis.Options, more ...dedup.Option) *dedup.Guard {
	client := goredis.NewClient(&goredis.Options{Dialer: address.dial})
	t.Cleanup(func() { _ = client.Close() })
	return storetest.New(t, redis.New(client, opts), append(more, dedup.WithTimeout(time.Minute))...)
}

// hold writes a claim, which is the same each time.
func hold(t *testing.T, store backend.Store, key string) (claim []byte, err error) {
	return store.Create(t.Context(), key, record.Work{Tag: record.Claim}.Encode(), time.Hour)
}

func TestNewCallsWaitAfterAFailoverThatNoReplicaConfirmed(t *testing.T) {
	t.Parallel()
	primary, replica := startPair(t, testserver.Options{})
	waitsAfterAFailover(t, primary, replica, redis.Options{MinReplicas: -1})
}

func TestNewCallsWaitAfterAFailoverThatOneOfTwoReplicasConfirmed(t *testing.T) {
	t.Parallel()
	primary, replica := startPair(t, testserver.Options{})
	host, port, _ := strings.Cut(primary.Addr, ":")
	testserver.StartRedis(t, testserver.Options{}).Do("replicaof", host, port)
	testserver.Eventually(t, "the second replica", func() error { return batchtest.Want(primary.Stat("connected_slaves") == 2) })
	waitsAfterAFailover(t, primary, replica, redis.Options{})
}

func waitsAfterAFailover(t *testing.T, primary, replica *testserver.Redis, opts redis.Options) {
	address := newMovingAddress(primary.Addr)
	g := guardAt(t, address, opts)
	runs(t, g, "k", 1)
	time.Sleep(3 * time.Second) // or the replica would look as if it had just restarted

	replica.Do("replicaof", "no", "one")
	movedAt := time.Now()
	address.Store(replica.Addr)
	primary.Kill()
	runs(t, g, "new", 1)
	wantGrace(t, movedAt)
}

func TestARestartedPrimaryStillWaitsForItsReplica(t *testing.T) {
	t.Parallel()
	primary, replica := startPair(t, testserver.Options{})
	store := storetest.OpenStore(t, "redis://"+primary.Addr)
	storetest.Must(t, storetest.ErrOf(hold(t, store, "before")))
	replica.Freeze()
	restart(primary)
	testserver.Eventually(t, "a refusal that names the replica", func() error {
		_, err := hold(t, store, "after")
		if err == nil {
			t.Fatal("a claim has won that the replica would lack if it were promoted")
		}
		return batchtest.Want(strings.Contains(err.Error(), "min_replicas"))
	})
}

func TestAServerThatWasAReplicaMeanwhileIsRestored(t *testing.T) {
	t.Parallel()
	server, empty := testserver.StartRedis(t, testserver.Options{}), testserver.StartRedis(t, testserver.Options{})
	runs(t, storetest.Open(t, "redis://"+server.Addr), "k", 10)
	host, port, _ := strings.Cut(empty.Addr, ":")
	server.Do("replicaof", host, port)
	testserver.Eventually(t, "the copy", func() error {
		return batchtest.Want(strings.Contains(server.Admin.Info(t.Context()).Val(), "master_link_status:up"))
	})
	server.Do("replicaof", "no", "one")
	awaitKeys(t, "dedup:d:*", 10, server)
}

func TestRunningWorkNeedNotWaitForItsTurnInARestoration(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	proxy := testserver.NewProxy(t, server.Addr)
	store := storetest.OpenStore(t, "redis://"+proxy.Addr)
	claim, err := hold(t, store, "oldest")
	storetest.Must(t, err)
	runs(t, storetest.New(t, store), "k", 600)
	// The oldest write is in the third chunk, and each takes this long.
	proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
		if bytes.Contains(request, []byte("dedup:restoring")) {
			time.Sleep(500 * time.Millisecond)
		}
		return request
	})
	restart(server)
	var fence uint64
	testserver.Eventually(t, "an answer", func() (err error) {
		fence, err = store.Fence(t.Context(), "oldest", claim)
		return err
	})
	if fence == 0 {
		t.Error("the holder was told that it has lost its key")
	}
}

func TestARestorationEndsOnAFullServer(t *testing.T) {
	t.Parallel()
	old := testserver.StartRedis(t, testserver.Options{})
	full := testserver.StartRedis(t, testserver.Options{Config: []string{"maxmemory 1"}})
	var options []dedup.Option
	losses := lossesOf(&options)
	address := newMovingAddress(old.Addr)
	g := guardAt(t, address, redis.Options{}, options...)
	runs(t, g, "k", 3)
	address.Store(full.Addr)
	old.Kill()
	storetest.Must(t, g.Ping(t.Context()))
	if loss := <-losses; !strings.Contains(loss.Err.Error(), "failed to restore 3") {
		t.Errorf("the observer heard %+v", loss)
	}
}

func TestAReleaseWhoseReplyIsLostIsNotUndone(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	proxy := testserver.NewProxy(t, server.Addr)
	store := storetest.OpenStore(t, "redis://"+proxy.Addr)
	storetest.Must(t, storetest.ErrOf(hold(t, store, "held")))
	claim, err := hold(t, store, "released")
	storetest.Must(t, err)
	proxy.FilterReplies(func(c *testserver.Conn, _ []byte) []byte { c.Cut(); return nil })
	if _, err := store.Delete(t.Context(), "released", claim); err == nil {
		t.Fatal("the reply has arrived")
	}
	proxy.FilterReplies(nil)
	restart(server)
	testserver.Eventually(t, "the restoration", func() error { return storetest.ErrOf(store.Get(t.Context(), "held")) })
	if keys := server.Do("keys", "released").([]any); len(keys) > 0 {
		t.Errorf("%v is back", keys)
	}
}

func TestARetryThatFindsItsValueSaysNothingOfASnapshot(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	store := storetest.OpenStore(t, "redis://"+server.Addr)
	firstTry := storetest.OpenStore(t, "redis://"+server.Addr+"?restore_mb=0")
	storetest.Must(t, storetest.ErrOf(hold(t, firstTry, "retried")))
	server.Do("save")
	storetest.Must(t, storetest.ErrOf(hold(t, store, "between")))
	storetest.Must(t, storetest.ErrOf(hold(t, store, "retried")))
	restart(server)
	awaitKeys(t, "between", 1, server)
}

func TestRunningWorkFollowsASlotThatIsBeingMoved(t *testing.T) {
	t.Parallel()
	cluster := testserver.StartRedisCluster(t, false, testserver.Options{})
	g := storetest.Open(t, "redis+cluster://"+cluster.Hosts())
	result, err := dedup.Do(t.Context(), g, "k", func(context.Context) (int, error) {
		for i, from := range cluster.Nodes {
			for _, key := range from.Do("keys", "dedup:d:*").([]any) {
				to, slot := cluster.Nodes[(i+1)%len(cluster.Nodes)], from.Do("cluster", "keyslot", key)
				to.Do("cluster", "setslot", slot, "importing", from.Do("cluster", "myid"))
				from.Do("cluster", "setslot", slot, "migrating", to.Do("cluster", "myid"))
				host, port, _ := strings.Cut(to.Addr, ":")
				from.Do("migrate", host, port, key, 0, 5000)
				return 1, nil
			}
		}
		return 0, errors.New("no node has the claim")
	})
	storetest.Must(t, errors.Join(err, result.RecordErr))
	if ran, err := g.Once(t.Context(), "k", storetest.Nothing); ran || err != nil {
		t.Errorf("its duplicate gave %v, %v", ran, err)
	}
}

func TestACallTrustsATTLOverTheIndex(t *testing.T) {
	t.Parallel()
	// This user cannot sweep, so it is the call that meets the old entry.
	server := testserver.StartRedis(t, evicting(aclUser+strings.Replace(aclForEviction, " +zrangebyscore", "", 1)))
	server.Do("zadd", "dedup:expiries{3560}", 1, "dedup:k")
	server.Do("set", "dedup:k", "of an earlier release", "ex", 3600)
	store := storetest.OpenStore(t, "redis://app:app-secret@"+server.Addr)
	if current, err := hold(t, store, "dedup:k"); string(current) != "of an earlier release" {
		t.Errorf("Create = %q, %v", current, err)
	}
}

// A rumour is a hook that overrides fields of INFO.
type rumour struct {
	fields atomic.Value
	looks  atomic.Int64
	onCall func() // runs before each script that goes alone
}

func (r *rumour) store(t *testing.T, fields string) *redis.Store {
	r.fields.Store(fields)
	client := newClient(t, testserver.StartRedis(t, testserver.Options{}).Addr)
	client.AddHook(r)
	return redis.New(client, redis.Options{})
}

func (r *rumour) ProcessHook(next goredis.ProcessHook) goredis.ProcessHook {
	return func(ctx context.Context, command goredis.Cmder) error {
		if command.Name() == "eval" && r.onCall != nil {
			r.onCall()
		}
		err := next(ctx, command)
		if info, ok := command.(*goredis.StringCmd); ok && command.Name() == "info" {
			info.SetVal(info.Val() + r.fields.Load().(string))
			r.looks.Add(1)
		}
		return err
	}
}

func (*rumour) DialHook(next goredis.DialHook) goredis.DialHook { return next }

func (*rumour) ProcessPipelineHook(next goredis.ProcessPipelineHook) goredis.ProcessPipelineHook {
	return next
}

func replicaAt(offset string) string {
	return "connected_slaves:1\nslave0:state=online,offset=" + offset + ",lag=0\nmaster_repl_offset:100\n"
}

// The other processes cannot restore yet, so their time to do so must not begin.
func TestAServerThatIsLoadingHasNotBegun(t *testing.T) {
	t.Parallel()
	if _, err := hold(t, new(rumour).store(t, "loading:1\n"), "k"); err == nil || !strings.Contains(err.Error(), "loading") {
		t.Errorf("Create = %v", err)
	}
}

func TestAReplicaThatLoadsItsFirstCopyHoldsUpNoCall(t *testing.T) {
	t.Parallel()
	storefaults.Recovers(t, storetest.New(t, new(rumour).store(t, replicaAt("0"))))
}

func TestAWinNeedsAReplicaThatWasSeenBeforeItsAnswer(t *testing.T) {
	t.Parallel()
	r := new(rumour)
	r.onCall = func() {
		r.fields.Store(replicaAt("100"))
		// The first of these may have missed the replica, and the last shows that the second has been taken in.
		for enough := r.looks.Load() + 3; r.looks.Load() < enough && t.Context().Err() == nil; {
			time.Sleep(10 * time.Millisecond)
		}
	}
	if _, err := hold(t, r.store(t, ""), "k"); err == nil || !strings.Contains(err.Error(), "min_replicas") {
		t.Errorf("Create = %v", err)
	}
}

func TestAClosedStoreStopsAskingABorrowedClient(t *testing.T) {
	t.Parallel()
	r := new(rumour)
	store := r.store(t, "")
	storetest.Must(t, errors.Join(storetest.ErrOf(hold(t, store, "k")), store.Close()))
	before := r.looks.Load()
	time.Sleep(2 * time.Second)
	if looks := r.looks.Load() - before; looks > 1 { // one may have been under way
		t.Errorf("the store has asked %d more times", looks)
	}
}
